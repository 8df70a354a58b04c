"""What a ``quantization_config`` means: the encodings that a checkpoint's matrices may have.

A matrix's own tensors tell which it has, if any, so no list of modules and no pattern is ever run.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from evenmoe._checkpoint import awq_gptq, compressed_tensors, encodings, modelopt
from evenmoe._checkpoint.encodings import FP8_BLOCKS, MX_BLOCK, Encoding
from evenmoe._checkpoint.reader import Checkpoint
from evenmoe._checkpoint.section import Section

# Those that are checked, and those that only say which modules are quantised.
_COMMON_KEYS = {
    *("quant_method", "scale_fmt", "modules_to_not_convert", "modules_to_convert"),
    *("ignored_layers", "packed_modules_mapping"),
}
_FP8_KEYS = _COMMON_KEYS | {"weight_block_size", "activation_scheme", "fmt", "expert_dtype"}
_DEEPSEEK_SCALES = "_scale_inv", ".scale"  # V3's name, and V4's.
# The endings of scales, and the methods that have them.
MARKS = {
    "_scales": ("mxfp4",),
    "_scale_inv": ("fp8", "mxfp8"),
    "_scale": ("compressed-tensors", "modelopt"),
    ".scales": ("awq", "gptq"),
}


class Scheme(NamedTuple):
    """``fields`` is the config itself, and ``fp8_rows`` whether it wants fp8 in groups of 128."""

    method: str
    fields: dict[str, Any]
    encodings: tuple[Encoding, ...]
    fp8_rows: bool

    @property
    def scale_format(self) -> str:
        return "ue8m0" if self.fields.get("scale_fmt") == "ue8m0" else "float32"

    def rounds(self, used: Iterable[Encoding]) -> bool:
        """Whether a layer with these matrices has ``quantize_activations`` by default."""
        static = [any(field.role == "input_scales" for field in each.fields) for each in used]
        return bool(static) and (self.fp8_rows or all(static))


def _gpt_oss(scheme: Section) -> Iterator[Encoding]:
    scheme.only(_COMMON_KEYS)
    yield encodings.GPT_OSS


def _block_of(scheme: Section, blocks: list[list[int]], *expert_types: str) -> int:
    scheme.choice("activation_scheme", ("dynamic",), "dynamic")
    scheme.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    scheme.choice("expert_dtype", (*expert_types, None))
    return int(scheme.only(_FP8_KEYS).choice("weight_block_size", blocks, blocks[0])[1])


def _fp8(scheme: Section) -> Iterator[Encoding]:
    side = _block_of(scheme, [[side, side] for side in FP8_BLOCKS], "fp8", "fp4")
    yield from (encodings.deepseek_fp8(side, suffix) for suffix in _DEEPSEEK_SCALES)
    if scheme.values.get("expert_dtype") == "fp4":
        yield from map(encodings.deepseek_fp4, _DEEPSEEK_SCALES)


def _mxfp8(scheme: Section) -> Iterator[Encoding]:
    _block_of(scheme, [[1, MX_BLOCK]], "fp8")
    yield encodings.MINIMAX_MXFP8


_METHODS: dict[str, Callable[[Section], Iterator[Encoding]]] = {
    "fp8": _fp8,
    "mxfp4": _gpt_oss,
    "mxfp8": _mxfp8,
    "compressed-tensors": compressed_tensors.encodings_of,
    "modelopt": modelopt.encodings_of,
    "awq": awq_gptq.of_awq,
    "gptq": awq_gptq.of_gptq,
}


def scheme_in(operation: str, config: dict[str, Any]) -> Scheme | None:
    """That of config.json. Any that cannot be followed is refused."""
    if not (fields := config.get("quantization_config")):
        return None
    scheme = Section(operation, "config.json", "quantization_config", fields)
    if "quant_algo" in fields:  # Early releases of ModelOpt name no method.
        scheme.values = {"quant_method": "modelopt"} | fields
    if fields.get("quant_method") in ("fp8", "mxfp8") and config.get("expert_dtype"):
        scheme.values = fields | {"expert_dtype": config["expert_dtype"]}
    method, model = scheme.choice("quant_method", tuple(_METHODS)), config.get("model_type")
    if (method == "mxfp4") != (model == "gpt_oss"):
        rule = "be mxfp4 for gpt_oss, and for no other model"
        raise scheme.refusal(rule, f"{method} for {model}", "quant_method")
    return _read(scheme, fields)


def scheme_beside(checkpoint: Checkpoint) -> Scheme | None:
    """ModelOpt's own file, for a config.json without a scheme. A plain model is not asked."""
    if not any(name.endswith("weight_scale") for name in checkpoint.names()):
        return None
    if (path := checkpoint.find(modelopt.FILE)) is None:
        return None
    fields = checkpoint.read_json(modelopt.FILE, path) | {"quant_method": "modelopt"}
    return _read(Section(checkpoint.operation, modelopt.FILE, "the object", fields), fields)


def _read(scheme: Section, fields: dict[str, Any]) -> Scheme:
    method = scheme.values["quant_method"]
    allowed = tuple(dict.fromkeys(_METHODS[method](scheme)))
    scheme.choice("scale_fmt", ("float", "ue8m0", None))
    fp8_rows = method == "fp8"
    if method == "compressed-tensors":
        fp8_rows = compressed_tensors.wants_fp8_rows(scheme)
    return Scheme(method, fields, allowed, fp8_rows)
