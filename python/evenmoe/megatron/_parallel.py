"""The call that puts evenmoe in a model's layers."""

import logging
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import nn

from evenmoe._sharding import LayerBuffers, Settings, check_buffer_settings
from evenmoe._torch import check_precision, check_type
from evenmoe.megatron._config import OPERATION, activation_of, check_options, refusal
from evenmoe.megatron._layer import REPLACEMENTS, Dispatcher, Experts, parameters_of
from evenmoe.megatron._stacks import pack

_logger = logging.getLogger("evenmoe")


def parallelize(
    model: nn.Module | Sequence[nn.Module],
    *,
    max_tokens: int | None = None,
    balance: str = "auto",
    timeout: float | None = None,
    copy_cost: int | None = None,
    transport: str = "auto",
    precision: str | None = None,
) -> None:
    """Runs the routed experts of every ``MoELayer`` on evenmoe, across its expert-parallel group.

    Call it on every rank, before the model is wrapped in ``DistributedDataParallel``. It replaces
    each layer's token dispatcher and the experts' computation, in place. The parameters and their
    names in checkpoints stay Megatron's, as do routers and shared experts.

    Args:
        model: A model, a pipeline stage, a list of such chunks, or one ``MoELayer``.
        max_tokens: The most tokens that a rank passes to a layer in one call. Without it the buffer
            grows as needed, for which the ranks synchronise on the host once a micro-batch.
        balance: "exact" gives every rank as many rows, "auto" copies an expert to another rank only
            where that saves time, and "off" copies none.
        timeout: Seconds that a wait for a peer may last; by default the group's own time-out.
        copy_cost: For "auto", the rows that a rank multiplies while one expert is copied.
        transport: How rows travel between ranks, as for ``ep.Buffer``.
        precision: "fp8" trains the routed experts in fp8, as for ``experts``. The parameters and
            their gradients keep their types.

    Raises:
        ValueError: The model has an option that evenmoe cannot honour, or its config has no
            experts. The message says which and why, and the model is left as it was.
    """
    chunks: Any = model if isinstance(model, (list, tuple)) else [model]
    for chunk in chunks:
        check_type(OPERATION, "model", chunk, nn.Module)
    modules: list[Any] = list(nn.ModuleList(chunks).modules())
    # A pipeline stage may have dense layers alone, and must refuse what the others refuse.
    configs = {id(config): config for each in modules if _has_experts(config := _config_of(each))}
    if not configs:
        raise refusal("model", "have a config with num_moe_experts", type(model).__name__)
    check_precision(OPERATION, precision)
    for config in configs.values():
        check_options(config)
        if precision and config.fp16:
            raise refusal("fp16", "be False with precision='fp8', which takes bf16 or fp32", True)

    layers = [each for each in modules if isinstance(each, MoELayer)]
    chosen = []
    for layer in layers:
        config, ranks = layer.config, layer.ep_group.size()
        _check_layer(layer)
        width, top_k = config.moe_latent_size or config.hidden_size, config.moe_router_topk
        tokens, count = 1 if max_tokens is None else max_tokens, config.num_moe_experts
        settings = Settings(tokens, width, top_k, count, balance, timeout, copy_cost, transport)
        check_buffer_settings(OPERATION, settings._replace(top_k=1))  # One rank allows any top_k.
        if ranks > 1:
            check_buffer_settings(OPERATION, settings, ranks)
        chosen.append((settings._replace(max_tokens=max_tokens or 0), activation_of(config)))

    buffers: dict[tuple[Any, Settings], LayerBuffers] = {}
    for layer, (settings, activation) in zip(layers, chosen, strict=True):
        experts, group = _replace_parts(layer), layer.ep_group
        experts._evenmoe_activation, experts._evenmoe_precision = activation, precision
        if group.size() > 1:
            shared = buffers.setdefault((group, settings), LayerBuffers(OPERATION, group, settings))
            shared.add(experts)
            experts._evenmoe_growing = shared if max_tokens is None else None
    _logger.info("evenmoe runs the routed experts of %d layers", len(layers))


def _config_of(module: nn.Module) -> Any:
    return vars(module).get("config")


def _has_experts(config: Any) -> bool:
    return bool(getattr(config, "num_moe_experts", None))


def _check_layer(layer: Any) -> None:
    experts = layer.experts
    if isinstance(experts, Experts):
        raise refusal("model", "have Megatron's experts", "one that runs on evenmoe already")
    if type(layer) is not MoELayer:
        raise refusal("each layer", "be Megatron's own MoELayer", type(layer).__name__)
    if type(experts) not in REPLACEMENTS:
        raise refusal("the experts", "be TEGroupedMLP or SequentialMLP", type(experts).__name__)
    if (ranks := layer.token_dispatcher.tp_size) > 1:  # A layer's groups need not match its config.
        raise refusal("the experts' tensor-parallel group", "have one rank", ranks)
    if any(hasattr(each, "main_grad") for group in parameters_of(experts) for each in group):
        raise refusal("model", "be wrapped in DistributedDataParallel afterwards", "a wrapped one")


def _replace_parts(layer: Any) -> Any:
    old, experts = layer.token_dispatcher, layer.experts
    groups = SimpleNamespace(ep=old.ep_group, expt_tp=old.tp_group, tp_ep=old.tp_ep_group)
    layer.token_dispatcher = Dispatcher(layer.config, groups)
    experts.__class__ = REPLACEMENTS[type(experts)]
    for parameters in parameters_of(experts):
        pack(parameters)
        for parameter in parameters:
            # With delay_wgrad_compute, the wrapper would wait for Transformer Engine to report it.
            vars(parameter).pop("skip_backward_post_hook", None)
    return experts
