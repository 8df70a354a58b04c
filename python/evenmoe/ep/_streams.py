"""Keeps a buffer's calls in order, on the caller's stream or beside it."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

RawStream = tuple[int, int]


class FinishedEvent:
    """What ``async_finish`` returns on the CPU, where the work is done before the call returns."""

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        """There is nothing to wait for."""

    def synchronize(self) -> None:
        """There is nothing to wait for."""


Event = torch.cuda.Event | FinishedEvent


class Streams:
    def __init__(self, device: torch.device, priority: int) -> None:
        self._device = device
        self._priority = priority
        self._side: torch.cuda.Stream | None = None
        self._unjoined: torch.cuda.Stream | None = None  # The side stream, while it may be ahead.

    def current(self) -> RawStream:
        """The caller's stream, ordered after the side stream's work."""
        if self._device.type == "cpu":
            return 0, torch.get_num_threads()
        if self._unjoined is not None:
            current = torch.cuda.current_stream(self._device)
            # No dependency may cross the border of a graph capture.
            if _is_capturing(current) == _is_capturing(self._unjoined):
                current.wait_stream(self._unjoined)
                self._unjoined = None
        return torch._C._cuda_getCurrentRawStream(self._device.index), 0

    def run(
        self, work: Callable[[RawStream], None], tensors: Iterable[Tensor | None], beside: bool
    ) -> Event | None:
        """Beside the caller's stream, the work still follows all that is queued there."""
        if not beside or self._device.type == "cpu":
            work(self.current())
            return FinishedEvent() if beside else None
        if self._side is None:
            self._side = torch.cuda.Stream(self._device, self._priority)
        side = self._unjoined = self._side
        side.wait_stream(torch.cuda.current_stream(self._device))
        work((side.cuda_stream, 0))
        for tensor in tensors:
            if tensor is not None:
                tensor.record_stream(side)
        event: torch.cuda.Event = side.record_event()
        return event


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
