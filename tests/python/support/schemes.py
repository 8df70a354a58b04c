"""A tiny checkpoint in each quantisation scheme, beside the same values as floats."""

import json
import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from support import packers
from support.models import tiny_model
from support.packers import compressed
from support.quantized_models import Saved

FP8, INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group"}
SIZES = {"hidden_size": 256, "intermediate_size": 128, "n_routed_experts": 4, "n_group": 1}
SIZES |= {"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 32, "n_shared_experts": 1}
SIZES |= {"topk_group": 1, "num_experts_per_tok": 2}


class Case(NamedTuple):
    write: Callable
    gate_up: str  # Its format.
    down: str = ""  # Where that is another.
    width: int = 128
    rounds: bool = False  # Whether it asks for quantize_activations.


CASES = {
    "fp8-channel": Case(compressed("FP8_DYNAMIC"), "fp8_channel", width=40),
    "fp8-static": Case(compressed("FP8"), "fp8_channel", width=40, rounds=True),
    "fp8-block": Case(compressed("FP8_BLOCK"), "fp8_block", rounds=True),
    "fp8-short-block": Case(compressed("FP8_BLOCK"), "fp8_row", "fp8_block", 160, rounds=True),
    "fp8-block-32": Case(
        compressed(FP8 | {"strategy": "block", "block_structure": [32, 32]}), "fp8_block", width=96
    ),
    "fp8-group": Case(compressed(FP8 | {"strategy": "group", "group_size": 128}), "fp8_row"),
    "int8": Case(compressed("W8A8"), "int8_channel", width=40),
    "int8-words": Case(compressed(INT8 | {"strategy": "tensor"}), "int8_channel", width=40),
    "mxfp4": Case(compressed("MXFP4A16"), "mxfp4", width=96),
    "mxfp8": Case(compressed("MXFP8"), "mxfp8", width=96),
    "int4": Case(compressed(INT4 | {"group_size": 32}), "int4", width=96),
    "int4-zeros": Case(compressed("W4A16_ASYM"), "int4"),
    "int4-channel": Case(
        compressed(INT4 | {"strategy": "channel", "symmetric": False}), "int4", width=36
    ),
    "nvfp4": Case(compressed("NVFP4"), "nvfp4", width=96),
    "mixed": Case(
        compressed(
            ("MXFP4A16", r"re:.*layers\.1\..*(gate|up)_proj"),
            (INT4 | {"group_size": 64}, r"re:.*layers\.0\..*"),
            ("FP8_DYNAMIC", r"re:.*layers\.1\..*(down|o)_proj"),
            ignore=["re:.*shared_experts.*", "model.layers.0.mlp.up_proj"],
        ),
        "mxfp4",
        "fp8_channel",
    ),
    "half-plain": Case(compressed("W4A16", ignore=["re:.*down_proj"]), "int4", "floats"),
    "modelopt-nvfp4": Case(packers.modelopt("NVFP4", beside=True), "nvfp4", width=96),
    "modelopt-fp8": Case(packers.modelopt("FP8", "NVFP4"), "fp8_channel", rounds=True),
    "modelopt-channel": Case(packers.modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "fp8_channel"),
    "awq": Case(packers.awq(64), "int4"),
    "gptq": Case(packers.gptq(128, symmetric=True, biases=True), "int4"),
    "gptq-zeros": Case(packers.gptq(64, symmetric=False, finer="down_proj"), "int4"),
    "gptq-v2": Case(packers.gptq(-1, symmetric=False, version=2), "int4"),
    "deepseek-v4": Case(packers.deepseek_v4(), "mxfp4", rounds=True),
    "minimax-m3": Case(packers.minimax_mxfp8(), "mxfp8", width=96),
    "minimax-m2": Case(packers.minimax_fp8(128), "fp8_block", rounds=True),
    "fp8-block-64": Case(packers.minimax_fp8(64), "fp8_block", width=96, rounds=True),
}


def write(root, model, writer, pattern=r"_proj\w*\.weight"):
    """Quantises the matrices of this model that match. The ups are larger than the gates."""
    saved = Saved(root / "packed", root / "floats")
    model.bfloat16().save_pretrained(saved.folder)
    shutil.copytree(saved.folder, saved.dequantized)
    # As Kimi K2.5 was released, not as transformers saves it.
    plain = {k.replace("l.model.blocks", "l.model.layers"): t for k, t in saved.tensors().items()}
    chosen = {name: plain.pop(name) for name in list(plain) if re.search(pattern, name)}
    chosen = {name: w * (1 if "up_proj" in name else 0.4) for name, w in chosen.items()}
    packed, values, fields = writer(chosen)
    for folder, tensors in zip(saved, (packed, values), strict=True):
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(plain | tensors, folder / "model.safetensors")
    if beside := fields.pop("hf_quant_config", None):
        (saved.folder / "hf_quant_config.json").write_text(json.dumps(beside))
    config = saved.folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return saved


_written = {}


def checkpoint(case, tmp_path_factory):
    """Written once for all the tests of a process."""
    if case not in _written:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            model = tiny_model("deepseek_v3", **SIZES, moe_intermediate_size=CASES[case].width)
            _written[case] = write(tmp_path_factory.mktemp(case), model, CASES[case].write)
    return _written[case]
