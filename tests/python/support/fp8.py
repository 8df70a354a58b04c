"""The recipe of precision="fp8" in float64, and the comparison with it."""

import torch

import evenmoe
from evenmoe._nn import activate
from evenmoe._tools import reference
from support.backward import DIFFERENTIABLE

FP8 = {"precision": "fp8"}
BLOCK = 128


def by_rows(values):
    return torch.mul(*reference.fp8_rows(values, "ue8m0"))


def by_columns(values):
    return by_rows(values.T).T


def expected_results(arguments, grad):
    """The output, as "y", and all gradients. An expert's rows come in the order of the tokens."""
    ids, activation, dtype = arguments["ids"], arguments["activation"], arguments["x"].dtype
    exact = {name: arguments[name].double() for name in DIFFERENTIABLE if name in arguments}
    sums = {name: torch.zeros_like(each) for name, each in exact.items()}
    sums["y"] = torch.zeros_like(sums["x"])
    gate_up, down = (
        evenmoe.quantize(arguments[name], "fp8_block").dequantize(torch.float32).double()
        for name in ("gate_up", "down")
    )

    def rounded(values):
        return values.to(dtype).double()

    def bias(name, expert):
        return exact[name][expert] if name in exact else 0

    for expert in range(len(down)):
        tokens, picks = torch.where(ids == expert)
        if not len(tokens):
            continue
        x, grad_y = by_rows(exact["x"][tokens]), by_rows(grad[tokens].double())
        weight = exact["weights"][tokens, picks, None]
        product = x @ gate_up[expert].T + bias("gate_up_bias", expert)
        output = by_rows(rounded(activate(product, activation))) @ down[expert].T
        sums["y"].index_add_(0, tokens, weight * rounded(output + bias("down_bias", expert)))

        channels = rounded(product).requires_grad_()
        hidden, grad_hidden = activate(channels, activation), rounded(grad_y @ down[expert])
        grad_channels = rounded(torch.autograd.grad(hidden, channels, weight * grad_hidden)[0])
        hidden = hidden.detach()
        sums["x"].index_add_(0, tokens, rounded(by_rows(grad_channels) @ gate_up[expert]))
        sums["weights"][tokens, picks] = (grad_hidden * hidden).sum(1) + (
            grad_y * bias("down_bias", expert)
        ).sum(1)
        sums["down"][expert] = by_columns(grad_y).T @ by_columns(rounded(weight * hidden))
        sums["gate_up"][expert] = by_columns(grad_channels).T @ by_columns(x)
        if "down_bias" in exact:
            sums["gate_up_bias"][expert] = grad_channels.sum(0)
            sums["down_bias"][expert] = (weight * grad_y).sum(0)
    return sums


def assert_follows_recipe(got, expected, dtype):
    """A last bit can flip a code. In fp32 so few flip that most values must agree closely, which
    they would not if any rounding were missing."""
    for name, values in got.items():
        right = expected[name]
        deviation = reference.deviation(values, right)
        assert deviation.within(reference.REQUANTIZED_TOLERANCE), f"{name}: {deviation}"
        if dtype == torch.float32 and right.any():
            errors = ((values - right) / right)[right != 0].abs()
            assert errors.median() < reference.TOLERANCE[dtype].max, name
