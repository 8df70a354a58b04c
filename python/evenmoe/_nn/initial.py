"""Draws the initial values of an MoE."""

from typing import Any

import torch
from torch import nn

from evenmoe._checkpoint import families
from evenmoe._quant.tensor import QuantizedTensor, quantize

_LINEARS = ("router", "shared_gate", "to_latent", "from_latent")
_NORMS = ("router_norm", "input_norm", "latent_norm")


def reset(layer: Any) -> None:
    for name in _LINEARS + _NORMS:
        if name in layer._modules:
            getattr(layer, name).reset_parameters()
    if "expert_scale" in layer._parameters:
        nn.init.ones_(layer.expert_scale)
    if (table := layer._buffers.get("hash_table")) is not None:
        turns = torch.arange(table.numel(), device=table.device)
        table.copy_(turns.view_as(table) % layer.router.out_features)
    own = None
    if layer._buffer is not None and layer.down.device.type != "meta":
        seed = int(torch.randint(2**31, (), device="cpu")) + layer.local_experts.start
        own = torch.Generator(layer.down.device).manual_seed(seed)
    for name, matrices in layer._matrices().items():
        packed = isinstance(matrices, QuantizedTensor)
        values = matrices.dequantize(layer._dtype) if packed else matrices
        bound = values.shape[-1] ** -0.5
        nn.init.uniform_(values, -bound, bound, own if name in families.PER_EXPERT else None)
        if packed:
            (spec, dtype), parts = layer._packed[name], matrices._parts()
            new = quantize(values, spec.format, dtype=dtype, symmetric="zeros" not in parts)
            for key, part in new._parts().items():
                parts[key].copy_(part)  # In place, where a captured graph reads them.
    for bias in (layer.gate_up_bias, layer.down_bias, layer.score_bias):
        if bias is not None:
            nn.init.zeros_(bias)
