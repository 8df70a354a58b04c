"""What a config of NVIDIA's ModelOpt means, in config.json's form or hf_quant_config.json's."""

from collections.abc import Iterator

from evenmoe._checkpoint import encodings
from evenmoe._checkpoint.encodings import Encoding
from evenmoe._checkpoint.section import Section

FILE = "hf_quant_config.json"

_NVFP4 = encodings.MODELOPT_NVFP4.plus(encodings.UNUSED_INPUT_SCALE)
_ENCODINGS = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "FP8": encodings.FP8_TENSOR.plus(encodings.INPUT_SCALE._replace(optional=True)),
    "FP8_PER_CHANNEL_PER_TOKEN": encodings.MODELOPT_FP8_CHANNEL,
    "MXFP8": encodings.MXFP8,
}
_MIXED = "MIXED_PRECISION"
_LAYER_KEYS = {"quant_algo", "group_size"}
# config_groups only says quant_algo again, in compressed-tensors' words.
_KEYS = _LAYER_KEYS | {
    *("quant_method", "quant_library", "producer", "config_groups", "quantized_layers"),
    *("ignore", "exclude_modules", "kv_cache_scheme", "kv_cache_quant_algo"),
    *("kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_deployment_supported"),
}


def encodings_of(scheme: Section) -> Iterator[Encoding]:
    if "quantization" in scheme.values:
        scheme = scheme.only({"quant_method", "producer", "quantization"}).part("quantization")
    layers = [scheme.only(_KEYS)]
    if scheme.choice("quant_algo", (*_ENCODINGS, _MIXED)) == _MIXED:
        layers = [layer.only(_LAYER_KEYS) for layer in scheme.parts("quantized_layers")]
    for layer in layers:
        encoding = _ENCODINGS[layer.choice("quant_algo", tuple(_ENCODINGS))]
        if group := encoding.block[1]:
            layer.choice("group_size", (group, None))
        yield encoding
