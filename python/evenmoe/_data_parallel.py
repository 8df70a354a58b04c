"""Lets DistributedDataParallel and FSDP2 work around experts that are split across ranks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from evenmoe import comm
from evenmoe._library import check_type, complaint
from evenmoe._moe import MoE

_averaged: Any = WeakIdKeyDictionary()


def exclude_experts(model: nn.Module, group: Any = None) -> set[nn.Parameter]:
    """Prepares a model with split experts for DistributedDataParallel or ``fully_shard``.

    It finds split ``MoE`` layers, and the modules that ``hf.parallelize`` has split.
    DistributedDataParallel will leave the experts alone, quantised or not. Their gradients, which
    are sums over all ranks' tokens, are divided by the number of ranks from now on, like those that
    the wrappers average. Call it once the parameters are in place; repeating it changes nothing.

    Args:
        model: The module that will be wrapped.
        group: The wrapper's process group, or None for the default one. The layers must be split
            over all its ranks.

    Returns:
        The experts' parameters, for ``fully_shard``'s ``ignored_params``.
    """
    check_type("exclude_experts", "model", model, nn.Module)
    ranks = comm._team_of(group, "exclude_experts").size
    found: dict[str, Tensor | None] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        split, names = _split_of(layer)
        if names and split != ranks:
            rule = f"be split over the group's {ranks} ranks"
            raise ValueError(complaint("exclude_experts", path or "model", rule, split))
        # One that is None now may come with a move, which changes a quantised tensor's layout.
        found |= {f"{path}.{name}": getattr(layer, name) for name in names}
    parameters = {tensor for tensor in found.values() if isinstance(tensor, nn.Parameter)}
    for parameter in parameters:
        _average(parameter, ranks)
    # DistributedDataParallel spells the root's own parameters both with a leading dot and without.
    ignored = {*found, *(name.removeprefix(".") for name in found)}
    ignored.update(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    vars(model)["_ddp_params_and_buffers_to_ignore"] = sorted(ignored)
    return parameters


def _split_of(layer: Any) -> tuple[int, Sequence[str]]:
    """The ranks that a module is split over, and the names of its per-expert tensors."""
    if isinstance(layer, MoE) and layer._buffer is not None:
        return layer.router.out_features // len(layer.local_experts), layer._expert_tensors()
    split: tuple[int, Sequence[str]] = vars(layer).get("_evenmoe_split", (1, ()))
    return split


def _average(parameter: nn.Parameter, ranks: int) -> None:
    def divide(gradient: Tensor) -> Tensor:
        return gradient / ranks

    if parameter not in _averaged:
        trained = parameter.requires_grad  # A frozen one takes no hook, but may thaw later.
        hook = parameter.requires_grad_().register_hook(divide)
        _averaged[parameter] = hook.id
        parameter.requires_grad_(trained)
