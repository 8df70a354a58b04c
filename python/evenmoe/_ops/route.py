"""The router's choice of experts."""

from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._ops.differentiable import define_differentiable, new_like
from evenmoe._torch.argument_types import check_optional, check_types
from evenmoe._torch.autograd import refuse_tangents, wants_gradient
from evenmoe._torch.library import check_type, define, error_message, is_plain_eager, stream_of
from evenmoe._torch.limits import MAX_EXPERTS, MAX_ROWS, check_limit


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Picks each token's ``top_k`` best experts from a router's logits, best first.

    Scores are computed in fp32. Ties go to the lower expert and NaN outranks every number, so a
    token's picks are always distinct. The weights are differentiable in the logits; the choice,
    and so the bias, has no gradient.

    A score that is NaN has a weight of 0 and no gradient, so a row of padding gets zeros. Under
    softmax that is every score of a row that holds NaN or +inf, or only -inf; under sqrtsoftplus,
    that of a logit of +inf too. Among finite logits, -inf masks one expert.

    Args:
        logits: ``[T, E]``, float32, float16 or bfloat16.
        top_k: The number of experts that each token picks.
        scoring: "softmax" over all experts, "sigmoid", or "sqrtsoftplus" (DeepSeek-V4's).
        renormalize: Whether to divide a token's weights by their sum.
        bias: ``[E]``, added to the scores to steer the choice. The weights do not include it.
        groups: Splits the experts into this many equal, consecutive groups, at most 256.
        top_groups: How many of the best groups a token may pick from.
        group_score: Rates a group by the sum of its two best scores ("top2", as DeepSeek-V3 does),
            or by its best ("max", as DeepSeek-V2 does).
        scale: Multiplies the weights last.

    Returns:
        The weights (float32) and the experts' ids (int32), both ``[T, top_k]``.
    """
    check_type("route", "logits", logits, Tensor)
    check_type("route", "top_k", top_k, int)
    if bias is not None and wants_gradient(bias):
        bias = bias.detach()
    settings = scoring, renormalize, groups, top_groups, scale, group_score
    training = wants_gradient(logits)
    if not training and is_plain_eager(logits):
        weights, ids = new_picks(logits, bias, top_k)
        if _core.try_route((logits, bias, weights, ids), settings, stream_of(logits)):
            return weights, ids
    refuse_tangents("route", logits)
    check_optional("route", Tensor, bias=bias)
    check_types("route", str, scoring=scoring, group_score=group_score)
    check_types("route", bool, renormalize=renormalize)
    check_types("route", int, top_k=top_k, groups=groups, top_groups=top_groups)
    check_types("route", float, scale=scale)
    weights, ids = (_training_op if training else _op)(logits, bias, top_k, *settings)
    return weights, ids


def new_picks(
    logits: Tensor, _bias: Tensor | None, top_k: int, *_: object
) -> tuple[Tensor, Tensor]:
    if logits.dim() != 2:
        raise ValueError(error_message("route", "logits", "have shape [T, E]", list(logits.shape)))
    tokens, experts = logits.shape
    check_limit("route", "the number of tokens in logits", tokens, MAX_ROWS)
    check_limit("route", "the number of experts in logits", experts, MAX_EXPERTS, 1)
    if not 1 <= top_k <= experts:
        raise ValueError(error_message("route", "top_k", f"be from 1 to {experts}", top_k))
    shape = tokens, int(top_k)
    weights = logits.new_empty(shape, dtype=torch.float32)
    return weights, logits.new_empty(shape, dtype=torch.int32)


def _kernel(
    logits: Tensor, bias: Tensor | None, top_k: int, *settings: Any
) -> tuple[Tensor, Tensor]:
    weights, ids = new_picks(logits, bias, top_k)
    _core.route((logits, bias, weights, ids), settings, stream_of(logits))
    return weights, ids


def _backward_kernel(logits: Tensor, ids: Tensor, grad: Tensor, *settings: Any) -> Tensor:
    result = new_like(logits)
    _core.route_backward((logits, ids, grad, result), settings, stream_of(logits))
    return result


_SETTINGS = (
    "str scoring, bool renormalize, int groups, int top_groups, float scale, str group_score"
)
_op, _training_op = define_differentiable(
    f"route(Tensor logits, Tensor? bias, int top_k, {_SETTINGS}) -> (Tensor, Tensor)",
    _kernel,
    new_picks,
    lambda inputs, output: ((inputs[0], output[1]), inputs[3:]),
    define(
        f"route_backward(Tensor logits, Tensor ids, Tensor grad, {_SETTINGS}) -> Tensor",
        _backward_kernel,
        new_like,
    ),
)
