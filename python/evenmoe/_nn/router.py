"""A layer's routing by a hash table, and how evenly its router spreads the tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe._ops.route import route
from evenmoe._torch.library import check_type, error_message


def checked_token_ids(token_ids: Tensor | None, x: Tensor) -> Tensor:
    """[T], for a layer with a hash table."""
    check_type("MoE", "token_ids", token_ids, Tensor)
    assert token_ids is not None
    if token_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(error_message("MoE", "token_ids", "be int32 or int64", token_ids.dtype))
    if token_ids.shape != x.shape[:-1]:
        rule = f"have shape {list(x.shape[:-1])}, an id for each token of x"
        raise ValueError(error_message("MoE", "token_ids", rule, list(token_ids.shape)))
    if token_ids.device != x.device:
        rule = f"be on {x.device} like x"
        raise ValueError(error_message("MoE", "token_ids", rule, token_ids.device))
    return token_ids.flatten()


def route_by_table(
    logits: Tensor, table: Tensor, token_ids: Tensor, settings: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, weights and ids. The table picks, and ``route`` only weighs and orders.

    An id outside the table makes its token padding: on a GPU, indexing with it would end the
    process, and checking it would wait.
    """
    known = token_ids.clamp(0, len(table) - 1)
    logits = logits.masked_fill((known != token_ids)[:, None], torch.nan)
    picks = table.index_select(0, known)
    weights, order = route(logits.gather(1, picks), picks.shape[1], **settings)
    return logits, weights, picks.gather(1, order.long()).int()


class Load(NamedTuple):
    """The load-balancing loss, a float32 scalar, and each expert's number of picks, in int64."""

    loss: Tensor
    counts: Tensor


def _log_scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "sqrtsoftplus":
        tail = -20  # Below it, softplus is exp.
        bounded = torch.nn.functional.softplus(logits.clamp(min=tail)).log()
        return torch.where(logits < tail, logits, bounded) / 2
    return logits if scoring == "softmax" else torch.nn.functional.logsigmoid(logits)


def load_of(logits: Tensor, ids: Tensor, scoring: str) -> Load:
    """The loss is E times the sum over the experts of picks a token times mean probability.

    A token without probabilities, whose logits hold NaN for instance, counts as no token.
    """
    experts = logits.shape[1]
    peaks = logits.detach().amax(1, keepdim=True)
    live = peaks > -torch.inf if scoring == "sigmoid" else peaks.isfinite()
    picks = ids.flatten().long()
    # bincount would wait for the GPU, to learn its length.
    counts = picks.new_zeros(experts).scatter_add(0, picks, live.expand_as(ids).flatten().long())
    logits = torch.where(live, logits.float(), 0)
    share = 1 / live.sum().clamp(min=1).float()
    # The scores over their sum, in a form that cannot divide by zero.
    probabilities = (_log_scores(logits, scoring).softmax(1) * live).sum(0)
    return Load(experts * (counts * share * probabilities * share).sum(), counts)
