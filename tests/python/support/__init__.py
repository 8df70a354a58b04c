"""Builds problems on the CPU, and runs them on a device in poisoned, guarded memory."""

from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

import evenmoe
from evenmoe import Activation, QuantizedTensor, ops
from evenmoe._tools import reference

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
KINDS = ["silu", "gelu", "gelu_tanh", "relu2", "identity", "situ", "silu_clamp"]
GATES = {"halves": {}, "interleaved": {"interleaved": True}, "ungated": {"gated": False}}
GPT_OSS = Activation(interleaved=True, alpha=1.702, limit=1.5, up_offset=1.0)
SITU = Activation("situ", gate_cap=2.0, up_cap=1.5)
SCORINGS = ["softmax", "sigmoid", "sqrtsoftplus"]
POISON = 0x7FC1  # Repeated, a NaN of every float type and an index far out of range.
GUARD_BYTES = 4096

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=["bf16", "fp16", "fp32"])
each_layout = pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
# Tests that take gigabytes of a GPU share one worker, so that they run one at a time.
large = pytest.mark.xdist_group("large")


class Target(NamedTuple):
    device: torch.device
    kernel: str

    def __str__(self):
        return f"{self.device.type}-{self.kernel}"


class Guarded:
    """A poisoned tensor between two bands that nothing may write."""

    def __init__(self, shape, dtype, device, shift=0):
        self.start = GUARD_BYTES + shift
        self.end = self.start + torch.Size(shape).numel() * dtype.itemsize
        words = (self.end + GUARD_BYTES) // 2
        self.memory = torch.full((words,), POISON, dtype=torch.int16, device=device).view(
            torch.uint8
        )
        self.tensor = self.memory[self.start : self.end].view(dtype).view(shape)
        self.before = self.bands()

    def bands(self):
        return torch.cat([self.memory[: self.start], self.memory[self.end :]])

    def intact(self):
        return torch.equal(self.bands(), self.before)


def scores_of(logits, scoring):
    if scoring == "sqrtsoftplus":
        return torch.nn.functional.softplus(logits, threshold=40).sqrt()
    return logits.softmax(1) if scoring == "softmax" else logits.sigmoid()


def skip_without(package):
    """Unlike importorskip, it lets a package fail that is installed but lacks one of its own."""
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")


def problem(
    tokens=4,
    hidden=128,
    inner=128,
    experts=4,
    top_k=2,
    *,
    dtype=torch.bfloat16,
    activation=None,
    bias=None,
    transposed=False,
    ids=None,
):
    """Keyword arguments for experts(), scaled so that every stage has values near 1."""
    activation = activation or Activation()
    channels = 2 * inner if activation.gated else inner

    def matrices(width, depth):
        values = (torch.randn(experts, width, depth) / depth**0.5).to(dtype)
        return values.mT.contiguous().mT if transposed else values

    if ids is None:
        ids = torch.randint(experts, (tokens, top_k), dtype=torch.int32)
    arguments = {
        "x": torch.randn(len(ids), hidden).to(dtype),
        "ids": ids,
        "weights": torch.rand(ids.shape) + 0.5,
        "gate_up": matrices(channels, hidden),
        "down": matrices(hidden, inner),
        "activation": activation,
    }
    if bias is not None:
        arguments["gate_up_bias"] = (torch.randn(experts, channels) / 2).to(bias)
        arguments["down_bias"] = (torch.randn(experts, hidden) / 2).to(bias)
    return arguments


def ids_with_counts(counts):
    """[T, 1] ids, shuffled, that give expert e counts[e] rows."""
    ids = torch.repeat_interleave(torch.tensor(counts))
    return ids[torch.randperm(len(ids)), None].int()


def moved(value, device):
    """Copies tensors to the device, keeping their strides and their offsets into memory."""
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(moved(item, device) for item in value)
    if isinstance(value, ops.Precision):
        return ops.Precision(**moved(vars(value), device))
    if isinstance(value, QuantizedTensor):
        return QuantizedTensor._from_stored(moved(value._stored, device), value._spec)
    if not isinstance(value, torch.Tensor):
        return value
    memory = memory_of(value, value.dtype).to(device, copy=True)
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def memory_of(tensor, dtype=torch.uint8):
    """The whole allocation that a tensor lies in."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def embedded(tensor, *, offset=0, padding=0, step=1, fill=float("nan")):
    """The same values as a view: shifted, with padded rows and gaps between columns."""
    *outer, width = tensor.shape
    row = width * step + padding
    memory = torch.full((offset + torch.Size(outer).numel() * row,), fill, dtype=tensor.dtype)
    return memory[offset:].view(*outer, row)[..., : width * step : step].copy_(tensor)


def run(target, arguments):
    """The result of experts() on the target, back on the CPU."""
    arguments = moved(arguments, target.device)
    x = arguments["x"]
    plan = evenmoe.plan_experts(**arguments, kernel=target.kernel)
    assert target.kernel in ("auto", plan.gate_up, plan.gate_up.removesuffix("_token"))
    out = Guarded(x.shape, x.dtype, x.device)
    workspace = Guarded([plan.workspace_bytes], torch.uint8, x.device, shift=3)
    evenmoe.experts(**arguments, out=out.tensor, workspace=workspace.tensor, kernel=target.kernel)
    assert out.intact(), "wrote outside the output"
    assert workspace.intact(), "wrote outside the workspace"
    return out.tensor.cpu()


def check(target, arguments, *, awkward=False):
    """Compares with the reference; None if the kernel refused, as it must what it cannot run.

    Hopper kernels cannot run fp32, widths that are no multiple of 8, or `awkward` memory.
    """
    x, down = arguments["x"], arguments["down"]
    awkward = awkward or x.dtype == torch.float32 or any(size % 8 for size in down.shape[1:])
    if awkward and target.kernel.startswith("hopper") and arguments["ids"].numel() > 0:
        with pytest.raises(evenmoe.InapplicableError, match=f"experts: .*{target.kernel}.* needs"):
            run(target, arguments)
        return None
    y = run(target, arguments)
    assert_close(y, reference.experts(**arguments))
    return y


def assert_close(got, expected):
    deviation = reference.deviation(got, expected)
    assert deviation.within(reference.TOLERANCE[got.dtype]), describe(got, expected, deviation)


def describe(got, expected, deviation):
    """Says which rows and columns are wrong, which usually names the faulty tile."""
    if got.shape != expected.shape or got.dim() != 2:
        return f"{deviation}; shapes {list(got.shape)} and {list(expected.shape)}"
    got, expected = got.detach().cpu().double(), expected.detach().cpu().double()
    scale = expected.abs().clamp(min=expected.square().mean().sqrt())
    wrong = ~((got - expected).abs() <= 0.05 * scale)
    rows, columns = (wrong.any(axis).nonzero().flatten().tolist() for axis in (1, 0))
    return (
        f"{deviation}; {int(got.isnan().sum())} NaNs in {list(got.shape)}; far off: "
        f"{len(rows)} rows {rows[:12]}, {len(columns)} columns {columns[:12]}..{columns[-1:]}"
    )


def assert_identical(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    dense = {"memory_format": torch.contiguous_format}  # A lone element may have any stride.
    got, expected = (t.detach().cpu().flatten().clone(**dense) for t in (got, expected))
    assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))
