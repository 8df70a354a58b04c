"""``precision="fp8"``: from master weights to the fp8 copies that the core multiplies by."""

from collections.abc import Callable

import torch
from torch import Tensor

from evenmoe._experts import fp8_copies
from evenmoe._experts.fp8_copies import FORMAT, Copy
from evenmoe._experts.request import Projection, Request
from evenmoe._quant.tensor import quantize
from evenmoe._torch.argument_types import check_precision
from evenmoe._torch.library import error_message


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


def for_forward(request: Request, pre_activation: Tensor | None) -> Request:
    if request.options.precision is None:
        return request
    return with_copies(request, lambda masters: fp8_copies.for_forward(masters, pre_activation))


def for_backward(request: Request, pre_activation: Tensor) -> Request:
    if request.options.precision is None:
        return request
    return with_copies(request, lambda masters: fp8_copies.for_backward(masters, pre_activation), 1)


def with_copies(
    request: Request, kept: Callable[[Tensor], Copy | None] = lambda _: None, axis: int = 2
) -> Request:
    """Where none is kept, a temporary one that is contiguous along the axis."""

    def copied(projection: Projection) -> Projection:
        copy = kept(projection.weights) or quantize(projection.weights, FORMAT, axis=axis)
        return projection._replace(weights=copy.data, scales=copy.scales, format=FORMAT)

    return request._replace(gate_up=copied(request.gate_up), down=copied(request.down))
