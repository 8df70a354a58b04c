"""What a compressed-tensors config means."""

from collections.abc import Iterator

from evenmoe._checkpoint import encodings
from evenmoe._checkpoint.encodings import FP8_BLOCKS, INT4_GROUPS, WHOLE, Encoding
from evenmoe._checkpoint.messages import shown
from evenmoe._checkpoint.section import Section

_INT4 = {"int4 channel": WHOLE} | {f"int4 group {size}": size for size in INT4_GROUPS}
# By the type, the bits, the strategy and its block.
_ENCODINGS = {
    "float8 tensor": [encodings.FP8_TENSOR],
    "float8 channel": [encodings.FP8_CHANNEL],
    **{f"float8 block {[side, side]}": [encodings.fp8_block(side)] for side in FP8_BLOCKS},
    "float8 group 128": [encodings.FP8_ROW],
    "float8 group 32": [encodings.MXFP8],
    "float4 group 32": [encodings.MXFP4],
    "float4 tensor_group 16": [encodings.NVFP4],
    "int8 tensor": encodings.int8(WHOLE),
    "int8 channel": encodings.int8(1),
    **{kind: [encodings.int4(size, symmetric=True)] for kind, size in _INT4.items()},
}
# What activations that are not wholly dynamic add to a matrix.
_STATIC = {
    "float8 tensor": [encodings.INPUT_SCALE],
    "int8 tensor": [encodings.UNUSED_INPUT_SCALE, encodings.UNUSED_INPUT_ZERO],
    "float4 tensor_group 16": [encodings.UNUSED_INPUT_GLOBAL_SCALE],
}
# Keys that are read below, or that change nothing in a matrix.
_SCHEME_KEYS = {
    *("quant_method", "version", "format", "config_groups", "ignore", "kv_cache_scheme"),
    *("quantization_status", "global_compression_ratio"),
}
_GROUP_KEYS = {"targets", "format", "weights", "input_activations"}
_ROUNDING_KEYS = {
    *("type", "num_bits", "strategy", "group_size", "block_structure", "symmetric", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}


def encodings_of(scheme: Section) -> Iterator[Encoding]:
    for group in scheme.only(_SCHEME_KEYS).parts("config_groups"):
        rows, extras = _of_weights(group.only(_GROUP_KEYS).part("weights")), []
        inputs = _activations(group)
        if inputs is not None and inputs.values.get("dynamic") is not True:
            extras = _STATIC[_kind_among(inputs, list(_STATIC), ", or be dynamic")]
        yield from (row.plus(*extras) for row in rows)


def wants_fp8_rows(scheme: Section) -> bool:
    """In every group. Any other dynamic rounding is left out, since it only adds error."""
    inputs = map(_activations, scheme.parts("config_groups"))
    return all(each is not None and _kind(each) == "float8 group 128" for each in inputs)


def _of_weights(weights: Section) -> list[Encoding]:
    kind = _kind_among(weights.only(_ROUNDING_KEYS), list(_ENCODINGS))
    # These order the columns only while calibrating.
    weights.choice("actorder", ("weight", "static", False, None))
    if weights.choice("symmetric", (True, False) if kind in _INT4 else (True,), True):
        return _ENCODINGS[kind]
    return [encodings.int4(_INT4[kind], symmetric=False)]


def _activations(group: Section) -> Section | None:
    if group.values.get("input_activations") is None:
        return None
    return group.part("input_activations").only(_ROUNDING_KEYS)


def _kind_among(rounding: Section, kinds: list[str], otherwise: str = "") -> str:
    if (kind := _kind(rounding)) not in kinds:
        raise rounding.refusal(f"be one of {', '.join(kinds)}{otherwise}", shown(kind))
    return kind


def _kind(rounding: Section) -> str:
    get = rounding.values.get
    block = get("block_structure" if get("strategy") == "block" else "group_size")
    size = f" {block}" if get("strategy") not in ("tensor", "channel") else ""
    return f"{get('type')}{get('num_bits')} {get('strategy')}{size}"
