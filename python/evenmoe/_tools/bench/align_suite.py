"""align_block_size: ids in, and their positions out, sorted by expert in whole blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from evenmoe._ops.align import Aligned, align_block_size
from evenmoe._tools.bench import recorded, timing
from evenmoe._tools.bench.results import OURS, Cell, Result, attempt, setting, with_best_peer
from evenmoe._tools.bench.workload import Shape

_BLOCK = 64
_CALLS = 32  # Of one graph: launching it takes as long as a call.

Aligner = Callable[[Tensor, int, int], Aligned]


def _vllm(ids: Tensor, block: int, experts: int) -> Aligned:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    aligned: Aligned = moe_align_block_size(ids, block, experts)
    return aligned


@dataclass(frozen=True)
class AlignSuite:
    device: torch.device
    shapes: Sequence[Shape]
    tokens: Sequence[int]
    budget: timing.Budget | None = None

    def __len__(self) -> int:
        return len(self.shapes) * len(self.tokens)

    def prepare(self) -> dict[str, object]:
        return setting("align", self.device, torch.int32) | {"block_size": _BLOCK}

    def cells(self) -> Iterator[Cell]:
        aligners: dict[str, Aligner] = {OURS: align_block_size}
        if self.device.type == "cuda" and find_spec("vllm"):
            aligners["vllm"] = _vllm
        for shape in self.shapes:
            for tokens in self.tokens:
                yield self._cell(aligners, shape.experts, shape.top_k, tokens)

    def _cell(self, aligners: dict[str, Aligner], experts: int, top_k: int, tokens: int) -> Cell:
        torch.manual_seed(tokens)
        inputs = [
            torch.randn(tokens, experts, device=self.device).topk(top_k).indices.int()
            for _ in range(_CALLS)
        ]

        def measure(align: Aligner) -> Result:
            calls = [partial(align, ids, _BLOCK, experts) for ids in inputs]
            budget = self.budget or timing.Budget.for_cell(self.device, 1)
            seconds, outputs = timing.measure(calls, self.device, budget)
            if all(map(partial(_is_aligned, experts), inputs, outputs)):
                return Result("ok", seconds * 1e6)
            return Result("wrong", seconds * 1e6, "positions are out of place")

        results = {name: attempt(partial(measure, align)) for name, align in aligners.items()}
        if recorded.applies(self.device):
            results[recorded.NAME] = recorded.align(experts, top_k, _BLOCK, tokens)
        details: dict[str, object] = {"experts": experts, "top_k": top_k, "tokens": tokens}
        return Cell(
            f"E={experts}, K={top_k}", f"T={tokens}", None, with_best_peer(results), details
        )


def _is_aligned(experts: int, ids: Tensor, aligned: Aligned) -> bool:
    """Takes an expert's positions in any order, since vLLM's depends on the run."""
    positions, owners, total = aligned
    picks = ids.flatten()
    blocks = (picks.bincount(minlength=experts) + _BLOCK - 1) // _BLOCK
    expected = torch.repeat_interleave(blocks).int()
    used = len(expected) * _BLOCK
    if int(total) != used or not torch.equal(owners[: len(expected)], expected):
        return False
    live = positions[:used] != len(picks)
    found = positions[:used][live].long()
    each_once = torch.equal(found.sort().values, torch.arange(len(picks), device=ids.device))
    return each_once and torch.equal(picks[found], expected.repeat_interleave(_BLOCK)[live])
