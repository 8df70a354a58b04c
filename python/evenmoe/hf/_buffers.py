"""Gives the split experts modules of a transformers model their buffers."""

from copy import deepcopy
from typing import Any, Self

import torch

from evenmoe._nn.arguments import check_ranks, check_settings
from evenmoe._quant.formats import FLOATS
from evenmoe._torch.library import error_message
from evenmoe.comm._teams import team_of, timeout_of
from evenmoe.ep._shared_buffers import Settings, shared_buffers
from evenmoe.hf import _interface

_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_FEWEST_TOKENS = 64


def checked_shape(operation: str, name: str, module: Any, ranks: int) -> tuple[int, int, int]:
    """H, K and E of a module that can run across ranks."""
    if (reason := _interface.why_not_fused(module)) is not None:
        got = f"{type(module).__name__}, where {reason}"
        raise ValueError(error_message(operation, name, "have a gate that evenmoe fuses", got))
    down = _interface.matrices(module)[1]
    if isinstance(down, torch.Tensor) and down.dtype not in FLOATS:
        rule = "be MXFP4, block fp8, float32, float16 or bfloat16 (see from_pretrained)"
        raise TypeError(error_message(operation, name, rule, down.dtype))
    experts, hidden = module.down_proj.shape[0], down.shape[1]
    if experts % ranks:
        rule = f"be a multiple of the {ranks} ranks"
        raise ValueError(error_message(operation, f"the experts of {name}", rule, experts))
    for key in _TOP_K_KEYS:
        if isinstance(top_k := getattr(module.config, key, None), int):
            return hidden, top_k, experts
    rule = f"have one of {', '.join(_TOP_K_KEYS)}"
    raise ValueError(error_message(operation, f"the config of {name}", rule, "none"))


def attach(module: Any, group: Any, settings: Settings) -> None:
    vars(module)["_evenmoe_buffer"] = shared_buffers(group, settings)


class GrowingBuffers:
    """For a model's modules of one shape, when no ``max_tokens`` is given.

    The ranks tell each other their numbers of tokens on the host, once for each pass through the
    model. A pass begins whenever a module runs again, which is at the same call on all ranks.
    """

    def __init__(self, operation: str, group: Any, settings: Settings) -> None:
        self._operation, self._group = operation, group
        self._settings = settings._replace(max_tokens=0)
        self._has_run: dict[Any, bool] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = memo[id(self)] = type(self)(self._operation, self._group, self._settings)
        for module in self._has_run:
            copy.add(deepcopy(module, memo))
        return copy

    def add(self, module: Any) -> None:
        self._has_run[module] = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def fit(self, module: Any, tokens: int) -> None:
        if self._has_run[module]:
            self._agree(tokens)
            self._has_run = dict.fromkeys(self._has_run, False)
        self._has_run[module] = True

    def _agree(self, tokens: int) -> None:
        team = team_of(self._group, self._operation)
        timeout = timeout_of(self._group, self._settings.timeout)
        # As exponents: a buffer holds a power of two, so that it seldom grows.
        own = (max(tokens, _FEWEST_TOKENS) - 1).bit_length()
        needed = 2 ** max(team.all_gather(bytes([own]), timeout))
        if needed > self._settings.max_tokens:
            settings = self._settings._replace(max_tokens=needed)
            check_settings(self._operation, settings)
            check_ranks(self._operation, settings, team.size)
            self._settings = settings
            for module in self._has_run:
                attach(module, self._group, settings)
