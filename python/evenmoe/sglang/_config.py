"""What SGLang's settings mean for a layer. Each that bears on it is honoured or declined here."""

from functools import partial
from typing import Any

from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import get_exec, get_model, get_parallel, get_schedule

from evenmoe import Activation
from evenmoe._serving import LayerConfig, Ranks, refusal
from evenmoe._serving import require as require_of

SWITCH, BACKEND = "EVENMOE_SGLANG", "evenmoe"
require = partial(require_of, SWITCH)

_DEFAULT_TOKENS = 8192  # In one exchange, without chunked prefill.
# By name, since a subclass may compute anything. A method's scheme stands for it, if it has one.
_SCHEMES = {
    *("UnquantizedFusedMoEMethod", "Fp8MoEMethod", "Mxfp4MoEMethod", "MoeWNA16Method"),
    *("ModelOptFp8MoEMethod", "ModelOptNvFp4FusedMoEMethod", "W8A8FP8MoEMethod"),
    *("W8A8Int8MoEMethod", "AWQMoEScheme", "GPTQMarlinMoEScheme"),
    *("AWQIntelAMXMoEScheme", "GPTQIntelAMXMoEScheme"),
    *(
        f"CompressedTensors{scheme}MoE"
        for scheme in ("WNA16", "W4A16Mxfp4", "W4A16Nvfp4", "W4A4Nvfp4", "W8A8Fp8")
    ),
}


def check_engine() -> None:
    moe, offload, parallel = get_exec().moe, get_exec().offload, get_parallel()
    runner, exchange = get_moe_runner_backend().value, get_moe_a2a_backend().value
    offloads = offload.cpu_offload_gb > 0 or offload.offload_group_size > 0
    for is_on, feature, why in (
        (runner != BACKEND, f"--moe-runner-backend {runner}", "it names other kernels"),
        (exchange != "none", f"--moe-a2a-backend {exchange}", "it names another exchange"),
        (moe.enable_eplb, "--enable-eplb", "evenmoe balances every step by itself"),
        (moe.elastic_ep_backend, "--elastic-ep-backend", "the exchange has fixed ranks"),
        (moe.enable_paged_experts, "--enable-paged-experts", "all experts must be on the device"),
        (moe.kt_weight_path, "--kt-weight-path", "all experts must be on the device"),
        (parallel.dwdp_size > 1, "--dwdp-size", "the weights must keep their addresses"),
        (offloads, "weight offloading", "the weights must keep their addresses"),
    ):
        require(not is_on, feature, f"be off ({why})", "it on")


def check_layer(layer: Any) -> None:
    """Its parameters tell the rest, but not the order of its columns or its blocks' bounds."""
    name, method, config = name_of(layer), layer.quant_method, layer.moe_runner_config
    rule = "be SGLang's common MoE layer"
    require(type(layer).__name__ == "FusedMoE", name, rule, type(layer).__name__)
    require(not config.no_combine, name, "sum its experts' outputs", "no_combine")
    scheme = layer.scheme or method
    kind, settings = type(scheme).__name__, getattr(scheme, "quant_config", None)
    require(kind in _SCHEMES, name, "have a quantisation scheme that evenmoe reads", kind)
    for key in ("weight_block_size", "w2_weight_block_size"):
        block = list(getattr(scheme, key, None) or [1, 32])
        known = block in ([1, 32], [32, 32], [64, 64], [128, 128])
        require(known, name, "have square fp8 blocks of 32, 64 or 128", block)
    inner = layer.intermediate_size_per_partition
    has_tail = layer.allow_fp8_blockwise_tail and kind == "Fp8MoEMethod" and inner % 128
    require(not has_tail, name, "have whole fp8 blocks", f"a width of {inner}")
    is_reordered = getattr(scheme, "actorder", None) in ("group", "dynamic", True)
    is_reordered |= bool(getattr(settings, "desc_act", False))
    require(not is_reordered, name, "have no act-order", "it")
    if kind.startswith("GPTQ"):
        is_symmetric = getattr(settings, "is_sym", getattr(settings, "sym", False))
        require(is_symmetric, name, "be symmetric GPTQ", "zero points")


