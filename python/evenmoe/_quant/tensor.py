import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe._quant import formats
from evenmoe._quant.formats import FLOATS, FORMATS, format_named, scales_shape, spans_rows
from evenmoe._quant.standard_view import fast_behind, plain, standard_views
from evenmoe._torch.library import check_type, error_message

_TILE_ROWS, _TILE_COLUMNS = 32, 64  # What the fast layout pads a matrix to.
_MAX_PADDING_PERCENT = 2
_PICKLE_VERSION = 1


class Spec(NamedTuple):
    """All of a QuantizedTensor but its two tensors. Slicing its experts does not change it."""

    format: str
    rank: int
    axis: int  # Of the values, from 0. The stored tensors have it last.
    fast_shape: tuple[int, int] | None  # The stored rows and columns, in the fast layout.


class QuantizedTensor:
    """Values held as narrow elements with their scales. It is frozen: it takes no gradient.

    Args:
        data: The elements; for "mxfp4", uint8 with two in a byte along ``axis``.
        scales: One a block, with the axes of ``data``. For "fp8", one a matrix, or [1] for all.
        format: "mxfp4", "mxfp8", "mxfp8_e5m2", "fp8", "fp8_block" or "fp8_row".
        axis: The one that blocks run along.

    Write to ``data`` and ``scales`` to change it. The arguments are copied if MX elements are
    not contiguous along ``axis``, or if a stack of MXFP4 matrices on a GPU is repacked.
    """

    _stored: tuple[Tensor, Tensor | None]
    _spec: Spec

    def __init__(self, data: Tensor, scales: Tensor, format: str, *, axis: int = -1) -> None:
        axis = _check_parts(data, scales, format, axis)
        data, scales = data.detach().movedim(axis, -1), scales.detach()
        if format != "fp8":
            scales = scales.movedim(axis, -1)
        if format == "mxfp4" and (fast := fast_behind(data, scales)) is not None:
            fast_shape = data.shape[-2], 2 * data.shape[-1]
            self._stored, self._spec = (fast, None), Spec(format, data.dim(), axis, fast_shape)
            return
        data, scales = plain(data), plain(scales)
        if format.startswith("mx") and data.stride(-1) != 1:
            data = data.contiguous()
        standard = self._from_stored(data, scales, Spec(format, data.dim(), axis, None))
        placed = standard._for_its_device()
        self._stored, self._spec = placed._stored, placed._spec

    @staticmethod
    def _from_stored(data: Tensor, scales: Tensor | None, spec: Spec) -> "QuantizedTensor":
        tensor = object.__new__(QuantizedTensor)
        tensor._stored, tensor._spec = (data, scales), spec
        return tensor

    @property
    def format(self) -> str:
        return self._spec.format

    @property
    def axis(self) -> int:
        """The one that blocks run along, counted from 0."""
        return self._spec.axis

    @property
    def shape(self) -> torch.Size:
        """Of the values."""
        sizes = self._stored_shape()
        return torch.Size([*sizes[: self.axis], sizes[-1], *sizes[self.axis : -1]])

    @property
    def device(self) -> torch.device:
        return self._stored[0].device

    @property
    def layout(self) -> str:
        """How the bytes are held: "standard", or "fast"."""
        return "standard" if self._spec.fast_shape is None else "fast"

    @property
    def nbytes(self) -> int:
        """As held, with the scales."""
        return sum(part.nbytes for part in self._stored if part is not None)

    @property
    def data(self) -> Tensor:
        """In the standard layout, however it is held. Writing to it changes the values."""
        return self._parts()[0]

    @property
    def scales(self) -> Tensor:
        """In the standard layout, however it is held. Writing to it changes the values."""
        return self._parts()[1]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each element times its scale, as float32, float16 or bfloat16."""
        if dtype not in FLOATS:
            raise TypeError(error_message("dequantize", "dtype", f"be {_names(FLOATS)}", dtype))
        values: Tensor = formats.dequantize_op(
            *self._stored, self.format, self._stored_shape(), dtype
        )
        return values.movedim(-1, self.axis)

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """On another device it takes the layout that suits that one."""
        device = torch.device(device)
        here = self.device
        if device.type == here.type and self._stored[0].new_empty(0, device=device).device == here:
            return self
        data, scales = self._standard()
        spec = self._spec._replace(fast_shape=None)
        return self._from_stored(data.to(device), scales.to(device), spec)._for_its_device()

    def with_layout(self, layout: str) -> "QuantizedTensor":
        """The same bytes in the "standard" layout or, for MXFP4 matrices, the "fast" one."""
        if layout not in ("standard", "fast"):
            rule = "be one of standard, fast"
            raise ValueError(error_message("with_layout", "layout", rule, repr(layout)))
        if layout == self.layout:
            return self
        format, rank, axis, _ = self._spec
        if layout == "standard":
            return self._from_stored(*self._standard(), Spec(format, rank, axis, None))
        sizes = self._stored_shape()
        if not self._can_be_fast():
            rule = "be an mxfp4 matrix, or a stack of them, that is not empty"
            raise ValueError(
                error_message("with_layout", "a tensor in the fast layout", rule, self)
            )
        spec = Spec(format, rank, axis, (sizes[-2], sizes[-1]))
        return self._from_stored(formats.to_fast_op(*self._stored), None, spec)

    def transpose(self, first: int, second: int) -> "QuantizedTensor":
        """A view with two axes exchanged. The blocks move with theirs."""
        format, rank, axis, fast_shape = self._spec
        first = _checked_axis("transpose", "first", first, rank)
        second = _checked_axis("transpose", "second", second, rank)
        source = list(range(rank))
        source[first], source[second] = second, first
        order = [old if old < axis else old - 1 for old in source if old != axis] + [rank - 1]
        spec = Spec(format, rank, source[axis], fast_shape)
        if first == second or (min(first, second) >= rank - 2 and axis >= rank - 2):
            return self._from_stored(*self._stored, spec)
        data, scales = self._stored
        if scales is None or spans_rows(format):
            rule = f"be the last two for {format} in the {self.layout} layout"
            raise ValueError(error_message("transpose", "the axes", rule, f"{first} and {second}"))
        return self._from_stored(data.permute(order), scales.permute(order), spec)

    def __getitem__(self, experts: slice) -> "QuantizedTensor":
        """A view of some of a stack's matrices."""
        check_type("QuantizedTensor", "an index", experts, slice)
        if self._spec.rank < 3 or self.axis == 0:
            rule = "be a stack whose blocks lie within its matrices"
            raise ValueError(
                error_message("QuantizedTensor", "a tensor that is sliced", rule, self)
            )
        data, scales = self._stored
        if scales is not None and not (self.format == "fp8" and scales.shape == (1,)):
            scales = scales[experts]
        return self._from_stored(data[experts], scales, self._spec)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self.format}, shape={list(self.shape)}, axis={self.axis},"
            f" layout={self.layout}, device={self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        data, scales = self._parts()
        # As bytes, since pickle cannot restore a tensor of an fp8 type.
        elements = {"data": data.view(torch.uint8), "dtype": data.dtype}
        encoding = {"version": _PICKLE_VERSION, "format": self.format, "axis": self.axis}
        return {**encoding, **elements, "scales": scales}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != _PICKLE_VERSION:
            rule = f"have version {_PICKLE_VERSION} (a later one needs a later evenmoe)"
            raise ValueError(error_message("QuantizedTensor", "a pickle", rule, version))
        data = state["data"].view(state["dtype"])
        QuantizedTensor.__init__(self, data, state["scales"], state["format"], axis=state["axis"])

    def _stored_shape(self) -> list[int]:
        """Of the values, with the blocks' axis last."""
        sizes, fast_shape = self._stored[0].shape, self._spec.fast_shape
        if fast_shape is not None:
            return [sizes[0], *fast_shape][-self._spec.rank :]
        return [*sizes[:-1], sizes[-1] * formats.values_per_element(self.format)]

    def _standard(self) -> tuple[Tensor, Tensor]:
        data, scales = self._stored
        if scales is None:
            data, scales = formats.from_fast_op(data, self._stored_shape())
        return data, scales

    def _parts(self) -> tuple[Tensor, Tensor]:
        data, scales = self._stored
        if scales is None:
            data, scales = standard_views(data, self._stored_shape())
        if self.format != "fp8":
            scales = scales.movedim(-1, self.axis)
        return data.movedim(-1, self.axis), scales

    def _can_be_fast(self) -> bool:
        rank = self._spec.rank
        matrices = self.format == "mxfp4" and rank in (2, 3) and self.axis >= rank - 2
        return matrices and math.prod(self._stored_shape()[-2:]) > 0

    def _for_its_device(self) -> "QuantizedTensor":
        if not (self._stored[0].is_cuda and self._spec.rank == 3 and self._can_be_fast()):
            return self
        _, rows, columns = self._stored_shape()
        padded = (rows + -rows % _TILE_ROWS) * (columns + -columns % _TILE_COLUMNS)
        tight = 100 * padded < (100 + _MAX_PADDING_PERCENT) * rows * columns
        return self.with_layout("fast") if tight else self


