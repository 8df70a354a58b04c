"""Teams of ranks. Wherever evenmoe takes a process group, it takes a ``Team`` too."""

import atexit
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
import torch

from evenmoe import _core
from evenmoe._torch import devices as _devices
from evenmoe._torch import library
from evenmoe._torch.errors import PeerTimeoutError
from evenmoe.comm import _group_link, _heartbeat, _store_gather, _threads
from evenmoe.comm._errors import describe, mark_remote


class Team:
    """One thread's place among the ranks that ``run_threads`` started.

    Pass it as ``group`` wherever evenmoe takes a process group.
    """

    def __init__(self, handle: _core.Team) -> None:
        library.check_type("Team", "handle", handle, _core.Team)
        self._handle = handle

    @property
    def rank(self) -> int:
        """This thread's rank, from 0."""
        return self._handle.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._handle.size

    def __repr__(self) -> str:
        return f"Team(rank={self.rank}, size={self.size})"

    def __deepcopy__(self, _: object) -> "Team":
        """A copy of a module stays in the same team."""
        return self


def run_threads(
    function: Callable[[Team], _threads.Result],
    ranks: int,
    *,
    device: torch.device | str | Sequence[torch.device | str] = "cpu",
) -> list[_threads.Result]:
    """Runs ``function(team)`` on one thread for each rank, and returns the results by rank.

    Each rank runs its backward passes on its own thread, under
    ``torch.autograd.set_multithreading_enabled(False)``: autograd's one thread for a GPU would run
    the ranks one after another, and the first would wait for the others until it timed out. That
    setting is thread-local, so call ``backward()`` inside ``function``.

    If ranks fail, the first error is raised, but one that reports a peer's only if there is no
    other. A rank that has returned or raised ends the others' waits for it.

    Args:
        function: Is given the rank's ``Team``. On a GPU its stream starts after the work on the
            caller's streams, and has finished when ``run_threads`` returns.
        ranks: From 1 to 256.
        device: One for all ranks, or a sequence with one for each: all the CPU, or all GPUs. CPU
            ranks share out PyTorch's threads. A rank's GPU is its thread's current device, and
            ranks that name the same one get streams with equal shares of its SMs (green contexts).
            If CUDA starts before this call, set ``CUDA_DEVICE_MAX_CONNECTIONS=32`` first, or such
            ranks may block each other.
    """
    if not callable(function):
        got = type(function).__name__
        raise TypeError(library.error_message("run_threads", "function", "be callable", got))
    library.check_type("run_threads", "ranks", ranks, int)
    if not 1 <= ranks <= _core.max_ranks:
        rule = f"be from 1 to {_core.max_ranks}"
        raise ValueError(library.error_message("run_threads", "ranks", rule, ranks))
    devices = _rank_devices(device, ranks)
    handles = _core.make_thread_team(ranks)
    return _threads.run(lambda rank: function(Team(handles[rank])), handles, devices)


def _rank_devices(device: Any, ranks: int) -> list[torch.device]:
    def refuse(rule: str, got: object, kind: type[Exception] = ValueError) -> NoReturn:
        raise kind(library.error_message("run_threads", "device", rule, got))

    several = isinstance(device, Sequence) and not isinstance(device, str)
    given: list[Any] = list(device) if several else [device] * ranks
    if len(given) != ranks:
        refuse(f"have one entry for each of the {ranks} ranks", len(given))
    for entry in given:
        if not isinstance(entry, torch.device | str | int):
            refuse("be a device or a sequence of them", type(entry).__name__, TypeError)
    devices = [torch.device(entry) for entry in given]
    if len({entry.type for entry in devices}) > 1:
        refuse("be of one type on all ranks", ", ".join(map(str, devices)))
    if devices[0].type == "cuda":
        _threads.widen_queues()
    return [resolve_device("run_threads", entry) for entry in devices]


def resolve_device(operation: str, device: torch.device | str | int | None) -> torch.device:
    """The CPU, or a GPU with its index. None is the current GPU if there is any."""
    available = [torch.device("cpu")] if str(device) == "cpu" else _devices.available()
    if device is None and (reason := _devices.why_no_gpu()) is not None:
        raise RuntimeError(f'{operation}: {reason}; pass device="cpu" for the CPU')
    resolved = torch.device(available[-1].type if device is None else device)
    if resolved.type == "cpu":
        return available[0]
    if resolved == torch.device("cuda") and len(available) > 1:
        resolved = torch.device("cuda", torch.cuda.current_device())
    if resolved not in available:
        rule = f"be one of {', '.join(map(str, available))}"
        raise ValueError(library.error_message(operation, "device", rule, resolved))
    return resolved


