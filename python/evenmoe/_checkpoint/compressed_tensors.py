"""What a compressed-tensors config means. A way of saving a matrix is a row of _ENCODINGS."""

from typing import Any, NamedTuple

from evenmoe._checkpoint.messages import load_error, shown

METHOD = "compressed-tensors"


class Encoding(NamedTuple):
    """A matrix ``weight`` is saved as ``weight`` + ``suffix``, with ``weight_scale`` beside it."""

    format: str
    suffix: str = ""
    # One scale a tensor. Each row gets a copy, so that the gate and the up keep their own.
    per_tensor: bool = False


# By the type, the bits, the strategy and its block. The scales of groups of 32 are e8m0.
_ENCODINGS = {
    "float8 tensor": Encoding("fp8_channel", per_tensor=True),
    "float8 channel": Encoding("fp8_channel"),
    "float8 block [128, 128]": Encoding("fp8_block"),
    "float8 group 128": Encoding("fp8_row"),
    "float8 group 32": Encoding("mxfp8"),
    "float4 group 32": Encoding("mxfp4", "_packed"),
    "int8 tensor": Encoding("int8_channel", per_tensor=True),
    "int8 channel": Encoding("int8_channel"),
}
_FP8_ROWS = "float8 group 128"
# Keys that are read below, or that change nothing in an MoE layer. Any other must be empty.
_SCHEME_KEYS = {
    *("quant_method", "version", "format", "config_groups", "ignore", "kv_cache_scheme"),
    *("quantization_status", "global_compression_ratio"),
}
_GROUP_KEYS = {"targets", "format", "weights", "input_activations"}
_ROUNDING_KEYS = {
    *("type", "num_bits", "strategy", "group_size", "block_structure", "symmetric", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}


def read_scheme(scheme: dict[str, Any]) -> tuple[list[Encoding], bool]:
    """The encodings that it allows, and whether it asks for ``quantize_activations`` throughout.

    A matrix's own tensors tell which encoding it has, so no pattern in ``targets`` is ever run.
    """
    _checked("quantization_config", scheme, _SCHEME_KEYS)
    encodings, fp8_rows = [], True
    for name, value in _checked("config_groups", scheme.get("config_groups")).items():
        place = f"config_groups[{shown(name)}]"
        group = _checked(place, value, _GROUP_KEYS)
        encodings.append(_of_weights(f"{place}.weights", group.get("weights")))
        fp8_rows &= _wants_fp8_rows(f"{place}.input_activations", group.get("input_activations"))
    return encodings, fp8_rows


def _of_weights(place: str, value: object) -> Encoding:
    weights = _checked(place, value, _ROUNDING_KEYS)
    if (kind := _kind(weights)) not in _ENCODINGS:
        raise _refusal(place, f"be one of {', '.join(_ENCODINGS)}", kind)
    if (symmetric := weights.get("symmetric", True)) is not True:
        raise _refusal(f"{place}.symmetric", "be true", symmetric)
    # The others order the columns only while calibrating.
    if (order := weights.get("actorder")) not in (None, False, "weight", "static"):
        raise _refusal(f"{place}.actorder", "be weight, static or null", order)
    return _ENCODINGS[kind]


def _wants_fp8_rows(place: str, value: object) -> bool:
    """Any other dynamic rounding is left out, since it only adds error."""
    if value is None:
        return False
    activations = _checked(place, value, _ROUNDING_KEYS)
    if (dynamic := activations.get("dynamic", False)) is not True:
        raise _refusal(f"{place}.dynamic", "be true (static scales are not read)", dynamic)
    return _kind(activations) == _FP8_ROWS


def _kind(rounding: dict[str, Any]) -> str:
    strategy = rounding.get("strategy")
    block = rounding.get("block_structure" if strategy == "block" else "group_size")
    size = f" {block}" if strategy not in ("tensor", "channel") else ""
    return f"{rounding.get('type')}{rounding.get('num_bits')} {strategy}{size}"


def _checked(place: str, value: object, known: set[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        raise _refusal(place, "be an object that is not empty", value)
    for key, each in value.items():
        if each and known is not None and key not in known:
            raise _refusal(place, "have only keys that evenmoe knows", key)
    return value


def _refusal(place: str, rule: str, got: object) -> ValueError:
    return ValueError(load_error(f"{place} in config.json", rule, shown(got)))
