"""align_block_size beside its peers, and the shuffles beside a plain copy of the same rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from evenmoe import ops
from evenmoe._tools.bench import recorded, timing
from evenmoe._tools.bench.peers import vllm
from evenmoe._tools.bench.suite import OURS, Cell, Result, Suite, attempt, status, with_best_peer
from evenmoe._tools.bench.workload import Shape

_BLOCK = 64
_CALLS = 32  # Of one graph: launching it takes as long as a call.
_SHUFFLE_BUDGET = timing.Budget(0.05, 0.15)
# Calls take inputs in turn, so that none finds its own in a cache, unless they are tiny.
_ROTATED_BYTES = {"cuda": 1 << 29, "cpu": 1 << 26}


class AlignSuite(Suite):
    name = "align"

    def prepare(self) -> dict[str, object]:
        return super().prepare() | {"dtype": "int32", "block_size": _BLOCK}

    def cells_of(self, row: Shape) -> Iterator[Cell]:
        return (self._cell(row.experts, row.top_k, tokens) for tokens in self.tokens)

    def _cell(self, experts: int, top_k: int, tokens: int) -> Cell:
        torch.manual_seed(tokens)
        logits = (torch.randn(tokens, experts, device=self.device) for _ in range(_CALLS))
        inputs = [each.topk(top_k).indices.int() for each in logits]

        def measure(name: str) -> tuple[bool, float, str]:
            align = ops.align_block_size if name == OURS else vllm.align()
            calls = [partial(align, ids, _BLOCK, experts) for ids in inputs]
            seconds, outputs = timing.measure(calls, self.device, self.budget_for(1))
            correct = all(map(partial(_is_aligned, experts), inputs, outputs))
            return correct, seconds, "" if correct else "positions are out of place"

        names = [OURS, "vllm"] if self.device.type == "cuda" and find_spec("vllm") else [OURS]
        results = {name: attempt(measure, name) for name in names}
        if recorded.applies(self.device):
            results[recorded.NAME] = recorded.align(experts, top_k, _BLOCK, tokens)
        details: dict[str, object] = {"experts": experts, "top_k": top_k, "tokens": tokens}
        group = f"E={experts}, K={top_k}"
        return Cell(group, f"T={tokens}", None, with_best_peer(results), details)


def _is_aligned(experts: int, ids: Tensor, aligned: Sequence[Tensor]) -> bool:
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


@dataclass
class ShuffleSuite(Suite):
    name = "shuffle"
    ranks: int

    def __len__(self) -> int:
        return 2 * super().__len__()

    def prepare(self) -> dict[str, object]:
        return super().prepare() | {"ranks": self.ranks}

    def cells_of(self, row: Shape) -> Iterator[Cell]:
        return (cell for tokens in self.tokens for cell in self._both_ways(row, tokens))

    def _both_ways(self, shape: Shape, tokens: int) -> Iterator[Cell]:
        torch.manual_seed(0)
        chunks = torch.randint(self.ranks * shape.experts, (tokens,)).sort().values.to(self.device)
        counts = chunks.bincount(minlength=self.ranks * shape.experts).view(self.ranks, -1).int()
        order = (chunks % shape.experts).argsort(stable=True)
        size = tokens * shape.hidden * self.dtype.itemsize
        inputs = [
            torch.randn(tokens, shape.hidden, dtype=self.dtype, device=self.device)
            for _ in range(min(_ROTATED_BYTES[self.device.type] // size + 1, _CALLS))
        ]

        def time(move: Callable[[Tensor], Tensor], sources: Tensor) -> Result:
            """``sources`` has the input row that each output row must equal."""
            calls = [partial(move, rows) for rows in inputs]
            seconds, outputs = timing.measure(calls, self.device, self.budget or _SHUFFLE_BUDGET)
            right = all(map(torch.equal, outputs, (rows[sources] for rows in inputs)))
            return Result(status(right), seconds * 1e6, "" if right else "rows are out of place")

        copy = time(Tensor.clone, torch.arange(tokens, device=self.device))
        details: dict[str, object] = {"width": shape.hidden, "experts": shape.experts}
        for name, ours in {
            "combine": time(lambda rows: ops.combine_shuffling(rows, counts)[0], order),
            "split": time(lambda rows: ops.split_shuffling(rows, counts), order.argsort()),
        }.items():
            results = {OURS: ours, "copy": copy}
            yield Cell(f"{shape.name} {name}", f"T={tokens}", copy.us, results, details)
