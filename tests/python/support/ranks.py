"""Runs a function on several ranks, as processes or as threads, and returns their results.

    results = World("processes", device, 3).run(function, *args)

calls ``function(rank, *args)`` with a ``Rank`` on each. For processes, the function must be at the
top level of a module, and its arguments and result must pickle. Where there are several GPUs,
the ranks of a world on a GPU are dealt over all of them.
"""

import atexit
import contextlib
import gc
import io
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
from torch import distributed

from evenmoe import comm
from evenmoe._torch import devices as _devices

TIMEOUT = 20.0  # For a peer, in seconds: far more than any wait that ends.
_DEADLINE = 120.0  # For a whole job, the start of its processes included.

GPUS = _devices.available()[1:]
# The size of a world with a GPU for each rank, if there are several.
ACROSS_GPUS = (min(len(GPUS), 8),) if len(GPUS) > 1 else ()

# With --dist loadgroup, this keeps a test on the worker that has the pool.
uses_pool = pytest.mark.xdist_group("processes")


def dealt(device, ranks):
    """A device of this type for each rank."""
    return _devices.deal(GPUS if device.type == "cuda" else [device], ranks)


class Rank(NamedTuple):
    index: int
    size: int
    group: Any  # A process group, or a comm.Team.
    device: torch.device
    transport: str = "auto"  # For its buffers.


class World(NamedTuple):
    kind: str  # "threads", "processes" (on Gloo) or "nccl" (processes too)
    device: torch.device  # The first of its type, on which results are checked.
    size: int
    subgroup: tuple[int, ...] = ()  # Which of the shared processes, if not the first.
    transport: str = "auto"
    overlap: str = "auto"  # "always" makes even the smallest batch go in stages and slabs.

    def __str__(self):
        name = f"{self.device.type}-{self.size}-{self.kind}" + "-subgroup" * bool(self.subgroup)
        name += "-overlapped" * (self.overlap == "always")
        return name + f"-{self.transport}" * (self.transport in ("collective", "hierarchical"))

    @property
    def ranks_per_host(self):
        """A hierarchical world has two hosts."""
        return self.size // 2 if self.transport == "hierarchical" else 1

    def environment(self):
        variables = {"EVENMOE_OVERLAP": self.overlap} if self.overlap != "auto" else {}
        if self.ranks_per_host > 1:
            variables["EVENMOE_RANKS_PER_HOST"] = str(self.ranks_per_host)
        return mock.patch.dict(os.environ, variables) if variables else contextlib.nullcontext()

    def run(self, function, *args, deadline=_DEADLINE, **kwargs):
        function = partial(_in_world, self, function)
        if self.kind != "threads":
            members = self.subgroup or range(self.size)
            pool = _shared_pool(self.device, self.kind)
            return pool.run(members, self.device, function, *args, deadline=deadline, **kwargs)

        devices = dealt(self.device, self.size)

        def run_rank(team):
            return function(Rank(team.rank, team.size, team, devices[team.rank]), *args, **kwargs)

        with self.environment():
            return comm.run_threads(run_rank, self.size, device=devices)

    def run_apart(self, function, *args, **kwargs):
        """In processes of its own, for a function that breaks their group."""
        if self.kind == "threads":
            return self.run(function, *args, **kwargs)
        function = partial(_in_world, self, function)
        with new_pool(self.size, self.kind) as pool:
            return pool.run(range(self.size), self.device, function, *args, **kwargs)

    def param(self):
        """For ``pytest.mark.parametrize``."""
        return pytest.param(self, id=str(self), marks=[uses_pool] * (self.kind != "threads"))


def _in_world(world, function, rank, /, *args, **kwargs):
    with contextlib.nullcontext() if world.kind == "threads" else world.environment():
        return function(rank._replace(transport=world.transport), *args, **kwargs)


def process_context():
    """Its server imports torch once and never touches a GPU, so its forks start at once."""
    context = multiprocessing.get_context("forkserver")
    parts = [f"torch.distributed.{name}" for name in ("tensor", "fsdp", "checkpoint")]
    if not GPUS:  # These may look for one.
        parts += ["torch._dynamo", "transformers.modeling_utils", "transformers.trainer"]
    context.set_forkserver_preload(["torch", *parts, "pytest"])
    return context


