"""SonicMoE 0.1.2's block, from given routing."""

from functools import cache

import torch
from torch import Tensor

from evenmoe._tools.bench.workload import Block, Matrices


def build(matrices: Matrices) -> Block:
    """Takes gate_up interleaved. It makes only views, since a training step calls it too."""
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    if matrices.down.itemsize != 2:
        raise NotImplementedError("it takes 16-bit floats only")
    gate_up, down = (each.permute(1, 2, 0) for each in matrices)

    def block(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y: Tensor = moe_general_routing_inputs(
            x,
            router_scores=weights.flatten(),
            token_indices=_token_of_each_pick(*ids.shape, ids.device),
            expert_indices=ids.flatten(),
            w1=gate_up,
            b1=None,
            w2=down,
            b2=None,
            E=down.shape[2],
            stream_id=0,  # It is ignored: the kernels run on the current stream.
            activation_type=ActivationType.SWIGLU,
            is_inference_mode_enabled=not gate_up.requires_grad,
        )[0]
        return y

    return block


@cache
def _token_of_each_pick(tokens: int, top_k: int, device: torch.device) -> Tensor:
    """No routing changes it, so it stays out of the timed part."""
    return torch.arange(tokens * top_k, dtype=torch.int32, device=device) // top_k
