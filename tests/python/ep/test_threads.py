"""Calls from several threads and streams: right, or refused before they do anything."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

import pytest
import torch

import evenmoe
from evenmoe import MoE, comm
from support import assert_identical, moved, problem
from support.backward import assert_gradients_identical
from support.ep import HostBarrier, opened, own_share, problems, routing, timeout_on, worlds
from support.ep_backward import step
from support.ep_reference import Setup
from support.ranks import GPUS, TIMEOUT, World

REFUSED = "to be used by one thread at a time, got a call during another thread's"
SETUP = Setup(S=24, K=3, m=3)
LAG = 5_000_000  # Cycles.


def on_new_thread(rank, function):
    """On the caller's stream."""
    stream = torch.cuda.current_stream() if rank.device.type == "cuda" else None

    def call():
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            return function()

    pool = ThreadPoolExecutor(1)
    future = pool.submit(call)
    pool.shutdown(wait=False)
    return future


def until_refused(probe):
    """`probe` changes nothing."""
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        probe()
        time.sleep(0.001)


def insisting(function):
    """A probe may be there first."""
    while True:
        try:
            return function()
        except ValueError as error:
            if REFUSED not in str(error):
                raise


def during_a_call(rank, host_barrier, call, probe, others):
    """Rank 0's call waits for its peers, which stay away until `others` have been refused."""
    if rank.index > 0:
        host_barrier(rank)
        return call()
    waiting = on_new_thread(rank, partial(insisting, call))
    try:
        time.sleep(0.2)
        for other in (partial(until_refused, probe), *others):
            with pytest.raises(ValueError, match=REFUSED):
                other()
    finally:
        host_barrier(rank)
    return waiting.result()


def share_a_buffer(rank, host_barrier, by_rank):
    arguments = own_share(rank, by_rank)
    x, ids, parameters = arguments["x"], arguments["ids"], [arguments["down"]]
    with opened(rank, SETUP) as buffer:
        layer = partial(evenmoe.experts, **arguments, buffer=buffer)
        expected, gradients = layer(), step(buffer, arguments, x)
        rows, _, _, plan = buffer.dispatch(x, None, ids)
        others = [
            *(layer, buffer.barrier, buffer.synchronize, buffer.destroy),
            partial(step, buffer, arguments, x),
            partial(buffer.plan, ids),
            partial(buffer.dispatch, x, plan=plan),
            partial(buffer.combine, plan, rows),
            partial(buffer.reserve, parameters),
            partial(buffer.push_replicas, plan, parameters),
        ]
        probe = partial(evenmoe.plan_experts, **arguments, buffer=buffer)
        assert_identical(during_a_call(rank, host_barrier, layer, probe, others), expected)
        handed_over = on_new_thread(rank, partial(step, buffer, arguments, x))
        assert_gradients_identical(handed_over.result(), gradients)


# On a GPU, only ranks that are threads wait inside a call.
@worlds((2,), (), (), (2,), collective=[("threads", 2), ("processes", 2)])
def test_a_buffer_serves_one_thread_at_a_time(world):
    by_rank = problems(SETUP, routing(SETUP, world.size, "rank-0"))
    world.run(share_a_buffer, HostBarrier(world), by_rank)


def share_a_layer(rank, host_barrier):
    options = {"group": rank.group, "max_tokens": 8, "timeout": timeout_on(rank.device)}
    first, second = (MoE(32, 16, 4, 2, **options).to(rank.device) for _ in range(2))
    x = torch.randn(8, 32, device=rank.device)
    call, results = torch.no_grad()(partial(first, x)), []
    for _ in range(2):  # While the ranks make the buffer, and once they have it.
        if rank.index > 0:
            host_barrier(rank)
            results.append(call())
            continue
        with ThreadPoolExecutor(2) as pool:
            racing = [pool.submit(torch.no_grad()(first), x) for _ in range(2)]
            refused = next(as_completed(racing, TIMEOUT))
            with pytest.raises(ValueError, match=REFUSED):
                refused.result()
            time.sleep(0.2)
            with pytest.raises(ValueError, match=REFUSED):
                second(x)
            host_barrier(rank)
        racing.remove(refused)
        results.append(racing[0].result())
    assert_identical(*results)
    assert_identical(call(), results[0])


@worlds((2,), (2,))
def test_so_do_the_layers_of_a_group(world):
    world.run(share_a_layer, HostBarrier(world))


def share_a_communicator(rank, host_barrier):
    communicator = comm.Communicator(rank.group, device=rank.device, timeout=TIMEOUT)
    total = comm.Collective("allreduce", range(rank.size), op="sum")
    x, y = torch.ones(2, 4, device=rank.device)
    with communicator.coalescing() as work:
        communicator.post(total, x, x)
        with pytest.raises(ValueError, match=REFUSED):
            on_new_thread(rank, partial(communicator.post, total, y, y)).result()
    others = [communicator.barrier, partial(communicator.post, total, y, y), work.wait]
    probe = partial(communicator.post, comm.Collective("allgather", [1]))  # Not this rank's team.
    during_a_call(rank, host_barrier, work.wait, probe, others)
    on_new_thread(rank, lambda: communicator.post(total, x, x).wait()).result()
    assert (x.tolist(), y.tolist()) == ([4] * 4, [1] * 4)


