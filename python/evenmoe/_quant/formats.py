"""The core's table of formats, and the ops that convert their plain tensors.

Here blocks always run along the last axis.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._torch.library import define, error_message, stream_of
from evenmoe._torch.limits import MAX_ROWS, check_limit

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Format(NamedTuple):
    """A row of the core's kFormats, copied into plain values that torch.compile can trace."""

    elements: tuple[torch.dtype, ...]  # The first is the default.
    packing: int
    scales: torch.dtype
    block: tuple[int | None, ...]  # The rows and columns that share a scale; None for all.
    is_mx: bool
    one_scale_a_matrix: bool
    is_transposable: bool
    has_fast_layout: bool


# In the core's order, less the first, which is that of plain tensors.
FORMATS = {
    row.name: Format(
        elements=tuple(getattr(torch, name) for name in row.dtypes),
        packing=row.packing,
        scales=getattr(torch, row.scale_dtype),
        block=tuple(None if extent == _core.whole_axis else extent for extent in row.block),
        is_mx=row.is_mx,
        one_scale_a_matrix=row.one_scale_a_matrix,
        is_transposable=row.is_transposable,
        has_fast_layout=row.has_fast_layout,
    )
    for row in _core.formats()[1:]
}


def format_named(operation: str, name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        rule = f"be one of {', '.join(FORMATS)}"
        raise ValueError(error_message(operation, "format", rule, repr(name)))
    return FORMATS[name]


def data_shape(format: str, shape: Sequence[int]) -> list[int]:
    return [*shape[:-1], shape[-1] // FORMATS[format].packing]


def scales_shape(format: str, shape: Sequence[int]) -> list[int]:
    """For values of any rank, whose sizes may be symbolic."""
    traits = FORMATS[format]
    if traits.one_scale_a_matrix:
        return list(shape[:-2]) or [1]
    matrix = zip(shape[-2:], traits.block[-len(shape) :], strict=True)
    return [*shape[:-2], *[1 if n is None else (size + n - 1) // n for size, n in matrix]]


def _stack(tensor: Tensor) -> Tensor:
    """With three axes; a view wherever the strides allow one."""
    shape = [1, *tensor.shape]
    return tensor.reshape(math.prod(shape[:-2]), shape[-2], shape[-1])


def _stacks(data: Tensor, scales: Tensor, format: str) -> tuple[Tensor, Tensor]:
    return _stack(data), scales.flatten() if FORMATS[format].one_scale_a_matrix else _stack(scales)


def new_parts(
    like: Tensor, shape: Sequence[int], format: str, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Empty elements and scales in the standard layout, for values of this shape."""
    traits = FORMATS[format]
    data = like.new_empty(data_shape(format, shape), dtype=dtype or traits.elements[0])
    return data, like.new_empty(scales_shape(format, shape), dtype=traits.scales)


def _new_quantized(
    values: Tensor, format: str, dtype: torch.dtype, _: str
) -> tuple[Tensor, Tensor]:
    check_limit("quantize", "the length of w along axis", values.shape[-1], MAX_ROWS)
    if FORMATS[format].one_scale_a_matrix:
        check_limit("quantize", "the number of matrices", math.prod(values.shape[:-2]), MAX_ROWS)
    return new_parts(values, values.shape, format, dtype)


def _quantize(
    values: Tensor, format: str, dtype: torch.dtype, rounding: str
) -> tuple[Tensor, Tensor]:
    data, scales = _new_quantized(values, format, dtype, rounding)
    if values.numel() == 0:
        scales.fill_(1)  # An empty matrix has a scale too, which the core leaves alone.
    out = *_stacks(data, scales, format), format, None
    _core.quantize(_stack(values), out, rounding, stream_of(values))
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
    quantized = data, scales, format, shape[-2:] if scales is None else None
    _core.dequantize(quantized, _stack(out), stream_of(out))
    return out


def _new_fast(data: Tensor, _scales: Tensor, format: str) -> Tensor:
    rows, columns = int(data.shape[-2]), int(data.shape[-1]) * FORMATS[format].packing
    return data.new_empty((math.prod(data.shape[:-2]), _core.fast_layout_bytes(rows, columns)))


def _to_fast(data: Tensor, scales: Tensor, format: str) -> Tensor:
    out = _new_fast(data, scales, format)
    _core.to_fast_layout((data, scales, format, None), out, stream_of(out))
    return out


def _from_fast(fast: Tensor, shape: Sequence[int], format: str) -> tuple[Tensor, Tensor]:
    data, scales = new_parts(fast, shape, format)
    packed = fast, None, format, shape[-2:]
    _core.from_fast_layout(packed, (data, scales, format, None), stream_of(fast))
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
to_fast_op = define(
    "to_fast_layout(Tensor data, Tensor scales, str format) -> Tensor", _to_fast, _new_fast
)
from_fast_op = define(
    "from_fast_layout(Tensor fast, SymInt[] shape, str format) -> (Tensor, Tensor)",
    _from_fast,
    new_parts,
)
