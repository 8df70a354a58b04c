"""Copies of one rank's experts: their weights go out to all other ranks, and gradients come home.

No two ranks take the same expert if there are enough, so that no cache helps.
"""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from evenmoe._tools.bench import link
from evenmoe._tools.bench.ep_setting import Record, Setting, beside_copy, release_memory
from evenmoe._tools.bench.ranks import ThreadRanks
from evenmoe._tools.bench.suite import status
from evenmoe.ep import MoonEPCommPlan, create_expert_range
from evenmoe.ep.buffer import get_vmm_granularity

_PROJECTIONS = 3
_MXFP4_BLOCK = 32
_REPEATS = 8


class _Replicas:
    """Which of the owner's experts each rank holds."""

    def __init__(self, setting: Setting) -> None:
        own, self.owner, self.ranks = setting.own_experts, setting.owner, setting.ranks
        self.each = max(1, own // (self.ranks - 1))
        self.others = [rank for rank in range(self.ranks) if rank != self.owner]
        picks = torch.arange(len(self.others) * self.each) % own  # On the CPU, to index anywhere.
        self.picks = dict(zip(self.others, picks.split(self.each), strict=True))
        self.total, self.distinct = len(picks), min(len(picks), own)
        self.first = self.owner * own

    def plans(self, group: ThreadRanks, top_k: int) -> list[MoonEPCommPlan]:
        no_ids = [torch.empty(0, top_k, dtype=torch.int32, device=own) for own in group.devices]
        plans = group.each(lambda rank: group.buffers[rank].plan(no_ids[rank]))
        table = torch.full_like(plans[0].experts_to_copy, -1, device="cpu")
        for rank, picks in self.picks.items():
            table[rank, : self.each] = self.first + picks
        return [
            dataclasses.replace(plan, experts_to_copy=table.to(device))
            for plan, device in zip(plans, group.devices, strict=True)
        ]

    def by_rank(self, owners: int, others: int) -> list[int]:
        return [owners if rank == self.owner else others for rank in range(self.ranks)]

    def arrived(self, originals: list[Tensor], slots: list[list[Tensor]]) -> bool:
        return all(
            torch.equal(copies[: self.each], original[picks].to(copies.device))
            for rank, picks in self.picks.items()
            for original, copies in zip(originals, slots[rank], strict=True)
        )


def measure_prefetch(setting: Setting) -> Iterator[Record]:
    elements = setting.shape.hidden * setting.shape.inner
    formats = {
        "bf16": [2 * elements] * _PROJECTIONS,
        "mxfp4": [math.ceil(elements / n) for n in (2, _MXFP4_BLOCK)] * _PROJECTIONS,
    }
    for name, sizes in formats.items():
        for way, measure in (("pull", _pull), ("push", _push)):
            record = measure(setting, _Replicas(setting), sizes)
            yield {"name": f"prefetch, {name}, {way}", "owner": setting.owner} | record
            release_memory(setting.device)


def _pull(setting: Setting, replicas: _Replicas, sizes: list[int]) -> Record:
    """Each rank copies from the range of all experts into its own slots."""
    experts, own = setting.shape.experts, setting.own_experts
    granule = get_vmm_granularity(device=setting.device)
    sizes = [size + -size % (granule // math.gcd(granule, own)) for size in sizes]
    with setting.start_ranks(tokens=1, B=replicas.each) as group:

        def create(rank: int) -> list[Tensor]:
            team, device = group.teams[rank], group.devices[rank]
            return [
                create_expert_range(
                    [size], torch.uint8, experts, replicas.each, group=team, device=device
                )
                for size in sizes
            ]

        ranges, plans = group.each(create), replicas.plans(group, setting.shape.top_k)
        originals = [tensor[replicas.first :][:own].random_() for tensor in ranges[replicas.owner]]
        record = beside_copy(
            setting,
            group,
            lambda rank: group.buffers[rank].prefetch(plans[rank], ranges[rank]),
            replicas.by_rank(0, 2 * replicas.each * sum(sizes)),
            _REPEATS,
            sources=[replicas.owner] * setting.ranks,
        )
        slots = [[tensor[experts:] for tensor in tensors] for tensors in ranges]
        correct = replicas.arrived(originals, slots)
    return {
        "status": status(correct),
        "expert_bytes": sum(sizes),
        "copies": replicas.total,
    } | record


def _push(setting: Setting, replicas: _Replicas, sizes: list[int]) -> Record:
    """The owner copies from ordinary tensors into every rank's pool."""
    # Only the owner's experts are read, so the ranks on a device may name the same tensors.
    originals = setting.once_a_device(
        lambda device: [
            torch.empty(setting.own_experts, size, dtype=torch.uint8, device=device).random_()
            for size in sizes
        ]
    )
    with setting.start_ranks(tokens=1) as group:
        plans = replicas.plans(group, setting.shape.top_k)
        group.each(lambda rank: group.buffers[rank].reserve(originals[rank]))

        def push(rank: int) -> list[Tensor]:
            return group.buffers[rank].push_replicas(plans[rank], originals[rank])

        correct = replicas.arrived(originals[replicas.owner], group.each(push))
        moved = replicas.by_rank((replicas.distinct + replicas.total) * sum(sizes), 0)
        record = beside_copy(setting, group, push, moved, _REPEATS)
    return {
        "status": status(correct),
        "expert_bytes": sum(sizes),
        "copies": replicas.total,
    } | record


def measure_reduce(setting: Setting) -> Iterator[Record]:
    replicas = _Replicas(setting)
    sizes = setting.own_experts, setting.shape.hidden * setting.shape.inner
    # Only the owner's are touched, so the ranks on a device may name the same tensors.
    gradients = setting.once_a_device(
        lambda device: [torch.zeros(sizes, device=device) for _ in range(_PROJECTIONS)]
    )
    parameters = setting.once_a_device(
        lambda device: [
            torch.empty(sizes, dtype=setting.dtype, device=device) for _ in range(_PROJECTIONS)
        ]
    )
    sums = gradients[replicas.owner]
    with setting.start_ranks(tokens=1) as group:
        buffers, plans = group.buffers, replicas.plans(group, setting.shape.top_k)
        group.each(lambda rank: buffers[rank].reserve(parameters[rank], gradients=True))
        slots, expected = [], torch.zeros(setting.own_experts, 1)
        for rank, picks in replicas.picks.items():
            expected[picks] += rank + 1
            pool = buffers[rank].replica_gradients(parameters[rank])
            slots += [tensor[: replicas.each].fill_(rank + 1) for tensor in pool]

        # The owner reads the slots, and reads and writes its gradients. The others zero theirs.
        nbytes = sum(tensor[0].nbytes for tensor in sums)
        record = beside_copy(
            setting,
            group,
            lambda rank: buffers[rank].reduce_replica_gradients(plans[rank], gradients[rank]),
            replicas.by_rank(
                (replicas.total + 2 * replicas.distinct) * nbytes, replicas.each * nbytes
            ),
            1,
            sources=link.neighbours(group.devices),
        )
        correct = all(bool((tensor == expected.to(tensor.device)).all()) for tensor in sums)
        correct &= not any(tensor.any() for tensor in slots)
    details = {"owner": setting.owner, "expert_bytes": nbytes, "copies": replicas.total}
    yield {"name": "reduce", "status": status(correct)} | details | record
