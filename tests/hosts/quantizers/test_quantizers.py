"""Checkpoints that AutoAWQ, GPTQModel and ModelOpt write, against their own decompression."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import evenmoe
import evenmoe.hf

sys.path.append(str(Path(__file__).parents[2] / "python"))
from support import assert_identical, schemes
from support.models import moe_block, tiny_model

EXPERTS = 4


def linear_of(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    linear.weight.data = weight
    return linear


def awq(group):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    settings = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)

    def pack(weight):
        values, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, weight.half())
        layer = WQLinear_GEMM.from_linear(linear_of(values), 4, group, False, scales.T, zeros.T)
        values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
        return layer.state_dict(), values.T

    return pack, AwqConfig(q_group_size=group).to_transformers_dict()


def gptq(group, symmetric, format):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import GPTQConfig, RTNConfig
    from gptqmodel.quantization.rtn import RTN
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"bits": 4, "group_size": group, "sym": symmetric, "desc_act": False}
    config = GPTQConfig(**settings, format=format)

    def pack(weight):
        rounding = RTN(linear_of(weight.half()), RTNConfig(**settings))
        values, scales, zeros, order, *_ = rounding.quantize()
        sizes = {"out_features": weight.shape[0], "in_features": weight.shape[1]}
        layer = TorchLinear(**settings, **sizes, bias=False, register_buffers=True)
        layer.pack_original(linear_of(values), scales, zeros, order)
        layer._init_wf_unsqueeze_buffers()
        stored, layer.scales = layer.scales, layer.scales.float()
        values, layer.scales = layer.dequantize_weight().T.float(), stored
        if format == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        return layer.state_dict(), values

    return pack, json.loads(json.dumps(config.to_dict(), default=str))


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": EXPERTS}
    return tiny_model("qwen3_moe", **sizes, architectures=["Qwen3MoeForCausalLM"]).bfloat16()


def check(folder, values_of, scratch, ulps=0):
    """Both loaders hold each expert's values, and the model is saved as it came."""
    layer, whole = evenmoe.MoE.from_pretrained(folder, 1), evenmoe.hf.from_pretrained(folder)
    experts = moe_block(whole).experts
    for parts, held in (
        (("gate", "up"), (layer.gate_up, experts.gate_up_proj)),
        (("down",), (layer.down, experts.down_proj)),
    ):
        name = "model.layers.1.mlp.experts.{}.{}_proj.weight".format
        rows = [torch.cat([values_of(name(e, part)) for part in parts]) for e in range(EXPERTS)]
        for matrices in held:
            rtol = ulps * torch.finfo().eps
            torch.testing.assert_close(matrices.dequantize(), torch.stack(rows), rtol=rtol, atol=0)
    whole.save_pretrained(scratch)
    given, written = (load_file(each / "model.safetensors") for each in (folder, scratch))
    assert written.keys() == given.keys()
    for name, tensor in given.items():
        assert_identical(written[name], tensor)


@pytest.mark.parametrize(
    ("library", "settings"),
    [
        (awq, (32,)),
        (awq, (128,)),
        (gptq, (128, True, "gptq")),
        (gptq, (64, False, "gptq")),
        (gptq, (-1, False, "gptq_v2")),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_int4(library, settings, tmp_path):
    pack, scheme = library(*settings)

    def write(matrices):
        saved, values = {}, {}
        for name, weight in matrices.items():
            tensors, values[name] = pack(weight)
            saved |= {name.removesuffix("weight") + key: each for key, each in tensors.items()}
        return saved, values, {"quantization_config": scheme}

    saved = schemes.write(tmp_path, model(), write)
    values = load_file(saved.dequantized / "model.safetensors")
    check(saved.folder, values.get, tmp_path / "again")


@pytest.mark.parametrize(
    "recipe", ["NVFP4_DEFAULT", "FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8_DEFAULT"]
)
def test_modelopt(recipe, tmp_path):
    import modelopt.torch.quantization as library
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    plain, tokens = model(), torch.randint(1, 96, (4, 32))
    library.quantize(plain, getattr(library, f"{recipe}_CFG"), lambda each: each(tokens))
    export_hf_checkpoint(plain, export_dir=tmp_path / "packed")
    tensors = load_file(tmp_path / "packed" / "model.safetensors")

    def values_of(name):
        data, scale = tensors[name], tensors[f"{name}_scale"]
        if recipe.startswith("NVFP4"):
            held = qtensor.NVFP4QTensor(
                torch.Size([len(data), 2 * data.shape[1]]), torch.float, data
            )
            second = tensors[f"{name}_scale_2"]
            return held.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
        if recipe.startswith("MXFP8"):
            return qtensor.MXFP8QTensor(data.shape, torch.float, data).dequantize(scale=scale)
        held = qtensor.FP8QTensor(data.shape, torch.float, data)
        return held.dequantize(scale=scale.view(-1, 1), block_sizes=None)

    # NVFP4's two scales are multiplied in another order.
    check(tmp_path / "packed", values_of, tmp_path / "again", ulps=4 * recipe.startswith("NVFP4"))
