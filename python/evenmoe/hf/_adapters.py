"""Describes transformers' experts modules to the code that takes peft's adapters."""

from typing import Any

from evenmoe._nn import PackedModule
from evenmoe._peft import Matrix, describe_with, watch_for_peft
from evenmoe._sharding import is_dtensor, is_sharded_by_host, sharding_of
from evenmoe.hf import _interface, _llama4, _packed


def register() -> None:
    describe_with(_describe)
    watch_for_peft()


def _describe(module: Any) -> dict[str, Matrix | None]:
    if not hasattr(module, "_apply_gate") or not hasattr(module, "has_gate"):
        return {}
    description: dict[str, Matrix | None] = {}
    for name in _interface.matrix_names(module):
        description[name], description[f"{name}_bias"] = _matrix(module, name), None
    return description


def _matrix(module: Any, name: str) -> Matrix | None:
    turned = isinstance(module, _llama4.Experts)  # Its original has no is_transposed.
    is_fp8 = _interface.is_fp8(module)
    is_packed = isinstance(module, PackedModule) and name in module._packed
    is_packed = is_packed or isinstance(module, _packed.Fp8Experts)
    if not is_packed and not _runs_on_evenmoe(module, name):
        return None
    if not is_packed and not is_fp8:
        return Matrix(turned=turned)
    # fp8 elements are a buffer, which a placeholder of the same name may hide.
    count, outputs, inputs = module._buffers.get(name, getattr(module, name)).shape
    if (sharding := sharding_of(module)) is not None and sharding.mesh is not None:
        count = sharding.count
    return Matrix((count, inputs, outputs) if turned else (count, outputs, inputs), turned)


def _runs_on_evenmoe(module: Any, name: str) -> bool:
    if is_sharded_by_host(module) or sharding_of(module) is not None:
        return True
    if is_dtensor(module._parameters.get(name)):  # By transformers' own parallelism.
        return False
    if isinstance(module, PackedModule | _llama4.Experts):
        return True
    dispatches = hasattr(type(module).forward, "__wrapped__")  # As transformers' decorator left it.
    return dispatches and module.config._experts_implementation == "evenmoe"
