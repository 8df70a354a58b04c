"""MoE.from_pretrained, on checkpoints that transformers wrote."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from evenmoe import MoE
from support import assert_close, assert_identical
from support.models import COMMON, FAMILIES, block_output, each_family, moe_block, rms, tiny_model

INDEX = "model.safetensors.index.json"
ROUTER = "model.layers.1.mlp.gate.weight"


@each_family
@pytest.mark.parametrize(
    "options",
    [{"max_shard_size": "40KB"}, {"save_original_format": False}],
    ids=["shards", "stacked"],
)
def test_a_layer_equals_transformers_block(device, family, options, tmp_path):
    model, x = tiny_model(family), torch.randn(2, 19, 64)
    model.save_pretrained(tmp_path, **options)
    layer = MoE.from_pretrained(tmp_path, layer=1, device=device)
    assert_close(layer(x.to(device)), block_output(model, x))


def test_a_router_that_computes_in_fp32_keeps_its_fp32_weights(device, tmp_path):
    model, x = tiny_model("deepseek_v3"), torch.randn(300, 64, dtype=torch.bfloat16, device=device)
    model.save_pretrained(tmp_path)
    exact, layer = (
        MoE.from_pretrained(tmp_path, 1, device=device, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert_identical(layer.route(x)[1], exact.route(x.float())[1])
    assert layer(x).dtype == layer.down.dtype == torch.bfloat16


@pytest.mark.parametrize("keys", [{"swiglu_limit": 10.0}, {"swiglu_alpha": 1.0}], ids=min)
def test_gpt_oss_gate_follows_its_config(keys, tmp_path):
    import evenmoe.hf

    model, x = tiny_model("gpt_oss", **keys), torch.randn(2, 19, 64)
    model.save_pretrained(tmp_path)
    vars(moe_block(model).experts).update(limit=7.0, alpha=1.702)
    usual = block_output(model, x)
    vars(moe_block(model).experts).update({k.removeprefix("swiglu_"): v for k, v in keys.items()})
    expected = block_output(model, x)
    assert rms(usual - expected) > 0.01 * rms(expected)
    assert_close(MoE.from_pretrained(tmp_path, 1)(x), expected)
    assert_close(block_output(evenmoe.hf.from_pretrained(tmp_path), x), expected)


@pytest.mark.parametrize("method", ["greedy", "group_limited_greedy"])
def test_deepseek_v2_rates_a_group_by_its_best_expert(device, method, tmp_path):
    import transformers

    sizes = (
        COMMON | FAMILIES["deepseek_v3"] | {"topk_method": method, "routed_scaling_factor": 16.0}
    )
    model = transformers.DeepseekV2ForCausalLM(transformers.DeepseekV2Config(**sizes))
    model.save_pretrained(tmp_path)
    x = torch.randn(2, 19, 64)
    expected = block_output(model, x)
    assert_close(MoE.from_pretrained(tmp_path, 1, device=device)(x.to(device)), expected)
    as_v3 = {"model_type": "deepseek_v3", "scoring_func": "softmax", "norm_topk_prob": False}
    edit(tmp_path / "config.json", **as_v3)
    assert_close(MoE.from_pretrained(tmp_path, 1)(x), expected)


def test_the_type_is_the_checkpoints_unless_given(tmp_path):
    tiny_model("deepseek_v3").bfloat16().save_pretrained(tmp_path)
    layer = MoE.from_pretrained(str(tmp_path), 1)
    assert {parameter.dtype for parameter in layer.parameters()} == {torch.bfloat16}
    assert layer.score_bias.dtype == torch.float32
    assert_identical(MoE.from_pretrained(tmp_path, 1, dtype=torch.float32).down, layer.down.float())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Qwen with a dense first layer, in many shards."""
    folder = tmp_path_factory.mktemp("qwen")
    model = tiny_model("qwen3_moe", num_hidden_layers=3, mlp_only_layers=[0])
    model.save_pretrained(folder, max_shard_size="30KB")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def shards(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def hub(monkeypatch):
    """Serves a folder as a hub model, and lists what was downloaded."""

    def serve(folder):
        downloads = []

        def download(repo_id, filename, *, revision):
            assert (repo_id, revision) == ("someone/model", "v1")
            if not (folder / filename).exists():
                response = SimpleNamespace(headers={}, request=None)  # Its HTTP client varies.
                raise huggingface_hub.errors.RemoteEntryNotFoundError("absent", response=response)
            downloads.append(filename)
            return str(folder / filename)

        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        return downloads

    return serve


def test_only_the_layers_shards_are_downloaded(saved, hub):
    downloads = hub(saved)
    layer = MoE.from_pretrained("someone/model", 1, revision="v1")
    needed = {
        file for name, file in shards(saved).items() if name.startswith("model.layers.1.mlp.")
    }
    assert needed < set(shards(saved).values())
    assert sorted(downloads) == sorted(["config.json", INDEX, *needed])
    assert_identical(layer.gate_up, MoE.from_pretrained(saved, 1).gate_up)


def test_a_hub_model_of_one_file(tmp_path, hub):
    tiny_model("mixtral").save_pretrained(tmp_path)
    downloads = hub(tmp_path)
    MoE.from_pretrained("someone/model", revision="v1")
    assert downloads == ["config.json", "model.safetensors"]


def test_loading_does_not_import_transformers(saved):
    script = "import sys, evenmoe; evenmoe.MoE.from_pretrained(sys.argv[1], 1); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, saved], text=True).split()
    assert "evenmoe" in modules
    assert "transformers" not in modules


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (0, "got 0, which is dense; the first with experts is 1"),
        (3, "from 0 to 2, got 3"),
        (-1, "got -1"),
    ],
)
def test_a_layer_without_experts(saved, layer, message):
    with pytest.raises(ValueError, match=f"^MoE.from_pretrained: expected layer .*{message}"):
        MoE.from_pretrained(saved, layer)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "qwen3"},
            "model_type in config.json to be one of .* such as qwen3_moe, .*, got 'qwen3'",
        ),
        ({"hidden_act": "mish"}, "hidden_act in config.json to be one of .*, got 'mish'"),
        ({"hidden_size": None}, "hidden_size in config.json to be an integer, got None"),
        ({"moe_intermediate_size": 16}, r"gate_proj.weight to have shape \[16, 64\] .* \[24, 64\]"),
        ({"quantization_config": "fp8"}, "quantization_config .* an object, got 'fp8'"),
    ],
)
def test_a_config_that_does_not_fit(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        MoE.from_pretrained(folder, 1)


def test_a_missing_or_truncated_shard_is_named(folder):
    shard = folder / shards(folder)[ROUTER]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{shard.name} to be a whole safetensors file"):
        MoE.from_pretrained(folder, 1)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"to hold {shard.name}, got no such file"):
        MoE.from_pretrained(folder, 1)


