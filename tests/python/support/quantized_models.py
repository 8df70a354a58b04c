"""Tiny random checkpoints in the released quantised formats, written without evenmoe."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.models import tiny_model

BLOCK = 128
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
        *("model.embed_tokens", "lm_head"),
    ],
}


class Kind(NamedTuple):
    family: str
    sizes: dict
    scales: torch.dtype = torch.float32
    skipped: tuple = ()


def widths(hidden, inner):
    return {"hidden_size": hidden, "moe_intermediate_size": inner}


# The last three have short blocks. With I = 200, gate and up have as many blocks apart as together.
KINDS = {
    "gpt_oss": Kind("gpt_oss", {"hidden_size": 256, "intermediate_size": 128}),
    "gpt_oss_narrow": Kind("gpt_oss", {"hidden_size": 96, "intermediate_size": 32}),
    "deepseek": Kind("deepseek_v3", widths(256, 128) | {"n_routed_experts": 8}),
    "qwen_bf16": Kind("qwen3_moe", widths(128, 256) | {"num_experts": 4}, torch.bfloat16),
    "deepseek_e8m0": Kind(
        "deepseek_v3",
        widths(160, 128) | {"n_routed_experts": 8},
        torch.float8_e8m0fnu,
        ("lm_head", "model.layers.1.mlp.shared_experts"),
    ),
    "deepseek_i136": Kind("deepseek_v3", widths(256, 136) | {"n_routed_experts": 8}),
    "qwen_i200": Kind("qwen3_moe", widths(256, 200) | {"num_experts": 4}),
}

each_kind = pytest.mark.parametrize("kind", KINDS)
each_method = pytest.mark.parametrize("kind", ["gpt_oss", "deepseek"])


class Saved(NamedTuple):
    folder: Path
    dequantized: Path  # The same values, as floats.

    def reference(self):
        import transformers

        options = {"experts_implementation": "eager", "attn_implementation": "eager"}
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(self.dequantized, dtype=torch.float32, **options).requires_grad_(False)

    def tensors(self):
        return load_file(self.folder / "model.safetensors")

    def bytes_of(self, pattern):
        return sum(t.nbytes for name, t in self.tensors().items() if re.search(pattern, name))

    def altered(self, folder, tensors=None, scheme=None, **config):
        """A copy. Each tensor is passed through its function, or left out if it has none."""
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        state = self.tensors()
        for name, change in (tensors or {}).items():
            old = state.pop(name)
            state |= {name: change(old).contiguous()} if change else {}
        save_file(state, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text()) | config
        config["quantization_config"] |= scheme or {}
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def random_fp8(name, shape, scale_type):
    """Neighbouring blocks' scales differ widely, so that a misplaced one shows."""
    rows, columns = shape
    data = (torch.randn(shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    grid = torch.rand(-(-rows // BLOCK), -(-columns // BLOCK))
    scales = (2 ** (3 * grid - 8) / columns**0.5).to(scale_type)
    spread = scales.float().repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return {name: data, f"{name}_scale_inv": scales}, data.float() * spread[:rows, :columns]


def random_mxfp4(name, shape):
    experts, columns, rows = shape  # The floats are stored input-major.
    codes = torch.randint(16, (experts, rows, columns // 32, 32))
    scales = torch.randint(119, 123, codes.shape[:-1])
    values = torch.cat([E2M1, -E2M1])[codes] * 2.0 ** (scales[..., None] - 127)
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    packed = {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}
    return packed, values.flatten(2).mT.contiguous()


def write(kind, root):
    family, sizes, scale_type, skipped = KINDS[kind]
    saved = Saved(root / "packed", root / "floats")
    tiny_model(family, **sizes).bfloat16().save_pretrained(saved.folder)
    shutil.copytree(saved.folder, saved.dequantized)
    packed, floats = {}, {}
    for name, tensor in saved.tensors().items():
        if family == "gpt_oss" and name.endswith("q_proj.weight"):
            tensor /= 8  # At this width, attention would be so sharp as to magnify fp32's rounding.
        entries, values = {name: tensor}, tensor.float()
        if family == "gpt_oss":
            if name.endswith("_proj"):
                entries, values = random_mxfp4(name, tensor.shape)
        elif "_proj" in name and not name.startswith(skipped):
            entries, values = random_fp8(name, tensor.shape, scale_type)
        packed |= entries
        floats[name] = values
    save_file(packed, saved.folder / "model.safetensors")
    save_file(floats, saved.dequantized / "model.safetensors")

    scheme = MXFP4 if family == "gpt_oss" else FP8
    scheme = scheme | ({"modules_to_not_convert": skipped} if skipped else {})
    scheme |= {"scale_fmt": "ue8m0"} if scale_type == torch.float8_e8m0fnu else {}
    config = json.loads((saved.folder / "config.json").read_text())
    (saved.folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    return saved


_written = {}


def checkpoint(kind, tmp_path_factory):
    """Written once for all the tests of a process."""
    if kind not in _written:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            _written[kind] = write(kind, tmp_path_factory.mktemp(kind))
    return _written[kind]


def padding_bytes(kind, device):
    """Of one layer in the fast layout, where rows of 96 weights take the room of 128."""
    experts, rows, columns, bytes_per_block = 4, 2 * 32, 128 - 96, 17
    padded = kind == "gpt_oss_narrow" and device.type == "cuda"
    return padded * experts * rows * columns // 32 * bytes_per_block


def held_bytes(module):
    """The memory behind all its tensors."""
    tensors = [*module.parameters(), *module.buffers()]
    storages = (getattr(each, "_local_tensor", each).untyped_storage() for each in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


EXPERT = "model.layers.1.mlp.experts.1.up_proj.weight"
SCALES = f"{EXPERT}_scale_inv"
SHARED = "model.layers.1.mlp.shared_experts.down_proj.weight"
BLOCKS = "[128, 128] or [64, 64] or [32, 32]"
STACK = "model.layers.1.mlp.experts.down_proj"


def scheme_case(kind, key, value, rule):
    message = re.escape(f"{key} in config.json to be {rule}, got {value!r}")
    return pytest.param(kind, {"scheme": {key: value}}, ValueError, message, id=f"{key}-{value}")


def tensor_case(kind, name, change, error, rule, label):
    return pytest.param(kind, {"tensors": {name: change}}, error, f"{name}{rule}", id=label)


# Both loaders refuse these, in the same words.
each_fault = pytest.mark.parametrize(
    ("kind", "fault", "error", "message"),
    [
        *(
            (
                "deepseek",
                {"scheme": {"quant_method": method}},
                ValueError,
                f"quant_method in config.json to be fp8 or mxfp4.*, got {method!r}",
            )
            for method in ("quark", "bitsandbytes", None)
        ),
        scheme_case("deepseek", "activation_scheme", "static", "dynamic"),
        scheme_case("deepseek", "weight_block_size", [64, 128], BLOCKS),
        scheme_case("deepseek", "weight_block_size", None, BLOCKS),
        scheme_case("deepseek", "fmt", "e5m2", "e4m3 or float8_e4m3fn"),
        scheme_case("deepseek", "expert_dtype", "int4", "fp8 or fp4 or None"),
        scheme_case("deepseek", "scale_fmt", "e4m3", "float or ue8m0 or None"),
        ("deepseek", {"scheme": {"act_per_tensor": True}}, ValueError, "'act_per_tensor': True"),
        ("gpt_oss", {"scheme": {"group_size": 16}}, ValueError, "knows, got 'group_size': 16"),
        ("deepseek", {"swiglu_limit": 10}, ValueError, "swiglu_limit .* left out, as .*, got 10"),
        ("gpt_oss", {"swiglu_limit": -1.0}, ValueError, "swiglu_limit .* be positive, got -1.0"),
        ("gpt_oss", {"hidden_act": "gelu"}, ValueError, "hidden_act .* silu or swish or left out"),
        ("gpt_oss", {"norm_topk_prob": False}, ValueError, "norm_topk_prob .* true or left out"),
        ("qwen_bf16", {"scoring_func": "sigmoid"}, ValueError, "scoring_func .*, got 'sigmoid'"),
        ("qwen_bf16", {"routed_scaling_factor": 2.5}, ValueError, "routed_scaling_factor .* 1 or"),
        ("deepseek", {"expert_dtype": "int4"}, ValueError, "expert_dtype .* fp8.*, got 'int4'"),
        ("deepseek", {"scheme": MXFP4}, ValueError, "got mxfp4 for deepseek_v3"),
        ("gpt_oss", {"scheme": FP8}, ValueError, "got fp8 for gpt_oss"),
        (
            "gpt_oss",
            {"intermediate_size": 64},
            ValueError,
            r"gate_up_proj.* to have shape \[4, 128",
        ),
        ("deepseek", {"moe_intermediate_size": 256}, ValueError, "_proj.* to have shape"),
        tensor_case(
            "deepseek",
            SCALES,
            torch.t,
            ValueError,
            r" to have shape \[1, 2\], got \[2, 1\]",
            "turned",
        ),
        tensor_case(
            "deepseek",
            SCALES,
            torch.Tensor.int,
            TypeError,
            " to be float32 or .*, got torch.int32",
            "int",
        ),
        tensor_case("deepseek", SCALES, None, ValueError, ", got no such tensor", "no-scales"),
        tensor_case(
            "deepseek", SHARED, torch.Tensor.bfloat16, TypeError, " to be float8_e4m3fn", "floats"
        ),
        tensor_case(
            "gpt_oss", f"{STACK}_scales", torch.Tensor.float, TypeError, " to be uint8", "mx-float"
        ),
        tensor_case(
            "gpt_oss", f"{STACK}_scales", lambda t: t.mT, ValueError, " to have shape", "mx-turned"
        ),
        tensor_case("gpt_oss", f"{STACK}_scales", None, ValueError, ",", "mx-no-scales"),
    ],
)
