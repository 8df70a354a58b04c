"""Builds problems for grouped_matmul on a device, and their results from float64 products."""

import torch

import evenmoe
from evenmoe import QuantizedTensor, ops
from evenmoe._tools import reference
from evenmoe._tools.reference import Deviation
from support import Guarded, describe

NAN = float("nan")
MX_FORMATS = {"mxfloat4_e2m1": "mxfp4", "mxfloat8_e4m3fn": "mxfp8", "mxfloat8_e5m2": "mxfp8_e5m2"}
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]
TOLERANCE = Deviation(max=0.02, rms=0.004)
MX_TOLERANCE = Deviation(max=0.4, rms=0.04)


def type_named(name):
    """A torch.dtype, or the name of an MX format."""
    return MX_FORMATS.get(name) or getattr(torch, name)


def powers_of_two(shape, low, high, device):
    return torch.randint(low, high + 1, shape, device=device).float().exp2()


class Rows:
    """Random values of a type, stored with K last.

    One wrong rounding of an fp8 result would break the tolerance, so the products of fp8 values
    must sum exactly in fp32, in any order: they are powers of two, and MX values lie on a grid.
    """

    def __init__(self, shape, kind, device):
        self.kind, self.scales = kind, None
        if isinstance(kind, str):
            draw = torch.randn(shape, device=device).mul_(2**10).round_().div_(2**10)
            q = evenmoe.quantize(draw, kind)
            self.data, self.scales, self.values = q.data, q.scales, q.dequantize(torch.float32)
        else:
            draw = powers_of_two(shape, -7, -4, device) if kind in FP8 else None
            self.data = (torch.randn(shape, device=device) if draw is None else draw).to(kind)
            self.values = self.data.float()

    def placed(self, count, places, picks=slice(None)):
        """An operand with the picked entries at these places of its first axis, and NaN between."""

        def spread(tensor, nan):
            raw = tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
            result = raw.new_full((count, *raw.shape[1:]), nan)
            result[places] = raw[picks]
            return result.view(tensor.dtype)

        data = spread(self.data, -128 if self.kind == torch.float8_e4m3fnuz else -1)
        if self.scales is None:
            return data
        return QuantizedTensor(data, spread(self.scales, -1), self.kind)


