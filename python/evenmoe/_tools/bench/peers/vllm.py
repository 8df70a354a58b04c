"""vLLM's Triton kernel, and its sort."""

from typing import Any

from evenmoe._tools.bench.peers.padding import at_width, widened
from evenmoe._tools.bench.workload import PLAIN, Block, Matrices

_FP8_BLOCK = 128


def triton(matrices: Matrices) -> Block:
    """Its Triton kernel, by the interface of vLLM 0.35."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    if matrices.format == PLAIN:
        return lambda x, ids, weights: fused_experts(x, *matrices, weights, ids)

    gate_up, down = widened(matrices, _FP8_BLOCK, _FP8_BLOCK)
    config = fp8_w8a8_moe_quant_config(gate_up.scales, down.scales, block_shape=[_FP8_BLOCK] * 2)
    both = gate_up.data, down.data
    return at_width(
        down.shape[1],
        lambda x, ids, weights: fused_experts(x, *both, weights, ids, quant_config=config),
    )


def align() -> Any:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    return moe_align_block_size
