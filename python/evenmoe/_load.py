"""How evenly a router spreads its tokens."""

from typing import NamedTuple

import torch
from torch import Tensor


class Load(NamedTuple):
    """The load-balancing loss, a float32 scalar, and each expert's number of picks, in int64."""

    loss: Tensor
    counts: Tensor


def load_of(logits: Tensor, ids: Tensor, scoring: str) -> Load:
    """The loss is E times the sum over the experts of picks a token times mean probability."""
    tokens, experts = logits.shape
    picks = ids.flatten().long()
    # bincount would wait for the GPU, to learn its length.
    counts = picks.new_zeros(experts).scatter_add(0, picks, torch.ones_like(picks))
    # Sigmoid scores over their sum, in a form that cannot divide by zero.
    scores = (
        logits.float() if scoring == "softmax" else torch.nn.functional.logsigmoid(logits.float())
    )
    share = 1 / max(tokens, 1)
    return Load(experts * (counts * share * scores.softmax(1).sum(0) * share).sum(), counts)
