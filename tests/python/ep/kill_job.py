"""Kills one of a few ranks at each of some phases, and prints what the others saw, as JSON.

    python kill_job.py DEVICE TRANSPORT FOLDER PHASE...

Every phase has processes of its own, forked from this one, which never touches a GPU.
"""

import gc
import importlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

import evenmoe
from evenmoe import ep
from evenmoe.comm import _store_gather

TOKENS, HIDDEN, INNER, LOCAL = 16, 64, 32, 2
TIMEOUT = 3.0
LONGEST_LIFE = 100  # Seconds.

SET_UP = ["rendezvous", "descriptors", "mapping"]
CALLS = ["plan", "dispatch", "prefetch", "combine", "reduction", "forward", "backward"]
# "training" takes a number too, as in "training-7", which seeds the moment.
PHASES = [*SET_UP, *CALLS, "reserve", "close", "training"]
# Here survivors end as a script does, which is slow, but shows a thread or destructor that hangs.
FULL_EXITS = ["descriptors", "close", "training"]


def ranks_for(transport):
    """The hierarchical one gets two hosts of two."""
    return 4 if transport == "hierarchical" else 3


def victim_of(phase, transport):
    """On the CPU it is rank 0 that gives out the descriptor."""
    return 0 if phase == "descriptors" else random.Random(phase).randrange(ranks_for(transport))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def held():
    """The sockets, descriptors and mappings that this process has of evenmoe's."""
    unix = map(str.split, Path("/proc/net/unix").read_text().splitlines())
    sockets = {f"socket:[{fields[6]}]" for fields in unix if "evenmoe" in fields[-1]}
    links = [str(fd.readlink()) for fd in Path("/proc/self/fd").iterdir() if fd.is_symlink()]
    links += Path("/proc/self/maps").read_text().splitlines()
    return [link for link in links if link in sockets or "memfd:evenmoe" in link]


class Rank:
    def __init__(self, rank, device, transport):
        torch.manual_seed(rank)
        self.device, self.transport, self.buffer = device, transport, None
        self.ranks = ranks_for(transport)
        self.x = torch.randn(TOKENS, HIDDEN, device=device).bfloat16()
        self.ids = torch.randint(LOCAL, (TOKENS, 2), device=device)  # Rank 0 exports to all.
        self.weights = torch.rand(TOKENS, 2, device=device)
        shapes = (LOCAL, 2 * INNER, HIDDEN), (LOCAL, HIDDEN, INNER)
        self.parameters = [self.x.new_ones(shape).requires_grad_() for shape in shapes]

    def make(self, timeout):
        sizes = TOKENS, HIDDEN, 2, LOCAL * self.ranks, self.ranks
        options = {"device": self.device, "transport": self.transport, "timeout": timeout}
        self.buffer = ep.Buffer(*sizes, **options)
        self.buffer.reserve([p.detach() for p in self.parameters], gradients=True)

    def step(self, before=lambda phase: None):
        buffer, parameters = self.buffer, [p.detach() for p in self.parameters]
        before("plan")
        plan = buffer.plan(self.ids)
        before("dispatch")
        rows = buffer.dispatch(self.x, plan=plan)[0]
        before("prefetch")
        buffer.push_replicas(plan, parameters)
        before("combine")
        buffer.combine(plan, rows)
        before("reduction")
        buffer.reduce_replica_gradients(plan, [p.float() for p in parameters])
        before("forward")
        y = evenmoe.experts(self.x, self.ids, self.weights, *self.parameters, buffer=buffer)
        before("backward")
        y.backward(self.x)
        buffer.synchronize()

    def rehearse(self):
        """Loads the kernels. Returns how many all-gathers it takes to make a buffer."""
        rounds, gather = [], _store_gather.StoreGather._gather
        _store_gather.StoreGather._gather = lambda *args: rounds.append(1) or gather(*args)
        sizes = 1, 1, 1, self.ranks, self.ranks
        self.buffer = ep.Buffer(*sizes, device=self.device, transport=self.transport)
        _store_gather.StoreGather._gather = gather
        self.buffer.destroy()
        self.make(LONGEST_LIFE)
        self.step()
        self.buffer.destroy()
        self.buffer = None
        return len(rounds)


