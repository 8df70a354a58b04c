"""The quantised formats' shapes and types, and the ops that convert their plain tensors.

Here blocks always run along the last axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._torch.library import (
    capsule,
    define,
    error_message,
    extent,
    new_workspace,
    optional_capsule,
    stream_of,
)
from evenmoe._torch.limits import MAX_ROWS, check_limit

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Format(NamedTuple):
    elements: tuple[torch.dtype, ...]  # The first is the default.
    scales: torch.dtype
    block: tuple[int, int] | None  # The rows and columns that share a scale; None for a matrix.


FORMATS = {
    "mxfp4": Format((torch.uint8,), torch.uint8, (1, 32)),
    "mxfp8": Format((_E4M3,), torch.uint8, (1, 32)),
    "mxfp8_e5m2": Format((_E5M2,), torch.uint8, (1, 32)),
    "fp8": Format((_E4M3, _E5M2, torch.float8_e4m3fnuz), torch.float32, None),
    "fp8_block": Format((_E4M3,), torch.float32, (128, 128)),
    "fp8_row": Format((_E4M3,), torch.float32, (1, 128)),
}


def format_named(operation: str, name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        rule = f"be one of {', '.join(FORMATS)}"
        raise ValueError(error_message(operation, "format", rule, repr(name)))
    return FORMATS[name]


def spans_rows(format: str) -> bool:
    """Whether its scales treat a matrix's rows and columns alike."""
    return format in ("fp8", "fp8_block")


def values_per_element(format: str) -> int:
    return 2 if format == "mxfp4" else 1


def scales_shape(format: str, shape: Sequence[int]) -> list[int]:
    block = FORMATS[format].block
    if block is None:
        return list(shape[:-2]) or [1]
    rows = [(size + block[0] - 1) // block[0] for size in shape[-2:-1]]
    return [*shape[:-2], *rows, (shape[-1] + block[1] - 1) // block[1]]


def raw_operand(
    data: Tensor, scales: Tensor | None, format: str, fast_shape: Sequence[int] | None
) -> Any:
    """What the core takes for an operand. The format of a plain tensor is "none"."""
    fast = (fast_shape[0], fast_shape[1]) if fast_shape else None
    return capsule(data), format, optional_capsule(scales), fast


def _stack(tensor: Tensor) -> Tensor:
    """With three axes; a view wherever the strides allow one."""
    shape = [1, *tensor.shape]
    return tensor.reshape(math.prod(shape[:-2]), shape[-2], shape[-1])


def _stacks(data: Tensor, scales: Tensor, format: str) -> tuple[Tensor, Tensor]:
    return _stack(data), scales.flatten() if format == "fp8" else _stack(scales)


def _new_standard(
    like: Tensor, shape: Sequence[int], format: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    data = like.new_empty((*shape[:-1], shape[-1] // values_per_element(format)), dtype=dtype)
    return data, like.new_empty(scales_shape(format, shape), dtype=FORMATS[format].scales)


def _new_quantized(
    values: Tensor, format: str, dtype: torch.dtype, _: str
) -> tuple[Tensor, Tensor]:
    check_limit("quantize", "the length of w along axis", values.shape[-1], MAX_ROWS)
    if format == "fp8":
        check_limit("quantize", "the number of matrices", math.prod(values.shape[:-2]), MAX_ROWS)
    return _new_standard(values, values.shape, format, dtype)


def _quantize(
    values: Tensor, format: str, dtype: torch.dtype, rounding: str
) -> tuple[Tensor, Tensor]:
    data, scales = _new_quantized(values, format, dtype, rounding)
    if values.numel() == 0:
        scales.fill_(1)  # An empty matrix has a scale too, which the core leaves alone.
    values = _stack(values)
    workspace = new_workspace(values, _core.quantize_workspace_bytes(format, len(values)))
    out = raw_operand(*_stacks(data, scales, format), format, None)
    _core.quantize(capsule(values), out, rounding, extent(workspace), stream_of(values))
    return data, scales


def _new_values(
    data: Tensor, _scales: Tensor | None, _format: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    check_limit("dequantize", "the length along axis", shape[-1], MAX_ROWS)
    return data.new_empty(shape, dtype=dtype)


def _dequantize(
    data: Tensor, scales: Tensor | None, format: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Only the fast layout has no scales."""
    out = _new_values(data, scales, format, shape, dtype)
    if scales is not None:
        data, scales = _stacks(data, scales, format)
    quantized = raw_operand(data, scales, format, shape[-2:] if scales is None else None)
    _core.dequantize(quantized, capsule(_stack(out)), stream_of(out))
    return out


def _new_fast(data: Tensor, _scales: Tensor) -> Tensor:
    size = _core.fast_layout_bytes(int(data.shape[-2]), 2 * int(data.shape[-1]))
    return data.new_empty((math.prod(data.shape[:-2]), size))


def _to_fast(data: Tensor, scales: Tensor) -> Tensor:
    out = _new_fast(data, scales)
    _core.to_fast_layout(raw_operand(data, scales, "mxfp4", None), capsule(out), stream_of(out))
    return out


def _new_unpacked(fast: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    return _new_standard(fast, shape, "mxfp4", torch.uint8)


def _from_fast(fast: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    data, scales = _new_unpacked(fast, shape)
    packed = raw_operand(fast, None, "mxfp4", shape[-2:])
    _core.from_fast_layout(packed, raw_operand(data, scales, "mxfp4", None), stream_of(fast))
    return data, scales


quantize_op = define(
    "quantize(Tensor values, str format, ScalarType dtype, str scale_rounding) -> (Tensor, Tensor)",
    _quantize,
    _new_quantized,
)
dequantize_op = define(
    "dequantize(Tensor data, Tensor? scales, str format, SymInt[] shape, ScalarType dtype)"
    " -> Tensor",
    _dequantize,
    _new_values,
)
to_fast_op = define("to_fast_layout(Tensor data, Tensor scales) -> Tensor", _to_fast, _new_fast)
from_fast_op = define(
    "from_fast_layout(Tensor fast, SymInt[] shape) -> (Tensor, Tensor)", _from_fast, _new_unpacked
)