torch.serialization.add_safe_globals([QuantizedTensor])


def quantize(
    w: Tensor,
    format: str,
    *,
    axis: int = -1,
    scale_rounding: str = "up",
    dtype: torch.dtype | None = None,
) -> QuantizedTensor:
    """Rounds a tensor to narrow elements with scales. Every device gives the same bytes.

    Args:
        w: float32, float16 or bfloat16, of any shape and strides.
        format: "mxfp4", "mxfp8" or "mxfp8_e5m2" (a power of two for 32 values), "fp8" (a scale a
            matrix), "fp8_block" (one for 128 x 128 values) or "fp8_row" (one for 128).
        axis: The one that blocks run along, which comes out contiguous. For "fp8" and "fp8_block",
            one of the last two.
        scale_rounding: "up" or, for MX, "down", which saturates a block's largest values.
        dtype: The elements' type for "fp8": float8_e4m3fn, float8_e5m2 or float8_e4m3fnuz.
    """
    check_type("quantize", "w", w, Tensor)
    check_type("quantize", "scale_rounding", scale_rounding, str)
    elements = format_named("quantize", format).elements
    _check_dtype("quantize", "w", w.dtype, FLOATS)
    dtype = elements[0] if dtype is None else dtype
    _check_dtype("quantize", f"dtype for {format}", dtype, elements)
    axis = _checked_block_axis("quantize", "w", w, format, axis)
    if w.shape[axis] % formats.values_per_element(format):
        rule = f"have an even length along axis {axis} for {format}"
        raise ValueError(error_message("quantize", "w", rule, list(w.shape)))
    data, scales = formats.quantize_op(w.detach().movedim(axis, -1), format, dtype, scale_rounding)
    spec = Spec(format, w.dim(), axis, None)
    return QuantizedTensor._from_stored(data, scales, spec)._for_its_device()


