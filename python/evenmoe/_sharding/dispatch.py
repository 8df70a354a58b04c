"""Runs PyTorch's ops on sharded tensors, by turning them into ops on DTensors of one mesh.

A plain operand counts as the same on all ranks, and a result that is the same on all ranks comes
back plain.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.simple_registry import GenericTorchDispatchRuleHolder
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only

from evenmoe._quant.standard_view import written_arguments
from evenmoe._sharding import foreach, meshes
from evenmoe._sharding.local import own_experts
from evenmoe._sharding.tensor import ExpertsDTensor, adopt, as_dtensor, from_shard, whole
from evenmoe._torch.library import error_message

_FACTORIES = ("new_empty", "new_zeros", "new_ones", "new_full")
_DRAWS = ("normal_", "uniform_", "random_", "exponential_", "log_normal_", "cauchy_", "geometric_")


def install() -> None:
    ExpertsDTensor.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment, method-assign]
    # PyTorch 2.11 runs any subclass as a DTensor, unless it finds a rule for the op and that class.
    rules: Any = GenericTorchDispatchRuleHolder
    find = rules.find
    rules.find = lambda holder, cls: _dispatch if cls is ExpertsDTensor else find(holder, cls)
    # Or an optimizer would take its slow path for the whole model.
    for types in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        types.append(ExpertsDTensor)


def _dispatch(_cls: Any, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if op.namespace != "aten":
        name = op._schema.name
        if name == "evenmoe::quantize":  # Experts are quantised one by one.
            return op(own_experts(args[0]), *args[1:])
        rule = "be plain (to_local() gives this rank's experts, and full_tensor() all)"
        raise TypeError(error_message(name, "its tensors", rule, "sharded experts"))
    if foreach.takes_lists(op):
        return foreach.run(op, args, kwargs, _run)
    return _run(op, args, kwargs)


def _run(op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    written = written_arguments(op, args, kwargs)
    targets = [each for each in tree_leaves(written) if each is not None]
    if any(isinstance(target, ExpertsDTensor) and target._gathered for target in targets):
        rule, got = "lie on this rank (index its to_local() instead)", "a copy from others"
        raise ValueError(error_message(op.name(), "the tensor that is written", rule, got))
    gives_tensors = any("Tensor" in str(result.type) for result in op._schema.returns)
    if not (any(isinstance(each, DTensor) for each in targets) if targets else gives_tensors):
        args, kwargs = tree_map_only(DTensor, whole, (args, kwargs))
        return op(*args, **kwargs)
    if op.overloadpacket.__name__ in _DRAWS:
        return _draw(op, args, kwargs)
    if op.overloadpacket.__name__ in _FACTORIES and list(args[1]) == list(args[0].shape):
        like = args[0]  # Checkpoint staging counts on the same layout, which DTensor may not give.
        local = op(like._local_tensor, like._local_tensor.shape, *args[2:], **kwargs)
        return from_shard(local, like.device_mesh, like.placements, like.shape)

    candidates = *targets, *tree_leaves((args, kwargs))
    mesh = next(each.device_mesh for each in candidates if isinstance(each, DTensor))
    operands, named = tree_map_only(Tensor, lambda each: _operand(each, mesh), (args, kwargs))
    result = op(*operands, **named)
    if targets:
        return None if result is None else written[0] if len(written) == 1 else tuple(written)
    if op.is_view:
        return tree_map_only(DTensor, lambda view: _view(view, args[0]), result)
    return tree_map_only(DTensor, _result, result)


def _operand(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    if isinstance(tensor, DTensor) and tensor.device_mesh == mesh:
        return as_dtensor(tensor)
    if tensor.requires_grad and torch.is_grad_enabled():
        _gather_gradient_of(tensor)
    values = whole(tensor).detach()
    if values.dim() == 0:
        return values
    return as_dtensor(from_shard(values, mesh, [Replicate()] * mesh.ndim))


def _gather_gradient_of(tensor: Tensor) -> None:
    """Each rank computes only its own experts' part of it."""
    if isinstance(tensor, DTensor):
        rule = "be plain, or on the experts' mesh, if it wants a gradient"
        raise TypeError(
            error_message("sharded experts", "another operand", rule, tensor.device_mesh)
        )
    if _whole_gradient not in (tensor._backward_hooks or {}).values():
        tensor.register_hook(_whole_gradient)


def _whole_gradient(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else whole(gradient)


def _result(tensor: DTensor) -> Tensor:
    if all(each.is_replicate() or each.is_partial() for each in tensor.placements):
        return tensor.full_tensor()
    spec = tensor._spec
    if (mesh := meshes.for_device(spec.mesh, tensor.device)) is not spec.mesh:
        tensor._spec = DTensorSpec(mesh, spec.placements, spec.tensor_meta)
    return adopt(tensor)


def _view(view: DTensor, base: ExpertsDTensor) -> ExpertsDTensor:
    sharded = adopt(view)
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    if base._gathered or not is_alias(view._local_tensor, base._local_tensor):
        sharded._gathered = True
    return sharded


def _draw(op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Ranks that are seeded alike draw different experts, and their replicas the same."""
    tensor, given = args[0], kwargs.get("generator")
    if not tensor.is_meta:
        mesh, device = tensor.device_mesh, "cpu" if given is None else given.device
        seed = int(torch.randint(2**31, (), generator=given, device=device))
        for dim, placement in enumerate(tensor.placements):
            if not placement.is_replicate():
                seed = seed * mesh.size(dim) + mesh.get_local_rank(dim)
        own = torch.Generator(tensor.device).manual_seed(seed)
        op(tensor._local_tensor, *args[1:], **kwargs | {"generator": own})
    return tensor
