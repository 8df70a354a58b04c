"""A DTensor that works beside plain tensors, and beside DTensors of other meshes.

A model's dense parameters are plain under DistributedDataParallel, and on another mesh under FSDP2.
Optimizers, clipping and GradScaler put them in one list with the experts, and peft adds a plain
update to the experts, all of which DTensor refuses. dispatch.py has the ops that allow it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import (
    compute_global_tensor_info,
    compute_local_shape_and_global_offset,
)
from torch.utils._pytree import tree_map_only

from evenmoe._sharding import meshes
from evenmoe._sharding.local import placements_on
from evenmoe._torch.library import error_message

_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data
_DTensor: Any = DTensor  # Its constructor has no types.


class ExpertsDTensor(DTensor):
    _gathered = False  # A view across ranks is a copy, in which a write would be lost.

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> "ExpertsDTensor":
        return adopt(DTensor.__tensor_unflatten__(*parts))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is stored is PyTorch's own DTensor."""
        stored = as_dtensor(self).requires_grad_(self.requires_grad)
        vars(stored).update(vars(self))
        return stored.__reduce_ex__(protocol)

    @property
    def grad(self) -> Any:
        """FSDP2 and compiled graphs leave a DTensor there."""
        gradient = _GRAD.__get__(self)
        return adopt(gradient) if type(gradient) is DTensor else gradient

    @grad.setter
    def grad(self, gradient: Any) -> None:
        _GRAD.__set__(self, gradient)

    @property
    def data(self) -> Any:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """DTensor would take the new values' type, and keep the old values."""
        new = shard_like("Tensor.data", "the new values", value, self)
        _DATA.__set__(self, new)
        self._local_tensor, self._spec = new._local_tensor, new._spec

    def redistribute(self, *args: Any, **named: Any) -> DTensor:
        if self.itemsize > 1 or not self.is_floating_point():
            return adopt(_adopting_gradient(super().redistribute(*args, **named)))
        bytes_ = from_shard(self._local_tensor.view(torch.uint8), self.device_mesh, self.placements)
        moved = bytes_.redistribute(*args, **named)  # Gloo knows no fp8.
        return from_shard(moved._local_tensor.view(self.dtype), moved.device_mesh, moved.placements)

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        local: Tensor = _adopting_gradient(super().to_local(grad_placements=grad_placements))
        return local


def adopt(tensor: Any) -> ExpertsDTensor:
    """In place."""
    tensor.__class__ = ExpertsDTensor
    return tensor  # type: ignore[no-any-return]


def _adopting_gradient(result: Any) -> Any:
    """The gradient of what it was made from may meet plain tensors further on."""
    if result.grad_fn is not None:
        result.grad_fn.register_hook(lambda gradients, _: tree_map_only(DTensor, adopt, gradients))
    return result


def as_dtensor(tensor: DTensor) -> DTensor:
    """PyTorch's own, over the same memory and outside autograd."""
    return _DTensor(tensor._local_tensor, tensor._spec, requires_grad=False)  # type: ignore[no-any-return]


def whole(tensor: Tensor) -> Tensor:
    """Collective for a DTensor, and outside autograd."""
    return as_dtensor(tensor).full_tensor() if isinstance(tensor, DTensor) else tensor


def from_shard(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Any = None
) -> ExpertsDTensor:
    """Shares the memory of ``local``, which stays on its device, and waits for no peer.

    Shards of different sizes need the whole ``shape``.
    """
    even, stride = compute_global_tensor_info(local, mesh, placements)
    if shape is None or list(shape) == even:
        shape = even
    else:
        local, stride = local.contiguous(), list(make_contiguous_strides_for(shape))
    meta = TensorMeta(torch.Size(shape), tuple(stride), local.dtype)
    spec = DTensorSpec(meshes.for_device(mesh, local.device), tuple(placements), meta)
    return adopt(_DTensor(local.detach(), spec, requires_grad=False))


def move_to_mesh(parameter: ExpertsDTensor, mesh: DeviceMesh) -> None:
    """In place, to a mesh on which this rank has the same experts."""
    for tensor in (parameter, parameter.grad):
        if tensor is not None:
            tensor._spec = from_shard(tensor._local_tensor, mesh, placements_on(mesh))._spec


def shard_like(operation: str, name: str, value: Tensor, like: DTensor) -> DTensor:
    """``value`` laid out as ``like``, from all its values, this rank's, or a DTensor with those."""
    sizes, starts = _box(like)
    local = value._local_tensor if isinstance(value, DTensor) else value
    if value.shape == like.shape:
        held = _box(value)[1] if isinstance(value, DTensor) else [0] * value.dim()
        for dim, (size, start, first) in enumerate(zip(sizes, starts, held, strict=True)):
            if size and not first <= start <= first + local.shape[dim] - size:
                rule = (
                    f"hold this rank's [{start}, {start + size}) along axis {dim} (save a sharded"
                    " model with torch.distributed.checkpoint, or as a full state dict)"
                )
                got = f"another rank's [{first}, {first + local.shape[dim]})"
                raise ValueError(error_message(operation, name, rule, got))
            if size < local.shape[dim]:  # A copy lets the rest go.
                local = local.narrow(dim, start - first if size else 0, size).clone()
    elif isinstance(value, DTensor) or value.shape != tuple(sizes):
        rule = f"have shape {list(like.shape)}, or this rank's {list(sizes)}"
        raise ValueError(error_message(operation, name, rule, list(value.shape)))
    sharded = from_shard(local, like.device_mesh, like.placements, like.shape)
    return sharded if isinstance(like, ExpertsDTensor) else as_dtensor(sharded)


def _box(tensor: DTensor) -> tuple[Sequence[int], Sequence[int]]:
    """The sizes and offsets of this rank's part. An unpickled mesh has the rank that saved it."""
    return compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