_lock = threading.Lock()
_teams = weakref.WeakKeyDictionary[object, _core.Team]()
_heartbeats = weakref.WeakKeyDictionary[object, _heartbeat.Heartbeat]()
atexit.register(_heartbeats.clear)
atexit.register(_teams.clear)  # The collector cannot see the cycle through the core's callbacks.


def team_of(group: object, operation: str = "evenmoe") -> _core.Team:
    """The core's team for a Team, a process group, or None for the default group."""
    if isinstance(group, Team):
        return group._handle
    distributed = torch.distributed
    if group is None:
        if not (distributed.is_available() and distributed.is_initialized()):
            rule = "be given, or torch.distributed to be initialised"
            raise ValueError(library.error_message(operation, "group", rule, None))
        group = distributed.group.WORLD
    if distributed.is_available() and group == distributed.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            library.error_message(operation, "group", "have this rank", "one without it")
        )
    if not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
        rule = "be a ProcessGroup, a comm.Team or None"
        raise TypeError(library.error_message(operation, "group", rule, type(group).__name__))
    with _lock:
        if group not in _teams:
            rank, size = group.rank(), group.size()
            gather = _store_gather.StoreGather(group.get_group_store(), rank, size)
            connect = _group_link.connector(group, gather.heartbeat)
            _teams[group] = _core.make_callback_team(gather.heartbeat.board, size, gather, connect)
            _heartbeats[group] = gather.heartbeat
        return _teams[group]


def timeout_of(group: Any, timeout: float | None, device: torch.device | None = None) -> float:
    """In seconds. None stands for a process group's own: that of its back end for the device."""
    if timeout is not None:
        return timeout
    if isinstance(group, Team):
        return _core.default_timeout
    group = torch.distributed.group.WORLD if group is None else group
    kinds = sorted(group._device_types, key=lambda kind: device is None or kind.type != device.type)
    try:
        return float(group._get_backend(kinds[0]).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):  # Some back ends have no options, MPI's among them.
        return _core.default_timeout


def watch_device(group: Any, device: torch.device) -> None:
    """This rank is going to wait for its peers on that device."""
    _heartbeat.hear_interrupts()
    if device.type == "cuda" and not isinstance(group, Team):
        _heartbeats[torch.distributed.group.WORLD if group is None else group].gpus.add(device)


_RECORD = 384  # Bytes: a flag, and the text of a refusal.


def gather_flags(operation: str, team: _core.Team, own: bool, timeout: float) -> list[bool]:
    """Collective: each rank's. Raises if a rank refuses instead."""
    try:
        gathered = team.all_gather(bytes([own]).ljust(_RECORD, b"\0"), timeout)
    except PeerTimeoutError as error:
        raise PeerTimeoutError(f"{operation} on rank {team.rank}: {error}") from None
    for rank in range(team.size):
        if text := gathered[rank * _RECORD + 1 : (rank + 1) * _RECORD].rstrip(b"\0"):
            raise mark_remote(
                ValueError(f"{operation}: rank {rank} {text.decode(errors='replace')}")
            )
    return [bool(flag) for flag in gathered[::_RECORD]]


def refuse_gather(team: _core.Team, reason: str) -> None:
    """In place of ``gather_flags``. It waits for no peer."""
    with suppress(PeerTimeoutError):
        team.contribute(f"\0{reason}".encode()[:_RECORD].ljust(_RECORD, b"\0"))


@contextmanager
def checked_together(operation: str, group: object, timeout: object = None) -> Iterator[None]:
    """A rank that refuses its arguments tells its peers, which would otherwise wait for it."""
    team, seconds = team_of(group, operation), timeout_of(group, None)
    if isinstance(timeout, int | float | np.integer | np.floating) and 0 < timeout < math.inf:
        seconds = float(timeout)
    try:
        yield
    except Exception as error:
        refuse_gather(team, f"was given a bad argument: {describe(error)}")
        raise
    gather_flags(operation, team, False, seconds)
