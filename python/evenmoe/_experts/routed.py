"""``route`` and ``experts`` in one call, which saves a few tokens a launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._experts.call import experts
from evenmoe._experts.request import request_values
from evenmoe._ops.route import new_picks, route
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.library import is_plain_eager, stream_of


class Router(NamedTuple):
    """Arguments of ``route``, for a router whose logits alone rank the experts."""

    top_k: int
    scoring: str
    renormalize: bool


def routed_experts(
    x: Tensor,
    logits: Tensor,
    router: Router,
    gate_up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    **options: Any,
) -> Tensor:
    """Gives the bits of the two calls. ``options`` are keywords of ``experts``, as read below."""
    if is_plain_eager(x):
        weights, ids = new_picks(logits, None, router.top_k)
        parameters = gate_up, down, options["gate_up_bias"], options["down_bias"]
        precision = options["quantize_activations"], options["scale_format"], None
        keywords = options.get("kernel", "auto"), *precision, options["bitwise_invariance"]
        values = request_values(
            (x, ids, weights), parameters, options["activation"], keywords, None
        )
        settings = router.scoring, router.renormalize, 1, 1, 1.0, "top2"
        y = _core.try_routed_experts(
            values, logits, settings, torch.is_grad_enabled(), stream_of(x)
        )
        if y is not None:
            return y
    weights, ids = route(logits, **router._asdict())
    return experts(x, ids, weights, gate_up, down, **options)