def _names(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def _check_dtype(
    operation: str, argument: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]
) -> None:
    if dtype not in allowed:
        raise TypeError(
            error_message(operation, argument, f"be {_names(allowed)}", _names([dtype]))
        )


def _checked_axis(operation: str, argument: str, axis: int, rank: int) -> int:
    check_type(operation, argument, axis, int)
    if not -rank <= axis < rank:
        raise ValueError(error_message(operation, argument, f"be from {-rank} to {rank - 1}", axis))
    return axis % rank


def _checked_block_axis(operation: str, name: str, tensor: Tensor, format: str, axis: int) -> int:
    if tensor.dim() == 0:
        raise ValueError(error_message(operation, name, "have an axis", "a scalar"))
    position = _checked_axis(operation, "axis", axis, tensor.dim())
    if spans_rows(format) and position < tensor.dim() - 2:
        raise ValueError(
            error_message(operation, "axis", f"be one of the last two for {format}", axis)
        )
    return position


def _check_parts(data: Tensor, scales: Tensor, format: str, axis: int) -> int:
    """Returns the axis, counted from 0."""
    operation = "QuantizedTensor"
    check_type(operation, "data", data, Tensor)
    check_type(operation, "scales", scales, Tensor)
    _check_dtype(operation, f"{format} data", data.dtype, format_named(operation, format).elements)
    _check_dtype(operation, f"{format} scales", scales.dtype, [FORMATS[format].scales])
    axis = _checked_block_axis(operation, "data", data, format, axis)
    if scales.device != data.device:
        rule = f"be on {data.device} like data"
        raise ValueError(error_message(operation, "scales", rule, scales.device))
    sizes = list(data.shape)
    length = sizes.pop(axis) * formats.values_per_element(format)
    expected = scales_shape(format, [*sizes, length])
    if format != "fp8":
        expected.insert(axis, expected.pop())
    if list(scales.shape) != expected and not (format == "fp8" and scales.shape == (1,)):
        rule = f"have shape {expected}, for data of shape {list(data.shape)}"
        raise ValueError(error_message(operation, f"{format} scales", rule, list(scales.shape)))
    return axis
