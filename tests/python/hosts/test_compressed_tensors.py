"""Checkpoints that the compressed-tensors library wrote, against its own decompression."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from evenmoe import MoE, comm
from support import assert_close, models, skip_without

EXACT = {"dtype": torch.float32, "quantize_activations": False}
BLOCK = "model.layers.1.mlp."
EXPERT = BLOCK + "experts.0.gate_proj.weight"
MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
FP8, INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
# A preset of the library's or the weights' arguments, I, and the formats of gate_up and down.
CASES = {
    "fp8-channel": ("FP8_DYNAMIC", 40, "fp8_channel", "fp8_channel"),
    "fp8-tensor": (FP8 | {"strategy": "tensor"}, 40, "fp8_channel", "fp8_channel"),
    "fp8-block": ("FP8_BLOCK", 128, "fp8_block", "fp8_block"),
    "fp8-short-block": ("FP8_BLOCK", 160, "fp8_row", "fp8_block"),
    "fp8-group": (FP8 | {"strategy": "group", "group_size": 128}, 128, "fp8_row", "fp8_row"),
    "int8-channel": ("W8A8", 40, "int8_channel", "int8_channel"),
    "mxfp4": ("MXFP4A16", 96, "mxfp4", "mxfp4"),
    "mxfp8": ("MXFP8", 96, "mxfp8", "mxfp8"),
}


def group(preset, target):
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    if isinstance(preset, str):
        return preset_name_to_scheme(preset, [target])
    return QuantizationScheme(targets=[target], weights=preset)


def linears(tensors):
    """The library compresses nn.Linear, and transformers' experts are one tensor."""
    root = nn.Module()
    for name, weight in tensors.items():
        *path, last, _ = name.split(".")
        parent = root
        for step in path:
            parent = parent._modules.setdefault(step, nn.Module())
        parent.add_module(last, nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
    root.load_state_dict(tensors, assign=True)
    return root.requires_grad_(False)


def calibrate(linear):
    from compressed_tensors.quantization.utils import calculate_qparams

    rounding, scale = linear.quantization_scheme.weights, linear.weight_scale
    size = rounding.block_structure or [
        whole // count for whole, count in zip(linear.weight.shape, [*scale.shape, 1], strict=False)
    ]
    largest = nn.functional.max_pool2d(linear.weight.abs()[None], size, ceil_mode=True)[0]
    scale.copy_(calculate_qparams(-largest, largest, rounding)[0].view_as(scale))


def write(folder, width, groups, ignore=()):
    """Saves a compressed model, and returns the same model after the library's decompression."""
    skip_without("compressed_tensors")
    import transformers
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    sizes = {"hidden_size": 256, "moe_intermediate_size": width, "n_routed_experts": 8}
    models.tiny_model("deepseek_v3", **sizes).save_pretrained(folder / "plain")
    shutil.copy(folder / "plain/config.json", folder)
    plain = load_file(folder / "plain/model.safetensors")
    chosen = {n: plain.pop(n) for n in list(plain) if n.startswith(BLOCK) and "_proj." in n}
    root = linears({name: w * (2 if "up_proj" in name else 1) for name, w in chosen.items()})
    schemes = {f"group_{i}": group(*each) for i, each in enumerate(groups)}
    apply_quantization_config(root, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    for module in root.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    save_file(plain | root.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(root)
    weights = {name: root.get_parameter(name).float().contiguous() for name in chosen}
    save_file(plain | weights, folder / "plain/model.safetensors")
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder / "plain", experts_implementation="eager").requires_grad_(False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    cache = {}

    def get(case):
        if case not in cache:
            folder, (preset, width, *_) = tmp_path_factory.mktemp(case), CASES[case]
            cache[case] = folder, write(folder, width, [(preset, "Linear")])
        return cache[case]

    return get


@pytest.mark.parametrize("case", CASES)
def test_a_layer_stays_packed_and_equals_the_decompressed_one(device, saved, case):
    (folder, model), x = saved(case), torch.randn(1, 19, 256)
    layer = MoE.from_pretrained(folder, 1, device=device, **EXACT)
    plain = MoE.from_pretrained(folder / "plain", 1)
    assert (layer.gate_up.format, layer.down.format) == CASES[case][2:]
    for name in MATRICES:
        assert torch.equal(
            getattr(layer, name).dequantize().squeeze(0).cpu(), getattr(plain, name).detach()
        )
    assert_close(layer(x.to(device)).cpu(), models.block_output(model, x))


@pytest.mark.parametrize("case", ["fp8-tensor", "mxfp4"])
def test_each_rank_reads_its_own_experts(saved, case):
    (folder, model), x = saved(case), torch.randn(2, 1, 9, 256)

    def on_rank(team):
        return MoE.from_pretrained(folder, 1, group=team, max_tokens=9, **EXACT)(x[team.rank])

    assert_close(torch.cat(comm.run_threads(on_rank, 2)), models.block_output(model, x[:, 0]))


@pytest.mark.parametrize("case", CASES)
def test_activations_are_quantised_only_as_the_checkpoint_asks(saved, case):
    layer = MoE.from_pretrained(saved(case)[0], 1)
    assert layer.quantize_activations == (CASES[case][0] == "FP8_BLOCK")


def test_schemes_are_mixed_and_modules_left_out(tmp_path):
    groups = [("MXFP4A16", "re:.*(gate|up)_proj"), ("FP8_DYNAMIC", "re:.*down_proj")]
    model = write(tmp_path, 64, groups, ignore=["re:.*shared_experts.*"])
    layer, x = MoE.from_pretrained(tmp_path, 1), torch.randn(1, 19, 256)
    assert (layer.gate_up.format, layer.down.format) == ("mxfp4", "fp8_channel")
    assert layer.shared_down.dtype == torch.float32
    assert_close(layer(x), models.block_output(model, x))


def altered(source, folder, path=None, value=None, tensors=None):
    config = json.loads((source / "config.json").read_text())
    if path is not None:
        *parents, key = "quantization_config", *path
        scope = config
        for parent in parents:
            scope = scope[parent]
        scope[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    state = load_file(source / "model.safetensors") | (tensors or {})
    save_file({k: v for k, v in state.items() if v is not None}, folder / "model.safetensors")
    return folder


def test_minimax_spells_mxfp8_its_own_way(saved, tmp_path):
    (folder, model), x = saved("mxfp8"), torch.randn(1, 19, 256)
    scales = {k: v for k, v in load_file(folder / "model.safetensors").items() if "_scale" in k}
    renamed = dict.fromkeys(scales) | {f"{name}_inv": each for name, each in scales.items()}
    scheme = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "activation_scheme": "dynamic"}
    layer = MoE.from_pretrained(altered(folder, tmp_path, (), scheme, renamed), 1)
    assert layer.down.format == "mxfp8"
    assert_close(layer(x), models.block_output(model, x))


GROUP = "config_groups", "group_0"


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("transform_config",), {"config_groups": {}}, "knows, got 'transform_config'"),
        (("sparsity_config",), {"format": "sparse-24-bitmask"}, "knows, got 'sparsity_config'"),
        (("config_groups",), None, "config_groups in config.json to be an object"),
        ((*GROUP, "output_activations"), FP8, "group_0'] .*knows, got 'output_activations'"),
        ((*GROUP, "weights", "num_bits"), 6, "weights in .* one of .*, got 'float6 channel'"),
        ((*GROUP, "weights", "symmetric"), False, "symmetric in config.json to be true, got False"),
        ((*GROUP, "weights", "actorder"), "group", "actorder in .* or null, got 'group'"),
        ((*GROUP, "input_activations", "dynamic"), False, "dynamic in config.json to be true"),
    ],
)
def test_a_key_that_would_change_the_numbers_is_refused(saved, path, value, message, tmp_path):
    with pytest.raises(ValueError, match=f"^MoE.from_pretrained: expected .*{message}"):
        MoE.from_pretrained(altered(saved("fp8-channel")[0], tmp_path, path, value), 1)


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ({f"{EXPERT}_scale": None}, TypeError, f"or have {EXPERT}_scale beside it"),
        ({f"{EXPERT}_scale": torch.ones(1)}, ValueError, r"_scale to have shape \[40, 1\], got"),
        ({EXPERT: torch.ones(40, 256)}, TypeError, f"{EXPERT} to be float8_e4m3fn, got"),
        ({f"{EXPERT}_zero_point": torch.ones(40, 1)}, ValueError, "a place for .*_zero_point"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(saved, tensors, error, message, tmp_path):
    with pytest.raises(error, match=f"^MoE.from_pretrained: expected .*{message}"):
        MoE.from_pretrained(altered(saved("fp8-channel")[0], tmp_path, tensors=tensors), 1)
