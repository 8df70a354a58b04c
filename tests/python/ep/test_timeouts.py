"""Peers that never arrive, and what a buffer leaves behind."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch

import evenmoe
from evenmoe import PeerTimeoutError
from evenmoe._tools import reference
from support import assert_close, moved, problem
from support.ep import HostBarrier, captured, new_buffer, opened, replay, worlds
from support.ep_reference import Setup
from support.ranks import Pool

SHORT = 2.0  # Seconds. Ranks that have just met must get through construction in this time.

own_worlds = partial(worlds, pooled=False)


def run_apart(world, function, *args):
    """Leaves the shared processes alone, since these tests put a group out of step."""
    if world.kind == "threads":
        return world.run(function, HostBarrier(world), *args)
    with Pool(world.size) as pool:
        return pool.run(range(world.size), world.device, function, HostBarrier(world), *args)


def impatient_buffer(rank, host_barrier):
    """With one round trip behind it, and the function that made that."""
    x = torch.ones(16, 64, dtype=torch.bfloat16, device=rank.device)
    ids = torch.zeros(16, 2, dtype=torch.int32, device=rank.device)

    def round_trip(buffer):
        rows, _, _, plan = buffer.dispatch(x, None, ids)
        return buffer.combine(plan, rows)[0]

    with opened(rank, Setup()) as patient:  # Loads the kernels.
        round_trip(patient)
    host_barrier(rank)
    buffer = new_buffer(rank, Setup(), timeout=SHORT)
    assert (round_trip(buffer) == 2).all()
    return buffer, round_trip


def assert_rank_1_is_missed(rank, buffer, work):
    def finish():
        work(buffer)
        buffer.synchronize()

    with pytest.raises(PeerTimeoutError, match=r"rank 1\b"):
        finish()
    with pytest.raises(PeerTimeoutError, match=r"rank 1\b"):
        buffer.barrier()
    buffer.destroy()
    arguments = problem()
    y = evenmoe.experts(**moved(arguments, rank.device))
    assert_close(y, reference.experts(**arguments))


def stay_away(rank, host_barrier):
    buffer, round_trip = impatient_buffer(rank, host_barrier)
    if rank.index != 1:
        assert_rank_1_is_missed(rank, buffer, round_trip)
    host_barrier(rank)


@own_worlds((3,), (3,), (2,), (3,))
def test_a_rank_that_stays_away(world):
    run_apart(world, stay_away)


def never_construct(rank, host_barrier):
    host_barrier(rank)
    if rank.index != 1:
        with pytest.raises(PeerTimeoutError, match=r"Buffer on rank \d: rank 1\b"):
            new_buffer(rank, Setup(), timeout=SHORT / 2)
    host_barrier(rank)


@own_worlds((3,), (3,))
def test_a_rank_that_never_constructs(world):
    run_apart(world, never_construct)


class Idle:
    def replay(self):
        """A rank that launches nothing."""


def replay_all_but_one(rank, host_barrier):
    buffer, round_trip = impatient_buffer(rank, host_barrier)
    graph, y = captured(rank, host_barrier, lambda: round_trip(buffer))
    replay(rank, host_barrier, Idle() if rank.index == 1 else graph)
    torch.cuda.current_stream().synchronize()
    host_barrier(rank)
    if rank.index != 1:
        assert y.isnan().all()
        assert_rank_1_is_missed(rank, buffer, lambda _: None)
    host_barrier(rank)


@own_worlds(gpu_threads=(3,))
@pytest.mark.usefixtures("_no_collection")
def test_a_replay_that_one_rank_misses(world):
    run_apart(world, replay_all_but_one)


def resources(folder):
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "mappings": sum("memfd:" in line for line in maps),
        "files": [*folder.iterdir(), *Path("/dev/shm").glob("*evenmoe*")],
    }


def leave_nothing(rank, host_barrier, folder):
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    os.chdir(folder)
    counts = []
    for _ in range(3):  # The first time round, libraries open what they keep.
        for destroy in (True, False):
            buffer = new_buffer(rank, Setup())
            buffer.reserve([torch.ones(2, 8, device=rank.device)])
            assert resources(folder)["files"] == []  # So a crash would leave none either.
            if destroy:
                buffer.destroy()
        del buffer
        host_barrier(rank)
        counts.append(resources(folder))
    assert counts[2] == counts[1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@own_worlds((2,), gpu_processes=(2,))
def test_no_files_or_descriptors_are_left(world, tmp_path):
    run_apart(world, leave_nothing, tmp_path)
