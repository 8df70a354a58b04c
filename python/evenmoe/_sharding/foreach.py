"""The ops on lists of tensors that optimizers, clipping and GradScaler use, with sharded ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from evenmoe._sharding.tensor import ExpertsDTensor, from_shard, shard_like, whole

_UNSCALE, _NORM = "_amp_foreach_non_finite_check_and_unscale_", "_foreach_norm"
_OTHER_REDUCTIONS = ("_foreach_max", "_foreach_powsum")


def takes_lists(op: Any) -> bool:
    name = op.overloadpacket.__name__
    lists = str(op._schema.arguments[0].type) == "List[Tensor]" if op._schema.arguments else False
    return lists and name.startswith(("_foreach_", "_fused_", "_amp_foreach_"))


def run(op: Any, args: Sequence[Any], kwargs: Any, otherwise: Callable[..., Any]) -> Any:
    """Calls the op once for the plain tensors, and once for each kind of DTensor on each mesh."""
    count = len(args[0])
    lists = [i for i, each in enumerate(args) if isinstance(each, list) and len(each) == count]
    # The plain ones go first, so that an overflow that they find is reduced with the others'.
    batches: dict[tuple[bool, Any], list[int]] = {(False, None): []}
    for index in range(count):
        tensors = [args[i][index] for i in lists if isinstance(args[i][index], DTensor)]
        ours = [tensor for tensor in tensors if isinstance(tensor, ExpertsDTensor)]
        kind = bool(ours), (ours + tensors)[0].device_mesh if tensors else None
        batches.setdefault(kind, []).append(index)

    results: list[Any] = [None] * count
    others = [None if i in lists else each for i, each in enumerate(args)]
    parts, kwargs = tree_map_only(DTensor, whole, (others, kwargs))
    for (sharded, _), indices in batches.items():
        if not indices:
            continue
        for i in lists:
            parts[i] = [args[i][index] for index in indices]
        if not sharded:
            made = op(*parts, **kwargs)
        elif op.overloadpacket.__name__ in _OTHER_REDUCTIONS:
            made = otherwise(op, parts, kwargs)
        else:
            made = _run_on_shards(op, parts, lists, kwargs)
        for index, each in zip(indices, made or (), strict=False):
            results[index] = each
    return results if op._schema.returns else None


def _run_on_shards(op: Any, args: list[Any], lists: list[int], kwargs: Any) -> Any:
    """Each entry of the first list says how the others at its index are laid out."""
    name, leaders = op.overloadpacket.__name__, args[0]
    own = [
        [_own(name, *pair) for pair in zip(each, leaders, strict=True)] if i in lists else each
        for i, each in enumerate(args)
    ]
    made = op(*own, **kwargs)
    if name == _UNSCALE:  # All ranks skip the step, or none.
        for group in leaders[0].device_mesh.get_all_groups():
            distributed.all_reduce(args[1], distributed.ReduceOp.MAX, group)
    if name == _NORM:
        return _whole_norms(made, leaders, args[1] if len(args) > 1 else 2)
    return made and [
        from_shard(local, like.device_mesh, like.placements, like.shape)
        if isinstance(like, DTensor)
        else local
        for local, like in zip(made, leaders, strict=True)
    ]


def _own(operation: str, operand: Any, like: Tensor) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    if not isinstance(like, DTensor) or operand.dim() == 0:
        return whole(operand)
    if not isinstance(operand, DTensor):
        operand = operand.expand(like.shape)
    elif operand.placements == like.placements and operand.device_mesh == like.device_mesh:
        return operand._local_tensor
    return shard_like(operation, "an operand", operand, like)._local_tensor


def _whole_norms(own: list[Tensor], tensors: Sequence[DTensor], order: float) -> list[Tensor]:
    """One message for each axis of the mesh, however many tensors there are."""
    mesh, norms = tensors[0].device_mesh, own
    for dim in range(mesh.ndim):
        stacked = torch.stack(norms)
        parts = [torch.empty_like(stacked) for _ in range(mesh.size(dim))]
        distributed.all_gather(parts, stacked, mesh.get_group(dim))
        combined = torch.linalg.vector_norm(torch.stack(parts), order or 1, dim=0)
        norms = [
            norm if tensor.placements[dim].is_replicate() else across
            for tensor, norm, across in zip(tensors, norms, combined.unbind(), strict=True)
        ]
    return [norm.to(like.dtype) for norm, like in zip(norms, own, strict=True)]
