"""One projection's weights, held once and at addresses that never change.

Captured graphs keep those addresses, and sleep mode and weight updates find the memory through the
engine's parameters. Where the kernels can read those as they are loaded, they do. Otherwise the
parameters become views of one arena, which holds the engine's layout while it loads and the
kernels' afterwards. The elements' parameter is then the whole arena, and the others are empty.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor, nn

from evenmoe._checkpoint.encodings import SCALARS
from evenmoe._checkpoint.stack import Stack
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._serving import parameters
from evenmoe._serving.checks import refusal

_ALIGNMENT = 512  # Bytes, as from PyTorch's allocator.


class Projection:
    """Takes over the parameters that start with ``prefix``, before the engine loads them."""

    weights: Tensor | QuantizedTensor

    def __init__(
        self,
        switch: str,
        name: str,
        module: nn.Module,
        prefix: str,
        shape: tuple[int, int, int],
        parts: int,
    ) -> None:
        self._label = f"{name}.{prefix}"
        found = {
            key.removeprefix(prefix): parameter.data
            for key, parameter in module.named_parameters(recurse=False)
            if key.startswith(prefix)
        }
        self._stack = stack = parameters.find_stack(found, shape, parts)
        names = ["weight"] if stack is None else parameters.names_in(stack)
        if stack is None and not _is_plain(found, shape):
            rule = f"hold {list(shape)} weights in a scheme that evenmoe reads"
            got = ", ".join(f"{key} {list(t.shape)} of {t.dtype}" for key, t in found.items())
            raise refusal(switch, f"{self._label}*", rule, got)
        self._names = [prefix + each for each in names]
        tensors = [found[each] for each in names]
        # What the parameters show while the engine loads them, and afterwards.
        self._loaded, self._packed = list(tensors), list(tensors)
        if tensors[0].is_meta:
            raise refusal(switch, f"{self._label}*", "be made on their device", "meta tensors")
        if stack is None:
            self.weights = tensors[0]
        elif _is_read_in_place(stack):
            data, scales = tensors
            group = stack.encoding.block[1] if stack.encoding.format == "fp8_block" else None
            self.weights = QuantizedTensor(data, scales, stack.encoding.format, group_size=group)
        else:
            self._move_to_arena(stack)
            self._show(module, self._loaded)

    @property
    def is_repacked(self) -> bool:
        return self._packed[0] is not self._loaded[0]

    def is_packed(self, module: nn.Module) -> bool:
        """Whether the parameters now show the kernels' layout."""
        return bool(getattr(module, self._names[0]).dim() == 1)

    def unpack(self, module: nn.Module) -> None:
        """Gives the engine its own layout back, with the same values."""
        if self.is_packed(module):
            stack, weights = cast(Stack, self._stack), cast(QuantizedTensor, self.weights)
            parameters.write(stack, weights, self._loaded)
        self._show(module, self._loaded)

    def pack(self, module: nn.Module, is_dummy: bool) -> None:
        """After each load, whether into these parameters or into new ones."""
        if self.is_packed(module):
            return  # Nothing was loaded since the last time.
        tensors = [getattr(module, name).data for name in self._names]
        for own, packed, tensor in zip(self._loaded, self._packed, tensors, strict=True):
            if packed is own:
                own.copy_(tensor)  # Nothing, if they are the same.
        if (stack := self._stack) is not None and self.is_repacked:
            for field, tensor in zip(stack.encoding.fields, tensors, strict=True):
                if is_dummy and field.role in SCALARS:
                    tensor.fill_(1)  # Random ones may be negative.
            fresh = _stored(parameters.read(self._label, stack, tensors))
            # A lone expert may come as views of the arena.
            fresh = [part.clone() for part in fresh] if stack.shape[0] == 1 else fresh
            for own, part in zip(_stored(self.weights), fresh, strict=True):
                own.copy_(part)
        self._show(module, self._packed)

    def _show(self, module: nn.Module, tensors: list[Tensor]) -> None:
        for name, tensor in zip(self._names, tensors, strict=True):
            getattr(module, name).data = tensor

    def _move_to_arena(self, stack: Stack) -> None:
        experts, ones = stack.shape[0], [torch.ones_like(each[:1]) for each in self._loaded]
        one = parameters.read(self._label, stack._replace(shape=(1, *stack.shape[1:])), ones)
        # Scalars stay outside, since a checkpoint may leave them at their defaults.
        moved = [i for i, field in enumerate(stack.encoding.fields) if field.role not in SCALARS]
        old = [self._loaded[index] for index in moved]
        packed = [part.expand(experts, *part.shape[1:]) for part in _stored(one)]
        size = max(_offsets(layout)[-1] for layout in (old, packed))
        arena = old[0].new_zeros(size, dtype=torch.uint8)
        for index, view in zip(moved, _views(arena, old), strict=True):
            self._loaded[index] = view.copy_(self._loaded[index])  # With any padding.
            # vLLM finds an empty one's place in the arena by its offset.
            self._packed[index] = view.view(-1)[:0] if index else arena
        views = iter(_views(arena, packed))
        stored = [None if part is None else next(views) for part in one._stored]
        self.weights = QuantizedTensor._from_stored(stored, one._spec)


def _is_plain(found: dict[str, Tensor], shape: tuple[int, int, int]) -> bool:
    if set(found) - {"bias", "weight_bias"} != {"weight"}:
        return False
    weight = found["weight"]
    return weight.shape == shape and weight.is_floating_point() and weight.itemsize > 1


def _is_read_in_place(stack: Stack) -> bool:
    format, block, fields = stack.encoding
    is_standard = len(fields) == 2 and not any(field.steps for field in fields)
    return is_standard and format not in ("int4", "mxfp4") and stack.held() == (format, block)


def _stored(weights: Tensor | QuantizedTensor) -> list[Tensor]:
    parts = [weights] if isinstance(weights, Tensor) else weights._stored
    return [part for part in parts if part is not None]


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    return [0, *accumulate(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)]


def _views(arena: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Of these tensors' types and shapes, one after another."""
    return [
        arena[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for offset, tensor in zip(_offsets(tensors), tensors, strict=False)
    ]
