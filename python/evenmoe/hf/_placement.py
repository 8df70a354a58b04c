"""Finds the module of a transformers model that each quantised matrix of a checkpoint is for."""

import copy
import math
import re
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from evenmoe._checkpoint import EXPERT, Header, Scheme, Stack, find_stack, quantized_matrices, shown
from evenmoe.hf import _llama4
from evenmoe.hf._files import Files
from evenmoe.hf._interface import experts_modules, matrix_names
from evenmoe.hf._stacks import PackedExperts, PackedLinear

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.\w+\.weight$)")
# Quantisers save experts one by one, even where transformers expects them stacked.
_UNSTACKED = re.compile(r"(.*)\.\d+\.(gate|up|down)_proj\.weight")
# Those of a quantised attention cache. Ours is not quantised, so they are only saved again.
_CACHE_SCALES = re.compile(r".*\.[qkv]_(scale|bias|zero_point)")
_HIDDEN = "read_by_evenmoe"


class _Place(NamedTuple):
    key: str  # The parameter's.
    part: int = 0
    parts: int = 1
    change: str = ""  # What transformers would do to it, besides stacking it.


class _Hide(WeightRenaming):  # type: ignore[misc]
    """It never counts as used, so the model does not keep it for saving."""

    def __init__(self, names: set[str]) -> None:
        super().__init__(_HIDDEN, _HIDDEN)
        self._names = names

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return _HIDDEN if source_key in self._names else source_key, None


