"""QuantizedTensor, and quantize(), which makes one."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._quant import checks, formats
from evenmoe._quant.formats import FLOATS, FORMATS, Fast, Format, family_of, format_named
from evenmoe._quant.standard_view import fast_behind, plain, standard_views
from evenmoe._torch.library import check_type, error_message

# Enough for the narrowest shard that engines cut, whose 96 columns are padded to 128.
_MAX_PADDING_PERCENT = 40
_PICKLE_VERSION = 1
# Beside "data" and "scales": each is a keyword of the constructor, and a property.
OPTIONAL_PARTS = ("zeros", "global_scales", "input_scales")


class Spec(NamedTuple):
    """All of a QuantizedTensor but its tensors. Slicing its experts does not change it."""

    format: str  # A key of FORMATS.
    rank: int
    axis: int  # Of the values, from 0. The stored tensors have it last.
    fast: Fast | None


class QuantizedTensor:
    """A frozen tensor in a quantised format: narrow elements, and a scale for each block of them.

    Make one with ``quantize``, or wrap a checkpoint's tensors with this constructor. ``experts``,
    ``MoE`` and ``ops.grouped_matmul`` take it in place of a weight tensor and read it as it is.
    It takes no gradient. To change its values, write to ``data`` and ``scales`` in place.

    The arguments are shared, not copied, unless MX or 4-bit elements are not contiguous along
    ``axis``, or a stack of 4-bit matrices on a GPU is repacked into the fast layout.

    Args:
        data: The elements, shaped like the values. 4-bit ones are uint8, two in a byte along
            ``axis`` with the first in the low bits.
        scales: One for each block, with the axes of ``data``. A format with one scale a matrix
            takes ``[E]``, or ``[1]`` for all.
        format: A name that ``quantize`` takes, such as "mxfp4" or "fp8_block".
        axis: The axis that blocks run along, which is the one that a matmul sums over.
        group_size: As for ``quantize``. By default the scales tell it, if whole groups fill
            ``axis``.
        zeros: For "int4", the zero points: uint8, shaped like the scales. Without them each is 8.
        global_scales: For "nvfp4", float32 factors of the scales: ``[E]`` with one a matrix, or
            ``[E, N, 1]`` with one a row, by which gate and up keep their own.
        input_scales: float32 ``[E]``, positive: the static scale of each matrix's input. With
            ``quantize_activations``, ``experts`` uses it in place of those that it would measure.
    """

    # The elements, the scales, the zero points or global scales, and the input scales. In the fast
    # layout the first holds the next two.
    _stored: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
    _spec: Spec

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        format: str,
        *,
        axis: int = -1,
        group_size: int | None = None,
        zeros: Tensor | None = None,
        global_scales: Tensor | None = None,
        input_scales: Tensor | None = None,
    ) -> None:
        format = format_named("QuantizedTensor", format, group_size)
        format, axis = checks.checked_parts(data, scales, format, axis, group_size is None)
        extra = checks.checked_extra(scales, format, axis, zeros, global_scales)
        inputs = checks.checked_input_scales("QuantizedTensor", input_scales, data, format, axis)
        traits, spec = FORMATS[format], Spec(format, data.dim(), axis, None)
        data, scales = data.detach().movedim(axis, -1), scales.detach()
        if not traits.one_scale_a_matrix:
            scales = scales.movedim(axis, -1)
        extra = None if extra is None else extra.detach().movedim(axis, -1)
        if traits.has_fast_layout and data.dim() > 1:
            contents = formats.fast_of(format, data, scales, extra)
            parts = [data, scales] if extra is None else [data, scales, extra]
            if (fast := fast_behind(parts, format, contents)) is not None:
                self._stored, self._spec = (fast, None, None, inputs), spec._replace(fast=contents)
                return
        data, scales, extra = plain(data), plain(scales), None if extra is None else plain(extra)
        if (traits.is_mx or traits.packing > 1) and data.stride(-1) != 1:
            data = data.contiguous()
        placed = self._from_stored((data, scales, extra, inputs), spec)._for_its_device()
        self._stored, self._spec = placed._stored, placed._spec

    @staticmethod
    def _from_stored(stored: Any, spec: Spec) -> "QuantizedTensor":
        tensor = object.__new__(QuantizedTensor)
        tensor._stored, tensor._spec = tuple(stored), spec
        return tensor

    @property
    def format(self) -> str:
        """The format's name, without a group size."""
        return family_of(self._spec.format)

    @property
    def group_size(self) -> int | None:
        """How many values along ``axis`` share a scale; None if all do."""
        return self._traits.block[1]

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
        return "standard" if self._spec.fast is None else "fast"

    @property
    def nbytes(self) -> int:
        """The bytes of memory that it holds, scales included."""
        return sum(part.nbytes for part in self._stored if part is not None)

    @property
    def data(self) -> Tensor:
        """A view of the elements, always in the standard layout. It can be written to."""
        return self._parts()["data"]

    @property
    def scales(self) -> Tensor:
        """A view of the scales, always in the standard layout. It can be written to."""
        return self._parts()["scales"]

    @property
    def zeros(self) -> Tensor | None:
        """Likewise the zero points of "int4", or None."""
        return self._parts().get("zeros")

    @property
    def global_scales(self) -> Tensor | None:
        """Likewise the global scales of "nvfp4", one for each row, or None."""
        return self._parts().get("global_scales")

    @property
    def input_scales(self) -> Tensor | None:
        """The static scale of each matrix's input, or None. They can be written to."""
        return self._stored[3]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the values as a plain tensor: each element times its scale, in fp32.

        Args:
            dtype: float32, float16 or bfloat16, to which the products are rounded.
        """
        if dtype not in FLOATS:
            rule = f"be {checks.names_of(FLOATS)}"
            raise TypeError(error_message("dequantize", "dtype", rule, dtype))
        format, _, axis, fast = self._spec
        values: Tensor = formats.dequantize_op(
            *self._stored[:3], format, fast, self._stored_shape(), dtype
        )
        return values.movedim(-1, axis)

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """Returns a copy on ``device``, in the layout that suits it; or itself, if it is there."""
        device = torch.device(device)
        here = self.device
        if device.type == here.type and self._stored[0].new_empty(0, device=device).device == here:
            return self
        standard = self.with_layout("standard")
        moved = [None if part is None else part.to(device) for part in standard._stored]
        return self._from_stored(moved, standard._spec)._for_its_device()

    def with_layout(self, layout: str) -> "QuantizedTensor":
        """Returns the same values in another layout than the one chosen for its device.

        Args:
            layout: "standard" or, for a 4-bit matrix or a stack of them, "fast".
        """
        if layout not in ("standard", "fast"):
            rule = "be one of standard, fast"
            raise ValueError(error_message("with_layout", "layout", rule, repr(layout)))
        if layout == self.layout:
            return self
        (data, scales, extra, inputs), spec = self._stored, self._spec
        if scales is None:
            parts = formats.from_fast_op(data, self._stored_shape()[:-2], spec.format, spec.fast)
            return self._from_stored([*[*parts, None][:3], inputs], spec._replace(fast=None))
        if not self._can_be_fast():
            rule = "be a 4-bit matrix, or a stack of them, that is not empty and has no fp32 scales"
            raise ValueError(
                error_message("with_layout", "a tensor in the fast layout", rule, self)
            )
        packed = formats.to_fast_op(data, scales, extra, spec.format)
        contents = formats.fast_of(spec.format, data, scales, extra)
        return self._from_stored((packed, None, None, inputs), spec._replace(fast=contents))

    def transpose(self, first: int, second: int) -> "QuantizedTensor":
        """Returns a view with two axes exchanged. ``axis`` follows the one that it named.

        The fast layout, and formats whose blocks span rows, exchange only the last two.
        """
        format, rank, axis, fast = self._spec
        first = checks.checked_axis("transpose", "first", first, rank)
        second = checks.checked_axis("transpose", "second", second, rank)
        source = list(range(rank))
        source[first], source[second] = second, first
        order = [old if old < axis else old - 1 for old in source if old != axis] + [rank - 1]
        spec = Spec(format, rank, source[axis], fast)
        if first == second or (min(first, second) >= rank - 2 and axis >= rank - 2):
            return self._from_stored(self._stored, spec)
        data, scales, extra, inputs = self._stored
        if scales is None or self._traits.is_transposable:
            rule = f"be the last two for {format} in the {self.layout} layout"
            raise ValueError(error_message("transpose", "the axes", rule, f"{first} and {second}"))
        permuted = [None if part is None else part.permute(order) for part in (data, scales, extra)]
        return self._from_stored([*permuted, inputs], spec)

    def __getitem__(self, experts: slice) -> "QuantizedTensor":
        """Returns a view of a slice of a stack's matrices, such as ``q[2:4]``."""
        check_type("QuantizedTensor", "an index", experts, slice)
        if self._spec.rank < 3 or self.axis == 0:
            rule = "be a stack whose blocks lie within its matrices"
            raise ValueError(
                error_message("QuantizedTensor", "a tensor that is sliced", rule, self)
            )
        parts, scales = (
            [None if part is None else part[experts] for part in self._stored],
            self._stored[1],
        )
        if scales is not None and self._traits.one_scale_a_matrix and scales.shape == (1,):
            parts[1] = scales
        return self._from_stored(parts, self._spec)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self._spec.format}, shape={list(self.shape)}, axis={self.axis},"
            f" layout={self.layout}, device={self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        parts = self._parts()
        state = {"version": _PICKLE_VERSION, "format": self._spec.format, "axis": self.axis}
        # As bytes, since pickle cannot restore a tensor of an fp8 type.
        narrow = {key: part.view(torch.uint8) for key, part in parts.items() if part.itemsize == 1}
        return {**state, "dtype": parts["data"].dtype, **parts, **narrow}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != _PICKLE_VERSION:
            rule = f"have version {_PICKLE_VERSION} (a later one needs a later evenmoe)"
            raise ValueError(error_message("QuantizedTensor", "a pickle", rule, version))
        format, scales = format_named("QuantizedTensor", state["format"]), state["scales"]
        scales = scales.view(FORMATS[format].scales[0]) if scales.itemsize == 1 else scales
        others = {key: state.get(key) for key in OPTIONAL_PARTS}
        data = state["data"].view(state["dtype"])
        QuantizedTensor.__init__(self, data, scales, format, axis=state["axis"], **others)

    @property
    def _traits(self) -> Format:
        return FORMATS[self._spec.format]

    def _stored_shape(self) -> list[int]:
        """Of the values, with the blocks' axis last."""
        sizes, fast = self._stored[0].shape, self._spec.fast
        if fast is not None:
            return [sizes[0], *fast[:2]][-self._spec.rank :]
        return [*sizes[:-1], sizes[-1] * self._traits.packing]

    def _parts(self) -> dict[str, Tensor]:
        """Views of those that it has, by the constructor's names for them."""
        (*stored, inputs), (format, _, axis, fast), traits = self._stored, self._spec, self._traits
        tensors: list[Any] = stored
        if fast is not None:
            tensors = standard_views(tensors[0], self._stored_shape()[:-2], format, fast)
        parts = {}
        for name, part in zip(("data", "scales", traits.extra or ""), tensors, strict=False):
            if part is not None:
                has_axes = name == "data" or not traits.one_scale_a_matrix
                parts[name] = part.movedim(-1, axis) if has_axes else part
        return parts if inputs is None else parts | {"input_scales": inputs}

    def _can_be_fast(self) -> bool:
        rank, scales = self._spec.rank, self._stored[1]
        matrices = self._traits.has_fast_layout and rank in (2, 3) and self.axis >= rank - 2
        narrow = scales is None or scales.dtype != torch.float32
        return matrices and narrow and math.prod(self._stored_shape()[-2:]) > 0

    def _for_its_device(self) -> "QuantizedTensor":
        if not (self._stored[0].is_cuda and self._spec.rank == 3 and self._can_be_fast()):
            return self
        _, rows, columns = self._stored_shape()
        padded = (rows + -rows % _core.packed_rows) * (columns + -columns % _core.packed_columns)
        tight = 100 * padded < (100 + _MAX_PADDING_PERCENT) * rows * columns
        return self.with_layout("fast") if tight else self


