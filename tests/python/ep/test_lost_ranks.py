"""A wait that can never end does so within 2 s, with the rank and the cause."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed

import evenmoe
from evenmoe import MoE, comm, ep
from evenmoe.comm._teams import timeout_of
from support import assert_identical
from support.ranks import GPUS, Pool, World, process_context

CPU = torch.device("cpu")
PROMPT = 2.0  # Seconds.
PATIENT = 60.0  # The time-out, which no wait here may come near.
SLOW = 1.5  # Longer than it takes to find a peer that is lost.

PLACES = [(CPU, "symmetric"), (CPU, "collective"), *((gpu, "symmetric") for gpu in GPUS[:1])]
each_place = pytest.mark.parametrize(("device", "transport"), PLACES, ids=str)


def round_trip_on(group, size, device, transport, hidden=64):
    """A call that waits for the device too, as a program's next ``.item()`` would."""
    options = {"group": group, "device": device, "transport": transport, "timeout": PATIENT}
    buffer = ep.Buffer(8, hidden, 2, 2 * size, size, **options)
    x = torch.ones(8, hidden, dtype=torch.bfloat16, device=device)

    def call():
        rows, _, _, plan = buffer.dispatch(x, None, torch.zeros_like(x[:, :2], dtype=torch.int32))
        total = buffer.combine(plan, rows)[0].sum().item()
        buffer.synchronize()
        assert total == 2 * x.numel()

    call()
    return call


def outcome(call):
    try:
        call()
    except BaseException as error:
        return f"{type(error).__name__}: {error}", time.monotonic()
    return None, time.monotonic()


def raise_an_error():
    raise KeyError("no such batch")


def interrupt_rank_0(pid):
    os.kill(pid, signal.SIGINT)
    time.sleep(PROMPT)


ENDS = {
    "an exception": (raise_an_error, "has gone: it exited with KeyError: 'no such batch'"),
    "sys.exit": (partial(sys.exit, 3), "has gone: it exited with SystemExit: 3"),
    "a return": (lambda: None, "has gone"),
    "SIGKILL": (lambda: os.kill(os.getpid(), signal.SIGKILL), "has gone"),
}


def live(rank, folder, pipe, device, transport, wait, end):
    """Rank 1 ends, while rank 0 waits for it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    if wait == "call":
        call = round_trip_on(None, 2, device, transport)
    else:
        layer = MoE(8, 8, 2, 1, group=distributed.group.WORLD, max_tokens=4, timeout=PATIENT)
        call = partial(layer, torch.ones(4, 8))
    pids = [None, None]
    distributed.all_gather_object(pids, os.getpid())
    if rank == 0:
        return pipe.send(outcome(call))
    time.sleep(0.2)
    pipe.send(time.monotonic())
    return interrupt_rank_0(pids[0]) if end == "Ctrl-C" else ENDS[end][0]()


def ends_of(folder, device, transport, cases):
    """For each case, what rank 0 raised and how long after rank 1's end. They run together."""
    if device.type == "cuda" and len(cases) > 1:  # But for a GPU, which has only so many contexts.
        return [ends_of(folder / case[1], device, transport, [case])[0] for case in cases]
    context, jobs = process_context(), []
    for number, case in enumerate(cases):
        (own := folder / str(number)).mkdir(parents=True)
        for rank in range(2):
            ours, theirs = context.Pipe()
            arguments = rank, own, theirs, device, transport, *case
            jobs.append((context.Process(target=live, args=arguments, daemon=True), ours))
            jobs[-1][0].start()
    try:
        assert all(pipe.poll(PATIENT * 1.5) for _, pipe in jobs)
        said = [pipe.recv() for _, pipe in jobs]
    finally:
        for process, _ in jobs:
            process.kill()
            process.join()
    return [(text, late - end) for (text, late), end in zip(said[::2], said[1::2], strict=True)]


@each_place
@pytest.mark.own_processes
def test_a_process_that_ends_is_named_with_the_cause(device, transport, tmp_path):
    results = ends_of(tmp_path, device, transport, [("call", end) for end in ENDS])
    for (text, delay), (_, cause) in zip(results, ENDS.values(), strict=True):
        assert text.startswith("PeerTimeoutError")
        assert f"rank 1 {cause}" in text
        assert delay < PROMPT


def test_so_is_one_that_ends_before_its_first_call(tmp_path):
    ends = ["an exception", "SIGKILL"]
    results = ends_of(tmp_path, CPU, "auto", [("set-up", end) for end in ends])
    for (text, delay), end in zip(results, ends, strict=True):
        assert f"PeerTimeoutError: MoE on rank 0: rank 1 {ENDS[end][1]}" in text
        assert delay < PROMPT


