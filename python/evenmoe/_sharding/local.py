"""What can be done with DTensors and meshes without importing them, which is slow."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Without importing the class."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def is_sharded(value: object) -> bool:
    """Whether it is an ExpertsDTensor, likewise."""
    return hasattr(type(value), "_gathered")


def is_mesh(group: object) -> bool:
    meshes = sys.modules.get("torch.distributed.device_mesh")
    return meshes is not None and isinstance(group, meshes.DeviceMesh)


def expert_axis(mesh: Any) -> int:
    """That named "ep", or else the last. The others hold replicas."""
    names = mesh.mesh_dim_names or ()
    return names.index("ep") if "ep" in names else int(mesh.ndim) - 1


def group_of(group: Any) -> Any:
    """The ranks that shard the experts: for a DeviceMesh, those along its expert axis."""
    return group.get_group(expert_axis(group)) if is_mesh(group) else group


def placements_on(mesh: Any) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard

    axis = expert_axis(mesh)
    return tuple(Shard(0) if dim == axis else Replicate() for dim in range(mesh.ndim))


def own_experts(value: Any, dtype: torch.dtype | None = None) -> Any:
    """This rank's part of a DTensor, as ``dtype`` if that is given. Anything else is left alone.

    The kernels' gradient is the sum over a group's ranks. The DTensor gets the mean over its whole
    mesh, replicas included, which is what DistributedDataParallel and FSDP2 give all others.
    """
    if not is_dtensor(value):
        return value
    if sum(not each.is_replicate() for each in value.placements) > 1:  # FSDP2 has not gathered it.
        value = value.redistribute(placements=placements_on(value.device_mesh))
    if torch.is_grad_enabled() and value.requires_grad:
        local = _MeanOverRanks.apply(value.to_local(), value.device_mesh, value.placements)
    else:
        local = value._local_tensor
    return local if dtype is None else local.to(dtype)


def gathered(state: Any, *, keep: bool) -> Any:
    """Collective: a state with its DTensors whole and on the CPU, for the ranks that keep it."""

    def gather(value: Any) -> Any:
        if not is_dtensor(value):
            return value
        shard: Any = value.detach().to(value.device_mesh.device_type)
        whole = shard.full_tensor()
        return whole.cpu() if keep else None

    return tree_map(gather, state)


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: Any, placements: Any) -> Tensor:
        ctx.mesh = mesh
        ctx.replicated = [dim for dim, each in enumerate(placements) if each.is_replicate()]
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        mean = (gradient / ctx.mesh.size()).contiguous()
        for dim in ctx.replicated:
            torch.distributed.all_reduce(mean, group=ctx.mesh.get_group(dim))
        return mean, None, None