def test_a_missing_tensor_is_named(folder):
    lost = "model.layers.1.mlp.experts.5.up_proj.weight"
    edit(
        folder / INDEX,
        weight_map={name: file for name, file in shards(folder).items() if name != lost},
    )
    with pytest.raises(ValueError, match=f"to hold {lost}"):
        MoE.from_pretrained(folder, 1)


def test_quantised_tensors_are_refused(folder):
    shard = folder / shards(folder)[ROUTER]
    save_file({name: t.to(torch.float8_e4m3fn) for name, t in load_file(shard).items()}, shard)
    with pytest.raises(TypeError, match=r"be unquantised .*, got torch.float8_e4m3fn"):
        MoE.from_pretrained(folder, 1)


def test_an_index_may_not_point_outside_its_folder(folder):
    edit(folder / INDEX, weight_map=shards(folder) | {ROUTER: "../other.safetensors"})
    with pytest.raises(ValueError, match="name files in its own folder"):
        MoE.from_pretrained(folder, 1)


def test_pickles_are_not_read(saved, tmp_path):
    shutil.copy(saved / "config.json", tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickles are not read"):
        MoE.from_pretrained(tmp_path, 1)


def test_a_folder_that_does_not_exist(tmp_path):
    with pytest.raises(FileNotFoundError, match="be a folder or a hub id"):
        MoE.from_pretrained(tmp_path / "absent")
