"""The modules for gpt-oss's MXFP4 and DeepSeek-V3's fp8, whose state has the checkpoint's names."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import (
    ALL_FP8_EXPERTS_FUNCTIONS,
    FP8Experts,
    FP8Linear,
)
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from evenmoe import QuantizedTensor, ops
from evenmoe._checkpoint import GPT_OSS, Stack, check_tensor
from evenmoe._nn import PackedModule, sparing
from evenmoe._peft import watch_for_peft
from evenmoe.hf import _interface


class Mxfp4Experts(PackedModule, GptOssExperts):  # type: ignore[misc]
    """Its buffers have the checkpoint's names, and its matrices are [E, output, input]."""

    _DATA_SUFFIX = "_blocks"
    _MATRICES = ("gate_up_proj", "down_proj")

    @classmethod
    def _adopt(cls, module: Any) -> None:
        """Converts a GptOssExperts that has no memory yet."""
        module.__class__ = cls
        vars(module).update(_packed={}, is_transposed=False)
        for name in cls._MATRICES:
            stack = Stack(GPT_OSS, module._parameters.pop(name).mT.shape, ((),), stacked=True)
            shapes = map(stack.saved_shape, GPT_OSS.fields)
            for key, shape in zip(module._keys(name), shapes, strict=True):
                module.register_buffer(key, torch.empty(shape, dtype=torch.uint8, device="meta"))

    def forward(
        self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor
    ) -> Tensor:
        """No other implementation can read these weights."""
        return _interface.forward(self, hidden_states, router_indices, routing_weights)

    def _standard(self, name: str) -> tuple[Tensor, Tensor]:
        data, scales = super()._standard(name)
        return data.unflatten(-1, (scales.shape[-1], -1)), scales


class _FrozenFp8(nn.Module):
    """transformers makes fp8 elements and scales trainable parameters, which ``to`` would cast."""

    @classmethod
    def _adopt(cls, module: Any) -> None:
        """Converts one of transformers' modules that has no memory yet."""
        module.__class__ = cls
        for scales in [key for key in module._parameters if key.endswith("_scale_inv")]:
            data = scales.removesuffix("_scale_inv")
            module.register_buffer(data, module._parameters.pop(data).detach())
            module.register_buffer(scales, module._parameters.pop(scales).detach().float())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        fn = sparing(fn, self._buffers.values())
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **named: Any) -> None:
        """PyTorch would cast plain weights to elements, which the old scales then multiply."""
        for key in self._buffers:
            given = state_dict.get(prefix + key)
            if f"{key}_scale_inv" in self._buffers and isinstance(given, Tensor):
                types = [torch.float8_e4m3fn]
                check_tensor("load_state_dict", prefix + key, given, types, given.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **named)

    def __getstate__(self) -> dict[str, Any]:
        """The elements go as bytes, since pickle cannot restore a tensor of an fp8 type."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_buffers": _viewed(self._buffers, torch.float8_e4m3fn, torch.uint8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        watch_for_peft()  # Its wrapper may be in the same pickle.
        buffers = _viewed(state["_buffers"], torch.uint8, torch.float8_e4m3fn)
        super().__setstate__(state | {"_buffers": buffers})  # type: ignore[no-untyped-call]


def _viewed(buffers: dict[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Tensor]:
    return {key: each.view(new) if each.dtype == old else each for key, each in buffers.items()}


class Fp8Experts(_FrozenFp8, FP8Experts):  # type: ignore[misc]
    config: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """FP8Experts learns of its registry only when a model loads, not when one is unpickled."""
        name = self.config._experts_implementation
        run = ALL_FP8_EXPERTS_FUNCTIONS.get_interface(name, FP8Experts.forward)
        y: Tensor = run(self, hidden_states, top_k_index, top_k_weights)
        return y


class Fp8Linear(_FrozenFp8, FP8Linear):  # type: ignore[misc]
    """transformers' own needs a Triton kernel from the Hub, and passes no gradient."""

    weight: Tensor
    weight_scale_inv: Tensor
    bias: Tensor | None
    out_features: int
    compute_dtype = torch.float32  # That of peft's adapters, which it would otherwise cast to fp8.

    def forward(self, input: Tensor) -> Tensor:
        matrix = QuantizedTensor(
            self.weight[None], self.weight_scale_inv[None].float(), "fp8_block"
        )
        rows = input.reshape(-1, input.shape[-1])
        end = rows.new_full((1,), rows.shape[0], dtype=torch.int32)
        y = ops.grouped_mm(rows, matrix.transpose(1, 2), end)
        y = y.view(*input.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias.to(y.dtype)
