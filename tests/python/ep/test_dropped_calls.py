"""Ranks out of step all raise, once and at once, and their next calls give the right values."""

import copy
import dataclasses
import time
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import evenmoe
from evenmoe import MoE
from support import assert_identical
from support.backward import assert_gradients_identical, leaves_of
from support.ep import (
    HostBarrier,
    captured,
    opened,
    own_share,
    problems,
    replay,
    routing,
    timeout_on,
    worlds,
)
from support.ep_backward import step
from support.ep_reference import Setup

SETUP = Setup(H=128, K=3, m=3)
ODD = 1  # The rank that is out of step.
LAYERS = rf"the same layer, got .*layer \d+ on rank {ODD}\b"
PLANS = rf"the same plan, got another .*on rank {ODD}\b"

# Fewer ranks than elsewhere share a GPU, where each barrier costs processes milliseconds.
each_transport = worlds(
    (3,), (3,), (2,), (3,), collective=[("threads", 3), ("processes", 3), ("nccl", 2)]
)


def two_problems(ranks):
    return [problems(SETUP, routing(SETUP, ranks, pattern), 128) for pattern in ("rank-0", 1.0)]


def raises_once(buffer, message, call, kind=ValueError):
    """On a GPU the call may only be queued. `buffer` gives the buffer."""

    def finish():
        call()
        buffer().synchronize()

    with pytest.raises(kind, match=message):
        finish()


def other_plans(buffer, first, second, odd):
    """They have the same counts: only the tokens' order differs."""
    plans = [buffer.plan(ids) for ids in (first["ids"], first["ids"].roll(1, 0))]
    yield PLANS, lambda: buffer.dispatch(first["x"], plan=plans[odd])
    yield PLANS, lambda: buffer.dispatch(first["x"], plan=plans[odd], inter_rank_sync=False)
    rows = buffer.dispatch(first["x"], plan=plans[0], inter_rank_sync=False)[0]
    yield PLANS, lambda: buffer.combine(plans[odd], rows)


def other_replicas(buffer, first, second, odd):
    buffer.reserve([first["down"]], gradients=True)
    plan = [buffer.plan(own["ids"]) for own in (first, second)][odd]
    yield PLANS, lambda: buffer.push_replicas(plan, [first["down"]])
    yield PLANS, lambda: buffer.reduce_replica_gradients(plan, [first["down"].float()])


def other_weighting(buffer, first, second, odd):
    rows, weights, _, plan = buffer.dispatch(first["x"], first["weights"], first["ids"])
    rule = f"to ask for apply_weights in combine, got rank {ODD} with it"
    yield rule, lambda: buffer.combine(plan, rows, weights, apply_weights=odd)


def other_layers(buffer, first, second, odd):
    named = [buffer.for_layer(), buffer.for_layer()]
    yield LAYERS, lambda: evenmoe.experts(**(first, second)[odd], buffer=named[odd])

    known = [
        own | {"gate_up": torch.nn.Parameter(own["gate_up"], False)} for own in (first, second)
    ]
    for own in known:
        evenmoe.experts(**own, buffer=buffer)
    yield LAYERS, lambda: evenmoe.experts(**known[odd], buffer=buffer)


def other_backward_passes(buffer, first, second, odd):
    """Two microbatches with the same routing."""
    batches = [first | leaves_of(first | {"x": x}) for x in (first["x"], second["x"])]
    y = [evenmoe.experts(**own, buffer=buffer) for own in batches][odd]
    rule = rf"the backward pass of the same call, got another .*on rank {ODD}\b"
    yield rule, lambda: y.backward(first["x"])


def bad_arguments(buffer, first, second, odd):
    more = {name: torch.cat([first[name], first[name][:1]]) for name in ("x", "ids", "weights")}
    told = "" if odd else f"rank {ODD} refused the call: .*"
    rule = f"{told}to be from 0 to 16, got 17, which is over max_tokens"
    yield rule, lambda: evenmoe.experts(**first | (more if odd else {}), buffer=buffer)
    yield f"{told}at most S=16", lambda: buffer.plan((more if odd else first)["ids"])
    plan = buffer.plan(first["ids"])
    yield f"{told}the plan's 16", lambda: buffer.dispatch(first["x"][odd:], plan=plan)
    inside = buffer.hidden_nvsh_buffer_view[:16]  # Only the core can tell.
    yield f"{told}outside the", lambda: buffer.dispatch(inside if odd else first["x"], plan=plan)
    large = [torch.ones(SETUP.m + odd, 2**16, device=inside.device)]
    yield f"{told}to have shape", lambda: buffer.reserve(large)


