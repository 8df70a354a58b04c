"""Lays out what is loaded, weights or an optimizer's state, like the DTensor that it is for."""

from typing import Any

from torch import Tensor


def shard_like(operation: str, name: str, value: Tensor, like: Any) -> Any:
    from evenmoe._sharding import tensor

    return tensor.shard_like(operation, name, value, like)


def shard_optimizer_state(operation: str, parameter: Any, state: dict[str, Any]) -> None:
    """One that was loaded as plain tensors, or before a wrapper added replicas, follows it."""
    tensors: dict[str, Any] = {
        key: value for key, value in state.items() if isinstance(value, Tensor)
    }
    whole = any(value.shape[:1] == parameter.shape[:1] for value in tensors.values())
    for key, value in tensors.items():
        if value.shape != (parameter if whole else parameter._local_tensor).shape:
            continue
        if type(value) is not type(parameter) or value.device_mesh != parameter.device_mesh:
            state[key] = shard_like(operation, key, value, parameter)
