"""What each model family's config means for MoE. A family is a row of FAMILIES."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from evenmoe._checkpoint.config import Config
from evenmoe._checkpoint.messages import load_error
from evenmoe._ops.activation import Activation
from evenmoe._torch.limits import MAX_EXPERTS

MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
PER_EXPERT = ("gate_up", "down", "gate_up_bias", "down_bias")

MAX_LAYERS = 4096
MAX_WIDTH = 2**20
MAX_VOCABULARY = 2**24
MAX_GROUPS = 256  # The core's kMaxRouteGroups.

_KINDS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_SCORINGS = ("sigmoid", "softmax", "sqrtsoftplus")
_LAYER_LIMITS = {"activation": "swiglu_limits", "shared_activation": "swiglu_limits_shared"}
_TOPK_METHODS = ("noaux_tc", "group_limited_greedy", "greedy")
# Keys that change some family's numbers, and the values that leave a plain softmax and SwiGLU.
_PLAIN: dict[str, Any] = {
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "n_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
    "latent_moe_use_norm": False,
    "num_hash_layers": 0,
    **dict.fromkeys(("swiglu_limit", "swiglu_alpha", *_LAYER_LIMITS.values())),
    **dict.fromkeys(("mlp_gate_softcap", "mlp_up_softcap", "moe_latent_size")),
}
_SAME: dict[str, dict[Any, Any]] = {
    "n_group": {1: (0, 1)},
    "hidden_act": {"silu": ("silu", "swish")},
}


@dataclass(frozen=True)
class Family:
    """How a family differs from Mixtral, with keys as ``Config`` spells them.

    Attributes:
        reads: The keys that it follows, each with its default. One that ends in
            ``intermediate_size`` is the shared expert's width.
        fixes: What it computes whatever the config says, so that another value is refused.
        width: The key of I.
        activation: The key of the activation's kind.
        gate: Fields of ``Activation`` that no key sets.
        arguments: Those of ``MoE`` that no key sets.
        norms: Those of ``MoE`` that take ``rms_norm_eps``, each with the key that turns it on, or
            None if it is always on.
        transposed: Its stacked matrices are stored as [E, input, output].
        fixed_in_transformers: Of ``reads``, those that transformers leaves at the default.
    """

    reads: Mapping[str, Any] = field(default_factory=dict)
    fixes: Mapping[str, Any] = field(default_factory=dict)
    width: str = "intermediate_size"
    activation: str = "hidden_act"
    gate: Mapping[str, Any] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)
    norms: Mapping[str, str | None] = field(default_factory=dict)
    transposed: bool = False
    fixed_in_transformers: tuple[str, ...] = ()

    def reading(self, **defaults: Any) -> Self:
        return replace(self, reads={**self.reads, **defaults})


_MIXTRAL = Family({"hidden_act": "silu"})
_OLMOE = _MIXTRAL.reading(norm_topk_prob=False)
_QWEN3 = replace(_OLMOE, width="moe_intermediate_size")
_QWEN2 = replace(
    _QWEN3.reading(shared_expert_intermediate_size=None), arguments={"shared_gate": True}
)
_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_FP32 = {"router_fp32": True}
_GROUPED = {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
_GLM = Family(_GROUPED, _SIGMOID, "moe_intermediate_size", arguments=_FP32).reading(
    hidden_act="silu", n_shared_experts=1
)
_DEEPSEEK_V3 = replace(_GLM, fixes={}, fixed_in_transformers=tuple(_SIGMOID)).reading(
    **_SIGMOID, n_group=8, topk_group=4, routed_scaling_factor=2.5
)
_CLAMPED_BY_LAYER = dict.fromkeys(_LAYER_LIMITS.values())
# Kimi K3 is a kimi_linear with these keys.
_KIMI_K3 = {
    **dict.fromkeys(("moe_latent_size", "mlp_gate_softcap", "mlp_up_softcap")),
    "latent_moe_use_norm": False,
}

FAMILIES = {
    "bailing_hybrid": replace(
        _GLM, reads=_GROUPED, fixes=_SIGMOID | {"hidden_act": "silu"}
    ).reading(
        n_group=8, topk_group=4, routed_scaling_factor=2.5, n_shared_experts=1, **_CLAMPED_BY_LAYER
    ),
    "beam": replace(_GLM, reads=_GROUPED).reading(
        hidden_act="silu", n_group=8, topk_group=4, routed_scaling_factor=2.5
    ),
    "deepseek_v2": Family(
        {"hidden_act": "silu", "scoring_func": "softmax", "topk_method": "greedy"},
        # Its implementations disagree on what renormalising does to the scale.
        {"norm_topk_prob": False},
        "moe_intermediate_size",
        arguments=_FP32,
        fixed_in_transformers=("scoring_func",),
    ).reading(n_group=None, topk_group=None, routed_scaling_factor=1.0, n_shared_experts=2),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": Family(
        {"hidden_act": "silu", "scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5},
        {"topk_method": "noaux_tc", "n_shared_experts": 1},
        "moe_intermediate_size",
    ).reading(moe_intermediate_size=None, swiglu_limit=10.0, num_hash_layers=3),
    "dots1": _GLM.reading(norm_topk_prob=False, n_shared_experts=None),
    "exaone_moe": _GLM.reading(routed_scaling_factor=2.5),
    "flex_olmo": _OLMOE,
    "gemma4": Family(
        {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6},
        width="moe_intermediate_size",
        arguments={"expert_scale": True},
        norms={"input_norm_eps": None},
    ),
    "glm4_moe": _GLM,
    "glm4_moe_lite": _GLM.reading(routed_scaling_factor=1.8),
    "glm4v_moe": _GLM,
    "glm5_next": replace(_GLM, reads=_GROUPED, fixes=_SIGMOID | {"hidden_act": "silu"}).reading(
        routed_scaling_factor=2.5, n_shared_experts=1, swiglu_limit=10.0
    ),
    "glm_moe_dsa": _GLM.reading(routed_scaling_factor=2.5),
    "gpt_oss": Family(
        {"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        {"hidden_act": "silu"},
        gate={"interleaved": True, "up_offset": 1.0},
        arguments={"bias": True, "router_bias": True},
        transposed=True,
    ),
    "granitemoe": _MIXTRAL,
    "granitemoeshared": _MIXTRAL.reading(shared_intermediate_size=None),
    "kimi_k2": replace(_DEEPSEEK_V3, fixed_in_transformers=()),
    "kimi_linear": replace(
        _GLM, norms={"latent_norm_eps": "latent_moe_use_norm"}, fixed_in_transformers=(*_KIMI_K3,)
    ).reading(routed_scaling_factor=2.446, rms_norm_eps=1e-5, **_KIMI_K3),
    "llama4": Family(
        {"hidden_act": "silu", "intermediate_size": None},
        {"scoring_func": "sigmoid", "norm_topk_prob": False},
        arguments={"weight_on_input": True},
        transposed=True,
    ),
    "minimax": _MIXTRAL,
    "minimax_m2": replace(_MIXTRAL, fixes=_SIGMOID, arguments=_FP32),
    "minimax_m3_vl": Family(fixes=_SIGMOID, gate={"up_offset": 1.0}).reading(
        routed_scaling_factor=2.0,
        shared_intermediate_size=None,
        swiglu_alpha=1.702,
        swiglu_limit=7.0,
    ),
    "mixtral": _MIXTRAL,
    "nemotron_h": Family(
        {
            "mlp_hidden_act": "relu2",
            "moe_latent_size": None,
            "moe_shared_expert_intermediate_size": None,
        },
        _SIGMOID,
        "moe_intermediate_size",
        "mlp_hidden_act",
        gate={"gated": False},
        arguments=_FP32,
    ).reading(**_GROUPED),
    "olmoe": _OLMOE,
    "qwen2_moe": _QWEN2,
    "qwen3_5_moe": replace(
        _QWEN2, reads={"hidden_act": "silu", "shared_expert_intermediate_size": None}
    ),
    "qwen3_moe": _QWEN3,
    "qwen3_next": _QWEN2.reading(norm_topk_prob=True),
    "solar_open": _GLM,
    "step3p5": Family(
        {"routed_scaling_factor": 1.0, "shared_intermediate_size": 1280, **_CLAMPED_BY_LAYER},
        _SIGMOID | {"hidden_act": "silu", "use_moe_router_bias": True},
        "moe_intermediate_size",
        arguments=_FP32,
    ),
}
# The language model in a model of several parts, if its config does not name it.
_INSIDE = {"kimi_k25": "deepseek_v3", "kimi_k3": "kimi_linear", "step3p7": "step3p5"}


def family_of(config: Config) -> str:
    if (name := _name_in(config)) not in FAMILIES:
        nearest = ", ".join(difflib.get_close_matches(name[:64], FAMILIES, n=4, cutoff=0))
        raise config.refusal("model_type", f"be one of {len(FAMILIES)} families, such as {nearest}")
    return name


def _name_in(config: Config) -> str:
    """The language model of several parts may have a type of its own."""
    name = str(config.get("model_type")).strip().lower().removesuffix("_text")
    return _INSIDE.get(name, name)


def settings_of(config: Config, layer: int) -> dict[str, Any]:
    """MoE's constructor arguments."""
    family = FAMILIES[family_of(config)]
    experts, width = (
        config.count("n_routed_experts", MAX_EXPERTS),
        config.count(family.width, MAX_WIDTH),
    )
    settings = {
        "hidden_size": config.count("hidden_size", MAX_WIDTH),
        "intermediate_size": width,
        "num_experts": experts,
        "activation": activation_of(config),
        **_router(family, config, experts),
        **family.arguments,
    }
    for key, default in family.reads.items():
        if key == "n_shared_experts":
            count = config.count(key, MAX_WIDTH // width, default, least=0)
            settings["shared_intermediate_size"] = count * width
        elif key.endswith("intermediate_size"):
            settings["shared_intermediate_size"] = config.count(key, MAX_WIDTH, default, least=0)
        elif key == "moe_latent_size":
            settings["latent_size"] = config.count(key, MAX_WIDTH, default, least=0)
    for argument, switch in family.norms.items():
        if switch is None or config.flag(switch, family.reads[switch]):
            settings[argument] = config.positive("rms_norm_eps", family.reads["rms_norm_eps"])
    layers = layers_of(config)
    if not 0 <= layer < layers:
        raise ValueError(load_error("layer", f"be from 0 to {layers - 1}", layer))
    return settings | _of_layer(family, config, layer)


def _of_layer(family: Family, config: Config, layer: int) -> dict[str, Any]:
    """The arguments that differ from layer to layer."""
    settings: dict[str, Any] = {}
    for argument, key in _LAYER_LIMITS.items():
        if key in family.reads:
            limit = config.entry(key, layer) or 0
            if type(limit) not in (int, float) or not limit >= 0:
                raise config.refusal(key, "hold numbers that are positive, or 0 for no limit")
            settings[argument] = Activation("silu_clamp", limit=limit) if limit else Activation()
    if "num_hash_layers" in family.reads:
        first = config.count(
            "num_hash_layers", MAX_LAYERS, family.reads["num_hash_layers"], least=0
        )
        kind = config.entry("mlp_layer_types", layer)
        if kind == "hash_moe" or (kind is None and layer < first):
            size = config.count("vocab_size", MAX_VOCABULARY)
            settings |= {"hash_vocab_size": size, "score_bias": False}
    return settings


def activation_of(config: Config) -> Activation:
    family = FAMILIES[family_of(config)]
    fields, reads = dict(family.gate), family.reads
    if family.activation in reads:
        kinds = _KINDS | {"situ": "situ"} if "mlp_gate_softcap" in reads else _KINDS
        fields["kind"] = kinds[config.choice(family.activation, kinds, reads[family.activation])]
    if "swiglu_alpha" in reads:
        fields["alpha"] = config.real("swiglu_alpha", reads["swiglu_alpha"])
    if "swiglu_limit" in reads:
        fields["limit"] = config.positive("swiglu_limit", reads["swiglu_limit"])
    for name, key in (("gate_cap", "mlp_gate_softcap"), ("up_cap", "mlp_up_softcap")):
        if fields.get("kind") == "situ" and config.get(key, reads[key]) is not None:
            fields[name] = config.positive(key, reads[key])
    return Activation(**fields)


def _router(family: Family, config: Config, experts: int) -> dict[str, Any]:
    """A softmax over the picks equals a softmax over all experts, renormalised."""

    def value(key: str, read: Any, *rule: Any, **named: Any) -> Any:
        if key in family.reads:
            return read(key, *rule, family.reads[key], **named)
        return family.fixes.get(key, _PLAIN.get(key))

    method = value("topk_method", config.choice, _TOPK_METHODS)
    groups = top_groups = 1
    if method != "greedy":
        groups = value("n_group", config.count, MAX_GROUPS, least=0) or 1
        if experts % groups:
            raise config.refusal(
                "n_group", f"divide the {experts} experts", family.reads["n_group"]
            )
        top_groups = value("topk_group", config.count, groups, least=0) or 1
    return {
        "top_k": config.count("num_experts_per_tok", experts // groups * top_groups),
        "score_bias": method == "noaux_tc",
        "scoring": value("scoring_func", config.choice, _SCORINGS),
        "renormalize": value("norm_topk_prob", config.flag),
        "groups": groups,
        "top_groups": top_groups,
        "group_score": "max" if method == "group_limited_greedy" else "top2",
        "scale": float(value("routed_scaling_factor", config.real)),
    }


def check_fixed_keys(config: Config, *, in_transformers: bool = False) -> None:
    """Refuses a key that asks for arithmetic which the family would go on without."""
    if (family := FAMILIES.get(owner := _name_in(config))) is None:
        return
    fixed = {key: value for key, value in _PLAIN.items() if key not in family.reads}
    fixed |= family.fixes
    if in_transformers:
        fixed |= {key: family.reads[key] for key in family.fixed_in_transformers}
        owner = f"transformers' {owner}"
    for key, value in fixed.items():
        allowed = () if value is None else _SAME.get(key, {}).get(value, (value,))
        config.require(key, allowed, f"{owner} has no such setting")


def layers_of(config: Config) -> int:
    """A model whose layers are of several kinds may only list them."""
    kinds = config.get("layers_block_type")
    listed = len(kinds) if isinstance(kinds, list) else None
    return config.count("num_hidden_layers", MAX_LAYERS, listed)
