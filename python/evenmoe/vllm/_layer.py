"""vLLM's RoutedExperts, whose own quantisation method makes and loads the parameters.

That method is never asked to choose a kernel, pad, repack or run. The MoE runner keeps the shared
experts and the sum over tensor-parallel ranks, and hides all of it from torch.compile. vLLM's
router picks the experts, except for a lone token under the usual router, which our kernel routes.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.expert_substitution import SubstitutedRoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.model_executor.models.transformers.moe import TransformersRoutedExperts

from evenmoe._serving import Router, ServedLayer, mixed
from evenmoe.vllm._config import SWITCH, check_engine, check_method, config_of, require

_LAYERS = RoutedExperts, GptOssRoutedExperts, SubstitutedRoutedExperts, TransformersRoutedExperts
_RAW_LOADERS = "sharded_state", "runai_streamer_sharded", "tensorizer"
_MX_BLOCK = 32
_logger = init_logger("vllm.evenmoe")  # Only its own loggers have a handler.


@cache
def register() -> None:
    for layer in _LAYERS:
        RoutedExperts.register_oot(mixed(_Layer, layer), name=layer.__name__)
    nn.modules.module.register_module_module_registration_hook(_adopt)
    # vLLM keys its compiled graphs by these, whose padding we change, and hands them to Ray.
    envs.environment_variables[SWITCH] = lambda: "1"


def _adopt(runner: nn.Module, _name: str, module: Any) -> None:
    """When a runner takes its experts. A model's own subclass has arithmetic of its own."""
    if not isinstance(module, RoutedExperts):
        return
    rule = "be one of vLLM's common MoE layers"
    require(isinstance(module, _Layer), module.layer_name, rule, type(module).__name__)
    if not isinstance(module, SubstitutedRoutedExperts | TransformersRoutedExperts):
        module.quant_method.offer(getattr(runner, "router", None))


class Evenmoe(FusedMoEExperts):  # type: ignore[misc]
    """Stands for the kernels in vLLM's table of backends, and is never made."""


class _Layer(RoutedExperts):  # type: ignore[misc]
    def _get_quant_method(self, prefix: str, quant_config: Any, moe: Any) -> Any:
        check_engine(moe)
        choose = super()._get_quant_method
        try:
            with skip_checkpoint_backend_selection():
                method = choose(prefix, quant_config, moe)
        except AssertionError:  # compressed-tensors takes a scale a channel only if Marlin does.
            method = choose(prefix, quant_config, moe)
        check_method(prefix, method)
        method.__class__ = mixed(_Method, type(method))
        method.experts_cls, method.supports_pre_processed_weights = Evenmoe, False
        method.is_gpt_oss = isinstance(self, GptOssRoutedExperts)
        return method


class _Method(FusedMoEMethodBase):  # type: ignore[misc]
    is_monolithic = skip_forward_padding = has_unpadded_output = supports_eplb = False
    is_gpt_oss: bool

    @property
    def supports_internal_mk(self) -> bool:
        """Whether the runner leaves the exchange of tokens to us."""
        return bool(self.moe.use_ep)

    def maybe_roundup_sizes(self, hidden: int, inner: int, *_: Any) -> tuple[int, int]:
        """gpt-oss's loader gives each tensor-parallel rank whole blocks."""
        if self.is_gpt_oss and "mxfp4" in getattr(self, "weight_dtype", ""):
            inner += -inner % _MX_BLOCK
        return hidden, inner

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        super().create_weights(layer, **arguments)
        has_room = hasattr(layer, "w13_bias") or not self.moe.has_bias
        require(has_room, layer.layer_name, "have a scheme with biases", type(self).__name__)
        self._served = ServedLayer(layer, config_of(layer))
        self._served.check_loader(get_current_vllm_config().load_config.load_format, _RAW_LOADERS)

    def process_weights_after_loading(self, layer: Any) -> None:
        # GPTQ has parameters for biases whether or not the model has any.
        gate_up_bias, down_bias = (
            getattr(layer, name, None)
            if self.moe.has_bias or name in layer._loaded_expert_biases
            else None
            for name in ("w13_bias", "w2_bias")
        )
        if report := self._served.pack(layer, gate_up_bias, down_bias):
            _logger.info(report)

    def offer(self, router: Any) -> None:
        """A monolithic method is given the logits. vLLM cannot record the picks of one."""
        if type(router) is FusedTopKRouter and self._served.can_route:
            is_recorded = get_current_vllm_config().aux_output_config.enable_return_routed_experts
            self.is_monolithic, self._router = not is_recorded, router

    def get_fused_moe_quant_config(self, _layer: Any) -> None:
        return None

    def apply(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        return self._served(x, topk_ids, topk_weights, self._most_tokens())

    def _most_tokens(self) -> int | None:
        """Of any data-parallel rank. They replay graphs of one size, so a graph may rely on it."""
        if not (self.moe.use_ep and self.moe.pcp_size == 1 and is_forward_context_available()):
            return None
        peers = get_forward_context().dp_metadata
        return None if peers is None else max(peers.num_tokens_across_dp_cpu.tolist())

    def apply_monolithic(self, x: Tensor, router_logits: Tensor, **_: Any) -> Tensor:
        """In a larger batch, vLLM's router also skips the rows that pad a CUDA graph."""
        router = self._router
        if len(x) != 1:
            return self.apply(x, *router.select_experts(x, router_logits))
        settings = Router(router.top_k, router.scoring_func, router.renormalize)
        return self._served.with_routing(x, router_logits, settings)
