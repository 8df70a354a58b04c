"""The buffers' planner on the CPU, for ranks that are only described."""

from typing import NamedTuple

import torch
from torch import Tensor

from evenmoe import _core


class DryRun(NamedTuple):
    """What the planner decides. Tensors are by rank."""

    rows: Tensor
    padded_rows: Tensor
    groups: Tensor  # Those that have rows.
    experts_to_copy: Tensor  # [R, m]
    tokens: Tensor  # [R, R]: the rows that a dispatch moves, from and to.
    capacity: int  # A buffer's rows.

    def copies(self) -> Tensor:
        """[R, R]: from the owner, to the rank that computes."""
        ranks, local = self.experts_to_copy.shape
        rank, slot = (self.experts_to_copy >= 0).nonzero(as_tuple=True)
        owner = self.experts_to_copy[rank, slot] // local
        return (owner * ranks + rank).bincount(minlength=ranks * ranks).view(ranks, ranks)


def dry_run(
    ids: Tensor, experts: int, balance: str, padding: int, copy_cost: int, ranks_per_host: int = 1
) -> DryRun:
    """The plan that buffers would make for int32 [R, S, K] ids, if need be hierarchical ones."""
    ranks = len(ids)
    outputs = [ids.new_empty(ranks, width) for width in (3, experts // ranks, ranks)]
    options = experts, padding, copy_cost, balance, ranks_per_host
    capacity = _core.rehearse_plan(ids, *options, outputs)
    loads, experts_to_copy, tokens = outputs
    return DryRun(loads[:, 0], loads[:, 1], loads[:, 2], experts_to_copy, tokens, capacity)


def draw_ids(popularity: Tensor, tokens: int, top_k: int, seed: int) -> Tensor:
    """[tokens, K] picks without replacement, by each expert's popularity from 0 to 1."""
    ids = torch.empty(tokens, top_k, dtype=torch.int32)
    shares = (popularity * _core.max_popularity).long().clamp(min=1)
    _core.draw_routing(shares, seed, ids)
    return ids
