"""The core's table of formats, and the ops that convert their plain tensors.

Here blocks always run along the last axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._torch.library import check_type, define, error_message, stream_of
from evenmoe._torch.limits import MAX_ROWS, check_limit

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Of matrices in the fast layout: their rows, their columns, the place of their scales' type among
# the format's, and 1 if they have zero points.
Fast = tuple[int, int, int, int]


class Format(NamedTuple):
    """A row of the core's kFormats, copied into plain values that torch.compile can trace."""

    elements: tuple[torch.dtype, ...]  # The first is the default.
    packing: int
    scales: tuple[torch.dtype, ...]
    extra: str | None  # What it may have beside them: "zeros" or "global_scales".
    block: tuple[int | None, ...]  # The rows and columns that share a scale; None for all.
    is_mx: bool
    one_scale_a_matrix: bool
    is_transposable: bool
    has_fast_layout: bool
    rounds_values: bool


# In the core's order, less the first, which is that of plain tensors.
FORMATS = {
    row.name: Format(
        elements=tuple(getattr(torch, name) for name in row.dtypes),
        packing=row.packing,
        scales=tuple(getattr(torch, name) for name in row.scale_dtypes),
        extra=(None, "zeros", "global_scales")[row.extra],
        block=tuple(None if extent == _core.whole_axis else extent for extent in row.block),
        is_mx=row.is_mx,
        one_scale_a_matrix=row.one_scale_a_matrix,
        is_transposable=row.is_transposable,
        has_fast_layout=row.has_fast_layout,
        rounds_values=row.rounds_values,
    )
    for row in _core.formats()[1:]
}


def family_of(format: str) -> str:
    """Its name without a group size, as "int4" is of "int4_g32"."""
    return format.partition("_g")[0]


def format_named(operation: str, name: str, group_size: int | None = None) -> str:
    """The row of FORMATS that a name and a group size choose."""
    if not isinstance(name, str) or name not in FORMATS:
        rule = f"be one of {', '.join(FORMATS)}"
        raise ValueError(error_message(operation, "format", rule, repr(name)))
    if group_size is None:
        return name
    check_type(operation, "group_size", group_size, int)
    rows = {row.block[1]: key for key, row in FORMATS.items() if name in (key, family_of(key))}
    if group_size not in rows:
        rule = f"be {' or '.join(map(str, rows))} for {name}"
        raise ValueError(error_message(operation, "group_size", rule, group_size))
    return rows[group_size]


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


def standard_operand(format: str, data: Tensor, scales: Tensor, extra: Tensor | None = None) -> Any:
    """A stack in the standard layout, as the core takes it."""
    scales = scales.flatten() if FORMATS[format].one_scale_a_matrix else _stack(scales)
    return _stack(data), scales, None if extra is None else _stack(extra), format, None


def new_parts(
    like: Tensor,
    shape: Sequence[int],
    format: str,
    dtype: torch.dtype | None = None,
    scale_type: int = 0,
    has_zeros: bool = False,
) -> list[Tensor]:
    """Empty elements, scales and any extra in the standard layout, for values of this shape."""
    traits, blocks = FORMATS[format], scales_shape(format, shape)
    data = like.new_empty(data_shape(format, shape), dtype=dtype or traits.elements[0])
    parts = [data, like.new_empty(blocks, dtype=traits.scales[scale_type])]
    if traits.extra == "global_scales":
        parts.append(like.new_empty([*shape[:-1], 1], dtype=torch.float32))
    return [*parts, like.new_empty(blocks, dtype=torch.uint8)] if has_zeros else parts