torch.serialization.add_safe_globals([QuantizedTensor])


def name_of(tensor: QuantizedTensor) -> str:
    """Its key in FORMATS, such as "int4_g32"."""
    return tensor._spec.format


def quantize(
    w: Tensor,
    format: str,
    *,
    axis: int = -1,
    scale_rounding: str = "up",
    dtype: torch.dtype | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    input_scales: Tensor | None = None,
) -> QuantizedTensor:
    """Quantises a tensor: rounds it to narrow elements, with a scale for each block of them.

    A block's scale maps its largest magnitude to the largest element. A block that holds NaN or
    infinity decodes as NaN. The CPU and the GPU give the same bytes.

    Args:
        w: float32, float16 or bfloat16, of any shape and strides, even empty. Experts' weights are
            ``[E, outputs, inputs]``.
        format: Such as "int4", "nvfp4", "mxfp4" or "fp8_block". The manual's table of formats has
            them all, and so does the error for an unknown name.
        axis: The axis that blocks run along, which comes out contiguous. Give the one that a
            matmul will sum over. If blocks span rows, it must be one of the last two. For 4-bit
            elements its length must be even.
        scale_rounding: How an MX scale becomes a power of two: "up", or "down", which has finer
            steps but saturates a block's largest values.
        dtype: The elements' type, where the format has several. For "fp8": float8_e4m3fn (the
            default), float8_e5m2 or float8_e4m3fnuz.
        group_size: For "int4" and "fp8_block": 32, 64 or 128 (the default). The name "int4_g32" is
            short for "int4" with groups of 32, and so on.
        symmetric: For "int4". False gives each group a zero point, so that its 16 steps span just
            its own values.
        input_scales: As for ``QuantizedTensor``.

    Returns:
        A QuantizedTensor of ``w``'s shape, on its device.
    """
    check_type("quantize", "w", w, Tensor)
    check_type("quantize", "scale_rounding", scale_rounding, str)
    check_type("quantize", "symmetric", symmetric, bool)
    format = format_named("quantize", format, group_size)
    traits = FORMATS[format]
    if not symmetric and traits.extra != "zeros":
        raise ValueError(error_message("quantize", "symmetric", f"be True for {format}", symmetric))
    checks.check_dtype("quantize", "w", w.dtype, FLOATS)
    dtype = traits.elements[0] if dtype is None else dtype
    checks.check_dtype("quantize", f"dtype for {format}", dtype, traits.elements)
    axis = checks.checked_block_axis("quantize", "w", w, format, axis)
    if w.shape[axis] % traits.packing:
        rule = f"have an even length along axis {axis} for {format}"
        raise ValueError(error_message("quantize", "w", rule, list(w.shape)))
    inputs = checks.checked_input_scales("quantize", input_scales, w, format, axis)
    values = w.detach().movedim(axis, -1)
    parts = formats.quantize_op(values, format, dtype, scale_rounding, not symmetric)
    stored = *[*parts, None][:3], inputs
    return QuantizedTensor._from_stored(stored, Spec(format, w.dim(), axis, None))._for_its_device()
