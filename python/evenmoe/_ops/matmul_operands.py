"""The general matmul's operands as its ops take them: plain tensors, with K on the last axis."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from evenmoe._quant.formats import FORMATS
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.autograd import usual_layout
from evenmoe._torch.library import check_dense, error_message
from evenmoe._torch.limits import MAX_EXPERTS, MAX_ROWS, MAX_WIDTH, check_limit

Matrices = Tensor | QuantizedTensor


class Stored(NamedTuple):
    data: Tensor
    scales: Tensor | None = None
    extra: Tensor | None = None
    format: str = "none"
    fast: Sequence[int] | None = None


def schema_of(name: str) -> str:
    """A Stored among an op's arguments."""
    tensors = f"Tensor {name}, Tensor? {name}_scales, Tensor? {name}_extra"
    return f"{tensors}, str {name}_format, SymInt[]? {name}_fast"


def check_matrices(operation: str, name: str, value: object, *shapes: str, when: str = "") -> None:
    """That it is a tensor, quantised or not, with the rank of one of the shapes."""
    if not isinstance(value, (Tensor, QuantizedTensor)):
        rule = "be a Tensor or a QuantizedTensor"
        raise TypeError(error_message(operation, name, rule, type(value).__name__))
    check_dense(operation, name, value)
    if len(value.shape) not in [shape.count(",") + 1 for shape in shapes]:
        rule = "have shape " + " or ".join(shapes) + when
        raise ValueError(error_message(operation, name, rule, list(value.shape)))


def check_depth(operation: str, name: str, weights: Matrices, depth: int) -> None:
    """The core's error would describe the transpose that it is given."""
    if weights.shape[-2] != depth:
        rule = f"have shape [..., K={depth}, N]"
        raise ValueError(error_message(operation, name, rule, list(weights.shape)))


def check_limits(operation: str, name: str, weights: Matrices, rows: Sequence[int]) -> None:
    """For [..., K, N] weights, and an input whose other axes than K are ``rows``."""
    if is_compiling():
        return
    *stack, depth, width = weights.shape
    check_limit(operation, f"the number of matrices in {name}", math.prod(stack), MAX_EXPERTS, 1)
    check_limit(operation, "N", width, MAX_WIDTH)
    check_limit(operation, "K", depth, MAX_WIDTH)
    check_limit(operation, "the number of rows", math.prod(rows), MAX_ROWS)


def output_gradient(grad: Tensor, *operands: Tensor) -> Tensor:
    """As the core's backward pass takes it: contiguous, and apart from the operands."""
    grad = usual_layout(grad)
    memory = grad.untyped_storage().data_ptr()
    shared = any(operand.untyped_storage().data_ptr() == memory for operand in operands)
    return grad.clone() if shared else grad


def stored(
    operation: str, name: str, value: Matrices, depth_axis: int, scale: Tensor | None = None
) -> Stored:
    """``depth_axis``, -1 or -2, is K's. ``scale`` is that of a plain fp8 tensor."""
    if isinstance(value, Tensor):
        data = value if depth_axis == -1 else value.mT
        return Stored(data) if scale is None else Stored(data, scale.reshape(-1), None, "fp8")
    if scale is not None:
        rule = f"be left out for a quantised {name}"
        raise ValueError(error_message(operation, f"{name}_scale", rule, "a tensor"))
    rank = len(value.shape)
    (data, scales, extra, _), (format, _, _, fast) = value._stored, value._spec
    if value.axis == rank + depth_axis:
        return Stored(data, scales, extra, format, fast)
    if scales is not None and FORMATS[format].is_transposable:
        return Stored(data.mT, scales.mT if scales.dim() > 1 else scales, None, format)
    rule = f"have its blocks along K, which is axis {rank + depth_axis}"
    raise ValueError(error_message(operation, name, rule, f"axis {value.axis}"))
