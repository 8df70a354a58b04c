"""Loads a quantised checkpoint into a transformers model without expanding it.

transformers picks a quantizer by ``quant_method``, and "fp8" and "mxfp4" are taken. So the config
names one of ours while the model loads, and gets its own scheme back afterwards.
"""

import contextlib
import copy
import json
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.core_model_loading import Concatenate, MergeModulelist, SplitModulelist
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import get_module_from_name, should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from evenmoe._checkpoint import families, schemes
from evenmoe._checkpoint.config import Config
from evenmoe._checkpoint.files import shown
from evenmoe._checkpoint.schemes import Header
from evenmoe._torch.library import check_type, error_message
from evenmoe.hf import _files, _gates, _interface
from evenmoe.hf._interface import experts_modules
from evenmoe.hf._packed import Fp8Experts, Fp8Linear, Mxfp4Experts

_OPERATION = _files.OPERATION
_HUB_OPTIONS = (*_files.HUB_OPTIONS, "trust_remote_code")
_MX_ENDINGS = ("_proj_blocks", "_proj_scales")
_PACKED = (Fp8Experts, Fp8Linear, Mxfp4Experts)
_REFUSED = {
    "experts_implementation": "it is 'evenmoe'",
    "quantization_config": "the checkpoint's is used",
    "distributed_config": "use parallelize",
    "tp_plan": "use parallelize",
    "tp_size": "use parallelize",
    "gguf_file": "only safetensors are read",
}


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    model_class: Any = None,
    quantize_activations: bool | None = None,
    **options: Any,
) -> Any:
    """Loads a transformers model whose experts run on evenmoe, and stay packed if quantised.

    gpt-oss's MXFP4 and 128 x 128 block fp8 are kept on any device, as frozen buffers, and need
    neither Triton nor ``kernels`` nor ``accelerate``. Any other scheme is refused. The files are
    checked first, and no pickle is read.

    Args:
        folder_or_hub_id: The checkpoint.
        model_class: By default, ``AutoModelForCausalLM``.
        quantize_activations: As for ``experts``. By default, on for fp8 experts.
        options: For ``model_class.from_pretrained``, such as ``dtype`` and ``device_map``.
    """
    for name, reason in _REFUSED.items():
        if options.get(name) is not None:
            rule = f"be left out ({reason})"
            raise ValueError(error_message(_OPERATION, name, rule, repr(options[name])))
    if options.get("use_safetensors") is False:
        rule = "be left out (pickles are not read)"
        raise ValueError(error_message(_OPERATION, "use_safetensors", rule, False))
    if not isinstance(folder_or_hub_id, str | os.PathLike):
        rule, got = "be a string or a path", type(folder_or_hub_id).__name__
        raise TypeError(error_message(_OPERATION, "folder_or_hub_id", rule, got))
    if quantize_activations is not None:
        check_type(_OPERATION, "quantize_activations", quantize_activations, bool)
    wants_report = options.pop("output_loading_info", False)
    config, options = _read_config(folder_or_hub_id, options)
    fields = _fields(config)
    method = schemes.method_of(_OPERATION, fields)
    if method == "mxfp4" and options.get("offload_buffers"):
        rule = "be left out (MXFP4 experts stay on their device)"
        raise ValueError(error_message(_OPERATION, "offload_buffers", rule, True))
    with _files.in_our_name():
        if type(config).__module__.startswith("transformers."):  # Remote code may read any key.
            families.check_fixed_keys(Config(fields), in_transformers=True)
        gate = families.gpt_oss_gate(Config(fields)) if config.model_type == "gpt_oss" else None
    headers = _files.checked_headers(folder_or_hub_id, config, options)
    checks = {None: _check_plain_headers, "fp8": _check_fp8_headers, "mxfp4": _check_mx_headers}
    checks[method](headers)
    if method:
        scheme = {k: v for k, v in fields["quantization_config"].items() if v is not None}
        config.quantization_config = {"quant_method": f"evenmoe_{method}", "scheme": scheme}
    options |= {"config": config, "experts_implementation": "evenmoe", "output_loading_info": True}
    options |= {"use_safetensors": True, "force_download": False}  # The files that were checked.
    model_class = model_class or transformers.AutoModelForCausalLM
    model, report = model_class.from_pretrained(folder_or_hub_id, **options)

    # transformers only warns, and has no way to initialise these.
    paths = {path for path, _ in _packed(model)}
    if lacking := [key for key in report["missing_keys"] if key.rpartition(".")[0] in paths]:
        rule = f"hold {min(lacking)}, or list its module in modules_to_not_convert"
        raise ValueError(error_message(_OPERATION, "the checkpoint", rule, "neither"))
    # These it would draw at random: experts, and the routers and shared experts beside them.
    blocks = tuple(path.rpartition(".")[0] + "." for path in experts_modules(model))
    drawn = {key for key, _ in model.named_parameters() if key.startswith(blocks)}
    if lacking := [key for key in report["missing_keys"] if key in drawn]:
        rule = f"hold {min(lacking)}, as its config says"
        raise ValueError(error_message(_OPERATION, "the checkpoint", rule, "no such tensor"))
    for module in experts_modules(model).values():
        if quantize_activations is not None:
            module.quantize_activations = quantize_activations
        if method and schemes.has_ue8m0_scales(fields):
            module.scale_format = "ue8m0"
        if gate is not None:  # transformers 5.17 does not read these from the config.
            module.alpha, module.limit = gate.alpha, gate.limit
    return (model, report) if wants_report else model


