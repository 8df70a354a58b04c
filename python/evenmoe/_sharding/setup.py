"""Shards a module's experts, and has PyTorch and the hosts prepare for that."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from evenmoe._sharding import modules
from evenmoe._sharding.local import is_mesh

_host_hooks: list[Callable[[], None]] = []


def shard_experts(
    module: nn.Module, group: Any, own: range, count: int, names: Iterable[str]
) -> None:
    """Parameters of these names may hold all experts. Buffers hold this rank's already."""
    mesh, distributed = None, torch.distributed
    if is_mesh(group) or (
        distributed.is_available() and isinstance(group, distributed.ProcessGroup)
    ):
        from evenmoe._sharding import meshes

        _install()
        mesh = group if is_mesh(group) else meshes.of_group(group)
    modules.Sharding(own, count, frozenset(names), mesh).attach(module)


def accept_host_sharding(module: nn.Module, mesh: Any, batches: float) -> None:
    """Its host shards it, over ranks with so many batches. Its DTensors become ours."""
    _install()
    vars(module)[modules.HOST_RANKS] = mesh, batches


def on_sharding(install: Callable[[], None]) -> None:
    """Calls what is slow to import whenever a module is sharded across processes, or has been."""
    _host_hooks.append(install)
    if "evenmoe._sharding.hooks" in sys.modules:
        _install()


def ignore_buffers_in_ddp(*kinds: type[nn.Module]) -> None:
    """For modules whose buffers are frozen weights, the same on every rank."""
    from evenmoe._sharding import ddp

    ddp.frozen_kinds.update(kinds)
    ddp.install()


def _install() -> None:
    from evenmoe._sharding import hooks

    for install in _host_hooks:  # First, as they may import what ours look for.
        install()
    hooks.install()
