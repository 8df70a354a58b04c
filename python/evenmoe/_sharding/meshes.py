"""The device meshes of sharded experts: the experts' own axis, and those of their replicas."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh

from evenmoe._sharding.local import expert_axis
from evenmoe._torch.library import error_message


def of_group(group: Any) -> DeviceMesh:
    """For the CPU if the group can reach it, since a tensor takes its mesh along to a GPU."""
    on_cpu = "cpu:" in distributed.get_backend_config(group)
    return DeviceMesh.from_group(group, "cpu" if on_cpu else "cuda", mesh_dim_names=("ep",))


def for_device(mesh: DeviceMesh, device: torch.device) -> DeviceMesh:
    """A GPU's mesh stays with a tensor that leaves the GPU, as offloading expects."""
    if device.type != "cuda" or mesh.device_type == "cuda":
        return mesh
    names = mesh.mesh_dim_names or tuple(f"dim_{dim}" for dim in range(mesh.ndim))
    return DeviceMesh.from_group(mesh.get_all_groups(), "cuda", mesh.mesh, mesh_dim_names=names)


def ranks_of(group: Any) -> list[int]:
    return distributed.get_process_group_ranks(group)


def with_replicas(operation: str, mesh: DeviceMesh, axes: Sequence[Any]) -> DeviceMesh:
    """Collective: a mesh of the expert groups of all ranks that a data-parallel wrapper spans.

    ``axes`` are this rank's process groups along each axis of that wrapper.
    """
    own = mesh.get_group(expert_axis(mesh))
    rows, replicas = _find_replicas(operation, own, tuple(axes))
    if replicas is None:
        return DeviceMesh.from_group(own, mesh.device_type, mesh_dim_names=("ep",))
    return DeviceMesh.from_group(
        [replicas, own], mesh.device_type, rows, mesh_dim_names=("replicas", "ep")
    )


@functools.cache  # Or every layer would make a process group.
def _find_replicas(operation: str, own: Any, axes: tuple[Any, ...]) -> tuple[Any, Any]:
    found = {tuple(ranks_of(own))}
    for axis in axes:
        if not set(ranks_of(axis)) <= set(ranks_of(own)) or len(axes) > 1:
            gathered: list[Any] = [None] * axis.size()
            distributed.all_gather_object(gathered, found, group=axis)
            found = set().union(*gathered)
    rows = sorted(found)
    if len(rows) == 1:
        return rows, None
    columns = [list(column) for column in zip(*rows, strict=False)]
    members = {rank for column in columns for rank in column}
    if len(members) != sum(map(len, rows)) or any(c != sorted(c) for c in columns):
        rule = "be of one size, share no rank and have their ranks in like order"
        raise ValueError(error_message(operation, "the experts' groups", rule, rows))
    column = columns[own.rank()]
    for axis in axes:
        if ranks_of(axis) == column:
            return rows, axis
    if len(members) == distributed.get_world_size():
        return rows, distributed.new_subgroups_by_enumeration(columns)[0]
    return rows, distributed.new_group(column, use_local_synchronization=True)
