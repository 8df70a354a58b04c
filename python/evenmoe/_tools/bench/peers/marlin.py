"""Marlin's block, with its weights prepared as vLLM 0.36 prepares them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from evenmoe import QuantizedTensor
from evenmoe._tools.bench.peers.padding import at_width, widened
from evenmoe._tools.bench.workload import Block, Matrices

KINDS = "mxfp4", "int4", "nvfp4", "fp8_block x plain", "fp8_channel x plain"

_MULTIPLES = 256, 128  # To which vLLM rounds H and I.
_FP8_BLOCK = 128
_DTYPE = torch.bfloat16
_Settings = dict[str, Any]  # Keyword arguments of fused_marlin_moe.


def build(matrices: Matrices) -> Block:
    from vllm._custom_ops import moe_sum
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_marlin_workspace
    from vllm.scalar_type import scalar_types

    element, prepare = _FORMATS[matrices.format]
    if matrices.format == "fp8_block":
        matrices = Matrices(*map(_by_row, matrices))
    gate_up, down = (part.with_layout("standard") for part in widened(matrices, *_MULTIPLES))
    settings = prepare(gate_up, down) | {
        "bias1": None,
        "bias2": None,
        "quant_type_id": getattr(scalar_types, element).id,
        "workspace": get_marlin_workspace(down.device),
        "moe_sum": lambda rows, out, *_: moe_sum(rows, out),
    }

    def block(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if x.dtype != _DTYPE:
            raise NotImplementedError("it is run with bfloat16 only")
        y = torch.empty_like(x)
        fused_marlin_moe(x, topk_weights=weights, topk_ids=ids, output=y, **settings)
        return y

    return at_width(down.shape[1], block)


def _by_row(blocks: QuantizedTensor) -> QuantizedTensor:
    """Marlin holds a block's scale once for each row, and so padding moves none."""
    scales = blocks.scales.repeat_interleave(_FP8_BLOCK, 1)[:, : blocks.shape[1]]
    return QuantizedTensor(blocks.data, scales, "fp8_row")


def _layer(down: QuantizedTensor) -> SimpleNamespace:
    experts, hidden, inner = down.shape
    return SimpleNamespace(
        params_dtype=_DTYPE,
        orig_dtype=_DTYPE,
        num_experts=experts,
        hidden_size=hidden,
        intermediate_size_per_partition=inner,
        weight_block_size=[1, _FP8_BLOCK] if down.format == "fp8_row" else None,
    )


def _mxfp4(gate_up: QuantizedTensor, down: QuantizedTensor) -> _Settings:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    packed = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
        _layer(down), gate_up.data, down.data, gate_up.scales, down.scales, None, None
    )
    return dict(zip(("w1", "w2", "w1_scale", "w2_scale"), packed, strict=False))


def _nvfp4(gate_up: Any, down: Any) -> _Settings:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    # quantize gives all rows of a matrix the same global scale.
    parts = (t for q in (gate_up, down) for t in (q.data, q.scales, q.global_scales[:, 0, 0]))
    packed = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(_layer(down), *parts, True)
    names = "w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2"
    return dict(zip(names, packed, strict=True))


def _int4(gate_up: QuantizedTensor, down: QuantizedTensor) -> _Settings:
    from vllm._custom_ops import gptq_marlin_moe_repack
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_moe_permute_scales

    settings = {}
    for name, part in (("w1", gate_up), ("w2", down)):
        _, rows, depth = part.shape
        words = part.data.view(torch.int32).mT.contiguous()
        settings[name] = gptq_marlin_moe_repack(words, depth, rows, 4)
        settings[f"{name}_scale"] = marlin_moe_permute_scales(
            part.scales.mT.contiguous(), depth, rows, depth // part.scales.shape[2]
        )
    return settings


def _fp8(gate_up: QuantizedTensor, down: QuantizedTensor) -> _Settings:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp8

    packed = marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin(
        _layer(down), gate_up.data, down.data, gate_up.scales, down.scales
    )
    return dict(zip(("w1", "w2", "w1_scale", "w2_scale"), packed, strict=True))


# vLLM's name for the element, and what prepares the weights.
_FORMATS: dict[str, tuple[str, Callable[[QuantizedTensor, QuantizedTensor], _Settings]]] = {
    "mxfp4": ("float4_e2m1f", _mxfp4),
    "nvfp4": ("float4_e2m1f", _nvfp4),
    "int4": ("uint4b8", _int4),
    "fp8_block": ("float8_e4m3fn", _fp8),
    "fp8_channel": ("float8_e4m3fn", _fp8),
}
