"""Triton kernels for the steps that Humming leaves to its host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PICKS_A_BLOCK = 256
_COLUMNS_A_BLOCK = 1024


def places_and_offsets(
    order: Tensor, owners: Tensor, picks: int, experts: int
) -> tuple[Tensor, Tensor]:
    """From the picks in sorted order and their experts: each pick's row, each expert's first."""
    places, offsets = order.new_empty(picks), order.new_empty(experts + 1)
    grid = (triton.cdiv(picks + 1, _PICKS_A_BLOCK),)
    _invert[grid](order, owners, places, offsets, picks, experts, _PICKS_A_BLOCK)
    return places, offsets


def weighted_sum(rows: Tensor, weights: Tensor, places: Tensor | None) -> Tensor:
    """Without ``places``, the rows are in the order of the picks."""
    (tokens, top_k), width = weights.shape, rows.shape[1]
    out = torch.empty(tokens, width, dtype=rows.dtype, device=rows.device)
    grid = (tokens * triton.cdiv(width, _COLUMNS_A_BLOCK),)
    _sum[grid](rows, weights, places, out, width, top_k, _COLUMNS_A_BLOCK)
    return out


@triton.jit(do_not_specialize=["picks", "experts"])
def _invert(
    order: tl.tensor,
    owners: tl.tensor,
    places: tl.tensor,
    offsets: tl.tensor,
    picks: tl.tensor,
    experts: tl.tensor,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(places + tl.load(order + row, mask=row < picks, other=0), row, mask=row < picks)
    owner = tl.load(owners + row, mask=row < picks, other=experts)
    previous = tl.load(owners + row - 1, mask=(row > 0) & (row <= picks), other=-1)
    # A row starts its own expert, and the empty ones before that.
    starts = tl.where(row <= picks, owner - previous, 0)
    back = tl.max(starts)
    while back > 0:
        back -= 1
        tl.store(offsets + owner - back, row, mask=back < starts)


@triton.jit
def _sum(
    rows: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    top_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (width + block - 1) // block
    token = tl.program_id(0) // blocks
    column = tl.program_id(0) % blocks * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for pick in tl.static_range(top_k):
        row = token * top_k + pick
        weight = tl.load(weights + row)
        if places is not None:
            row = tl.load(places + row)
        values = tl.load(rows + row.to(tl.int64) * width + column, mask=column < width, other=0.0)
        total += values.to(tl.float32) * weight
    result = total.to(out.dtype.element_ty)
    tl.store(out + token.to(tl.int64) * width + column, result, mask=column < width)
