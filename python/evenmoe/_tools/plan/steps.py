"""The steps to plan: cut from a trace, or drawn with a chosen skew."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from evenmoe._sharding import draw_ids
from evenmoe._tools.bench.skew import maxvio
from evenmoe._tools.bench.workload import Shape

MAX_PICKS = 2**28  # Of all ranks in one step.
_MAX_SIGMA = 100.0
_HALVINGS = 30
_MAX_DRAWS = 16


class Step(NamedTuple):
    layer: str
    number: int
    ids: Callable[[], Tensor]  # int32 [R, S, K], made on demand so that few exist at once.


class Steps(NamedTuple):
    tokens: int  # The most on a rank.
    steps: list[Step]
    notes: list[str]


def from_trace(layers: dict[str, Tensor], ranks: int, tokens: int | None, most: int) -> Steps:
    """Each rank takes a run of consecutive tokens, so sequences stay together."""
    lengths = [len(ids) for ids in layers.values()]
    share = tokens or -(-max(lengths) // ranks)
    check_size(ranks, share, next(iter(layers.values())).shape[1])
    if tokens is None:
        spread = [
            Step(name, 0, partial(_spread, ids, ranks, share)) for name, ids in layers.items()
        ]
        return Steps(share, spread, [])

    size, steps, notes = ranks * tokens, [], []
    for name, ids in layers.items():
        whole = max(len(ids) // size, 1)
        taken = min(whole, most)
        for index in (step * whole // taken for step in range(taken)):
            steps.append(Step(name, index, partial(_cut, ids[index * size :], ranks, tokens)))
    if min(lengths) < size:
        notes.append(
            f"A step takes {size:,} tokens, so the trace's {min(lengths):,} are repeated."
            " Their chance unevenness then counts as skew, which favours balancing."
        )
    if (used := min(max(lengths) // size, most) * size) and used < max(lengths):
        notes.append(f"The steps cover {used:,} of the trace's {max(lengths):,} tokens.")
    return Steps(tokens, steps, notes)


def from_skew(shape: Shape, skew: float, ranks: int, tokens: int, count: int) -> Steps:
    """Each step has hot experts of its own, since the result depends on where they live."""
    if skew > (most := shape.experts / shape.top_k - 1):
        rule = f"at most E / K - 1 = {most:.4g}, where every token picks the hottest expert"
        raise ValueError(f"expected --skew to be {rule}, got {skew:g}")
    check_size(ranks, tokens, shape.top_k)
    draw = partial(_draw, shape, skew, ranks, tokens)
    return Steps(tokens, [Step("skew", seed, partial(draw, seed)) for seed in range(count)], [])


def check_size(ranks: int, tokens: int, top_k: int) -> None:
    if ranks * tokens * top_k > MAX_PICKS:
        got = f"{ranks} ranks x {tokens:,} tokens x {top_k} (lower --tokens)"
        raise ValueError(f"expected a step to have at most {MAX_PICKS:,} picks, got {got}")


def _spread(ids: Tensor, ranks: int, tokens: int) -> Tensor:
    step = torch.full((ranks, tokens, ids.shape[1]), -1, dtype=torch.int32)
    for own, part in zip(step, ids.tensor_split(ranks), strict=True):
        own[: len(part)] = part
    return step


def _cut(ids: Tensor, ranks: int, tokens: int) -> Tensor:
    size = ranks * tokens
    return ids[:size].int().repeat(-(-size // len(ids)), 1)[:size].view(ranks, tokens, -1)


def _draw(shape: Shape, skew: float, ranks: int, tokens: int, seed: int) -> Tensor:
    """Within 2% of this maxvio, or else the nearest that a few draws find."""
    # The normal distribution's quantiles, shuffled: steps differ only in who is how popular.
    order = torch.randperm(shape.experts, generator=torch.Generator().manual_seed(seed))
    appeal = torch.special.ndtri((order.double() + 0.5) / shape.experts)
    aim, low, high = skew, -math.inf, math.inf
    best, least = torch.empty(0), math.inf
    for _ in range(_MAX_DRAWS):
        ids = draw_ids(_popularity(appeal, shape.top_k, aim), ranks * tokens, shape.top_k, seed)
        miss = maxvio(ids, shape.experts) - skew
        if abs(miss) < least:
            best, least = ids, abs(miss)
        if least <= max(0.02 * skew, 0.005) or (aim == 0 and miss > 0):
            break
        low, high = (low, aim) if miss > 0 else (aim, high)
        aim = max(aim - miss if low < aim - miss < high else (low + high) / 2, 0)
    return best.view(ranks, tokens, -1)


def _popularity(appeal: Tensor, top_k: int, skew: float) -> Tensor:
    """exp(sigma * appeal) over its largest, with the sigma at which to expect about this maxvio."""
    wanted = (1 + skew) * top_k / len(appeal)  # The share of tokens that pick the hottest expert.
    below = appeal - appeal.max()
    low, high = 0.0, _MAX_SIGMA
    for _ in range(_HALVINGS):
        sigma = (low + high) / 2
        # If the hottest is missed with chance q, one of w times its popularity is missed with about
        # q^w. Too many picks in all mean that the others are still too popular.
        picks = float((1 - max(1 - wanted, 1e-9) ** (sigma * below).exp()).sum())
        low, high = (sigma, high) if picks > top_k else (low, sigma)
    return (low * below).exp()
