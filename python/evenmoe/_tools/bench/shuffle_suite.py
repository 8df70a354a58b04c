"""The shuffles beside a plain copy of the same rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from evenmoe import ops
from evenmoe._tools.bench import timing
from evenmoe._tools.bench.results import OURS, Cell, Result, setting
from evenmoe._tools.bench.workload import Shape

_BUDGET = timing.Budget(0.05, 0.15)
# Calls take inputs in turn, so that none finds its own in a cache, unless they are tiny.
_ROTATED_BYTES = {"cuda": 1 << 29, "cpu": 1 << 26}
_MAX_INPUTS = 32


@dataclass(frozen=True)
class ShuffleSuite:
    device: torch.device
    dtype: torch.dtype
    shapes: list[Shape]
    tokens: list[int]
    ranks: int
    budget: timing.Budget | None = None

    def __len__(self) -> int:
        return 2 * len(self.shapes) * len(self.tokens)

    def prepare(self) -> dict[str, object]:
        return setting("shuffle", self.device, self.dtype) | {"ranks": self.ranks}

    def cells(self) -> Iterator[Cell]:
        for shape in self.shapes:
            for tokens in self.tokens:
                torch.manual_seed(0)
                yield from self._both_ways(shape, tokens)

    def _both_ways(self, shape: Shape, tokens: int) -> Iterator[Cell]:
        chunks = torch.randint(self.ranks * shape.experts, (tokens,)).sort().values.to(self.device)
        counts = chunks.bincount(minlength=self.ranks * shape.experts).view(self.ranks, -1).int()
        order = (chunks % shape.experts).argsort(stable=True)
        size = tokens * shape.hidden * self.dtype.itemsize
        inputs = [
            torch.randn(tokens, shape.hidden, dtype=self.dtype, device=self.device)
            for _ in range(min(_ROTATED_BYTES[self.device.type] // size + 1, _MAX_INPUTS))
        ]
        copy = self._time(Tensor.clone, inputs, torch.arange(tokens, device=self.device))
        copy_us = copy.us or 0.0
        directions: dict[str, tuple[Callable[[Tensor], Tensor], Tensor]] = {
            "combine": (lambda rows: ops.combine_shuffling(rows, counts)[0], order),
            "split": (lambda rows: ops.split_shuffling(rows, counts), order.argsort()),
        }
        for name, (shuffle, sources) in directions.items():
            results = {OURS: self._time(shuffle, inputs, sources), "copy": copy}
            details: dict[str, object] = {"width": shape.hidden, "experts": shape.experts}
            yield Cell(f"{shape.name} {name}", f"T={tokens}", copy_us, results, details)

    def _time(
        self, move: Callable[[Tensor], Tensor], inputs: list[Tensor], sources: Tensor
    ) -> Result:
        """``sources`` has the input row that each output row must equal."""
        calls = [partial(move, rows) for rows in inputs]
        seconds, outputs = timing.measure(calls, self.device, self.budget or _BUDGET)
        if all(torch.equal(out, rows[sources]) for out, rows in zip(outputs, inputs, strict=True)):
            return Result("ok", seconds * 1e6)
        return Result("wrong", seconds * 1e6, "rows are out of place")
