"""Across ranks as on one device: scales, fp16's range, padding, and a split backward pass."""

import pytest
import torch
from torch._functorch import config

import evenmoe
from evenmoe._tools import reference
from layer import test_fp16_overflow, test_padding, test_partial_backward
from support import Target, assert_close, moved
from support.backward import assert_gradients_close, gradients, random_gradient
from support.ep import opened, own_share, problems, routing, worlds
from support.ep_backward import gathered, step
from support.ep_reference import Setup

each_world = worlds((), (2,), (), (2,), collective=[("threads", 2)])
TOKENS = ("x", "ids", "weights")


def split(whole, ranks):
    return [whole | {n: whole[n].chunk(ranks)[rank] for n in TOKENS} for rank in range(ranks)]


def skewed(setup, ranks, **options):
    by_rank = problems(setup, routing(setup, ranks, "rank-0"), bias=torch.float32, **options)
    return by_rank[0] | gathered([{name: own[name] for name in TOKENS} for own in by_rank])


def run_forward(rank, setup, whole):
    with opened(rank, setup) as buffer:
        return evenmoe.experts(**own_share(rank, split(whole, rank.size)), buffer=buffer).cpu()


def run_backward(rank, setup, whole, grad):
    own = own_share(rank, split(whole, rank.size))
    with opened(rank, setup) as buffer:
        return moved(step(buffer, own, grad.chunk(rank.size)[rank.index].to(rank.device)), "cpu")


def check_backward(world, setup, whole, grad, names=None):
    got = gathered(world.run(run_backward, setup, whole, grad))
    expected = gradients(Target(world.device, "auto"), whole, grad)
    names = names or list(expected)
    assert all(got[name].isfinite().all() for name in names)
    assert_gradients_close(*({n: t[n] for n in names} for t in (got, expected)), setup.dtype)


@each_world
@pytest.mark.parametrize("scale_format", ["float32", "ue8m0"])
def test_quantized_activations(world, scale_format):
    setup = Setup(S=30, H=192, K=1, m=2, balance="exact")
    whole = skewed(setup, world.size, inner=136)
    whole |= {"quantize_activations": True, "scale_format": scale_format}
    y = torch.cat(world.run(run_forward, setup, whole))
    assert_close(y, evenmoe.experts(**moved(whole, world.device)).cpu())
    check_backward(world, setup, whole, random_gradient(whole))


@each_world
@pytest.mark.parametrize("cause", ["output", "bias"])
def test_an_experts_output_may_overflow_fp16(world, cause):
    setup = Setup(S=20, H=128, K=3, m=2, balance="exact", dtype=torch.float16)
    whole = test_fp16_overflow.overflowing(cause, 20 * world.size)
    y = torch.cat(world.run(run_forward, setup, whole))
    assert_close(y, reference.experts(**whole))
    assert y.isfinite().all()


@each_world
def test_the_gradient_of_the_activation_may_overflow_fp16(world):
    setup = Setup(S=20, H=128, K=1, m=2, balance="exact", dtype=torch.float16)
    whole = skewed(setup, world.size)
    check_backward(world, setup, whole, test_fp16_overflow.with_a_large_gradient(whole))


@each_world
@pytest.mark.parametrize("kind", ["no_weight", "nan_weight"])
def test_padding_harms_no_gradient(world, kind):
    setup = Setup(S=40, H=64, K=1, m=2, balance="exact")
    whole = skewed(setup, world.size)
    grad = random_gradient(whole)
    test_padding.pad(whole, grad, slice(None, None, 3), kind)
    check_backward(world, setup, whole, grad, ["x", "gate_up", "down", "gate_up_bias", "down_bias"])


def run_split(rank, setup, whole, function):
    own = own_share(rank, split(whole, rank.size))
    # A graph with a symbolic integer, as the buffer's handle is, would give its saved tensors away.
    with opened(rank, setup) as buffer, config.patch(donated_buffer=False):
        test_partial_backward.check_split(function(), own, own["x"], "backward", buffer=buffer)


def eager():
    return evenmoe.experts


def compiled():
    return test_partial_backward.prepared(evenmoe.experts, True)


@worlds((2,), (), (2,))
@pytest.mark.parametrize("function", [eager, compiled])
def test_a_partial_backward_pass(world, function):
    setup = Setup(S=12, H=32, K=2, m=2, balance="exact")
    whole = skewed(setup, world.size) | {"ids": torch.randint(4, (24, 2))}
    world.run(run_split, setup, whole, function)
