"""Keeps DistributedDataParallel from taking the ranks' different experts for copies of one.

It runs when the wrapper takes its module: after it has read its options, and before it broadcasts.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor.parallel import ddp as unwrapping

from evenmoe._sharding import meshes
from evenmoe._sharding.modules import expert_axis, sharding_of
from evenmoe._sharding.tensor import SplitTensor, move_to_mesh
from evenmoe._torch.library import error_message

_OPERATION = "DistributedDataParallel"


def prepare(wrapper: Any, model: nn.Module) -> None:
    _restore_dtensors(model)
    found: dict[str, tuple[Tensor, Any]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        sharding = sharding_of(module)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if isinstance(tensor, SplitTensor):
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
    dense = [p for p in wrapper._module_parameters if not isinstance(p, SplitTensor)]
    wrapper._module_parameters = dense
    if not any(parameter.requires_grad for parameter in dense):
        _reduce_nothing(wrapper, next(model.parameters()).device)


def _replicate(tensor: Tensor, mesh: Any, group: Any) -> None:
    """Replicas start from the first one's values, as dense parameters do from rank 0's."""
    if mesh.size() < group.size():
        mesh = meshes.with_replicas(_OPERATION, mesh, [group])
    local = tensor.detach()
    if isinstance(tensor, SplitTensor):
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
    split = [module for module in model.modules() if sharding_of(module)]
    if not split or unwrappers[0] not in hooks[0].values():
        return
    for module in split:
        for parameter in module.parameters(recurse=False):
            vars(parameter).pop("_st_info", None)
    if not any(hasattr(parameter, "_st_info") for parameter in model.parameters()):
        for registered, hook in zip(hooks, unwrappers, strict=True):
            del registered[next(key for key, each in registered.items() if each is hook)]
