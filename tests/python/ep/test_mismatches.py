"""Ranks whose messages differ in size, at which Gloo by itself would end the process."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import distributed

from evenmoe import comm
from support.ranks import World, uses_pool

CPU = torch.device("cpu")
SIZES = r"expected rank \d to post \d+ bytes like rank \d, got \d+"
WORLD = World("processes", CPU, 3, transport="collective")


def connected(rank):
    return comm.Communicator(rank.group, device=CPU)


def longer_term(rank):
    communicator, x = connected(rank), torch.ones(6 + 3 * (rank.index == 1))
    total = comm.Collective("allreduce", range(3), op="sum")
    return lambda: communicator.post(total, x, x).wait()


def shorter_broadcast(rank):
    """Rank 1 has done its part, and learns of the others' trouble at the barrier."""
    communicator, x = connected(rank), torch.ones(5 + (rank.index == 2))

    def call():
        communicator.post(comm.Collective("broadcast", range(3), root=0), x, x).wait()
        communicator.barrier().wait()

    return call


def disagree(rank):
    """A mismatch closes a group's connections, so each has its own, and they wait together."""
    cases = {
        longer_term: SIZES,
        shorter_broadcast: "expected rank [02] to post 2[04] bytes like rank [02], got 2[04]",
    }
    calls = [prepare(rank._replace(group=distributed.new_group())) for prepare in cases]

    def check(call, message):
        with pytest.raises(ValueError, match=message):
            call()
        with pytest.raises(ValueError, match=SIZES):
            call()

    start = time.monotonic()
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(check, calls, cases.values()))
    assert time.monotonic() - start < 2
    distributed.barrier()


def test_cpu_processes_name_the_sizes_that_differ():
    WORLD.run_apart(disagree)


def receive_other_sizes(rank):
    """Tag 0 may come from plain PyTorch, so only the receiver can tell."""
    for sent, got in [(1_000_000, "more"), (7, "more"), (2, "fewer"), (5, "fewer")]:
        communicator, x = comm.Communicator(rank.group, device=CPU), torch.zeros(7)
        if rank.index == 0:
            distributed.send(torch.ones(sent), group=rank.group, group_dst=1)
            continue
        with pytest.raises(ValueError, match=f"rank 0 to post 24 bytes like rank 1, got {got}"):
            communicator.post(comm.PointToPoint("recv", 0), output=x[:6]).wait()
        assert not x.any()


def receive_bytes(rank):
    """A message may end in any byte, and be short by a single one."""

    def transfer(communicator, sent, awaited):
        if rank.index == 0:
            return communicator.post(comm.PointToPoint("send", 1), sent).wait()
        received = sent.new_zeros(awaited)
        communicator.post(comm.PointToPoint("recv", 0), output=received).wait()
        return received

    communicator = connected(rank)
    for last in range(256):
        sent = torch.full((1 + last % 2,), last, dtype=torch.uint8)
        received = transfer(communicator, sent, len(sent))
        assert rank.index == 0 or torch.equal(received, sent)
    for count, dtype in [
        (3, torch.float32),
        (3, torch.float16),
        (4, torch.uint8),
        (1, torch.uint8),
    ]:
        with pytest.raises(ValueError, match="got fewer") if rank.index else nullcontext():
            transfer(connected(rank), torch.ones(count, dtype=dtype), count + 1)


@uses_pool
def test_a_cpu_receive_notices_the_least_shortfall():
    World("processes", CPU, 2).run(receive_bytes)


@uses_pool
def test_a_cpu_receive_outlives_a_send_of_another_size():
    World("processes", CPU, 2).run(receive_other_sizes)
