"""Many training steps with changing routing and random delays: same bits, and nothing grows.

EVENMOE_SOAK_STEPS sets their number, as in 10000; with -s each run prints what it measured. Steps
are drawn from a few cases whose results are known, and are compared on the device.
"""

import ctypes
import gc
import os
import random
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import evenmoe
from support import assert_close, moved
from support.backward import leaves_of, random_gradient
from support.ep import (
    HostBarrier,
    captured,
    layer_reference,
    on_cpu,
    opened,
    own_share,
    problems,
    replay,
    routing,
    worlds,
)
from support.ep_backward import check_gradients
from support.ep_reference import Setup
from support.ranks import ACROSS_GPUS

LIBC = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")

STEPS = int(os.environ.get("EVENMOE_SOAK_STEPS", 80))
# Idle experts lower the scale of errors, and then one large bfloat16 intermediate that rounds the
# other way than the reference does can take up the whole tolerance.
SETUP = Setup(S=40, K=3, m=3, dtype=torch.float16)
PATTERNS = ["rank-0", 2.0, "next", 0.5, "expert-0", 3.0, "local", "one-remote"]
STEPS_A_GRAPH = 8
# What may be added after the warm-up, whatever the steps. The resident bytes include freed ones.
SLACK = {"heap": 2**20, "Python blocks": 1000, "resident": 2**26}


class HeapInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def new_cases(ranks, count=16):
    """Two layers of different widths take turns with the pool. Some ranks, or all, are empty."""
    draw, cases = random.Random(0), []
    for number in range(count):
        sizes = (0, 1, SETUP.S, SETUP.S, draw.randrange(SETUP.S), draw.randrange(SETUP.S))
        tokens = [draw.choice(sizes) * (number != count - 1) for _ in range(ranks)]
        ids = routing(SETUP, ranks, PATTERNS[number // 2 % len(PATTERNS)], tokens, skipped=0.1)
        by_rank = problems(SETUP, ids, (72, 40)[number % 2], bias=torch.float32)
        cases.append((by_rank, [random_gradient(own) for own in by_rank]))
    return cases


def both_passes(buffer, arguments, grad, pause=lambda: None):
    leaves = leaves_of(arguments)
    pause()
    y = evenmoe.experts(**arguments | leaves, buffer=buffer)
    pause()
    gradients = torch.autograd.grad(y, list(leaves.values()), grad)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def bits_of(results):
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in results.values()])


class Trainer:
    """One rank's steps. All ranks draw the same cases, and each its own delays."""

    def __init__(self, rank, cases):
        self.rank = rank
        self.inputs = [
            (own_share(rank, by_rank), grads[rank.index].to(rank.device))
            for by_rank, grads in cases
        ]
        self.shared, self.own = random.Random(0), random.Random(1 + rank.index)
        self.counts = torch.zeros(2, dtype=torch.int64, device=rank.device)  # Steps, wrong bytes.
        self.expected, self.outcomes = [], []
        for arguments, grad in self.inputs:
            with opened(rank, SETUP) as fresh:
                results = both_passes(fresh, arguments, grad)
                self.outcomes.append((moved(results, "cpu"), on_cpu(fresh.plan(arguments["ids"]))))
                self.expected.append(bits_of(results))

    def pause(self):
        if self.own.random() < 0.3:
            if self.rank.device.type == "cuda":
                torch.cuda._sleep(self.own.randrange(200_000))  # Cycles.
            else:
                time.sleep(self.own.uniform(0, 1e-3))

    def step(self, buffer, case=None):
        case = self.shared.randrange(len(self.inputs)) if case is None else case
        got = bits_of(both_passes(buffer, *self.inputs[case], self.pause))
        self.counts[0] += 1
        self.counts[1] += (got != self.expected[case]).sum()

    def steps(self, buffer, count):
        for _ in range(count):
            self.step(buffer)

    def warm_up(self, buffer):
        """Loads every kernel, and reserves the pool."""
        if self.rank.device.type == "cuda":
            torch.cuda._sleep(1)
        for case in range(len(self.inputs)):
            self.step(buffer, case)


