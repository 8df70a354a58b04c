"""The fixed transport: the latency path over messages whose size no call changes."""

import time

import pytest
import torch

import evenmoe
from ep.test_lora import adapted_problems
from evenmoe import PeerTimeoutError
from support import GPT_OSS, assert_close, assert_identical, each_float
from support.ep import (
    HostBarrier,
    captured,
    each,
    new_buffer,
    opened,
    own_share,
    problems,
    replay,
    routing,
    uneven,
    worlds,
)
from support.ep_reference import Setup
from support.lora import paired
from support.ranks import GPUS, TIMEOUT, World

SETUP = Setup(S=9, H=1100, K=4, m=3, balance="off")
each_link = worlds(collective=[("threads", 1), ("threads", 3), ("processes", 3), ("nccl", 3)])
each_kind_apart = worlds(collective=[("threads", 3), ("processes", 3), ("nccl", 3)], pooled=False)
three_threads = worlds(collective=[("threads", 3)])


def routings(setup, ranks):
    return [
        routing(setup, ranks, 1.0),
        routing(setup, ranks, 2.0, uneven(setup, ranks), skipped=0.2),
        routing(setup, ranks, "expert-0"),
        routing(setup, ranks, tokens=[0] * ranks),
    ]


def compare_with_plans(rank, setup, calls):
    with opened(rank, setup) as planned:
        expected = [evenmoe.experts(**arguments, buffer=planned) for arguments in calls]
    with opened(rank, setup, transport="fixed") as buffer:
        assert buffer.transport == "fixed"
        for arguments, y in zip(calls, expected, strict=True):
            assert_identical(evenmoe.experts(**arguments, buffer=buffer), y)
            buffer.barrier()


def run_rounds(rank, setup, rounds):
    compare_with_plans(rank, setup, [own_share(rank, by_rank) for by_rank in rounds])


@each_link
@each_float
def test_it_gives_the_bits_of_the_collective_transport(world, dtype):
    setup = Setup(S=9, H=1100, K=4, m=3, balance="off", dtype=dtype)
    options = {"inner": 16, "bias": dtype, "activation": GPT_OSS}
    world.run(
        run_rounds, setup, [problems(setup, i, **options) for i in routings(setup, world.size)]
    )


@three_threads
def test_it_takes_more_tokens_than_the_symmetric_latency_path(world):
    setup = Setup(S=700, K=2, m=2, balance="off")
    world.run(run_rounds, setup, [problems(setup, ids) for ids in routings(setup, 3)])


def run_adapted(rank, setup, by_rank):
    arguments = paired(own_share(rank, by_rank)) | {"quantize_activations": True}
    compare_with_plans(rank, setup, [arguments])


@three_threads
def test_packed_weights_and_adapters(world):
    setup = Setup(S=5, H=256, K=2, m=2, balance="off")
    world.run(run_adapted, setup, adapted_problems(setup, 3, "int4-fast")[0])


def run_module(rank, state, x):
    options = {"group": rank.group, "max_tokens": 4, "transport": "fixed", "device": rank.device}
    layer = evenmoe.MoE(32, 16, num_experts=6, top_k=2, **options)
    layer.load_state_dict(state)
    with torch.no_grad():
        return layer(x[rank.index].to(rank.device)).cpu()


@three_threads
def test_a_module_with_the_default_balance(world):
    whole, x = evenmoe.MoE(32, 16, num_experts=6, top_k=2), torch.randn(3, 4, 32)
    assert_close(torch.stack(world.run(run_module, whole.state_dict(), x)), whole(x).detach())


def make(rank, setup, kind, message):
    with pytest.raises(kind, match=message):
        new_buffer(rank, setup, transport="fixed")


@three_threads
def test_options_that_need_a_plan_are_refused(world):
    world.run(make, Setup(balance="exact"), ValueError, "balance to be auto or off .* got exact")
    fp8 = Setup(balance="off", dtype=torch.float8_e4m3fn)
    world.run(make, fp8, TypeError, "dtype to be .* with the fixed transport, got float8_e4m3fn")


def refused(rank, by_rank, call, message):
    buffer = new_buffer(rank, SETUP, transport="fixed")
    with pytest.raises(ValueError, match=f"the transport to be one that makes plans, {message}"):
        call(buffer, own_share(rank, by_rank))
    with pytest.raises(PeerTimeoutError, match=f"cannot go on, after .*{message}"):
        buffer.barrier()
    buffer.destroy()


