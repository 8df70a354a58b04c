"""Ranks whose messages differ in size, at which Gloo by itself would end the process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed

from ep_reference import Setup
from ep_support import new_buffer, own_share, problems, routing
from evenmoe import comm
from ranks import World, uses_pool

CPU = torch.device("cpu")
SHORT = 1.5  # Seconds. Gloo's ranks compare their sizes at the time-out.
SETUP = Setup(H=128, K=3, m=3)
SIZES = r"expected rank \d to post \d+ bytes like rank \d, got \d+"
WORLD = World("processes", CPU, 3, transport="collective")


def connected(rank):
    return comm.Communicator(rank.group, device=CPU, timeout=SHORT)


def longer_term(rank, _by_rank):
    communicator, x = connected(rank), torch.ones(6 + 3 * (rank.index == 1))
    total = comm.Collective("allreduce", range(3), op="sum")
    return lambda: communicator.post(total, x, x).wait()


def shorter_broadcast(rank, _by_rank):
    """Rank 1 has done its part, and learns of the others' trouble at the barrier."""
    communicator, x = connected(rank), torch.ones(5 + (rank.index == 2))

    def call():
        communicator.post(comm.Collective("broadcast", range(3), root=0), x, x).wait()
        communicator.barrier().wait()

    return call


def another_plan(rank, by_rank):
    arguments, buffer = own_share(rank, by_rank), new_buffer(rank, SETUP, timeout=SHORT)
    plans = [buffer.plan(ids) for ids in (arguments["ids"], arguments["ids"] * 0)]
    return lambda: buffer.dispatch(arguments["x"], plan=plans[rank.index == 1]) and buffer.barrier()


def disagree(rank, by_rank):
    """A mismatch closes a group's connections, so each has its own, and they wait together."""
    cases = {
        longer_term: SIZES,
        shorter_broadcast: "expected rank [02] to post 2[04] bytes like rank [02], got 2[04]",
        another_plan: f"on rank {rank.index}: {SIZES}; all ranks must .* the same plan",
    }
    calls = [prepare(rank._replace(group=distributed.new_group()), by_rank) for prepare in cases]

    def check(call, message):
        with pytest.raises(ValueError, match=message):
            call()
        with pytest.raises(ValueError, match=SIZES):
            call()

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(check, calls, cases.values()))
    distributed.barrier()


def test_cpu_processes_name_the_sizes_that_differ():
    WORLD.run_apart(disagree, problems(SETUP, routing(SETUP, 3, "rank-0"), 128))


def receive_other_sizes(rank):
    """Tag 0 may come from plain PyTorch, so only the receiver can tell."""
    for sent, got in [(1_000_000, "more"), (7, "more"), (2, "fewer")]:
        communicator, x = comm.Communicator(rank.group, device=CPU), torch.zeros(7)
        if rank.index == 0:
            distributed.send(torch.ones(sent), group=rank.group, group_dst=1)
            continue
        with pytest.raises(ValueError, match=f"rank 0 to post 24 bytes like rank 1, got {got}"):
            communicator.post(comm.PointToPoint("recv", 0), output=x[:6]).wait()
        assert not x.any()


@uses_pool
def test_a_cpu_receive_outlives_a_send_of_another_size():
    World("processes", CPU, 2).run(receive_other_sizes)
