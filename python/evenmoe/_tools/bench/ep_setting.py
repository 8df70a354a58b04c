"""What the parts of the expert-parallel suite share."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from evenmoe._tools.bench import skew
from evenmoe._tools.bench.link import plain_copy
from evenmoe._tools.bench.ranks import Program, ThreadRanks, compare
from evenmoe._tools.bench.timing import Budget
from evenmoe._tools.bench.workload import Shape

# One measurement. It has a "name" and a "status": "ok", "wrong" or "failed".
Record: TypeAlias = dict[str, Any]


@dataclass
class Setting:
    devices: Sequence[torch.device]  # One for each rank.
    dtype: torch.dtype
    shape: Shape
    tokens: int  # On each rank.
    maxvios: Sequence[float]
    balances: Sequence[str]
    owner: int
    rounds: int
    seconds: float  # For each measurement.
    timeout: float
    num_sms: int | None
    copy_cost: int | None
    transport: str = "auto"
    link_gbps: int | None = None  # To which the overlap part also paces each rank.

    @property
    def ranks(self) -> int:
        return len(self.devices)

    @property
    def device(self) -> torch.device:
        """Where all ranks' inputs are drawn, and their results are checked."""
        return self.devices[0]

    @property
    def own_experts(self) -> int:
        return self.shape.experts // self.ranks

    @property
    def budget(self) -> Budget:
        return Budget(self.seconds / 3, self.seconds)

    @cached_property
    def routings(self) -> dict[float, skew.Routing]:
        shape = self.shape
        router = skew.Router(self.ranks, self.tokens, shape.experts, shape.top_k, self.device)
        return {maxvio: router.find(maxvio) for maxvio in self.maxvios}

    @cached_property
    def x(self) -> Tensor:
        sizes = self.ranks, self.tokens, self.shape.hidden
        return torch.randn(sizes, dtype=self.dtype, device=self.device)

    def start_ranks(self, tokens: int | None = None, **options: Any) -> ThreadRanks:
        sizes = tokens or self.tokens, self.shape.hidden, self.shape.top_k, self.shape.experts
        options |= {"dtype": self.dtype, "timeout": self.timeout, "num_sms": self.num_sms}
        return ThreadRanks(self.devices, sizes, transport=self.transport, **options)

    def once_a_device(self, make: Callable[[torch.device], list[Tensor]]) -> list[list[Tensor]]:
        """By rank. Ranks on one device get the same tensors."""
        made = {device: make(device) for device in dict.fromkeys(self.devices)}
        return [made[device] for device in self.devices]


def beside_copy(
    setting: Setting,
    group: ThreadRanks,
    call: Callable[[int], Any],
    moved: Sequence[int],
    repeats: int,
    sources: Sequence[int] | None = None,
) -> Record:
    """Times a call whose kernels read and write so many bytes on each rank, and a plain copy."""
    programs = [Program(group, call, repeats), plain_copy(group, moved, repeats, sources)]
    seconds, copy_seconds = compare(programs, setting.budget)
    group.check()
    return {
        "us": seconds * 1e6,
        "copy_us": copy_seconds * 1e6,
        "share_of_copy": copy_seconds / seconds,
        "gbps": sum(moved) / seconds / 1e9,
        "bytes_read_and_written": list(moved),
    }


def release_memory(device: torch.device) -> None:
    """Shared memory does not come from PyTorch's cache, so that must give back what it holds."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
