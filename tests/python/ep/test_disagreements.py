"""Ranks whose calls differ all raise, where their barriers and messages would have paired up."""

import pytest
import torch

import evenmoe
from support import assert_identical
from support.backward import leaves_of
from support.ep import (
    HostBarrier,
    captured,
    new_buffer,
    opened,
    own_share,
    problems,
    replay,
    routing,
    worlds,
)
from support.ep_backward import step
from support.ep_reference import Setup

SETUP = Setup(H=128, K=3, m=3)
EXPERTS = "the same shapes, types, strides and activation for their experts, got others on rank"


def without(option):
    return rf"all ranks or none to ask for {option} in \w+, got rank \d with it and rank 1 without"


def forward_with(change):
    def call(buffer, arguments, odd):
        evenmoe.experts(**arguments | (change(**arguments) if odd else {}), buffer=buffer)

    return call


def narrower(gate_up, down, **_):
    return {"gate_up": gate_up[:, :128].contiguous(), "down": down[:, :, :64].contiguous()}


def transposed(down, **_):
    return {"down": down.mT.contiguous().mT}


def unquantized(buffer, arguments, odd):
    evenmoe.experts(**arguments, buffer=buffer, quantize_activations=not odd)


def frozen(name):
    def call(buffer, arguments, odd):
        names = [own for own in ("x", "gate_up", "down") if not (odd and own == name)]
        step(buffer, arguments, arguments["x"], names)

    return call


def skipped_backward(buffer, arguments, odd):
    y = evenmoe.experts(**arguments | leaves_of(arguments), buffer=buffer)
    if odd:
        evenmoe.experts(**arguments, buffer=buffer)
    else:
        y.backward(arguments["x"])


def unsynchronized(buffer, arguments, odd):
    plan = buffer.plan(arguments["ids"])
    buffer.dispatch(arguments["x"], plan=plan, inter_rank_sync=not odd)


def combine_for_dispatch(buffer, arguments, odd):
    rows, _, _, plan = buffer.dispatch(arguments["x"], None, arguments["ids"])
    buffer.combine(plan, rows) if odd else buffer.dispatch(arguments["x"], plan=plan)


def other_caps(buffer, arguments, odd):
    activation = evenmoe.Activation("situ", up_cap=25.0 if odd else None)
    evenmoe.experts(**arguments | {"activation": activation}, buffer=buffer)


def other_replicas(buffer, arguments, odd):
    plan = buffer.plan(arguments["ids"])
    buffer.push_replicas(plan, [arguments["down" if odd else "gate_up"]])


# Rank 1 is the odd one. Each case has a call, and what the ranks say.
LAYER_CASES = {
    "narrower": (forward_with(narrower), EXPERTS),
    "transposed": (forward_with(transposed), EXPERTS),
    "activation": (forward_with(lambda **_: {"activation": evenmoe.Activation("gelu")}), EXPERTS),
    "caps": (other_caps, EXPERTS),
    "unquantized": (unquantized, without("quantize_activations")),
    "frozen gate_up": (frozen("gate_up"), without("the gradient of gate_up")),
    "frozen down": (frozen("down"), without("the gradient of down")),
    "skipped backward": (skipped_backward, r"the same call, got .*experts on rank 1\b"),
}
BARRIER_CASES = {
    "unsynchronized": (unsynchronized, without("inter_rank_sync")),
    "combine": (combine_for_dispatch, "the same call, got .*combine on rank 1"),
    "replicas": (other_replicas, f"push_replicas {EXPERTS}"),
}


def layer_on(ranks):
    return problems(SETUP, routing(SETUP, ranks, "rank-0"), 128)


def assert_refused(buffer, message, call, *arguments):
    def finish():
        call(buffer, *arguments)
        buffer.synchronize()

    with pytest.raises(ValueError, match=message):
        finish()


def disagree(rank, by_rank, names):
    """The buffer is none the worse for it."""
    arguments = own_share(rank, by_rank)
    with opened(rank, SETUP) as buffer:
        expected = step(buffer, arguments, arguments["x"])["down"]  # Reserves the pool.
        for name in names:
            call, message = (LAYER_CASES | BARRIER_CASES)[name]
            assert_refused(buffer, message, call, arguments, rank.index == 1)
            assert_identical(step(buffer, arguments, arguments["x"])["down"], expected)


@worlds((3,), (3,), (2,), (3,), collective=[("threads", 3), ("processes", 3), ("nccl", 2)])
def test_layers_that_differ(world):
    world.run(disagree, layer_on(world.size), list(LAYER_CASES))


@worlds((3,), (3,), (2,), (3,), collective=[("threads", 3), ("processes", 3), ("nccl", 2)])
def test_exchanges_that_differ(world):
    world.run(disagree, layer_on(world.size), list(BARRIER_CASES))


def replay_another_graph(rank, by_rank, host_barrier):
    arguments = own_share(rank, by_rank)
    buffer = new_buffer(rank, SETUP)
    both = [arguments, arguments | transposed(**arguments)]
    for own in both:
        evenmoe.experts(**own, buffer=buffer)
    graphs = [
        captured(rank, host_barrier, lambda o=o: evenmoe.experts(**o, buffer=buffer)) for o in both
    ]
    graph, y = graphs[rank.index == 1]
    replay(rank, host_barrier, graph)
    torch.cuda.current_stream().synchronize()
    host_barrier(rank)
    assert y.isnan().all()
    assert_refused(buffer, EXPERTS, lambda _: None)
    assert not evenmoe.experts(**arguments, buffer=buffer).isnan().any()
    buffer.destroy()


@worlds(gpu_threads=(3,))
@pytest.mark.usefixtures("_no_collection")
def test_replays_that_differ(world):
    world.run(replay_another_graph, layer_on(world.size), HostBarrier(world))


def apart_by_rows(tensor):
    return torch.cat([tensor, tensor], dim=1)[:, : tensor.shape[1]]


HARMLESS = {
    "a longer stride between experts": lambda down, **_: {"down": apart_by_rows(down)},
    "strided tokens": lambda x, **_: {"x": apart_by_rows(x)},
    "64-bit ids": lambda ids, **_: {"ids": ids.long()},
    "a forward pass that trains": lambda x, **_: {"x": x.clone().requires_grad_()},
}


def differ_harmlessly(rank, by_rank, change):
    arguments = own_share(rank, by_rank)
    changed = arguments | (HARMLESS[change](**arguments) if rank.index == 1 else {})
    with opened(rank, SETUP) as buffer:
        first, second = (evenmoe.experts(**own, buffer=buffer) for own in (arguments, changed))
        assert_identical(second.detach(), first)


@worlds((), (3,), (), (3,), collective=[("threads", 3)])
@pytest.mark.parametrize("change", HARMLESS)
def test_what_may_differ(world, change):
    world.run(differ_harmlessly, layer_on(world.size), change)
