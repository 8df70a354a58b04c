"""The backward pass across ranks inside PyTorch: layers, checkpointing, compilation and graphs."""

import random
import time
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import evenmoe
from support import moved
from support.backward import assert_gradients_close, assert_gradients_identical, random_gradient
from support.ep import (
    HostBarrier,
    captured,
    each_device,
    on_cpu,
    opened,
    own_share,
    problems,
    replay,
    routing,
    timeout_on,
    uneven,
    worlds,
)
from support.ep_backward import (
    Stack,
    check_gradients,
    gradients_of,
    merged,
    own_sum,
    split_stack,
    step,
)
from support.ep_reference import Setup
from support.ranks import ACROSS_GPUS


def microbatches(world):
    counts = (20, 0, 7), (3, 20, 11)
    return [[torch.randn(count, 32) for count in own[: world.size]] for own in counts]


def one_device_gradients(whole, batches):
    for batch in batches:
        whole(torch.cat(batch)).square().sum().backward()
    return gradients_of(whole)


def run_stack(rank, state, batches, reentrant, balance):
    model, draw = split_stack(rank, state, balance=balance), random.Random(0)

    def slowed(layer, x):
        if draw.randrange(rank.size) == rank.index:
            if rank.device.type == "cuda":
                torch.cuda._sleep(5_000_000)
            else:
                time.sleep(0.005)
        return layer(x)

    def call(layer, x):
        if reentrant is None:
            return slowed(layer, x)
        return checkpoint(slowed, layer, x, use_reentrant=reentrant, preserve_rng_state=False)

    inputs = [batch[rank.index].to(rank.device, copy=True).requires_grad_() for batch in batches]
    for loss in [model(x, call).square().sum() for x in inputs]:
        loss.backward()
    return gradients_of(model)


@worlds((2, 3), (3,), (), (3,))
@pytest.mark.parametrize(
    ("reentrant", "balance"),
    [(None, "off"), (None, "exact"), (False, "exact"), (True, "exact")],
    ids=["unbalanced", "kept", "checkpointed", "reentrant"],
)
def test_layers_share_a_buffer_while_a_rank_is_slow(world, reentrant, balance):
    whole, batches = Stack(), microbatches(world)
    got = merged(world.run(run_stack, whole.state_dict(), batches, reentrant, balance))
    assert_gradients_close(got, one_device_gradients(whole, batches), torch.float32)


def run_dropped(rank, state, batch):
    # Its own time-out keeps it from sharing a buffer with other tests' uncollected layers.
    model = split_stack(rank, state, timeout=timeout_on(rank.device) + 1)
    x = batch[rank.index].to(rank.device)
    loss, parameters = model(x).square().sum(), dict(model.named_parameters())
    buffers = weakref.ref(model[0]._buffer)
    del model
    loss.backward()
    del loss
    assert buffers() is None
    return {name: own_sum(parameter.grad) for name, parameter in parameters.items()}


@worlds((2,), (3,), (2,))
def test_the_buffer_lasts_as_long_as_the_graph(world):
    whole, (_, batch) = Stack(), microbatches(world)
    got = merged(world.run(run_dropped, whole.state_dict(), batch))
    assert_gradients_close(got, one_device_gradients(whole, [batch]), torch.float32)


def run_under_autocast(rank, setup, by_rank, grads):
    arguments, grad = own_share(rank, by_rank), grads[rank.index].to(rank.device)
    wide = {name: arguments[name].float() for name in ("x", "gate_up", "down")}
    with opened(rank, setup) as buffer:
        expected = step(buffer, arguments, grad)
        function = torch.autocast(rank.device.type, setup.dtype)(evenmoe.experts)
        got = step(buffer, arguments | wide, grad, function=function)
    assert_gradients_identical(got, {name: tensor.float() for name, tensor in expected.items()})


@each_device
def test_autocast(world):
    setup = Setup(dtype=torch.bfloat16)
    by_rank = problems(setup, routing(setup, world.size, 2.0))
    world.run(run_under_autocast, setup, by_rank, [random_gradient(own) for own in by_rank])


def run_compiled(rank, setup, rounds, backend, buffered):
    def model(x, **arguments):
        if backend != "inductor":  # Which would build a kernel to add the two calls' gradients.
            x = evenmoe.experts(x, **arguments)
        return evenmoe.experts(x, **arguments)

    torch.compiler.reset()
    # One rank stays eager, so a dropped, merged or moved call would put the ranks out of step.
    compiled = torch.compile(model, fullgraph=True, backend=backend) if rank.index == 0 else model
    with opened(rank, setup, timeout=100) as buffer:  # Compiling takes its time.
        for by_rank in rounds:
            arguments, results = own_share(rank, by_rank), []
            for function in (compiled, model):
                total = torch.zeros_like(arguments["down"])
                options = {"grad_buffers": (None, total)} if buffered else {}
                got = step(buffer, arguments, arguments["x"], function=function, **options)
                results.append({"down": total} | got)
            assert results[0]["down"].any() or rank.index > 0
            assert_gradients_close(*results, setup.dtype)


@worlds((2,))
@pytest.mark.parametrize(
    ("backend", "buffered"), [("aot_eager", True), ("inductor", False)], ids=["aot", "inductor"]
)
def test_compiled_calls_all_run_and_in_order(world, backend, buffered):
    setup = Setup(K=3, dtype=torch.float32)
    counts = ([16, 16], [9, 0], [0, 7])[: 3 if buffered else 1]
    rounds = [problems(setup, routing(setup, 2, "rank-0", tokens)) for tokens in counts]
    world.run(run_compiled, setup, rounds, backend, buffered)


def run_compiled_stack(rank, state, batch):
    torch.compiler.reset()
    model = split_stack(rank, state, timeout=100)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    checkpoint(compiled, batch[rank.index], use_reentrant=False).square().sum().backward()
    return gradients_of(model)


@worlds((1,))
def test_split_layers_compile_and_are_checkpointed(world):
    whole, (batch, _) = Stack(), microbatches(world)
    got = merged(world.run(run_compiled_stack, whole.state_dict(), batch))
    assert_gradients_close(got, one_device_gradients(whole, [batch]), torch.float32)


def run_replayed(rank, setup, rounds, host_barrier):
    arguments, results = own_share(rank, rounds[0]), []
    with opened(rank, setup) as buffer:

        def both_passes():
            return step(buffer, arguments, arguments["x"])

        both_passes()
        graph, got = captured(rank, host_barrier, both_passes)
        for by_rank in rounds:
            for name, value in own_share(rank, by_rank).items():
                if isinstance(value, torch.Tensor):
                    arguments[name].copy_(value)
            replay(rank, host_barrier, graph)
            buffer.synchronize()
            assert_gradients_identical(got, both_passes())
            results.append((moved(got, "cpu"), on_cpu(buffer.plan(arguments["ids"]))))
    return results


@worlds(gpu_processes=ACROSS_GPUS, gpu_threads=(4,))
@pytest.mark.usefixtures("_no_collection")
def test_a_graph_replays_both_passes_with_new_routing(world):
    setup, ranks = Setup(S=48, K=3, m=3), world.size
    tokens = uneven(setup, ranks)
    routings = [routing(setup, ranks, pattern, tokens, 0.1) for pattern in (0.0, 3.0, "rank-0")]
    rounds = [problems(setup, ids, bias=torch.float32) for ids in routings]
    results = world.run(run_replayed, setup, rounds, HostBarrier(world))
    for by_rank, outcomes in zip(rounds, zip(*results, strict=True), strict=True):
        check_gradients(by_rank, [own["x"] for own in by_rank], *zip(*outcomes, strict=True))
