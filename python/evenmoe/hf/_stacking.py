"""transformers' steps between a checkpoint's single fp8 experts and a module's stacks of them."""

from typing import Any

import torch
from transformers.core_model_loading import Concatenate, MergeModulelist, SplitModulelist


def for_loading(chain: list[Any]) -> list[Any]:
    """Copies the gates and the ups straight to their place.

    transformers stacks each kind first. Stacks below 32 MB come from malloc's heap, where they
    leave holes between the results: a third of the model's size.
    """
    steps = [(type(step), getattr(step, "dim", None)) for step in chain]
    return [_Wait(0), _Join(1)] if steps == [(MergeModulelist, 0), (Concatenate, 1)] else chain


def for_saving(chain: list[Any]) -> list[Any]:
    """``save_pretrained`` runs the steps backwards."""
    kinds = {MergeModulelist: Stack, _Wait: Stack, _Join: Concatenate}
    return [kinds[type(step)](step.dim) if type(step) in kinds else step for step in chain]


class _Wait(MergeModulelist):  # type: ignore[misc]
    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Any]:
        return input_dict


class _Join(Concatenate):  # type: ignore[misc]
    def convert(self, input_dict: dict[str, Any], **named: Any) -> Any:
        parts = [input_dict[name] for name in named["source_patterns"] if name in input_dict]
        kinds = {(len(part), each.shape) for part in parts for each in part}
        if len(kinds) > 1 or parts[0][0].dim() != 2:
            return super().convert(MergeModulelist().convert(input_dict, **named), **named)
        joined = torch.stack([each for expert in zip(*parts, strict=True) for each in expert])
        shape = len(parts[0]), -1, joined.shape[-1]
        return {self.get_target_pattern(named["target_patterns"]): joined.view(shape)}


class Stack(MergeModulelist):  # type: ignore[misc]
    @property
    def reverse_op(self) -> "_Unstack":
        return _Unstack(self.dim)


class _Unstack(SplitModulelist):  # type: ignore[misc]
    """transformers' own drops every axis of length 1, such as that of a single row of scales."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **named: Any) -> dict[str, Any]:
        first = next(iter(input_dict.values()))
        shape = (first[0] if isinstance(first, list) else first).select(self.dim, 0).shape
        pieces = super().convert(input_dict, *args, **named)
        return {name: piece.view(shape) for name, piece in pieces.items()}