def _read_config(source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A config of our own, and the options that did not go into it."""
    given = options.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), options
    kept = {name: options[name] for name in _HUB_OPTIONS if name in options}
    kept |= {name: options.pop(name) for name in ("dtype", "torch_dtype") if name in options}
    _files.check_config(given or source, options)
    load = transformers.AutoConfig.from_pretrained
    config, unused = load(given or source, return_unused_kwargs=True, **options)
    return config, unused | kept


def _fields(config: Any) -> dict[str, Any]:
    """As config.json has them. A model of several parts may keep them with its text part."""
    own = {key: value for key, value in config.to_dict().items() if value is not None}
    fields = config.get_text_config(decoder=True).to_dict() | own
    plain: dict[str, Any] = json.loads(json.dumps(fields, default=str))
    return plain


def _packed(model: nn.Module) -> Iterator[tuple[str, Any]]:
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
            schemes.check(_OPERATION, key, model.get_buffer(key), [torch.uint8], shape)
        _check_biases(model)
        for _path, module in _packed(model):
            module._absorb(dict.fromkeys(module._MATRICES, "mxfp4"))

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        """The standard layout is a copy on a GPU, which may have no room for the whole model's."""

        def to_host(module: Any, state: dict[str, Any], prefix: str, _metadata: object) -> None:
            state.update({prefix + key: state[prefix + key].cpu() for key in module._stored()})

        with contextlib.ExitStack() as hooks:
            for _path, module in _packed(model):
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
            module, parts = model.get_submodule(path), 2 if name == "gate_up_proj" else 1
            schemes.check(_OPERATION, key, getattr(module, name), [torch.float8_e4m3fn], shape)
            if parts == 2 and not apart:
                schemes.check_unambiguous(_OPERATION, key, shape)
            scales = getattr(module, f"{name}_scale_inv")
            shapes = schemes.scales_shape(shape, parts), schemes.scales_shape(shape)
            schemes.check(_OPERATION, f"{key}_scale_inv", scales, schemes.SCALE_TYPES, *shapes)
            setattr(module, f"{name}_scale_inv", scales.float())
        _check_biases(model)


def _lost(original: Any, replacement: Any) -> str | None:
    """transformers builds fp8 experts from the config, whatever the model's own were like."""
    if "" not in experts_modules(original):
        return "another interface"
    for flag in _interface.FLAGS:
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
    for path, module in _packed(model):
        vars(module)["_is_hf_initialized"] = True  # There is nothing to draw them from.
        shapes |= {f"{path}.{key}": list(tensor.shape) for key, tensor in module._buffers.items()}
    return shapes


def _check_biases(model: nn.Module) -> None:
    """Once the matrices have passed: a packed module's parameters have an entry for each row."""
    for path, module in _packed(model):
        for name, bias in module.named_parameters(recurse=False):
            stem = name.removesuffix("bias")
            matrices = getattr(module, f"{stem}scales" if stem else "weight")
            schemes.check(_OPERATION, f"{path}.{name}", bias, [bias.dtype], matrices.shape[:-1])


def _check_plain_headers(headers: dict[str, Header]) -> None:
    """transformers would cast the codes and drop their scales, or draw the experts at random."""
    for name, header in headers.items():
        is_fp8 = header.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        if is_fp8 or name.endswith(("_scale_inv", *_MX_ENDINGS)):
            rule = f"have a quantization_config, since {shown(name)} is quantised"
            raise ValueError(error_message(_OPERATION, "config.json", rule, "none"))


def _check_mx_headers(headers: dict[str, Header]) -> None:
    """transformers would cast floats to bytes."""
    for name, header in headers.items():
        if name.endswith(_MX_ENDINGS):
            schemes.check(_OPERATION, name, header, [torch.uint8], header.shape)


def _check_fp8_headers(headers: dict[str, Header]) -> None:
    """Before transformers casts the tensors, or stacks them under other names."""
    for name, header in headers.items():
        places = f"{name}_scale_inv", name.removesuffix(".weight") + ".scale"
        scales = next((place for place in places if place in headers), None)
        if scales is not None and len(header.shape) > 1:
            schemes.check(_OPERATION, name, header, [torch.float8_e4m3fn], header.shape)
            halves = (1, 2) if name.endswith("gate_up_proj") else (1,)
            shapes = [schemes.scales_shape(header.shape, parts) for parts in halves]
            schemes.check(_OPERATION, scales, headers[scales], schemes.SCALE_TYPES, *shapes)
        elif header.dtype == torch.float8_e4m3fn and f"{name}_scale" not in headers:
            rule = f"hold {name}_scale_inv"
            raise ValueError(error_message(_OPERATION, "the checkpoint", rule, "no such tensor"))


def _spare_from_ddp(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    """Every rank has read the same bytes, which DDP would broadcast on each call; Gloo cannot.

    This runs as the wrapper takes its module, since a list on the model is lost under peft's.
    """
    if child is not None and isinstance(parent, nn.parallel.DistributedDataParallel):
        frozen = {f"{path}.{key}" for path, module in _packed(child) for key in module._buffers}
        parent.parameters_to_ignore |= frozen


def register() -> None:
    nn.modules.module.register_module_module_registration_hook(_spare_from_ddp)
    for method, quantizer in (("fp8", Fp8Quantizer), ("mxfp4", Mxfp4Quantizer)):
        auto.register_quantization_config(f"evenmoe_{method}")(_Request)
        auto.register_quantizer(f"evenmoe_{method}")(quantizer)
