"""Routings with a chosen imbalance: maxvio, the hottest expert's load over the mean, less 1."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_SIGMAS = 1e-5, 10.0
_MAX_STEPS = 60
_POPULARITY_SEED = 1234


class Routing(NamedTuple):
    ids: Tensor  # [ranks, tokens, top_k]
    sigma: float
    maxvio: float


def maxvio(ids: Tensor, experts: int) -> float:
    """Skipped picks do not count."""
    counts = (ids.flatten() + 1).bincount(minlength=2)[1:]
    return int(counts.max()) * experts / total - 1 if (total := int(counts.sum())) else 0.0


class Router:
    """Experts have popularity exp(N(0, sigma)), by which tokens pick without replacement."""

    def __init__(
        self, ranks: int, tokens: int, experts: int, top_k: int, device: torch.device
    ) -> None:
        def seeded(seed: int) -> torch.Generator:
            return torch.Generator().manual_seed(seed)

        self._top_k = top_k
        self._appeal = torch.randn(experts, generator=seeded(_POPULARITY_SEED)).to(device)
        # The largest sums with Gumbel noise are such a draw. Every sigma meets the same noise, so
        # the search is over a steady function.
        uniform = [torch.rand(tokens, experts, generator=seeded(rank)) for rank in range(ranks)]
        self._noise = torch.stack(uniform).to(device).log_().neg_().log_().neg_()

    def draw(self, sigma: float) -> Routing:
        ids = (self._noise + sigma * self._appeal).topk(self._top_k).indices.int()
        return Routing(ids, sigma, maxvio(ids, len(self._appeal)))

    def find(self, target: float) -> Routing:
        """Within 2% of this maxvio, or else the nearest that the shape allows."""
        (low, high), best = _SIGMAS, None
        for _ in range(_MAX_STEPS):
            routing = self.draw(math.sqrt(low * high))
            if best is None or abs(routing.maxvio - target) < abs(best.maxvio - target):
                best = routing
            if abs(best.maxvio - target) <= max(0.02 * target, 0.005) or math.isclose(low, high):
                break
            low, high = (routing.sigma, high) if routing.maxvio < target else (low, routing.sigma)
        assert best is not None
        return best
