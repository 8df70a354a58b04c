"""Quantised experts on several ranks: replicas take their scales along."""

import pytest
import torch

import evenmoe
from evenmoe import QuantizedTensor
from evenmoe._checkpoint import families
from evenmoe._tools import reference
from support import GPT_OSS, assert_close, assert_identical, moved
from support.backward import assert_gradients_close, random_gradient
from support.ep import each, layer_reference, on_cpu, opened, problems, routing, worlds
from support.ep_backward import gathered, step
from support.ep_reference import Setup
from support.quantized import (
    dequantized,
    quantized,
    routing_gradient_as_run,
    skip_unless_taken,
    with_input_scales,
)
from support.ranks import ACROSS_GPUS, World

CASES = {
    "mxfp4": ("fast", False),
    "mxfp4-standard": ("mxfp4", False),
    "fp8": ("fp8", False),
    "fp8_block": ("fp8_block", False),
    "fp8_block-rounded": ("fp8_block", True),
    "fp8_channel": ("fp8_channel", False),
    "int8_channel": ("int8_channel", False),
    "fp8_channel-rounded": ("fp8_channel", True),
    "mxfp8": ("mxfp8", False),
    "int4": ("int4_g32-zeros-fast", False),
    "int4-standard": ("int4_g64-zeros", False),
    "nvfp4-rounded": ("nvfp4-fast", True),
    "nvfp4-standard": ("nvfp4", False),
}
TRAINED = ("x", "weights", "gate_up_bias", "down_bias")


def quantized_problems(setup, ids, storage, rounded):
    by_rank = problems(setup, ids, inner=192, bias=torch.float32, activation=GPT_OSS)
    whole = quantized(by_rank[0], storage)
    shared = {"gate_up": whole["gate_up"], "down": whole["down"], "quantize_activations": rounded}
    return [arguments | shared for arguments in by_rank]


def own_share(rank, setup, by_rank):
    whole, own = by_rank[rank.index], slice(rank.index * setup.m, (rank.index + 1) * setup.m)
    return moved(whole | {name: whole[name][own] for name in families.PER_EXPERT}, rank.device)


def run_layer(rank, setup, by_rank, kernel):
    arguments, results = own_share(rank, setup, by_rank), []
    with opened(rank, setup) as buffer:
        for filling in (0, torch.nan):  # Of the rows that padding leaves unused.
            buffer.hidden_nvsh_buffer_view.fill_(filling)
            results.append(evenmoe.experts(**arguments, buffer=buffer, kernel=kernel))
        return on_cpu([*results, buffer.plan(arguments["ids"])])


def check_layer(world, setup, by_rank, kernel="auto"):
    """Against one device, whose own results other tests compare with float64."""

    def one_device(**arguments):
        return evenmoe.experts(**moved(arguments, world.device), kernel=kernel).cpu()

    results = world.run(run_layer, setup, by_rank, kernel)
    assert any((plan["experts_to_copy"] >= 0).any() for *_, plan in results)
    for arguments, (y, poisoned, plan) in zip(by_rank, results, strict=True):
        assert_identical(poisoned, y)
        references = (
            layer_reference(dequantized(arguments), plan),
            layer_reference(arguments, plan, one_device),
        )
        for expected in references:
            if arguments["quantize_activations"]:
                assert reference.deviation(y, expected).within(reference.REQUANTIZED_TOLERANCE)
            else:
                assert_close(y, expected)


@each("case", CASES)
def test_every_kernel_under_skew(target, case):
    setup = Setup(S=70, H=320, K=2, m=2, P=16, balance="exact")
    by_rank = quantized_problems(setup, routing(setup, 3, "rank-0", [70, 0, 33]), *case)
    skip_unless_taken(target, by_rank[0])
    check_layer(World("threads", target.device, 3), setup, by_rank, target.kernel)


