"""What each model family's config means for MoE."""

from collections.abc import Callable
from typing import Any

import torch

from evenmoe._activation import Activation
from evenmoe._checkpoint import load_complaint

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
PER_EXPERT = ("gate_up", "down", "gate_up_bias", "down_bias")

Config = dict[str, Any]

_KINDS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


def _size(config: Config, *keys: str) -> int:
    """The first of the keys that is set."""
    value = next((config[key] for key in keys if config.get(key) is not None), None)
    if type(value) is not int:
        raise ValueError(
            load_complaint(f"{' or '.join(keys)} in config.json", "be an integer", value)
        )
    return value


def _choice(config: Config, key: str, table: dict[str, Any], default: str | None = None) -> Any:
    value = config.get(key, default)
    if not isinstance(value, str) or value not in table:
        rule = f"be one of {', '.join(table)}"
        raise ValueError(load_complaint(f"{key} in config.json", rule, repr(value)))
    return table[value]


def _sizes(config: Config, width_key: str = "intermediate_size") -> Config:
    return {
        "hidden_size": _size(config, "hidden_size"),
        "intermediate_size": _size(config, width_key),
        "num_experts": _size(config, "n_routed_experts", "num_experts", "num_local_experts"),
        "top_k": _size(config, "num_experts_per_tok"),
    }


def _mixtral(config: Config, width_key: str = "intermediate_size") -> Config:
    """A softmax over the picks equals a softmax over all experts, renormalised."""
    kind = _choice(config, "hidden_act", _KINDS, "silu")
    return _sizes(config, width_key) | {"activation": Activation(kind)}


def _olmoe(config: Config, width_key: str = "intermediate_size") -> Config:
    return _mixtral(config, width_key) | {"renormalize": bool(config.get("norm_topk_prob"))}


def _qwen3_moe(config: Config) -> Config:
    return _olmoe(config, "moe_intermediate_size")


def _granitemoeshared(config: Config) -> Config:
    return _mixtral(config) | {
        "shared_intermediate_size": config.get("shared_intermediate_size") or 0
    }


def _gpt_oss(config: Config) -> Config:
    # As in transformers, whose module reads neither hidden_act nor swiglu_limit.
    activation = Activation(interleaved=True, alpha=1.702, limit=7.0, up_offset=1.0)
    return _sizes(config) | {"activation": activation, "bias": True, "router_bias": True}


def _deepseek_v3(config: Config) -> Config:
    settings = _mixtral(config, "moe_intermediate_size")
    shared = config.get("n_shared_experts", 1) or 0
    return settings | {
        "shared_intermediate_size": shared * settings["intermediate_size"],
        "router_fp32": True,
        "score_bias": True,
        "scoring": "sigmoid",
        "renormalize": bool(config.get("norm_topk_prob", True)),
        "groups": config.get("n_group", 8) or 1,
        "top_groups": config.get("topk_group", 4) or 1,
        "scale": config.get("routed_scaling_factor", 2.5),
    }


_FAMILIES: dict[str, Callable[[Config], Config]] = {
    "deepseek_v3": _deepseek_v3,
    "gpt_oss": _gpt_oss,
    "granitemoe": _mixtral,
    "granitemoeshared": _granitemoeshared,
    "mixtral": _mixtral,
    "olmoe": _olmoe,
    "qwen3_moe": _qwen3_moe,
}


def settings_of(config: Config) -> Config:
    """MoE's constructor arguments."""
    settings: Config = _choice(config, "model_type", _FAMILIES)(config)
    return settings


def layers_of(config: Config) -> int:
    return _size(config, "num_hidden_layers")