@each_place
@pytest.mark.own_processes
def test_ctrl_c_ends_a_wait(device, transport, tmp_path):
    [(text, delay)] = ends_of(tmp_path, device, transport, [("call", "Ctrl-C")])
    assert text == "KeyboardInterrupt: "
    assert delay < PROMPT / 2


def prepare_a_sum(group, size, device, _transport):
    communicator, x = comm.Communicator(group, device=device), torch.ones(4, device=device)
    total = comm.Collective("allreduce", range(size), op="sum")
    return lambda: communicator.post(total, x, x).wait()


@each_place
@pytest.mark.parametrize("prepare", [round_trip_on, prepare_a_sum])
def test_a_thread_that_ends_is_named_with_the_cause(device, transport, prepare):
    outcomes = []

    def work(end, team):
        call = prepare(team, team.size, device, transport)
        if team.rank == 1:
            return end()
        start, (text, late) = time.monotonic(), outcome(call)
        return outcomes.append((text, late - start))

    with pytest.raises(KeyError):
        comm.run_threads(partial(work, raise_an_error), 3, device=device)
    comm.run_threads(partial(work, lambda: None), 3, device=device)
    causes = ["it raised KeyError: 'no such batch'"] * 2 + ["its function has returned"] * 2
    for (text, delay), cause in zip(outcomes, causes, strict=True):
        assert f"rank 1 left the team: {cause}" in text
        assert delay < PROMPT


def test_ctrl_c_ends_the_waits_of_threads():
    over, outcomes = threading.Event(), []

    def work(team):
        call = round_trip_on(team, 2, CPU, "auto")
        if team.rank == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return over.wait(PATIENT)
        outcomes.append(outcome(call)[0])
        return over.set()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            comm.run_threads(work, 2)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert over.wait(PROMPT)
    assert outcomes[0].startswith("PeerTimeoutError")


def wait_in_different_buffers(rank):
    """As ranks do that run layers of different shapes."""
    group = rank.group if isinstance(rank.group, comm.Team) else distributed.new_group()
    calls = [round_trip_on(group, rank.size, rank.device, rank.transport, h) for h in (32, 64)]
    start, (text, late) = time.monotonic(), outcome(calls[rank.index == 1])
    for part in ("expected all ranks to make the same call", "(H=32, K=2", "(H=64, K=2"):
        assert part in text
    assert late - start < PROMPT


def on_each_transport(function, rank):
    for transport in ("symmetric", "collective"):
        function(rank._replace(transport=transport))


def test_ranks_that_wait_for_each_other_in_different_buffers(device):
    with Pool(2) as pool:
        pool.run(range(2), device, partial(on_each_transport, wait_in_different_buffers))


def test_so_do_threads():
    World("threads", CPU, 3).run(wait_in_different_buffers)


def be_slow(rank):
    """Its peers wait for it in one buffer, with a call on another to come."""
    calls = [round_trip_on(rank.group, rank.size, rank.device, rank.transport, h) for h in (32, 64)]
    time.sleep(SLOW * (rank.index == 1))
    for call in calls:
        call()


@pytest.mark.parametrize(
    "world",
    [
        *(World("processes", CPU, 3, transport=t).param() for t in ("symmetric", "collective")),
        *(World(kind, gpu, 2).param() for gpu in GPUS[:1] for kind in ("processes", "threads")),
        *(World("nccl", gpu, 2, transport="collective").param() for gpu in GPUS[:1]),
    ],
)
def test_a_slow_rank_is_not_a_lost_one(world):
    world.run(be_slow)


def test_a_rank_that_has_done_its_part_may_leave():
    def gather(team):
        communicator, out = comm.Communicator(team, device=CPU), torch.zeros(3, 1)
        time.sleep(0.5 * (team.rank == 2))
        own = torch.full((1,), team.rank + 1.0)
        communicator.post(comm.Collective("gather", range(3), root=0), own, out).wait()
        return out

    assert_identical(comm.run_threads(gather, 3)[0], torch.tensor([[1.0], [2.0], [3.0]]))


def default_time_outs(rank):
    group = distributed.new_group([0, 1], timedelta(seconds=1.5), use_local_synchronization=True)
    assert (timeout_of(None, None), timeout_of(group, None, rank.device)) == (60, 1.5)
    buffer = ep.Buffer(1, 1, 1, 2, 2, group=group, device=CPU)
    if rank.index == 0:
        with pytest.raises(evenmoe.PeerTimeoutError, match=r"rank 1 did not arrive within 1\.5 s"):
            buffer.barrier()
    distributed.barrier(rank.group)


def test_the_default_time_out_is_the_groups():
    World("processes", CPU, 2).run_apart(default_time_outs)
    assert comm.run_threads(partial(timeout_of, timeout=None), 1) == [600]
