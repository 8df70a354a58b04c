"""Times calls in rotation: as replays of one CUDA graph on a GPU, directly on the CPU."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Call = Callable[[], Tensor]
_Output = TypeVar("_Output", bound=Tensor | tuple[Tensor, ...])

POWER_LIMITED_TOKENS = 4096
_MIN_SAMPLES = 5


class Budget(NamedTuple):
    """Seconds to warm up, and to time."""

    warm_up: float
    timed: float

    @staticmethod
    def for_cell(device: torch.device, tokens: int) -> "Budget":
        if device.type == "cpu":
            return Budget(0.2, 1.0)
        # Long matmuls slow down once the card reaches its power limit.
        return Budget(0.6, 1.7) if tokens >= POWER_LIMITED_TOKENS else Budget(0.05, 0.15)


def measure(
    calls: Sequence[Callable[[], _Output]], device: torch.device, budget: Budget
) -> tuple[float, list[_Output]]:
    """The median seconds of a call, and what each call returned the last time that it was timed."""
    return _replay(calls, budget) if device.type == "cuda" else eager(calls, device, budget)


def eager(
    calls: Sequence[Callable[[], _Output]], device: torch.device, budget: Budget
) -> tuple[float, list[_Output]]:
    """The same without a graph: from the call until the device has finished."""
    return _repeat(calls, budget, within=partial(_wait, device))


def host(
    calls: Sequence[Callable[[], _Output]], device: torch.device, budget: Budget
) -> tuple[float, list[_Output]]:
    """The same until the call returns. Waiting after each rotation keeps the queue from filling."""
    return _repeat(calls, budget, between=partial(_wait, device))


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _repeat(
    calls: Sequence[Callable[[], _Output]],
    budget: Budget,
    within: Callable[[], None] = lambda: None,
    between: Callable[[], None] = lambda: None,
) -> tuple[float, list[_Output]]:
    """``within`` is timed with each call; ``between`` runs before each rotation, and is not."""
    outputs: dict[int, _Output] = {}
    for seconds, least in ((budget.warm_up, 1), (budget.timed, max(_MIN_SAMPLES, len(calls)))):
        samples: list[float] = []
        end = time.perf_counter() + seconds
        while len(samples) < least or time.perf_counter() < end:
            index = len(samples) % len(calls)
            if index == 0:
                between()
            start = time.perf_counter()
            outputs[index] = calls[index]()
            within()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples), [outputs[index] for index in range(len(calls))]


def _replay(calls: Sequence[Callable[[], _Output]], budget: Budget) -> tuple[float, list[_Output]]:
    for call in calls:
        call()  # Compilation and tuning cannot be captured.
    _forbid_waits(calls[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call() for call in calls]

    estimate = min(_replay_seconds(graph, 3))
    for _ in range(math.ceil(budget.warm_up / estimate)):
        graph.replay()
    for output in outputs:
        for tensor in output if isinstance(output, tuple) else (output,):
            # What is checked must come from a timed replay.
            tensor.fill_(math.nan if tensor.is_floating_point() else -1)
    samples = _replay_seconds(graph, max(_MIN_SAMPLES, math.ceil(budget.timed / estimate)))
    return statistics.median(samples) / len(calls), outputs


def _forbid_waits(call: Callable[[], object]) -> None:
    """Fails early if the call waits for the GPU, since a failed capture can spoil later ones."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _replay_seconds(graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
    """Queues all the replays before waiting, so that the GPU never idles between them."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]
