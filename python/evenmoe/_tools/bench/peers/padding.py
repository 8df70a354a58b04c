"""For peers that take only some widths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from evenmoe import QuantizedTensor, quantize
from evenmoe._quant import name_of
from evenmoe._tools.bench.workload import Block, Matrices


def widened(matrices: Matrices, hidden_step: int, inner_step: int) -> Matrices:
    """With zeros up to the next multiples."""
    experts, hidden, inner = matrices.down.shape
    wide, deep = hidden + -hidden % hidden_step, inner + -inner % inner_step
    if (wide, deep) == (hidden, inner):
        return matrices
    shapes = (experts, 2 * deep, wide), (experts, wide, deep)
    return Matrices(*map(_padded, matrices, shapes, (2, 1)))


def _padded(stack: QuantizedTensor, shape: tuple[int, ...], halves: int) -> QuantizedTensor:
    def grown(part: Tensor, size: Sequence[int]) -> Tensor:
        bits = (part.view(torch.uint8) if part.itemsize == 1 else part).unflatten(1, (halves, -1))
        more = 0, size[2] - bits.shape[3], 0, size[1] // halves - bits.shape[2]
        return pad(bits, more).flatten(1, 2).view(part.dtype)

    if stack.format == "fp8_block":  # Blocks that span rows would move, so it quantises again.
        return quantize(grown(stack.dequantize(torch.bfloat16), shape), stack.format)
    standard = stack.with_layout("standard")
    like = quantize(torch.empty(shape, dtype=torch.bfloat16, device="meta"), name_of(stack))
    parts: dict[str, Any] = {
        name: grown(part, getattr(like, name).shape)
        for name in ("data", "scales", "global_scales")
        if (part := getattr(standard, name)) is not None
    }
    return QuantizedTensor(**parts, format=name_of(stack))


def at_width(width: int, block: Block) -> Block:
    def padding(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        hidden = x.shape[1]
        return block(pad(x, (0, width - hidden)) if hidden < width else x, ids, weights)[:, :hidden]

    return padding
