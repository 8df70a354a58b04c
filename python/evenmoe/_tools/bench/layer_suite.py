"""The experts block on one device: x, ids and weights in, [T, H] out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import mean

import torch
from torch import Tensor

from evenmoe._experts.call import plan_experts
from evenmoe._tools import reference
from evenmoe._tools.bench import floor, grouped_mm, recorded, skew, timing, workload
from evenmoe._tools.bench.contenders import BASELINE, Contender
from evenmoe._tools.bench.results import OURS, Cell, Result, attempt, setting, with_best_peer
from evenmoe._tools.bench.workload import PLAIN, AnyMatrices, Row, rounds_activations

# Peers round at other places than the reference does, and more often.
PEER_SLACK = 4
_CHECKED_CALLS = 2  # Against float64; the others must be finite.


@dataclass
class LayerSuite:
    device: torch.device
    dtype: torch.dtype
    rows: Sequence[Row]
    tokens: Sequence[int]
    contenders: dict[str, Contender]
    budget: timing.Budget | None = None
    _rates: floor.Rates = field(init=False)
    _fp8_rates: floor.Rates = field(init=False)

    def __len__(self) -> int:
        return len(self.rows) * len(self.tokens)

    def prepare(self) -> dict[str, object]:
        plain = dict.fromkeys(row.shape for row in self.rows if row.format == PLAIN)
        if BASELINE in self.contenders and self.dtype == torch.bfloat16 and plain:
            cells = [(shape, tokens) for shape in plain for tokens in self.tokens]
            grouped_mm.precompile(cells, self.device)
        budgets = self._budget(max(self.tokens)), self._budget(1)
        self._rates = floor.measure(self.device, self.dtype, *budgets)
        fp8 = {}
        if any(rounds_activations(row.format) for row in self.rows):
            self._fp8_rates = floor.with_fp8(self._rates, self.device, budgets[0])
            fp8["fp8_matmul_tflops"] = round(self._fp8_rates.flops / 1e12, 3)
        return setting("layer", self.device, self.dtype) | {
            "matmul_tflops": round(self._rates.flops / 1e12, 3),
            **fp8,
            "read_gbps": round(self._rates.bytes / 1e9, 1),
        }

    def cells(self) -> Iterator[Cell]:
        for row in self.rows:
            torch.manual_seed(0)
            counts = [row.copies(tokens, self.dtype, self.device) for tokens in self.tokens]
            copies = workload.random_weights(row, self.dtype, self.device, max(counts))
            for tokens, count in zip(self.tokens, counts, strict=True):
                yield self._cell(row, tokens, copies[:count])
            del copies  # Before the next row's are allocated.

    def _budget(self, tokens: int) -> timing.Budget:
        return self.budget or timing.Budget.for_cell(self.device, tokens)

    def _time(self, calls: Sequence[timing.Call], tokens: int) -> tuple[float, list[Tensor]]:
        return timing.measure(calls, self.device, self._budget(tokens))

    def _floor_us(self, row: Row, tokens: int, touched_bytes: float) -> float | None:
        rates = self._fp8_rates if rounds_activations(row.format) else self._rates
        return rates.floor(row.shape.flops(tokens), touched_bytes) * 1e6

    def _recorded(self, row: Row, tokens: int) -> dict[str, Result]:
        return {recorded.NAME: recorded.forward(row, tokens)}

    def _with_peers(self, results: dict[str, Result], row: Row, tokens: int) -> dict[str, Result]:
        applies = self.dtype == torch.bfloat16 and recorded.applies(self.device)
        return with_best_peer(results | self._recorded(row, tokens) if applies else results)

    def _cell(self, row: Row, tokens: int, copies: Sequence[AnyMatrices]) -> Cell:
        shape, rounded = row.shape, rounds_activations(row.format)
        torch.manual_seed(tokens)
        if BASELINE in self.contenders and row.format == PLAIN:
            torch.compiler.reset()  # Or the cells would count as recompilations, which are limited.
        # With few tokens the time depends on the routing, so more routings are averaged.
        short = self.device.type == "cuda" and tokens < timing.POWER_LIMITED_TOKENS
        least = 8 if short or tokens == 1 else 2
        count = least + -least % len(copies)
        batches = workload.random_batches(row, tokens, self.dtype, self.device, count)
        sample = workload.sample(tokens, self.device)
        expected = [
            reference.experts(*batch.take(sample), *matrices, quantize_activations=rounded)
            for batch, matrices in zip(batches, copies[:_CHECKED_CALLS], strict=False)
        ]
        tolerance = reference.tolerance(self.dtype, rounded)

        def measure(contender: Contender, slack: float) -> Result:
            blocks = [contender(matrices) for matrices in copies]
            calls = [partial(blocks[i % len(blocks)], *batch) for i, batch in enumerate(batches)]
            seconds, outputs = self._time(calls, tokens)
            got = torch.cat([y[sample] for y in outputs[: len(expected)]])
            deviation = reference.deviation(got, torch.cat(expected))
            limit = reference.Deviation(*(slack * v for v in tolerance))
            finite = all(bool(y.isfinite().all()) for y in outputs)
            status = "ok" if finite and deviation.within(limit) else "wrong"
            return Result(status, seconds * 1e6, f"error {deviation}" if finite else "not finite")

        results = {
            name: attempt(partial(measure, contender, 1 if name.startswith(OURS) else PEER_SLACK))
            for name, contender in self.contenders.items()
        }
        plan = plan_experts(*batches[0], *copies[0], quantize_activations=rounded)
        expert_bytes = row.expert_bytes(self.dtype)
        touched = mean(len(batch.ids.unique()) for batch in batches) * expert_bytes
        held, packed = sum(part.nbytes for part in copies[0]), shape.experts * expert_bytes
        memory = f"{held / 2**20:,.1f} MiB of weights, {held / packed - 1:.2%} over the packed size"
        return Cell(
            group=row.name,
            label=f"T={tokens}",
            floor_us=self._floor_us(row, tokens, touched),
            results=self._with_peers(results, row, tokens),
            details={
                **shape._asdict(),
                "tokens": tokens,
                "skew": row.maxvio,
                "maxvio": round(mean(skew.maxvio(b.ids, shape.experts) for b in batches), 2),
                "kernels": [plan.gate_up, plan.down],
                "workspace_bytes": plan.workspace_bytes,
                "weight_bytes": held,
                "packed_bytes": packed,
                "copies": len(copies),
            },
            format=row.format if row.format != PLAIN or self.dtype == torch.bfloat16 else "",
            note="" if row.format == PLAIN else f"{row.name}: {memory}",
        )
