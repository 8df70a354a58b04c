"""What each model family's config means for MoE."""

from collections.abc import Callable
from typing import Any

from evenmoe._activation import Activation
from evenmoe._checkpoint_config import Config
from evenmoe._limits import MOST_EXPERTS

MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
PER_EXPERT = ("gate_up", "down", "gate_up_bias", "down_bias")

MOST_LAYERS = 4096
MOST_WIDTH = 2**20
MOST_GROUPS = 256  # The core's kMaxRouteGroups.

Arguments = dict[str, Any]

_KINDS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


def _sizes(config: Config, width_key: str = "intermediate_size") -> Arguments:
    experts = config.count("n_routed_experts", MOST_EXPERTS)
    return {
        "hidden_size": config.count("hidden_size", MOST_WIDTH),
        "intermediate_size": config.count(width_key, MOST_WIDTH),
        "num_experts": experts,
        "top_k": config.count("num_experts_per_tok", experts),
    }


def _mixtral(config: Config, width_key: str = "intermediate_size") -> Arguments:
    """A softmax over the picks equals a softmax over all experts, renormalised."""
    kind = _KINDS[config.choice("hidden_act", _KINDS, "silu")]
    return _sizes(config, width_key) | {"activation": Activation(kind)}


def _olmoe(config: Config, width_key: str = "intermediate_size") -> Arguments:
    return _mixtral(config, width_key) | {"renormalize": config.flag("norm_topk_prob", False)}


def _qwen3_moe(config: Config) -> Arguments:
    return _olmoe(config, "moe_intermediate_size")


def _granitemoeshared(config: Config) -> Arguments:
    shared = config.count("shared_intermediate_size", MOST_WIDTH, least=0)
    return _mixtral(config) | {"shared_intermediate_size": shared}


def _gpt_oss(config: Config) -> Arguments:
    # As in transformers, whose module reads neither hidden_act nor swiglu_limit.
    activation = Activation(interleaved=True, alpha=1.702, limit=7.0, up_offset=1.0)
    return _sizes(config) | {"activation": activation, "bias": True, "router_bias": True}


def _deepseek_v3(config: Config) -> Arguments:
    settings = _mixtral(config, "moe_intermediate_size")
    experts, width = settings["num_experts"], settings["intermediate_size"]
    shared = config.count("n_shared_experts", MOST_WIDTH // width, 1, least=0)
    groups = config.count("n_group", MOST_GROUPS, 8, least=0) or 1
    if experts % groups:
        raise config.refusal("n_group", f"divide the {experts} experts", 8)
    top_groups = config.count("topk_group", groups, 4, least=0) or 1
    return settings | {
        "top_k": config.count("num_experts_per_tok", experts // groups * top_groups),
        "shared_intermediate_size": shared * width,
        "router_fp32": True,
        "score_bias": True,
        "scoring": "sigmoid",
        "renormalize": config.flag("norm_topk_prob", True),
        "groups": groups,
        "top_groups": top_groups,
        "scale": config.real("routed_scaling_factor", 2.5),
    }


_FAMILIES: dict[str, Callable[[Config], Arguments]] = {
    "deepseek_v3": _deepseek_v3,
    "gpt_oss": _gpt_oss,
    "granitemoe": _mixtral,
    "granitemoeshared": _granitemoeshared,
    "kimi_k2": _deepseek_v3,
    "mixtral": _mixtral,
    "olmoe": _olmoe,
    "qwen3_moe": _qwen3_moe,
}


def family_of(config: Config) -> str:
    return config.choice("model_type", _FAMILIES)


def settings_of(config: Config) -> Arguments:
    """MoE's constructor arguments."""
    return _FAMILIES[family_of(config)](config)


def layers_of(config: Config) -> int:
    return config.count("num_hidden_layers", MOST_LAYERS)
