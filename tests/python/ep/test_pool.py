"""The slot pool: gradients take the place of the weights there, and it may have few slots."""

import pytest
import torch

import evenmoe
from ep.test_backward import check_steps, with_gradients
from ep.test_layer import check_layers
from evenmoe import Activation, MoE, comm
from support import assert_identical
from support.backward import PARAMETERS, assert_gradients_identical, leaves_of
from support.ep import each, each_device, each_world, opened, own_share, problems, routing, worlds
from support.ep_backward import step
from support.ep_reference import Setup

UNGATED = {"activation": Activation("relu2", gated=False)}


def pool_in_matrices(rank, setup, by_rank):
    """A matrix is all of this rank's down in 16 bits, which is whole pages on any device."""
    arguments = own_share(rank, by_rank)
    with opened(rank, setup) as buffer:
        before = buffer.memory_bytes
        y = evenmoe.experts(**arguments | leaves_of(arguments), buffer=buffer)
        reserved = buffer.memory_bytes
        y.backward(y.detach())
        assert buffer.memory_bytes == reserved
        return (reserved - before) / (2 * arguments["down"].numel())


@worlds((), (2,), (), (2,), collective=[("threads", 2)])
@each(
    "case",
    {
        "bf16": (torch.bfloat16, {}, 4, 4),
        "no-gate": (torch.bfloat16, UNGATED, 3, 2),
        "fp32": (torch.float32, {}, 6, 4),
    },
)
def test_training_takes_little_more_than_the_weights(world, case):
    dtype, kind, slots, largest_gradient = case
    setup = Setup(S=4, H=1024, m=4, dtype=dtype)
    by_rank = problems(setup, routing(setup, 2, "rank-0"), inner=256, **kind)
    inbox = largest_gradient / setup.m if world.transport == "collective" else 0
    assert world.run(pool_in_matrices, setup, by_rank) == [slots + inbox] * 2


def beside_building_blocks(rank, setup, by_rank, grads):
    arguments, grad = own_share(rank, by_rank), grads[rank.index].to(rank.device)
    parameters = [arguments[name] for name in PARAMETERS]
    with opened(rank, setup) as buffer:
        expected = step(buffer, arguments, grad)
    with opened(rank, setup) as buffer:
        buffer.reserve(parameters, gradients=True)
        reserved = buffer.memory_bytes
        for slots in buffer.push_replicas(buffer.plan(arguments["ids"]), parameters):
            slots.fill_(float("nan"))
        assert_gradients_identical(step(buffer, arguments, grad), expected)
        assert buffer.memory_bytes == reserved
        assert not any(slots.any() for slots in buffer.replica_gradients(parameters))


@each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_a_reserved_pool_serves_the_layer_and_keeps_its_zeros(world, dtype):
    setup = Setup(S=30, K=2, m=2, dtype=dtype)
    by_rank = problems(setup, routing(setup, world.size, "rank-0"), bias=torch.float32)
    world.run(beside_building_blocks, setup, *with_gradients(by_rank))


@worlds((), (2,), (), (2,))
def test_the_pool_has_max_replicas_slots(world):
    setup = Setup(S=4, H=1024, m=8, balance="auto", max_replicas=2)
    by_rank = problems(setup, routing(setup, 2, "rank-0"), inner=256)
    assert world.run(pool_in_matrices, setup, by_rank) == [4 * 2 / 8] * 2


def hard_for_few_slots(setup, ranks):
    """Even loads on one rank and on half of them, which the others cannot take in a few experts."""
    picks = torch.arange(ranks * setup.S * setup.K, dtype=torch.int32).view(ranks, -1, setup.K)
    even = [list(picks % (owners * setup.m)) for owners in (1, (ranks + 1) // 2)]
    return [problems(setup, ids, bias=torch.float32) for ids in (*even, routing(setup, ranks, 2.0))]


@each_world
@pytest.mark.parametrize("slots", [1, 2])
def test_few_slots_serve_any_routing(world, slots):
    setup = Setup(S=45, K=3, m=6, P=1, balance="auto", copy_cost=0, max_replicas=slots)
    rounds = hard_for_few_slots(setup, world.size)
    check_layers(world, setup, *rounds)
    (plan,) = check_steps(world, setup, rounds[1])
    assert (plan["experts_to_copy"] >= 0).all(1).any() or world.size == 1


def test_a_layer_takes_max_replicas():
    options = {"num_experts": 8, "top_k": 2, "bitwise_invariance": True}
    whole, x = MoE(32, 16, **options, router_bias=True), torch.randn(2, 300, 32)
    whole.router.bias.detach()[:4] = 9

    def on_rank(team):
        split = {"group": team, "max_tokens": 300, "copy_cost": 0, "max_replicas": 1}
        layer = MoE(32, 16, **options, router_bias=True, **split)
        layer.load_state_dict(whole.state_dict())
        return layer(x[team.rank]).detach()

    assert_identical(torch.stack(comm.run_threads(on_rank, 2)), whole(x).detach())
    with pytest.raises(ValueError, match="MoE: expected max_replicas to be left out unless"):
        comm.run_threads(
            lambda team: MoE(8, 8, 2, 1, group=team, max_tokens=1, balance="off", max_replicas=1), 2
        )
