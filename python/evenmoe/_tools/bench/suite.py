"""What a suite is, and what it yields."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

import evenmoe
from evenmoe._tools.bench.timing import Budget
from evenmoe._tools.output import type_name
from evenmoe._torch import devices

OURS = "evenmoe"
BEST_PEER = "best peer"
_PEER_SLACK = 4  # Peers round at other places than the reference does, and more often.
_MAX_NOTE = 500


@dataclass(frozen=True)
class Result:
    status: str  # "ok", "wrong", "failed", or "skipped" for what a contender does not support.
    us: float | None = None
    note: str = ""

    @property
    def valid_us(self) -> float | None:
        return self.us if self.status == "ok" else None


@dataclass(frozen=True)
class Cell:
    group: str
    label: str
    floor_us: float | None
    results: dict[str, Result]  # The first is the one that the others are compared with.
    details: dict[str, object]
    format: str = ""  # Each has a geometric mean of its own.
    note: str = ""  # Printed once below the table, however many cells have it.

    def ratio(self, name: str) -> float | None:
        """How many times longer a contender takes than the first."""
        first, other = next(iter(self.results.values())).valid_us, self.results[name].valid_us
        return other / first if first and other else None


@dataclass
class Suite:
    """A grid of cells, by shape and number of tokens."""

    name: ClassVar[str]
    device: torch.device
    dtype: torch.dtype
    rows: Sequence[Any]
    tokens: Sequence[int]
    budget: Budget | None

    def __len__(self) -> int:
        return len(self.rows) * len(self.tokens)

    def prepare(self) -> dict[str, object]:
        """Does the work that cells share, and describes the setting."""
        return describe(self.name, self.device, self.dtype)

    def cells(self) -> Iterator[Cell]:
        for row in self.rows:
            yield from self.cells_of(row)

    def cells_of(self, row: Any) -> Iterator[Cell]:
        raise NotImplementedError

    def budget_for(self, tokens: int) -> Budget:
        return self.budget or Budget.for_cell(self.device, tokens)


def describe(suite: str, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    info = devices.info(device)
    gpu = {"sm": info.compute_capability, "sms": info.processors}
    return {
        "suite": suite,
        "device": info.name,
        **({"threads": torch.get_num_threads()} if device.type == "cpu" else gpu),
        "dtype": type_name(dtype),
        "evenmoe": evenmoe.__version__,
        "torch": str(torch.__version__),
    }


def status(correct: bool) -> str:
    return "ok" if correct else "wrong"


def slack(contender: str) -> int:
    """How many times evenmoe's tolerance it gets."""
    return 1 if contender.startswith(OURS) else _PEER_SLACK


def failure(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:_MAX_NOTE]


def attempt(measure: Callable[[str], tuple[bool, float, str]], name: str) -> Result:
    """``measure`` gives whether that contender is right, its seconds, and a note."""
    try:
        correct, seconds, note = measure(name)
    except (NotImplementedError, evenmoe.InapplicableError, torch.OutOfMemoryError) as error:
        return Result("skipped", note=str(error)[:_MAX_NOTE])
    except Exception as error:  # Whatever a peer does, the other columns still count.
        return Result("failed", note=failure(error))
    return Result(status(correct), seconds * 1e6, note)


def best_form(results: dict[str, Result]) -> Result:
    """The fastest that was right, or else the first. Its note also tells how the others fared."""
    best = min(results, key=lambda form: results[form].valid_us or math.inf)
    if len(results) == 1:
        return results[best]
    notes = [f"{best}: {results[best].note}"] + [
        f"{form}: {us:,.1f} us"
        if (us := result.valid_us)
        else f"{form} {result.status}: {result.note}"
        for form, result in results.items()
        if form != best
    ]
    return replace(results[best], note="; ".join(notes))


def with_best_peer(results: dict[str, Result]) -> dict[str, Result]:
    """If there are peers, adds the fastest that was right, with its name as the note."""
    peers = {name: result for name, result in results.items() if not name.startswith(OURS)}
    if not peers:
        return results
    times = [(us, name) for name, result in peers.items() if (us := result.valid_us)]
    best = Result("ok", *min(times)) if times else Result("skipped", note="no peer has a time")
    return results | {BEST_PEER: best}