def _new_quantized(
    values: Tensor, format: str, dtype: torch.dtype, _: str, has_zeros: bool
) -> list[Tensor]:
    traits = FORMATS[format]
    check_limit("quantize", "the length of w along axis", values.shape[-1], MAX_ROWS)
    if traits.one_scale_a_matrix or traits.extra == "global_scales":
        check_limit("quantize", "the number of matrices", math.prod(values.shape[:-2]), MAX_ROWS)
    halves = values.dtype == torch.float16 and values.dtype in traits.scales
    scale_type = traits.scales.index(values.dtype) if halves else 0
    return new_parts(values, values.shape, format, dtype, scale_type, has_zeros)


def _quantize(
    values: Tensor, format: str, dtype: torch.dtype, rounding: str, has_zeros: bool
) -> list[Tensor]:
    parts = _new_quantized(values, format, dtype, rounding, has_zeros)
    if values.numel() == 0:
        for part in parts[1:]:
            part.fill_(1)  # An empty matrix has a scale too, which the core leaves alone.
    _core.quantize(_stack(values), standard_operand(format, *parts), rounding, stream_of(values))
    return parts


def _new_values(data: Tensor, *arguments: Any) -> Tensor:
    *_, shape, dtype = arguments
    check_limit("dequantize", "the length along axis", shape[-1], MAX_ROWS)
    return data.new_empty(shape, dtype=dtype)


def _dequantize(
    data: Tensor,
    scales: Tensor | None,
    extra: Tensor | None,
    format: str,
    fast: Sequence[int] | None,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """Only the fast layout has no scales."""
    out = _new_values(data, shape, dtype)
    packed: Any = data, None, None, format, fast
    quantized = packed if scales is None else standard_operand(format, data, scales, extra)
    _core.dequantize(quantized, _stack(out), stream_of(out))
    return out


def fast_of(format: str, data: Tensor, scales: Tensor, extra: Tensor | None) -> Fast:
    """What the fast layout of these would hold."""
    traits = FORMATS[format]
    has_zeros = traits.extra == "zeros" and extra is not None
    columns = data.shape[-1] * traits.packing
    return data.shape[-2], columns, traits.scales.index(scales.dtype), int(has_zeros)


def _new_fast(data: Tensor, scales: Tensor, extra: Tensor | None, format: str) -> Tensor:
    size = _core.fast_layout_bytes(format, list(map(int, fast_of(format, data, scales, extra))))
    return data.new_empty((math.prod(data.shape[:-2]), size))


def _to_fast(data: Tensor, scales: Tensor, extra: Tensor | None, format: str) -> Tensor:
    out = _new_fast(data, scales, extra, format)
    _core.to_fast_layout((data, scales, extra, format, None), out, stream_of(out))
    return out


def new_standard(like: Tensor, stack: Sequence[int], format: str, fast: Fast) -> list[Tensor]:
    """Room for the parts of matrices in the fast layout, with ``stack`` for leading axes."""
    return new_parts(like, [*stack, *fast[:2]], format, None, fast[2], bool(fast[3]))


def _from_fast(packed: Tensor, stack: Sequence[int], format: str, fast: Fast) -> list[Tensor]:
    parts = new_standard(packed, stack, format, fast)
    source = packed, None, None, format, fast
    _core.from_fast_layout(source, standard_operand(format, *parts), stream_of(packed))
    return parts


quantize_op = define(
    "quantize(Tensor values, str format, ScalarType dtype, str scale_rounding, bool has_zeros)"
    " -> Tensor[]",
    _quantize,
    _new_quantized,
)
dequantize_op = define(
    "dequantize(Tensor data, Tensor? scales, Tensor? extra, str format, SymInt[]? fast,"
    " SymInt[] shape, ScalarType dtype) -> Tensor",
    _dequantize,
    _new_values,
)
to_fast_op = define(
    "to_fast_layout(Tensor data, Tensor scales, Tensor? extra, str format) -> Tensor",
    _to_fast,
    _new_fast,
)
from_fast_op = define(
    "from_fast_layout(Tensor packed, SymInt[] stack, str format, SymInt[] fast) -> Tensor[]",
    _from_fast,
    new_standard,
)