class Pool:
    """Processes in one default group. They start at the first job, and again after a failure."""

    def __init__(self, size, backend="gloo", environment=lambda rank: {}):
        self.size, self._backend, self._environment = size, backend, environment
        self._processes, self._pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def run(
        self, members, device, function, *args, may_die=(), deal=True, deadline=_DEADLINE, **kwargs
    ):
        """Runs on the subgroup of these processes. Those in `may_die` give None if they do.

        Devices are dealt by process, so that each keeps to one GPU in any subgroup.
        """
        members = tuple(members)
        devices = dealt(device, self.size) if deal else [device] * self.size
        try:
            if not self._processes:
                self._start()
            # All take part in making a subgroup.
            for pipe, own in zip(self._pipes, devices, strict=True):
                _send(pipe, (members, own, function, args, kwargs))
            results = self._collect(may_die, time.monotonic() + deadline)
        except BaseException:
            self.close()  # The other ranks may be anywhere in the protocol.
            raise
        if may_die:
            self.close()
        return [results[member] for member in members]

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def _start(self):
        context = process_context()
        self._folder = tempfile.TemporaryDirectory()
        store = str(Path(self._folder.name, "store"))
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            environment = {**os.environ, **self._environment(rank)}
            arguments = (theirs, rank, self.size, store, self._backend, environment)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _collect(self, may_die, deadline):
        results, waiting = {}, dict(zip(self._pipes, range(self.size), strict=True))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"no answer from processes {sorted(waiting.values())}"
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    failure, results[rank] = _receive(pipe)
                except (EOFError, ConnectionError):
                    self._processes[rank].join()
                    status = self._processes[rank].exitcode
                    failure = None if rank in may_die else f"It died with status {status}."
                    results[rank] = None
                if failure:
                    pytest.fail(f"process {rank} failed:\n{failure}", pytrace=False)
        return results


_pools = {}


def new_pool(size, kind):
    if kind != "nccl":
        return Pool(size)
    # NCCL lets ranks share a GPU only if it takes them for different hosts.
    apart = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    unrecorded = {"TORCH_FR_BUFFER_SIZE": "0"}  # PyTorch's record of calls would pass for a leak.

    def environment(rank):
        return unrecorded | (apart | {"NCCL_HOSTID": f"evenmoe-{rank}"} if len(GPUS) < size else {})

    return Pool(size, "cpu:gloo,cuda:nccl", environment)


def _shared_pool(device, kind="processes"):
    """On a GPU each process costs a context, and slows the others that share it."""
    key = device.type, kind
    if key not in _pools:
        _pools[key] = new_pool(8 if device.type == "cpu" else max((3, *ACROSS_GPUS)), kind)
        atexit.register(_pools[key].close)
    return _pools[key]


def run_subgroup(members, device, function, *args, **kwargs):
    """As World.run, on these of the shared processes: 8 on the CPU, 3 to 8 on GPUs."""
    return _shared_pool(device).run(members, device, function, *args, **kwargs)


def _send(pipe, value):
    """By value: multiprocessing would move tensors to shared memory."""
    data = io.BytesIO()
    torch.save(value, data)
    pipe.send_bytes(data.getbuffer())


def _receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)


def _serve(pipe, rank, size, store, backend, environment):
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **environment})
    torch.set_num_threads(1)
    gc.freeze()  # A collection then costs little, and copies none of the server's pages.
    files = distributed.FileStore(store, size)
    distributed.init_process_group(backend, None, timedelta(seconds=60), size, rank, files)
    groups = {tuple(range(size)): distributed.group.WORLD}
    with contextlib.suppress(EOFError):
        while pipe.poll(None):
            try:
                members, device, function, args, kwargs = _receive(pipe)
                if members not in groups:
                    groups[members] = distributed.new_group(list(members))
                result = None
                if rank in members:
                    if device.type == "cuda":
                        torch.cuda.set_device(device)
                    own = Rank(members.index(rank), len(members), groups[members], device)
                    result = function(own, *args, **kwargs)
                _send(pipe, (None, result))
            except EOFError:
                raise
            except BaseException:  # pytest's failures are no Exceptions.
                _send(pipe, (traceback.format_exc(), None))
