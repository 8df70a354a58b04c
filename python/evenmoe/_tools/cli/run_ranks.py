"""``evenmoe run --ranks``: one layer on ranks that are threads."""

import argparse
from typing import Any

from torch import Tensor

from evenmoe import QuantizedTensor, experts
from evenmoe._tools import reference
from evenmoe._tools.bench import link, skew, timing, workload
from evenmoe._tools.bench.ranks import (
    Program,
    ThreadRanks,
    compare,
    copied_experts,
    gather,
    real_rows,
)
from evenmoe._tools.cli import options


def measure(
    arguments: argparse.Namespace,
    shape: workload.Shape,
    batch: workload.Batch,
    parameters: dict[str, Any],
) -> tuple[dict[str, str], reference.Deviation]:
    """The lines to print, and the error of the result."""
    device, ranks, tokens = arguments.device, arguments.ranks, arguments.tokens
    (_, hidden, _, count, top_k), (x, ids, _) = shape, batch
    devices = options.rank_devices(arguments)
    if arguments.skew is not None:
        ids = (
            skew.Router(ranks, tokens, count, top_k, device).find(arguments.skew).ids.flatten(0, 1)
        )
        batch = batch._replace(ids=ids)

    def share(value: Any, rank: int) -> Any:
        if not isinstance(value, Tensor | QuantizedTensor):
            return value
        each = value.shape[0] // ranks
        return value[rank * each : (rank + 1) * each].to(devices[rank])

    inputs = [workload.Batch(*(share(tensor, r) for tensor in batch)) for r in range(ranks)]
    own = [{name: share(value, r) for name, value in parameters.items()} for r in range(ranks)]

    sizes = tokens, hidden, top_k, count
    settings = {"balance": arguments.balance, "transport": arguments.transport}
    with ThreadRanks(devices, sizes, dtype=x.dtype, **settings) as group:

        def call(rank: int) -> Tensor:
            buffer = group.buffers[rank]
            return experts(*inputs[rank], **own[rank], kernel=arguments.kernel, buffer=buffer)

        program = Program(group, call)
        (seconds,) = compare([program], timing.Budget.for_cell(device, tokens))
        group.check()
        plans = group.each(lambda rank: group.buffers[rank].plan(inputs[rank].ids))
        memory, transport = group.buffers[0].memory_bytes, group.buffers[0].transport

    sample = workload.sample(len(x), device)
    expected = reference.ExpectedAcrossRanks(*batch.take(sample), **parameters)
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
