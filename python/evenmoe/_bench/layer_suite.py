"""The experts block on one device: x, ids and weights in, [T, H] out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import mean

import torch

from evenmoe import _core, _devices, _reference
from evenmoe._bench import floor, grouped_mm, timing, workload
from evenmoe._bench.contenders import BASELINE, OURS, Contender
from evenmoe._bench.results import Cell, Result
from evenmoe._bench.workload import Matrices, Shape
from evenmoe._experts import plan_experts

# Peers round at other places than the reference does, and more often.
_PEER_SLACK = 4


@dataclass
class LayerSuite:
    device: torch.device
    dtype: torch.dtype
    shapes: Sequence[Shape]
    tokens: Sequence[int]
    contenders: dict[str, Contender]
    budget: timing.Budget | None = None
    _rates: floor.Rates = field(init=False)

    def __len__(self) -> int:
        return len(self.shapes) * len(self.tokens)

    def prepare(self) -> dict[str, object]:
        if BASELINE in self.contenders and self.dtype == torch.bfloat16:
            cells = [(shape, tokens) for shape in self.shapes for tokens in self.tokens]
            grouped_mm.precompile(cells, self.device)
        budgets = self._budget(max(self.tokens)), self._budget(1)
        self._rates = floor.measure(self.device, self.dtype, *budgets)
        return {
            "device": _devices.info(self.device).name,
            **({"threads": torch.get_num_threads()} if self.device.type == "cpu" else {}),
            "dtype": str(self.dtype).removeprefix("torch."),
            "evenmoe": _core.version,
            "torch": str(torch.__version__),
            "matmul_tflops": round(self._rates.flops / 1e12, 3),
            "read_gbps": round(self._rates.bytes / 1e9, 1),
        }

    def cells(self) -> Iterator[Cell]:
        for shape in self.shapes:
            torch.manual_seed(0)
            copies = workload.random_matrices(shape, self.dtype, self.device)
            for tokens in self.tokens:
                yield self._cell(shape, tokens, copies)
            del copies  # Before the next shape's are allocated.

    def _budget(self, tokens: int) -> timing.Budget:
        return self.budget or timing.Budget.for_cell(self.device, tokens)

    def _cell(self, shape: Shape, tokens: int, copies: list[Matrices]) -> Cell:
        torch.manual_seed(tokens)
        if BASELINE in self.contenders:
            torch.compiler.reset()  # Or the cells would count as recompilations, which are limited.
        # With few tokens the time depends on the routing, so more routings are averaged.
        short = self.device.type == "cuda" and tokens < timing.POWER_LIMITED_TOKENS
        batches = [
            workload.random_batch(shape, tokens, self.dtype, self.device)
            for _ in range(8 if short or tokens == 1 else 2)
        ]
        sample = workload.sample(tokens, self.device)
        expected = [
            _reference.experts(*batch.take(sample), *matrices)
            for batch, matrices in zip(batches, copies, strict=False)
        ]

        def measure(contender: Contender, slack: float) -> Result:
            blocks = [contender(matrices) for matrices in copies]
            calls = [partial(blocks[i % len(blocks)], *batch) for i, batch in enumerate(batches)]
            seconds, outputs = timing.measure(calls, self.device, self._budget(tokens))
            got = torch.cat([y[sample] for y in outputs[: len(expected)]])
            deviation = _reference.deviation(got, torch.cat(expected))
            limit = _reference.Deviation(*(slack * v for v in _reference.TOLERANCE[self.dtype]))
            finite = all(bool(y.isfinite().all()) for y in outputs)
            status = "ok" if finite and deviation.within(limit) else "wrong"
            return Result(status, seconds * 1e6, f"error {deviation}" if finite else "not finite")

        results = {}
        for name, contender in self.contenders.items():
            try:
                results[name] = measure(contender, 1 if name.startswith(OURS) else _PEER_SLACK)
            except (NotImplementedError, _core.InapplicableError) as error:
                results[name] = Result("skipped", note=str(error))
            except Exception as error:  # Whatever a peer does, the other columns still count.
                results[name] = Result("failed", note=f"{type(error).__name__}: {error}"[:500])

        plan = plan_experts(*batches[0], *copies[0])
        touched = mean(shape.touched_bytes(batch.ids, self.dtype) for batch in batches)
        return Cell(
            group=shape.name,
            label=f"T={tokens}",
            floor_us=self._rates.floor(shape.flops(tokens), touched) * 1e6,
            results=results,
            details={
                **shape._asdict(),
                "tokens": tokens,
                "kernels": [plan.gate_up, plan.down],
                "workspace_bytes": plan.workspace_bytes,
            },
        )
