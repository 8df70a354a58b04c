"""Tells PyTorch's wrappers and optimizers of split experts, from the first split module on."""

import functools
import sys
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_pre_hook

from evenmoe._sharding import ddp, dispatch, fsdp
from evenmoe._sharding.local import is_dtensor
from evenmoe._sharding.modules import REPLACED, sharding_of, split_by_others
from evenmoe._sharding.tensor import SplitTensor, adopt, shard_like
from evenmoe._torch.library import error_message


def install() -> None:
    _install_in_torch()
    if "accelerate.accelerator" in sys.modules:
        _install_in_accelerate()


@functools.cache
def _install_in_torch() -> None:
    modules.register_module_module_registration_hook(_on_wrapping)
    modules.register_module_parameter_registration_hook(_on_assignment)
    register_optimizer_step_pre_hook(_before_step)
    dispatch.install()
    fsdp.install()


@functools.cache
def _install_in_accelerate() -> None:
    """It keeps any model with DTensors from DistributedDataParallel, which takes ours."""

    def model_has_dtensor(model: nn.Module) -> bool:
        return any(is_dtensor(p) and not isinstance(p, SplitTensor) for p in model.parameters())

    vars(sys.modules["accelerate.accelerator"])["model_has_dtensor"] = model_has_dtensor


def _on_wrapping(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    wrappers = nn.parallel.DistributedDataParallel, nn.DataParallel, FullyShardedDataParallel
    if child is None or not isinstance(parent, wrappers):
        return
    if isinstance(parent, nn.parallel.DistributedDataParallel):
        ddp.prepare(parent, child)
    elif any(sharding_of(module) for module in child.modules()):
        rule = "hold all its experts (wrap it in DistributedDataParallel or fully_shard instead)"
        raise ValueError(
            error_message(type(parent).__name__, "the module", rule, "one that is split")
        )


def _on_assignment(module: nn.Module, name: str, parameter: Any) -> Any:
    sharding = sharding_of(module)
    if type(parameter) is DTensor and (sharding or module in split_by_others):
        return adopt(parameter) if sharding is None or name in sharding.names else None
    return None if sharding is None or parameter is None else sharding.claim(name, parameter)


def _before_step(optimizer: Any, *_: object) -> None:
    operation = type(optimizer).__name__
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, SplitTensor):
                lay_out_state(operation, parameter, optimizer.state.get(parameter, {}))
            elif (name := parameter.__dict__.get(REPLACED)) and parameter.grad is None:
                rule = "be the model's own (make the optimizer from the model once it is split)"
                raise ValueError(
                    error_message(operation, "its parameters", rule, f"a former {name}")
                )


def lay_out_state(operation: str, parameter: DTensor, state: dict[str, Any]) -> None:
    """One that was loaded as plain tensors, or before a wrapper added replicas, follows it."""
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    whole = any(value.shape[:1] == parameter.shape[:1] for value in tensors.values())
    for key, value in tensors.items():
        if value.shape != (parameter if whole else parameter._local_tensor).shape:
            continue
        if type(value) is not type(parameter) or value.device_mesh != parameter.device_mesh:
            state[key] = shard_like(operation, key, value, parameter)
