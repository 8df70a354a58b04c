"""The layer in plain float64, and the measure by which results are compared with it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from evenmoe import Activation, QuantizedTensor
from evenmoe._nn import activate
from evenmoe._quant import FORMATS, name_of

_SWIGLU = Activation()


class Deviation(NamedTuple):
    """Errors relative to each reference value, or to the reference's rms where that is larger."""

    max: float
    rms: float

    def within(self, limit: "Deviation", slack: float = 1) -> bool:
        return self.max <= slack * limit.max and self.rms <= slack * limit.rms

    def __str__(self) -> str:
        return f"max {self.max:.1e}, rms {self.rms:.1e}"


TOLERANCE = {
    torch.bfloat16: Deviation(max=0.02, rms=0.004),
    torch.float16: Deviation(max=0.01, rms=0.002),
    torch.float32: Deviation(max=1e-4, rms=1e-5),
}
# With quantised activations a last bit can flip an fp8 code, as it can in an MX output.
REQUANTIZED_TOLERANCE = Deviation(max=0.4, rms=0.04)


def tolerance(dtype: torch.dtype, quantize_activations: bool) -> Deviation:
    return REQUANTIZED_TOLERANCE if quantize_activations else TOLERANCE[dtype]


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


def fp8_rows(
    rows: Tensor, scale_format: str = "float32", whole: bool = False
) -> tuple[Tensor, Tensor]:
    """The elements of "fp8_row", or with one scale a ``whole`` row, and their scales: float64."""
    width = rows.shape[1]
    block = width if whole else 128
    blocks = functional.pad(rows.float(), (0, -width % block)).unflatten(1, (-1, block))
    # A GPU would divide by a Python number through its inverse, which rounds differently.
    scales = (blocks.abs().amax(2, keepdim=True) / blocks.new_tensor(448)).clamp(min=2.0**-126)
    if scale_format == "ue8m0":
        scales = scales.double().log2().ceil().exp2().float()
    elements = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).double()
    return elements.flatten(1)[:, :width], scales.double().expand_as(blocks).flatten(1)[:, :width]


def _input(rows: Tensor, quantized: bool, scale_format: str, whole: bool) -> Tensor:
    return torch.mul(*fp8_rows(rows, scale_format, whole)) if quantized else rows.double()


def scales_whole_rows(*matrices: object) -> list[bool]:
    """For each, whether its quantised input has one scale a row."""
    return [isinstance(q, QuantizedTensor) and FORMATS[q.format].packing > 1 for q in matrices]


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """To a type in which an intermediate is kept, unless it would overflow fp16."""
    rounded = values.to(dtype).double()
    return torch.where(rounded.isinf(), values, rounded) if dtype == torch.float16 else rounded


def _matrix(matrices: Tensor | QuantizedTensor, expert: int, dtype: torch.dtype) -> Tensor:
    """As a product with rows of this type reads it."""
    one = matrices[expert : expert + 1]
    if isinstance(one, QuantizedTensor):
        one = one.dequantize(dtype if FORMATS[name_of(one)].rounds_values else torch.float32)
    return one[0].double()


@torch.no_grad()
def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = _SWIGLU,
    quantize_activations: bool = False,
    scale_format: str = "float32",
    whole_rows: Sequence[bool] = (),
) -> Tensor:
    """``evenmoe.experts`` in float64, rounding the two intermediates that it stores in x's type.

    ``whole_rows`` is ``scales_whole_rows`` of the matrices, for those that come dequantised.
    """
    whole = whole_rows or scales_whole_rows(gate_up, down)

    def linear(rows: Tensor, projection: int, expert: int) -> Tensor:
        matrices, bias = ((gate_up, gate_up_bias), (down, down_bias))[projection]
        rows = _input(rows, quantize_activations, scale_format, whole[projection])
        product = rows @ _matrix(matrices, expert, x.dtype).T
        return product if bias is None else product + bias[expert].double()

    y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    live = (ids >= 0) & (ids < gate_up.shape[0])
    for expert in ids[live].unique().tolist():
        tokens, picks = torch.where(ids == expert)
        hidden = activate(linear(x[tokens], 0, expert), activation)
        output = _rounded(linear(_rounded(hidden, x.dtype), 1, expert), x.dtype)
        y.index_add_(0, tokens, output * weights[tokens, picks, None].double())
    return y


