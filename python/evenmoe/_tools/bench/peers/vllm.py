"""vLLM's Triton and Marlin kernels, and its sort."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from evenmoe._tools.bench.workload import PLAIN, Block, Matrices

_FP8_BLOCK = 128
_MARLIN_MULTIPLES = 256, 128  # To which vLLM rounds H and I for Marlin.


def triton(matrices: Matrices) -> Block:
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


def align() -> Any:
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
