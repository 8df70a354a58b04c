"""Registers an op that is differentiable, once, in its first argument."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from evenmoe._torch.autograd import refuse_second_order
from evenmoe._torch.library import define, define_backward

Op: TypeAlias = Callable[..., Any]


def define_differentiable(
    schema: str,
    kernel: Op,
    fake: Op,
    saved: Callable[[Any, Any], tuple[Sequence[Tensor | None], Sequence[Any]]],
    backward: Callable[..., Tensor],
) -> tuple[Op, Op]:
    """Returns the op without autograd, whose Python wrapper would slow every call, and with it.

    ``saved(inputs, output)`` gives the tensors and the settings for
    ``backward(*tensors, grad, *settings)``, where grad is that of the first result.
    """
    name, signature = schema.split("(", 1)

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        tensors, ctx.settings = saved(inputs, output)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    def gradients(ctx: Any, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        refuse_second_order(name)
        first = None if grad is None else backward(*ctx.saved_tensors, grad, *ctx.settings)
        return first, *[None] * (len(ctx.needs_input_grad) - 1)

    training = define(f"{name}_training({signature}", kernel, fake)
    define_backward(training, gradients, setup_context)
    return define(schema, kernel, fake), training


def new_like(first: Tensor, *_: object) -> Tensor:
    """The fake of an op whose result is shaped like its first argument, and contiguous."""
    return first.new_empty(first.shape)
