"""Other libraries' experts blocks. Each is imported when it is first used."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from evenmoe import QuantizedTensor
from evenmoe._tools.bench.workload import PLAIN, Matrices

Block = Callable[[Tensor, Tensor, Tensor], Tensor]

_BATCHED_MM_BYTES = 2 << 30
_FP8_BLOCK = 128
_MARLIN_MULTIPLES = 256, 128  # To which vLLM rounds H and I for Marlin.
_FOUR_WARP_TOKENS = 512  # Up to here, triton_kernels' own benchmark swizzles scales for 4 warps.


def vllm(matrices: Matrices) -> Block:
    """Its Triton kernel, by the interface of vLLM 0.35."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    if matrices.format == PLAIN:
        return lambda x, ids, weights: fused_experts(x, *matrices, weights, ids)

    gate_up, down = _widened(matrices, _FP8_BLOCK, _FP8_BLOCK)
    config = fp8_w8a8_moe_quant_config(gate_up.scales, down.scales, block_shape=[_FP8_BLOCK] * 2)
    both = gate_up.data, down.data
    return _at_width(
        down.shape[1],
        lambda x, ids, weights: fused_experts(x, *both, weights, ids, quant_config=config),
    )


def vllm_align() -> Any:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    return moe_align_block_size


def marlin(matrices: Matrices) -> Block:
    """MXFP4, as vLLM 0.35 runs it."""
    from vllm._custom_ops import moe_sum
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
    from vllm.scalar_type import scalar_types

    gate_up, down = _widened(matrices, *_MARLIN_MULTIPLES)
    layer = SimpleNamespace(params_dtype=torch.bfloat16)
    packed = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
        layer, gate_up.data, down.data, gate_up.scales, down.scales, None, None
    )
    names = "w1", "w2", "w1_scale", "w2_scale", "bias1", "bias2"
    settings = dict(zip(names, packed, strict=True)) | {
        "quant_type_id": scalar_types.float4_e2m1f.id,
        "workspace": marlin_utils.get_marlin_workspace(down.device),
        "moe_sum": lambda rows, out, *_: moe_sum(rows, out),
    }

    def block(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if x.dtype != layer.params_dtype:
            raise NotImplementedError("it takes MXFP4 with bfloat16 only")
        y = torch.empty_like(x)
        fused_marlin_moe(x, topk_weights=weights, topk_ids=ids, output=y, **settings)
        return y

    return _at_width(down.shape[1], block)


def _widened(matrices: Matrices, hidden_step: int, inner_step: int) -> Matrices:
    """With zeros up to the next multiples. That can move blocks, so it quantises again."""
    _, hidden, inner = matrices.down.shape
    more_hidden, more_inner = -hidden % hidden_step, -inner % inner_step
    if not (more_hidden or more_inner):
        return matrices
    gate_up, down = (part.dequantize(torch.bfloat16) for part in matrices)
    gate_up = pad(gate_up.unflatten(1, (2, inner)), (0, more_hidden, 0, more_inner)).flatten(1, 2)
    down = pad(down, (0, more_inner, 0, more_hidden))
    return Matrices(gate_up, down).in_format(matrices.format)


def _at_width(width: int, block: Block) -> Block:
    def padding(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        hidden = x.shape[1]
        return block(pad(x, (0, width - hidden)) if hidden < width else x, ids, weights)[:, :hidden]

    return padding


def triton_kernels(matrices: Matrices) -> Block:
    """By the interface of Triton 3.7."""
    from triton_kernels.matmul import FnSpecs, FusedActivation, matmul
    from triton_kernels.reduce import reduce
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.tensor import make_ragged_tensor_metadata
    from triton_kernels.topk import topk

    experts, hidden, inner = matrices.down.shape
    # Its SwiGLU wants interleaved channels, and adds 1 to the up channel, which a bias undoes.
    gate_up = _triton_operand(matrices.gate_up, _interleaved)
    down = _triton_operand(matrices.down, Tensor.contiguous)
    bias = torch.tensor([0.0, -1.0], device=matrices.down.device).repeat(experts, inner)
    specs = FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"), reduction_n=2)
    swiglu = FusedActivation(specs, (1.0, None))

    def block(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = ids.shape
        if top_k.bit_count() != 1:
            raise NotImplementedError("it takes K as a power of two only")
        warps = 4 if tokens <= _FOUR_WARP_TOKENS else 8
        # Given the ids, its top-k only sorts; the values that it reads are not used.
        picks = topk(x.new_empty(tokens, experts), top_k, apply_softmax=False, y_indx=ids)
        slots = picks.mask_metadata.col_sorted_indx
        ragged = make_ragged_tensor_metadata(picks.mask_metadata.col_sum, tokens * top_k)
        first = {"bias": bias, "gather_indx": slots // top_k, "fused_activation": swiglu}
        rows = matmul(x, a_ragged_metadata=ragged, **gate_up(warps), **first)
        gammas = weights.flatten().index_select(0, slots)
        second = {"bias": None, "scatter_indx": slots, "gammas": gammas}
        rows = matmul(rows, a_ragged_metadata=ragged, **down(warps), **second)
        y: Tensor = reduce(rows.view(tokens, top_k, hidden), dim=1)[0]
        return y

    return block


def _interleaved(gate_up: Tensor) -> Tensor:
    return torch.stack(gate_up.chunk(2, dim=1), dim=2).flatten(1, 2)


def _triton_operand(
    matrices: Tensor | QuantizedTensor, arrange: Callable[[Tensor], Tensor]
) -> Callable[[int], dict[str, Any]]:
    """Returns what gives matmul's arguments for these weights, for a number of warps."""
    from triton_kernels.matmul import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    if isinstance(matrices, Tensor):
        plain = {"b": arrange(matrices).mT}
        return lambda warps: plain

    values = wrap_torch_tensor(arrange(matrices.data).mT, dtype=FP4)
    swizzled = convert_layout(values, layout.make_default_matmul_mxfp4_w_layout(mx_axis=-2))
    # It reads the scales of its last 128 columns without a mask.
    scales = pad(arrange(matrices.scales), (0, -matrices.scales.shape[2] % 4)).mT

    @cache
    def arguments(warps: int) -> dict[str, Any]:
        order = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=-2, num_warps=warps)
        precision = PrecisionConfig(b_mx_scale=convert_layout(wrap_torch_tensor(scales), order))
        return {"b": swizzled, "precision_config": precision}

    return arguments


def transformers(implementation: str, matrices: Matrices) -> Block:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    experts, hidden, inner = matrices.down.shape
    config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=inner, num_experts=experts)
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = map(torch.nn.Parameter, matrices)

    def block(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        copied = ids.numel() * matrices.gate_up[0].nbytes
        if implementation == "batched_mm" and copied > _BATCHED_MM_BYTES:
            raise NotImplementedError("it would copy more than 2 GiB of weights")
        y: Tensor = module(x, ids.long(), weights.to(x.dtype))
        return y

    return block
