"""Time and peak memory at the usual size, and at ten times the tokens, the experts and the ranks.

On the CPU, time is the process's CPU time with one thread a rank, so other load counts little, and
memory is the rise in resident pages. On a GPU they are elapsed time and PyTorch's allocations.
Inputs are not counted; a buffer's own memory is. docs/limits.md has the results.
"""

import argparse
import ctypes
import gc
import io
import json
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

import evenmoe
from evenmoe._sharding import dry_run
from evenmoe._tools import cli
from evenmoe._tools.bench.ranks import Program, ThreadRanks
from evenmoe._tools.bench.workload import Shape
from evenmoe._tools.cli import options
from evenmoe._tools.plan import steps

TOP_K, MAXVIO, FACTOR = 8, 2.0, 10
WIDTHS = {"cpu": 64, "cuda": 512}  # H and I. Narrow, or the matmuls would hide all else.
MIN_RUNS, MIN_SECONDS = 3, 0.2
DTYPE = torch.bfloat16


class Size(NamedTuple):
    tokens: int = 4096  # On each rank.
    experts: int = 160  # Which 8 and 80 ranks divide.
    ranks: int = 8


class Cost(NamedTuple):
    seconds: float
    bytes: int


def seconds_of(call: Callable[[], object], device: torch.device) -> float:
    """The least of a few runs."""
    clock = time.perf_counter if device.type == "cuda" else time.process_time
    samples: list[float] = []
    while len(samples) < MIN_RUNS or sum(samples) < MIN_SECONDS:
        start = clock()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        samples.append(clock() - start)
    return min(samples)


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # Or the call would reuse resident pages unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Lowers the peak to what is resident now.
    before = resident_peak()
    call()
    return resident_peak() - before


def resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(call: Callable[[], object], device: torch.device) -> Cost:
    return Cost(seconds_of(call, device), peak_bytes(call, device))


@cache
def draw_ids(size: Size) -> Tensor:
    """[R, T, K]"""
    shape = Shape("", 1, 1, size.experts, TOP_K)
    return steps.from_skew(shape, MAXVIO, size.ranks, size.tokens, 1).steps[0].ids()


def layer_inputs(size: Size, device: torch.device) -> list[Tensor]:
    width, (tokens, experts, _) = WIDTHS[device.type], size
    shapes = (tokens, width), (tokens, TOP_K), (experts, 2 * width, width), (experts, width, width)
    x, *others = (torch.randn(shape, dtype=DTYPE, device=device) / 8 for shape in shapes)
    return [x, draw_ids(size)[0].to(device), *others]


def route(size: Size, device: torch.device) -> Cost:
    logits = torch.randn(size.tokens, size.experts, device=device)
    return measure(partial(evenmoe.route, logits, TOP_K), device)


def align(size: Size, device: torch.device) -> Cost:
    ids = draw_ids(size)[0].to(device)
    return measure(partial(evenmoe.ops.align_block_size, ids, 64, size.experts), device)


def forward(size: Size, device: torch.device) -> Cost:
    return measure(partial(evenmoe.experts, *layer_inputs(size, device)), device)


def backward(size: Size, device: torch.device) -> Cost:
    inputs = layer_inputs(size, device)
    leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    y = evenmoe.experts(*inputs)
    call = partial(torch.autograd.grad, y, leaves, torch.ones_like(y), retain_graph=True)
    return measure(call, device)


def across_ranks(size: Size, device: torch.device, *, move: bool) -> Cost:
    """Planning alone, or with dispatch and combine. Memory is that of all ranks."""
    width, ids = WIDTHS[device.type], draw_ids(size).to(device)
    x = torch.randn(size.tokens, width, dtype=DTYPE, device=device)
    with ThreadRanks([device] * size.ranks, (size.tokens, width, TOP_K, size.experts)) as group:

        def call(rank: int) -> object:
            buffer = group.buffers[rank]
            if not move:
                return buffer.plan(ids[rank])
            rows, _, _, plan = buffer.dispatch(x, None, ids[rank], zero_copy=True)
            return buffer.combine(plan, rows, zero_copy=True)

        step = partial(group.each, call)
        if device.type == "cuda":
            seconds = min(Program(group, call).sample(MIN_SECONDS))
        else:
            seconds = seconds_of(step, device)
        held = sum(buffer.memory_bytes for buffer in group.buffers) if move else 0
        cost = Cost(seconds, held + peak_bytes(step, device))
        group.check()
    return cost