@torch.no_grad()
def experts_gradients(
    grad: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = _SWIGLU,
    quantize_activations: bool = False,
    scale_format: str = "float32",
    whole_rows: Sequence[bool] = (),
    parameters: bool = True,
) -> dict[str, Tensor]:
    """The gradients of ``experts`` by name, in float64, rounding where the core rounds.

    Without ``parameters``, only those of x and the weights.
    """
    whole = whole_rows or scales_whole_rows(gate_up, down)

    def rounded(values: Tensor) -> Tensor:
        return _rounded(values, x.dtype)

    named: dict[str, object] = {"x": x, "weights": weights}
    if parameters:
        named.update(gate_up=gate_up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias)
    sums = {
        name: tensor.new_zeros(tensor.shape, dtype=torch.float64)
        for name, tensor in named.items()
        if isinstance(tensor, Tensor)
    }
    live = (ids >= 0) & (ids < gate_up.shape[0])
    for expert in ids[live].unique().tolist():
        tokens, picks = torch.where(ids == expert)
        rows = _input(x[tokens], quantize_activations, scale_format, whole[0])
        grad_rows, first = grad[tokens].double(), _matrix(gate_up, expert, x.dtype)
        scale = weights[tokens, picks, None].double()
        product = rows @ first.T + (0 if gate_up_bias is None else gate_up_bias[expert])
        channels = rounded(product)
        with torch.enable_grad():
            hidden = activate(channels.requires_grad_(), activation)
        grad_hidden = rounded(grad_rows @ _matrix(down, expert, x.dtype))
        grad_channels = rounded(torch.autograd.grad(hidden, channels, scale * grad_hidden)[0])
        if quantize_activations:  # What the forward pass multiplied by.
            hidden = _input(rounded(activate(product, activation)), True, scale_format, whole[1])

        sums["x"].index_add_(0, tokens, rounded(grad_channels @ first))
        offset = 0 if down_bias is None else grad_rows @ down_bias[expert].double()
        sums["weights"][tokens, picks] = (grad_hidden * hidden).sum(1) + offset
        if "gate_up" in sums:
            sums["gate_up"][expert] = grad_channels.T @ rounded(rows)
        if "down" in sums:
            sums["down"][expert] = grad_rows.T @ rounded(scale * hidden)
        if "gate_up_bias" in sums:
            sums["gate_up_bias"][expert] = grad_channels.sum(0)
        if "down_bias" in sums:
            sums["down_bias"][expert] = (scale * grad_rows).sum(0)
    return sums


class ExpectedAcrossRanks:
    """The result for some tokens, and how far the further rounding across ranks can move it.

    A rank sums its picks of a token, and rounds that sum s to x's type before it travels. This
    moves it by at most u * |s|, where u is half the type's epsilon. However a plan groups the
    picks, the |s| of all ranks add up to no more than the picks' own magnitudes. Where picks
    cancel, that is many times the result, so no limit relative to the result can cover it.
    """

    def __init__(self, x: Tensor, ids: Tensor, weights: Tensor, *others: Any, **named: Any) -> None:
        """Takes the arguments of ``experts``."""
        alone = x.repeat_interleave(ids.shape[1], 0), ids.reshape(-1, 1), weights.reshape(-1, 1)
        picks = experts(*alone, *others, **named).unflatten(0, ids.shape)
        self._result = picks.sum(1)
        self._rounding = (torch.finfo(x.dtype).eps / 2 * picks.abs().sum(1)).nan_to_num(0, 0)

    def deviation(self, got: Tensor) -> Deviation:
        """To be held to one device's tolerance. Its max is what that rounding cannot explain.

        The rms needs no allowance: on average the sums' squares add up to the result's square.
        """
        got = got.to(self._result.device).double()
        explained = (got - self._result).nan_to_num().clamp(-self._rounding, self._rounding)
        beyond, whole = (deviation(y, self._result) for y in (got - explained, got))
        return Deviation(beyond.max, whole.rms)
