"""What a suite is, and what it yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch

from evenmoe import _core
from evenmoe._torch import devices

OURS = "evenmoe"
BEST_PEER = "best peer"
_LONGEST_NOTE = 500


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


class Suite(Protocol):
    def __len__(self) -> int: ...

    def prepare(self) -> dict[str, object]:
        """Does the work that cells share, and describes the setting."""

    def cells(self) -> Iterator[Cell]: ...


def setting(suite: str, device: torch.device, dtype: torch.dtype) -> dict[str, object]:
    return {
        "suite": suite,
        "device": devices.info(device).name,
        **({"threads": torch.get_num_threads()} if device.type == "cpu" else {}),
        "dtype": str(dtype).removeprefix("torch."),
        "evenmoe": _core.version,
        "torch": str(torch.__version__),
    }


def attempt(measure: Callable[[], Result]) -> Result:
    try:
        return measure()
    except (NotImplementedError, _core.InapplicableError) as error:
        return Result("skipped", note=str(error)[:_LONGEST_NOTE])
    except Exception as error:  # Whatever a peer does, the other columns still count.
        return Result("failed", note=f"{type(error).__name__}: {error}"[:_LONGEST_NOTE])


def with_best_peer(results: dict[str, Result]) -> dict[str, Result]:
    """If there are peers, adds the fastest that was right, with its name as the note."""
    peers = {name: result for name, result in results.items() if not name.startswith(OURS)}
    if not peers:
        return results
    times = [(us, name) for name, result in peers.items() if (us := result.valid_us)]
    best = Result("ok", *min(times)) if times else Result("skipped", note="no peer has a time")
    return results | {BEST_PEER: best}
