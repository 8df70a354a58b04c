"""fp16 results that fit, although a value on the way to them does not."""

import pytest
import torch

import evenmoe
from evenmoe import Activation
from evenmoe._tools import reference
from layer.test_few_tokens import each_target as each_decoder
from support import GATES, assert_close, assert_identical, moved, problem, run
from support.backward import assert_gradients_close, gradients
from support.quantized import dequantized, quantized

HALF = torch.float16
LINEAR = Activation("identity", gated=False)
CAUSES = ["output", "bias", "picks", "activation"]


def overflowing(cause, tokens=40, hidden=128, inner=64, **options):
    """Experts 0 and 1 overflow in some columns, and every token's first picks are those."""
    ids = torch.stack([torch.zeros(tokens), torch.ones(tokens), torch.randint(-1, 4, (tokens,))], 1)
    arguments = problem(0, hidden, inner, ids=ids.int(), dtype=HALF, bias=torch.float32, **options)
    arguments["weights"] *= 0.02
    if cause == "bias":
        arguments["down_bias"][:2, ::3] = 80_000
    elif cause == "activation":
        arguments["gate_up_bias"][:2, :2] = arguments["gate_up_bias"][:2, -inner:][:, :2] = 300
        arguments["gate_up_bias"][:2, 0] = 300 if arguments["activation"].gated else 90_000
    else:
        arguments["gate_up_bias"][:2] += 10
        arguments["down"][:2, ::3] = 30
    if cause == "picks":  # Their shares overflow too, and nearly cancel.
        arguments["down"][1] *= -1
        arguments["gate_up"][1] = arguments["gate_up"][0]
        arguments["gate_up_bias"][1] = arguments["gate_up_bias"][0]
        arguments["weights"][:, :2] = torch.tensor([1.0, 0.875])
    return arguments


def exact(arguments):
    """In float64 throughout."""
    y = reference.experts(**dequantized(arguments) | {"x": arguments["x"].double()})
    assert y.abs().max() < 60_000
    return y


def test_an_output_of_80000_with_a_weight_of_a_twentieth(target):
    arguments = {"x": torch.full((1, 8), 100.0), "ids": torch.zeros(1, 1).int()}
    arguments |= {"gate_up": torch.eye(8)[None], "down": torch.full((1, 8, 8), 100.0)}
    arguments = {n: t.half() if t.is_floating_point() else t for n, t in arguments.items()}
    y = run(target, arguments | {"weights": torch.tensor([[0.05]]), "activation": LINEAR})
    assert y.tolist() == [[4000] * 8]


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("tokens", [3, 170])
def test_the_result_is_right(target, cause, tokens):
    arguments = overflowing(cause, tokens)
    arguments["ids"][1], arguments["ids"][2] = -1, torch.tensor([-1, 2, 3])
    y = run(target, arguments)
    assert_close(y, exact(arguments))
    placed = moved(arguments, target.device)
    assert_identical(evenmoe.experts(**placed, out=placed["x"], kernel=target.kernel), y)


@each_decoder
@pytest.mark.parametrize("cause", CAUSES)
def test_one_token(decoder, cause):
    arguments = overflowing(cause, 1)
    y = run(decoder, arguments)
    assert_close(y, exact(arguments))
    placed = moved(arguments, decoder.device)
    assert_identical(evenmoe.experts(**placed, out=placed["x"], kernel=decoder.kernel), y)


@each_decoder
@pytest.mark.parametrize("storage", ["plain", "fast"])
def test_a_few_tokens_whose_columns_many_blocks_share(decoder, storage):
    arguments = overflowing("bias", 3, 4136)
    arguments["ids"][1] = torch.tensor([-1, 2, 3])
    arguments = quantized(arguments, storage)
    assert_close(run(decoder, arguments), exact(arguments))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("storage", ["plain", "fast", "fp8_block"])
def test_every_gate_and_format(device, gate, storage):
    arguments = overflowing("activation", 5, activation=Activation("gelu", **GATES[gate]))
    arguments = quantized(arguments, storage)
    assert_close(evenmoe.experts(**moved(arguments, device)), exact(arguments))


def test_an_activation_with_caps(device):
    activation = Activation("situ", gate_cap=2000.0, up_cap=3000.0)
    arguments = overflowing("activation", 5, activation=activation)
    assert_close(evenmoe.experts(**moved(arguments, device)), exact(arguments))


@pytest.mark.parametrize("sizes", [(2100, 8), (2104, 8), (8, 2100)], ids=str)
def test_wide_layers(device, sizes):
    arguments = overflowing("activation", 2, *sizes)
    arguments["down_bias"][:2, -1] = 80_000
    assert_close(evenmoe.experts(**moved(arguments, device)), exact(arguments))


def test_other_tokens_keep_their_bits_and_true_overflows_stay(target):
    arguments = problem(ids=torch.tensor([[0], [1], [2], [3], [2]]), dtype=HALF, bias=torch.float32)
    clean = run(target, arguments)
    arguments["down_bias"][0, 5], arguments["down_bias"][1, 7] = 1e5, -1e6
    arguments["weights"][0], arguments["x"][3, 9] = 0.125, torch.nan
    y = run(target, arguments)
    assert y[0, 5].item() == pytest.approx(12_500, abs=8)
    assert y[1, 7] == -torch.inf
    assert y[3].isnan().all()
    assert_identical(y[2::2], clean[2::2])


def test_the_unfused_projections(device):
    arguments = overflowing("output", 7)
    called = {"activation": lambda channels: reference.activate(channels.float(), Activation())}
    y = evenmoe.experts(**moved(arguments, device) | called)
    assert_close(y, exact(arguments))


def check_backward(target, arguments, grad, names):
    expected = reference.experts_gradients(grad, **arguments)
    got = gradients(target, arguments, grad, names)
    assert_gradients_close(got, {name: expected[name] for name in names}, HALF)


def with_a_large_gradient(arguments):
    """That of the activation, before the routing weight, is about 100,000 in some channels."""
    arguments["down"][:2, :, ::5] = 4
    arguments["weights"] *= 0.01
    arguments["x"] /= 4
    return (200 + 50 * torch.randn(arguments["x"].shape)).half()


@pytest.mark.parametrize("gate", GATES)
def test_the_gradient_of_the_activation(target, gate):
    options = {"dtype": HALF, "bias": torch.float32, "activation": Activation(**GATES[gate])}
    arguments = problem(37, 128, 136, **options)
    grad = with_a_large_gradient(arguments)
    arguments["weights"][5] = 0
    check_backward(target, arguments, grad, ("x", "weights", "gate_up", "down", "gate_up_bias"))


def test_the_picks_shares_of_the_gradient_of_x(target):
    ids = torch.tensor([[0, 1]]).repeat(9, 1)
    arguments = problem(0, 64, 64, 2, ids=ids, dtype=HALF, activation=LINEAR)
    arguments["down"][:] = torch.eye(64)
    arguments["gate_up"][0], arguments["gate_up"][1] = 16, -15
    arguments["weights"][:] = 1
    check_backward(target, arguments, torch.full((9, 64), 100.0, dtype=HALF), ("x",))
