"""Reorders the rows that an all-to-all brings, and back."""

from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._ops.differentiable import Op, define_differentiable, new_like
from evenmoe._torch.argument_types import check_optional, check_types
from evenmoe._torch.autograd import refuse_tangents, wants_gradient
from evenmoe._torch.library import check_type, error_message, stream_of
from evenmoe._torch.limits import MAX_ROWS, check_limit

_COMBINE = "combine_shuffling"
_SPLIT = "split_shuffling"
# Others reach the core as bytes.
_CORE_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.uint8)
_MAX_ROW_BYTES = 2**31 - 1


def combine_shuffling(
    tokens: Tensor,
    token_counts: Tensor,
    expert_start: int | None = None,
    expert_end: int | None = None,
    is_padded: bool = False,
) -> tuple[Tensor, Tensor]:
    """Reorders rows that lie by rank and then expert, so that they lie by expert and then rank.

    After an all-to-all, rows are ordered by the rank that sent them, and a grouped matmul needs
    them by expert. This behaves as FBGEMM's function of the same name. Rows are copied bit for bit
    and keep their order within a rank's rows for an expert. No count can cause an access out of
    bounds.

    Args:
        tokens: ``[T, D]``, of any type. The result is differentiable in it.
        token_counts: ``[P, E]``, int32 or int64: the rows that each rank has for each expert. A
            negative count is 0, and rows that would pass T, or their padded rank's, are left out.
        expert_start: The first expert whose rows are taken; 0 by default.
        expert_end: The expert after the last; E by default.
        is_padded: Rank p's rows start at ``p * T / P``, not where those before them end. P must
            then divide T.

    Returns:
        The rows, ``[T, D]``, packed from row 0 and unspecified after that; and the number of rows
        moved for each expert in range, followed by their sum, of the counts' type.
    """
    start, end = _expert_range(_COMBINE, tokens, token_counts, expert_start, expert_end)
    check_types(_COMBINE, bool, is_padded=is_padded)
    refuse_tangents(_COMBINE, tokens)
    op = _combine_training_op if wants_gradient(tokens) else _combine_op
    out, totals = op(tokens, token_counts, start, end, is_padded, False)
    return out, totals


def split_shuffling(
    tokens: Tensor,
    token_counts: Tensor,
    expert_start: int | None = None,
    expert_end: int | None = None,
    is_padded: bool = False,
    init_with_zeros: bool = False,
) -> Tensor:
    """Puts rows back where ``combine_shuffling``, with the same arguments, takes them from.

    Args:
        tokens: ``[T, D]``, by expert and then rank. The result is differentiable in it.
        token_counts: As for ``combine_shuffling``.
        expert_start: As for ``combine_shuffling``.
        expert_end: As for ``combine_shuffling``.
        is_padded: As for ``combine_shuffling``.
        init_with_zeros: Whether the result's other rows are zeros. Otherwise they are unspecified.

    Returns:
        ``[T, D]``, by rank and then expert.
    """
    start, end = _expert_range(_SPLIT, tokens, token_counts, expert_start, expert_end)
    check_types(_SPLIT, bool, is_padded=is_padded, init_with_zeros=init_with_zeros)
    refuse_tangents(_SPLIT, tokens)
    op = _split_training_op if wants_gradient(tokens) else _split_op
    out: Tensor = op(tokens, token_counts, start, end, is_padded, init_with_zeros)
    return out


def _expert_range(
    operation: str, tokens: Tensor, counts: Tensor, start: int | None, end: int | None
) -> tuple[int, int]:
    check_type(operation, "tokens", tokens, Tensor)
    check_type(operation, "token_counts", counts, Tensor)
    check_optional(operation, int, expert_start=start, expert_end=end)
    if tokens.dim() != 2:
        raise ValueError(
            error_message(operation, "tokens", "have shape [T, D]", list(tokens.shape))
        )
    if counts.dim() != 2 or counts.numel() == 0:
        rule = "have shape [P, E], and not be empty"
        raise ValueError(error_message(operation, "token_counts", rule, list(counts.shape)))
    experts = counts.shape[1]
    start, end = 0 if start is None else start, experts if end is None else end
    if not 0 <= start <= experts:
        raise ValueError(error_message(operation, "expert_start", f"be from 0 to {experts}", start))
    if not start <= end <= experts:
        raise ValueError(
            error_message(operation, "expert_end", f"be from {start} to {experts}", end)
        )
    return start, end


def _for_core(rows: Tensor) -> Tensor:
    if rows.dtype in _CORE_TYPES:
        return rows
    # The stride of an axis of length 1 may be anything, but view() wants it in order.
    return rows.as_strided(rows.shape, (rows.shape[1], 1)).view(torch.uint8)


def _check_limits(operation: str, tokens: Tensor, counts: Tensor) -> None:
    """Before anything is allocated."""
    rows, width = tokens.shape
    check_limit(operation, "the number of rows in tokens", rows, MAX_ROWS)
    check_limit(operation, "the width of tokens", width, _MAX_ROW_BYTES // tokens.itemsize)
    _core.shuffle_workspace_bytes(*counts.shape)  # It knows the limits of the counts.


def _move(
    tokens: Tensor, counts: Tensor, out: Tensor, totals: Tensor | None, settings: Any
) -> None:
    tokens = _for_core(tokens.contiguous())
    _core.shuffle(tokens, counts, _for_core(out), totals, settings, stream_of(tokens))


def _allocate_combined(
    tokens: Tensor, counts: Tensor, start: int, end: int, *_: object
) -> tuple[Tensor, Tensor]:
    return tokens.new_empty(tokens.shape), counts.new_empty(end - start + 1)


def _combine(tokens: Tensor, counts: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    _check_limits(_COMBINE, tokens, counts)
    out, totals = _allocate_combined(tokens, counts, *settings)
    _move(tokens, counts, out, totals, settings)
    return out, totals


def _split(tokens: Tensor, counts: Tensor, *settings: Any) -> Tensor:
    _check_limits(_SPLIT, tokens, counts)
    out = new_like(tokens)
    _move(tokens, counts, out, None, settings)
    return out


def _saved(inputs: tuple[Any, ...], _: object) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
    """Each shuffle's backward is the other, with zeros for the rows that were not moved."""
    return inputs[1:2], (*inputs[2:5], True)


_ARGUMENTS = (
    "(Tensor tokens, Tensor token_counts, SymInt expert_start, SymInt expert_end, bool is_padded,"
    " bool init_with_zeros)"
)
_split_op: Op
_combine_op, _combine_training_op = define_differentiable(
    f"{_COMBINE}{_ARGUMENTS} -> (Tensor, Tensor)",
    _combine,
    _allocate_combined,
    _saved,
    lambda counts, grad, *settings: _split_op(grad, counts, *settings),
)
_split_op, _split_training_op = define_differentiable(
    f"{_SPLIT}{_ARGUMENTS} -> Tensor",
    _split,
    new_like,
    _saved,
    lambda counts, grad, *settings: _combine_op(grad, counts, *settings)[0],
)
