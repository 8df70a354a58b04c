"""transformers' experts interface, implemented by evenmoe."""

import ctypes
from dataclasses import astuple
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from evenmoe import _gates
from evenmoe._activation import Activation
from evenmoe._experts import experts
from evenmoe._library import complaint
from evenmoe._project import project

_Fields = tuple[Any, ...] | None  # An Activation as plain constants.


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register("evenmoe", forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("evenmoe", _refuse_fp8)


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


def matrices(module: Any) -> tuple[Tensor, Tensor]:
    """Views of the two projections as [E, output, input]."""
    first = module.gate_up_proj if module.has_gate else module.up_proj
    if module.is_transposed:
        return first.mT, module.down_proj.mT
    return first, module.down_proj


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
            buffer=buffer,
        )
    return y.to(hidden_states.dtype)  # Under autocast they differ.


def _refuse_fp8(module: Any, *_: Tensor, **__: Tensor) -> NoReturn:
    rule = "be float32, float16 or bfloat16 (load the model dequantised)"
    raise TypeError(complaint("evenmoe.hf", "the experts' weights", rule, module.down_proj.dtype))
