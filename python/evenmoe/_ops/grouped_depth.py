"""The form of ``grouped_mm`` whose groups run along the depth: ``out[e] = left[g].T @ right[g]``.

It is the weight gradient of the form with sorted rows, and its own gradients are of that form.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from evenmoe import _core
from evenmoe._ops.matmul_operands import Stored, output_gradient
from evenmoe._ops.matmul_settings import SETTINGS
from evenmoe._torch.autograd import asked_for, refuse_second_order, usual_layout
from evenmoe._torch.library import define, define_backward, stream_of


def _allocate(left: Tensor, right: Tensor, offs: Tensor, *_: object) -> Tensor:
    return left.new_empty((offs.shape[0], left.shape[1], right.shape[1]))


def _forward_kernel(left: Tensor, right: Tensor, offs: Tensor, *settings: Any) -> Tensor:
    out = _allocate(left, right, offs)
    # The result also stands for the weights, which only the gradient of the rows would read.
    tensors = right, Stored(out), offs, output_gradient(left, right), (None, out)
    _core.grouped_mm_backward(*tensors, False, settings, stream_of(left))
    return out


def _backward_kernel(grad: Tensor, left: Tensor, right: Tensor, offs: Tensor, *others: Any) -> None:
    (grad_left, grad_right), settings = others[:2], others[2:]
    grad = usual_layout(grad.flatten(0, 1)).view(grad.shape)
    for rows, weights, out in ((right, grad, grad_left), (left, grad.mT, grad_right)):
        if out is not None:
            _core.grouped_mm(rows, Stored(weights), offs, out, settings, stream_of(rows))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_order("grouped_mm")
    *operands, offs = ctx.saved_tensors
    wanted = asked_for(ctx, operands, grad)
    gradients = [
        operand.new_empty(operand.shape) if asked else None
        for operand, asked in zip(operands, wanted, strict=False)
    ]
    _backward_op(grad, *operands, offs, *gradients, *ctx.settings)
    return *gradients, *[None] * (len(wanted) - 2)


_INPUTS = "Tensor left, Tensor right, Tensor offs"
depth_op: Callable[..., Tensor] = define(
    f"grouped_mm_depth({_INPUTS}, {SETTINGS}) -> Tensor", _forward_kernel, _allocate
)
_backward_op = define(
    f"grouped_mm_depth_backward(Tensor grad, {_INPUTS}, Tensor(a!)? grad_left,"
    f" Tensor(b!)? grad_right, {SETTINGS}) -> ()",
    _backward_kernel,
)
define_backward(depth_op, _backward, _remember)
