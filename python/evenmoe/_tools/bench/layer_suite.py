"""The experts block on one device: forward, on the host alone, and with its gradients."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import mean

import torch
from torch import Tensor

from evenmoe import plan_experts
from evenmoe._tools import reference
from evenmoe._tools.bench import floor, grouped_mm, recorded, skew, timing, workload
from evenmoe._tools.bench.contenders import BASELINE, Contender
from evenmoe._tools.bench.suite import (
    Cell,
    Result,
    Suite,
    attempt,
    best_form,
    slack,
    with_best_peer,
)
from evenmoe._tools.bench.workload import PLAIN, Batch, Builder, Matrices, Row

_CHECKED_CALLS = 2  # Against float64; the others must be finite.
_STEP = "y", "x", "weights", "gate_up", "down"  # The result, and whose gradients follow it.
# Each product of the forward pass has two in the backward pass, and the weights are read twice
# and their gradients written once.
_PASSES = 3

# Of a contender in one of its forms: whether it is right, its seconds, and a note.
_Measure = Callable[[str, Builder], tuple[bool, float, str]]


@dataclass
class LayerSuite(Suite):
    name = "layer"
    contenders: dict[str, Contender]
    _rates: dict[bool, floor.Rates] = field(default_factory=dict)  # By whether products are fp8.

    def prepare(self) -> dict[str, object]:
        plain = dict.fromkeys(row.shape for row in self.rows if row.kind == PLAIN)
        if BASELINE in self.contenders and self.dtype == torch.bfloat16 and plain:
            cells = [(shape, tokens) for shape in plain for tokens in self.tokens]
            grouped_mm.precompile(cells, self.device)
        budgets = self.budget_for(max(self.tokens)), self.budget_for(1)
        rates = self._rates[False] = floor.measure(self.device, self.dtype, *budgets)
        setting = super().prepare() | {"matmul_tflops": round(rates.flops / 1e12, 3)}
        if any(row.rounded for row in self.rows):
            self._rates[True] = floor.with_fp8(rates, self.device, budgets[0])
            setting["fp8_matmul_tflops"] = round(self._rates[True].flops / 1e12, 3)
        return setting | {"read_gbps": round(rates.bytes / 1e9, 1)}

    def cells_of(self, row: Row) -> Iterator[Cell]:
        torch.manual_seed(0)
        counts = [row.copies(tokens, self.dtype, self.device) for tokens in self.tokens]
        copies: Sequence[Matrices] = []
        for tokens, count in zip(self.tokens, counts, strict=True):
            # The usual grid is sized for a large GPU, and a small one still gets its table.
            try:
                if not copies:
                    copies = workload.random_weights(row, self.dtype, self.device, max(counts))
                torch.manual_seed(tokens)
                cell = self._measure(row, tokens, copies[:count])
            except torch.OutOfMemoryError:
                cell = self._too_large(row, tokens)
            yield cell

    def _too_large(self, row: Row, tokens: int) -> Cell:
        results = dict.fromkeys(self.contenders, Result("skipped", note="too large for this GPU"))
        details = row.shape._asdict() | {"tokens": tokens, "skew": row.maxvio}
        return Cell(row.name, f"T={tokens}", None, with_best_peer(results), details)

    def _time(self, calls: Sequence[timing.Call], tokens: int) -> tuple[float, list[Tensor]]:
        return timing.measure(calls, self.device, self.budget_for(tokens))

    def _recorded(self, row: Row, tokens: int) -> Result | None:
        return recorded.forward(row, tokens)

    def _measure(self, row: Row, tokens: int, copies: Sequence[Matrices]) -> Cell:
        rounded = row.rounded
        if BASELINE in self.contenders and row.kind == PLAIN:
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

        def measure(name: str, build: Builder) -> tuple[bool, float, str]:
            blocks = [build(self.contenders[name].arranged(matrices)) for matrices in copies]
            calls = [partial(blocks[i % len(blocks)], *batch) for i, batch in enumerate(batches)]
            seconds, outputs = self._time(calls, tokens)
            if not all(y.isfinite().all() for y in outputs):
                return False, seconds, "not finite"
            got = torch.cat([y[sample] for y in outputs[: len(expected)]])
            error = reference.deviation(got, torch.cat(expected))
            limit = reference.tolerance(self.dtype, rounded)
            return error.within(limit, slack(name)), seconds, f"error {error}"

        cell = self._cell(row, batches, measure)
        plan = plan_experts(*batches[0], *copies[0], quantize_activations=rounded)
        held = sum(part.nbytes for part in copies[0])
        packed = row.shape.experts * row.expert_bytes(self.dtype)
        cell.details.update(kernels=[plan.gate_up, plan.down], workspace_bytes=plan.workspace_bytes)
        cell.details.update(weight_bytes=held, packed_bytes=packed, copies=len(copies))
        if row.kind == PLAIN:
            return replace(cell, format=PLAIN if self.dtype == torch.bfloat16 else "")
        memory = f"{held / 2**20:,.1f} MiB of weights, {held / packed - 1:.2%} over the packed size"
        return replace(cell, format=row.kind, note=f"{row.name}: {memory}")

    def _cell(self, row: Row, batches: Sequence[Batch], measure: _Measure, passes: int = 1) -> Cell:
        shape, tokens = row.shape, len(batches[0].x)
        results = {name: self._result(name, row, measure) for name in self.contenders}
        applies = self.dtype == torch.bfloat16 and recorded.applies(self.device)
        if applies and (earlier := self._recorded(row, tokens)):
            results[recorded.NAME] = earlier
        touched = mean(len(batch.ids.unique()) for batch in batches) * row.expert_bytes(self.dtype)
        rates = self._rates.get(row.rounded)
        floor_us = passes * rates.floor(shape.flops(tokens), touched) * 1e6 if rates else None
        maxvio = round(mean(skew.maxvio(batch.ids, shape.experts) for batch in batches), 2)
        details = shape._asdict() | {"tokens": tokens, "skew": row.maxvio, "maxvio": maxvio}
        return Cell(row.name, f"T={tokens}", floor_us, with_best_peer(results), details)

    def _result(self, name: str, row: Row, measure: _Measure) -> Result:
        def run(build: Builder) -> Result:
            return attempt(lambda name: measure(name, build), name)

        try:
            forms = self.contenders[name].forms(row)
        except NotImplementedError as error:
            return Result("skipped", note=str(error))
        return best_form({form: run(build) for form, build in forms.items()})


class HostSuite(LayerSuite):
    """The host's time in one eager call, which has no floor."""

    name = "host"

    def prepare(self) -> dict[str, object]:
        return Suite.prepare(self)

    def _time(self, calls: Sequence[timing.Call], tokens: int) -> tuple[float, list[Tensor]]:
        return timing.host(calls, self.device, self.budget_for(1))

    def _recorded(self, row: Row, tokens: int) -> None:
        return None