CASES = [
    *(other_plans, other_replicas, other_weighting),
    *(other_layers, other_backward_passes, bad_arguments),
]


def fall_out_of_step(rank, by_rank):
    first, second = (own_share(rank, own) for own in by_rank)
    with opened(rank, SETUP) as buffer:
        expected = step(buffer, second, first["x"])
        for case in CASES:
            for message, call in case(buffer, first, second, rank.index == ODD):
                raises_once(lambda: buffer, message, call)
            assert_gradients_identical(step(buffer, second, first["x"]), expected)


@each_transport
def test_all_raise_and_the_buffer_goes_on(world):
    world.run(fall_out_of_step, two_problems(world.size))


def refuse_ahead(rank, host_barrier, by_rank):
    """The odd rank waits for nobody. It gets further ahead than its reasons are kept."""
    arguments, count = own_share(rank, by_rank), 20
    with opened(rank, SETUP) as buffer:
        expected = evenmoe.experts(**arguments, buffer=buffer)
        buffer.synchronize()
        for _ in range(count * (rank.index == ODD)):
            with pytest.raises(TypeError, match="ids to be of type Tensor"):
                buffer.plan(None)
        host_barrier(rank)
        for _ in range(count * (rank.index != ODD)):
            call = partial(evenmoe.experts, **arguments, buffer=buffer)
            raises_once(lambda: buffer, f"rank {ODD} refused the call|dropped this call and", call)
        assert_identical(evenmoe.experts(**arguments, buffer=buffer), expected)


@each_transport
def test_each_refusal_costs_the_peers_one_call(world):
    world.run(refuse_ahead, HostBarrier(world), two_problems(world.size)[0])


def differ_harmlessly(rank, by_rank):
    arguments, odd = own_share(rank, by_rank), rank.index == ODD
    x = arguments["x"]
    with opened(rank, SETUP) as buffer:
        plan = buffer.plan(arguments["ids"])
        expected = buffer.combine(plan, buffer.dispatch(x, plan=plan)[0])[0]
        buffer.plan(arguments["ids"] * 0)
        for same in (plan.clone(), dataclasses.replace(plan, dst=plan.dst.clone())):
            rows = buffer.dispatch(x, plan=same if odd else plan)[0]
            assert_identical(buffer.combine(plan if odd else same, rows)[0], expected)

        def recomputed(**arguments):
            return checkpoint(partial(evenmoe.experts, **arguments), use_reentrant=False)

        assert_gradients_identical(
            step(buffer, arguments, x, function=recomputed), step(buffer, arguments, x)
        )


@each_transport
def test_copies_of_a_plan_and_recomputed_calls_are_the_same(world):
    world.run(differ_harmlessly, two_problems(world.size)[0])


def new_layers(rank, count, max_tokens):
    """Tests share their groups, so each has its own max_tokens, and with it its own buffer."""
    options = {"group": rank.group, "max_tokens": max_tokens, "timeout": timeout_on(rank.device)}
    return [MoE(64, 32, 2 * rank.size, 2, **options, device=rank.device) for _ in range(count)]


