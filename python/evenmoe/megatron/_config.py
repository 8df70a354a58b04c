"""What a TransformerConfig asks of the routed experts, and what evenmoe must decline."""

from typing import Any

from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from torch.nn import functional

import evenmoe
from evenmoe._torch import error_message

OPERATION = "megatron.parallelize"

_PRECISION = "evenmoe has only its own recipe, precision='fp8'"
_EXCHANGE = "evenmoe does the exchange itself"
_KERNELS = "evenmoe does not run Transformer Engine's kernels for the experts"
_MEMORY = "evenmoe keeps its activations on the device"
_WHOLE = "evenmoe needs each expert whole on one rank"
_UNTESTED = "evenmoe has not been tested with it"

# An option, the values that evenmoe takes, and why it takes no others.
_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "expert_tensor_parallel_size": ((1,), _WHOLE),
    "expert_gtp_weight_remat_size": ((1,), _WHOLE),
    "fp8": ((None,), _PRECISION),
    "fp4": ((None,), _PRECISION),
    "quant_recipe": ((None,), _PRECISION),
    "use_kitchen": ((False,), _PRECISION),
    "activation_func_fp8_input_store": ((False,), _PRECISION),
    "moe_token_dispatcher_type": (("alltoall", "allgather"), _EXCHANGE),
    "moe_megakernel_backend": ((None,), _EXCHANGE),
    "moe_virtual_expert_load_balance": ((False,), _EXCHANGE),
    "moe_shared_expert_overlap": ((False,), _EXCHANGE),
    "moe_expert_rank_capacity_factor": ((None,), _EXCHANGE),
    "use_transformer_engine_op_fuser": ((False,), _KERNELS),
    "use_te_activation_func": ((False,), _KERNELS),
    "moe_use_grouped_tensor": ((False,), _KERNELS),
    "moe_single_grouped_weight": ((False,), _KERNELS),
    "moe_single_grouped_bias": ((False,), _KERNELS),
    "moe_mlp_glu_interleave_size": ((None,), _KERNELS),
    "cpu_offloading": ((False,), _MEMORY),
    "moe_paged_stash": ((False,), _MEMORY),
    "moe_training_matches_inference": ((False,), "evenmoe does not run FlashInfer's kernels"),
    "transformer_impl": (("transformer_engine", "local"), _UNTESTED),
    "cuda_graph_impl": (("none",), _UNTESTED),
    "moe_pad_experts_for_cuda_graph_inference": ((False,), _UNTESTED),
    "moe_shortcut_connection": ((False,), _UNTESTED),
}
_OFFLOADED = "expert_fc1", "moe_act", "fused_group_mlp"

# Each function's kind and alpha.
_CURVES: dict[Any, tuple[str, float]] = {
    functional.silu: ("silu", 1.0),
    functional.gelu: ("gelu", 1.0),
    activations.fast_gelu: ("gelu_tanh", 1.0),
    activations.quick_gelu: ("silu", 1.702),
    fused_bias_geglu.quick_gelu: ("silu", 1.702),
    activations.squared_relu: ("relu2", 1.0),
}


def refusal(argument: str, rule: str, got: object) -> ValueError:
    return ValueError(error_message(OPERATION, argument, rule, got))


def check_options(config: Any) -> None:
    for name, (values, reason) in _OPTIONS.items():
        if (value := getattr(config, name)) not in values:
            raise refusal(name, f"be {' or '.join(map(repr, values))}, as {reason}", repr(value))
    if config.fine_grained_activation_offloading and set(config.offload_modules) & set(_OFFLOADED):
        rule = f"leave out {', '.join(_OFFLOADED)}, as {_MEMORY}"
        raise refusal("offload_modules", rule, config.offload_modules)
    if config.moe_pad_expert_input_to_capacity and (
        config.moe_apply_probs_on_input and config.add_bias_linear
    ):
        rule = "be False with moe_apply_probs_on_input and biases, which its padding would add"
        raise refusal("moe_pad_expert_input_to_capacity", rule, True)


def activation_of(config: Any) -> evenmoe.Activation:
    function, cap = config.activation_func, config.activation_func_tanh_clamp_scale
    if function not in _CURVES:
        rule = f"be one of {', '.join(dict.fromkeys(each.__name__ for each in _CURVES))}"
        raise refusal("activation_func", rule, getattr(function, "__name__", function))
    kind, alpha = _CURVES[function]
    if not config.gated_linear_unit:  # Megatron then ignores the clamp and the offset.
        if cap is not None:
            rule = "be None without gated_linear_unit, as evenmoe's soft clamp is SiTU-GLU's"
            raise refusal("activation_func_tanh_clamp_scale", rule, cap)
        return evenmoe.Activation(kind, gated=False, alpha=alpha)
    offset = config.glu_linear_offset
    if cap is not None:
        up_cap = config.activation_func_tanh_clamp_scale_linear
        return evenmoe.Activation("situ", gate_cap=cap, up_cap=up_cap, up_offset=offset)
    limit = config.activation_func_clamp_value
    return evenmoe.Activation(kind, alpha=alpha, limit=limit, up_offset=offset)
