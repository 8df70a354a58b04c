"""The operations have no gradients, so a backward pass that reaches one must fail loudly.

A result is tied to its inputs by adding an anchor, -0.0, which changes no bit. The error comes
from an op of its own because torch.compile traces the backward pass even if nobody runs it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from evenmoe._library import define


def forward_only(
    operation: str, op: Callable[..., Any], *args: Any, out: Tensor | None = None
) -> Any:
    """Runs ``op``, whose float result is ``out`` or else the first tensor that it returns."""
    tracked = torch.is_grad_enabled() and [
        arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad
    ]
    if not tracked:
        return op(*args)
    with torch.no_grad():
        results = op(*args)
    result = results[0] if out is None else out
    result.add_(_anchor(tracked[0], tracked[1:], operation))
    return results


def _zero(first: Tensor, *_: object) -> Tensor:
    return first.new_full((), -0.0)


def _refuse(_grad: Tensor, operation: str) -> Tensor:
    raise NotImplementedError(
        f"{operation}: evenmoe computes the forward pass only, and a backward pass reached it"
    )


def _remember(ctx: Any, inputs: tuple[Tensor, Sequence[Tensor], str], output: Tensor) -> None:
    first, others, ctx.operation = inputs
    ctx.shapes = [tensor.shape for tensor in (first, *others)]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, list[Tensor], None]:
    refusal = _refusal(grad, ctx.operation)
    first, *others = (refusal.expand(shape) for shape in ctx.shapes)
    return first, others, None


_anchor = define("anchor(Tensor first, Tensor[] others, str operation) -> Tensor", _zero, _zero)
_refusal = define("refuse_backward(Tensor grad, str operation) -> Tensor", _refuse, _zero)
torch.library.register_autograd("evenmoe::anchor", _backward, setup_context=_remember)
