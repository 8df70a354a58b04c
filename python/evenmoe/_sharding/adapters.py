"""Adapters of sharded experts, which stay whole on every rank as other dense parameters do."""

from typing import Any

import torch
from torch import Tensor, nn

from evenmoe._sharding.local import expert_axis
from evenmoe._sharding.modules import HOST_RANKS, sharding_of


def own_part(module: nn.Module, name: str, factor: Tensor) -> Tensor:
    """This rank's experts of a factor of the adapter on that matrix.

    Across processes, every rank gets the whole gradient: the mean over the ranks' batches.
    """
    sharding = sharding_of(module)
    if sharding is not None and name in sharding.names:
        if sharding.mesh is None:
            part: Tensor = sharding.part_of(factor)
            return part
        mesh, batches = sharding.mesh, sharding.mesh.size()
    elif HOST_RANKS in module.__dict__:
        mesh, batches = module.__dict__[HOST_RANKS]
    else:
        return factor
    return _OwnPart.apply(factor, mesh, batches)  # type: ignore[no-any-return]


class _OwnPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, mesh: Any, batches: float) -> Tensor:
        """A copy, since ``experts`` would take a view's parameter for one that is sharded."""
        axis = expert_axis(mesh)
        share = len(whole) // mesh.size(axis)
        ctx.mesh, ctx.batches, ctx.shape = mesh, batches, whole.shape
        ctx.start = mesh.get_local_rank(axis) * share
        return whole.narrow(0, ctx.start, share).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        whole = gradient.new_zeros(ctx.shape)
        whole[ctx.start : ctx.start + len(gradient)] = gradient / ctx.batches
        for group in ctx.mesh.get_all_groups():
            torch.distributed.all_reduce(whole, group=group)
        return whole, None, None
