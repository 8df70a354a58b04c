"""Recognises the gate of a transformers experts module by what it computes.

A config's ``hidden_act`` can be wrong and any model may override ``_apply_gate``, so names are
only hints: a candidate is accepted if it matches the module's own code on a grid of inputs. A gate
that can learn, or that somebody watches, is never fused.
"""

import itertools
import math
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _registry
from torch.overrides import TorchFunctionMode

from evenmoe import Activation
from evenmoe._nn import activate

_KINDS = ("silu", "gelu", "gelu_tanh", "relu2", "identity")
_QUICK_GELU_ALPHA = 1.702
# Far below the 5e-4 between GELU and its approximation, and above constants cut to ten digits.
_TOLERANCE = 1e-8
_CONSTANT_TYPES = frozenset((int, float, bool, str, type(None)))
_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")  # Their biases and scales start so too.
_PURE_PACKAGES = ("torch.nn.", "transformers")  # Whose activations do nothing but return a value.
_GLOBAL_HOOKS = (
    *(_registry._global_forward_hooks, _registry._global_forward_pre_hooks),
    *(_registry._global_backward_hooks, _registry._global_backward_pre_hooks),
)


def gate_of(module: Any) -> Callable[[Tensor], Tensor]:
    return module._apply_gate if module.has_gate else module.act_fn  # type: ignore[no-any-return]


def constants(module: Any) -> tuple[tuple[str, Any], ...]:
    """The attributes that a gate may read as constants. A function has none."""
    own = vars(module) if isinstance(module, nn.Module) else {}
    return tuple([item for item in own.items() if type(item[1]) in _CONSTANT_TYPES])


def act_fn_of(module: Any) -> Any:
    return module._modules.get("act_fn", module.__dict__.get("act_fn"))


def inner_constants(act_fn: Any) -> tuple[tuple[str, Any], ...]:
    """With those of its parts, under dotted names."""
    found = constants(act_fn)
    for owner, part in _parts(act_fn).items():
        found += tuple([(f"{owner}.{name}", value) for name, value in constants(part)])
    return found


def inner_constant(act_fn: Any, name: str) -> Any:
    owner, _, leaf = name.rpartition(".")
    return getattr(getattr(act_fn, owner, None) if owner else act_fn, leaf, None)


def _parts(act_fn: Any) -> dict[str, Any]:
    return act_fn._modules if isinstance(act_fn, nn.Module) else {}


def code(module: Any) -> tuple[Any, ...]:
    """The functions that the gate runs."""
    act_fn = act_fn_of(module)
    gate = module._apply_gate
    gate = gate.__func__ if isinstance(gate, MethodType) else gate
    if not isinstance(act_fn, nn.Module):
        return gate, act_fn
    return gate, type(act_fn).forward, *[type(part) for part in act_fn._modules.values()]


def why_called(module: Any) -> str | None:
    """What a kernel would bypass, even if the gate equals an Activation today. Dynamo traces it."""
    names = [*module._parameters, *module._buffers]
    for name, child in module._modules.items():
        if name == "parametrizations":
            names += child._modules.keys()
        elif name == "act_fn":
            if child is not None and (reason := _why_not_plain(child)):
                return f"its act_fn {reason}"
        elif name != "post_expert_norm" or not module.__dict__.get("has_post_expert_norm"):
            names.append(name)
    for name in names:
        if not name.startswith(_PROJECTIONS):
            return f"its gate may use {name}"
    return None


def _why_not_plain(act_fn: nn.Module) -> str | None:
    # transformers makes some activations of parts, such as a cap for the gate and one for the up.
    may_have_parts = type(act_fn).__module__.startswith("transformers")
    if "forward" in act_fn.__dict__ or (act_fn._modules and not may_have_parts):
        return "is wrapped or parametrised"
    for part in act_fn._modules.values():
        if part is None or part._modules:
            return "is wrapped or parametrised"
        if reason := _why_not_plain(part):
            return f"has a part that {reason}"
    if act_fn._parameters or act_fn._buffers:
        return "has parameters or buffers"
    if not type(act_fn).__module__.startswith(_PURE_PACKAGES):
        return f"is a {type(act_fn).__name__}, which is neither torch's nor transformers'"
    if act_fn._forward_hooks or act_fn._forward_pre_hooks:
        return "has forward hooks"
    if act_fn._backward_hooks or act_fn._backward_pre_hooks:
        return "has backward hooks"
    for hooks in _GLOBAL_HOOKS:
        for hook in hooks.values():
            # torch's own only count and track, and should measure what runs without them.
            if not getattr(hook, "__module__", "").startswith("torch."):
                return "has global module hooks"
    return None


class _InFloat64(TorchFunctionMode):
    """A gate that widens its input with ``float()`` would round the probe."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.double if func is Tensor.float else func)(*args, **(kwargs or {}))


def recognize(module: Any) -> Activation | None:
    """The Activation that equals the module's gate, if there is one."""
    probe = _probe(module)
    try:
        # It may have dropout.
        with torch.no_grad(), torch.random.fork_rng(devices=[]), _InFloat64():
            observed = gate_of(module)(probe.clone())
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None  # It needs its real width, type or device.
    for candidate in _candidates(module):
        expected = activate(probe, candidate)
        if observed.shape == expected.shape and torch.allclose(
            observed.double(), expected, rtol=_TOLERANCE, atol=_TOLERANCE
        ):
            return candidate
    return None


def agree(first: Any, second: Any) -> bool:
    """Whether two modules' gates give the same values, to the precision of fp32."""
    with torch.no_grad():
        one, other = (gate_of(module)(_probe(first)).float() for module in (first, second))
    return one.shape == other.shape and torch.allclose(one, other)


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
    known = constants(module) + inner_constants(act_fn_of(module))

    def hints(word: str) -> list[float]:
        named = [value for name, value in known if word in name]
        return [float(v) for v in named if type(v) in (int, float) and 0 < v < math.inf]

    gated = bool(module.has_gate)
    curves = [(kind, 1.0) for kind in _KINDS]
    curves += [("silu", alpha) for alpha in (*hints("alpha"), _QUICK_GELU_ALPHA)]
    limits = [None, *hints("limit")]
    offsets = (0.0, 1.0) if gated else (0.0,)
    layout = gated, gated and not module.is_concatenated
    candidates = [
        Activation(kind, *layout, alpha, limit, offset)
        for (kind, alpha), limit, offset in itertools.product(curves, limits, offsets)
    ]
    candidates += [Activation("silu_clamp", *layout, limit=limit) for limit in hints("limit")]
    caps = [*hints("cap"), *hints("beta")]
    return candidates + [
        Activation("situ", *layout, gate_cap=gate_cap, up_cap=up_cap)
        for gate_cap, up_cap in itertools.product(caps, [None, *caps] if gated else [None])
    ]
