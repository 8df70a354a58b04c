"""Keeps DistributedDataParallel from taking the ranks' different experts for copies of one.

It runs when the wrapper takes its module: after it has read its options, and before it broadcasts.
A list of names on the model would be lost under peft's wrapper.
"""

import functools
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ddp as unwrapping

from evenmoe._sharding import meshes
from evenmoe._sharding.local import expert_axis
from evenmoe._sharding.modules import sharding_of
from evenmoe._sharding.tensor import ExpertsDTensor, move_to_mesh
from evenmoe._torch.library import error_message

_OPERATION = "DistributedDataParallel"
# Every rank has read the same bytes into their buffers, which Gloo could not even broadcast.
frozen_kinds: set[type[nn.Module]] = set()


@functools.cache
def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)


def _on_wrapping(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    wrappers = nn.parallel.DistributedDataParallel, nn.DataParallel, FullyShardedDataParallel
    if child is None or not isinstance(parent, wrappers):
        return
    if isinstance(parent, nn.parallel.DistributedDataParallel):
        _prepare(parent, child)
    elif any(sharding_of(module) for module in child.modules()):
        rule = "hold all its experts (wrap it in DistributedDataParallel or fully_shard instead)"
        got = "one that is sharded"
        raise ValueError(error_message(type(parent).__name__, "the module", rule, got))


def _prepare(wrapper: Any, model: nn.Module) -> None:
    _restore_dtensors(model)
    found: dict[str, tuple[Tensor, Any]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if frozen_kinds.intersection(type(module).__mro__):
            wrapper.parameters_to_ignore |= {f"{path}.{name}" for name in module._buffers}
        sharding = sharding_of(module)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if isinstance(tensor, ExpertsDTensor):
                found[f"{path}.{name}"] = tensor, tensor.device_mesh
            elif sharding and sharding.mesh and name in sharding.names and tensor is not None:
                found[f"{path}.{name}"] = tensor, sharding.mesh
    if not found:
        return

    group = wrapper.process_group
    for name, (_, mesh) in found.items():
        ranks, spanned = mesh.mesh.flatten().tolist(), meshes.ranks_of(group)
        if not set(ranks) <= set(spanned):
            rule = f"have all ranks of {name.removeprefix('.')}, {ranks}, as each has its own batch"
            raise ValueError(error_message(_OPERATION, "process_group", rule, spanned))
    for tensor, mesh in found.values():
        _replicate(tensor, mesh, group)

    # The root's own parameters are looked up both with a leading dot and without.
    wrapper.parameters_to_ignore |= {*found, *(name.removeprefix(".") for name in found)}
    dense = [p for p in wrapper._module_parameters if not isinstance(p, ExpertsDTensor)]
    wrapper._module_parameters = dense
    if not any(parameter.requires_grad for parameter in dense):
        _reduce_nothing(wrapper, next(model.parameters()).device)


def _replicate(tensor: Tensor, mesh: Any, group: Any) -> None:
    """Replicas start from the first one's values, as dense parameters do from rank 0's."""
    if mesh.size() < group.size():
        mesh = meshes.with_replicas(_OPERATION, mesh, [group])
    local = tensor.detach()
    if isinstance(tensor, ExpertsDTensor):
        local = tensor._local_tensor
        move_to_mesh(tensor, mesh)
    bytes_ = local.view(torch.uint8) if local.itemsize == 1 else local  # Gloo knows no fp8.
    for dim in range(mesh.ndim):
        if dim != expert_axis(mesh):
            distributed.broadcast(bytes_, group=mesh.get_group(dim), group_src=0)


def _reduce_nothing(wrapper: Any, device: torch.device) -> None:
    """With only experts to train, the reducer would refuse its empty list. It gets an idle one."""

    def build_params() -> tuple[list[nn.Parameter], list[bool]]:
        del wrapper._build_params_for_reducer
        wrapper._assign_modules_buffers()
        return [nn.Parameter(torch.zeros(1, device=device))], [False]

    def name_params(_: object) -> dict[int, str]:
        del wrapper._build_debug_param_to_name_mapping
        return {}

    wrapper._build_params_for_reducer = build_params
    wrapper._build_debug_param_to_name_mapping = name_params


def _restore_dtensors(model: nn.Module) -> None:
    """Given part of a mesh, the wrapper has unwrapped all DTensors, as for tensor parallelism."""
    hooks = model._forward_hooks, model._forward_pre_hooks
    unwrappers = unwrapping._localize_dtensor, unwrapping._reconstruct_dtensor
    sharded = [module for module in model.modules() if sharding_of(module)]
    if not sharded or unwrappers[0] not in hooks[0].values():
        return
    for module in sharded:
        for parameter in module.parameters(recurse=False):
            vars(parameter).pop("_st_info", None)
    if not any(hasattr(parameter, "_st_info") for parameter in model.parameters()):
        for registered, hook in zip(hooks, unwrappers, strict=True):
            del registered[next(key for key, each in registered.items() if each is hook)]
