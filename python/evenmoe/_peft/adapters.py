"""A module's active adapters, from peft's wrappers to the arguments of ``experts``."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from evenmoe._peft.targets import Matrix
from evenmoe._sharding import own_part
from evenmoe._torch.library import error_message

_OFFERS = "_evenmoe_adapters"


class _Offer:
    def __init__(self, wrapper: Any, names: list[str], turned: bool) -> None:
        self.wrapper, self.names, self.turned, self.is_taken = wrapper, names, turned, False


@contextlib.contextmanager
def offered(wrapper: Any, names: list[str], matrix: Matrix) -> Iterator[None]:
    """Round a call of its module. Threads may call at once, so each adds its own offer."""
    module, offer = wrapper.get_base_layer(), _Offer(wrapper, names, matrix.turned)
    if not torch.compiler.is_compiling():
        vars(module).setdefault(_OFFERS, [])
    elif not hasattr(module, _OFFERS):  # PyTorch 2.11 cannot trace that.
        setattr(module, _OFFERS, [])
    offers = getattr(module, _OFFERS)
    offers.append(offer)
    try:
        yield
    finally:
        offers.remove(offer)
    if not offer.is_taken:
        rule = f"run on evenmoe, which applies the adapter of {wrapper.parameter_name}"
        got = "another forward or experts implementation"
        raise RuntimeError(error_message("peft", type(module).__name__, rule, got))


def lora_arguments(module: nn.Module, gate_up: str, down: str) -> dict[str, Any]:
    """The keywords of ``experts`` for the adapters on the module's matrices of these names."""
    offers: dict[str, _Offer] = {}
    for offer in tuple(module.__dict__.get(_OFFERS, ())):
        name = offer.wrapper.parameter_name
        # DataParallel's replicas share the list.
        if name in (gate_up, down) and offer.wrapper.get_base_layer() is module:
            offers["gate_up_lora" if name == gate_up else "down_lora"] = offer
            offer.is_taken = True
    if not offers:
        return {}
    scales = [offer.wrapper.scaling[name] for offer in offers.values() for name in offer.names]
    is_common = all(scale == scales[0] for scale in scales)
    arguments: dict[str, Any] = {"lora_scale": float(scales[0]) if is_common else 1.0}
    for keyword, offer in offers.items():
        a, b = _factors(offer, scaled=not is_common)
        name = offer.wrapper.parameter_name
        arguments[keyword] = own_part(module, name, a), own_part(module, name, b)
    return arguments


def _factors(offer: _Offer, scaled: bool) -> tuple[Tensor, Tensor]:
    """[E, r, in] and [E, out, r]. A sum of adapters is one adapter of all their ranks."""
    wrapper, firsts, seconds = offer.wrapper, [], []
    count = wrapper.num_experts
    for name in offer.names:
        a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
        a = a * wrapper.scaling[name] if scaled else a
        firsts.append(a.unflatten(0, (count, -1)))
        seconds.append(b.unflatten(1, (-1, count)).permute(2, 0, 1))
    if len(firsts) > 1:
        firsts, seconds = [torch.cat(firsts, dim=1)], [torch.cat(seconds, dim=2)]
    return (seconds[0].mT, firsts[0].mT) if offer.turned else (firsts[0], seconds[0])
