"""For peers that take only some widths."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from evenmoe._tools.bench.workload import Block, Matrices


def widened(matrices: Matrices, hidden_step: int, inner_step: int) -> Matrices:
    """With zeros up to the next multiples. That can move blocks, so it quantises again."""
    _, hidden, inner = matrices.down.shape
    more_hidden, more_inner = -hidden % hidden_step, -inner % inner_step
    if not (more_hidden or more_inner):
        return matrices
    gate_up, down = (part.dequantize(torch.bfloat16) for part in matrices)
    gate_up = pad(gate_up.unflatten(1, (2, inner)), (0, more_hidden, 0, more_inner)).flatten(1, 2)
    down = pad(down, (0, more_inner, 0, more_hidden))
    return Matrices(gate_up, down).in_format(matrices.format)


def at_width(width: int, block: Block) -> Block:
    def padding(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        hidden = x.shape[1]
        return block(pad(x, (0, width - hidden)) if hidden < width else x, ids, weights)[:, :hidden]

    return padding
