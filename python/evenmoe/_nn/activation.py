"""An Activation in plain PyTorch, to compare a host's gate or a kernel's result with."""

import math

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
    if activation.up_cap is not None:
        up = _capped(up, activation.up_cap)
    if limit is not None:
        up = -_at_most(-_at_most(up, limit), limit)
    return _curve(gate, activation) * (up + activation.up_offset)


def _at_most(values: Tensor, limit: float) -> Tensor:
    """Passes the gradient at the limit, on which PyTorch's releases differ for ``clamp``."""
    return torch.where(values > limit, limit, values)


def _capped(values: Tensor, cap: float) -> Tensor:
    return values if math.isinf(cap) else cap * torch.tanh(values / cap)


def _curve(gate: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "silu_clamp":
        return _at_most(functional.silu(gate), activation.limit or math.inf)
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
        case "situ":
            return _capped(gate, activation.gate_cap) * torch.sigmoid(gate)
    raise ValueError(f"unknown activation kind {activation.kind!r}")
