"""Splits a module's experts, and keeps them split through state dicts and assignments."""

import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenmoe._sharding.local import is_dtensor

_ATTRIBUTE = "_evenmoe_sharding"
REPLACED = "_evenmoe_replaced"  # Marks a parameter in whose place a module holds a split one.
# Modules whose experts a host splits. The DTensors that it assigns become ours.
split_by_others = weakref.WeakSet[nn.Module]()
# What hosts install once a module is split across processes, being slow to import.
host_hooks: list[Callable[[], None]] = []


def _is_mesh(group: object) -> bool:
    meshes = sys.modules.get("torch.distributed.device_mesh")
    return meshes is not None and isinstance(group, meshes.DeviceMesh)


def expert_axis(mesh: Any) -> int:
    """That named "ep", or else the last. The others hold replicas."""
    names = mesh.mesh_dim_names or ()
    return names.index("ep") if "ep" in names else int(mesh.ndim) - 1


def group_of(group: Any) -> Any:
    """The ranks that split the experts: for a DeviceMesh, those along its expert axis."""
    return group.get_group(expert_axis(group)) if _is_mesh(group) else group


def sharding_of(module: nn.Module) -> "Sharding | None":
    return vars(module).get(_ATTRIBUTE)


@dataclass(frozen=True)
class Sharding:
    """Which experts a module holds.

    Attributes:
        own: This rank's experts.
        count: E.
        names: Of the parameters and buffers that have, or may come to have, the experts first.
        mesh: None for ranks that are threads, whose tensors stay plain.
    """

    own: range
    count: int
    names: frozenset[str]
    mesh: Any

    @classmethod
    def apply(
        cls, module: nn.Module, group: Any, own: range, count: int, names: Iterable[str]
    ) -> None:
        """Parameters of these names may hold all experts. Buffers hold this rank's already."""
        mesh = None
        distributed = torch.distributed
        if _is_mesh(group) or (
            distributed.is_available() and isinstance(group, distributed.ProcessGroup)
        ):
            from evenmoe._sharding import hooks, meshes

            hooks.install()
            for install in host_hooks:
                install()
            mesh = group if _is_mesh(group) else meshes.of_group(group)
            module.register_state_dict_post_hook(_save)
        module.register_load_state_dict_pre_hook(_load)
        vars(module)[_ATTRIBUTE] = sharding = cls(own, count, frozenset(names), mesh)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = sharding.claim(name, parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def claim(self, name: str, parameter: nn.Parameter) -> nn.Parameter:
        """What the module keeps for this parameter, which has all experts or this rank's."""
        if name not in self.names or is_dtensor(parameter):
            return parameter
        values = parameter.detach()
        own = self.part_of(values)
        if own is not values:  # A view would keep the other ranks' experts.
            own = own.clone(memory_format=torch.contiguous_format)
        elif self.mesh is None:
            return parameter
        vars(parameter)[REPLACED] = name
        return nn.Parameter(
            own if self.mesh is None else self.as_dtensor(own), parameter.requires_grad
        )

    def part_of(self, experts: Any) -> Any:
        """This rank's, if these are all."""
        whole = len(experts.shape) > 0 and experts.shape[0] == self.count != len(self.own)
        return experts[self.own.start : self.own.stop] if whole else experts

    def as_dtensor(self, local: Tensor) -> Tensor:
        from evenmoe._sharding import meshes, tensor

        return tensor.from_shard(local, self.mesh, meshes.placements_on(self.mesh))


def _save(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    """Quantised experts lie in plain buffers, of which a checkpoint would keep one rank's."""
    sharding = vars(module)[_ATTRIBUTE]
    for key in (prefix + name for name in sharding.names):
        if key in state and not is_dtensor(state[key]):
            state[key] = sharding.as_dtensor(state[key])


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """PyTorch passes a copy of the caller's dict."""
    sharding = vars(module)[_ATTRIBUTE]
    for name in sharding.names:
        value, held = state.get(key := prefix + name), module._parameters.get(name)
        if not isinstance(value, Tensor):
            continue
        if not is_dtensor(value) and not is_dtensor(held):
            state[key] = sharding.part_of(value)
            continue
        from evenmoe._sharding import tensor

        like: Any = held
        if not is_dtensor(held):
            shape = len(sharding.own), *value.shape[1:]
            like = sharding.as_dtensor(torch.empty(shape, device="meta"))
        split = tensor.shard_like("load_state_dict", key, value, like)
        state[key] = split if like is held else split._local_tensor
