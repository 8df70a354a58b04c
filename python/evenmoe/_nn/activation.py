"""An Activation in plain PyTorch, to compare a host's gate or a kernel's result with."""

import torch
from torch import Tensor
from torch.nn import functional

from evenmoe._ops.activation import Activation


def activate(channels: Tensor, activation: Activation) -> Tensor:
    limit = activation.limit
    if not activation.gated:
        return _curve(channels, activation)
    if activation.interleaved:
        gate, up = channels[..., ::2], channels[..., 1::2]
    else:
        gate, up = channels.chunk(2, dim=-1)
    if limit is not None:
        up = -_at_most(-_at_most(up, limit), limit)
    return _curve(gate, activation) * (up + activation.up_offset)


def _at_most(values: Tensor, limit: float) -> Tensor:
    """Passes the gradient at the limit, on which PyTorch's releases differ for ``clamp``."""
    return torch.where(values > limit, limit, values)


def _curve(gate: Tensor, activation: Activation) -> Tensor:
    if activation.limit is not None:
        gate = _at_most(gate, activation.limit)
    match activation.kind:
        case "silu":
            return gate * torch.sigmoid(activation.alpha * gate)
        case "gelu":
            return functional.gelu(gate)
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh")
        case "relu2":
            return gate.relu().square()
        case "identity":
            return gate
    raise ValueError(f"unknown activation kind {activation.kind!r}")
