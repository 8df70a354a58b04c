"""QuantizedTensor, and quantize(), which makes one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._quant import formats
from evenmoe._quant.formats import FLOATS, FORMATS, Format, format_named, scales_shape
from evenmoe._quant.standard_view import fast_behind, plain, standard_views
from evenmoe._torch.library import check_type, error_message

_MAX_PADDING_PERCENT = 2
_PICKLE_VERSION = 1


class Spec(NamedTuple):
    """All of a QuantizedTensor but its two tensors. Slicing its experts does not change it."""

    format: str
    rank: int
    axis: int  # Of the values, from 0. The stored tensors have it last.
    fast_shape: tuple[int, int] | None  # The stored rows and columns, in the fast layout.


class QuantizedTensor:
    """A frozen tensor in a quantised format: narrow elements, and a scale for each block of them.

    Make one with ``quantize``, or wrap a checkpoint's tensors with this constructor. ``experts``,
    ``MoE`` and ``ops.grouped_matmul`` take it in place of a weight tensor and read it as it is.
    It takes no gradient. To change its values, write to ``data`` and ``scales`` in place.

    The arguments are shared, not copied, unless MX elements are not contiguous along ``axis``, or
    a stack of MXFP4 matrices on a GPU is repacked into the fast layout.

    Args:
        data: The elements, shaped like the values. 4-bit ones are uint8, two in a byte along
            ``axis`` with the first in the low bits.
        scales: One for each block, with the axes of ``data``. A format with one scale a matrix
            takes ``[E]``, or ``[1]`` for all.
        format: A name that ``quantize`` takes, such as "mxfp4" or "fp8_block".
        axis: The axis that blocks run along, which is the one that a matmul sums over.
    """

    _stored: tuple[Tensor, Tensor | None]
    _spec: Spec

    def __init__(self, data: Tensor, scales: Tensor, format: str, *, axis: int = -1) -> None:
        axis = _check_parts(data, scales, format, axis)
        data, scales = data.detach().movedim(axis, -1), scales.detach()
        traits = FORMATS[format]
        if not traits.one_scale_a_matrix:
            scales = scales.movedim(axis, -1)
        if traits.has_fast_layout and (fast := fast_behind(data, scales)) is not None:
            fast_shape = data.shape[-2], traits.packing * data.shape[-1]
            self._stored, self._spec = (fast, None), Spec(format, data.dim(), axis, fast_shape)
            return
        data, scales = plain(data), plain(scales)
        if traits.is_mx and data.stride(-1) != 1:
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
        """The format's name."""
        return self._spec.format

    @property
    def axis(self) -> int:
        """The axis that blocks run along, counted from 0."""
        return self._spec.axis

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, as ``dequantize`` returns them."""
        sizes = self._stored_shape()
        return torch.Size([*sizes[: self.axis], sizes[-1], *sizes[self.axis : -1]])

    @property
    def device(self) -> torch.device:
        """Where the elements and scales are."""
        return self._stored[0].device

    @property
    def layout(self) -> str:
        """How the bytes are held: "standard", or "fast" if repacked for the GPU's kernels."""
        return "standard" if self._spec.fast_shape is None else "fast"

    @property
    def nbytes(self) -> int:
        """The bytes of memory that it holds, scales included."""
        return sum(part.nbytes for part in self._stored if part is not None)

    @property
    def data(self) -> Tensor:
        """A view of the elements, always in the standard layout. It can be written to."""
        return self._parts()[0]

    @property
    def scales(self) -> Tensor:
        """A view of the scales, always in the standard layout. It can be written to."""
        return self._parts()[1]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the values as a plain tensor: each element times its scale, in fp32.

        Args:
            dtype: float32, float16 or bfloat16, to which the products are rounded.
        """
        if dtype not in FLOATS:
            raise TypeError(error_message("dequantize", "dtype", f"be {_names(FLOATS)}", dtype))
        values: Tensor = formats.dequantize_op(
            *self._stored, self.format, self._stored_shape(), dtype
        )
        return values.movedim(-1, self.axis)

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """Returns a copy on ``device``, in the layout that suits it; or itself, if it is there."""
        device = torch.device(device)
        here = self.device
        if device.type == here.type and self._stored[0].new_empty(0, device=device).device == here:
            return self
        data, scales = self._standard()
        spec = self._spec._replace(fast_shape=None)
        return self._from_stored(data.to(device), scales.to(device), spec)._for_its_device()

    def with_layout(self, layout: str) -> "QuantizedTensor":
        """Returns the same values in another layout than the one chosen for its device.

        Args:
            layout: "standard" or, for an MXFP4 matrix or a stack of them, "fast".
        """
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
            names = " or ".join(name for name, row in FORMATS.items() if row.has_fast_layout)
            rule = f"be an {names} matrix, or a stack of them, that is not empty"
            raise ValueError(
                error_message("with_layout", "a tensor in the fast layout", rule, self)
            )
        spec = Spec(format, rank, axis, (sizes[-2], sizes[-1]))
        return self._from_stored(formats.to_fast_op(*self._stored, format), None, spec)

    def transpose(self, first: int, second: int) -> "QuantizedTensor":
        """Returns a view with two axes exchanged. ``axis`` follows the one that it named.

        The fast layout, and formats whose blocks span rows, exchange only the last two.
        """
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
        if scales is None or self._traits.is_transposable:
            rule = f"be the last two for {format} in the {self.layout} layout"
            raise ValueError(error_message("transpose", "the axes", rule, f"{first} and {second}"))
        return self._from_stored(data.permute(order), scales.permute(order), spec)

    def __getitem__(self, experts: slice) -> "QuantizedTensor":
        """Returns a view of a slice of a stack's matrices, such as ``q[2:4]``."""
        check_type("QuantizedTensor", "an index", experts, slice)
        if self._spec.rank < 3 or self.axis == 0:
            rule = "be a stack whose blocks lie within its matrices"
            raise ValueError(
                error_message("QuantizedTensor", "a tensor that is sliced", rule, self)
            )
        data, scales = self._stored
        if scales is not None and not (self._traits.one_scale_a_matrix and scales.shape == (1,)):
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

    @property
    def _traits(self) -> Format:
        return FORMATS[self._spec.format]

    def _stored_shape(self) -> list[int]:
        """Of the values, with the blocks' axis last."""
        sizes, fast_shape = self._stored[0].shape, self._spec.fast_shape
        if fast_shape is not None:
            return [sizes[0], *fast_shape][-self._spec.rank :]
        return [*sizes[:-1], sizes[-1] * self._traits.packing]

    def _standard(self) -> tuple[Tensor, Tensor]:
        data, scales = self._stored
        if scales is None:
            data, scales = formats.from_fast_op(data, self._stored_shape(), self.format)
        return data, scales

    def _parts(self) -> tuple[Tensor, Tensor]:
        data, scales = self._stored
        if scales is None:
            data, scales = standard_views(data, self._stored_shape(), self.format)
        if not self._traits.one_scale_a_matrix:
            scales = scales.movedim(-1, self.axis)
        return data.movedim(-1, self.axis), scales

    def _can_be_fast(self) -> bool:
        rank = self._spec.rank
        matrices = self._traits.has_fast_layout and rank in (2, 3) and self.axis >= rank - 2
        return matrices and math.prod(self._stored_shape()[-2:]) > 0

    def _for_its_device(self) -> "QuantizedTensor":
        if not (self._stored[0].is_cuda and self._spec.rank == 3 and self._can_be_fast()):
            return self
        _, rows, columns = self._stored_shape()
        padded = (rows + -rows % _core.packed_rows) * (columns + -columns % _core.packed_columns)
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
    """Quantises a tensor: rounds it to narrow elements, with a scale for each block of them.

    A block's scale maps its largest magnitude to the largest element. A block that holds NaN or
    infinity decodes as NaN. The CPU and the GPU give the same bytes.

    Args:
        w: float32, float16 or bfloat16, of any shape and strides, even empty. Experts' weights are
            ``[E, outputs, inputs]``.
        format: Such as "mxfp4" (4 bits, with a power of two for every 32 values) or "fp8_block"
            (8 bits, with an fp32 scale for every 128 x 128). The manual's table of formats has
            them all, and so does the error for an unknown name.
        axis: The axis that blocks run along, which comes out contiguous. Give the one that a
            matmul will sum over. If blocks span rows, it must be one of the last two. For 4-bit
            elements its length must be even.
        scale_rounding: How an MX scale becomes a power of two: "up", or "down", which has finer
            steps but saturates a block's largest values.
        dtype: The elements' type, where the format has several. For "fp8": float8_e4m3fn (the
            default), float8_e5m2 or float8_e4m3fnuz.

    Returns:
        A QuantizedTensor of ``w``'s shape, on its device.
    """
    check_type("quantize", "w", w, Tensor)
    check_type("quantize", "scale_rounding", scale_rounding, str)
    traits = format_named("quantize", format)
    _check_dtype("quantize", "w", w.dtype, FLOATS)
    dtype = traits.elements[0] if dtype is None else dtype
    _check_dtype("quantize", f"dtype for {format}", dtype, traits.elements)
    axis = _checked_block_axis("quantize", "w", w, format, axis)
    if w.shape[axis] % traits.packing:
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
    if FORMATS[format].is_transposable and position < tensor.dim() - 2:
        raise ValueError(
            error_message(operation, "axis", f"be one of the last two for {format}", axis)
        )
    return position


def _check_parts(data: Tensor, scales: Tensor, format: str, axis: int) -> int:
    """Returns the axis, counted from 0."""
    operation = "QuantizedTensor"
    check_type(operation, "data", data, Tensor)
    check_type(operation, "scales", scales, Tensor)
    traits = format_named(operation, format)
    _check_dtype(operation, f"{format} data", data.dtype, traits.elements)
    _check_dtype(operation, f"{format} scales", scales.dtype, [traits.scales])
    axis = _checked_block_axis(operation, "data", data, format, axis)
    if scales.device != data.device:
        rule = f"be on {data.device} like data"
        raise ValueError(error_message(operation, "scales", rule, scales.device))
    sizes = list(data.shape)
    length = sizes.pop(axis) * traits.packing
    expected = scales_shape(format, [*sizes, length])
    if not traits.one_scale_a_matrix:
        expected.insert(axis, expected.pop())
    if list(scales.shape) != expected and not (traits.one_scale_a_matrix and scales.shape == (1,)):
        rule = f"have shape {expected}, for data of shape {list(data.shape)}"
        raise ValueError(error_message(operation, f"{format} scales", rule, list(scales.shape)))
    return axis
