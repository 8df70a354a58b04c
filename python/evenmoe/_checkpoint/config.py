"""Typed values from a config.json, however it spells and nests them."""

from collections.abc import Collection
from typing import Any

import torch

from evenmoe._checkpoint.messages import shown
from evenmoe._torch.library import error_message

# Where a model of several parts describes its language model.
_TEXT_PARTS = ("text_config", "llm_config", "language_config")
# The first that is set counts: transformers saves an edited key beside its stale synonyms. Never
# top_k, which belongs to sampling.
_SYNONYMS = {
    "n_routed_experts": ("num_experts", "num_local_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "num_experts_per_token",
        "experts_per_token",
        "moe_topk",
        "moe_top_k",
        "top_k_experts",
    ),
    "n_shared_experts": ("num_shared_experts",),
    "n_group": ("num_expert_group",),
    "norm_topk_prob": ("moe_renormalize", "norm_expert_weight"),
    "scoring_func": (
        "score_func",
        "score_function",
        "moe_router_activation_func",
        "moe_router_activation",
    ),
    "routed_scaling_factor": ("moe_router_scaling_factor",),
    "shared_intermediate_size": ("share_expert_dim", "share_expert_dims"),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "swiglu_limits": ("expert_swiglu_limit_list",),
    "swiglu_limits_shared": ("share_expert_swiglu_limit_list",),
    "mlp_gate_softcap": ("activation_situ_beta",),
    "mlp_up_softcap": ("activation_situ_linear_beta",),
    "hidden_act": ("hidden_activation",),
    "dtype": ("torch_dtype",),
}
_LARGEST = torch.finfo(torch.float32).max


class Config:
    """Every refusal names the key as the file spells it."""

    def __init__(self, document: dict[str, Any], operation: str) -> None:
        self._operation = operation
        parts = [document[key] for key in _TEXT_PARTS if isinstance(document.get(key), dict)]
        self._scopes = [*parts[:1], document]

    def get(self, key: str, default: Any = None) -> Any:
        """A null is passed over if a synonym is set, but does not give the default."""
        return self._find(key, default)[1]

    def count(self, key: str, most: int, default: int | None = None, *, least: int = 1) -> int:
        """With a least of 0, null is 0."""
        value = self.get(key, default)
        value = 0 if value is None and least == 0 else value
        if type(value) not in (int, float) or value % 1 != 0:
            raise self.refusal(key, "be an integer")
        if not least <= value <= most:
            raise self.refusal(key, f"be from {least} to {most:,}", default)
        return int(value)

    def real(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not abs(value) <= _LARGEST:
            raise self.refusal(key, "be a number that is finite in float32")
        return float(value)

    def positive(self, key: str, default: float) -> float:
        if (value := self.real(key, default)) <= 0:
            raise self.refusal(key, "be positive")
        return value

    def entry(self, key: str, layer: int) -> Any:
        """From a list with one for each layer; None without such a list."""
        entries = self.get(key)
        if entries in (None, []):
            return None
        if not isinstance(entries, list) or layer >= len(entries):
            raise self.refusal(key, f"be a list with an entry for layer {layer}")
        return entries[layer]

    def flag(self, key: str, default: bool) -> bool:
        """Null is false, as in transformers."""
        if (value := self.get(key, default)) not in (True, False, None):
            raise self.refusal(key, "be true or false")
        return bool(value)

    def choice(self, key: str, allowed: Collection[str], default: str | None = None) -> str:
        value = self.get(key)
        word = default if value is None else str(value).strip().lower()
        if word is None or word not in allowed:
            raise self.refusal(key, f"be one of {', '.join(allowed)}")
        return word

    def require(self, key: str, allowed: Collection[Any], reason: str) -> None:
        """A key that is absent or null passes."""
        value = self.get(key)
        word = value.strip().lower() if isinstance(value, str) else value
        if value is not None and word not in allowed:
            choices = " or ".join([*(str(each).lower() for each in allowed), "left out"])
            raise self.refusal(key, f"be {choices}, as {reason}")

    def describe(self, *keys: str) -> str:
        found = (self._find(key, None) for key in keys)
        return ", ".join(f"{name}={shown(value)}" for name, value in found if value is not None)

    def refusal(self, key: str, rule: str, default: Any = None) -> ValueError:
        absent = object()
        name, value = self._find(key, absent)
        got = shown(value)
        if value is absent:
            got = "no such key" + ("" if default is None else f", which means {default}")
        return ValueError(error_message(self._operation, f"{name} in config.json", rule, got))

    def _find(self, key: str, default: Any) -> tuple[str, Any]:
        names = key, *_SYNONYMS.get(key, ())
        found = [(name, scope[name]) for scope in self._scopes for name in names if name in scope]
        found.sort(key=lambda entry: entry[1] is None)
        return found[0] if found else (" or ".join(names), default)
