"""``evenmoe run --ranks``: one layer on ranks that are threads."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evenmoe._experts.call import experts
from evenmoe._nn.moe import MoE
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._tools import reference
from evenmoe._tools.bench import link, skew, timing, workload
from evenmoe._tools.bench.cohort import Cohort, Program, compare, copied_experts, gather, real_rows
from evenmoe._tools.bench.ep_check import Expected
from evenmoe._tools.cli import options


def add_transport(add: Callable[..., object]) -> None:
    add(
        "--transport",
        choices=["auto", "symmetric", "collective"],
        default="auto",
        help="(default: auto)",
    )


def measure(
    arguments: argparse.Namespace, layer: MoE
) -> tuple[dict[str, str], reference.Deviation]:
    """The lines to print, and the error of the result."""
    device, ranks, tokens = arguments.device, arguments.ranks, arguments.tokens
    (count, hidden, _), top_k = layer.down.shape, layer.top_k
    devices = options.rank_devices(arguments)
    x = torch.randn(ranks * tokens, hidden, dtype=layer._dtype, device=device)
    weights, ids = layer.route(x)
    if arguments.skew is not None:
        router = skew.Router(ranks, tokens, count, top_k, device)
        ids = router.find(arguments.skew).ids.flatten(0, 1)
    batch, parameters = workload.Batch(x, ids, weights), layer._expert_arguments()

    def share(value: Any, rank: int) -> Any:
        if not isinstance(value, Tensor | QuantizedTensor):
            return value
        each = value.shape[0] // ranks
        return value[rank * each : (rank + 1) * each].to(devices[rank])

    inputs = [workload.Batch(*(share(tensor, r) for tensor in batch)) for r in range(ranks)]
    own = [{name: share(value, r) for name, value in parameters.items()} for r in range(ranks)]

    sizes = tokens, hidden, top_k, count
    settings = {"balance": arguments.balance, "transport": arguments.transport}
    with Cohort(devices, sizes, dtype=x.dtype, **settings) as cohort:

        def call(rank: int) -> Tensor:
            buffer = cohort.buffers[rank]
            return experts(*inputs[rank], **own[rank], kernel=arguments.kernel, buffer=buffer)

        program = Program(cohort, call)
        (seconds,) = compare([program], timing.Budget.for_cell(device, tokens))
        cohort.check()
        plans = cohort.each(lambda rank: cohort.buffers[rank].plan(inputs[rank].ids))
        memory, transport = cohort.buffers[0].memory_bytes, cohort.buffers[0].transport

    sample = workload.sample(len(x), device)
    expected = Expected(*batch.take(sample), **parameters)
    before = (ids.flatten() // (count // ranks)).bincount(minlength=ranks).tolist()
    after = [real_rows(plan) for plan in plans]
    width = len(str(max(before + after)))

    def rows(counts: list[int]) -> str:
        listed = " ".join(f"{n:{width}}" for n in counts)
        excess = max(counts) * ranks / sum(counts)
        return f"{listed} rows a rank; the busiest has {excess:.2f} times the mean"

    reached, most = skew.maxvio(ids, count), count / top_k - 1
    lines = {
        "ranks": f"{ranks}, with {memory / 2**20:,.1f} MiB of buffer each",
        "link": link.describe(devices, transport),
        "tokens": f"{tokens} a rank, maxvio {reached:.3g} (this layer's limit is {most:.3g})",
        "before": rows(before),
        "after": rows(after),
        "balance": f"{arguments.balance}, copying {copied_experts(plans[0])} experts",
        "time": f"{seconds * 1e6:,.1f} us for the experts on the slowest rank",
    }
    return lines, expected.deviation(gather(program.outputs, device)[sample])
