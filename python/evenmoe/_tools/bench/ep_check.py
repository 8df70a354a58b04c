"""Compares a layer that ran across ranks with float64."""

from typing import Any

import torch
from torch import Tensor

from evenmoe._tools import reference


class Expected:
    """The result for some tokens, and how far the one further rounding across ranks can move it.

    A rank sums its picks of a token, and rounds that sum s to x's type before it travels. This
    moves it by at most u * |s|, where u is half the type's epsilon. However a plan groups the
    picks, the |s| of all ranks add up to no more than the picks' own magnitudes. Where picks
    cancel, that is many times the result, so no limit relative to the result can cover it.
    """

    def __init__(self, x: Tensor, ids: Tensor, weights: Tensor, *others: Any, **named: Any) -> None:
        """Takes the arguments of ``experts``."""
        alone = x.repeat_interleave(ids.shape[1], 0), ids.reshape(-1, 1), weights.reshape(-1, 1)
        picks = reference.experts(*alone, *others, **named).unflatten(0, ids.shape)
        self._result = picks.sum(1)
        self._rounding = (torch.finfo(x.dtype).eps / 2 * picks.abs().sum(1)).nan_to_num(0, 0)

    def deviation(self, got: Tensor) -> reference.Deviation:
        """To be held to one device's tolerance. Its max is what that rounding cannot explain.

        The rms needs no allowance: on average the sums' squares add up to the result's square.
        """
        got = got.to(self._result.device).double()
        explained = (got - self._result).nan_to_num().clamp(-self._rounding, self._rounding)
        beyond, whole = (reference.deviation(y, self._result) for y in (got - explained, got))
        return reference.Deviation(beyond.max, whole.rms)
