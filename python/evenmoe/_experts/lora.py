"""Low-rank adapters, from a caller's pairs to the factors that the core takes."""

import math
from typing import Any

import torch
from torch import Tensor

from evenmoe._experts.request import Projection, Request
from evenmoe._quant.formats import FLOATS
from evenmoe._sharding import own_weights
from evenmoe._torch.argument_types import check_types
from evenmoe._torch.library import check_type, error_message

Pair = tuple[Tensor, Tensor]


def with_adapters(
    request: Request, gate_up: Pair | None, down: Pair | None, scale: float, buffer: Any
) -> Request:
    check_types("experts", float, lora_scale=scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(error_message("experts", "lora_scale", "be finite", scale))
    settings = scale, request.x.dtype, buffer
    return request._replace(
        gate_up=_adapted(request.gate_up, "gate_up_lora", gate_up, *settings),
        down=_adapted(request.down, "down_lora", down, *settings),
    )


def _adapted(
    projection: Projection,
    argument: str,
    pair: object,
    scale: float,
    dtype: torch.dtype,
    buffer: Any,
) -> Projection:
    if pair is None:
        return projection
    a, b = _own_factors(argument, pair, buffer)
    b = b if scale == 1 else b * scale  # Before it is rounded.
    return projection._replace(lora_a=a.to(dtype).contiguous(), lora_b=b.to(dtype).contiguous())


def _own_factors(argument: str, pair: object, buffer: Any) -> list[Tensor]:
    if not isinstance(pair, (tuple, list)):
        raise TypeError(error_message("experts", argument, "be a pair (a, b)", type(pair).__name__))
    if len(pair) != 2:
        raise ValueError(error_message("experts", argument, "be a pair (a, b)", len(pair)))
    factors = []
    for name, factor in zip((f"a of {argument}", f"b of {argument}"), pair, strict=True):
        check_type("experts", name, factor, Tensor)
        if factor.dtype not in FLOATS:
            rule = "be float32, float16 or bfloat16"
            raise TypeError(error_message("experts", name, rule, factor.dtype))
        factors.append(factor if buffer is None else own_weights(name, factor, buffer))
    return factors
