"""The weights of ``experts`` across ranks, which may be DTensors or a caller's plain parameters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from evenmoe._sharding.local import expert_axis, is_dtensor, own_experts
from evenmoe._torch.library import error_message

# Plain parameters do not say that they are sharded, so clipping goes by where they were used.
used_across: Any = WeakIdKeyDictionary()


def own_weights(name: str, weights: Any, buffer: Any, grad_buffer: object = None) -> Any:
    """This rank's plain experts."""
    if is_dtensor(weights):
        if not torch.compiler.is_compiling():
            _check_dtensor(name, weights, buffer._group, grad_buffer)
        return own_experts(weights)
    if isinstance(weights, Tensor) and weights.requires_grad and not torch.compiler.is_compiling():
        parameter = weights if weights._base is None else weights._base
        if type(parameter) is nn.Parameter and parameter not in used_across:
            _check_unwrapped(name, parameter, buffer._team.size)
            used_across[parameter] = buffer._group
    return weights


def _check_dtensor(name: str, weights: Any, group: Any, grad_buffer: object) -> None:
    mesh, distributed = weights.device_mesh, torch.distributed
    axis = expert_axis(mesh)
    ranks = distributed.get_process_group_ranks(mesh.get_group(axis))
    is_group = isinstance(group, distributed.ProcessGroup)
    wanted = distributed.get_process_group_ranks(group) if is_group else None
    if ranks != wanted or not weights.placements[axis].is_shard(0):
        rule = f"be sharded on dim 0 over the buffer's ranks, {wanted or 'which are threads'}"
        raise ValueError(error_message("experts", name, rule, f"{weights.placements} over {ranks}"))
    if grad_buffer is not None:
        rule = "be plain if it has a gradient buffer (to_local() makes that the sum over the ranks)"
        raise TypeError(error_message("experts", name, rule, "a DTensor"))


def _check_unwrapped(name: str, parameter: nn.Parameter, ranks: int) -> None:
    wrapper: Any = nn.parallel.DistributedDataParallel._active_ddp_module
    if wrapper and ranks > 1 and any(each is parameter for each in wrapper._module_parameters):
        rule = "be hidden from DistributedDataParallel, as the experts of evenmoe.MoE are"
        got = "a plain parameter, which it has overwritten with rank 0's"
        raise ValueError(error_message("experts", name, rule, got))