def name_of(layer: Any) -> str:
    return str(layer.layer_name or f"layer {layer.layer_id}")


def config_of(layer: Any) -> LayerConfig:
    config, device = layer.moe_runner_config, next(layer.parameters()).device
    inner = layer.intermediate_size_per_partition
    chunk = get_schedule().chunked_prefill_size or 0
    is_ue8m0 = getattr(layer.quant_config, "scale_fmt", None) == "ue8m0"
    return LayerConfig(
        switch=SWITCH,
        name=name_of(layer),
        experts=layer.num_local_experts,
        top_k=layer.top_k or 1,  # A model need not say, unless its ranks exchange tokens.
        hidden_size=layer.hidden_size,
        # MXFP4 pads it.
        intermediate_size=getattr(layer.quant_method, "intermediate_size_per_partition", inner),
        max_tokens=chunk if chunk > 0 else _DEFAULT_TOKENS,
        dtype=layer.params_dtype,
        activation=_activation_of(name_of(layer), config),
        scales_input=config.apply_router_weight_on_input,
        # SGLang's models leave it to the kernels only on a GPU.
        scale=(device.type == "cuda" and config.routed_scaling_factor) or 1.0,
        scale_format="ue8m0" if is_ue8m0 else "float32",
        bitwise_invariance=bool(get_exec().deterministic.enable_deterministic_inference),
        is_dummy=get_model().load_format == "dummy",
        ranks=_ranks_of(layer) if layer.moe_ep_size > 1 else None,
    )


def _ranks_of(layer: Any) -> Ranks:
    """All have the same tokens, which data-parallel attention gathers first."""
    group, graphs = get_parallel().moe_ep_group, get_exec().graph.cuda_graph_config
    own, whole = (layer.moe_ep_rank, layer.moe_ep_size), (group.rank_in_group, group.world_size)
    require(own == whole, name_of(layer), f"be split over all {whole[1]} ranks", own[1])
    rule = "keep its shared experts apart, by --disable-shared-experts-fusion"
    require(not layer.num_fused_shared_experts, name_of(layer), rule, "fused ones")
    captures = any(phase.backend != "disabled" for phase in (graphs.decode, graphs.prefill))
    option = "--disable-decode-cuda-graph --disable-prefill-cuda-graph"
    return Ranks(group.device_group, *whole, group.world_size, option if captures else None)


def _activation_of(name: str, config: Any) -> Activation:
    kind, gated = config.activation.removesuffix("_rounded"), config.is_gated
    alpha, beta, clamp = config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit
    limit, is_swiglu = config.swiglu_limit, kind == "silu" and gated
    if is_swiglu and alpha is not None and limit in (None, clamp):
        offset, interleaved = 1.0 if beta is None else beta, config.gate_up_interleaved
        return Activation(interleaved=interleaved, alpha=alpha, limit=clamp, up_offset=offset)
    if kind == "situ" and gated and beta is limit is None:
        return Activation("situ", gate_cap=4.0 if alpha is None else alpha, up_cap=clamp)
    if is_swiglu and alpha is beta is clamp is None:
        return Activation(limit=limit)
    if is_swiglu and alpha is beta is limit is None:
        return Activation("silu_clamp", limit=clamp)
    if kind in ("silu", "gelu", "gelu_tanh", "relu2") and alpha is beta is clamp is limit is None:
        return Activation(kind, gated=gated)
    got = f"{kind} with gemm1_alpha={alpha}, gemm1_beta={beta}, gemm1_clamp_limit={clamp}"
    raise refusal(
        SWITCH, name, "have an activation that evenmoe has", f"{got}, swiglu_limit={limit}"
    )
