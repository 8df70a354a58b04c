"""transformers' experts interface, implemented by evenmoe."""

import ctypes
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from evenmoe import _gates, _schemes
from evenmoe._activation import Activation
from evenmoe._experts import experts
from evenmoe._library import complaint
from evenmoe._project import project
from evenmoe._quantized import QuantizedTensor

_Fields = tuple[Any, ...] | None  # An Activation as plain constants.


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register("evenmoe", forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("evenmoe", forward)


def fused_activation(module: torch.nn.Module) -> Activation | None:
    """What an experts module's gate is fused as, or None if it is called between the matmuls."""
    fields = _traced_fields(module) if torch.compiler.is_compiling() else _cached_fields(module)
    return None if fields is None else Activation(*fields)


def _recognize(module: torch.nn.Module) -> _Fields:
    activation = _gates.recognize(module)
    return None if activation is None else astuple(activation)


def _cached_fields(module: torch.nn.Module) -> _Fields:
    own, numbers, code = vars(module), _gates.numbers(module), _gates.code(module)
    if own.get("_evenmoe_code") != code or own["_evenmoe_gate"][0] != numbers:
        # Two attributes, because compiled code guards on the first, and only that may be shared.
        own.update(_evenmoe_gate=(numbers, _recognize(module)), _evenmoe_code=code)
    fields: _Fields = own["_evenmoe_gate"][1]
    return fields


def _traced_fields(module: torch.nn.Module) -> _Fields:
    """Prefers what an eager call found: layers that agree on it can then share compiled code."""
    known: tuple[Any, _Fields] | None = getattr(module, "_evenmoe_gate", None)
    if known is not None and all(getattr(module, name) == value for name, value in known[0]):
        return known[1]
    return _recognize_while_tracing(id(module))  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _recognize_while_tracing(address: int) -> _Fields:
    """Dynamo runs this for real, but passes only constants. The caller keeps the module alive."""
    return _recognize(ctypes.cast(address, ctypes.py_object).value)


def experts_modules(model: torch.nn.Module) -> dict[str, Any]:
    """Those that have transformers' experts interface, by name."""
    marks = "_apply_gate", "has_gate", "down_proj"
    modules = model.named_modules()
    return {name: m for name, m in modules if all(hasattr(m, mark) for mark in marks)}


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_fp8(module: Any) -> bool:
    return hasattr(module, "down_proj_scale_inv")


def matrices(module: Any) -> tuple[Any, Any]:
    """Views of the two projections as [E, output, input]: tensors or QuantizedTensors."""
    if is_fp8(module):
        _check_fp8_scheme(module)
        (up, down), parts = matrix_names(module), 2 if module.has_gate else 1
        return _fp8_matrices(module, up, parts), _fp8_matrices(module, down, 1)
    first = module.gate_up_proj if module.has_gate else module.up_proj
    if module.is_transposed:
        return first.mT, module.down_proj.mT
    return first, module.down_proj


def _check_fp8_scheme(module: Any) -> None:
    """transformers' own loader makes FP8Experts of schemes that ours refuses."""
    for name, value, wanted in (
        ("expert_dtype", getattr(module.config, "expert_dtype", None) or "fp8", "fp8"),
        ("activation_scheme", module.activation_scheme, "dynamic"),
        ("weight_block_size", module.block_size and list(module.block_size), [_schemes.BLOCK] * 2),
    ):
        if value != wanted:
            raise ValueError(complaint("evenmoe.hf", name, f"be {wanted}", repr(value)))


def _fp8_matrices(module: Any, name: str, parts: int) -> QuantizedTensor:
    data, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
    shapes = _schemes.scales_shape(data.shape, parts), _schemes.scales_shape(data.shape)
    _schemes.check("evenmoe.hf", name, data, [torch.float8_e4m3fn], data.shape)
    _schemes.check("evenmoe.hf", f"{name}_scale_inv", scales, _schemes.SCALE_TYPES, *shapes)
    return _schemes.block_fp8(data.detach(), scales.detach(), parts)


def biases(module: Any) -> tuple[Tensor | None, Tensor | None]:
    if not module.has_bias:
        return None, None
    first = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
    return first, module.down_proj_bias


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    gate_up, down = matrices(module)
    gate_up_bias, down_bias = biases(module)
    activation = fused_activation(module)
    buffer = getattr(module, "_evenmoe_buffer", None)  # From parallelize().
    if activation is None:
        if buffer is not None:
            rule = "stay one that evenmoe fuses"
            raise ValueError(complaint("parallelize", "the experts' gate", rule, "another"))
        channels = project(hidden_states, top_k_index, gate_up, gate_up_bias)
        y = project(_gates.gate_of(module)(channels), top_k_index, down, down_bias, top_k_weights)
    else:
        y = experts(
            hidden_states,
            top_k_index,
            top_k_weights,
            gate_up,
            down,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            activation=activation,
            quantize_activations=getattr(module, "quantize_activations", is_fp8(module)),
            buffer=buffer,
        )
    return y.to(hidden_states.dtype)  # Under autocast they differ.
