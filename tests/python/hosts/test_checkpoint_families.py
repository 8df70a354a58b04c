"""Each row of the table of families, on a checkpoint that transformers wrote, against its block."""

import copy
import importlib
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from evenmoe import Activation, MoE, comm
from evenmoe._checkpoint import Config
from evenmoe._checkpoint.families import FAMILIES, family_of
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
ABSENT = object()
# The keys below are spelled and valued as in the released configs, but for sizes and limits.
DEEPSEEK_V4 = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 24,
    "num_hash_layers": 1,
    "intermediate_size": ABSENT,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.0,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 8,
}
GEMMA_4 = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "num_experts_per_tok": ABSENT,
    "moe_intermediate_size": 24,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "hidden_size_per_layer_input": 0,
    "head_dim": 16,
    "global_head_dim": 16,
}
KIMI_K2 = LOW_RANK | {
    "model_type": "kimi_k2",
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.827,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
STEP = {
    "model_type": "step3p5",
    "moe_num_experts": 8,
    "moe_top_k": 2,
    "num_experts_per_tok": ABSENT,
    "moe_intermediate_size": 24,
    "share_expert_dim": 16,
    "moe_layers_enum": "1",
    "moe_router_activation": "sigmoid",
    "moe_router_scaling_factor": 3.0,
    "norm_expert_weight": True,
    "use_moe_router_bias": True,
    "need_fp32_gate": True,
    "swiglu_limits": [0.0, 0.75],
    "swiglu_limits_shared": [0.0, 1.5],
    "head_dim": 16,
    "sliding_window": 8,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
# Models of several parts, and the configs of their other parts.
WHOLES = {"gemma4": {}, "kimi_k25": {"vision_config": VISION}, "step3p7": {"vision_config": VISION}}
# Those that support.models lacks, by the type of their language model or of the whole.
CONFIGS = {
    "bailing_hybrid": LOW_RANK
    | {
        "num_experts": 16,
        "head_dim": 16,
        "num_shared_experts": 2,
        "expert_swiglu_limit_list": [0, 0.75],
        "share_expert_swiglu_limit_list": [0.5, 0],
    },
    "beam": GROUPED | {"num_experts": 8, "head_dim": 16, "mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v4": DEEPSEEK_V4,
    "deepseek_v4-hash": DEEPSEEK_V4 | {"num_hash_layers": 2},
    "gemma4": GEMMA_4,
    "kimi_k25": KIMI_K2,
    "step3p7": STEP,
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
# MoE.from_pretrained does not read these.
HOSTED = {
    "inkling2_text": {"n_routed_experts": 8, "moe_intermediate_size": 24, "mlp_up_softcap": 2.0}
}
# The defaults of a row, which transformers always writes out.
DEFAULTED = (
    *("hidden_act", "mlp_hidden_act", "n_group", "topk_group", "norm_topk_prob"),
    *("routed_scaling_factor", "n_shared_experts", "swiglu_alpha", "swiglu_limit", "rms_norm_eps"),
)


def released_config(name):
    kind, keys = name.split("-")[0], COMMON | (CONFIGS | HOSTED)[name]
    keys = {key: value for key, value in keys.items() if value is not ABSENT}
    return {"model_type": kind} | (WHOLES[kind] | {"text_config": keys} if kind in WHOLES else keys)


def config_of(model_type, **keys):
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **keys)


def tiny_model(name):
    """In fp32, with weights large enough that every part of layer 1's block matters."""
    import transformers

    config = config_of(**released_config(name))
    auto = transformers.AutoModel
    if config.model_type in WHOLES:
        auto = transformers.AutoModelForImageTextToText
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForCausalLM
    model = auto.from_config(config, experts_implementation="eager", attn_implementation="eager")
    for key, tensor in block_of(model).state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).topk(2).indices)
        else:
            tensor.normal_(mean=float("norm" in key or "scale" in key), std=0.15)
    return model.eval()


class Branch(torch.nn.Module):
    """Gemma 4 has no block: its layers call these three themselves."""

    def __init__(self, layer):
        super().__init__()
        self.router, self.experts = layer.router, layer.experts
        self.norm = layer.pre_feedforward_layernorm_2

    def forward(self, x):
        _, weights, ids = self.router(x.flatten(0, 1))
        return self.experts(self.norm(x.flatten(0, 1)), ids, weights)


def decoder_of(model):
    """A vision model beside it has one layer."""
    return next(module for module in model.modules() if len(getattr(module, "layers", ())) == 2)


def block_of(model):
    layer = decoder_of(model).layers[1]
    if hasattr(layer, "experts"):
        return Branch(layer)
    (block,) = (child for child in layer.children() if hasattr(child, "experts"))
    return block


def saved_block(name, folder, released=True):
    """Layer 1's. transformers would rename some of the released keys, or leave them out."""
    model = tiny_model(name)
    model.save_pretrained(folder, save_original_format=released)
    if released and name.split("-")[0] in (*WHOLES, "deepseek_v4"):
        edit(folder, lambda _: released_config(name))
    return block_of(model)


def compare(layer, block, device, *token_ids):
    """The output, and the gradient of the input."""
    x, grad = torch.randn(2, 19, 64, requires_grad=True), torch.randn(2, 19, 64)
    results = []
    for y in (layer(*(each.to(device) for each in (x, *token_ids))).cpu(), block(x, *token_ids)):
        y = (y[0] if isinstance(y, tuple) else y).view_as(x)
        results.append((y, {"x": torch.autograd.grad(y, x, grad)[0]}))
    assert_close(results[0][0], results[1][0])
    assert_gradients_close(results[0][1], results[1][1], x.dtype)


def edit(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_every_family_has_a_test():
    own_tests = {"deepseek_v2"}  # In test_checkpoints.py.
    here = {family_of(Config(released_config(name), "test")) for name in CONFIGS}
    assert here | set(models.FAMILIES) | own_tests == set(FAMILIES)


@pytest.mark.parametrize("released", [True, False], ids=["released", "stacked"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_layer_equals_transformers_block(device, name, released, tmp_path):
    block = saved_block(name, tmp_path, released)
    token_ids = [torch.randint(96, (2, 19))] if name.startswith("deepseek_v4") else []
    compare(MoE.from_pretrained(tmp_path, 1, device=device), block, device, *token_ids)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_rows_defaults_are_transformers(name):
    config = Config(config_of(name.split("-")[0]).to_dict(), "test")
    reads = FAMILIES[family_of(config)].reads
    ours = {key: reads[key] for key in DEFAULTED if key in reads}
    assert ours == {key: config.get(key) for key in ours} != {}


@pytest.mark.parametrize(
    "name",
    [
        "bailing_hybrid",
        "beam",
        "deepseek_v4-hash",
        "inkling2_text",
        "llama4_text",
        "nemotron_h-latent",
        *WHOLES,
    ],
)
def test_a_family_is_parallelized(name):
    hf, whole = importlib.import_module("evenmoe.hf"), tiny_model(name)
    if name == "step3p7" and not hasattr(block_of(whole).experts, "has_gate"):
        pytest.skip("this transformers has not yet given Step the experts interface")
    tokens, grads = torch.randint(1, 90, (2, 1, 9)), torch.randn(2, 1, 9, 64)

    def step(model, tokens, grad):
        y = decoder_of(model)(input_ids=tokens, use_cache=False)[0]
        return y.detach(), torch.autograd.grad(y, block_of(model).experts.down_proj, grad)[0]

    def on_rank(team):
        hf.parallelize(model := copies[team.rank], team, max_tokens=9)
        return step(model, tokens[team.rank], grads[team.rank])

    copies = [copy.deepcopy(whole) for _ in tokens]
    y, gradient = map(torch.cat, zip(*comm.run_threads(on_rank, 2), strict=True))
    expected, wanted = step(whole, tokens[:, 0], grads[:, 0])
    assert_close(y, expected)
    assert_gradients_close({"down": gradient}, {"down": wanted}, torch.float32)


@pytest.mark.parametrize("name", ["deepseek_v4", *WHOLES])
def test_the_whole_model_loads_from_its_released_config(name, tmp_path):
    import transformers

    block, x = saved_block(name, tmp_path), torch.randn(1, 9, 64)
    auto = transformers.AutoModelForImageTextToText if name in WHOLES else None
    model = importlib.import_module("evenmoe.hf").from_pretrained(tmp_path, model_class=auto)
    assert_close(block_of(model)(x), block(x))


def test_llama_4_with_two_picks_is_not_parallelized():
    hf, model = importlib.import_module("evenmoe.hf"), tiny_model("llama4_text")
    block_of(model).top_k = 2
    with pytest.raises(ValueError, match=r"num_experts_per_tok of .*1.feed_forward.* 1 .*, got 2"):
        comm.run_threads(lambda team: hf.parallelize(model, team), 1)
    assert not hasattr(model.model.layers[0].feed_forward.experts, "has_gate")


def test_the_parts_of_an_act_fn_are_watched():
    hf, experts = (
        importlib.import_module("evenmoe.hf"),
        block_of(tiny_model("inkling2_text")).experts,
    )
    arguments = torch.randn(5, 64), torch.randint(8, (5, 2)), torch.rand(5, 2)
    experts.config._experts_implementation = "evenmoe"
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    for cap in (2.0, 0.5):
        experts.act_fn.up_softcap.softcap = cap
        assert_close(compiled(*arguments), type(experts).forward.__wrapped__(experts, *arguments))
        assert hf.fused_activation(experts) == Activation("situ", gate_cap=4.0, up_cap=cap)
    experts.act_fn.up_softcap.register_forward_hook(lambda *_: None)
    assert hf.fused_activation(experts) is None


def test_kimi_k3(device, tmp_path):
    """transformers lacks it, so its block is written out here."""
    keys = {
        "model_type": "kimi_linear",
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "moe_intermediate_size": 24,
        "num_experts": 8,
        "num_experts_per_token": 2,
        "num_shared_experts": 2,
        "num_expert_group": 1,
        "topk_group": 1,
        "moe_renormalize": True,
        "moe_router_activation_func": "sigmoid",
        "routed_scaling_factor": 1.0,
        "routed_expert_hidden_size": 32,
        "latent_moe_use_norm": True,
        "rms_norm_eps": 1e-5,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
    }
    shapes = {
        "gate.weight": (8, 64),
        "gate.e_score_correction_bias": (8,),
        "routed_expert_norm.weight": (32,),
        "routed_expert_down_proj.weight": (32, 64),
        "routed_expert_up_proj.weight": (64, 32),
    }
    mlps = [[f"experts.{e}.w{n}.weight" for n in (1, 3, 2)] for e in range(8)]
    mlps.append([f"shared_experts.{n}_proj.weight" for n in ("gate", "up", "down")])
    for names, size in zip(mlps, [(24, 32)] * 8 + [(48, 64)], strict=True):
        shapes |= zip(names, (size, size, size[::-1]), strict=True)
    state = {name: torch.randn(shape) / 3 for name, shape in shapes.items()}
    stem = "language_model.model.layers.1.block_sparse_moe."
    save_file({stem + name: t for name, t in state.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "kimi_k3", "text_config": keys})
    )

    def mlp(x, gate, up, down):
        g, u = x @ state[gate].T, x @ state[up].T
        return (4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh()) @ state[down].T

    def block(x):
        scores = (x @ state["gate.weight"].T).sigmoid()
        ids = (scores + state["gate.e_score_correction_bias"]).topk(2).indices
        weights = scores * torch.zeros_like(scores).scatter(-1, ids, 1)
        latent = x @ state["routed_expert_down_proj.weight"].T
        y = sum(weights[..., e, None] * mlp(latent, *mlps[e]) for e in range(8))
        y = y / weights.sum(-1, keepdim=True)
        y = (
            y
            / (y.square().mean(-1, keepdim=True) + 1e-5).sqrt()
            * state["routed_expert_norm.weight"]
        )
        return y @ state["routed_expert_up_proj.weight"].T + mlp(x, *mlps[8])

    compare(MoE.from_pretrained(tmp_path, 1, device=device), block, device)
    edit(tmp_path, lambda _: keys)  # transformers would take it for a plain Kimi Linear.
    with pytest.raises(
        ValueError, match=r"routed_expert_hidden_size in config.json to be left out"
    ):
        importlib.import_module("evenmoe.hf").from_pretrained(tmp_path)


@pytest.mark.parametrize("limits", [[0.0], [0.0, -1.0], [0.0, "7"], 7.0], ids=str)
def test_bad_limits_for_a_layer_are_refused(limits, tmp_path):
    saved_block("step3p7", tmp_path)
    edit(tmp_path, lambda c: c | {"text_config": c["text_config"] | {"swiglu_limits": limits}})
    with pytest.raises(
        ValueError, match=r"swiglu_limits in config.json to (be a list|hold numbers)"
    ):
        MoE.from_pretrained(tmp_path, 1)


def test_a_hash_table_is_checked_and_run_by_the_command(tmp_path):
    saved_block("deepseek_v4-hash", tmp_path)
    command = ["run", "--model", str(tmp_path), "--layer", "1", "--tokens", "8", "--device", "cpu"]
    assert main(command) == 0
    state = load_file(path := tmp_path / "model.safetensors")
    (name,) = (name for name in state if name.endswith("layers.1.ffn.gate.tid2eid"))
    for table, error, rule in (
        (state[name] + 1, ValueError, "hold experts from 0 to 7, got 8"),
        (state[name].float(), TypeError, "be int32 or int64"),
    ):
        save_file(state | {name: table}, changed := tmp_path / "changed")
        changed.replace(path)
        with pytest.raises(error, match=f"tid2eid to {rule}"):
            MoE.from_pretrained(tmp_path, 1)


@pytest.mark.parametrize(
    ("name", "key", "value", "allowed"),
    [
        ("glm4_moe", "scoring_func", "softmax", "sigmoid"),
        ("glm4_moe", "num_hash_layers", 1, "0"),
        ("glm4_moe", "activation_situ_beta", 4.0, ""),
        ("deepseek_v4", "norm_topk_prob", False, "true"),
        ("step3p7", "swiglu_limit", 7.0, ""),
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