def run_layers_out_of_step(rank):
    odd, x = rank.index == ODD, torch.randn(8, 64, device=rank.device)
    layers = new_layers(rank, 2, max_tokens=16)
    if odd:
        copy.deepcopy(layers[1])  # It shifts no other layer's number.
    layers.append(copy.deepcopy(layers[0]))
    fails = partial(raises_once, partial(layers[0]._buffer._buffer_for, x))
    told = "" if odd else f"rank {ODD} refused the call: .*"

    # Before there is a buffer, then before there is a pool, and then with both.
    with pytest.raises(ValueError, match=f"{told}x to have shape"):
        layers[0](x[:, odd:])
    fails(f"{told}max_tokens", lambda: layers[0](x.repeat(3, 1)[: 16 + odd]))
    expected = [layer(x) for layer in layers]
    fails(f"{told}x to have shape", lambda: layers[0](x[:, odd:]))
    fails(LAYERS, lambda: layers[odd](x))
    fails(rf"copy 1 of layer \d+ on rank {ODD}", lambda: layers[2 * odd](x))

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("none left")

    hook = layers[1].router.register_forward_hook(run_out_of_memory if odd else lambda *_: None)
    layers[0](x)
    fails(f"{told}none left", lambda: layers[1](x), torch.OutOfMemoryError if odd else ValueError)
    hook.remove()
    for layer, y in zip(layers, expected, strict=True):
        assert_identical(layer(x), y)


@worlds((3,), (2,), (2,), (3,))
def test_layers_know_which_they_are(world):
    world.run(run_layers_out_of_step)


def compile_one_by_one(rank):
    graphs, x = [], torch.randn(8, 64, device=rank.device)
    layers = new_layers(rank, 3, max_tokens=17)
    expected = [layer(x) for layer in layers]
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for layer, y in zip(layers, expected, strict=True):
        layer.compile(backend=backend, fullgraph=True)
        assert_identical(layer(x), y)
    assert len(graphs) == 1
    fails = partial(raises_once, partial(layers[0]._buffer._buffer_for, x))
    fails(LAYERS, lambda: layers[rank.index](x))
    y = [layers[0](x), layers[0](x)][rank.index]
    fails("the backward pass of the same call", lambda: y.sum().backward())
    layers[2].compile(backend="eager")  # The error comes while it is traced, and is told once.
    fails("x to have shape", lambda: layers[2](x[:, rank.index :]))
    assert_identical(layers[1](x), expected[1])


@worlds((2,), (), (2,))
def test_compiled_layers_share_their_code_and_still_know(world):
    world.run(compile_one_by_one)


def queue_failed_calls(rank, by_rank):
    """The odd rank comes late, so that all that its peer does is queued before it can know."""
    first, second = (own_share(rank, own) for own in by_rank)
    with opened(rank, SETUP) as buffer:
        expected = step(buffer, first, first["x"])
        plan = buffer.plan(first["ids"])
        results = []

        def queue():
            results.clear()
            results.extend(buffer.dispatch(first["x"], first["weights"], plan=plan)[:2])
            results.extend(buffer.push_replicas(plan, [first["down"]]))
            results.extend(step(buffer, second, first["x"]).values())

        queue()  # Loading a kernel would wait for the GPU.
        buffer.synchronize()
        torch.distributed.barrier(rank.group)
        if rank.index == ODD:
            time.sleep(1)
            with pytest.raises(TypeError):
                buffer.plan(None)
        else:
            raises_once(lambda: buffer, f"rank {ODD} refused", queue)
            assert len(results) == 3 + len(expected)
            assert all(result.isnan().all() for result in results)
        assert_gradients_identical(step(buffer, first, first["x"]), expected)


@worlds(gpu_processes=(2,))
def test_what_a_dropped_call_has_queued_is_nan(world):
    world.run(queue_failed_calls, two_problems(world.size))


def replay_beside_eager(rank, host_barrier, by_rank):
    arguments, odd = own_share(rank, by_rank), rank.index == ODD
    with opened(rank, SETUP) as buffer:

        def work():
            rows, _, _, plan = buffer.dispatch(arguments["x"], None, arguments["ids"])
            return step(buffer, arguments, arguments["x"]) | {"y": buffer.combine(plan, rows)[0]}

        expected = work()
        graph, results = captured(rank, host_barrier, work)
        for _ in range(2):
            if odd:
                graph.replay()
            assert_gradients_identical(results if odd else work(), expected)
            raises_once(lambda: buffer, "to be of type", partial(buffer.plan, None), TypeError)
        replay(rank, host_barrier, graph)
        assert_gradients_identical(results, expected)


@worlds(gpu_processes=(2,))
@pytest.mark.usefixtures("_no_collection")
def test_a_replay_meets_the_same_calls_made_eagerly(world):
    world.run(replay_beside_eager, HostBarrier(world), two_problems(world.size)[0])
