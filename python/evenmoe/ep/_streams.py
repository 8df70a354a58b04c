"""Keeps a buffer's calls in order, on the caller's stream or beside it."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from evenmoe.comm._ordering import RawStream, StreamOrder


class FinishedEvent:
    """What ``async_finish`` returns on the CPU, where the work is done before the call returns."""

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        """There is nothing to wait for."""

    def synchronize(self) -> None:
        """There is nothing to wait for."""


Event = torch.cuda.Event | FinishedEvent


class Streams(StreamOrder):
    def __init__(self, device: torch.device, priority: int) -> None:
        super().__init__(device)
        self._priority = priority
        self._side: torch.cuda.Stream | None = None

    def run(
        self, work: Callable[[RawStream], None], tensors: Iterable[Tensor | None], beside: bool
    ) -> Event | None:
        """Beside the caller's stream, the work still follows all that is queued there."""
        if not beside or self._device.type == "cpu":
            work(self.current())
            return FinishedEvent() if beside else None
        if self._side is None:
            self._side = torch.cuda.Stream(self._device, self._priority)
        side = self._side
        side.wait_stream(torch.cuda.current_stream(self._device))
        self.move_to(side)
        work((side.cuda_stream, 0))
        for tensor in tensors:
            if tensor is not None:
                tensor.record_stream(side)
        event: torch.cuda.Event = side.record_event()
        return event
