"""Loads a transformers model for evenmoe, once its files have been checked."""

import contextlib
import copy
import json
import os
from pathlib import Path
from typing import Any

import transformers

from evenmoe._checkpoint import (
    Config,
    activation_of,
    check_fixed_keys,
    check_unquantized,
    scheme_beside,
    scheme_in,
)
from evenmoe._torch import check_type, error_message
from evenmoe.hf._files import HUB_OPTIONS, Files
from evenmoe.hf._interface import experts_modules
from evenmoe.hf._quantizers import loading, packed_modules

_OPERATION = Files.operation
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

    Quantised experts and dense layers are kept on any device, as frozen buffers, and need neither
    Triton nor the scheme's own library. A scheme that evenmoe cannot follow is refused. An
    unquantised checkpoint loads as usual. The files are checked first, and no pickle is read.

    Args:
        folder_or_hub_id: A folder with config.json, or a model on the Hugging Face Hub.
        model_class: Whose ``from_pretrained`` is called; by default ``AutoModelForCausalLM``.
        quantize_activations: Whether the experts multiply fp8 activations, as for ``experts``. By
            default, on if the checkpoint asks for fp8 in groups of 128, or with static scales.
        **options: For ``model_class.from_pretrained``, such as ``dtype`` and ``device_map``. To
            run across ranks, call ``parallelize`` in place of ``tp_plan`` or
            ``distributed_config``.

    Returns:
        The model; with ``output_loading_info=True``, a pair of it and transformers' report.
    """
    for name, reason in _REFUSED.items():
        if options.get(name) is not None:
            rule = f"be left out ({reason})"
            raise ValueError(error_message(_OPERATION, name, rule, repr(options[name])))
    if options.get("use_safetensors") is False:
        rule = "be left out (pickles are not read)"
        raise ValueError(error_message(_OPERATION, "use_safetensors", rule, False))
    if quantize_activations is not None:
        check_type(_OPERATION, "quantize_activations", quantize_activations, bool)
    wants_report = options.pop("output_loading_info", False)
    files = Files(folder_or_hub_id, options)
    config, options = _read_config(files, folder_or_hub_id, options)
    fields = _fields(config)
    scheme = scheme_in(_OPERATION, fields)
    keys = Config(fields, _OPERATION)
    if type(config).__module__.startswith("transformers."):  # Remote code may read any key.
        check_fixed_keys(keys, in_transformers=True)
    gate = activation_of(keys) if config.model_type == "gpt_oss" else None
    headers = files.checked_headers(config)
    if (scheme := scheme or scheme_beside(files)) is None:
        check_unquantized(files, headers)
    options |= {"config": config, "experts_implementation": "evenmoe", "output_loading_info": True}
    options |= {"use_safetensors": True, "force_download": False}  # The files that were checked.
    model_class = model_class or transformers.AutoModelForCausalLM
    with loading(files, headers, scheme, options) if scheme else contextlib.nullcontext():
        model, report = model_class.from_pretrained(folder_or_hub_id, **options)

    # transformers only warns, and has no way to initialise these.
    paths = {path for path, _ in packed_modules(model)}
    if lacking := [key for key in report["missing_keys"] if key.rpartition(".")[0] in paths]:
        rule = f"hold {min(lacking)}, or list its module in modules_to_not_convert"
        raise ValueError(error_message(_OPERATION, "the checkpoint", rule, "neither"))
    # These it would draw at random: experts, and the routers and shared experts beside them.
    blocks = tuple(path.rpartition(".")[0] + "." for path in experts_modules(model))
    if scheme is not None:  # Or any matrix but a new head's, if it has a name that we do not know.
        blocks += ("" if model.base_model is model else f"{model.base_model_prefix}.",)
    drawn = {key for key, _ in model.named_parameters() if key.startswith(blocks)}
    if lacking := [key for key in report["missing_keys"] if key in drawn]:
        rule = f"hold {min(lacking)}, as its config says"
        raise ValueError(error_message(_OPERATION, "the checkpoint", rule, "no such tensor"))
    for module in experts_modules(model).values():
        if quantize_activations is not None:
            module.quantize_activations = quantize_activations
        if scheme is not None:
            module.scale_format = scheme.scale_format
        if gate is not None:  # transformers 5.17 does not read these from the config.
            module.alpha, module.limit = gate.alpha, gate.limit
    return (model, report) if wants_report else model


def _read_config(files: Files, source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A config of our own, and the options that did not go into it."""
    given = options.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), options
    kept = {name: options[name] for name in (*HUB_OPTIONS, "trust_remote_code") if name in options}
    kept |= {name: options.pop(name) for name in ("dtype", "torch_dtype") if name in options}
    if given and Path(given).is_file():
        document = files.read_json(Path(given).name, Path(given))
    else:
        holder = Files(given, options) if given else files
        document = holder.read_json(*holder.require("config.json"))
    if not isinstance(document.get("quantization_config"), dict):  # transformers would trip on it.
        scheme_in(_OPERATION, document)
    load = transformers.AutoConfig.from_pretrained
    config, unused = load(given or source, return_unused_kwargs=True, **options)
    return config, unused | kept


def _fields(config: Any) -> dict[str, Any]:
    """As config.json has them. A model of several parts may keep them with its text part."""
    own = {key: value for key, value in config.to_dict().items() if value is not None}
    fields = config.get_text_config(decoder=True).to_dict() | own
    plain: dict[str, Any] = json.loads(json.dumps(fields, default=str))
    return plain
