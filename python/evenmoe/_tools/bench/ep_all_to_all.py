"""The collective transport beside a plain all_to_all_single layer, on CPU processes over Gloo."""

import dataclasses
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, distributed

from evenmoe import experts
from evenmoe._tools import reference
from evenmoe._tools.bench import workload
from evenmoe._tools.bench.ep_setting import Record, Setting
from evenmoe._tools.bench.ranks import copied_experts, real_rows
from evenmoe._tools.bench.suite import status
from evenmoe.ep import Buffer

_PLAIN = "all_to_all_single"
_MIN_SAMPLES = 5


def measure(setting: Setting) -> Iterator[Record]:
    threads = max(1, torch.get_num_threads() // setting.ranks)
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(setting.ranks, context) as pool,
    ):
        store = str(Path(folder, "store"))
        work = partial(_process, dataclasses.replace(setting), store, threads)
        records, *_ = pool.map(work, range(setting.ranks))
    yield from records


def plain_layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """A row for each pick goes to its expert's owner, in three exchanges.

    It multiplies with evenmoe's kernels, which gather while they load, so that only the exchange
    differs. Sending and summing each take one pass over the rows.
    """
    ranks, own = distributed.get_world_size(), len(down)
    order = ids.flatten().argsort(stable=True)
    counts = ids.flatten().bincount(minlength=ranks * own)
    coming = torch.empty_like(counts)
    distributed.all_to_all_single(coming, counts)
    sent, received = (sizes.view(ranks, own).sum(1).tolist() for sizes in (counts, coming))

    rows = x.new_empty(sum(received), x.shape[1])
    distributed.all_to_all_single(rows, x.index_select(0, order // ids.shape[1]), received, sent)
    local = torch.arange(own).repeat(ranks).repeat_interleave(coming)[:, None]
    outputs = experts(rows, local, torch.ones(local.shape), gate_up, down)
    back = x.new_empty(len(order), x.shape[1])
    distributed.all_to_all_single(back, outputs, sent, received)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order))).view(ids.shape)
    return torch.nn.functional.embedding_bag(
        places, back, mode="sum", per_sample_weights=weights.to(x.dtype)
    )


def _process(setting: Setting, store: str, threads: int, rank: int) -> list[Record]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(threads)
    # Not a file:// URL, which PyTorch does not unquote: with a space in it, ranks never meet.
    files = distributed.FileStore(store, setting.ranks)  # type: ignore[attr-defined]
    timeout = timedelta(seconds=setting.timeout)
    distributed.init_process_group("gloo", None, timeout, setting.ranks, rank, files)
    try:
        return list(_records(setting, rank))
    finally:
        distributed.destroy_process_group()


def _records(setting: Setting, rank: int) -> Iterator[Record]:
    torch.manual_seed(0)
    shape, x = setting.shape, setting.x[rank]
    matrices = workload.random_matrices(shape, setting.dtype, setting.device)
    own = [tensor.chunk(setting.ranks)[rank] for tensor in matrices]
    weights = torch.randn(setting.tokens, shape.top_k).softmax(1)
    copy_cost = setting.copy_cost or _copy_cost(setting, x, weights, own)
    buffers = {
        balance: Buffer(
            *(setting.tokens, shape.hidden, shape.top_k, shape.experts, setting.ranks),
            device=setting.device,
            dtype=setting.dtype,
            balance=balance,
            transport="collective",
            timeout=setting.timeout,
            copy_cost=copy_cost,
        )
        for balance in setting.balances
    }

    sample = workload.sample(setting.tokens, setting.device)
    for maxvio, routing in setting.routings.items():
        batch = workload.Batch(x, routing.ids[rank], weights)
        calls = {_PLAIN: partial(plain_layer, *batch, *own)}
        calls |= {name: partial(experts, *batch, *own, buffer=b) for name, b in buffers.items()}
        expected = reference.ExpectedAcrossRanks(*batch.take(sample), *matrices)
        seconds = _medians(calls, setting.seconds * setting.rounds)
        for name, call in calls.items():
            deviation = expected.deviation(call()[sample])
            plan = buffers[name].plan(batch.ids) if name in buffers else None
            homes = routing.ids.flatten() // setting.own_experts
            rows = int((homes == rank).sum()) if plan is None else real_rows(plan)
            correct = deviation.within(reference.TOLERANCE[setting.dtype])
            all_rows, all_correct = _gathered([rows, correct]).long().T.tolist()
            yield {
                "name": f"{name if plan is None else f'collective, {name}'}, maxvio {maxvio:g}",
                "status": status(all(all_correct)),
                "maxvio": maxvio,
                "us": seconds[name] * 1e6,
                "speedup": seconds[_PLAIN] / seconds[name],
                "rows": all_rows,
                "copied_experts": 0 if plan is None else copied_experts(plan),
                "copy_cost": copy_cost if name == "auto" else None,
                "error": str(deviation),
            }
    for buffer in buffers.values():
        buffer.destroy()


def _copy_cost(setting: Setting, x: Tensor, weights: Tensor, own: list[Tensor]) -> int:
    """The rows that a rank multiplies while one expert crosses to the next rank."""
    ids = torch.randint(setting.own_experts, weights.shape)
    sent = torch.cat([tensor[0].flatten() for tensor in own]).repeat(setting.ranks, 1)
    calls: dict[str, Callable[[], object]] = {
        "multiply": partial(experts, x, ids, weights, *own),
        "copy": partial(distributed.all_to_all_single, torch.empty_like(sent), sent),
    }
    seconds = _medians(calls, setting.seconds)
    copy = seconds["copy"] / (setting.ranks - 1)
    return max(1, round(copy / seconds["multiply"] * ids.numel()))


def _medians(calls: Mapping[str, Callable[[], object]], budget: float) -> dict[str, float]:
    """The calls alternate, until each has had about `budget` seconds. The slowest rank counts."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    rounds = 0
    while rounds <= _MIN_SAMPLES or sum(map(sum, samples.values())) < budget * len(calls):
        for name in list(calls)[:: -1 if rounds % 2 else 1]:
            distributed.barrier()
            start = time.perf_counter()
            calls[name]()
            starts, ends = _gathered([start, time.perf_counter()]).T
            if rounds > 0:  # The first is a warm-up.
                samples[name].append(float(ends.max() - starts.min()))
        rounds += 1
    return {name: statistics.median(own) for name, own in samples.items()}


def _gathered(values: list[float]) -> Tensor:
    """[ranks, values]"""
    everyone = torch.empty(distributed.get_world_size(), len(values), dtype=torch.float64)
    distributed.all_gather(list(everyone), torch.tensor(values, dtype=torch.float64))
    return everyone
