"""Runs ranks as threads of this process, each on its device or on a share of it."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch

from evenmoe import _core
from evenmoe._torch.errors import PeerTimeoutError
from evenmoe.comm._errors import describe, is_remote

Result = TypeVar("Result")


def widen_queues() -> None:
    """Streams that share a hardware queue run in turn, so a waiting kernel could block its peer.

    CUDA reads this when it starts.
    """
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def streams(devices: Sequence[torch.device]) -> list[torch.cuda.Stream]:
    """Each rank's lasting stream. Ranks that name the same GPU get partitions of it."""
    handles = {
        device: iter(_core.partition_gpu(device.index, ranks))
        for device, ranks in Counter(devices).items()
    }
    return [torch.cuda.ExternalStream(next(handles[device]), device) for device in devices]


def run(
    function: Callable[[int], Result], teams: Sequence[_core.Team], devices: Sequence[torch.device]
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
        teams[rank].board.leave("left the team: its function has returned", False)

    def fail(rank: int, error: BaseException) -> None:
        error.add_note(f"(on rank {rank} of {len(teams)})")
        errors.append(error)
        teams[rank].board.leave(f"left the team: it raised {describe(error)}", True)

    with (_gpu_shares if devices[0].type == "cuda" else _cpu_shares)(devices) as shares:
        threads = [
            threading.Thread(target=work, args=(rank, share), name=f"evenmoe-rank-{rank}")
            for rank, share in enumerate(shares)
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException as error:
            for team in teams:
                team.board.leave(f"left the team: its caller raised {describe(error)}", True)
            raise
    if errors:
        # A time-out is usually a symptom of another rank's error.
        errors.sort(key=lambda error: (isinstance(error, PeerTimeoutError), is_remote(error)))
        try:
            raise errors[0]
        finally:
            errors.clear()  # Or a cycle through the tracebacks would keep the ranks' memory.
    for team in teams:
        team.board.rejoin()
    return [results[rank] for rank in range(len(teams))]


@contextmanager
def _cpu_shares(devices: Sequence[torch.device]) -> Iterator[list[AbstractContextManager[None]]]:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // len(devices)))  # New threads start with this.
    try:
        yield [nullcontext()] * len(devices)
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _gpu_shares(devices: Sequence[torch.device]) -> Iterator[list[AbstractContextManager[None]]]:
    # Every rank waits for every GPU, since it may read memory that the caller filled on another.
    ready = [torch.cuda.current_stream(device).record_event() for device in set(devices)]

    @contextmanager
    def share(stream: torch.cuda.Stream) -> Iterator[None]:
        torch.cuda.set_device(stream.device)
        for event in ready:
            stream.wait_event(event)  # This also gives the new thread its context.
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()

    yield [share(stream) for stream in streams(devices)]
