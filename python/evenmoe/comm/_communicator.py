"""Posts collectives. The core builds them all from sends and receives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._torch.argument_types import check_optional
from evenmoe._torch.library import check_type, error_message, mark_written
from evenmoe.comm._descriptors import Collective, PointToPoint, integers
from evenmoe.comm._ordering import ExclusiveUse, StreamOrder
from evenmoe.comm._teams import checked_together, resolve_device, team_of, timeout_of, watch_device


class Work:
    """A posted operation. It is false if this rank had nothing to send or receive."""

    def __init__(self, communicator: "Communicator") -> None:
        # The handle goes first: messages must be withdrawn before their tensors are freed.
        self._handle: _core.Work | None = None
        self._communicator = communicator
        self._number = 0

    def __bool__(self) -> bool:
        return bool(self._handle)

    def wait(self) -> None:
        """Blocks the host until this operation, and all posted before it, are over.

        Over NCCL an operation is ordered on the current stream, so later kernels need no wait.
        Elsewhere a reduction, or a broadcast of 256 KiB or more, does its second half in this call.
        """
        if not self._handle:
            return
        with self._communicator._use.acquire("wait"):
            self._handle.wait()
            held = self._communicator._held
            while held and next(iter(held)) <= self._number:
                del held[next(iter(held))]


class Communicator:
    """One rank's end of a group's collectives, for tensors on one device. Making it is collective.

    Ranks post what they share in the same order, with contiguous tensors of matching sizes and at
    most 4 axes, and leave those alone until the ``Work`` is over. Operations end in the order
    posted. Posting waits for no peer, unless it uses an earlier post's result or overwrites its
    input: except over NCCL, it then first waits for that one. A post on a new stream starts after
    the last stream's work. Autograd does not see posts, and CUDA graph capture refuses them. A
    refused post has posted nothing, so its peers go on waiting. Any thread may call, but a call
    during another thread's call or batch is refused.

    Args:
        group: A process group, a ``comm.Team``, or None for the default process group.
        device: By default the current GPU, or the CPU if there is none.
        timeout: Seconds that a wait for a peer may last; by default the group's own time-out. Calls
            then raise ``PeerTimeoutError``.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        device: torch.device | str | None = None,
        timeout: float | None = None,
    ) -> None:
        self._team = team = team_of(group, "Communicator")
        with checked_together("Communicator", group, timeout):
            check_optional("Communicator", float, timeout=timeout)
            self._device = device = resolve_device("Communicator", device)
        timeout = timeout_of(group, timeout, device)
        watch_device(group, device)
        self._core = _core.Communicator(team, device, timeout)
        self._use, self._streams = ExclusiveUse("the communicator"), StreamOrder(device)
        self._posted = 0
        self._held: dict[int, list[Tensor | None]] = {}  # What the link may still be using.
        self._batch: list[Tensor | None] | None = None

    @property
    def name(self) -> str:
        """The back end's: "gloo", "nccl" or "threads"."""
        return self._core.name

    @property
    def rank(self) -> int:
        """This rank, within the group."""
        return self._team.rank

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return self._team.size

    def __repr__(self) -> str:
        return f"Communicator({self.name}, rank={self.rank}, size={self.size}, {self._device})"

    def post(
        self,
        operation: Collective | PointToPoint,
        input: Tensor | None = None,
        output: Tensor | None = None,
    ) -> Work:
        """Starts an operation. On a rank outside its team this does nothing.

        Args:
            operation: What to do.
            input: What this rank sends. A tensor that it has no use for is ignored.
            output: What it receives. The two may overlap only if the smaller is exactly this
                rank's part of the larger.
        """
        if not isinstance(operation, Collective | PointToPoint):
            rule = "be a Collective or a PointToPoint"
            raise TypeError(error_message("post", "operation", rule, type(operation).__name__))
        source = None if input is None else _plain("post", "input", input)
        target = None if output is None else _plain("post", "output", output)
        with self._use.acquire("post"):
            work = self._post(operation, source, target)
        if output is not None:
            mark_written(output)
        return work

    def all_to_all(
        self,
        input: Tensor,
        output: Tensor,
        input_rows: Sequence[int],
        output_rows: Sequence[int],
        team: Sequence[int] | None = None,
    ) -> Work:
        """Sends member i the next ``input_rows[i]`` rows, and takes ``output_rows[i]`` from it.

        Rows are packed from the first. The team is by default all ranks.
        """
        name = "all_to_all"
        source, target = _plain(name, "input", input), _plain(name, "output", output)
        with self._use.acquire(name):
            handle = self._core.all_to_all(
                integers(name, "team", range(self.size) if team is None else team),
                *(source, integers(name, "input_rows", input_rows)),
                *(target, integers(name, "output_rows", output_rows)),
                self._streams.current(),
            )
            mark_written(output)
            return self._track(Work(self), handle, [source, target])

    def barrier(self) -> Work:
        """Posts an operation that is over once all ranks have posted it."""
        with self._use.acquire("barrier"):
            return self._track(Work(self), self._core.barrier(self._streams.current()), [])

    @contextmanager
    def coalescing(self) -> Iterator[Work]:
        """The posts inside start together at its end, under the one ``Work`` that it gives.

        Use it for sends and receives that would otherwise wait for each other, and for a rank's
        send to itself. No post may use another's result, and a collective's members all coalesce
        it alike. After an exception none starts.
        """
        with self._use.acquire("coalescing"):
            self._core.start_coalescing()
            work = Work(self)
            tensors: list[Tensor | None] = []
            self._batch = tensors
            try:
                yield work
            except BaseException:
                self._core.cancel_coalescing()
                raise
            finally:
                self._batch = None
            self._track(work, self._core.end_coalescing(self._streams.current()), tensors)

    def _post(
        self, operation: Collective | PointToPoint, source: Tensor | None, target: Tensor | None
    ) -> Work:
        workspace = None
        if isinstance(operation, PointToPoint):
            name, tensor = ("input", source) if operation.type == "send" else ("output", target)
            if tensor is None:
                raise ValueError(error_message("post", name, f"be given for {operation}", None))
            handle = self._core.transfer(operation._native(), tensor, self._streams.current())
        else:
            arguments = operation._native(), source, target
            size = self._core.workspace_bytes(*arguments)
            workspace = torch.empty(size, dtype=torch.uint8, device=self._device)
            handle = self._core.post(*arguments, workspace, self._streams.current())
        return self._track(Work(self), handle, [source, target, workspace])

    def _track(self, work: Work, handle: _core.Work, tensors: list[Tensor | None]) -> Work:
        self._posted += 1
        work._handle, work._number = handle, self._posted
        if self._batch is not None:
            self._batch += tensors
        elif handle and not self._core.stream_ordered:
            self._held[self._posted] = tensors
        return work


def _plain(operation: str, name: str, tensor: Tensor) -> Tensor:
    check_type(operation, name, tensor, Tensor)
    return tensor.detach()
