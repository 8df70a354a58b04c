"""Runs ranks as threads of this process, on shares of one device."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch

from evenmoe import _core

Result = TypeVar("Result")


def widen_queues() -> None:
    """Streams that share a hardware queue run in turn, so a waiting kernel could block its peer.

    CUDA reads this when it starts.
    """
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def partitions(device: torch.device, parts: int) -> list[torch.cuda.Stream]:
    handles = _core.partition_gpu(device.index, parts)
    return [torch.cuda.ExternalStream(handle, device) for handle in handles]


def run(
    function: Callable[[int], Result], teams: Sequence[_core.Team], device: torch.device
) -> list[Result]:
    """Calls ``function(rank)`` on a thread for each of a thread team's handles."""
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    grad = torch.is_grad_enabled()

    def work(rank: int, share: AbstractContextManager[None]) -> None:
        try:
            # Autograd's one thread a GPU would run the ranks' backward passes in turn.
            with (
                share,
                torch.set_grad_enabled(grad),
                torch.autograd.set_multithreading_enabled(False),
            ):
                try:
                    results[rank] = function(rank)
                except BaseException as error:
                    fail(rank, error)  # Before the wait for the stream, which may need the peers.
        except BaseException as error:
            fail(rank, error)

    def fail(rank: int, error: BaseException) -> None:
        error.add_note(f"(on rank {rank} of {len(teams)})")
        errors.append(error)
        teams[rank].leave()

    with (_gpu_shares if device.type == "cuda" else _cpu_shares)(device, len(teams)) as shares:
        threads = [
            threading.Thread(target=work, args=(rank, share), name=f"evenmoe-rank-{rank}")
            for rank, share in enumerate(shares)
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException:
            for team in teams:
                team.leave()
            raise
    if errors:
        # A time-out is usually the echo of another rank's error.
        errors.sort(key=lambda error: isinstance(error, _core.PeerTimeoutError))
        try:
            raise errors[0]
        finally:
            errors.clear()  # Or a cycle through the tracebacks would keep the ranks' memory.
    return [results[rank] for rank in range(len(teams))]


@contextmanager
def _cpu_shares(_: torch.device, ranks: int) -> Iterator[list[AbstractContextManager[None]]]:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // ranks))  # New threads start with this.
    try:
        yield [nullcontext()] * ranks
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _gpu_shares(device: torch.device, ranks: int) -> Iterator[list[AbstractContextManager[None]]]:
    ready = torch.cuda.current_stream(device).record_event()

    @contextmanager
    def share(stream: torch.cuda.Stream) -> Iterator[None]:
        torch.cuda.set_device(device)
        stream.wait_event(ready)  # This also gives the new thread its context.
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()

    yield [share(stream) for stream in partitions(device, ranks)]
