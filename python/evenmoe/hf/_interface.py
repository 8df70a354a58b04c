"""transformers' experts interface, implemented by evenmoe."""

import ctypes
import inspect
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

from evenmoe import Activation, QuantizedTensor, experts
from evenmoe._checkpoint import BLOCK, FLOATS, block_fp8, check_fp8
from evenmoe._peft import lora_arguments
from evenmoe._sharding import own_experts
from evenmoe._torch import error_message
from evenmoe.hf import _gates

_OPERATION = "evenmoe.hf"
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
FLAGS = ("has_gate", "has_bias", "is_concatenated", "is_transposed", "has_post_expert_norm")
# Those that a later transformers has added, and the values that leave the arithmetic as it was.
_NEW_FLAGS = {
    name: parameter.default
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if name not in (*FLAGS, "experts_class", "experts_interface")
}


class _Verdict:
    """What examining a module found, and all that this depends on."""

    def __init__(self, module: Any) -> None:
        self.state = _state(module)
        self.unknown_flag = _unknown_flag(module)
        self.activation = _gates.recognize(module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets False, and is examined anew."""
        return bool, ()


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register("evenmoe", forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("evenmoe", forward)


def fused_activation(module: torch.nn.Module) -> Activation | None:
    """Tells whether evenmoe fuses an experts module's gate into the first matmul.

    A gate is judged by what the module's ``_apply_gate`` and ``act_fn`` compute on a grid of
    inputs, not by the config. It is not fused if it equals no ``Activation``, or if it has hooks,
    parameters or submodules that a kernel would bypass. It is then called between the two matmuls,
    which is slower, and the module cannot be sharded across ranks.

    Args:
        module: One with transformers' experts interface, such as ``layer.mlp.experts``.

    Returns:
        The ``Activation`` that the gate is fused as, or None if it is not fused.
    """
    return _examine(module)[1]


def why_not_fused(module: Any) -> str | None:
    """Why the module cannot run as one call of ``experts``, as a clause that starts with "it"."""
    unknown_flag, activation = _examine(module)
    if unknown_flag is not None:
        return f"it has {unknown_flag}, which evenmoe does not know"
    if _has_norm(module):
        return "it normalises each expert's output (has_post_expert_norm)"
    if activation is None:
        return _gates.why_called(module) or "its gate equals no Activation"
    return None


def _examine(module: Any) -> tuple[str | None, Activation | None]:
    """A flag that forbids running the module, and what its gate is fused as."""
    compiling = torch.compiler.is_compiling()
    if _gates.why_called(module) is not None:  # Then no probe may reach it either.
        return _flag_while_tracing(id(module)) if compiling else _unknown_flag(module), None
    verdict = module.__dict__.get("_evenmoe_verdict")
    if compiling:
        # Layers can share compiled code if an eager call has left them equal verdicts.
        if not verdict or not _still_holds(verdict.state, module):
            fields, own, inner = _recognize_while_tracing(id(module))
            # Always true, but it makes compiled code guard on all that the fields depend on.
            assert _still_holds((_gates.code(module), own, inner), module)
            return _flag_while_tracing(id(module)), None if fields is None else Activation(*fields)
    elif not verdict or verdict.state != _state(module):
        verdict = module.__dict__["_evenmoe_verdict"] = _Verdict(module)
    return verdict.unknown_flag, verdict.activation


def _state(module: Any) -> tuple[Any, ...]:
    return (
        _gates.code(module),
        _gates.constants(module),
        _gates.inner_constants(_gates.act_fn_of(module)),
    )


def _still_holds(state: tuple[Any, ...], module: Any) -> bool:
    """Compares with ``_state`` in a way that dynamo can trace."""
    code, own, inner = state
    act_fn, now = _gates.act_fn_of(module), _gates.code(module)
    return (
        len(code) == len(now)
        and all(old is new for old, new in zip(code, now, strict=True))
        and all(getattr(module, name, None) == value for name, value in own)
        and all(_gates.inner_constant(act_fn, name) == value for name, value in inner)
    )


def _unknown_flag(module: Any) -> str | None:
    for name, default in _NEW_FLAGS.items():
        if (value := getattr(module, name, default)) != default:
            return f"{name}={value!r}"
    for name, value in (vars(type(module)) | vars(module)).items():
        if value is True and name.startswith(("has_", "is_")) and name not in FLAGS:
            return f"{name}=True"
    return None


def _module_at(address: int) -> Any:
    """Dynamo runs the next two for real, but passes only constants. The caller keeps it alive."""
    return ctypes.cast(address, ctypes.py_object).value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _recognize_while_tracing(address: int) -> tuple[Any, ...]:
    module = _module_at(address)
    activation = _gates.recognize(module)
    return None if activation is None else astuple(activation), *_state(module)[1:]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _flag_while_tracing(address: int) -> str | None:
    return _unknown_flag(_module_at(address))


def _has_norm(module: Any) -> bool:
    return bool(module.__dict__.get("has_post_expert_norm"))  # transformers 5.17 has no such flag.


def experts_modules(model: torch.nn.Module) -> dict[str, Any]:
    """Those that have transformers' experts interface, by name."""
    marks = "_apply_gate", "has_gate", "down_proj"
    modules = model.named_modules()
    return {name: m for name, m in modules if all(hasattr(m, mark) for mark in marks)}


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_fp8(module: Any) -> bool:
    return hasattr(module, "down_proj_scale_inv")


def matrices(module: Any, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """Views of the two projections as [E, output, input]: tensors or QuantizedTensors.

    Sharded ones come as this rank's, and as ``dtype``: FSDP2's mixed precision leaves them alone.
    """
    if is_fp8(module):
        _check_fp8_scheme(module)
        (up, down), parts = matrix_names(module), 2 if module.has_gate else 1
        return _fp8_matrices(module, up, parts), _fp8_matrices(module, down, 1)
    first, down = (own_experts(getattr(module, name), dtype) for name in matrix_names(module))
    return (first.mT, down.mT) if module.is_transposed else (first, down)


def checked_shape(operation: str, name: str, module: Any, ranks: int) -> tuple[int, int, int]:
    """H, K and E of a module that can run across ranks."""
    if (reason := why_not_fused(module)) is not None:
        got = f"{type(module).__name__}, where {reason}"
        raise ValueError(error_message(operation, name, "have a gate that evenmoe fuses", got))
    down, count = matrices(module)[1], module.down_proj.shape[0]
    if isinstance(down, Tensor) and down.dtype not in FLOATS:
        rule = "be MXFP4, block fp8, float32, float16 or bfloat16 (see from_pretrained)"
        raise TypeError(error_message(operation, name, rule, down.dtype))
    if count % ranks:
        rule = f"be a multiple of the {ranks} ranks"
        raise ValueError(error_message(operation, f"the experts of {name}", rule, count))
    for key in _TOP_K_KEYS:
        if isinstance(top_k := getattr(module.config, key, None), int):
            return down.shape[1], top_k, count
    rule = f"have one of {', '.join(_TOP_K_KEYS)}"
    raise ValueError(error_message(operation, f"the config of {name}", rule, "none"))


def _check_fp8_scheme(module: Any) -> None:
    """transformers' own loader makes FP8Experts of schemes that ours refuses."""
    stated = getattr(module.config, "expert_dtype", None) or "fp8"
    for name, value, wanted in (
        ("expert_dtype", "fp4" if module.down_proj.dtype == torch.int8 else stated, "fp8"),
        ("activation_scheme", module.activation_scheme, "dynamic"),
        ("weight_block_size", module.block_size and list(module.block_size), [BLOCK] * 2),
    ):
        if value != wanted:
            raise ValueError(error_message(_OPERATION, name, f"be {wanted}", repr(value)))


def _fp8_matrices(module: Any, name: str, parts: int) -> QuantizedTensor:
    data, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
    is_adapted = name in module._modules.get("parametrizations", ())
    if is_adapted and data.requires_grad and torch.is_grad_enabled():
        rule = "be frozen, as fp8 elements take no gradient"
        got = "an adapter or other parametrisation"
        raise ValueError(error_message(_OPERATION, name, rule, got))
    check_fp8(_OPERATION, name, data, scales)
    return block_fp8(data.detach(), scales.detach(), parts)


def biases(module: Any) -> tuple[Tensor | None, Tensor | None]:
    if not module.has_bias:
        return None, None
    first = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
    return own_experts(first), own_experts(module.down_proj_bias)


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    buffer = module.__dict__.get("_evenmoe_buffer")
    try:
        return _forward(module, hidden_states, top_k_index, top_k_weights, buffer)
    except BaseException as error:
        if buffer is not None:
            buffer._refuse(error)
        raise


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, buffer: Any
) -> Tensor:
    unknown_flag, activation = _examine(module)
    if unknown_flag is not None:
        rule = f"have only flags that evenmoe knows ({', '.join(FLAGS)})"
        raise ValueError(error_message(_OPERATION, type(module).__name__, rule, unknown_flag))
    has_norm = _has_norm(module)
    if buffer is not None and (activation is None or has_norm):
        rule, got = "stay one that evenmoe fuses", f"another: {why_not_fused(module)}"
        raise ValueError(error_message("parallelize", "the experts' gate", rule, got))
    gate_up, down = matrices(module, hidden_states.dtype)
    gate_up_bias, down_bias = biases(module)
    quantize = activation is not None and getattr(module, "quantize_activations", is_fp8(module))
    y = experts(
        hidden_states,
        top_k_index,
        top_k_weights,
        gate_up,
        down,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        activation=_gates.gate_of(module) if activation is None else activation,
        output_norm=module._apply_post_expert_norm if has_norm else None,
        quantize_activations=quantize,
        scale_format=_scale_format(module),
        buffer=buffer,
        bitwise_invariance=module.__dict__.get("bitwise_invariance", False),
        **lora_arguments(module, *matrix_names(module)),
    )
    return y.to(hidden_states.dtype)  # Under autocast they differ.


def _scale_format(module: Any) -> str:
    """transformers' own FP8Experts keep the config's ``scale_fmt`` only as their scales' type."""
    scales = module._parameters.get("down_proj_scale_inv")
    stock = scales is not None and scales.dtype == torch.float8_e8m0fnu
    chosen: str = module.__dict__.get("scale_format", "ue8m0" if stock else "float32")
    return chosen
