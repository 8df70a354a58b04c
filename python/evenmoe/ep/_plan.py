"""A plan: where one routing sends each pick."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class PlanSizes(NamedTuple):
    N: int
    R: int
    E: int
    B: int
    NvS: int
    K: int
    groups: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """In the order of the core's Plan."""
        return {
            "dst": (self.N,),
            "cu_seqlens": (self.groups,),
            "experts_to_copy": (self.R, self.B),
            "zero_fill_ranges": (self.groups, 2),
            "remote_stats": (2,),
            "dup_groups": (self.NvS, 3),
            "dup_loffs": (self.NvS,),
            "dup_counts": (2,),
        }


class _Numbered:
    """The core's number for a plan. It is no field, so an edited copy of a plan has none."""

    __slots__ = ("_number",)


@dataclass(frozen=True, slots=True, eq=False)
class MoonEPCommPlan(_Numbered):
    """Where one routing sends each pick. It stays valid through later calls on the buffer.

    A rank's rows form E + B groups: group e is expert e, and group E + b is slot b. A buffer with
    ``local_groups`` lists only E / R + B of them: the rank's own experts, and then its slots. All
    tensors are int32.

    Attributes:
        dst: ``[N]``: ``v = rank * NvS + row``. A pick that follows another of its token to the same
            rank holds ``-v - 1``, and a skipped or absent one ``-2**31``.
        experts_to_copy: ``[R, B]``: the expert in each slot, or -1.
        zero_fill_ranges: ``[groups, 2]``: each group's first padding row and count, or (0, 0).
        remote_stats: Foreign experts computed here; slots anywhere that hold this rank's experts.
        N: ``S * K``.
        R: Ranks.
        E: Experts.
        B: Slots on a rank.
        NvS: Rows on a rank.
        K: Picks a token.
        dup_groups: ``[NvS, 3]``: a row that has duplicates, and their start and count in dup_loffs.
            Its last integer, which no group needs, tells the ranks that they pass the same plan.
        dup_loffs: ``[NvS]``: the rows that duplicate another.
        dup_counts: The used lengths of those two.
        cu_seqlens: ``[groups]``: each group's padded end.
        tokens: This rank's, from 0 to S.
    """

    dst: Tensor
    experts_to_copy: Tensor
    zero_fill_ranges: Tensor
    remote_stats: Tensor
    N: int
    R: int
    E: int
    B: int
    NvS: int
    K: int
    dup_groups: Tensor
    dup_loffs: Tensor
    dup_counts: Tensor
    cu_seqlens: Tensor
    tokens: int

    def clone(self) -> "MoonEPCommPlan":
        """A copy that shares no memory with this plan."""
        copy = empty_plan(sizes_of(self), self.tokens, self.dst.device)
        torch._foreach_copy_(tensors_of(copy), tensors_of(self))
        set_number(copy, getattr(self, "_number", 0))
        return copy


def empty_plan(sizes: PlanSizes, tokens: int, device: torch.device) -> MoonEPCommPlan:
    """Its tensors share one allocation, and each starts on a multiple of 16 bytes."""
    shapes = sizes.shapes()
    lengths = [(math.prod(shape) + 3) // 4 * 4 for shape in shapes.values()]
    memory = torch.empty(sum(lengths), dtype=torch.int32, device=device)
    tensors: dict[str, Any] = {}
    start = 0
    for (name, shape), length in zip(shapes.items(), lengths, strict=True):
        tensors[name] = memory.as_strided(shape, (*shape[1:], 1), start)
        start += length
    fields = sizes._asdict()
    del fields["groups"]
    return MoonEPCommPlan(**tensors, **fields, tokens=tokens)


def set_number(plan: MoonEPCommPlan, number: int) -> None:
    object.__setattr__(plan, "_number", number)


def sizes_of(plan: MoonEPCommPlan) -> PlanSizes:
    return PlanSizes(plan.N, plan.R, plan.E, plan.B, plan.NvS, plan.K, plan.cu_seqlens.numel())


def tensors_of(plan: MoonEPCommPlan) -> list[Tensor]:
    return [getattr(plan, name) for name in sizes_of(plan).shapes()]


def core_plan(plan: MoonEPCommPlan) -> tuple[int, int, list[Tensor]]:
    return plan.tokens, getattr(plan, "_number", 0), tensors_of(plan)
