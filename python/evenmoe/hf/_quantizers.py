"""Loads a quantised checkpoint into a transformers model without expanding it.

transformers picks a quantizer by ``quant_method``, and the schemes' own names are taken. So the
config names one of ours while the model loads, and gets its own scheme back afterwards.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import Concatenate, WeightRenaming, rename_source_key
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import get_module_from_name, should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from evenmoe._checkpoint import (
    BLOCK,
    Header,
    Scheme,
    check_fp8,
    check_tensor,
    check_unambiguous,
    narrowed,
)
from evenmoe._sharding import ignore_buffers_in_ddp
from evenmoe._torch import error_message
from evenmoe.hf import _gates, _stacking
from evenmoe.hf._files import Files
from evenmoe.hf._interface import FLAGS, experts_modules
from evenmoe.hf._packed import Fp8Experts, Fp8Linear, Mxfp4Experts
from evenmoe.hf._placement import Placement
from evenmoe.hf._stacks import StackModule

_OPERATION = Files.operation
_PACKED = (Fp8Experts, Fp8Linear, Mxfp4Experts, StackModule)
# What is being loaded. transformers copies a config, so that cannot carry open files.
_source = ContextVar[tuple[Files, dict[str, Header], Scheme]]("source")


def register() -> None:
    ignore_buffers_in_ddp(*_PACKED)
    kinds = {"fp8": Fp8Quantizer, "mxfp4": Mxfp4Quantizer, "stacks": StacksQuantizer}
    for name, quantizer in kinds.items():
        auto.register_quantization_config(f"evenmoe_{name}")(_Request)
        auto.register_quantizer(f"evenmoe_{name}")(quantizer)


@contextlib.contextmanager
def loading(
    files: Files, headers: dict[str, Header], scheme: Scheme, options: dict[str, Any]
) -> Iterator[None]:
    """In this block, transformers' ``from_pretrained`` with these options takes our quantizer."""
    blocks = {encoding.block for encoding in scheme.encodings}
    is_v3 = scheme.method == "fp8" and blocks == {(BLOCK, BLOCK)}
    is_v3 &= any(name.endswith("_scale_inv") for name in headers)
    name = scheme.method if is_v3 or scheme.method == "mxfp4" else "stacks"
    if name != "fp8" and options.get("offload_buffers"):
        rule = "be left out (packed weights stay on their device)"
        raise ValueError(error_message(_OPERATION, "offload_buffers", rule, True))
    if name != "stacks":
        _check_headers(name, headers)
    fields = {key: value for key, value in scheme.fields.items() if value is not None}
    options["config"].quantization_config = {"quant_method": f"evenmoe_{name}", "scheme": fields}
    token = _source.set((files, headers, scheme))
    try:
        yield
    finally:
        _source.reset(token)


def _check_headers(method: str, headers: dict[str, Header]) -> None:
    """Where transformers reads the elements, since it would cast them, or drop their scales."""
    for name, header in headers.items():
        if method == "fp8":
            places = f"{name}_scale_inv", name.removesuffix(".weight") + ".scale"
            scales = next((place for place in places if place in headers), None)
            if scales is not None and len(header.shape) > 1:
                check_fp8(_OPERATION, name, header, headers[scales], scales)
            elif header.dtype == torch.float8_e4m3fn and f"{name}_scale" not in headers:
                rule, got = f"hold {name}_scale_inv", "no such tensor"
                raise ValueError(error_message(_OPERATION, "the checkpoint", rule, got))
        elif name.endswith(("_proj_blocks", "_proj_scales")):
            check_tensor(_OPERATION, name, header, [torch.uint8], header.shape)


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

    def postprocess_model(self, model: Any, **options: Any) -> None:
        super().postprocess_model(model, **options)
        self._saved_types = _widened(model, _source.get()[1])

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        state = model.state_dict()
        for key, dtype in self.__dict__.get("_saved_types", {}).items():  # Old pickles lack it.
            if type(state.get(key)) is torch.Tensor and state[key].dtype == torch.float32:
                state[key] = narrowed(state[key], dtype)
        return state, {}


class StacksQuantizer(_Quantizer):
    """Reads the quantised matrices itself, and leaves the other tensors to transformers."""

    def __init__(self, request: _Request, **_: Any) -> None:
        # Told of a quantised checkpoint, transformers 5.17 would not cast what it renames.
        HfQuantizer.__init__(
            self, QuantizationConfigMixin(request.quant_method), pre_quantized=False
        )

    def param_needs_quantization(self, *_: object, **__: object) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: object) -> None:
        self._unadopted = model

    def update_weight_conversions(self, conversions: list[Any], *_: object) -> list[Any]:
        """The last call before the devices are chosen. Loading an adapter calls it again."""
        if (model := self.__dict__.pop("_unadopted", None)) is None:
            return conversions
        self._placement = Placement(model, conversions, *_source.get())
        self._shapes = {key: each.shape for key, each in model.named_parameters()}
        return [self._placement.hidden(), *conversions]

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        for key, each in model.named_parameters():  # With a quantizer, 5.17 takes any shape.
            check_tensor(_OPERATION, key, each, [each.dtype], self._shapes.get(key, each.shape))
        self._cache_scales = self.__dict__.pop("_placement").fill()
        model.config.quantization_config = _source.get()[2].fields

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        state, saved = dict(super().get_state_dict_and_metadata(model)[0]), dict(self._cache_scales)
        for path, module in packed_modules(model):
            saved |= module._as_saved(state, f"{path}.")
        return state | saved, {}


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
            return super().get_state_dict_and_metadata(model)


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
            for each in conversions:
                if hasattr(each, "operations"):
                    each.operations = _stacking.for_loading(each.operations)
        return conversions

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        chains = [getattr(each, "operations", []) for each in model._weight_conversions]
        apart = any(isinstance(step, Concatenate) for chain in chains for step in chain)
        for chain in chains:
            chain[:] = _stacking.for_saving(chain)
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


def _widened(model: Any, headers: dict[str, Header]) -> dict[str, Any]:
    """The saved types of fp8's scales, and of what a 16-bit model keeps in float32."""
    renamings = [each for each in model._weight_conversions if isinstance(each, WeightRenaming)]
    wide = {key for key, each in model.state_dict().items() if each.dtype == torch.float32}
    scales = {".experts." in name: h.dtype for name, h in headers.items() if "_scale_inv" in name}
    types = {key: scales.get(".experts." in key) for key in wide if key.endswith("_scale_inv")}
    for name, (dtype, _) in headers.items():
        is_narrow = dtype == model.dtype != torch.float32 and ".experts." not in name
        if is_narrow and (key := rename_source_key(name, renamings, [])[0]) in wide:
            types[key] = dtype
    return {key: dtype for key, dtype in types.items() if dtype is not None}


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
