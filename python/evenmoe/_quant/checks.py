"""Checks what ``quantize`` and QuantizedTensor are given."""

from collections.abc import Sequence

import torch
from torch import Tensor

from evenmoe._quant.formats import FORMATS, family_of, scales_shape
from evenmoe._torch.library import check_type, error_message

_NAME = "QuantizedTensor"


def names_of(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def check_dtype(
    operation: str, argument: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]
) -> None:
    if dtype not in allowed:
        raise TypeError(
            error_message(operation, argument, f"be {names_of(allowed)}", names_of([dtype]))
        )


def checked_axis(operation: str, argument: str, axis: int, rank: int) -> int:
    check_type(operation, argument, axis, int)
    if not -rank <= axis < rank:
        raise ValueError(error_message(operation, argument, f"be from {-rank} to {rank - 1}", axis))
    return axis % rank


def checked_block_axis(operation: str, name: str, tensor: Tensor, format: str, axis: int) -> int:
    if tensor.dim() == 0:
        raise ValueError(error_message(operation, name, "have an axis", "a scalar"))
    position = checked_axis(operation, "axis", axis, tensor.dim())
    if FORMATS[format].is_transposable and position < tensor.dim() - 2:
        raise ValueError(
            error_message(operation, "axis", f"be one of the last two for {format}", axis)
        )
    return position


def checked_parts(
    data: Tensor, scales: Tensor, format: str, axis: int, infers_group: bool
) -> tuple[str, int]:
    """Returns the format, whose group size the scales may tell, and the axis counted from 0."""
    check_type(_NAME, "data", data, Tensor)
    traits = FORMATS[format]
    check_dtype(_NAME, f"{format} data", data.dtype, traits.elements)
    _check_beside(data, "scales", scales, format, traits.scales)
    axis = checked_block_axis(_NAME, "data", data, format, axis)
    sizes = list(data.shape)
    length = sizes.pop(axis) * traits.packing

    def expected(format: str) -> list[int]:
        shape = scales_shape(format, [*sizes, length])
        if not traits.one_scale_a_matrix:
            shape.insert(axis, shape.pop())
        return shape

    if list(scales.shape) == expected(format) or (
        traits.one_scale_a_matrix and scales.shape == (1,)
    ):
        return format, axis
    for other, row in FORMATS.items():
        # With a short last group, so many scales could also be those of an unknown size.
        whole = infers_group and family_of(other) == format and length % (row.block[1] or 1) == 0
        if whole and list(scales.shape) == expected(other):
            return other, axis
    rule = f"have shape {expected(format)}, for data of shape {list(data.shape)}"
    raise ValueError(error_message(_NAME, f"{format} scales", rule, list(scales.shape)))


def checked_extra(
    scales: Tensor, format: str, axis: int, zeros: Tensor | None, global_scales: Tensor | None
) -> Tensor | None:
    """The zero points or the global scales, with the axes of the scales."""
    kind = FORMATS[format].extra
    for name, given in (("zeros", zeros), ("global_scales", global_scales)):
        if given is not None and name != kind:
            raise ValueError(error_message(_NAME, name, f"be left out for {format}", "a tensor"))
    shape = list(scales.shape)
    if zeros is not None:
        _check_beside(scales, "zeros", zeros, format, [torch.uint8])
        if list(zeros.shape) != shape:
            rule = f"have shape {shape} like the scales"
            raise ValueError(error_message(_NAME, "zeros", rule, list(zeros.shape)))
    if kind != "global_scales":
        return zeros
    if global_scales is None:
        raise ValueError(error_message(_NAME, kind, f"be given for {format}", None))
    _check_beside(scales, kind, global_scales, format, [torch.float32])
    shape[axis] = 1
    if list(global_scales.shape) == shape:
        return global_scales
    each = _for_each_matrix(kind, global_scales, shape, axis, f", or {shape} with one a row")
    return each.view(-1, *[1] * (len(shape) - 1)).expand(shape).contiguous()


def checked_input_scales(
    operation: str, given: Tensor | None, like: Tensor, format: str, axis: int
) -> Tensor | None:
    """One for each matrix of a tensor with the rank, first axis and device of ``like``."""
    if given is None:
        return None
    _check_beside(like, "input_scales", given, format, [torch.float32], operation)
    return _for_each_matrix("input_scales", given.detach(), like.shape, axis, "", operation)


def _for_each_matrix(
    name: str, given: Tensor, shape: Sequence[int], axis: int, other: str, operation: str = _NAME
) -> Tensor:
    count = shape[0] if len(shape) == 3 and axis > 0 else 1
    if list(given.shape) not in ([], [1], [count]):
        rule = f"have shape [{count}] with one a matrix{other}"
        raise ValueError(error_message(operation, name, rule, list(given.shape)))
    return given.expand(count).contiguous()


def _check_beside(
    data: Tensor,
    name: str,
    part: Tensor,
    format: str,
    dtypes: Sequence[torch.dtype],
    operation: str = _NAME,
) -> None:
    check_type(operation, name, part, Tensor)
    check_dtype(operation, f"{format} {name}", part.dtype, dtypes)
    if part.device != data.device:
        rule = f"be on {data.device} like {'data' if operation == _NAME else 'w'}"
        raise ValueError(error_message(operation, name, rule, part.device))
