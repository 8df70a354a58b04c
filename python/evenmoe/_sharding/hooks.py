"""Tells PyTorch's wrappers and optimizers of sharded experts, from the first sharded module on."""

import functools
import sys
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_pre_hook

from evenmoe._sharding import ddp, dispatch, fsdp
from evenmoe._sharding.local import is_dtensor
from evenmoe._sharding.modules import REPLACED, is_sharded_by_host, sharding_of
from evenmoe._sharding.state import shard_optimizer_state
from evenmoe._sharding.tensor import ExpertsDTensor, adopt
from evenmoe._torch.library import error_message


def install() -> None:
    _install_in_torch()
    if "accelerate.accelerator" in sys.modules:
        _install_in_accelerate()


@functools.cache
def _install_in_torch() -> None:
    modules.register_module_parameter_registration_hook(_on_assignment)
    register_optimizer_step_pre_hook(_before_step)
    ddp.install()
    dispatch.install()
    fsdp.install()


@functools.cache
def _install_in_accelerate() -> None:
    """It keeps any model with DTensors from DistributedDataParallel, which takes ours."""

    def model_has_dtensor(model: nn.Module) -> bool:
        return any(is_dtensor(p) and not isinstance(p, ExpertsDTensor) for p in model.parameters())

    vars(sys.modules["accelerate.accelerator"])["model_has_dtensor"] = model_has_dtensor


def _on_assignment(module: nn.Module, name: str, parameter: Any) -> Any:
    sharding = sharding_of(module)
    if type(parameter) is DTensor and (sharding or is_sharded_by_host(module)):
        return adopt(parameter) if sharding is None or name in sharding.names else None
    return None if sharding is None or parameter is None else sharding.claim(name, parameter)


def _before_step(optimizer: Any, *_: object) -> None:
    operation = type(optimizer).__name__
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, ExpertsDTensor):
                shard_optimizer_state(operation, parameter, optimizer.state.get(parameter, {}))
            elif (name := parameter.__dict__.get(REPLACED)) and parameter.grad is None:
                rule = "be the model's own (make the optimizer from the model once it is sharded)"
                raise ValueError(
                    error_message(operation, "its parameters", rule, f"a former {name}")
                )