@pytest.mark.parametrize("storage", ["fp8_channel", "int4-fast"])
@pytest.mark.parametrize("rows", ["static", "given"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_static_scales_and_given_fp8_rows_under_skew(device, storage, rows, dtype):
    """With one pick a token the ranks round where one device does, so codes agree."""
    setup = Setup(S=70, H=320, K=1, m=2, P=16, balance="exact", dtype=dtype)
    by_rank = quantized_problems(setup, routing(setup, 3, "rank-0", [70, 0, 33]), storage, True)
    if rows == "static":
        scales = 2.0 ** -torch.arange(4.0, 10)
        static = {name: with_input_scales(by_rank[0][name], scales) for name in ("gate_up", "down")}
        by_rank = [own | static for own in by_rank]
    else:
        by_rank = [own | {"x": evenmoe.quantize(own["x"], "fp8_channel")} for own in by_rank]
    results = World("threads", device, 3).run(run_into_out, setup, by_rank)
    for arguments, y in zip(by_rank, results, strict=True):
        out = torch.empty_like(y, device=device)
        assert_close(y, evenmoe.experts(**moved(arguments, device), out=out).cpu())


def run_into_out(rank, setup, by_rank):
    arguments = own_share(rank, setup, by_rank)
    out = torch.empty(arguments["x"].shape, dtype=setup.dtype, device=rank.device)
    with opened(rank, setup) as buffer:
        return evenmoe.experts(**arguments, buffer=buffer, out=out).cpu()


@worlds((2,), (), (2, *ACROSS_GPUS), ())
def test_processes(world):
    setup = Setup(S=40, H=192, K=2, m=3, balance="exact")
    ids = routing(setup, world.size, "rank-0")
    check_layer(world, setup, quantized_problems(setup, ids, "fp8_block", True))


def run_with_one_scale(rank, setup, by_rank):
    arguments = own_share(rank, setup, by_rank)
    for name in ("gate_up", "down"):
        arguments[name] = QuantizedTensor(arguments[name].data, arguments[name].scales[:1], "fp8")
    with opened(rank, setup) as buffer:
        return on_cpu([evenmoe.experts(**arguments, buffer=buffer), buffer.plan(arguments["ids"])])


@worlds((), (2,), (), (2,))
def test_a_rank_may_have_one_scale_for_all_its_experts(world):
    setup = Setup(S=40, H=64, K=2, m=3, balance="exact")
    by_rank = quantized_problems(setup, routing(setup, 2, "rank-0"), "fp8", False)
    for name in ("gate_up", "down"):
        by_rank[0][name].scales.copy_(by_rank[0][name].scales[::3].repeat_interleave(3))
    results = world.run(run_with_one_scale, setup, by_rank)
    for arguments, (y, plan) in zip(by_rank, results, strict=True):
        assert_close(y, layer_reference(dequantized(arguments), plan))


def run_step(rank, setup, by_rank, grads):
    with opened(rank, setup) as buffer:
        arguments, grad = own_share(rank, setup, by_rank), grads[rank.index].to(rank.device)
        return {name: t.cpu() for name, t in step(buffer, arguments, grad, TRAINED).items()}


@worlds((), (3,), (), (3,))
@pytest.mark.parametrize(
    "case", ["mxfp4", "fp8_block-rounded", "int8_channel", "int4", "nvfp4-standard"]
)
def test_gradients_pass_through_frozen_replicas(world, case):
    # With one pick a token, the ranks round x's gradient where one device does.
    setup = Setup(S=50, H=128, K=1, m=2, balance="exact")
    by_rank = quantized_problems(setup, routing(setup, 3, "rank-0"), *CASES[case])
    by_rank = [own | {"activation": evenmoe.Activation()} for own in by_rank]
    grads = [random_gradient(own) for own in by_rank]
    got = gathered(world.run(run_step, setup, by_rank, grads))
    tokens = gathered([{name: own[name] for name in ("x", "ids", "weights")} for own in by_rank])
    expected = reference.experts_gradients(torch.cat(grads), **dequantized(by_rank[0] | tokens))
    if CASES[case][1]:
        whole = by_rank[0] | tokens
        expected["weights"] = routing_gradient_as_run(whole, torch.cat(grads), world.device)
    assert_gradients_close(got, {name: expected[name] for name in TRAINED}, torch.bfloat16)
