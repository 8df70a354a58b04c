"""gpt-oss's MXFP4, DeepSeek's block fp8 and MiniMax's MXFP8, and what their tensors must be."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe._checkpoint.messages import shown
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.library import error_message

BLOCK = 128
MX_BLOCK = 32
MX_BLOCK_BYTES = 16
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float8_e8m0fnu)

# Those that are checked, and those that only say which modules are quantised.
_COMMON_KEYS = {
    *("quant_method", "scale_fmt", "modules_to_not_convert", "modules_to_convert"),
    *("ignored_layers", "packed_modules_mapping"),
}
_FP8_KEYS = _COMMON_KEYS | {"weight_block_size", "activation_scheme", "fmt", "expert_dtype"}
_KNOWN_KEYS = {"mxfp4": _COMMON_KEYS, "fp8": _FP8_KEYS, "mxfp8": _FP8_KEYS}
_BLOCKS = {"fp8": [BLOCK, BLOCK], "mxfp8": [1, MX_BLOCK]}
_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Header(NamedTuple):
    """What is known of a tensor without reading it."""

    dtype: torch.dtype | str
    shape: Sequence[int]

    @classmethod
    def of(cls, entry: Any) -> "Header":
        """From a safetensors slice."""
        return cls(_TYPES.get(entry.get_dtype(), entry.get_dtype()), entry.get_shape())


def method_of(operation: str, config: dict[str, Any], *others: str) -> str | None:
    """Returns "fp8", "mxfp4", None, or one of ``others``. Any other scheme is refused."""
    scheme = config.get("quantization_config")
    if not scheme:
        return None

    def require(source: dict[str, Any], key: str, allowed: Sequence[Any], default: Any) -> None:
        if (value := source.get(key, default)) not in allowed:
            rule = f"be {' or '.join(map(str, allowed))}"
            raise ValueError(error_message(operation, f"{key} in config.json", rule, repr(value)))

    if not isinstance(scheme, dict):
        place = "quantization_config in config.json"
        raise ValueError(error_message(operation, place, "be an object", repr(scheme)))
    require(scheme, "quant_method", ("fp8", "mxfp4", *others), None)
    method: str = scheme["quant_method"]
    if (method == "mxfp4") != (config.get("model_type") == "gpt_oss"):
        rule = "be mxfp4 for gpt_oss, and for no other model"
        got = f"{method} for {config.get('model_type')}"
        raise ValueError(error_message(operation, "quant_method in config.json", rule, got))
    if method not in _KNOWN_KEYS:  # It has a module of its own, which checks them.
        return method
    if block := _BLOCKS.get(method):
        require(scheme, "weight_block_size", (block,), block)
        require(scheme, "activation_scheme", ("dynamic",), "dynamic")
        require(scheme, "fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        for source in (config, scheme):
            require(source, "expert_dtype", ("fp8", None), None)
    require(scheme, "scale_fmt", ("float", "ue8m0", None), None)
    for key, value in scheme.items():
        if value and key not in _KNOWN_KEYS[method]:
            place, got = "quantization_config in config.json", f"{shown(key)}: {shown(value)}"
            raise ValueError(
                error_message(operation, place, "have only keys that evenmoe knows", got)
            )
    return method


def has_ue8m0_scales(config: dict[str, Any]) -> bool:
    """Whether a config that ``method_of`` has passed wants activations scaled by powers of two."""
    return bool(config["quantization_config"].get("scale_fmt") == "ue8m0")


def check_tensor(
    operation: str,
    name: str,
    found: Header | Tensor,
    types: Sequence[torch.dtype],
    *shapes: Sequence[int],
) -> None:
    """The tensor has one of the types and one of the shapes."""
    if found.dtype not in types:
        rule = "be " + " or ".join(str(dtype).removeprefix("torch.") for dtype in types)
        raise TypeError(error_message(operation, name, rule, found.dtype))
    allowed = [list(shape) for shape in shapes]
    if list(found.shape) not in allowed:
        rule = "have shape " + " or ".join(dict.fromkeys(map(str, allowed)))
        raise ValueError(error_message(operation, name, rule, list(found.shape)))


def check_fp8(
    operation: str, name: str, data: Header | Tensor, scales: Header | Tensor, scales_name: str = ""
) -> None:
    """A gate and an up in one tensor may be cut into blocks together or apart."""
    check_tensor(operation, name, data, [torch.float8_e4m3fn], data.shape)
    parts = (2, 1) if name.endswith("gate_up_proj") else (1,)
    shapes = (scales_shape(data.shape, each) for each in parts)
    check_tensor(operation, scales_name or f"{name}_scale_inv", scales, SCALE_TYPES, *shapes)


def check_headers(operation: str, method: str | None, headers: dict[str, Header]) -> None:
    """A whole checkpoint's, for a loader that would cast the codes, or drop their scales."""
    for name, header in headers.items():
        is_mx = name.endswith(("_proj_blocks", "_proj_scales"))
        if method is None:
            is_fp8 = header.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
            if is_mx or is_fp8 or name.endswith("_scale_inv"):
                rule = f"have a quantization_config, since {shown(name)} is quantised"
                raise ValueError(error_message(operation, "config.json", rule, "none"))
        elif method == "fp8":
            places = f"{name}_scale_inv", name.removesuffix(".weight") + ".scale"
            scales = next((place for place in places if place in headers), None)
            if scales is not None and len(header.shape) > 1:
                check_fp8(operation, name, header, headers[scales], scales)
            elif header.dtype == torch.float8_e4m3fn and f"{name}_scale" not in headers:
                rule = f"hold {name}_scale_inv"
                raise ValueError(error_message(operation, "the checkpoint", rule, "no such tensor"))
        elif is_mx:
            check_tensor(operation, name, header, [torch.uint8], header.shape)


def scales_shape(shape: Sequence[int], parts: int = 1) -> list[int]:
    """For matrices whose rows are so many equal parts, each cut into blocks by itself."""
    *stack, rows, columns = shape
    return [*stack, parts * -(-(rows // parts) // BLOCK), -(-columns // BLOCK)]


def mx_shapes(shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """Those of gpt-oss's blocks and scales, for [E, N, K] values."""
    scales = [*shape[:-1], -(-shape[-1] // MX_BLOCK)]
    return [*scales, MX_BLOCK_BYTES], scales


def check_unambiguous(operation: str, name: str, shape: Sequence[int]) -> None:
    """For a gate and an up that were saved as one tensor of this shape."""
    if shape[-2] // 2 % BLOCK and scales_shape(shape) == scales_shape(shape, 2):
        rule = f"hold the gate and the up apart, or have an I that is a multiple of {BLOCK}"
        got = f"I={shape[-2] // 2}, where its blocks may or may not start anew at the up"
        raise ValueError(error_message(operation, name, rule, got))


def block_fp8(data: Tensor, scales: Tensor, parts: int = 1) -> QuantizedTensor:
    """Matrices over ``data`` itself, from scales of either ``scales_shape``.

    Where a part ends inside a block, no grid over the whole fits, so each row gets its own scales.
    """
    scales, rows = scales.float(), data.shape[-2] // parts
    if parts == 1 or rows % BLOCK == 0 or list(scales.shape) != scales_shape(data.shape, parts):
        return QuantizedTensor(data, scales, "fp8_block")
    by_row = scales.unflatten(-2, (parts, -1)).repeat_interleave(BLOCK, dim=-2)[..., :rows, :]
    return QuantizedTensor(data, by_row.flatten(-3, -2).contiguous(), "fp8_row")
