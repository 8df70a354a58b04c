"""``DistributedConfig(ep_implementation="evenmoe")``, for which transformers shards the weights."""

import weakref
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.utils import parametrize
from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface

from evenmoe._sharding import LayerBuffers, Settings, accept_host_sharding
from evenmoe._torch import error_message
from evenmoe.hf import _interface

_OPERATION = 'ep_implementation="evenmoe"'
# transformers makes a mesh for each model, and hands it to all of that model's modules.
_buffers = weakref.WeakValueDictionary[tuple[int, Settings], LayerBuffers]()


def register() -> None:
    EPImplementationInterface.register("evenmoe", BalancedExperts)


class BalancedExperts(EPImplementation):  # type: ignore[misc]
    """It gets plain weights, whose gradients are sums over the group. transformers divides them."""

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        name = type(experts).__name__
        if not _interface.experts_modules(experts):
            rule = "have transformers' experts interface"
            raise ValueError(error_message(_OPERATION, name, rule, "a module without it"))
        shape = _interface.checked_shape(_OPERATION, name, experts, ep_mesh.size())
        settings = Settings(0, *shape, "auto", None)
        fresh = LayerBuffers(_OPERATION, ep_mesh.get_group(), settings)
        self._experts, self._buffers = experts, _buffers.setdefault((id(ep_mesh), settings), fresh)
        self._buffers.add(experts)
        accept_host_sharding(experts, ep_mesh, ep_mesh.size() / tp_mesh.size())  # For peft.

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.tp_mesh.size() == 1:
            return self._run(hidden_states, top_k_index, top_k_weights)
        # Tensor-parallel ranks hold one batch, of which each sends its own share.
        shares = (self._share_of(each) for each in (hidden_states, top_k_index, top_k_weights))
        with parametrize.cached():
            self._sum_adapters_over_shares()
            shape, rows = hidden_states.shape, self._run(*shares)
        joined = DTensor.from_local(
            rows, self.tp_mesh, [Shard(0)], shape=shape, stride=(shape[1], 1)
        )
        return joined.full_tensor()

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self._buffers.fit(self._experts, len(x))
        return _interface.forward(self._experts, x, ids, weights)

    def _sum_adapters_over_shares(self) -> None:
        """Weights that peft adds to stay DTensors, whose mean would take each share for a batch."""
        for name in getattr(self._experts, "parametrizations", ()):
            if (weights := getattr(self._experts, name)).requires_grad:
                weights.register_hook(lambda gradient: gradient * self.tp_mesh.size())

    def _share_of(self, batch: Tensor) -> Tensor:
        same = DTensor.from_local(batch, self.tp_mesh, [Replicate()])
        return same.redistribute(placements=[Shard(0)]).to_local()
