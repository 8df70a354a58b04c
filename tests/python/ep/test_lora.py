"""Low-rank adapters across ranks, where they travel with their replicas."""

import pytest
import torch

import evenmoe
from support import GPT_OSS, assert_identical, moved
from support.backward import assert_gradients_close
from support.ep import (
    all_tokens,
    each_balance,
    each_device,
    each_kind,
    opened,
    own_share,
    problems,
    routing,
    uneven,
)
from support.ep_backward import gathered
from support.ep_reference import Setup
from support.lora import LEARNED, adapted, expected_results, paired, results
from support.quantized import quantized

TOKENS = ("x", "ids", "weights")


def adapted_problems(setup, ranks, storage="plain", **options):
    ids = routing(setup, ranks, 2.0, uneven(setup, ranks), skipped=0.1)
    by_rank = problems(setup, ids, inner=128, **options)
    whole = adapted(by_rank[0] if storage == "plain" else quantized(by_rank[0], storage))
    by_rank = [whole | {name: own[name] for name in TOKENS} for own in by_rank]
    return by_rank, [torch.randn_like(own["x"]) for own in by_rank]


def step(rank, setup, by_rank, grads, names=LEARNED):
    arguments = own_share(rank, by_rank)
    with opened(rank, setup) as buffer:
        first, again = (
            results(evenmoe.experts, arguments, grads[rank.index], names, buffer=buffer)
            for _ in range(2)
        )
        for name in first:  # The gradients' slots were left as zeros.
            assert_identical(again[name], first[name])
        assert_identical(evenmoe.experts(**paired(arguments), buffer=buffer).cpu(), first["y"])
        copies = buffer.plan(arguments["ids"]).experts_to_copy.ge(0).sum().item()
        return first, copies


@each_kind
@each_balance
def test_ranks_equal_the_merged_weights(world, balance):
    setup = Setup(S=40, K=3, m=3, balance=balance, copy_cost=2, dtype=torch.float32)
    by_rank, grads = adapted_problems(setup, world.size, bias=torch.float32, activation=GPT_OSS)
    names = (*LEARNED, "down", "gate_up_bias")
    got, copies = zip(*world.run(step, setup, by_rank, grads, names), strict=True)
    assert (copies[0] > 0) == (balance != "off")
    expected = expected_results(by_rank[0] | all_tokens(by_rank), torch.cat(grads), names)
    assert_gradients_close(gathered(got), expected, torch.float32)


@each_device
@pytest.mark.parametrize(
    ("storage", "rounded", "dtype"),
    [
        ("plain", False, torch.float16),
        ("fast", False, torch.bfloat16),
        ("int4-fast", True, torch.bfloat16),
        ("fp8_block", True, torch.bfloat16),
    ],
)
def test_packed_weights_give_the_bits_of_one_device(world, storage, rounded, dtype):
    setup = Setup(S=40, H=256, K=3, m=2, dtype=dtype)
    by_rank, grads = adapted_problems(setup, world.size, storage)
    options = {"quantize_activations": rounded, "bitwise_invariance": True}
    by_rank = [own | options for own in by_rank]
    got = gathered([own for own, _ in world.run(step, setup, by_rank, grads)])
    whole = moved(by_rank[0] | all_tokens(by_rank), world.device)
    expected = results(evenmoe.experts, whole, torch.cat(grads))
    for name in ("y", "x"):
        assert_identical(got[name], expected[name])
    assert_gradients_close(got, expected, dtype)


@each_device
def test_frozen_weights_get_no_slots_for_gradients(world):
    setup = Setup(S=8, H=1024, K=2, m=8)
    ids = routing(setup, world.size)
    by_rank = problems(setup, ids, inner=256)
    by_rank = [adapted(by_rank[0]) | {name: own[name] for name in TOKENS} for own in by_rank]

    def pool_over_weights(rank):
        arguments = own_share(rank, by_rank)
        with opened(rank, setup) as buffer:
            before = buffer.memory_bytes
            results(evenmoe.experts, arguments, arguments["x"], buffer=buffer)
            weights = arguments["gate_up"].nbytes + arguments["down"].nbytes
            return (buffer.memory_bytes - before) / weights

    assert all(1 < ratio < 2 for ratio in world.run(pool_over_weights))


@each_device
def test_all_ranks_train_the_same_factors(world):
    setup = Setup(S=8, K=2, m=2)
    by_rank, grads = adapted_problems(setup, world.size)

    def rank_0_alone(rank):
        def call():
            names = ("x", "down_a") if rank.index == 0 else ("x",)
            results(
                evenmoe.experts, own_share(rank, by_rank), grads[rank.index], names, buffer=buffer
            )
            buffer.synchronize()

        message = "all ranks or none to ask for the gradients of down_lora"
        with opened(rank, setup) as buffer, pytest.raises(ValueError, match=message):
            call()

    world.run(rank_0_alone)
