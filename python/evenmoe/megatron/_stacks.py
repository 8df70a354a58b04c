"""Megatron's parameters, one for each expert, as the stacks that evenmoe takes.

They stay Megatron's own, so that its optimizers and every format of checkpoint see no change.
DistributedDataParallel lays parameters and ``main_grad`` out in flat buffers, last expert first. A
stack in that order is therefore a view, and so **a stack holds a rank's experts in reverse**.
"""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.transformer.moe.megakernel.parameter_bridge import finish_weight_gradient
from torch import Tensor, nn


def stack_ids(ids: Tensor, local_experts: int) -> Tensor:
    """The places of these experts in all ranks' stacks."""
    return ids + (local_experts - 1) - 2 * (ids % local_experts)


def pack(parameters: Sequence[nn.Parameter]) -> None:
    """Moves parameters into one storage, unless they lie in a buffer of Megatron's already."""
    if all(each.untyped_storage().nbytes() == each.nbytes for each in parameters):
        with torch.inference_mode(False):
            rows = torch.stack([each.detach() for each in reversed(parameters)])
            for parameter, row in zip(reversed(parameters), rows, strict=True):
                parameter.data = row


def stack_of(parameters: Sequence[nn.Parameter]) -> tuple[Tensor, Tensor | None]:
    """The stack, and the view of their ``main_grad`` if the backward pass can add to that."""
    backwards = parameters[::-1]
    gradients = [getattr(each, "main_grad", None) for each in backwards]
    total = None
    if all(each.requires_grad for each in parameters) and all(g is not None for g in gradients):
        if len(parameters) > 1:  # Moving the model since set-up would have scattered them.
            pack(parameters)
        total = _view(gradients)
    if total is not None and not (total.dtype == torch.float32 and total.is_contiguous()):
        total = None
    stack: Tensor = _Stack.apply(total is not None, *backwards)
    return stack, total


def _view(tensors: Sequence[Any]) -> Tensor | None:
    """As one tensor, if they are dense and lie at even steps in one storage."""
    first: Tensor = tensors[0]
    start, size, storage = first.data_ptr(), first.itemsize, first.untyped_storage()
    step = tensors[1].data_ptr() - start if len(tensors) > 1 else first.nbytes
    in_step = all(
        each.data_ptr() == start + index * step and each.is_contiguous()
        for index, each in enumerate(tensors)
    )
    inside = tensors[-1].untyped_storage().data_ptr() == storage.data_ptr()
    if not (in_step and inside and step >= first.nbytes):
        return None
    return first.detach().as_strided((len(tensors), *first.shape), (step // size, *first.stride()))


class _Stack(torch.autograd.Function):
    """``torch.stack``, without the copy wherever it can."""

    @staticmethod
    def forward(ctx: Any, in_main_grad: bool, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters if in_main_grad else None
        ctx.set_materialize_grads(False)
        view = _view(parameters)
        return torch.stack(parameters) if view is None else view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.parameters is not None:
            # DistributedDataParallel counts a gradient as ready when autograd delivers one.
            return None, *map(finish_weight_gradient, ctx.parameters)
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *gradient.unbind()