def arrange_death_in_set_up(phase, rounds):
    """Before the first all-gather, in the one that offers the memory, or before the last."""
    gather, seen = _store_gather.StoreGather._gather, []

    def fatal_gather(*args):
        seen.append(1)
        if len(seen) == {"rendezvous": 1, "mapping": rounds}.get(phase):
            die()
        if phase == "descriptors" and len(seen) == rounds - 1:
            _store_gather.wait_until = die
        return gather(*args)

    _store_gather.StoreGather._gather = fatal_gather


def run_until_the_error(rank, phase, doomed, note_the_time):
    def before(point):
        if point == phase and doomed:
            rank.buffer.synchronize()
            note_the_time()
            die()

    if phase in SET_UP and doomed:
        note_the_time()
    rank.make(TIMEOUT)
    if phase.startswith("training"):
        rank.step()
        if doomed:
            delay = random.Random(phase).uniform(0.01, 0.05)
            threading.Timer(delay, lambda: (note_the_time(), die())).start()
        while True:
            rank.step()
    rank.step(before)
    before("reserve")
    rank.buffer.reserve([rank.x.new_empty(LOCAL, 2**20)])
    before("close")
    rank.buffer.destroy()


def outcome(call):
    """The error's text, and when it came. The traceback must not keep the buffer."""
    try:
        call()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}", "time": time.monotonic()}
    return {"error": None, "time": time.monotonic()}


def live(index, phase, device, transport, folder):
    signal.alarm(LONGEST_LIFE)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder / "work")
    os.chdir(folder / "work")
    backend, ranks = "gloo", ranks_for(transport)
    if transport == "hierarchical":
        os.environ["EVENMOE_RANKS_PER_HOST"] = "2"
    if transport == "nccl":
        backend, transport = "cpu:gloo,cuda:nccl", "collective"
        os.environ.update(NCCL_HOSTID=f"rank-{index}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # Or PyTorch ends the process itself.
        # PyTorch makes this folder, by default in TMPDIR, when it logs a failed call's stack.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    store, timeout = distributed.FileStore(str(folder / "store"), ranks), timedelta(0, LONGEST_LIFE)
    distributed.init_process_group(backend, None, timeout, ranks, index, store)
    rank, doomed = (
        Rank(index, torch.device(device), transport),
        index == victim_of(phase, transport),
    )
    rounds = rank.rehearse()
    distributed.all_reduce(torch.ones(1))
    if doomed and phase in SET_UP:
        arrange_death_in_set_up(phase, rounds)

    def note_the_time():
        (folder / "death").write_text(str(time.monotonic()))

    report = {"first": outcome(lambda: run_until_the_error(rank, phase, doomed, note_the_time))}
    open_buffer = rank.buffer is not None and not rank.buffer.destroyed
    if phase != "close":
        report["later"] = outcome(rank.step if open_buffer else lambda: rank.make(TIMEOUT))
    report["destroy"] = outcome(rank.buffer.destroy if open_buffer else lambda: None)
    gc.collect()
    report |= {"held": held(), "computes": rank.x.new_ones(4).sum().item() == 4}
    (folder / f"{index}.json").write_text(json.dumps(report))
    (sys.exit if phase.partition("-")[0] in FULL_EXITS else os._exit)(0)


def start(phase, device, transport, folder):
    (folder / "work").mkdir(parents=True)
    ranks = range(ranks_for(transport))
    return [os.fork() or live(index, phase, device, transport, folder) for index in ranks]


def finish(processes, folder):
    statuses = [os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) for process in processes]
    death = folder / "death"
    return {
        "statuses": statuses,
        "death": float(death.read_text()) if death.exists() else None,
        "survivors": [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))],
        "files": [path.name for path in (folder / "work").iterdir()],
    }


def main(device, transport, root, *phases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    importlib.import_module("torch.fx.experimental.symbolic_shapes")  # As each backward would.
    gc.freeze()  # A collection then costs little, and copies no pages.
    # The phases mostly wait, so they overlap. A GPU takes only so many processes.
    most = 7 if device == "cpu" else 2 if "PYTEST_XDIST_WORKER" in os.environ else 4
    running, results = {}, {}
    for phase in phases:
        running[phase] = start(phase, device, transport, Path(root, phase))
        while running and (len(running) == most or phase == phases[-1]):
            oldest = next(iter(running))
            results[oldest] = finish(running.pop(oldest), Path(root, oldest))
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
