"""The whole layer across ranks: with each kind of balance, and with and without overlap."""

import itertools
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from evenmoe import experts
from evenmoe._tools import reference
from evenmoe._tools.bench import workload
from evenmoe._tools.bench.ep_setting import Record, Setting, release_memory
from evenmoe._tools.bench.link import plain_copy
from evenmoe._tools.bench.ranks import Program, compare, copied_experts, gather, real_rows, scatter
from evenmoe._tools.bench.suite import status
from evenmoe.ep import Buffer

_SWEEPS = 3
# With fewer rows an expert, reading the weights sets the time, and a further row costs nothing.
_BUSY_ROWS = {"cuda": 256, "cpu": 16}
# Decoding replays all layers as one graph, so the ranks' uneven starts count only once.
_DECODING_TOKENS, _DECODING_LAYERS = 128, 16
_POWER_WARM_UP = 0.6  # Seconds until a GPU has slowed to its power limit.


def measure(setting: Setting) -> Iterator[Record]:
    """Each record replaces the last one of its name, having more samples."""
    layer = _Layer(setting)
    copy_cost = setting.copy_cost
    if copy_cost is None and "auto" in setting.balances:
        yield (rates := layer.rates())
        copy_cost = rates["copy_cost"]
    # There and back again, so that a drift of the clocks favours none.
    for index in range(setting.rounds):
        for balance in setting.balances[:: -1 if index % 2 else 1]:
            yield from layer.run(balance, copy_cost)
            release_memory(setting.device)


def measure_overlap(setting: Setting) -> Iterator[Record]:
    layer = _Layer(setting)
    links = dict.fromkeys([None, setting.link_gbps])
    for backward, balance, link, overlap in itertools.product(
        (False, True), setting.balances, links, ("off", "always")
    ):
        yield from layer.run_beside_local(backward, balance, link, overlap)
        release_memory(setting.device)


def _both_passes(x: Tensor, ids: Tensor, *floats: Tensor, **options: Any) -> Tensor:
    """Only the output is kept."""
    leaves = [each.detach().requires_grad_() for each in (x, *floats)]
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        y = experts(leaves[0], ids, *leaves[1:], **options)
        torch.autograd.grad(y, leaves, x)
    return y.detach()


