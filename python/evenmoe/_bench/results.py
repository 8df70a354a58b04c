"""What a suite is, and what it yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol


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
    floor_us: float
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
