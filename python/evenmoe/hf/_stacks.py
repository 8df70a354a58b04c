"""A transformers model's modules that hold matrices of any encoding, and save them as they came."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from evenmoe import QuantizedTensor, ops
from evenmoe._checkpoint import Encoding, Field, Stack
from evenmoe._nn import PackedModule
from evenmoe.hf import _interface

RECORDS = Encoding, Field, Stack  # What their pickles hold.
_PARTS = ("data", "scales", "zeros", "global_scales", "input_scales")


class StackModule(PackedModule):
    _stacks: dict[str, Stack]

    def _adopt(self, name: str, stack: Stack, size: int) -> None:
        """transformers counts this buffer in its device map, and moves it, but never reads it."""
        vars(self).update(_is_hf_initialized=True, _packed={})
        vars(self).setdefault("_stacks", {})[name] = stack
        room = torch.empty(size, dtype=torch.uint8, device="meta")
        self.register_buffer(f"{name}_room", room, persistent=False)

    def _vacate(self, name: str) -> torch.device:
        device: torch.device = getattr(self, f"{name}_room").device
        delattr(self, f"{name}_room")
        return device

    def _fill(self, name: str, matrices: QuantizedTensor, scalars: Tensor) -> None:
        self._hold(name, matrices)
        if scalars.numel():  # As integers, which ``to`` does not cast.
            self.register_buffer(f"{name}_scalars", scalars.view(torch.int32).to(matrices.device))

    def _as_saved(self, state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """Takes its entries out of a state, which has all ranks' experts if they are split."""
        saved: dict[str, Tensor] = {}
        for name, stack in self._stacks.items():
            keys = {part: f"{prefix}{name}_{part}" for part in _PARTS}
            held = {part: state.pop(key) for part, key in keys.items() if key in state}
            none = torch.empty(stack.shape[0], len(stack.names), 0, device="cpu")
            scalars = state.pop(f"{prefix}{name}_scalars", none)
            saved |= stack.write(held, scalars.view(torch.float32))
        return saved


class PackedExperts(StackModule):
    """Comes before the model's own class, whose gate and flags it therefore keeps."""

    is_transposed: bool
    quantize_activations: bool

    @staticmethod
    @functools.cache
    def _over(original: type) -> type:
        flags = {name: value for name, value in vars(original).items() if value is True}
        return type(original.__name__, (PackedExperts, original), flags)

    @classmethod
    def _blank(cls, original: type) -> Any:
        return object.__new__(cls._over(original))

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class has no name to be imported by."""
        return PackedExperts._blank, (type(self).__bases__[1],), self.__getstate__()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """No other implementation can read these weights."""
        return _interface.forward(self, hidden_states, top_k_index, top_k_weights)


class PackedLinear(StackModule, nn.Linear):
    """``matrix`` is a stack of one or, for a block-diagonal layer, of its blocks.

    ``weight`` is empty. Models and peft ask it for a type and a device, and any other use fails.
    """

    def forward(self, input: Tensor) -> Tensor:
        matrix: QuantizedTensor = self.matrix
        count, outputs, inputs = matrix.shape
        rows = input.reshape(-1, count, inputs).transpose(0, 1)
        ends = torch.arange(1, count + 1, dtype=torch.int32, device=rows.device) * rows.shape[1]
        y = ops.grouped_mm(rows.flatten(0, 1), matrix.transpose(1, 2), ends)
        y = y.view(count, rows.shape[1], outputs).transpose(0, 1).flatten(1)
        y = y if self.bias is None else y + self.bias.to(y.dtype)
        return y.reshape(*input.shape[:-1], outputs)