class BackwardSuite(LayerSuite):
    name = "backward"

    def _recorded(self, row: Row, tokens: int) -> Result:
        return recorded.backward(row, tokens)

    def _measure(self, row: Row, tokens: int, copies: Sequence[Matrices]) -> Cell:
        pair = copies[:2]  # A step writes all experts' gradients, which leaves nothing in a cache.
        batches = workload.random_batches(row, tokens, self.dtype, self.device, len(pair))
        grads = [torch.randn_like(batch.x) for batch in batches]
        sample, expert = workload.sample(tokens, self.device), int(batches[0].ids[0, 0])
        expected = _expected_step(batches[0], pair[0], grads[0], sample, expert)

        def measure(name: str, build: Builder) -> tuple[bool, float, str]:
            arranged = self.contenders[name].arranged
            problems = zip(batches, map(arranged, pair), grads, strict=True)
            calls = [partial(_step, build, *problem) for problem in problems]
            seconds, steps = timing.measure(calls, self.device, self.budget_for(tokens))
            if not all(tensor.isfinite().all() for step in steps for tensor in step):
                return False, seconds, "not finite"
            got = [*(t[sample] for t in steps[0][:3]), *(t[expert] for t in steps[0][3:])]
            wanted = *expected[:3], *arranged(Matrices(*expected[3:]))
            errors = dict(zip(_STEP, map(reference.deviation, got, wanted), strict=True))
            limit = reference.TOLERANCE[self.dtype]
            right = all(error.within(limit, slack(name)) for error in errors.values())
            return right, seconds, "; ".join(f"{of} error {error}" for of, error in errors.items())

        return self._cell(row, batches, measure, _PASSES)


def _step(build: Builder, batch: Batch, matrices: Matrices, grad: Tensor) -> tuple[Tensor, ...]:
    # New leaves each time: autograd ties a leaf to the stream that first used it.
    leaves = [t.detach().requires_grad_() for t in (batch.x, batch.weights, *matrices)]
    with torch.enable_grad():
        y = build(Matrices(*leaves[2:]))(leaves[0], batch.ids, leaves[1])
    return y.detach(), *torch.autograd.grad(y, leaves, grad)


def _expected_step(
    batch: Batch, matrices: Matrices, grad: Tensor, sample: Tensor, expert: int
) -> tuple[Tensor, ...]:
    """In float64: the rows of the sampled tokens, and the matrices of one expert."""
    few, one = batch.take(sample), (tensor[expert, None] for tensor in matrices)
    rows = reference.experts_gradients(grad[sample], *few, *matrices, parameters=False)
    own = reference.experts_gradients(grad, batch.x, batch.ids - expert, batch.weights, *one)
    y = reference.experts(*few, *matrices)
    return y, rows["x"], rows["weights"], own["gate_up"][0], own["down"][0]
