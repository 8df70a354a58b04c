"""What both loaders refuse of quantised checkpoints, by name."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from evenmoe import MoE
from support import packers, schemes
from support.models import tiny_model

EXPERT = "model.layers.1.mlp.experts.0.gate_proj"
UP = "model.layers.1.mlp.experts.2.up_proj"
GROUP = "config_groups", "group_0"


def load_model(folder, **options):
    import evenmoe.hf

    return evenmoe.hf.from_pretrained(folder, **options)


@pytest.fixture(params=["MoE", "hf"])
def refuse(request, case, tmp_path_factory, tmp_path):
    """Alters the case's checkpoint: a key of its scheme, or tensors. None removes one."""
    saved = schemes.checkpoint(case, tmp_path_factory)
    load = load_model if request.param == "hf" else partial(MoE.from_pretrained, layer=1)

    def run(error, message, path=None, value=None, tensors=None):
        shutil.copytree(saved.folder, tmp_path, dirs_exist_ok=True)
        if path is not None:
            is_beside = (file := tmp_path / "hf_quant_config.json").exists()
            file = file if is_beside else tmp_path / "config.json"
            scope = config = json.loads(file.read_text())
            *parents, key = "quantization" if is_beside else "quantization_config", *path
            for parent in parents:
                scope = scope[parent]
            scope[key] = value
            file.write_text(json.dumps(config))
        state = saved.tensors() | (tensors or {})
        save_file({k: v for k, v in state.items() if v is not None}, tmp_path / "model.safetensors")
        with pytest.raises(error, match=f"^{request.param}.from_pretrained: expected .*{message}"):
            load(tmp_path)

    return run


@pytest.mark.parametrize(
    ("case", "path", "value", "message"),
    [
        ("int4", ("transform_config",), {"config_groups": {}}, "knows, got 'transform_config'"),
        ("int4", ("sparsity_config",), {"format": "sparse-24-bitmask"}, "got 'sparsity_config'"),
        ("int4", ("config_groups",), None, "config_groups in config.json to be an object"),
        ("int4", (*GROUP, "output_activations"), schemes.FP8, "0'] .*got 'output_activations'"),
        ("int4", (*GROUP, "weights", "num_bits"), 3, "weights in .* one of .*'int3 group 32'"),
        ("int4", (*GROUP, "weights", "actorder"), "group", "actorder in .*, got 'group'"),
        ("int8", (*GROUP, "weights", "symmetric"), False, "symmetric in .* be True, got False"),
        ("int8", (*GROUP, "input_activations", "dynamic"), False, "or be dynamic, got 'int8 token"),
        ("awq", ("version",), "gemv", "version in config.json to be gemm .*, got 'gemv'"),
        ("awq", ("backend",), "llm-awq", "backend in .*, got 'llm-awq'"),
        ("awq", ("group_size",), 48, "group_size in .* 32 or 64 or 128 or -1, got 48"),
        ("awq", (), None, "config.json to have a quantization_config"),
        ("awq", (), "awq", "quantization_config in config.json to be an object, got 'awq'"),
        ("gptq", ("bits",), 8, "bits in config.json to be 4, got 8"),
        ("gptq", ("desc_act",), True, "desc_act in .*g_idx.*, got True"),
        ("gptq", ("rotation",), "hadamard", "knows, got 'rotation': 'hadamard'"),
        ("gptq", ("checkpoint_format",), "marlin", "checkpoint_format in .*, got 'marlin'"),
        ("gptq", ("dynamic", "+:.*"), {"bits": 2}, r"dynamic\['\+:.\*'\].bits in .*, got 2"),
        ("modelopt-nvfp4", ("quant_algo",), "NVFP4_AWQ", "algo in hf_quant_config.json .*_AWQ'"),
        ("modelopt-nvfp4", ("group_size",), 32, "group_size in .* 16 or None, got 32"),
        ("modelopt-fp8", ("quantized_layers", UP, "pre_quant_scale"), True, "'pre_quant_scale'"),
    ],
)
def test_a_key_that_would_change_the_numbers(refuse, path, value, message):
    refuse(ValueError, message, path, value)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("case", "name", "tensor", "error", "message"),
    [
        ("int8", f"{EXPERT}.weight_scale", ones(1), ValueError, r"have shape \[40, 1\], got"),
        ("int8", f"{EXPERT}.weight", ones(40, 256), TypeError, "be int8, got"),
        ("int8", f"{UP}.weight_scale", ones(40, 1), TypeError, "be bfloat16, got torch.float32"),
        ("int4", f"{UP}.weight_shape", torch.tensor([96, 250]), ValueError, "hold the matrix's"),
        ("gptq", f"{UP}.g_idx", torch.arange(256).int() % 2, ValueError, "hold .*act-order"),
        ("gptq", f"{UP}.qzeros", ones(2, 16).int(), ValueError, "hold zero points of 8"),
        ("gptq", f"{UP}.bias", ones(128).half(), ValueError, "hold zeros"),
        ("modelopt-fp8", f"{UP}.input_scale", 0 * ones(), ValueError, "be positive and finite"),
        ("awq", f"{UP}.qweight", ones(32, 128).int(), ValueError, r"have shape \[256, 16\]"),
    ],
)
def test_a_tensor_that_contradicts_the_config(refuse, name, tensor, error, message):
    refuse(error, f"{name} to {message}", tensors={name: tensor})


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("int8", f"{EXPERT}.weight_scale"),
        ("int4-zeros", f"{EXPERT}.weight_zero_point"),
        ("fp8-static", f"{EXPERT}.input_scale"),
        ("modelopt-nvfp4", f"{UP}.weight_scale_2"),
        ("awq", f"{EXPERT}.scales"),
    ],
)
def test_a_missing_tensor(refuse, name):
    refuse((ValueError, TypeError), f"(hold|have) {name}", tensors={name: None})


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("int4", f"{UP}.weight_zero_point"),
        ("int4", f"{UP}.weight_g_idx"),
        ("modelopt-nvfp4", f"{UP}.pre_quant_scale"),
        ("awq", "model.layers.1.mlp.experts.4.up_proj.qweight"),
    ],
)
def test_a_tensor_that_would_be_dropped(refuse, name):
    refuse(ValueError, f"a place for '{name}'", tensors={name: ones(2, 2).int()})


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("embed_tokens", {}, "embed_tokens.qweight to be unquantised, .*, got one for a Embedding"),
        (r"mlp\.gate\.weight", {}, "gate.qweight to be unquantised, .* for a Qwen3MoeTopKRouter"),
        ("embed_tokens", {"tie_word_embeddings": True}, "got one that is tied to another"),
        ("up_proj", {}, "gate_up_proj to be quantised in all its parts, or in none"),
    ],
)
def test_a_model_whose_other_modules_are_quantised(pattern, options, message, tmp_path):
    saved = schemes.write(tmp_path, tiny_model("qwen3_moe", **options), packers.awq(32), pattern)
    with pytest.raises(ValueError, match=f"^hf.from_pretrained: expected .*{message}"):
        load_model(saved.folder)


def test_a_matrix_under_an_unknown_name_is_not_drawn_at_random(tmp_path_factory, tmp_path):
    saved, stem = schemes.checkpoint("awq", tmp_path_factory), "model.layers.0.self_attn.o_proj."
    saved.altered(tmp_path, {stem + name: None for name in ("qweight", "qzeros", "scales")})
    with pytest.raises(ValueError, match=f"to hold {stem}weight, as its config says"):
        load_model(tmp_path)
