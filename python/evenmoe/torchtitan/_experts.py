"""torchtitan's routed experts, with evenmoe in place of their dispatcher and their matmuls."""

from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
import torch
import torch_remat as remat  # type: ignore[import-not-found]
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.models.base.module import Module
from torchtitan.models.common.activation import ClampedSwiGLU, SiTUGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts

import evenmoe
from evenmoe._sharding import LayerBuffers, Settings, check_buffer_settings
from evenmoe._torch import check_precision, error_message

_OPERATION = "EvenMoeTransform"
# By name, as importing it would import the whole of that model.
_WITH_BIAS = "torchtitan.models.gpt_oss.moe", "GptOssGroupedLinear"


def refusal(argument: str, rule: str, got: object) -> ValueError:
    return ValueError(error_message(_OPERATION, argument, rule, got))


class Exchange(Module):  # type: ignore[misc]
    """Stands where torchtitan's dispatchers do, and holds the layer's buffer.

    It does not derive from theirs, because torchtitan would then refuse CUDA graphs across ranks.
    """

    _evenmoe_buffer: Any = None

    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):  # type: ignore[misc]
        hidden: int
        top_k: int
        num_experts: int
        max_tokens: int | None
        balance: str
        timeout: float | None
        copy_cost: int | None
        transport: str

        def __post_init__(self) -> None:
            # The ranks are not known yet, and one alone allows any top_k.
            check_buffer_settings(_OPERATION, self.settings()._replace(top_k=1))

        def settings(self) -> Settings:
            tokens = 1 if self.max_tokens is None else self.max_tokens
            options = self.balance, self.timeout, self.copy_cost, self.transport
            return Settings(tokens, self.hidden, self.top_k, self.num_experts, *options)

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def init_buffer(self) -> None:
        """The first call makes it."""

    def _parallelize(self, parallelism_context: Any) -> None:
        super()._parallelize(parallelism_context)
        if not parallelism_context.ep_enabled:
            return
        if self._config.max_tokens is None:
            raise refusal("max_tokens", "be given with expert parallelism", None)
        group, settings = parallelism_context.get_mesh("ep").get_group(), self._config.settings()
        if torch.distributed.get_backend(group) == "fake":
            raise refusal("comm.backend", "have real expert-parallel ranks", "fake ones")
        check_buffer_settings(_OPERATION, settings, group.size())
        LayerBuffers(_OPERATION, group, settings).add(self)


class Experts(RoutedExperts):  # type: ignore[misc]
    """``w13`` and ``w2`` only hold the parameters. FSDP gathers those with their whole block."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):  # type: ignore[misc]
        precision: str | None = None

        def __post_init__(self) -> None:
            """``build`` runs it again, and so sees what later transforms and overrides did."""
            RoutedExperts.Config.__post_init__(self)
            check_precision(_OPERATION, self.precision)
            for name in ("w13", "w2"):
                kind = getattr(self, name)._owner
                if kind is not GroupedLinear and (kind.__module__, kind.__name__) != _WITH_BIAS:
                    rule = "be a plain GroupedLinear, without LoRA or quantisation"
                    raise refusal(f"routed_experts.{name}", rule, kind.__name__)
            if self.output_postprocess is not None:
                got = type(self.output_postprocess).__qualname__
                rule = "be None, as an expert's output is summed before it returns to its rank"
                raise refusal("routed_experts.output_postprocess", rule, got)
            if not isinstance(self.token_dispatcher, Exchange.Config):
                got = type(self.token_dispatcher).__qualname__
                raise refusal("routed_experts.token_dispatcher", "stay evenmoe's", got)
            _activation_of(self.activation_fn)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._activation, self._precision = _activation_of(config.activation_fn), config.precision

    def forward(
        self,
        x_TD: Tensor,  # noqa: N803  The sharding config knows them by these names.
        topk_scores_TK: Tensor,  # noqa: N803
        topk_expert_ids_TK: Tensor,  # noqa: N803
        num_local_tokens_per_expert_E: Tensor,  # noqa: N803
        *,
        padding_mask_T: Tensor | None = None,  # noqa: N803
    ) -> Tensor:
        if torch.compiler.is_compiling() or get_proxy_mode() is not None:
            rule = "run eagerly, with torchtitan's local_compile_regions"
            raise refusal("the model", rule, "one that GraphTrainer or torch.compile traces")
        name = "evenmoe"
        recompute = self.remat_should_recompute(name)
        region = remat.region(self._run, self.remat_region_name(name), recompute=recompute)
        with spmd.no_typecheck():
            y: Tensor = region(x_TD, topk_expert_ids_TK, topk_scores_TK, padding_mask_T)
        if spmd.is_type_checking():
            spmd.assert_type_like(y, x_TD)
        return y

    def _run(self, x: Tensor, ids: Tensor, scores: Tensor, padding: Tensor | None) -> Tensor:
        """In bf16 whatever the parameters' type, and with summed gradients, like torchtitan's."""
        gate_up_bias = getattr(self.w13, "bias", None)
        matrices = self.w13.weight.flatten(1, 2), self.w2.weight
        y = evenmoe.experts(
            x.bfloat16(),
            ids if padding is None else ids.masked_fill(padding[:, None], -1),
            scores,
            *(each if self._precision else each.bfloat16() for each in matrices),
            gate_up_bias=None if gate_up_bias is None else gate_up_bias.flatten(1),
            down_bias=getattr(self.w2, "bias", None),
            activation=self._activation,
            buffer=self.token_dispatcher._evenmoe_buffer,
            precision=self._precision,
            bitwise_invariance=is_in_batch_invariant_mode(),
        )
        return y.to(x.dtype)


def _activation_of(config: Any) -> evenmoe.Activation:
    """By the exact class, since a subclass may compute anything."""
    if config._owner is SwiGLU:
        return evenmoe.Activation()
    if config._owner is ClampedSwiGLU:
        alpha, limit = config.swiglu_alpha, config.swiglu_limit
        return evenmoe.Activation(alpha=alpha, limit=limit, up_offset=1.0)
    if config._owner is SiTUGLU:
        return evenmoe.Activation("situ", gate_cap=config.beta, up_cap=config.linear_beta)
    rule = "be SwiGLU, ClampedSwiGLU or SiTUGLU"
    raise refusal("routed_experts.activation_fn", rule, type(config).__qualname__)
