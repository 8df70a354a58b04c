import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._autograd import forward_only
from evenmoe._library import capsule, check_type, complaint, define, optional_capsule, stream_of


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Scores the logits in fp32 and picks each token's ``top_k`` best experts, best first.

    Ties go to the lower expert and NaN outranks every number, so the picks are always distinct.

    Args:
        logits: [T, E], float32, float16 or bfloat16.
        top_k: Picks a token.
        scoring: "softmax" over all experts, or "sigmoid".
        renormalize: Divide a token's weights by their sum.
        bias: [E], added to the scores to steer the choice; the weights do not include it.
        groups: Equal runs of experts, each rated by its two best scores summed.
        top_groups: How many of the best groups a token may pick from.
        scale: Multiplies the weights last.

    Returns:
        The weights (float32) and the ids (int32), both [T, top_k].
    """
    check_type("route", "logits", logits, Tensor)
    check_type("route", "top_k", top_k, int)
    weights, ids = forward_only(
        "route", _op, logits, bias, top_k, scoring, renormalize, groups, top_groups, scale
    )
    return weights, ids


def _allocate(
    logits: Tensor, _bias: Tensor | None, top_k: int, *_: object
) -> tuple[Tensor, Tensor]:
    if logits.dim() != 2:
        raise ValueError(complaint("route", "logits", "have shape [T, E]", list(logits.shape)))
    tokens, experts = logits.shape
    if not 1 <= top_k <= experts:
        raise ValueError(complaint("route", "top_k", f"be from 1 to {experts}", top_k))
    return (
        logits.new_empty((tokens, top_k), dtype=torch.float32),
        logits.new_empty((tokens, top_k), dtype=torch.int32),
    )


def _kernel(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    weights, ids = _allocate(logits, bias, top_k)
    _core.route(
        capsule(logits),
        optional_capsule(bias),
        capsule(weights),
        capsule(ids),
        scoring,
        renormalize,
        groups,
        top_groups,
        scale,
        stream_of(logits),
    )
    return weights, ids


_op = define(
    "route(Tensor logits, Tensor? bias, int top_k, str scoring, bool renormalize, int groups,"
    " int top_groups, float scale) -> (Tensor, Tensor)",
    _kernel,
    _allocate,
)