def planner(size: Size, device: torch.device) -> Cost:
    """On the CPU the ranks plan in turn, on one thread, so that no wait is counted."""
    if device.type == "cuda":
        return across_ranks(size, device, move=False)
    return measure(partial(dry_run, draw_ids(size), size.experts, "exact", 128, 0), device)


def plan_command(size: Size, device: torch.device) -> Cost:
    """From a CSV trace of one step to the table and the plot."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        np.savetxt(f"{folder}/trace.csv", draw_ids(size).flatten(0, 1).numpy(), "%d", ",")
        command = ["plan", f"{folder}/trace.csv", "--json", f"{folder}/plan.json"]
        command += ["--shape", f"2048,768,{size.experts},{TOP_K}", "--ranks", str(size.ranks)]

        def call() -> None:
            if cli.main(command) != 0:
                raise RuntimeError("evenmoe plan failed")

        return measure(call, device)


def loading(size: Size, device: torch.device) -> Cost:
    """A tensor for each matrix of each expert, as most checkpoints have."""
    width, block = WIDTHS["cpu"], "model.layers.0.mlp"
    tensors = {f"{block}.gate.weight": torch.ones(size.experts, width, dtype=DTYPE)}
    for expert in range(size.experts):
        for name in ("gate", "up", "down"):
            matrix = torch.ones(width, width, dtype=DTYPE)
            tensors[f"{block}.experts.{expert}.{name}_proj.weight"] = matrix
    config = {"model_type": "olmoe", "num_hidden_layers": 1, "num_experts": size.experts}
    config |= {"num_experts_per_tok": TOP_K, "hidden_size": width, "intermediate_size": width}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(tensors, f"{folder}/model.safetensors")
        return measure(partial(evenmoe.MoE.from_pretrained, folder, device=device), device)


ONE_RANK = "tokens", "experts"
CASES: dict[str, tuple[Callable[[Size, torch.device], Cost], tuple[str, ...]]] = {
    "route": (route, ONE_RANK),
    "align": (align, ONE_RANK),
    "forward": (forward, ONE_RANK),
    "backward": (backward, ONE_RANK),
    "planner": (planner, Size._fields),
    "exchange": (partial(across_ranks, move=True), Size._fields),
    "plan": (plan_command, Size._fields),
    "loading": (loading, ("experts",)),
}


def cell(cost: Cost, usual: Cost | None = None) -> str:
    milliseconds, megabytes = f"{cost.seconds * 1e3:,.2f} ms", f"{cost.bytes / 1e6:,.1f} MB"
    if usual is None:
        return f"{milliseconds}, {megabytes}"
    return f"{milliseconds} ({cost.seconds / usual.seconds:.1f}x), {megabytes}"


def main() -> None:
    options.widen_queues()
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_device(parser)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="(default: all that suit)")
    arguments = parser.parse_args()
    device, usual = arguments.device, Size()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # One GPU cannot be shared by 80 ranks, and `evenmoe plan` does not use it.
    gpu = device.type == "cuda"
    axes = ONE_RANK if gpu else Size._fields
    names = arguments.cases or [name for name in CASES if not (gpu and name == "plan")]

    print(f"{usual}, K={TOP_K}, H=I={WIDTHS[device.type]}, {DTYPE}, {device}\n")
    print("| | usual | " + " | ".join(f"{FACTOR}x {axis}" for axis in axes) + " |")
    print("|---" * (len(axes) + 2) + "|")
    for name in names:
        case, own_axes = CASES[name]
        base = case(usual, device)
        cells = [name, cell(base)]
        for axis in axes:
            larger = usual._replace(**{axis: FACTOR * getattr(usual, axis)})
            cells.append(cell(case(larger, device), base) if axis in own_axes else "")
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