class Problem:
    """One matmul, whose arguments hold NaN wherever it must not read.

    A row's input is the same with and without the gather, so all crossings share one product.
    """

    def __init__(
        self, device, m=20, n=64, k=96, mode="ragged", x=torch.float32, w=None, *,
        experts=5, top_k=2, shards=1, fast=False,
    ):  # fmt: skip
        self.device, self.mode, self.tokens = device, mode, m
        self.kind = "mxfp8" if isinstance(x, str) else x
        self.top_k = top_k if mode == "ragged" else 1
        self.count = 1 if mode == "plain" else experts // shards
        self._route(experts, shards)
        self._draw_inputs(k, x)
        self._draw_weights(n, k, w or x, fast)
        self.x_scale = torch.tensor([1.25], device=device) if x in FP8 else None
        self.product = torch.empty(self.live, n, dtype=torch.float64, device=device)
        for index, expert in enumerate(self.used.tolist()):
            rows = self.expert_of == expert
            scale = 1.0 if self.w_scale is None else self.w_scale[expert].item()
            matrix = self._matrices.values[index].double() * scale * (1.25 if x in FP8 else 1)
            self.product[rows] = self._inputs.values[self.token_of[rows]].double() @ matrix.T
        self.bias = torch.full((self.count, n), NAN, device=device)
        self.bias[self.used] = torch.randn(len(self.used), n, device=device)
        self.gammas = self.for_rows(powers_of_two([self.live], -5, -1, device))

    def _route(self, experts, shards):
        self.routing = self.gather = self.scatter = None
        if self.mode == "batched":
            self.rows = self.live = self.count * self.tokens
            self.token_of = torch.arange(self.rows, device=self.device)
            self.expert_of = self.token_of // max(self.tokens, 1)
        elif self.mode == "plain":
            self.rows = self.live = self.tokens
            self.token_of = torch.randperm(self.tokens, device=self.device)
            self.expert_of = torch.zeros_like(self.token_of)
            slots, rows = self.token_of.int(), self.token_of.argsort().int()
            self.gather, self.scatter = ops.GatherIndex(slots, rows), ops.ScatterIndex(rows, slots)
        else:
            logits = torch.randn(self.tokens, experts, device=self.device).half()
            tables = ops.routing(logits, self.top_k, simulated_ep=shards)
            self.routing, self.gather, self.scatter = tables
            self.expert_of = torch.repeat_interleave(self.routing.hist.long())
            self.rows, self.live = self.tokens * self.top_k, len(self.expert_of)
            self.token_of = self.gather.src[: self.live].long() // self.top_k
        self.used = self.expert_of.unique()

    def _draw_inputs(self, k, kind):
        count = self.rows if self.mode == "batched" else self.tokens
        self._inputs = Rows((count, k), kind, self.device)
        read = self.token_of.unique()
        self.by_token = self._inputs.placed(count, read, read)
        self.by_row = self._inputs.placed(self.rows, slice(self.live), self.token_of)
        if self.mode == "batched":
            shape = (self.count, self.tokens)
            self.by_row = self.by_token = reshaped(self.by_row, lambda t: t.unflatten(0, shape))

    def _draw_weights(self, n, k, kind, fast):
        self._matrices = Rows((len(self.used), n, k), kind, self.device)
        w = self._matrices.placed(self.count, self.used)
        if self.mode == "plain":
            w = reshaped(w, lambda tensor: tensor[0])
        if kind == "mxfp4":
            w = w.with_layout("fast" if fast else "standard")
        self.w = w.transpose(-1, -2)
        if kind in (torch.float16, torch.bfloat16, torch.float32):
            self.w = self.w.contiguous()
        scales = torch.tensor([1.5, 1.25], device=self.device).repeat(self.count)[: self.count]
        self.w_scale = scales if kind in FP8 else None

    def for_rows(self, values):
        """A value for each live row, and NaN for the rest."""
        return torch.cat([values, values.new_full([self.rows - self.live], NAN)])

    def arguments(self, gather=False, scatter=False, **precision):
        return {
            "x": self.by_token if gather else self.by_row,
            "w": self.w,
            "bias": self.bias[0] if self.mode == "plain" else self.bias,
            "routing": self.routing,
            "gather": self.gather if gather else None,
            "scatter": self.scatter if scatter else None,
            "precision": ops.Precision(x_scale=self.x_scale, w_scale=self.w_scale, **precision),
        }

    def results(self, betas=None, gammas=None, out_alpha=1.0, activation=None):
        """The live rows, each rounded once to fp32."""
        bias = self.bias[self.expert_of].double()
        if betas is not None:
            bias = bias * betas[: self.live, None]
        rows = (self.product + bias) * out_alpha
        if activation is not None:
            rows = reference.activate(rows, activation)
        return (rows if gammas is None else rows * gammas[: self.live, None]).float()

    def summed(self, rows):
        """Each token's rows, added in fp32 by ascending pick. Row -1 is zeros."""
        rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
        return sum(rows[picks] for picks in self.scatter.src.view(-1, self.top_k).long().T)

    def expected(self, kind, scatter=False, split_k=1, scale=1.0, **terms):
        """The output before it is scaled and rounded, and the largest magnitude on the way."""
        rows = self.results(**terms)
        largest = rows.abs().max() if rows.numel() else 0
        if not scatter:
            return rows, largest
        if self.top_k > 1 and split_k == 1:
            sums = self.summed(rounded(rows / scale, kind) * scale)
            return sums, max(largest, sums.abs().max())
        sums = self.summed(rows)
        return sums, sums.abs().max()

    def live_rows(self, y, scatter=False):
        """The specified part of an output, as one fp32 matrix."""
        values = y.float() if isinstance(y, torch.Tensor) else y.dequantize(torch.float32)
        return values.flatten(0, -2)[: None if scatter else self.live]

    def fault(self, settings=None, gather=False, scatter=False, *, kind=None, limit=None, **terms):
        """Runs the matmul, and says what is wrong with its output and reported scale, or None."""
        kind, split_k = kind or self.kind, settings.split_k if settings else 1
        scale, reported = 4.0 if kind in FP8 else 1.0, torch.zeros(1, device=self.device)
        scales = (
            {"expected_scale": reported + scale, "actual_scale": reported} if kind in FP8 else {}
        )
        expected, largest = self.expected(kind, scatter, split_k, scale, **terms)
        rows = [self.tokens if scatter else self.rows]
        shape = [
            *([self.count, self.tokens] if self.mode == "batched" else rows),
            expected.shape[1],
        ]
        arguments = self.arguments(gather, scatter, **scales)
        y = run(shape, kind, self.device, **arguments, **terms, settings=settings)
        if scales and not abs(reported.item() - scale_for(largest, kind)) <= 1e-10:
            return f"actual_scale {reported.item()!r}, not {scale_for(largest, kind)!r}"
        return mismatch(self.live_rows(y, scatter), expected / scale, kind, limit)


def reshaped(operand, change):
    if isinstance(operand, torch.Tensor):
        return change(operand)
    return QuantizedTensor(change(operand.data), change(operand.scales), operand.format)


def rounded(values, kind):
    """fp32 values as an output of this type holds them."""
    if kind == "mxfp8":
        return evenmoe.quantize(values, kind).dequantize(torch.float32)
    if kind in FP8:
        values = values.clamp(-torch.finfo(kind).max, torch.finfo(kind).max)
    return values.to(kind).float()


def mismatch(got, expected, kind, limit=None):
    """What is wrong with a result, or None. The reference of a one-byte result is rounded first."""
    if kind == "mxfp8" or kind in FP8:
        expected = rounded(expected, kind)
    deviation = reference.deviation(got, expected)
    if deviation.within(limit or (MX_TOLERANCE if kind == "mxfp8" else TOLERANCE)):
        return None
    return describe(got, expected, deviation)


def scale_for(largest, dtype):
    """What actual_scale must be within 1e-10 of."""
    limit = 65472.0 if dtype == torch.float16 else torch.finfo(dtype).max
    return (torch.as_tensor(largest).cpu() * torch.tensor(1 / limit)).item()


def run(shape, kind, device, **arguments):
    """The result, written to poisoned, guarded memory by way of such a workspace."""
    if kind == "mxfp8":
        blocks = (*shape[:-1], -(-shape[-1] // 32))
        guards = [Guarded(shape, torch.float8_e4m3fn, device), Guarded(blocks, torch.uint8, device)]
        out = QuantizedTensor(guards[0].tensor, guards[1].tensor, kind)
    else:
        guards = [Guarded(shape, kind, device)]
        out = guards[0].tensor
    size = ops.plan_grouped_matmul(**arguments, out=out).workspace_bytes
    workspace = Guarded([size], torch.uint8, device, shift=3)
    assert ops.grouped_matmul(**arguments, out=out, workspace=workspace.tensor) is out
    assert all(guard.intact() for guard in guards), "wrote outside the output"
    assert workspace.intact(), "wrote outside the workspace"
    return out
