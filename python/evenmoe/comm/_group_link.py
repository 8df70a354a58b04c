"""The core's links over a process group. All that they do is send and receive bytes."""

import itertools
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from evenmoe._library import complaint

Message = tuple[bool, int, int, Any]  # Whether it is sent, the peer, the tag and a capsule.

_FIRST_TAG = 1 << 14  # Above those that programs pick by hand.
_TAGS_PER_LINK = 2
_SHORTEST_WAIT = 1e-3  # A shorter one rounds to 0, which means the group's own time-out.

_imported: Callable[[Any], torch.Tensor] = torch._C._from_dlpack


class HostLink:
    """Over Gloo, or any other back end for CPU tensors."""

    on_gpu = False

    def __init__(self, group: Any, name: str, number: int) -> None:
        self.name = name
        self._group = group
        self._tags = _FIRST_TAG + _TAGS_PER_LINK * number
        self._writer = ThreadPoolExecutor(1, "evenmoe-link")

    def post(self, messages: list[Message], _stream: int) -> Callable[[float], None]:
        # Gloo's reader spins while a writer holds the connection, and on waking it preempts a
        # thread that has been computing. So one that has slept does the writing, as in PyTorch.
        try:
            started = self._writer.submit(self._start, messages)
        except RuntimeError:  # The interpreter is exiting.
            works = self._start(messages)
        else:
            works = started.result()

        def wait(timeout: float) -> None:
            deadline = time.monotonic() + timeout
            for peer, work in reversed(works):
                try:
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), _SHORTEST_WAIT)))
                except RuntimeError as error:
                    if time.monotonic() < deadline - _SHORTEST_WAIT:
                        raise _lost(peer, error) from None
                    raise TimeoutError(f"rank {peer} did not arrive within {timeout:g} s") from None

        return wait

    def _start(self, messages: list[Message]) -> list[tuple[int, Any]]:
        """Sends go first, so that nothing arrives while they are written."""
        works = []
        for sends, peer, tag, capsule in sorted(messages, key=lambda message: not message[0]):
            start = self._group.send if sends else self._group.recv
            try:
                works.append((peer, start([_imported(capsule)], peer, tag and self._tags + tag)))
            except RuntimeError as error:
                raise _lost(peer, error) from None
        return works


def _lost(peer: int, error: RuntimeError) -> TimeoutError:
    reason = str(error).partition("\n")[0].partition(". ")[0]
    return TimeoutError(f"rank {peer} has gone, or given up: {reason}")


class NcclLink:
    name = "nccl"
    on_gpu = True

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device

    def post(self, messages: list[Message], stream: int) -> None:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream(stream)):
            batch = [
                distributed.P2POp(
                    distributed.isend if sends else distributed.irecv,
                    _imported(capsule),
                    group=self._group,
                    group_peer=peer,
                )
                for sends, peer, _, capsule in messages
            ]
            for work in distributed.batch_isend_irecv(batch):
                work.wait()  # It is the stream that waits.

    def abort(self) -> None:
        self._group._get_backend(self._device).abort()

    def _stream(self, handle: int) -> torch.cuda.Stream:
        current = torch.cuda.current_stream(self._device)
        if handle == current.cuda_stream:
            return current
        if handle == 0:
            return torch.cuda.default_stream(self._device)
        return torch.cuda.ExternalStream(handle, self._device)


def connector(group: Any) -> Callable[[str, int], HostLink | NcclLink]:
    """What a team calls for a new link. It does not keep the group alive."""
    reference, numbers = weakref.ref(group), itertools.count()

    def connect(device_type: str, index: int) -> HostLink | NcclLink:
        alive = reference()
        if alive is None:
            raise ValueError(complaint("Communicator", "group", "exist", "a destroyed one"))
        config = distributed.get_backend_config(alive)
        backends = dict(entry.split(":") for entry in config.split(","))
        if device_type == "cuda" and backends.get("cuda") == "nccl":
            return NcclLink(alive, torch.device("cuda", index))
        if "cpu" not in backends:
            rule = f"have a back end for {device_type} tensors"
            raise ValueError(complaint("Communicator", "group", rule, config))
        return HostLink(alive, backends["cpu"], next(numbers))

    return connect
