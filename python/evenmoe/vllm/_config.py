"""What vLLM's settings mean for a layer. Each that bears on it is honoured or declined here."""

from functools import partial
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group

from evenmoe import Activation
from evenmoe._serving import LayerConfig, Ranks, refusal
from evenmoe._serving import require as require_of

SWITCH = "EVENMOE_VLLM"
require = partial(require_of, SWITCH)

_KINDS = "silu", "gelu", "gelu_tanh", "relu2"
# By name, since a subclass may compute anything.
_METHODS = {
    *("UnquantizedFusedMoEMethod", "Fp8MoEMethod", "GptOssMxfp4MoEMethod", "Mxfp4MoEMethod"),
    *("PackedMxfp4MoEMethod", "AutoAWQMoEMethod", "AutoGPTQMoEMethod", "MoeWNA16Method"),
    *("ModelOptFp8MoEMethod", "ModelOptNvFp4FusedMoE", "ModelOptMxFp8FusedMoE"),
    *(
        f"CompressedTensors{scheme}MoEMethod"
        for scheme in (
            *("WNA16", "W4A4Mxfp4", "W4A8Mxfp4", "W4A4Nvfp4"),
            *("W8A8Fp8", "W8A8Int8", "W8A8Mxfp8"),
        )
    ),
}


def check_engine(moe: Any) -> None:
    engine = get_current_vllm_config()
    parallel, offload = engine.parallel_config, engine.offload_config
    offloads = offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
    exchange = parallel.all2all_backend
    for is_on, feature, why in (
        (moe.is_lora_enabled, "LoRA on the experts", "--lora-target-modules can leave them out"),
        (parallel.enable_eplb, "--enable-eplb", "evenmoe balances every step by itself"),
        (parallel.enable_elastic_ep, "--enable-elastic-ep", "the exchange has fixed ranks"),
        (parallel.enable_fault_tolerance, "fault tolerance", "the exchange has fixed ranks"),
        (parallel.use_ubatching, "--enable-dbo", "the exchange takes one batch at a time"),
        (offloads, "weight offloading", "the weights must keep their addresses"),
        (engine.kernel_config.monokernel, "--monokernel", "it runs the experts itself"),
        (moe.moe_backend != "auto", f"--moe-backend {moe.moe_backend}", "it names other kernels"),
        (
            exchange not in ("auto", "allgather_reducescatter"),
            f"--all2all-backend {exchange}",
            "it names another exchange",
        ),
    ):
        require(not is_on, feature, f"be off ({why})", "it on")


def check_method(name: str, method: Any) -> None:
    """Its parameters tell the rest, but not a block that is not square, or GPTQ's zero points."""
    kind, scheme = type(method).__name__, getattr(method, "quant_config", None)
    require(kind in _METHODS, name, "have a quantisation scheme that evenmoe reads", kind)
    block = list(getattr(method, "weight_block_size", None) or [1, 32])
    known = block in ([1, 32], [32, 32], [64, 64], [128, 128])
    require(known, name, "have square fp8 blocks of 32, 64 or 128", block)
    if kind == "AutoGPTQMoEMethod" and scheme is not None:
        rule = "be symmetric GPTQ without act-order"
        require(scheme.is_sym and not scheme.desc_act, name, rule, scheme)


def config_of(layer: Any) -> LayerConfig:
    engine, moe = get_current_vllm_config(), layer.moe_config
    scheme = getattr(engine.model_config.hf_config, "quantization_config", None) or {}
    shared = layer.expert_map_manager.num_fused_shared_experts
    require(not shared, layer.layer_name, "keep its shared experts apart", f"{shared} fused ones")
    tokens = max(moe.max_num_tokens, moe.max_capture_size or 0)
    return LayerConfig(
        switch=SWITCH,
        name=layer.layer_name,
        experts=moe.num_local_experts,
        top_k=moe.experts_per_token,
        hidden_size=moe.hidden_dim,
        intermediate_size=moe.intermediate_size_per_partition,
        max_tokens=-(-tokens // moe.sp_size),
        dtype=moe.in_dtype,
        activation=_activation_of(layer.layer_name, moe),
        scales_input=layer.apply_router_weight_on_input,
        scale=1.0,  # The router or the runner applies it.
        scale_format="ue8m0" if scheme.get("scale_fmt") == "ue8m0" else "float32",
        bitwise_invariance=bool(envs.VLLM_BATCH_INVARIANT),
        is_dummy=engine.load_config.load_format == "dummy",
        ranks=_ranks_of(layer) if moe.use_ep else None,
    )


def _ranks_of(layer: Any) -> Ranks:
    name, moe, group = layer.layer_name, layer.moe_config, get_ep_group()
    size, placement = group.world_size, layer.expert_placement_strategy
    own, whole = (moe.ep_rank, moe.ep_size), (group.rank_in_group, size)
    require(own == whole, name, f"be split over all {size} ranks", moe.ep_size)
    rule = f"have a multiple of {size} experts, one share for each rank"
    require(moe.num_experts % size == 0, name, rule, moe.num_experts)
    require(placement == "linear", "--expert-placement-strategy", "be linear", placement)
    # Without sequence parallelism, a tensor-parallel group's ranks have the same tokens.
    sharing = size // (moe.dp_size * moe.pcp_size * moe.sp_size)
    captures = bool(get_current_vllm_config().compilation_config.cudagraph_mode)
    return Ranks(group.device_group, *whole, sharing, "--enforce-eager" if captures else None)


def _activation_of(name: str, moe: Any) -> Activation:
    kind, limit = moe.activation.value, moe.swiglu_limit
    alpha, beta = moe.swiglu_alpha, moe.swiglu_beta
    if kind == "swigluoai_uninterleave":
        return Activation(alpha=_given(alpha, 1), limit=limit, up_offset=_given(beta, 0))
    if kind == "swigluoai":
        alpha, beta, limit = _given(alpha, 1.702), _given(beta, 1), _given(limit, 7)
        return Activation(interleaved=True, alpha=alpha, limit=limit, up_offset=beta)
    # vLLM's own kernels disagree on what these would mean.
    is_plain = _given(alpha, 1) == 1 and _given(beta, 0) == 0
    is_plain &= limit is None or kind in ("silu", "swiglustep")
    rule = f"have only the parameters that {kind} takes"
    require(is_plain, name, rule, f"swiglu_alpha={alpha}, swiglu_beta={beta}, swiglu_limit={limit}")
    if kind == "swiglustep":
        return Activation("silu_clamp", limit=_given(limit, 7))
    if kind == "situ":
        gate_cap, up_cap = moe.activation_situ_beta, _given(moe.activation_situ_linear_beta, 0)
        return Activation("situ", gate_cap=gate_cap, up_cap=up_cap if up_cap > 0 else None)
    if (base := kind.removesuffix("_no_mul")) not in _KINDS:
        raise refusal(SWITCH, name, "have an activation that evenmoe has", kind)
    return Activation(base, gated=base == kind, limit=limit)


def _given(value: float | None, default: float) -> float:
    return float(default if value is None else value)
