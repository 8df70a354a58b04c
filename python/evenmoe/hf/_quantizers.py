"""Loads a quantised checkpoint into a transformers model without expanding it.

transformers picks a quantizer by ``quant_method``, and "fp8" and "mxfp4" are taken. So the config
names one of ours while the model loads, and gets its own scheme back afterwards.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import Concatenate, MergeModulelist, SplitModulelist
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import get_module_from_name, should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from evenmoe._checkpoint import check_fp8, check_tensor, check_unambiguous
from evenmoe._sharding import ignore_buffers_in_ddp
from evenmoe._torch import error_message
from evenmoe.hf import _gates
from evenmoe.hf._files import Files
from evenmoe.hf._interface import FLAGS, experts_modules
from evenmoe.hf._packed import Fp8Experts, Fp8Linear, Mxfp4Experts

_OPERATION = Files.operation
_PACKED = (Fp8Experts, Fp8Linear, Mxfp4Experts)


def register() -> None:
    ignore_buffers_in_ddp(*_PACKED)
    for method, quantizer in (("fp8", Fp8Quantizer), ("mxfp4", Mxfp4Quantizer)):
        auto.register_quantization_config(f"evenmoe_{method}")(_Request)
        auto.register_quantizer(f"evenmoe_{method}")(quantizer)


def packed_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((path, module) for path, module in model.named_modules() if isinstance(module, _PACKED))


class _Request(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, quant_method: str, scheme: dict[str, Any]) -> None:
        self.quant_method, self.scheme = quant_method, scheme


class _Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True  # What is not quantised, and adapters.
    is_compileable = True

    def __init__(self, request: _Request, **options: Any) -> None:
        super().__init__(auto.AutoQuantizationConfig.from_dict(request.scheme), **options)
        self.quantization_config.dequantize = False

    def validate_environment(self, *_: object, **__: object) -> None:
        """Every device will do."""

    def is_serializable(self) -> bool:
        return True

    def param_needs_quantization(self, model: Any, name: str, **_: object) -> bool:
        """Exempts a tensor from transformers' check of shapes, which knows one grid of scales."""
        return isinstance(get_module_from_name(model, name)[0], _PACKED)

    def param_element_size(self, model: Any, name: str, tensor: torch.Tensor) -> int:
        return tensor.element_size()


class Mxfp4Quantizer(_Quantizer):
    def _process_model_before_weight_loading(self, model: Any, **_: object) -> None:
        skipped = self.quantization_config.modules_to_not_convert
        for path, module in model.named_modules():
            if isinstance(module, GptOssExperts) and should_convert_module(path, skipped):
                Mxfp4Experts._adopt(module)
        self._shapes = _expect(model)

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        for key, shape in self._shapes.items():
            check_tensor(_OPERATION, key, model.get_buffer(key), [torch.uint8], shape)
        _check_biases(model)
        for _path, module in packed_modules(model):
            module._absorb(dict.fromkeys(module._MATRICES, "mxfp4"))

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        """The standard layout is a copy on a GPU, which may have no room for the whole model's."""

        def to_host(module: Any, state: dict[str, Any], prefix: str, _metadata: object) -> None:
            state.update({prefix + key: state[prefix + key].cpu() for key in module._stored()})

        with contextlib.ExitStack() as hooks:
            for _path, module in packed_modules(model):
                hooks.enter_context(module.register_state_dict_post_hook(to_host))
            return model.state_dict(), {}


class Fp8Quantizer(_Quantizer, FineGrainedFP8HfQuantizer):  # type: ignore[misc]
    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        originals = dict(model.named_modules())
        super()._process_model_before_weight_loading(model, **options)
        for path, module in model.named_modules():
            if isinstance(module, FP8Experts) and (lost := _lost(originals[path], module)):
                rule = "be experts that transformers' FP8Experts can stand for"
                got = f"{type(originals[path]).__name__}, with {lost}"
                raise ValueError(error_message(_OPERATION, path, rule, got))
        self._unadopted = model

    def update_weight_conversions(self, *arguments: Any) -> Any:
        """The last call before loading. It drops any scales that are not parameters until then."""
        conversions = super().update_weight_conversions(*arguments)
        if (model := self.__dict__.pop("_unadopted", None)) is not None:
            for module in model.modules():
                if kind := {FP8Experts: Fp8Experts, FP8Linear: Fp8Linear}.get(type(module)):
                    kind._adopt(module)
            self._shapes = _expect(model)
        return conversions

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        chains = [getattr(each, "operations", []) for each in model._weight_conversions]
        apart = any(isinstance(step, Concatenate) for chain in chains for step in chain)
        for chain in chains:  # save_pretrained runs them backwards.
            chain[:] = [Stack(s.dim) if type(s) is MergeModulelist else s for s in chain]
        for key, shape in self._shapes.items():
            if key.endswith("_scale_inv"):
                continue
            path, _dot, name = key.rpartition(".")
            module = model.get_submodule(path)
            data, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
            check_tensor(_OPERATION, key, data, [torch.float8_e4m3fn], shape)
            if name == "gate_up_proj" and not apart:
                check_unambiguous(_OPERATION, key, shape)
            check_fp8(_OPERATION, key, data, scales)
            setattr(module, f"{name}_scale_inv", scales.float())
        _check_biases(model)


def _lost(original: Any, replacement: Any) -> str | None:
    """transformers builds fp8 experts from the config, whatever the model's own were like."""
    if "" not in experts_modules(original):
        return "another interface"
    for flag in FLAGS:
        if (value := getattr(original, flag, False)) != getattr(replacement, flag, False):
            return f"{flag}={value}"
    if original.down_proj.shape != replacement.down_proj.shape:
        return f"a down_proj of shape {list(original.down_proj.shape)}"
    if others := {*original.state_dict()} - {*replacement.state_dict()}:
        return str(min(others))
    if not _gates.agree(original, replacement):
        return "another gate (see the config's keys for its activation and limits)"
    return None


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


def _expect(model: nn.Module) -> dict[str, list[int]]:
    """The shapes that the config implies. With a quantizer, transformers loads any others too."""
    shapes: dict[str, list[int]] = {}
    for path, module in packed_modules(model):
        vars(module)["_is_hf_initialized"] = True  # There is nothing to draw them from.
        shapes |= {f"{path}.{key}": list(tensor.shape) for key, tensor in module._buffers.items()}
    return shapes


def _check_biases(model: nn.Module) -> None:
    """Once the matrices have passed: a packed module's parameters have an entry for each row."""
    for path, module in packed_modules(model):
        for name, bias in module.named_parameters(recurse=False):
            stem = name.removesuffix("bias")
            matrices = getattr(module, f"{stem}scales" if stem else "weight")
            check_tensor(_OPERATION, f"{path}.{name}", bias, [bias.dtype], matrices.shape[:-1])