def layer_with(**changes):
    def call(buffer, arguments):
        changed = {name: change(arguments) for name, change in changes.items()}
        evenmoe.experts(**arguments | changed, buffer=buffer)

    return call


@three_threads
@each(
    "case",
    {
        "gradient": (layer_with(x=lambda own: own["x"].clone().requires_grad_()), "for a gradient"),
        "same-bits": (layer_with(bitwise_invariance=lambda _: True), "for bitwise_invariance"),
        "fp8-x": (layer_with(x=lambda own: evenmoe.quantize(own["x"], "fp8_row")), "for a quant"),
        "plan": (lambda buffer, own: buffer.plan(own["ids"]), "got fixed, which serves experts"),
    },
)
def test_calls_that_need_a_plan_are_refused(world, case):
    world.run(refused, problems(SETUP, routing(SETUP, 3)), *case)


def first_error(rank, by_rank, fault, timeout):
    """Rank 1 has a fault in place of its second call. What that call returns must be NaN."""
    arguments, results = own_share(rank, by_rank), []
    buffer = new_buffer(rank, SETUP, transport="fixed", timeout=timeout)
    layers = buffer.for_layer(), buffer.for_layer()
    evenmoe.experts(**arguments, buffer=layers[0])
    buffer.synchronize()
    if rank.index == 1 and fault == "stays away":
        return time.sleep(2 * timeout + 0.5)
    try:
        if rank.index == 1 and fault == "calls barrier":
            buffer.barrier()
        else:
            odd = rank.index == 1
            changes = {"ids": None} if odd and fault == "has a bad argument" else {}
            layer = layers[odd and fault == "is in another layer"]
            results.append(evenmoe.experts(**arguments | changes, buffer=layer))
        buffer.synchronize()
    except (TypeError, ValueError, PeerTimeoutError) as error:
        assert all(y.isnan().all() for y in results)
        with pytest.raises((ValueError, PeerTimeoutError)):
            buffer.barrier()
        buffer.destroy()
        return f"{type(error).__name__}: {error}"
    return "no error"


@each_kind_apart
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("is in another layer", ["ValueError", "the same layer"]),
        ("calls barrier", ["ValueError", "the same call", "barrier on rank 1"]),
        ("has a bad argument", ["PeerTimeoutError", "rank 1", "expected ids to be"]),
        ("stays away", ["PeerTimeoutError", "did not arrive"]),
    ],
)
def test_a_fault_on_one_rank_ends_the_buffer_on_all(world, fault, words):
    timeout = TIMEOUT if fault != "stays away" else 3.0 if world.kind == "nccl" else 1.0
    errors = world.run_apart(first_error, problems(SETUP, routing(SETUP, 3)), fault, timeout)
    assert all(word in error for word in words for error in errors[::2]), errors
    assert errors[1] != "no error"


def replayed(rank, rounds, host_barrier):
    """Rank 0 calls eagerly while its peers replay. Then rank 1 stays away from a replay."""
    arguments = own_share(rank, rounds[0])
    with opened(rank, SETUP) as planned:
        expected = [evenmoe.experts(**own_share(rank, each), buffer=planned) for each in rounds]
    buffer = new_buffer(rank, SETUP, transport="fixed", timeout=3.0)

    def layer():
        return evenmoe.experts(**arguments, buffer=buffer)

    layer()
    graph, y = captured(rank, host_barrier, layer)
    for by_rank, right in zip(rounds, expected, strict=True):
        for name, value in own_share(rank, by_rank).items():
            if isinstance(value, torch.Tensor):
                arguments[name].copy_(value)
        replay(rank, host_barrier, graph)
        assert_identical(y, right)
        if rank.index == 0:
            assert_identical(layer(), right)
        else:
            graph.replay()
    buffer.synchronize()
    if rank.index != 1:
        graph.replay()
        with pytest.raises(PeerTimeoutError, match="did not arrive"):
            buffer.synchronize()
        assert y.isnan().all()
        buffer.destroy()  # While the graph lives.
    host_barrier(rank)


@pytest.mark.parametrize(
    "world", [World("nccl", gpu, 3, transport="collective") for gpu in GPUS[:1]], ids=str
)
@pytest.mark.usefixtures("_no_collection")
def test_a_graph_replays_over_nccl_and_keeps_its_deadline(world):
    patterns = 0.0, 3.0, "rank-0"
    rounds = [problems(SETUP, routing(SETUP, 3, each, [5, 1, 9], 0.1)) for each in patterns]
    world.run_apart(replayed, rounds, HostBarrier(world))
