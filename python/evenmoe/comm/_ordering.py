"""Keeps an object's calls in one order, whatever threads and streams they come from."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from evenmoe._torch.library import error_message
from evenmoe.comm._errors import mark_reported

RawStream = tuple[int, int]


class ExclusiveUse:
    """Threads that race would reach the ranks in different orders, so the second is refused."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.RLock()

    @contextmanager
    def acquire(self, operation: str) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            rule, got = "be used by one thread at a time", "a call during another thread's"
            raise mark_reported(ValueError(error_message(operation, self._name, rule, got)))
        try:
            yield
        finally:
            self._lock.release()


class StreamOrder:
    """A call on a new stream starts after all that is queued on those of the calls before."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ahead: dict[int, torch.cuda.Stream] = {}  # By handle.

    def current(self) -> RawStream:
        """The caller's stream."""
        if self._device.type == "cpu":
            return 0, torch.get_num_threads()
        handle = torch._C._cuda_getCurrentRawStream(self._device.index)
        if len(self._ahead) != 1 or handle not in self._ahead:
            self.move_to(torch.cuda.current_stream(self._device))
        return handle, 0

    def move_to(self, stream: torch.cuda.Stream) -> None:
        for handle, other in list(self._ahead.items()):
            # No dependency may cross the border of a graph capture.
            if handle != stream.cuda_stream and _is_capturing(other) == _is_capturing(stream):
                stream.wait_stream(other)
                self._ahead.pop(handle, None)
        self._ahead[stream.cuda_stream] = stream


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
