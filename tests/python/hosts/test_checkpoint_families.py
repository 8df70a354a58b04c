"""Each row of the table of families, on a checkpoint that transformers wrote, against its block."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from evenmoe import MoE, comm
from evenmoe._checkpoint.families import FAMILIES
from evenmoe._tools.cli import main
from support import assert_close, models
from support.backward import assert_gradients_close
from support.models import COMMON

QWEN = {"num_experts": 8, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 16}
GROUPED = {"n_routed_experts": 8, "moe_intermediate_size": 24, "n_group": 4, "topk_group": 2}
GLM = GROUPED | {"routed_scaling_factor": 1.5, "first_k_dense_replace": 1, "head_dim": 16}
LOW_RANK = models.FAMILIES["deepseek_v3"]
CLAMPED = {"swiglu_limit": 1.0, "mlp_layer_types": ["sparse", "sparse"]}
NEMOTRON = GROUPED | {
    "moe_shared_expert_intermediate_size": 16,
    "layers_block_type": ["moe", "moe"],
    "routed_scaling_factor": 2.5,
}
# Those that support.models lacks, by the type of their language model.
CONFIGS = {
    "deepseek_v32": LOW_RANK,
    "dots1": GLM | {"n_shared_experts": 2},
    "exaone_moe": {"num_experts": 8, "moe_intermediate_size": 24, "first_k_dense_replace": 1},
    "flex_olmo": {"num_experts": 4},
    "glm4_moe": GLM,
    "glm4_moe_lite": LOW_RANK,
    "glm4v_moe_text": GLM,
    "glm5_next_text": LOW_RANK | CLAMPED | {"qk_rope_head_dim": 0},
    "glm_moe_dsa": LOW_RANK,
    "kimi_linear": {"num_experts": 8, "moe_intermediate_size": 24, "num_experts_per_token": 2},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 8},
    "minimax": {"num_local_experts": 4},
    "minimax_m2": {"num_local_experts": 8, "head_dim": 16},
    "minimax_m3_vl_text": {"num_local_experts": 8, "shared_intermediate_size": 16} | CLAMPED,
    "nemotron_h": NEMOTRON,
    "nemotron_h-latent": NEMOTRON | {"moe_latent_size": 32},
    "qwen2_moe": QWEN,
    "qwen3_5_moe_text": QWEN | {"head_dim": 16},
    "qwen3_next": QWEN | {"head_dim": 16},
    "solar_open": GROUPED | {"head_dim": 16},
}
# The defaults of a row, which transformers always writes out.
DEFAULTED = (
    *("hidden_act", "mlp_hidden_act", "n_group", "topk_group", "norm_topk_prob"),
    *("routed_scaling_factor", "n_shared_experts", "swiglu_alpha", "swiglu_limit"),
)


def saved_block(name, folder, **options):
    """Layer 1's, in fp32 and with weights large enough that every part matters."""
    import transformers

    config = transformers.AutoConfig.for_model(name.split("-")[0], **COMMON | CONFIGS[name])
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    model = auto.from_config(config, experts_implementation="eager", attn_implementation="eager")
    layer = getattr(model, "model", model).layers[1]
    (block,) = (child for child in layer.children() if hasattr(child, "experts"))
    for tensor in block.state_dict().values():
        tensor.normal_(std=0.15)
    model.save_pretrained(folder, **options)
    return block.eval()


