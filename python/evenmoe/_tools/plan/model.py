"""From one step's plan to its bytes and seconds. docs/planning.md states the model."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from evenmoe._sharding import DryRun
from evenmoe._tools.bench.workload import Shape
from evenmoe._torch.limits import MAX_ROWS

BALANCES = ("off", "exact", "auto")
PHASES = ("multiply", "tokens", "copies")
_GRADIENT_BYTES = 4  # A replica's gradient returns in fp32.


class Passes(NamedTuple):
    """How often a step does each thing."""

    multiplies: int
    dispatches: int  # Of tokens alone.
    prefetches: int  # Dispatches that also carry the copies.
    combines: int
    reductions: int


# Backward dispatches the output's gradient with the copies, then x again.
_FORWARD, _TRAINING = Passes(1, 0, 1, 1, 0), Passes(3, 1, 2, 2, 1)


@dataclass(frozen=True)
class Model:
    """Speeds are one rank's, each second, and a link's hold in each direction."""

    shape: Shape
    element_bytes: int
    training: bool
    token_padding: int
    ranks_per_node: int
    flops: float
    memory_speed: float
    intra_speed: float
    inter_speed: float
    hierarchical: bool = False

    def ranks_per_host(self, ranks: int) -> int:
        """As a buffer counts them: 1 unless it exchanges in two levels."""
        in_two_levels = self.hierarchical and ranks > self.ranks_per_node
        return math.gcd(ranks, self.ranks_per_node) if in_two_levels else 1

    def copy_cost(self, ranks: int) -> int:
        """The rows that a rank multiplies while the slowest link in use moves one expert."""
        speeds = [self.intra_speed] if self.ranks_per_node > 1 else []
        speeds += [self.inter_speed] if ranks > self.ranks_per_node or not speeds else []
        passes = self._passes
        moved = passes.prefetches * self._expert_bytes + passes.reductions * self._gradient_bytes
        rows = moved / min(speeds) / (passes.multiplies * self._row_seconds)
        return round(min(rows, MAX_ROWS))

    def figures(self, plan: DryRun) -> dict[str, float]:
        """One step's loads, bytes over all links, and seconds."""
        passes, copies = self._passes, plan.copies().double()
        tokens = plan.tokens.double() * (self.shape.hidden * self.element_bytes)
        weights, gradients = copies * self._expert_bytes, copies * self._gradient_bytes
        exchanges = passes.dispatches + passes.prefetches + passes.combines

        # What returns meets the same links in the other direction, so it takes as long.
        token_seconds = self._seconds(tokens)
        copy_seconds = passes.prefetches * (self._seconds(tokens + weights) - token_seconds)
        multiply = max(
            int(plan.padded_rows.max()) * self._row_seconds,
            int(plan.groups.max()) * self._expert_bytes / self.memory_speed,
        )
        seconds = {
            "multiply": passes.multiplies * multiply,
            "tokens": exchanges * token_seconds,
            "copies": copy_seconds + passes.reductions * self._seconds(gradients),
        }
        moved = {
            "token": exchanges * tokens,
            "copy": passes.prefetches * weights + passes.reductions * gradients,
        }
        links = dict(zip(("intra", "inter"), self._links(len(tokens)), strict=True))
        return {
            "least_rows": int(plan.rows.min()),
            "most_rows": int(plan.rows.max()),
            "most_padded_rows": int(plan.padded_rows.max()),
            "copies": int(copies.sum()),
            **{
                f"{link}_{kind}_bytes": float(amounts[pairs].sum())
                for link, pairs in links.items()
                for kind, amounts in moved.items()
            },
            **{f"{phase}_seconds": seconds[phase] for phase in PHASES},
            "seconds": sum(seconds.values()),
        }

    @property
    def _passes(self) -> Passes:
        return _TRAINING if self.training else _FORWARD

    @property
    def _expert_bytes(self) -> int:
        return 3 * self.shape.hidden * self.shape.inner * self.element_bytes

    @property
    def _gradient_bytes(self) -> int:
        return 3 * self.shape.hidden * self.shape.inner * _GRADIENT_BYTES

    @property
    def _row_seconds(self) -> float:
        return 6 * self.shape.hidden * self.shape.inner / self.flops

    def _links(self, ranks: int) -> tuple[Tensor, Tensor]:
        """[R, R] masks of the pairs of different ranks within a node, and between nodes."""
        node = torch.arange(ranks) // self.ranks_per_node
        together = node[:, None] == node
        return together & ~torch.eye(ranks, dtype=torch.bool), ~together

    def _seconds(self, amounts: Tensor) -> float:
        """For [R, R] bytes: those of the busiest link in its busier direction."""
        speeds = self.intra_speed, self.inter_speed
        seconds = [
            max(float((amounts * pairs).sum(axis).max()) for axis in (0, 1)) / speed
            for pairs, speed in zip(self._links(len(amounts)), speeds, strict=True)
        ]
        # In two levels, a node's links start when the network has finished.
        return sum(seconds) if self.ranks_per_host(len(amounts)) > 1 else max(seconds)
