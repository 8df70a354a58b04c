"""The experts block forward and backward, with gradients for x, the weights and both matrices."""

from collections.abc import Sequence
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor

from evenmoe._tools import reference
from evenmoe._tools.bench import recorded, skew, timing, workload
from evenmoe._tools.bench.contenders import Contender
from evenmoe._tools.bench.layer_suite import LayerSuite
from evenmoe._tools.bench.results import Cell, Result, attempt
from evenmoe._tools.bench.workload import AnyMatrices, Batch, Matrices, Row

# Each product of the forward pass has two in the backward pass, and the weights are read twice
# and their gradients written once.
_PASSES = 3


class Step(NamedTuple):
    """The result and the gradients."""

    y: Tensor
    x: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor


class BackwardSuite(LayerSuite):
    def prepare(self) -> dict[str, object]:
        return super().prepare() | {"suite": "backward"}

    def _recorded(self, row: Row, tokens: int) -> dict[str, Result]:
        return {recorded.NAME: recorded.backward(row, tokens)}

    def _cell(self, row: Row, tokens: int, copies: Sequence[AnyMatrices]) -> Cell:
        # A step writes the gradients of all experts, which leaves nothing in a cache.
        shape, pair = row.shape, [copy for copy in copies[:2] if isinstance(copy, Matrices)]
        torch.manual_seed(tokens)
        batches = workload.random_batches(row, tokens, self.dtype, self.device, len(pair))
        grads = [torch.randn_like(batch.x) for batch in batches]
        problems = list(zip(batches, pair, grads, strict=True))
        sample, expert = workload.sample(tokens, self.device), int(batches[0].ids[0, 0])
        expected = _expected(*problems[0], sample, expert)

        def measure(contender: Contender) -> Result:
            calls = [partial(_step, contender, *problem) for problem in problems]
            seconds, steps = timing.measure(calls, self.device, self._budget(tokens))
            if not all(bool(tensor.isfinite().all()) for step in steps for tensor in step):
                return Result("wrong", seconds * 1e6, "not finite")
            places: list[Tensor | int] = [sample, sample, sample, expert, expert]
            errors = {
                name: reference.deviation(got[place], wanted)
                for name, got, place, wanted in zip(
                    Step._fields, steps[0], places, expected, strict=True
                )
            }
            right = all(error.within(reference.TOLERANCE[self.dtype]) for error in errors.values())
            note = "; ".join(f"{name} error {error}" for name, error in errors.items())
            return Result("ok" if right else "wrong", seconds * 1e6, note)

        results = {name: attempt(partial(measure, one)) for name, one in self.contenders.items()}
        touched = mean(len(batch.ids.unique()) for batch in batches) * row.expert_bytes(self.dtype)
        return Cell(
            group=row.name,
            label=f"T={tokens}",
            floor_us=_PASSES * self._rates.floor(shape.flops(tokens), touched) * 1e6,
            results=self._with_peers(results, row, tokens),
            details={
                **shape._asdict(),
                "tokens": tokens,
                "skew": row.maxvio,
                "maxvio": round(mean(skew.maxvio(b.ids, shape.experts) for b in batches), 2),
            },
        )


def _step(contender: Contender, batch: Batch, matrices: Matrices, grad: Tensor) -> Step:
    # New leaves each time: autograd ties a leaf to the stream that first used it.
    leaves = [t.detach().requires_grad_() for t in (batch.x, batch.weights, *matrices)]
    with torch.enable_grad():
        y = contender(Matrices(*leaves[2:]))(leaves[0], batch.ids, leaves[1])
    return Step(y.detach(), *torch.autograd.grad(y, leaves, grad))


def _expected(batch: Batch, matrices: Matrices, grad: Tensor, sample: Tensor, expert: int) -> Step:
    """In float64: the rows of the sampled tokens, and the matrices of one expert."""
    few = batch.take(sample)
    rows = reference.experts_gradients(grad[sample], *few, *matrices, parameters=False)
    gate_up, down = (tensor[expert, None] for tensor in matrices)
    own = reference.experts_gradients(
        grad, batch.x, batch.ids - expert, batch.weights, gate_up, down
    )
    y = reference.experts(*few, *matrices)
    return Step(y, rows["x"], rows["weights"], own["gate_up"][0], own["down"][0])
