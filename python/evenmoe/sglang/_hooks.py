"""SGLang's FusedMoE, whose own quantisation method makes and loads the parameters.

That method is never asked to repack or run. evenmoe is a runner backend with a name of its own, so
that no model takes a short cut which is meant for other kernels.
"""

import logging
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from msgspec.structs import replace
from sglang.srt.arg_groups import choices
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_model

from evenmoe._serving import ServedLayer, mixed, refusal
from evenmoe.sglang._config import (
    BACKEND,
    SWITCH,
    check_engine,
    check_layer,
    config_of,
    name_of,
    require,
)

_LAYER, _METHODS = "layers.moe.fused_moe_triton.layer", "layers.quantization"
_RAW_LOADERS = "sharded_state", "remote", "remote_instance"
_logger = logging.getLogger("evenmoe.sglang")


@cache
def register() -> None:
    utils.register_moe_runner_backend_name(BACKEND)
    choices.add_moe_runner_backend_choices([BACKEND])
    choices.add_mxfp8_moe_runner_backend_choices([BACKEND])
    hooks: dict[str, Callable[..., Any]] = {
        "server_args.ServerArgs.resolve_once": _resolve_arguments,
        f"{_LAYER}.FusedMoE.__init__": _make_layer,
        # The one call between the making of the parameters and of the runner.
        f"{_LAYER}._validate_gluon_quant_method": _take_over,
        f"{_METHODS}.fp8._tp_refined_moe_block_sizes": _square_blocks,
        f"{_METHODS}.modelopt_quant.ModelOptNvFp4FusedMoEMethod.__init__": _as_for_marlin,
        "lora.layers.FusedMoEWithLoRA.__init__": _refuse_lora,
    }
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _resolve_arguments(resolve: Any, arguments: Any) -> None:
    """Before SGLang picks a backend for the model."""
    if arguments.moe_runner_backend == "auto":
        arguments.moe_runner_backend = BACKEND
    if arguments.speculative_algorithm and arguments.speculative_moe_runner_backend is None:
        arguments.speculative_moe_runner_backend = BACKEND
    resolve(arguments)


def _make_layer(make: Any, layer: Any, *arguments: Any, **keywords: Any) -> None:
    check_engine()
    make(layer, *arguments, **keywords)
    is_ours = isinstance(layer.quant_method, _Method)
    require(is_ours, name_of(layer), "be made as in SGLang 1.0.1", "one that evenmoe never saw")
    layer.dispatcher.skip_local_expert_mapping = True
    layer.should_fuse_routed_scaling_factor_in_topk = False


def _take_over(_validate: Any, layer: Any, method: Any) -> None:
    check_layer(layer)
    if getattr(method, "is_fp4_expert", False):  # Its MX scales would be float32.
        for scales in (layer.w13_weight_scale_inv, layer.w2_weight_scale_inv):
            scales.data = scales.data.to(torch.float8_e8m0fnu)
    vars(method).pop("load_up_proj_weight_first", None)
    method.__class__ = mixed(_Method, type(method))
    method.served = ServedLayer(layer, config_of(layer))
    method.served.check_loader(get_model().load_format, _RAW_LOADERS)


def _square_blocks(refine: Any, **keywords: Any) -> Any:
    """Where tensor parallelism cuts through fp8 blocks, SGLang can repeat their scales."""
    blocks = refine(**keywords | {"runner_backend": utils.MoeRunnerBackend.TRITON})
    return blocks and ([min(map(min, blocks))] * 2,) * 2


def _as_for_marlin(make: Any, *arguments: Any, **keywords: Any) -> None:
    """Before Blackwell, SGLang loads NVFP4 only for that backend."""
    backends = replace(utils.current_moe_backends(), runner_backend=utils.MoeRunnerBackend.MARLIN)
    with get_model().override(moe_backends=backends):
        make(*arguments, **keywords)


def _refuse_lora(*_: Any, **__: Any) -> None:
    rule = "be off (--lora-target-modules can leave them out)"
    raise refusal(SWITCH, "LoRA on the experts", rule, "it on")


class _Method(FusedMoEMethodBase):  # type: ignore[misc]
    load_up_proj_weight_first = False
    served: ServedLayer

    def create_moe_runner(self, _layer: Any, config: Any) -> None:
        self.moe_runner_config = config
        self.runner = SimpleNamespace(runner_backend=utils.get_moe_runner_backend(), config=config)

    def get_moe_runner_backend(self, _layer: Any) -> Any:
        return self.runner.runner_backend

    def restore_weights_before_loading(self, layer: Any) -> None:
        self.served.unpack(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if type(self).__name__ == "Mxfp4MoEMethod" and get_model().load_format != "dummy":
            # Some models' loaders skip compressed-tensors' names, without a word.
            require(layer.w13_weight.any(), name_of(layer), "have been loaded", "only zeros")
        names = "w13_weight_bias", "w2_weight_bias"
        biases = (getattr(layer, name) if layer.with_bias else None for name in names)
        if report := self.served.pack(layer, *biases):
            _logger.info(report)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        picks = dispatch_output.topk_output
        y = self.served(dispatch_output.hidden_states, picks.topk_ids, picks.topk_weights)
        return StandardCombineInput(y)