class _Layer:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        device, devices, x = setting.device, setting.devices, setting.x
        matrices = workload.random_matrices(setting.shape, setting.dtype, device)
        shares = (scatter(tensor.chunk(setting.ranks), devices) for tensor in matrices)
        self._own = list(zip(*shares, strict=True))
        weights = torch.randn(*x.shape[:2], setting.shape.top_k, device=device).softmax(2)
        self._x, self._weights = scatter(x, devices), scatter(weights, devices)
        # The graphs read each routing from here.
        self._ids = scatter(next(iter(setting.routings.values())).ids.clone(), setting.devices)
        self._sample = workload.sample(setting.ranks * setting.tokens, device)
        self._expected = {
            maxvio: reference.ExpectedAcrossRanks(
                self._sampled(x), self._sampled(ids), self._sampled(weights), *matrices
            )
            for maxvio, (ids, _, _) in setting.routings.items()
        }
        self._seconds: dict[str, list[float]] = {}
        self._wrong: set[str] = set()

    def _sampled(self, by_rank: Tensor) -> Tensor:
        return by_rank.flatten(0, 1)[self._sample]

    def _route(self, maxvio: float) -> None:
        for own, new in zip(self._ids, self._setting.routings[maxvio].ids, strict=True):
            own.copy_(new)

    def _split_layer(
        self, buffers: Sequence[Buffer], layer: Callable[..., Tensor]
    ) -> Callable[[int], Tensor]:
        x, ids, weights, own = self._x, self._ids, self._weights, self._own
        return lambda rank: layer(
            x[rank], ids[rank], weights[rank], *own[rank], buffer=buffers[rank]
        )

    def _local_layer(
        self, repeats: int, layer: Callable[..., Tensor] = experts
    ) -> Callable[[int], Tensor]:
        """A rank's own experts on its own tokens, each so many times, with no exchange."""
        setting = self._setting
        x, weights = ([t.repeat(repeats, 1) for t in each] for each in (self._x, self._weights))
        sizes = setting.ranks, *weights[0].shape
        drawn = torch.randint(setting.own_experts, sizes, device=setting.device)
        ids = scatter(drawn, setting.devices)
        return lambda rank: layer(x[rank], ids[rank], weights[rank], *self._own[rank])

    def _received_layer(self, maxvio: float) -> Callable[[int], Tensor]:
        """The very rows that a rank gets without replicas, with no exchange."""
        setting, count = self._setting, self._setting.own_experts
        x, ids = setting.x.flatten(0, 1), setting.routings[maxvio].ids.flatten(0, 1)
        weights = gather(self._weights, setting.device)
        batches = []
        for rank, device in enumerate(setting.devices):
            picked = (ids // count == rank).any(1)
            batches.append([each[picked].to(device) for each in (x, ids - rank * count, weights)])
        return lambda rank: experts(*batches[rank], *self._own[rank])

    def rates(self) -> Record:
        """What balance="auto" must know of this link: the rows multiplied during one copy."""
        setting = self._setting
        picks = setting.tokens * setting.shape.top_k
        repeats = math.ceil(_BUSY_ROWS[setting.device.type] * setting.own_experts / picks)
        copied = 1 << (28 if setting.device.type == "cuda" else 23)
        calls = [self._local_layer(count) for count in sorted({1, repeats})]
        with setting.start_ranks(tokens=1) as group:
            programs = [
                plain_copy(group, [2 * copied] * setting.ranks, 2),
                plain_copy(group, [2 * copied] + [0] * (setting.ranks - 1), 4),
                *(Program(group, call) for call in calls),
            ]
            copy, copy_alone, *layers = compare(programs, setting.budget)
            group.check()
        multiply, row_seconds = layers[0], layers[-1] / (picks * repeats)
        expert_seconds = copy * sum(tensor[0].nbytes for tensor in self._own[0]) / copied
        return {
            "name": "rates",
            "status": "ok",
            "local_layer_us": multiply * 1e6,
            "rank_tflops": setting.shape.flops(setting.tokens) / multiply / 1e12,
            "link_gbps": copied / copy / 1e9,
            "link_alone_gbps": copied / copy_alone / 1e9,
            "copy_cost": max(1, round(expert_seconds / row_seconds)),
        }

    def run(self, balance: str, copy_cost: int | None) -> list[Record]:
        setting = self._setting
        routings = setting.routings
        records: dict[float, Record] = {
            maxvio: {
                "name": f"layer, {balance}, maxvio {maxvio:g}",
                "balance": balance,
                "maxvio": maxvio,
            }
            for maxvio in routings
        }
        with setting.start_ranks(balance=balance, copy_cost=copy_cost) as group:
            buffers = group.buffers
            group.each(lambda rank: buffers[rank].reserve(self._own[rank]))
            reserved = [buffer.memory_bytes for buffer in buffers]
            layers = _DECODING_LAYERS if setting.tokens <= _DECODING_TOKENS else 1
            program = Program(group, self._split_layer(buffers, experts), layers)
            program.sample(_POWER_WARM_UP if setting.device.type == "cuda" else 0)
            for _ in range(_SWEEPS):
                for maxvio, record in records.items():
                    self._route(maxvio)
                    record["error"] = self._time(program, record["name"], self._expected[maxvio])
            group.check()

            for maxvio, record in records.items():
                self._route(maxvio)
                plans = group.each(lambda rank: buffers[rank].plan(self._ids[rank]))
                record["rows"] = [real_rows(plan) for plan in plans]
                record["copied_experts"] = copied_experts(plans[0])
                if balance == "off":
                    alone = Program(group, self._received_layer(maxvio), layers)
                    record["alone_us"] = statistics.median(alone.sample(setting.seconds)) * 1e6
            unchanged = reserved == [buffer.memory_bytes for buffer in buffers]

        for record in records.values():
            seconds = self._seconds[record["name"]]
            record |= {
                "status": status(unchanged and record["name"] not in self._wrong),
                "us": statistics.median(seconds) * 1e6,
                "us_range": [min(seconds) * 1e6, max(seconds) * 1e6],
                "samples": len(seconds),
                "copy_cost": copy_cost if balance == "auto" else None,
                "memory_bytes": max(reserved),
                "memory_unchanged": unchanged,
            }
        return list(records.values())

    def run_beside_local(
        self, backward: bool, balance: str, link_gbps: int | None, overlap: str
    ) -> Iterator[Record]:
        """In turn with as many rows on each rank's own experts."""
        setting, layer = self._setting, _both_passes if backward else experts
        variables = {"EVENMOE_OVERLAP": overlap, "EVENMOE_LINK_GBPS": str(link_gbps or "")}
        with mock.patch.dict(os.environ, variables):
            group = setting.start_ranks(balance=balance, copy_cost=setting.copy_cost)

        passes = "both passes" if backward else "forward"
        link = f", link emulated at {link_gbps} GB/s" if link_gbps else ""
        with group:
            calls = self._split_layer(group.buffers, layer), self._local_layer(1, layer)
            programs = [Program(group, call) for call in calls]
            for maxvio in setting.routings:
                self._route(maxvio)
                seconds, alone = compare(programs, setting.budget)
                group.check()
                y = gather(programs[0].outputs, setting.device)
                deviation = self._expected[maxvio].deviation(y[self._sample])
                yield {
                    "name": f"{passes}, {balance}, maxvio {maxvio:g}, overlap {overlap}{link}",
                    "status": status(deviation.within(reference.TOLERANCE[y.dtype])),
                    "us": seconds * 1e6,
                    "alone_us": alone * 1e6,
                    "error": str(deviation),
                }

    def _time(self, program: Program, name: str, expected: reference.ExpectedAcrossRanks) -> str:
        for y in program.outputs:
            y.fill_(math.nan)  # What is checked must come from a timed run.
        self._seconds.setdefault(name, []).extend(program.sample(self._setting.seconds / _SWEEPS))
        y = gather(program.outputs, self._setting.device)
        deviation = expected.deviation(y[self._sample])
        if not (deviation.within(reference.TOLERANCE[y.dtype]) and y.isfinite().all()):
            self._wrong.add(name)
        return str(deviation)
