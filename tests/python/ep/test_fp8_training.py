"""precision="fp8" across ranks, where rows and replicas travel as fp8."""

import pytest
import torch

import evenmoe
from evenmoe.comm import _group_link
from support import GPT_OSS, assert_identical, moved
from support.backward import DIFFERENTIABLE
from support.ep import (
    all_tokens,
    each_balance,
    each_device,
    each_kind,
    opened,
    own_share,
    problems,
    routing,
    shared_range,
    uneven,
    worlds,
)
from support.ep_backward import gathered
from support.ep_reference import Setup
from support.fp8 import FP8, assert_follows_recipe, expected_results
from support.lora import results


def new_problems(setup, ranks, **options):
    ids = routing(setup, ranks, 2.0, uneven(setup, ranks), skipped=0.1)
    by_rank = problems(setup, ids, inner=128, **options)
    tokens = all_tokens(by_rank)
    return by_rank, [torch.randn_like(own["x"]) for own in by_rank], by_rank[0] | tokens


def step(rank, setup, by_rank, grads, **options):
    inputs = evenmoe.experts, own_share(rank, by_rank), grads[rank.index], DIFFERENTIABLE
    with opened(rank, setup) as buffer:
        first, again = (results(*inputs, buffer=buffer, **FP8, **options) for _ in range(2))
        for name in first:  # The gradients' slots were left as zeros.
            assert_identical(again[name], first[name])
        return first, buffer.plan(inputs[1]["ids"]).experts_to_copy.ge(0).any().item()


@each_kind
@each_balance
def test_ranks_follow_the_recipe(world, balance):
    setup = Setup(S=90, H=136, K=3, m=2, balance=balance, copy_cost=2, dtype=torch.float32)
    by_rank, grads, whole = new_problems(setup, world.size, bias=torch.float32, activation=GPT_OSS)
    got, copies = zip(*world.run(step, setup, by_rank, grads), strict=True)
    assert copies[0] == (balance != "off")
    assert_follows_recipe(gathered(got), expected_results(whole, torch.cat(grads)), setup.dtype)


@each_device
def test_ranks_give_the_bits_of_one_device(world):
    setup, options = Setup(S=40, H=256, K=3, m=2), {"bitwise_invariance": True}
    by_rank, grads, whole = new_problems(setup, world.size)
    got = gathered([own for own, _ in world.run(step, setup, by_rank, grads, **options)])
    inputs = moved(whole, world.device), torch.cat(grads), DIFFERENTIABLE
    expected = results(evenmoe.experts, *inputs, **FP8, **options)
    for name in ("y", "x"):
        assert_identical(got[name], expected[name])
    assert_follows_recipe(got, expected, setup.dtype)


def bytes_sent(rank, setup, by_rank, options):
    """By a step that wants the gradient of gate_up, and so sends x again."""
    sizes, post = [], _group_link.HostLink.post

    def counting(link, messages, stream):
        tensors = [(*head, torch.from_dlpack(capsule)) for *head, capsule in messages]
        sizes.extend(tensor.nbytes for sends, _, _, tensor in tensors if sends)
        return post(link, [(*head, torch.to_dlpack(t)) for *head, t in tensors], stream)

    arguments = own_share(rank, by_rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_group_link.HostLink, "post", counting)
        with opened(rank, setup) as buffer:
            inputs = evenmoe.experts, arguments, arguments["x"], ["gate_up"]
            results(*inputs, buffer=buffer, **options)
    return sum(sizes)


@worlds(collective=[("processes", 2)])
def test_rows_and_replicas_travel_as_fp8(world):
    """If all pick expert 0, rank 0 sends only its replica; if the next rank's, only its tokens."""
    setup = Setup(S=64, H=1024, K=1, m=1)
    expert, rows = 3 * setup.H * 128, setup.S * setup.H
    for pattern, saving in (("expert-0", 2 * expert), ("next", 3 * rows)):
        by_rank = problems(setup, routing(setup, 2, pattern), inner=128)
        plain, narrow = (world.run(bytes_sent, setup, by_rank, each)[0] for each in ({}, FP8))
        assert plain - narrow == pytest.approx(saving, rel=0.04)  # Less the scales.


@each_device
def test_all_ranks_or_none_ask_for_it(world):
    setup = Setup(S=5, K=2, m=2, balance="off")
    by_rank = problems(setup, routing(setup, world.size))

    def rank_0_alone(rank):
        def call():
            evenmoe.experts(**own_share(rank, by_rank), buffer=buffer, **{} if rank.index else FP8)
            buffer.synchronize()

        message = "all ranks or none to ask for fp8 training"
        with opened(rank, setup) as buffer, pytest.raises(ValueError, match=message):
            call()

    world.run(rank_0_alone)


@worlds(cpu_threads=(2,))
def test_a_shared_range_is_refused(world):
    setup = Setup(S=5, K=2, m=2)
    by_rank = problems(setup, routing(setup, world.size))

    def call(rank):
        own = by_rank[rank.index]
        ranges = {name: shared_range(rank, setup, own[name]) for name in ("gate_up", "down")}
        with (
            opened(rank, setup) as buffer,
            pytest.raises(ValueError, match="rank's 2 experts with"),
        ):
            evenmoe.experts(**own | ranges, buffer=buffer, **FP8)

    world.run(call)