class Placement:
    """Checks the headers against a model on the meta device, and converts its modules."""

    def __init__(
        self,
        model: Any,
        conversions: list[Any],
        files: Files,
        headers: dict[str, Header],
        scheme: Scheme,
    ) -> None:
        self._model, self._files, self._headers, self._scheme = model, files, headers, scheme
        matrices = quantized_matrices(files, headers)
        if any(".experts." in matrix for matrix in matrices):
            _llama4.install(model, _llama4.stand_ins(files.operation, model))
        self._state, self._modules = model.state_dict(), dict(model.named_modules())
        self._experts = experts_modules(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        # Copies, since the model would undo on saving those that it has seen used.
        self._converters = [copy.copy(c) for c in conversions if isinstance(c, WeightConverter)]
        self._stacks: list[tuple[Any, str, Stack]] = []
        self._taken: set[str] = set()
        sources: dict[str, list[str]] = {}
        owners = set()
        for matrix, data in matrices.items():
            if (place := self._checked_place(matrix, data)) is not None:
                is_dense = place.key.rpartition(".")[0] not in self._experts
                names = sources.setdefault(place.key, [""] * place.parts)
                names[place.part] = matrix if is_dense else _NUMBER.sub(EXPERT, matrix)
                owners.add(matrix.rpartition(".")[0])
        for key, names in sources.items():
            self._adopt(key, names)
        for path, module in self._experts.items():
            if isinstance(module, PackedExperts) and module.is_transposed:
                if len(module._stacks) == 1:
                    rule, got = "have both matrices quantised, or neither", min(module._stacks)
                    raise ValueError(files.message(path, rule, f"only {got}"))
                module.is_transposed = False
        others = [name for name in headers if name not in self._taken]
        others = [name for name in others if self._place(name).key not in self._state]
        readable = (name for name in others if not isinstance(headers[name].dtype, str))
        self._cache_scales = set(filter(_CACHE_SCALES.fullmatch, readable))
        for name in others:
            if name.rpartition(".")[0] in owners and name not in self._cache_scales:
                rule = f"have a place for {shown(name)}"
                raise ValueError(files.message("config.json", rule, f"{scheme.method} without it"))

    def hidden(self) -> Any:
        """A conversion that keeps transformers from loading, or warning of, what ``fill`` reads."""
        known = self._model._keys_to_ignore_on_load_unexpected or ()
        self._model._keys_to_ignore_on_load_unexpected = {*known, _HIDDEN}
        return _Hide(self._taken | self._cache_scales)

    def fill(self) -> dict[str, Tensor]:
        """Reads the matrices to their modules' devices, and returns the cache's scales."""
        devices = [module._vacate(name) for module, name, _ in self._stacks]
        for (module, name, stack), device in zip(self._stacks, devices, strict=True):
            module._fill(name, *stack.read(self._files, range(stack.shape[0]), device))
            if isinstance(module, PackedExperts):
                used = (each.encoding for each in module._stacks.values())
                module.quantize_activations = self._scheme.rounds(used)
        self._mend_names()
        return {self._renamed(name): self._files.tensor(name) for name in self._cache_scales}

    def _mend_names(self) -> None:
        """transformers would save Kimi K2.5's "layers" as "blocks", like its vision model's."""
        conversions, name = self._model._weight_conversions, min(self._taken, default="")
        undo = [c.reverse_transform() for c in conversions[::-1] if isinstance(c, WeightRenaming)]
        saved = rename_source_key(name, [*self._renamings, *undo], [])[0]
        right, wrong = (
            re.split(r"(?<=\.)\d", each)[0].replace(".", r"\.") for each in (name, saved)
        )
        if right != wrong:
            conversions.insert(0, WeightRenaming(right, wrong))

    def _renamed(self, name: str) -> str:
        """As ``save_pretrained`` takes it: it undoes the renamings."""
        renamed: str = rename_source_key(name, self._renamings, [])[0]
        prefix = f"{self._model.base_model_prefix}."
        if self._model.base_model is self._model:
            return renamed.removeprefix(prefix)
        return renamed if renamed.partition(".")[0] in self._modules else prefix + renamed

    def _place(self, name: str) -> _Place:
        renamed = rename_source_key(name, self._renamings, [])[0]
        prefix = self._model.base_model_prefix
        key, pattern = rename_source_key(renamed, [], self._converters, prefix, self._state)
        if key not in self._state and name in self._state:
            return _Place(name)
        if pattern is not None and key in self._state:
            converter = next(each for each in self._converters if pattern in each.source_patterns)
            harmless = (MergeModulelist, 0), (Concatenate, self._state[key].dim() - 2)
            steps = ((type(step), getattr(step, "dim", None)) for step in converter.operations)
            change = next((step[0].__name__ for step in steps if step not in harmless), "")
            patterns = converter.source_patterns
            return _Place(key, patterns.index(pattern), len(patterns), change)
        if (match := _UNSTACKED.fullmatch(self._renamed(name))) and match[1] in self._experts:
            module = self._experts[match[1]]
            if match[2] != "down" and module.has_gate:
                return _Place(f"{match[1]}.gate_up_proj", int(match[2] == "up"), 2)
            return _Place(f"{match[1]}.{match[2]}_proj")
        return _Place(key)

    def _checked_place(self, matrix: str, data: str) -> _Place | None:
        """None for a part that the model leaves out, such as a layer that drafts tokens."""
        place = self._place(matrix)
        path, _, name = (
            place.key if place.key in self._state else self._renamed(matrix)
        ).rpartition(".")
        while path not in self._modules:
            path = path.rpartition(".")[0]
        module = self._modules[path]
        kind = type(module).__name__
        if place.key not in self._state:
            if not any(each.dim() > 1 for each in module.parameters(recurse=False)):
                return None
            obstacle = f"one for a {kind}, which has no place for it"
        elif place.change:
            obstacle = f"one that transformers would pass through {place.change}"
        elif place.key in (tied := self._model.all_tied_weights_keys) or place.key in tied.values():
            obstacle = "one that is tied to another"
        elif path in self._experts and name in matrix_names(module):
            is_apart = not module.is_concatenated and place.parts > 1
            if not is_apart and (_NUMBER.search(matrix) or not module.is_transposed):
                return place
            obstacle = f"one for a {kind}, which transposes or interleaves it"
        elif type(module) is nn.Linear or _is_grouped(module):
            return place
        else:
            obstacle = f"one for a {kind}"
        rule = "be unquantised, or an nn.Linear's or experts' matrix as it is saved"
        raise ValueError(self._files.message(data, rule, obstacle))

    def _adopt(self, key: str, matrices: list[str]) -> None:
        if "" in matrices:
            rule, got = "be quantised in all its parts, or in none", f"only {max(matrices)}"
            raise ValueError(self._files.message(key, rule, got))
        path, _, name = key.rpartition(".")
        module = self._modules[path]
        plain = module._parameters.pop(name)
        slices = module.n_groups if _is_grouped(module) else 1
        if path in self._experts and module.is_transposed:
            plain = plain.mT
        experts = range(len(plain) if path in self._experts else 1)
        options: dict[str, Any] = {"biased": f"{path}.bias" in self._state, "slices": slices}
        stack = find_stack(self._files, self._scheme, matrices, plain.shape, experts, **options)
        if path not in self._experts:
            module.__class__, name = PackedLinear, "matrix"
            module.register_buffer("weight", plain.new_empty(0), persistent=False)
        elif not isinstance(module, PackedExperts):
            module.__class__ = PackedExperts._over(module.__class__)
        types = {name: field.types[0] for e in experts for _, field, name in stack.tensors(e)}
        size = sum(math.prod(self._headers[n].shape) * each.itemsize for n, each in types.items())
        names = tuple(tuple(map(self._renamed, part)) for part in stack.names)
        module._adopt(name, stack._replace(names=names), size)
        self._stacks.append((module, name, stack))
        self._taken |= types.keys()


def _is_grouped(module: Any) -> bool:
    """transformers' block-diagonal layers have no base class, and it too goes by their name."""
    return isinstance(module, nn.Linear) and "GroupedLinear" in type(module).__name__
