"""What each model family's config means for MoE, and where its checkpoints keep a layer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from evenmoe._activation import Activation
from evenmoe._checkpoint import Checkpoint, load_complaint

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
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

# Where each of MoE's tensors may be, relative to the layer's MoE block ("^": to the layer). An
# alternative is one tensor, or several that are concatenated; "{e}" is repeated for each expert.
_BLOCKS = ("mlp.", "block_sparse_moe.")
_PLACES = {
    "router.weight": [["gate.weight"], ["router.weight"], ["router.layer.weight"]],
    "router.bias": [["router.bias"]],
    "score_bias": [["gate.e_score_correction_bias"]],
    "gate_up": [
        ["experts.{e}.gate_proj.weight", "experts.{e}.up_proj.weight"],
        ["experts.{e}.w1.weight", "experts.{e}.w3.weight"],
        ["experts.gate_up_proj"],
        ["input_linear.weight"],
    ],
    "down": [
        ["experts.{e}.down_proj.weight"],
        ["experts.{e}.w2.weight"],
        ["experts.down_proj"],
        ["output_linear.weight"],
    ],
    "gate_up_bias": [["experts.gate_up_proj_bias"]],
    "down_bias": [["experts.down_proj_bias"]],
    "shared_gate_up": [
        ["shared_experts.gate_proj.weight", "shared_experts.up_proj.weight"],
        ["^shared_mlp.input_linear.weight"],
    ],
    "shared_down": [["shared_experts.down_proj.weight"], ["^shared_mlp.output_linear.weight"]],
}


class LayerSource:
    """One MoE layer of a checkpoint: MoE's constructor arguments, and its tensors."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        config = checkpoint.config
        self.settings: Config = _choice(config, "model_type", _FAMILIES)(config)
        if quantization := config.get("quantization_config"):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else None
            raise ValueError(
                load_complaint("the checkpoint", "be unquantised", f"quant_method {method}")
            )
        layers = _size(config, "num_hidden_layers")
        if not 0 <= layer < layers:
            raise ValueError(load_complaint("layer", f"be from 0 to {layers - 1}", layer))

        self._checkpoint = checkpoint
        self._transposed = config["model_type"] == "gpt_oss"
        self._layer = f"model.layers.{layer}."
        block = self._find_block(layer)
        if block is None:
            sparse = next((index for index in range(layers) if self._find_block(index)), None)
            hint = (
                "no layer has a router" if sparse is None else f"the first with experts is {sparse}"
            )
            raise ValueError(
                load_complaint("layer", "have experts", f"{layer}, which is dense; {hint}")
            )
        self._block = block

    def dtype(self, expert: int) -> torch.dtype:
        name = self._names("down")[0]
        return self._read(name.format(e=expert), None if "{e}" in name else slice(1)).dtype

    def fill(self, state: dict[str, Tensor], experts: range) -> None:
        """Reads these experts alone, tensor by tensor: the layer is never in memory twice."""
        for key, whole in state.items():
            for name, part, rows in self._parts(key, whole, experts):
                shape, found = list(part.shape), self._checkpoint.shape(name)
                if rows is not None:
                    shape[0] = self.settings["num_experts"]
                if found != shape:
                    rule = f"have shape {shape} as config.json says"
                    raise ValueError(load_complaint(name, rule, found))
                part.copy_(self._read(name, rows))

    def _find_block(self, layer: int) -> str | None:
        for block in (f"model.layers.{layer}.{block}" for block in _BLOCKS):
            if any(block + name in self._checkpoint for (name,) in _PLACES["router.weight"]):
                return block
        return None

    def _names(self, key: str) -> list[str]:
        alternatives = [
            [self._layer + name[1:] if name[0] == "^" else self._block + name for name in names]
            for names in _PLACES[key]
        ]
        present = (names for names in alternatives if names[0].format(e=0) in self._checkpoint)
        return next(present, alternatives[0])  # Reading an absent one reports it.

    def _parts(
        self, key: str, whole: Tensor, experts: range
    ) -> Iterator[tuple[str, Tensor, slice | None]]:
        """Each name, where it goes, and which of its rows if it stacks all the experts."""
        names = self._names(key)
        if self._transposed and key in ("gate_up", "down"):
            whole = whole.mT
        separate = "{e}" in names[0]
        rows = slice(experts.start, experts.stop) if key in PER_EXPERT and not separate else None
        for expert, matrix in enumerate(whole if separate else [whole], experts.start):
            for name, part in zip(names, matrix.chunk(len(names)), strict=True):
                yield name.format(e=expert), part, rows

    def _read(self, name: str, rows: slice | None) -> Tensor:
        tensor = self._checkpoint.tensor(name, rows)
        if tensor.dtype not in FLOATS:
            rule = "be unquantised float32, float16 or bfloat16"
            raise TypeError(load_complaint(name, rule, tensor.dtype))
        return tensor
