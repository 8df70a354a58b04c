"""The two parts of an MoELayer that evenmoe replaces: its token dispatcher and its experts.

The layer itself still runs, and so its router, shared expert, latent projections, recomputation
and schedules are Megatron's. The dispatcher moves nothing, since ``evenmoe.experts`` does that.
"""

from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

import evenmoe
from evenmoe._sharding import LayerBuffers
from evenmoe.megatron._config import refusal
from evenmoe.megatron._stacks import stack_ids, stack_of

_LINEARS = "linear_fc1", "linear_fc2"
_FSDP_MARKS = "__fsdp_param__", "_mfsdp_parameter_group"


class Dispatcher(MoETokenDispatcher):  # type: ignore[misc]
    """Turns the routing map into picks, whose ids reach the experts in place of the counts."""

    def dispatch_preprocess(
        self, tokens: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        # Dropping leaves a token fewer than K experts. Padding to capacity adds some, of weight 0.
        scores = probs.detach().masked_fill(~routing_map, -torch.inf)
        best, ids = scores.topk(self.config.moe_router_topk)
        local_experts = self.config.num_moe_experts // self.ep_size
        self._ids = stack_ids(ids, local_experts).masked_fill(best.isneginf(), -1)
        self._shape = tokens.shape
        return tokens.flatten(0, -2), probs.gather(1, ids).float()

    def token_dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, weights

    def dispatch_postprocess(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return tokens, self._ids, weights

    def combine_preprocess(self, tokens: Tensor) -> Tensor:
        return tokens

    def token_combine(self, tokens: Tensor) -> Tensor:
        return tokens

    def combine_postprocess(self, tokens: Tensor) -> Tensor:
        return tokens.view(self._shape)


class Experts(nn.Module):
    """Goes before Megatron's class, whose linear layers then only hold the parameters."""

    config: Any
    _evenmoe_activation: evenmoe.Activation
    _evenmoe_precision: str | None
    _evenmoe_buffer: Any = None
    _evenmoe_growing: LayerBuffers | None = None

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        groups = parameters_of(self)  # Every time, since wrappers and adapters come after set-up.
        # With overlap_param_gather, only a module that is called waits for its parameters.
        ensure_params_ready(each for group in groups for each in group)
        (gate_up, down, *biases), totals = zip(*map(stack_of, groups), strict=True)
        gate_up_bias, down_bias = biases or (None, None)
        if self.config.moe_apply_probs_on_input:
            x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
        if self._evenmoe_growing is not None:
            self._evenmoe_growing.fit(self, len(x))
        y = evenmoe.experts(
            *(x, ids, weights, gate_up, down),
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            activation=self._evenmoe_activation,
            buffer=self._evenmoe_buffer,
            grad_buffers=totals,
            precision=self._evenmoe_precision,
            bitwise_invariance=self.config.batch_invariant_mode,
        )
        return y, None

    def backward_dw(self) -> None:
        """The backward pass has computed these gradients, while their rows were on the rank."""


class GroupedExperts(Experts, TEGroupedMLP):  # type: ignore[misc]
    pass


class SequentialExperts(Experts, SequentialMLP):  # type: ignore[misc]
    pass


REPLACEMENTS = {TEGroupedMLP: GroupedExperts, SequentialMLP: SequentialExperts}


def parameters_of(experts: Any) -> list[list[nn.Parameter]]:
    """Each expert's gate_up, then each one's down, and likewise for any biases."""
    kinds = ("weight", "bias") if experts.config.add_bias_linear else ("weight",)
    if isinstance(experts, SequentialMLP):
        places = [(mlp, "") for mlp in experts.local_experts]
    else:
        places = [(experts, str(index)) for index in range(experts.num_local_experts)]
    return [
        [_parameter(owner._modules[linear], kind + suffix) for owner, suffix in places]
        for kind in kinds
        for linear in _LINEARS
    ]


def _parameter(linear: nn.Module, name: str) -> nn.Parameter:
    """evenmoe never calls ``linear``, which must therefore be no more than its parameters."""
    parameter = linear._parameters.get(name)
    if linear._modules or parameter is None:
        rule = "be plain, without adapters or quantisers"
        raise refusal("the experts' linear layers", rule, type(linear).__name__)
    if type(parameter) is not nn.Parameter:
        raise refusal("the experts' parameters", "be plain", type(parameter).__name__)
    if any(mark in vars(parameter) for mark in _FSDP_MARKS):
        rule = "be DistributedDataParallel, with or without the distributed optimizer"
        raise refusal("the model's wrapper", rule, "Megatron-FSDP")
    return parameter
