"""Sorts picks by expert into whole blocks, for kernels in vLLM's style."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._torch.argument_types import check_optional, check_types
from evenmoe._torch.library import check_type, define, error_message, mark_written, stream_of

Aligned: TypeAlias = tuple[Tensor, ...]


def align_block_size(
    topk_ids: Tensor,
    block_size: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    pad_sorted_ids: bool = False,
    *,
    ignore_invalid_experts: bool = False,
    cap_length: bool = False,
    mark_unused: bool = False,
    return_scatter_idx: bool = False,
    out: Aligned | None = None,
) -> Aligned:
    """Sorts the flat positions of ``topk_ids`` by expert, in whole blocks, as vLLM's kernels need.

    Args:
        topk_ids: n ids, ``[T, K]`` or ``[n]``, int32 or int64. One outside ``[0, E)`` is skipped.
        block_size: B. Each expert's positions are padded to a multiple of it with the sentinel n.
        num_experts: E.
        expert_map: ``[E]``: what ``expert_ids`` holds for each expert, such as a local id or -1.
        pad_sorted_ids: Round the length of ``sorted_ids`` up to whole blocks.
        ignore_invalid_experts: Map before sorting, and drop the picks that are mapped to -1.
        cap_length: With ``n < E``, make ``sorted_ids`` at most n blocks long.
        mark_unused: Unused blocks hold -1, not expert 0 (or what it is mapped to).
        return_scatter_idx: Return ``scatter_idx`` too. With an ``expert_map`` it needs
            ``ignore_invalid_experts``.
        out: A buffer to fill for each result. The first two may be longer than needed.

    Returns:
        Three int32 tensors. ``sorted_ids``, of length ``L = n + E * (B - 1)``, ascends within an
        expert. ``expert_ids``, of length ``ceil(L / B)``, has each block's expert. ``total``, of
        length 1, counts the entries of ``sorted_ids`` that lie in used blocks. On request a
        fourth, ``scatter_idx``, is ``[n, 1]``: each pick's own position, or -1 if it is skipped.
    """
    name = "align_block_size"
    sizes = {"block_size": block_size, "num_experts": num_experts}
    flags = {
        "pad_sorted_ids": pad_sorted_ids,
        "cap_length": cap_length,
        "mark_unused": mark_unused,
        "ignore_invalid_experts": ignore_invalid_experts,
    }
    check_type(name, "topk_ids", topk_ids, Tensor)
    check_optional(name, Tensor, expert_map=expert_map)
    check_types(name, int, **sizes)
    check_types(name, bool, **flags, return_scatter_idx=return_scatter_idx)
    inputs, options = (topk_ids, expert_map), (*sizes.values(), *flags.values())
    if return_scatter_idx:
        return _call(name, _scatter_op, _scatter_out_op, inputs, options, out, results=4)
    return _call(name, _flat_op, _flat_out_op, inputs, options, out)


def batched_align_block_size(
    capacity: int, block_size: int, counts: Tensor, *, out: Aligned | None = None
) -> Aligned:
    """``align_block_size`` for rows that are already batched by expert.

    Expert e owns the positions ``e * capacity + j`` for j below ``counts[e]``. The sentinel is
    ``E * capacity``, and unused blocks hold -1.

    Args:
        capacity: The rows that each expert has room for.
        block_size: Each expert's positions are padded to a multiple of it.
        counts: ``[E]``, int32 or int64: each expert's rows, clamped to ``[0, capacity]``.
        out: Three buffers to fill.

    Returns:
        ``sorted_ids``, ``expert_ids`` and ``total``, as ``align_block_size`` does.
    """
    check_type("batched_align_block_size", "counts", counts, Tensor)
    check_types("batched_align_block_size", int, capacity=capacity, block_size=block_size)
    options = (block_size, capacity)
    return _call("batched_align_block_size", _batched_op, _batched_out_op, (counts,), options, out)


def _call(
    operation: str,
    op: Callable[..., Aligned],
    out_op: Callable[..., None],
    inputs: tuple[Tensor | None, ...],
    options: tuple[int, ...],
    out: Aligned | None,
    results: int = 3,
) -> Aligned:
    if out is None:
        return op(*inputs, *options)
    check_type(operation, "out", out, tuple)
    if len(out) != results:
        raise ValueError(error_message(operation, "out", f"hold {results} tensors", len(out)))
    for tensor in out:
        check_type(operation, "each entry of out", tensor, Tensor)
    out_op(*inputs, *out, *options)
    mark_written(*out)
    return out


def _allocate(like: Tensor, rows: int, block_size: int) -> Aligned:
    return (
        like.new_empty(rows, dtype=torch.int32),
        like.new_empty(_blocks(rows, block_size), dtype=torch.int32),
        like.new_empty(1, dtype=torch.int32),
    )


def _blocks(rows: int, block_size: int) -> int:
    return (rows + block_size - 1) // block_size


def _flat(ids: Tensor, expert_map: Tensor | None, *settings: Any) -> Aligned:
    out = _allocate(ids, _core.aligned_length(ids.numel(), settings), block_size=settings[0])
    _core.align_block_size(ids, expert_map, out, settings, stream_of(ids))
    return out


def _flat_out(ids: Tensor, expert_map: Tensor | None, *arguments: Any) -> None:
    _core.align_block_size(ids, expert_map, arguments[:-6], arguments[-6:], stream_of(ids))


def _flat_fake(ids: Tensor, _expert_map: Tensor | None, *settings: Any) -> Aligned:
    _core.aligned_length(0, settings)  # Checks the settings.
    # The core's formula again, because the number of picks may be symbolic.
    block_size, experts, pad_sorted_ids, cap_length = settings[:4]
    picks = ids.numel()
    rows = picks + experts * (block_size - 1)
    if pad_sorted_ids:
        rows = _blocks(rows, block_size) * block_size
    if cap_length and picks < experts:
        rows = picks * block_size
    return _allocate(ids, rows, block_size)


def _scatter_fake(ids: Tensor, *arguments: Any) -> Aligned:
    return *_flat_fake(ids, *arguments), ids.new_empty((ids.numel(), 1), dtype=torch.int32)


def _scatter(ids: Tensor, expert_map: Tensor | None, *settings: Any) -> Aligned:
    out = _allocate(ids, _core.aligned_length(ids.numel(), settings), block_size=settings[0])
    out += (ids.new_empty((ids.numel(), 1), dtype=torch.int32),)
    _core.align_block_size(ids, expert_map, out, settings, stream_of(ids))
    return out


def _batched_fake(counts: Tensor, block_size: int, capacity: int) -> Aligned:
    length = _core.batched_aligned_length(int(counts.numel()), (block_size, capacity))
    return _allocate(counts, length, block_size)


def _batched(counts: Tensor, block_size: int, capacity: int) -> Aligned:
    out = _batched_fake(counts, block_size, capacity)
    _batched_out(counts, *out, block_size, capacity)
    return out


def _batched_out(counts: Tensor, *arguments: Any) -> None:
    _core.batched_align_block_size(counts, arguments[:3], arguments[3:], stream_of(counts))


_IDS = "Tensor topk_ids, Tensor? expert_map"
_OUT = "Tensor(a!) sorted_ids, Tensor(b!) expert_ids, Tensor(c!) total"
_RESULTS = "(Tensor, Tensor, Tensor)"
_FLAT = (
    "int block_size, int num_experts, bool pad_sorted_ids, bool cap_length, bool mark_unused,"
    " bool ignore_invalid_experts"
)
_BATCHED = "int block_size, int capacity"

_flat_op = define(f"align_block_size({_IDS}, {_FLAT}) -> {_RESULTS}", _flat, _flat_fake)
_flat_out_op = define(f"align_block_size_out({_IDS}, {_OUT}, {_FLAT}) -> ()", _flat_out)
_scatter_op = define(
    f"align_block_size_scatter({_IDS}, {_FLAT}) -> (Tensor, Tensor, Tensor, Tensor)",
    _scatter,
    _scatter_fake,
)
_scatter_out_op = define(
    f"align_block_size_scatter_out({_IDS}, {_OUT}, Tensor(d!) scatter_idx, {_FLAT}) -> ()",
    _flat_out,
)
_batched_op = define(
    f"batched_align_block_size(Tensor counts, {_BATCHED}) -> {_RESULTS}", _batched, _batched_fake
)
_batched_out_op = define(
    f"batched_align_block_size_out(Tensor counts, {_OUT}, {_BATCHED}) -> ()", _batched_out
)
