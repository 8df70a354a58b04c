"""Ranks that are threads, with a device each, and the timing of what they do together."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from evenmoe import comm
from evenmoe._tools.bench.timing import Budget
from evenmoe.ep import Buffer, MoonEPCommPlan

Result = TypeVar("Result")

TIMEOUTS = {"cuda": 10.0, "cpu": 100.0}  # For a peer, which is only another thread.
_MIN_SAMPLES, _MAX_SAMPLES = 3, 100


class ThreadRanks:
    """A team with a buffer on each rank, for the length of a ``with`` block."""

    def __init__(
        self, devices: Sequence[torch.device], sizes: Sequence[int], **options: Any
    ) -> None:
        """``devices`` has one for each rank, and ``sizes`` are the buffer's S, H, K and E."""
        self.ranks, self.devices = len(devices), devices
        self.teams = comm.run_threads(lambda team: team, self.ranks, device=devices)
        tokens, hidden, top_k, experts = sizes
        options.setdefault("timeout", TIMEOUTS[devices[0].type])
        new = partial(Buffer, tokens, hidden, top_k, experts, self.ranks, **options)
        self.buffers = self.each(lambda rank: new(group=self.teams[rank], device=devices[rank]))

    @property
    def can_capture(self) -> bool:
        return self.devices[0].type == "cuda" and self.buffers[0].transport == "symmetric"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.each(lambda rank: self.buffers[rank].destroy())

    def each(self, function: Callable[[int], Result]) -> list[Result]:
        """Calls ``function(rank)`` on all ranks at once, and waits for their devices."""
        return comm.run_threads(lambda team: function(team.rank), self.ranks, device=self.devices)

    def check(self) -> None:
        """Raises if a wait has timed out, since the kernels after it do nothing."""
        self.each(lambda rank: self.buffers[rank].synchronize())


class Program:
    """One call on each of some ranks, to be timed until the slowest has finished.

    Where it can be captured, it is one graph a rank, of ``repeats`` calls. ``outputs`` holds the
    latest results.
    """

    def __init__(
        self,
        group: ThreadRanks,
        call: Callable[[int], Any],
        repeats: int = 1,
        ranks: Sequence[int] | None = None,
    ) -> None:
        self._group, self._call = group, call
        self._ranks = range(group.ranks) if ranks is None else ranks
        self.outputs: list[Any] = group.each(
            lambda rank: call(rank) if rank in self._ranks else None
        )
        self._repeats = 1
        if group.can_capture:
            torch.cuda.empty_cache()  # The graphs have pools of their own.
            self._repeats = repeats
            self._streams = group.each(lambda _: torch.cuda.current_stream())
            self._barriers = [
                _capture(buffer.barrier, stream)
                for buffer, stream in zip(group.buffers, self._streams, strict=True)
            ]
            self._graphs = {
                rank: _capture(partial(self._repeat, rank), self._streams[rank])
                for rank in self._ranks
            }
        self._estimate = min(self._run(2))
        group.check()

    def sample(self, seconds: float) -> list[float]:
        """Runs for about so long, and returns the seconds that a call took each time."""
        count = math.ceil(seconds / (self._estimate * self._repeats))
        return self._run(min(max(count, _MIN_SAMPLES), _MAX_SAMPLES))

    def _repeat(self, rank: int) -> None:
        for _ in range(self._repeats):
            self.outputs[rank] = None  # So that each call reuses the last one's memory.
            self.outputs[rank] = self._call(rank)

    def _run(self, count: int) -> list[float]:
        if self._group.can_capture:
            return self._replay(count)

        def run_rank(rank: int) -> list[tuple[float, float]]:
            spans = []
            for _ in range(count):
                self._group.buffers[rank].barrier()
                start = time.perf_counter()
                if rank in self._ranks:
                    self._repeat(rank)
                self._group.buffers[rank].synchronize()
                spans.append((start, time.perf_counter()))
            return spans

        # From the first start: with fewer cores than ranks, some start only when others are done.
        rounds = zip(*self._group.each(run_rank), strict=True)
        return [max(end for _, end in spans) - min(start for start, _ in spans) for spans in rounds]

    def _replay(self, count: int) -> list[float]:
        """The clocks start behind a barrier. The first round only lets the host get ahead."""
        for device in set(self._group.devices):
            torch.cuda.synchronize(device)
        rounds = []
        for _ in range(count + 1):
            spans = []
            for rank, stream in enumerate(self._streams):
                with torch.cuda.stream(stream):
                    self._barriers[rank].replay()
                    if rank in self._graphs:
                        start = stream.record_event(torch.cuda.Event(enable_timing=True))
                        self._graphs[rank].replay()
                        spans.append(
                            (start, stream.record_event(torch.cuda.Event(enable_timing=True)))
                        )
            rounds.append(spans)
        for stream in self._streams:
            stream.synchronize()
        slowest = [max(start.elapsed_time(end) for start, end in spans) for spans in rounds[1:]]
        return [milliseconds / 1e3 / self._repeats for milliseconds in slowest]


def _capture(call: Callable[[], None], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """Unlike torch.cuda.graph(), this does not empty the allocator's cache for every rank."""
    graph = torch.cuda.CUDAGraph()
    collecting = gc.isenabled()
    gc.disable()  # Freeing shared memory waits for the device, which would spoil the capture.
    try:
        with torch.cuda.stream(stream):  # Which also makes its device the current one.
            graph.capture_begin()
            try:
                call()
            finally:
                graph.capture_end()
    finally:
        if collecting:
            gc.enable()
    return graph


def compare(programs: Sequence[Program], budget: Budget) -> list[float]:
    """Each one's median seconds. They alternate, and so meet the same clocks."""
    rounds = 2
    for program in programs:
        program.sample(budget.warm_up)
    samples: list[list[float]] = [[] for _ in programs]
    for _ in range(rounds):
        for program, own in zip(programs, samples, strict=True):
            own += program.sample(budget.timed / rounds)
    return [statistics.median(own) for own in samples]


def scatter(parts: Iterable[Tensor], devices: Sequence[torch.device]) -> list[Tensor]:
    """Each rank's part on its device. One that is there already is not copied."""
    return [part.to(device) for part, device in zip(parts, devices, strict=True)]


def gather(parts: Iterable[Tensor], device: torch.device) -> Tensor:
    """The ranks' rows, one after another."""
    return torch.cat([part.to(device) for part in parts])


def real_rows(plan: MoonEPCommPlan) -> int:
    """That this rank computes, without padding."""
    return int(plan.cu_seqlens[-1] - plan.zero_fill_ranges[:, 1].sum())


def copied_experts(plan: MoonEPCommPlan) -> int:
    """Over all ranks."""
    return int((plan.experts_to_copy >= 0).sum())
