"""The layer in plain float64, and the measure by which results are compared with it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from evenmoe._activation import Activation


class Deviation(NamedTuple):
    """Errors relative to each reference value, or to the reference's rms where that is larger."""

    max: float
    rms: float

    def within(self, limit: "Deviation") -> bool:
        return self.max <= limit.max and self.rms <= limit.rms

    def __str__(self) -> str:
        return f"max {self.max:.1e}, rms {self.rms:.1e}"


TOLERANCE = {
    torch.bfloat16: Deviation(max=0.02, rms=0.004),
    torch.float16: Deviation(max=0.01, rms=0.002),
    torch.float32: Deviation(max=1e-4, rms=1e-5),
}


def deviation(got: Tensor, expected: Tensor) -> Deviation:
    """Infinite for a NaN, or unless shapes and the places of infinities agree."""
    got, expected = got.detach().to(expected.device).double(), expected.detach().double()
    infinite = expected.isinf()
    if got.shape != expected.shape or not torch.equal(got[infinite], expected[infinite]):
        return Deviation(math.inf, math.inf)
    if got.numel() == 0:
        return Deviation(0.0, 0.0)
    got, expected = got.masked_fill(infinite, 0), expected.masked_fill(infinite, 0)
    scale = expected.abs().clamp(min=expected.square().mean().sqrt() + 1e-30)
    error = ((got - expected).abs() / scale).nan_to_num(nan=math.inf, posinf=math.inf)
    return Deviation(error.max().item(), error.square().mean().sqrt().item())


def activate(channels: Tensor, activation: Activation) -> Tensor:
    limit = activation.limit
    if not activation.gated:
        return _curve(channels, activation)
    if activation.interleaved:
        gate, up = channels[..., ::2], channels[..., 1::2]
    else:
        gate, up = channels.chunk(2, dim=-1)
    if limit is not None:
        up = up.clamp(-limit, limit)
    return _curve(gate, activation) * (up + activation.up_offset)


def _curve(gate: Tensor, activation: Activation) -> Tensor:
    if activation.limit is not None:
        gate = gate.clamp(max=activation.limit)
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


@torch.no_grad()
def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = Activation(),
) -> Tensor:
    """``evenmoe.experts`` in float64, rounding the two intermediates that it stores in x's type."""

    def linear(rows: Tensor, matrices: Tensor, bias: Tensor | None, expert: int) -> Tensor:
        product = rows.double() @ matrices[expert].double().T
        return product if bias is None else product + bias[expert].double()

    y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    live = (ids >= 0) & (ids < len(gate_up))
    for expert in ids[live].unique().tolist():
        tokens, picks = torch.where(ids == expert)
        hidden = activate(linear(x[tokens], gate_up, gate_up_bias, expert), activation)
        output = linear(hidden.to(x.dtype), down, down_bias, expert).to(x.dtype)
        y.index_add_(0, tokens, output.double() * weights[tokens, picks, None].double())
    return y


@torch.no_grad()
def experts_gradients(
    grad: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = Activation(),
    parameters: bool = True,
) -> dict[str, Tensor]:
    """The gradients of ``experts`` by name, in float64, rounding where the core rounds.

    Without ``parameters``, only those of x and the weights.
    """

    def rounded(values: Tensor) -> Tensor:
        return values.to(x.dtype).double()

    named: dict[str, Tensor | None] = {"x": x, "weights": weights}
    if parameters:
        named.update(gate_up=gate_up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias)
    sums = {n: t.new_zeros(t.shape, dtype=torch.float64) for n, t in named.items() if t is not None}
    live = (ids >= 0) & (ids < len(gate_up))
    for expert in ids[live].unique().tolist():
        tokens, picks = torch.where(ids == expert)
        rows, grad_rows, first = x[tokens].double(), grad[tokens].double(), gate_up[expert].double()
        scale = weights[tokens, picks, None].double()
        channels = rounded(rows @ first.T + (0 if gate_up_bias is None else gate_up_bias[expert]))
        with torch.enable_grad():
            hidden = activate(channels.requires_grad_(), activation)
        grad_hidden = rounded(grad_rows @ down[expert].double())
        grad_channels = rounded(torch.autograd.grad(hidden, channels, scale * grad_hidden)[0])

        sums["x"].index_add_(0, tokens, rounded(grad_channels @ first))
        offset = 0 if down_bias is None else grad_rows @ down_bias[expert].double()
        sums["weights"][tokens, picks] = (grad_hidden * hidden).sum(1) + offset
        if parameters:
            sums["gate_up"][expert] = grad_channels.T @ rows
            sums["down"][expert] = grad_rows.T @ rounded(scale * hidden)
        if "gate_up_bias" in sums:
            sums["gate_up_bias"][expert] = grad_channels.sum(0)
        if "down_bias" in sums:
            sums["down_bias"][expert] = (scale * grad_rows).sum(0)
    return sums
