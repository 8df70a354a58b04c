"""transformers' implementations of the experts."""

import torch
from torch import Tensor

from evenmoe._tools.bench.workload import Block, Matrices

_BATCHED_MM_BYTES = 2 << 30


def build(implementation: str, matrices: Matrices) -> Block:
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
