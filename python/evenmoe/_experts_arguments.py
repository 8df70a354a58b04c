"""What the ops of the experts block have in common, forward and backward."""

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._library import capsule, optional_capsule

INPUTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down,"
    " Tensor? gate_up_bias, Tensor? down_bias"
)
SETTINGS = (
    "str kind, bool gated, bool interleaved, float alpha, float? limit, float up_offset, str kernel"
)


def new_result(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def views(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    out: Tensor,
) -> _core.ExpertsTensors:
    return _core.ExpertsTensors(
        capsule(x),
        capsule(ids),
        capsule(weights),
        capsule(gate_up),
        capsule(down),
        optional_capsule(gate_up_bias),
        optional_capsule(down_bias),
        capsule(out),
    )
