"""``precision="fp8"``: from master weights to the fp8 copies that the core multiplies by.

Each pass quantises them anew. A kept copy could go stale unnoticed: no version counter sees a write
through ``.data``, an optimizer's flat buffer, FSDP's gather or a graph's replay.
"""

import torch

from evenmoe._experts.request import Projection, Request
from evenmoe._quant.tensor import quantize
from evenmoe._torch.argument_types import check_precision
from evenmoe._torch.library import error_message

_FORMAT = "fp8_block"


def check_masters(request: Request) -> None:
    """What the core cannot tell from their copies."""
    check_precision("experts", request.options.precision)
    for name, projection in (("gate_up", request.gate_up), ("down", request.down)):
        weights = projection.weights
        if projection.format != "none":
            rule = "hold floats with precision='fp8', which quantises them itself"
            raise TypeError(error_message("experts", name, rule, projection.format))
        if weights.dtype not in (torch.float32, request.x.dtype):
            rule = f"be float32 or of x's type, {request.x.dtype}, with precision='fp8'"
            raise TypeError(error_message("experts", name, rule, weights.dtype))
        if weights.dim() != 3:
            raise ValueError(error_message("experts", name, "have three axes", list(weights.shape)))


def with_fp8_copies(request: Request, *, backward: bool = False) -> Request:
    """Blocks are square, so both passes get the same values, each contiguous along its own sum."""
    if request.options.precision is None:
        return request
    axis = 1 if backward else 2
    return request._replace(gate_up=_copy(request.gate_up, axis), down=_copy(request.down, axis))


def _copy(projection: Projection, axis: int) -> Projection:
    copy = quantize(projection.weights, _FORMAT, axis=axis)
    return projection._replace(weights=copy.data, scales=copy.scales, format=_FORMAT)