@worlds((2,), (2,), (), (2,))
def test_so_does_a_communicator(world):
    world.run(share_a_communicator, HostBarrier(world))


def a_buffer_for_each_thread(rank, rounds):
    with contextlib.ExitStack() as stack:
        calls = []
        for by_rank in rounds:
            arguments, buffer = own_share(rank, by_rank), stack.enter_context(opened(rank, SETUP))
            calls.append(partial(step, buffer, arguments, arguments["x"]))

        def repeat(call, expected):
            for _ in range(5):
                assert_gradients_identical(call(), expected)

        quiet = [
            call() for call in calls
        ]  # These reserve the pools, for which the ranks all-gather.
        with ThreadPoolExecutor(len(calls)) as pool:
            list(pool.map(repeat, calls, quiet))


@worlds((2,), collective=[("processes", 2)])
def test_threads_with_a_buffer_each_run_at_once(world):
    rounds = [problems(SETUP, routing(SETUP, 2, pattern)) for pattern in ("rank-0", "next", 1.0)]
    world.run(a_buffer_for_each_thread, rounds)


def hop(calls, device):
    """Each call on a stream of its own, and the earlier the later that its stream is ready."""
    torch.cuda.synchronize(device)
    results = []
    for number, call in enumerate(calls):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            torch.cuda._sleep(LAG * (len(calls) - number))
            results.append(call())
    torch.cuda.synchronize(device)
    return results


def hop_between_streams(rank, by_rank):
    arguments = own_share(rank, by_rank)
    x, ids = arguments["x"], arguments["ids"]
    with opened(rank, SETUP) as buffer:
        plan = buffer.plan(ids)

        def send(rows, beside):
            buffer.dispatch(rows, plan=plan, zero_copy=True, async_finish=beside)

        def receive():
            return buffer.combine(plan, buffer.hidden_nvsh_buffer_view, zero_copy=True)[0]

        layer = partial(evenmoe.experts, **arguments, buffer=buffer)
        calls = [partial(send, x, False), receive, layer, partial(send, -x, True), receive]
        expected = [call() for call in calls]
        for got, wanted in zip(hop(calls, rank.device), expected, strict=True):
            if wanted is not None:
                assert_identical(got, wanted)

    communicator = comm.Communicator(rank.group, device=rank.device, timeout=TIMEOUT)
    total = comm.Collective("allreduce", range(rank.size), op="sum")
    chain = torch.zeros(3, 4, device=rank.device)
    chain[0] = 1
    communicator.post(total, chain[1], chain[2]).wait()  # Loads the kernel.
    hop([partial(communicator.post, total, *chain[i : i + 2]) for i in range(2)], rank.device)[
        -1
    ].wait()
    assert chain[:, 0].tolist() == [1, rank.size, rank.size**2]


@pytest.mark.parametrize(
    "world",
    [
        World(kind, gpu, size, transport=transport).param()
        for gpu in GPUS[:1]
        for kind, size, transport in [
            ("threads", 1, "auto"),
            ("processes", 2, "auto"),
            ("nccl", 2, "collective"),
        ]
    ],
)
def test_calls_on_different_streams_run_in_the_order_made(world):
    world.run(hop_between_streams, problems(SETUP, routing(SETUP, world.size, "rank-0")))


def test_without_ranks_threads_and_streams_share_weights_freely(device):
    weights = moved(problem(bias=torch.float32), device)
    layer = MoE(128, 64, 4, 2).to(device, torch.bfloat16)

    def results(tokens):
        arguments = weights | {name: tokens[name] for name in ("x", "ids", "weights")}
        y = layer(tokens["x"])
        names, parameters = zip(*layer.named_parameters(), strict=True)
        of_layer = zip(names, torch.autograd.grad(y, parameters, tokens["x"]), strict=True)
        named = {f"layer.{name}": gradient for name, gradient in of_layer}
        return step(None, arguments, tokens["x"]) | named | {"y": y.detach()}

    def repeat(tokens, expected):
        with torch.cuda.stream(torch.cuda.Stream(device) if device.type == "cuda" else None):
            start.wait()
            for got in [results(tokens) for _ in range(5)]:
                assert_gradients_identical(got, expected)

    inputs = [moved(problem(tokens), device) for tokens in (1, 30, 100, 300)]
    quiet, start = list(map(results, inputs)), threading.Barrier(len(inputs), timeout=TIMEOUT)
    if device.type == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(inputs)) as pool:
        list(pool.map(repeat, inputs, quiet))
