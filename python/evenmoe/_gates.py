"""Recognises the gate of a transformers experts module by what it computes.

A config's ``hidden_act`` can be wrong and any model may override ``_apply_gate``, so names are
only hints: a candidate is accepted if it matches the module's own code on a grid of inputs.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evenmoe import _reference
from evenmoe._activation import Activation

_KINDS = ("silu", "gelu", "gelu_tanh", "relu2", "identity")
_QUICK_GELU_ALPHA = 1.702
# Far below the 5e-4 between GELU and its approximation, and above constants cut to ten digits.
_TOLERANCE = 1e-8


def gate_of(module: Any) -> Callable[[Tensor], Tensor]:
    return module._apply_gate if module.has_gate else module.act_fn  # type: ignore[no-any-return]


def numbers(module: Any) -> tuple[tuple[str, float], ...]:
    """The attributes that the gate may read as constants."""
    return tuple(item for item in vars(module).items() if type(item[1]) in (int, float))


def code(module: Any) -> tuple[int, ...]:
    """Changes when the gate or its activation is replaced."""
    own = vars(module)
    act_fn = module._modules.get("act_fn", own.get("act_fn"))
    return id(own.get("_apply_gate", type(module)._apply_gate)), id(act_fn)


def recognize(module: Any) -> Activation | None:
    """The Activation that equals the module's gate, if there is one."""
    act_fn = getattr(module, "act_fn", None)
    if isinstance(act_fn, torch.nn.Module) and act_fn.state_dict():
        return None  # What has parameters can change after it was probed.
    probe = _probe(module)
    try:
        with torch.no_grad():
            observed = gate_of(module)(probe.clone())
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None  # It needs its real width, type or device.
    for candidate in _candidates(module):
        expected = _reference.activate(probe, candidate)
        if observed.shape == expected.shape and torch.allclose(
            observed.double(), expected, rtol=_TOLERANCE, atol=_TOLERANCE
        ):
            return candidate
    return None


def _probe(module: Any) -> Tensor:
    """Every pair of a gate and an up value, from tiny ones to those beyond any clamp."""
    sizes = torch.logspace(-2, 6, 40, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    if not module.has_gate:
        return up.clone()
    if module.is_concatenated:
        return torch.cat([gate, up], dim=1)
    return torch.stack([gate, up], dim=2).flatten(1)


def _candidates(module: Any) -> list[Activation]:
    def hints(word: str) -> list[float]:
        return [float(v) for name, v in numbers(module) if word in name and 0 < v < math.inf]

    gated = bool(module.has_gate)
    curves = [(kind, 1.0) for kind in _KINDS]
    curves += [("silu", alpha) for alpha in (*hints("alpha"), _QUICK_GELU_ALPHA)]
    limits = [None, *hints("limit")]
    offsets = (0.0, 1.0) if gated else (0.0,)
    return [
        Activation(kind, gated, gated and not module.is_concatenated, alpha, limit, offset)
        for (kind, alpha), limit, offset in itertools.product(curves, limits, offsets)
    ]
