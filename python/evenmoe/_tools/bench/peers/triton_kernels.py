"""The block from the matmuls in Triton's own repository."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from evenmoe import QuantizedTensor
from evenmoe._tools.bench.workload import Block, Matrices, interleaved

_FOUR_WARP_TOKENS = 512  # Up to here, triton_kernels' own benchmark swizzles scales for 4 warps.


def build(matrices: Matrices) -> Block:
    """By the interface of Triton 3.7."""
    from triton_kernels.matmul import FnSpecs, FusedActivation, matmul
    from triton_kernels.reduce import reduce
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.tensor import make_ragged_tensor_metadata
    from triton_kernels.topk import topk

    experts, hidden, inner = matrices.down.shape
    # Its SwiGLU wants interleaved channels, and adds 1 to the up channel, which a bias undoes.
    gate_up = _operand(matrices.gate_up, interleaved)
    down = _operand(matrices.down, Tensor.contiguous)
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


def _operand(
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
