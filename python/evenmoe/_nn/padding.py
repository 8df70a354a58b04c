"""Keeps tokens that are not finite, as padding may be, out of a layer's dense gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evenmoe._ops.route import route


class _Finite(torch.autograd.Function):
    """``nan_to_num``, whose own backward pass would save x and read it again."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.nan_to_num(0.0, 0.0, 0.0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def finite(x: Tensor) -> Tensor:
    """For a dense layer's input: it would multiply a token's gradient of 0 by the token."""
    result: Tensor = _Finite.apply(x) if torch.is_grad_enabled() else x
    return result


def _marks(x: Tensor) -> Tensor:
    """[T, 1]: 0 for a finite token, and NaN for any other."""
    total = x.detach().sum(1, keepdim=True, dtype=torch.float32)
    return total - total


def padded_call(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``layer(x)``, but a token that is not finite gets NaN, and adds 0 to its gradient."""
    if not torch.is_grad_enabled():
        return layer(x)
    y = layer(finite(x))
    return y - _marks(x).to(y.dtype)


def shared_weights(x: Tensor, gate: Callable[[Tensor], Tensor] | None) -> Tensor:
    """[T, 1], for an expert that takes all tokens. A 0 keeps a token out of its gradients."""
    shares = None
    if gate is not None:  # On the CPU, the bits of PyTorch's sigmoid depend on the position.
        shares = route(gate(finite(x)), 1, scoring="sigmoid", renormalize=False)[0]
    if not torch.is_grad_enabled():
        return x.new_ones((x.shape[0], 1), dtype=torch.float32) if shares is None else shares
    live = _marks(x) == 0
    return live.float() if shares is None else shares * live


def weighted_input(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """x times its [T, 1] routing weights, and new ones that are 0 for padding and 1 otherwise."""
    return (finite(x) * weights).to(x.dtype), (weights != 0).float()


def normalized(norm: Any, x: Tensor) -> Tensor:
    """``norm(x)`` in x's type, which under autocast is not the norm's own."""
    return padded_call(lambda rows: norm(rows.to(norm.weight.dtype)).to(x.dtype), x)
