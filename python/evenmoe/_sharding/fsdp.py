"""Keeps ``fully_shard`` from taking the ranks' different experts for shards of one.

It shards such experts over their replicas alone, and leaves them be if they have none. PyTorch has
no hook for a module to ask for that, so two of its steps are wrapped. Without them it would refuse
the experts, whose mesh overlaps its own.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from torch import nn
from torch.distributed._composable import replicate_with_fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init, _fully_shard
from torch.distributed.tensor import Shard

from evenmoe._sharding import meshes
from evenmoe._sharding.local import expert_axis
from evenmoe._sharding.modules import sharding_of
from evenmoe._sharding.tensor import ExpertsDTensor, adopt, move_to_mesh
from evenmoe._torch.library import error_message

_OPERATION = "fully_shard"


def install() -> None:
    _wrap(_fsdp_init, "_move_states_to_device", _move)
    for caller in (_fully_shard, replicate_with_fsdp):
        _wrap(caller, "_init_param_group", _make_groups)


def _wrap(module: Any, name: str, wrapper: Callable[..., None]) -> None:
    step = getattr(module, name)
    bind = inspect.signature(step).bind
    setattr(module, name, lambda *args, **named: wrapper(step, **bind(*args, **named).arguments))


def _move(step: Callable[..., None], params: Sequence[Any], device: Any, **rest: Any) -> None:
    """It moves no DTensor by itself."""
    for parameter in params:
        if isinstance(parameter, ExpertsDTensor) and not parameter.is_meta:
            parameter.data = parameter.data.to(device)
    step(params=params, device=device, **rest)


def _make_groups(step: Callable[..., None], params: Sequence[Any], **options: Any) -> None:
    experts = [parameter for parameter in params if isinstance(parameter, ExpertsDTensor)]
    dense = [parameter for parameter in params if not isinstance(parameter, ExpertsDTensor)]
    wrapper = options["mesh_info"].mesh
    crossed = [parameter for parameter in experts if not _covers(wrapper, parameter)]
    if crossed:
        _check_crossing(wrapper, crossed[0], dense, options["modules"])
    # Those among ignored_params have replicas too.
    held = [p for root in options["modules"] for p in root.parameters() if _is_left_alone(p)]
    for parameter in [each for each in held if _covers(wrapper, each)] + crossed:
        mesh = meshes.with_replicas(_OPERATION, parameter.device_mesh, wrapper.get_all_groups())
        if mesh.size() < parameter.device_mesh.size():
            rule = "reach all replicas of the experts"
            raise ValueError(error_message(_OPERATION, "mesh", rule, wrapper.mesh.tolist()))
        move_to_mesh(parameter, meshes.for_device(mesh, options["device"]))

    if crossed and dense:  # The expert groups have their own batches, so the mean takes them in.
        step(params=dense, **options | _on(_hybrid_mesh(wrapper, crossed[0]), options))
    else:
        step(params=dense, **options)

    # HSDP and replicate ask for whole replicas, and PyTorch 2.11 has one group a module.
    shards = crossed or type(options["mesh_info"]) is _fsdp_common.FSDPMeshInfo
    if experts and shards and (not dense or hasattr(options["state"], "_fsdp_param_groups")):
        mesh = experts[0].device_mesh
        if mesh.ndim > 1:
            _shard_over_replicas(step, [p for p in experts if p.device_mesh == mesh], options)


def _is_left_alone(parameter: Any) -> TypeGuard[ExpertsDTensor]:
    """Sharded over its expert group, but not over its replicas."""
    if not isinstance(parameter, ExpertsDTensor):
        return False
    return sum(not placement.is_replicate() for placement in parameter.placements) == 1


def _group_of(experts: ExpertsDTensor) -> Any:
    return experts.device_mesh.get_group(expert_axis(experts.device_mesh))


def _shared_ranks(wrapper: DeviceMesh, experts: ExpertsDTensor) -> int:
    return len(set(meshes.ranks_of(_group_of(experts))) & set(wrapper.mesh.flatten().tolist()))


def _covers(wrapper: DeviceMesh, experts: ExpertsDTensor) -> bool:
    return bool(_shared_ranks(wrapper, experts) == _group_of(experts).size())


def _check_crossing(
    wrapper: DeviceMesh, experts: ExpertsDTensor, dense: Sequence[Any], roots: Sequence[nn.Module]
) -> None:
    """A mesh that runs across the expert groups suits the experts, and their layer's own router."""
    layers = (module for root in roots for module in root.modules() if sharding_of(module))
    known = {parameter for layer in layers for parameter in layer.parameters()}
    fits = known.issuperset(dense) and (not dense or wrapper.ndim == 1)
    if _shared_ranks(wrapper, experts) > 1 or not fits:
        rule = (
            f"have all of the experts' ranks {meshes.ranks_of(_group_of(experts))}, as each has its"
            " own batch (or call it on the sharded layer alone, with the mesh's data-parallel axis)"
        )
        raise ValueError(error_message(_OPERATION, "mesh", rule, wrapper.mesh.tolist()))


def _hybrid_mesh(wrapper: DeviceMesh, experts: ExpertsDTensor) -> DeviceMesh:
    """It shards as the wrapper's does, and replicates over the experts' group."""
    groups = [_group_of(experts), wrapper.get_group()]
    ranks = experts.device_mesh.mesh.view(wrapper.size(), -1).T
    return DeviceMesh.from_group(groups, wrapper.device_type, ranks, mesh_dim_names=("ep", "dp"))


def _on(mesh: DeviceMesh, options: dict[str, Any]) -> dict[str, Any]:
    info = _fsdp_init._get_mesh_info(mesh)
    reshards = options["post_forward_mesh_info"] is not None
    return {"mesh_info": info, "post_forward_mesh_info": info if reshards else None}


def _shard_over_replicas(
    step: Callable[..., None], experts: Sequence[ExpertsDTensor], options: dict[str, Any]
) -> None:
    """Whole experts if they go round, and else rows. One that neither suits stays replicated."""
    mesh = experts[0].device_mesh
    axes = {}
    for parameter in experts:
        sizes = parameter._local_tensor.shape[:2]
        if even := [dim for dim, size in enumerate(sizes) if size % mesh.size(0) == 0]:
            axes[parameter] = Shard(even[0])
            move_to_mesh(parameter, mesh["ep"])
    modules = [module for root in options["modules"] for module in root.modules()]
    places = [(m, name) for m in modules for name, p in m._parameters.items() if p in axes]
    placed = _on(mesh["replicas"], options) | {"shard_placement_fn": axes.get}
    step(params=list(axes), **options | placed)
    for module, name in places:
        adopt(module._parameters[name])
