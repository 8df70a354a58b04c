"""The baseline: the whole block from torch._grouped_mm, under torch.compile."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evenmoe._tools.bench import workload
from evenmoe._tools.bench.workload import Matrices, Shape

# Inductor sorts up to this many keys in one kernel of its own.
_SMALL_SORT = 512
_MAX_WORKERS = 10
_CONTEXT_BYTES = 2 << 30


def pipeline(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Never waits for the host and uses no atomics."""
    tokens, top_k = ids.shape
    picks = ids.flatten()
    # Narrow keys halve the passes of the radix sort.
    order = (picks if len(picks) <= _SMALL_SORT else picks.short()).argsort(stable=True)
    experts = torch.arange(len(gate_up), dtype=ids.dtype, device=x.device)
    ends = (picks <= experts[:, None]).sum(1, dtype=torch.int32)

    gate, up = torch._grouped_mm(x[order // top_k], gate_up.mT, ends).chunk(2, dim=1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)

    places = torch.arange(len(order), device=x.device)
    row_of = torch.empty_like(order).scatter_(0, order, places).view(tokens, top_k)
    # Unrolled, the gather and the weighted sum fuse into one pointwise kernel.
    y = rows[row_of[:, 0]] * weights[:, :1]
    for pick in range(1, top_k):
        y = y + rows[row_of[:, pick]] * weights[:, pick, None]
    return y.to(x.dtype)


def _inductor(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    # The indices are a permutation, so checking them would only slow the baseline. There are
    # too few kernels to repay starting a pool of compilers.
    with torch._inductor.config.patch(assert_indirect_indexing=False, compile_threads=1):
        return compile_fx(graph, inputs)


def contender(matrices: Matrices) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    if matrices.down.dtype != torch.bfloat16:
        raise NotImplementedError("torch._grouped_mm compiles for bfloat16 only")
    compiled = torch.compile(pipeline, fullgraph=True, dynamic=False, backend=_inductor)
    return partial(compiled, gate_up=matrices.gate_up, down=matrices.down)


def precompile(cells: Sequence[tuple[Shape, int]], device: torch.device) -> None:
    """Fills Inductor's cache on disk from several processes. A failure here only costs time."""
    workers = min(len(cells), (os.cpu_count() or 1) * 2 // 3, _MAX_WORKERS)
    if device.type == "cuda":
        largest = max(6 * shape.experts * shape.hidden * shape.inner for shape, _ in cells)
        workers = min(workers, torch.cuda.mem_get_info(device)[0] // (largest + _CONTEXT_BYTES))
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            wait([pool.submit(_compile_only, shape, tokens, device) for shape, tokens in cells])


def _compile_only(shape: Shape, tokens: int, device: torch.device) -> None:
    """Runs no compiled kernel: tuning one on a GPU that others share would pick at random."""

    def backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
        _inductor(graph, inputs)
        return lambda *_: (inputs[0],)

    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.compiler.reset()
    torch.cuda.empty_cache()
    batch = workload.random_batch(shape, tokens, torch.bfloat16, device)
    matrices = workload.empty_matrices(shape, torch.bfloat16, device)
    with torch.no_grad():
        torch.compile(pipeline, fullgraph=True, dynamic=False, backend=backend)(*batch, *matrices)
