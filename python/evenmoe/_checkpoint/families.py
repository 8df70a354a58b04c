"""What each model family's config means for MoE."""

from collections.abc import Callable
from typing import Any

from evenmoe._checkpoint.config import Config
from evenmoe._ops.activation import Activation
from evenmoe._torch.limits import MAX_EXPERTS

MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
PER_EXPERT = ("gate_up", "down", "gate_up_bias", "down_bias")

MAX_LAYERS = 4096
MAX_WIDTH = 2**20
MAX_GROUPS = 256  # The core's kMaxRouteGroups.

Arguments = dict[str, Any]

_KINDS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_TOPK_METHODS = ("noaux_tc", "group_limited_greedy", "greedy")


def _sizes(config: Config, width_key: str = "intermediate_size") -> Arguments:
    experts = config.count("n_routed_experts", MAX_EXPERTS)
    return {
        "hidden_size": config.count("hidden_size", MAX_WIDTH),
        "intermediate_size": config.count(width_key, MAX_WIDTH),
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
    shared = config.count("shared_intermediate_size", MAX_WIDTH, least=0)
    return _mixtral(config) | {"shared_intermediate_size": shared}


def gpt_oss_gate(config: Config) -> Activation:
    alpha, limit = config.real("swiglu_alpha", 1.702), config.real("swiglu_limit", 7.0)
    if limit <= 0:
        raise config.refusal("swiglu_limit", "be positive")
    return Activation(interleaved=True, alpha=alpha, limit=limit, up_offset=1.0)


def _gpt_oss(config: Config) -> Arguments:
    return _sizes(config) | {"activation": gpt_oss_gate(config), "bias": True, "router_bias": True}


def _deepseek(config: Config, defaults: dict[str, Any]) -> Arguments:
    settings = _mixtral(config, "moe_intermediate_size")
    experts, width = settings["num_experts"], settings["intermediate_size"]
    shared = config.count("n_shared_experts", MAX_WIDTH // width, defaults["shared"], least=0)
    method = config.choice("topk_method", _TOPK_METHODS, defaults["topk_method"])
    groups = top_groups = 1
    if method != "greedy":
        groups = config.count("n_group", MAX_GROUPS, defaults["groups"], least=0) or 1
        if experts % groups:
            raise config.refusal("n_group", f"divide the {experts} experts", defaults["groups"])
        top_groups = config.count("topk_group", groups, defaults["top_groups"], least=0) or 1
    if method == "group_limited_greedy":
        settings["group_score"] = "max"
    return settings | {
        "top_k": config.count("num_experts_per_tok", experts // groups * top_groups),
        "shared_intermediate_size": shared * width,
        "router_fp32": True,
        "score_bias": method == "noaux_tc",
        "scoring": config.choice("scoring_func", ("sigmoid", "softmax"), defaults["scoring"]),
        "renormalize": config.flag("norm_topk_prob", defaults["renormalize"]),
        "groups": groups,
        "top_groups": top_groups,
        "scale": config.real("routed_scaling_factor", defaults["scale"]),
    }


def _deepseek_v2(config: Config) -> Arguments:
    router = {"topk_method": "greedy", "scoring": "softmax", "renormalize": False, "scale": 1.0}
    return _deepseek(config, router | {"shared": 2, "groups": None, "top_groups": None})


def _deepseek_v3(config: Config) -> Arguments:
    router = {"topk_method": "noaux_tc", "scoring": "sigmoid", "renormalize": True, "scale": 2.5}
    return _deepseek(config, router | {"shared": 1, "groups": 8, "top_groups": 4})


_FAMILIES: dict[str, Callable[[Config], Arguments]] = {
    "deepseek_v2": _deepseek_v2,
    "deepseek_v3": _deepseek_v3,
    "gpt_oss": _gpt_oss,
    "granitemoe": _mixtral,
    "granitemoeshared": _granitemoeshared,
    "kimi_k2": _deepseek_v3,
    "mixtral": _mixtral,
    "olmoe": _olmoe,
    "qwen3_moe": _qwen3_moe,
}


# Keys that change some family's numbers, and the values that leave a plain softmax and SwiGLU.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "scoring_func": ("softmax",),
    "topk_method": ("greedy",),
    "n_group": (0, 1),
    "norm_topk_prob": (True,),
    "routed_scaling_factor": (1,),
    **dict.fromkeys(("swiglu_limit", "swiglu_limits", "swiglu_alpha"), ()),
    **dict.fromkeys(("mlp_gate_softcap", "mlp_up_softcap"), ()),
}
# How each family differs from that, with None for a key that it reads.
_GROUPED = dict.fromkeys(("scoring_func", "topk_method", "n_group", "routed_scaling_factor"))
_FIXED: dict[str, dict[str, Any]] = {
    # Its implementations disagree on what renormalising does to the scale.
    "deepseek_v2": _GROUPED | {"norm_topk_prob": (False,)},
    "deepseek_v3": _GROUPED | {"norm_topk_prob": None},
    "gpt_oss": {"swiglu_limit": None, "swiglu_alpha": None, "hidden_act": ("silu", "swish")},
    "kimi_k2": _GROUPED | {"norm_topk_prob": None},
    "olmoe": {"norm_topk_prob": None},
    "qwen3_moe": {"norm_topk_prob": None},
}
_FIXED_IN_TRANSFORMERS = {
    "deepseek_v2": {"scoring_func": ("softmax",)},
    "deepseek_v3": {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
}


def check_fixed_keys(config: Config, *, in_transformers: bool = False) -> None:
    """Refuses a key that asks for arithmetic which the family would go on without."""
    family = str(config.get("model_type")).strip().lower()
    if family not in _FAMILIES:
        return
    fixed, owner = _PLAIN | _FIXED.get(family, {}), family
    if in_transformers:
        fixed, owner = fixed | _FIXED_IN_TRANSFORMERS.get(family, {}), f"transformers' {family}"
    for key, allowed in fixed.items():
        if allowed is not None:
            config.require(key, allowed, f"{owner} has no such setting")


def family_of(config: Config) -> str:
    return config.choice("model_type", _FAMILIES)


def settings_of(config: Config) -> Arguments:
    """MoE's constructor arguments."""
    return _FAMILIES[family_of(config)](config)


def layers_of(config: Config) -> int:
    return config.count("num_hidden_layers", MAX_LAYERS)
