"""Says when a gradient is wanted, and makes a backward pass fail loudly where there is none.

Such a result is tied to its inputs by adding an anchor, -0.0, which changes no bit. The error comes
from an op of its own because torch.compile traces the backward pass even if nobody runs it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from evenmoe._library import define


def wants_gradient(*args: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(arg, Tensor) and arg.requires_grad for arg in args
    )


def refuse_second_order(operation: str) -> None:
    """For a backward pass, whose results would otherwise pass for constants."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{operation}: evenmoe has no double backward, which create_graph=True asks for"
        )


def forward_only(lack: str, op: Callable[..., Any], *args: Any, out: Tensor | None = None) -> Any:
    """Runs ``op``, whose float result is ``out`` or else the first tensor that it returns.

    ``lack`` names what has no backward pass, after the operation.
    """
    tracked = torch.is_grad_enabled() and [
        arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad
    ]
    if not tracked:
        return op(*args)
    with torch.no_grad():
        results = op(*args)
    result = results[0] if out is None else out
    result.add_(_anchor(tracked[0], tracked[1:], lack))
    return results


def _zero(first: Tensor, *_: object) -> Tensor:
    return first.new_full((), -0.0)


def _refuse(_grad: Tensor, lack: str) -> Tensor:
    raise NotImplementedError(f"{lack} has no backward pass, and one reached it")


def _remember(ctx: Any, inputs: tuple[Tensor, Sequence[Tensor], str], output: Tensor) -> None:
    first, others, ctx.lack = inputs
    ctx.shapes = [tensor.shape for tensor in (first, *others)]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, list[Tensor], None]:
    refusal = _refusal(grad, ctx.lack)
    first, *others = (refusal.expand(shape) for shape in ctx.shapes)
    return first, others, None


_anchor = define("anchor(Tensor first, Tensor[] others, str lack) -> Tensor", _zero, _zero)
_refusal = define("refuse_backward(Tensor grad, str lack) -> Tensor", _refuse, _zero)
torch.library.register_autograd("evenmoe::anchor", _backward, setup_context=_remember)
