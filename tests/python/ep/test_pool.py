"""The slot pool in training, where the replicas' gradients take the place of their weights."""

import pytest
import torch

import evenmoe
from ep.test_backward import with_gradients
from evenmoe import Activation
from support.backward import PARAMETERS, assert_gradients_identical, leaves_of
from support.ep import each, each_device, opened, own_share, problems, routing, worlds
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
