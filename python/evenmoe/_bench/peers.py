"""Other libraries' experts blocks. Each is imported when it is first used."""

from collections.abc import Callable

import torch
from torch import Tensor

from evenmoe._bench.workload import Matrices

Block = Callable[[Tensor, Tensor, Tensor], Tensor]

_BATCHED_MM_BYTES = 2 << 30


def vllm(matrices: Matrices) -> Block:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    return lambda x, ids, weights: fused_experts(x, *matrices, weights, ids)


def triton_kernels(matrices: Matrices) -> Block:
    """For the interface of Triton 3.7."""
    from triton_kernels.matmul import FnSpecs, FusedActivation, matmul
    from triton_kernels.reduce import reduce
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.tensor import make_ragged_tensor_metadata
    from triton_kernels.topk import topk

    experts, channels, hidden = matrices.gate_up.shape
    # Its SwiGLU wants interleaved channels, and adds 1 to the up channel, which a bias undoes.
    gate_up = torch.stack(matrices.gate_up.chunk(2, dim=1), dim=2).flatten(1, 2).mT
    bias = torch.tensor([0.0, -1.0], device=gate_up.device).repeat(experts, channels // 2)
    specs = FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"), reduction_n=2)
    swiglu = FusedActivation(specs, (1.0, None))

    def block(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens, top_k = ids.shape
        # Given the ids, its top-k only sorts; the values that it reads are not used.
        picks = topk(x.new_empty(tokens, experts), top_k, apply_softmax=False, y_indx=ids.short())
        slots = picks.mask_metadata.col_sorted_indx
        ragged = make_ragged_tensor_metadata(picks.mask_metadata.col_sum, tokens * top_k)
        rows = matmul(x, gate_up, bias, ragged, gather_indx=slots // top_k, fused_activation=swiglu)
        gammas = weights.flatten()[slots]
        rows = matmul(rows, matrices.down.mT, None, ragged, scatter_indx=slots, gammas=gammas)
        y: Tensor = reduce(rows.view(tokens, top_k, hidden), dim=1)[0]
        return y

    return block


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