def usage(rank, host_barrier, buffer):
    """Of threads, one measures the process while all stand still."""
    buffer.synchronize()
    host_barrier(rank)
    measured = {"buffer": buffer.memory_bytes}
    if rank.index == 0 or not host_barrier.threads:
        gc.collect()
        LIBC.mallinfo2.restype = HeapInfo
        heap = LIBC.mallinfo2().fields
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        measured |= {
            "descriptors": len(list(Path("/proc/self/fd").iterdir())),
            "threads": len(list(Path("/proc/self/task").iterdir())),
            "shared mappings": Path("/proc/self/maps").read_text().count("memfd:"),
            "GPU tensors": torch.cuda.memory_allocated() if rank.device.type == "cuda" else 0,
            "heap": heap[4] + heap[7],  # In use: mapped by itself, and in the arenas.
            "Python blocks": sys.getallocatedblocks(),
            "resident": pages * os.sysconf("SC_PAGESIZE"),
        }
    host_barrier(rank)
    return measured


def eager_steps(trainer, _meet, buffer):
    return partial(trainer.steps, buffer)


def replayed_steps(trainer, host_barrier, buffer):
    """Without the host between them, ranks that share a GPU truly race."""
    rank, run = trainer.rank, partial(trainer.steps, buffer, STEPS_A_GRAPH)
    graphs = [captured(rank, host_barrier, run)[0] for _ in range(8)]
    for graph in graphs:
        replay(rank, host_barrier, graph)

    def steps(count):
        for _ in range(0, count, STEPS_A_GRAPH):
            replay(rank, host_barrier, trainer.shared.choice(graphs))

    return steps


def soak(rank, cases, host_barrier, prepare):
    trainer = Trainer(rank, cases)
    with opened(rank, SETUP) as buffer:
        trainer.warm_up(buffer)
        steps = prepare(trainer, host_barrier, buffer)
        usage(rank, host_barrier, buffer)
        start, usages = time.monotonic(), []
        for count in (STEPS // 5, STEPS - STEPS // 5):
            steps(count)
            usages.append(usage(rank, host_barrier, buffer))
        return trainer.outcomes, trainer.counts.tolist(), usages, time.monotonic() - start


def check_soak(world, prepare):
    cases = new_cases(world.size)
    results = world.run(soak, cases, HostBarrier(world), prepare, deadline=120 + STEPS / 5)
    tables = set()
    for number, (by_rank, grads) in enumerate(cases):
        gradients, plans = zip(*(outcomes[number] for outcomes, *_ in results), strict=True)
        for arguments, own, plan in zip(by_rank, gradients, plans, strict=True):
            assert_close(own.pop("y"), layer_reference(arguments, plan))
        check_gradients(by_rank, grads, gradients, plans)
        tables.add(str(plans[0]["experts_to_copy"].tolist()))
    assert len(tables) > 4  # The replicas move.

    for index, (_, (steps, wrong), (early, late), seconds) in enumerate(results):
        growth = {name: late[name] - early[name] for name in early}
        print(
            f"\n{world} rank {index}: {steps} steps, {seconds:.1f} s, {wrong} wrong bytes, {growth}"
        )
        assert steps >= STEPS
        assert wrong == 0
        assert all(amount <= SLACK.get(name, 0) for name, amount in growth.items()), growth


@worlds(
    *((3,), (3,), (2, *ACROSS_GPUS), (3,)),
    collective=[("threads", 3), ("processes", 3), ("nccl", 2)],
    hierarchical=[("threads", 4), ("processes", 4)],
    overlapped=[("threads", 3)],
)
def test_eager_steps(world):
    check_soak(world, eager_steps)


@worlds(gpu_processes=ACROSS_GPUS, gpu_threads=(4,))
@pytest.mark.parametrize("overlap", ["auto", "always"])
@pytest.mark.usefixtures("_no_collection")
def test_replayed_steps(world, overlap):
    check_soak(world._replace(overlap=overlap), replayed_steps)
