"""Which experts a module holds, and how it keeps to them through state dicts and assignments."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenmoe._sharding.local import is_dtensor, placements_on
from evenmoe._sharding.state import shard_like

_ATTRIBUTE = "_evenmoe_sharding"
REPLACED = "_evenmoe_replaced"  # Marks a parameter in whose place a module holds a sharded one.
HOST_RANKS = "_evenmoe_host_ranks"  # The mesh that a host shards a module over, and its batches.


def is_sharded_by_host(module: nn.Module) -> bool:
    return HOST_RANKS in module.__dict__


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

    def attach(self, module: nn.Module) -> None:
        if self.mesh is not None:
            module.register_state_dict_post_hook(_save)
        module.register_load_state_dict_pre_hook(_load)
        vars(module)[_ATTRIBUTE] = self
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = self.claim(name, parameter)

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
        from evenmoe._sharding import tensor

        return tensor.from_shard(local, self.mesh, placements_on(self.mesh))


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
        like: Any = held
        if not is_dtensor(held):
            shape = len(sharding.own), *value.shape[1:]
            like = sharding.as_dtensor(torch.empty(shape, device="meta"))
        sharded = shard_like("load_state_dict", key, value, like)
        state[key] = sharded if like is held else sharded._local_tensor
