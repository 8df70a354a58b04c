"""The logits of a layer's router, and how evenly they spread the tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def call_in_fp32(router: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False), _LinearInFp32():
        return router(x.float())


class _LinearInFp32(TorchFunctionMode):
    """Widens the router's weights while it is called, whatever wraps or hooks it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            args = [None if each is None else each.float() for each in args]
        return func(*args, **(kwargs or {}))


class Load(NamedTuple):
    """The load-balancing loss, a float32 scalar, and each expert's number of picks, in int64."""

    loss: Tensor
    counts: Tensor


def load_of(logits: Tensor, ids: Tensor, scoring: str) -> Load:
    """The loss is E times the sum over the experts of picks a token times mean probability.

    A token without probabilities, whose logits hold NaN for instance, counts as no token.
    """
    experts, softmax = logits.shape[1], scoring == "softmax"
    peaks = logits.detach().amax(1, keepdim=True)
    live = peaks.isfinite() if softmax else peaks > -torch.inf
    picks = ids.flatten().long()
    # bincount would wait for the GPU, to learn its length.
    counts = picks.new_zeros(experts).scatter_add(0, picks, live.expand_as(ids).flatten().long())
    logits = torch.where(live, logits.float(), 0)
    # Sigmoid scores over their sum, in a form that cannot divide by zero.
    scores = logits if softmax else torch.nn.functional.logsigmoid(logits)
    share = 1 / live.sum().clamp(min=1).float()
    probabilities = (scores.softmax(1) * live).sum(0)
    return Load(experts * (counts * share * probabilities * share).sum(), counts)