def edit(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_every_family_has_a_test():
    own_tests = {"deepseek_v2", "kimi_k2"}  # In test_checkpoints.py and test_checkpoint_files.py.
    here = {name.split("-")[0].removesuffix("_text") for name in CONFIGS}
    assert here | set(models.FAMILIES) | own_tests == set(FAMILIES)


@pytest.mark.parametrize("released", [True, False], ids=["released", "stacked"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_layer_equals_transformers_block(device, name, released, tmp_path):
    block = saved_block(name, tmp_path, save_original_format=released)
    layer = MoE.from_pretrained(tmp_path, 1, device=device)
    x, grad = torch.randn(2, 19, 64, requires_grad=True), torch.randn(2, 19, 64)
    results = []
    for y in (layer(x.to(device)).cpu(), block(x)):
        y = (y[0] if isinstance(y, tuple) else y).view_as(x)
        results.append((y, {"x": torch.autograd.grad(y, x, grad)[0]}))
    assert_close(results[0][0], results[1][0])
    assert_gradients_close(results[0][1], results[1][1], x.dtype)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_rows_defaults_are_transformers(name):
    import transformers

    from evenmoe._checkpoint import Config

    kind = name.split("-")[0]
    config = Config(transformers.AutoConfig.for_model(kind).to_dict(), "test")
    reads = FAMILIES[kind.removesuffix("_text")].reads
    ours = {key: reads[key] for key in DEFAULTED if key in reads}
    assert ours == {key: config.get(key) for key in ours} != {}


@pytest.mark.parametrize(
    ("name", "key", "value", "allowed"),
    [
        ("glm4_moe", "scoring_func", "softmax", "sigmoid"),
        ("minimax_m2", "routed_scaling_factor", 2.0, "1"),
        ("qwen3_5_moe_text", "norm_topk_prob", False, "true"),
        ("qwen3_next", "moe_latent_size", 32, ""),
    ],
)
def test_a_key_that_the_family_would_ignore_is_refused(name, key, value, allowed, tmp_path):
    saved_block(name, tmp_path)
    edit(tmp_path, lambda config: config | {key: value})
    with pytest.raises(ValueError, match=f"{key} in config.json to be {allowed}.*left out"):
        MoE.from_pretrained(tmp_path, 1)


def test_a_key_that_says_what_the_family_does_is_taken(tmp_path):
    block, x = saved_block("minimax_m2", tmp_path), torch.randn(1, 9, 64)
    edit(tmp_path, lambda config: config | {"scoring_func": "sigmoid", "use_routing_bias": True})
    assert_close(MoE.from_pretrained(tmp_path, 1)(x), block(x))


def test_latent_experts_are_split_and_run_by_the_command(tmp_path, capsys):
    block, x = saved_block("nemotron_h-latent", tmp_path), torch.randn(2, 1, 9, 64)

    def on_rank(team):
        return MoE.from_pretrained(tmp_path, 1, group=team, max_tokens=9)(x[team.rank])

    assert_close(torch.cat(comm.run_threads(on_rank, 2)), block(x[:, 0]))
    assert main(["run", "--model", str(tmp_path), "--tokens", "8", "--device", "cpu"]) == 0
    assert "H=32, I=24, E=8, K=2" in capsys.readouterr().out


def test_llama_4_is_transposed_only_where_it_is_stacked(tmp_path):
    """Its released fp8 checkpoints hold each expert as three nn.Linear."""
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 64}
    config = COMMON | sizes | {"model_type": "llama4_text"}
    block, x = "model.layers.0.feed_forward.", torch.randn(5, 64)
    state = {block + "router.weight": torch.zeros(2, 64)}
    gate, up, down = matrices = torch.randn(3, 64, 64) / 8
    for owner in ("experts.0", "experts.1", "shared_expert"):
        for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
            state[f"{block}{owner}.{name}_proj.weight"] = matrix.clone()
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = sum((torch.nn.functional.silu(r @ gate.T) * (r @ up.T)) @ down.T for r in (x, x / 2))
    assert_close(MoE.from_pretrained(tmp_path)(x), expected)


def test_a_gate_and_an_up_apart_are_not_taken_for_interleaved_ones(tmp_path):
    models.tiny_model("gpt_oss").save_pretrained(tmp_path)
    state, stem = load_file(path := tmp_path / "model.safetensors"), "model.layers.0.mlp.experts."
    for expert, matrix in enumerate(state.pop(stem + "gate_up_proj")):
        for first, name in enumerate(("gate", "up")):
            state[f"{stem}{expert}.{name}_proj.weight"] = matrix.T[first::2].contiguous()
    save_file(state, path)
    with pytest.raises(ValueError, match=f"to hold {stem}gate_up_proj, got no such tensor"):
        MoE.from_pretrained(tmp_path)
