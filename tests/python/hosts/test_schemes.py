"""Each quantisation scheme through both loaders, against its own decompression."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

from evenmoe import MoE, QuantizedTensor, comm
from hosts import test_checkpoint_families as families
from support import assert_close, assert_identical, packers, schemes, skip_without
from support.backward import assert_gradients_close
from support.ep import on_cpu, timeout_on, worlds
from support.models import block_output, moe_block, rms, tiny_model
from support.quantized_models import held_bytes
from support.schemes import CASES

EXACT = {"dtype": torch.float32, "quantize_activations": False}
MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
each_case = pytest.mark.parametrize("case", CASES)


def load(folder, **options):
    import evenmoe.hf

    return evenmoe.hf.from_pretrained(folder, attn_implementation="eager", **options)


@pytest.fixture
def saved(case, tmp_path_factory):
    return schemes.checkpoint(case, tmp_path_factory)


@pytest.fixture
def tokens():
    return torch.randint(1, 96, (2, 7))


def assert_saves_as(model, tensors, folder, **options):
    model.save_pretrained(folder, **options)
    assert_holds(folder, tensors)


def assert_holds(folder, tensors):
    written = load_file(folder / "model.safetensors")
    assert written.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert_identical(written[name], tensor)


@each_case
def test_a_layer_stays_packed_and_equals_the_decompressed_one(device, case, saved):
    layer = MoE.from_pretrained(saved.folder, 1, device=device, **EXACT)
    plain, row = MoE.from_pretrained(saved.dequantized, 1, dtype=torch.float32), CASES[case]
    formats = [getattr(each, "format", "floats") for each in (layer.gate_up, layer.down)]
    assert formats == [row.gate_up, row.down or row.gate_up]
    for name in MATRICES:
        got, expected = getattr(layer, name), getattr(plain, name).detach()
        got = got.dequantize().squeeze(0) if isinstance(got, QuantizedTensor) else got.detach()
        # NVFP4's two scales are multiplied in another order, or divided.
        ulps = 4 * torch.finfo().eps if row.gate_up == "nvfp4" else 0
        torch.testing.assert_close(got.cpu(), expected, rtol=ulps, atol=0)
    x = torch.randn(19, 256)
    assert_close(layer(x.to(device)).cpu(), plain(x))
    assert MoE.from_pretrained(saved.folder, 1, device="meta").quantize_activations == row.rounds


@each_case
def test_a_model_stays_packed_gives_its_logits_and_saves_as_it_came(
    device, case, saved, tokens, tmp_path
):
    model = load(saved.folder, dtype=torch.float32)
    experts = moe_block(model).experts
    assert getattr(experts, "quantize_activations", True) == CASES[case].rounds
    experts.quantize_activations = False
    got = model.to(device)(tokens.to(device)).logits
    assert_close(got.cpu(), saved.reference()(tokens).logits)
    assert_saves_as(model.bfloat16(), saved.tensors(), tmp_path)
    scheme = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    if (beside := saved.folder / "hf_quant_config.json").exists():
        assert scheme == json.loads(beside.read_text()) | {"quant_method": "modelopt"}
    elif case != "minimax-m2":  # Whose config is transformers' own, with all its defaults.
        assert (
            scheme == json.loads((saved.folder / "config.json").read_text())["quantization_config"]
        )
    # The most is for the narrowest int4 rows, each of which has a scale and a zero point.
    assert held_bytes(model.cpu()) <= 1.1 * saved.bytes_of("")


@pytest.mark.parametrize("case", ["modelopt-nvfp4", "gptq", "deepseek-v4"])
def test_a_model_is_reloaded_copied_and_pickled(device, saved, tokens, tmp_path):
    model, tokens = load(saved.folder).to(device), tokens.to(device)
    model.save_pretrained(tmp_path / "again", save_original_format=False, max_shard_size="200KB")
    pickled = pickle.dumps(model)
    assert b"evenmoe._" not in pickled
    assert b"evenmoe.hf._" not in pickled
    for other in (load(tmp_path / "again").to(device), copy.deepcopy(model), pickle.loads(pickled)):
        assert_identical(other(tokens).logits, model(tokens).logits)
    assert_saves_as(other, saved.tensors(), tmp_path)


@pytest.mark.parametrize("case", ["awq"])
def test_a_model_compiles_whole_and_passes_gradients(device, saved, tokens):
    skip_without("accelerate")
    torch.compiler.reset()
    model, report = load(saved.folder, device_map=str(device), output_loading_info=True, **EXACT)
    assert not any(report.values())
    results = []
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for each, place in ((compiled, device), (saved.reference(), "cpu")):
        x = each.get_input_embeddings()(tokens.to(place)).detach().requires_grad_()
        logits = each(inputs_embeds=x, use_cache=False).logits
        results.append({"x": torch.autograd.grad(logits.square().sum(), x)[0].cpu()})
    assert_gradients_close(*results, torch.float32)


@pytest.mark.parametrize("case", ["modelopt-fp8"])
def test_static_scales_round_the_activations(device, saved):
    stem, tensors = "model.layers.1.mlp.experts.{}.{}_proj.input_scale", saved.tensors()
    layer = MoE.from_pretrained(saved.folder, 1, device=device, dtype=torch.float32)
    for matrices, names in ((layer.gate_up, ("gate", "up")), (layer.down, ("down",))):
        expected = [max(tensors[stem.format(e, name)] for name in names) for e in range(4)]
        assert_identical(matrices.input_scales.cpu(), torch.stack(expected))
    x = torch.randn(40, 256, device=device)
    weights, ids = layer.route(x)
    models = (
        load(saved.folder, dtype=torch.float32, quantize_activations=q) for q in (None, False)
    )
    on, off = (moe_block(model).experts.to(device)(x, ids, weights) for model in models)
    assert 0.01 < rms(on - off) / rms(off) < 1 / 8


@pytest.mark.parametrize("case", ["nvfp4", "modelopt-nvfp4", "modelopt-fp8"])
def test_what_is_written_is_saved(device, saved, tmp_path):
    model = load(saved.folder).to(device)
    matrices = moe_block(model).experts.gate_up_proj
    scales = matrices.scales if matrices.global_scales is None else matrices.global_scales
    scales[1, matrices.shape[1] // 2 :] *= 2
    matrices.data[2].copy_(matrices.data[0])
    if matrices.input_scales is not None:
        matrices.input_scales[3] = 0.01
    model.save_pretrained(tmp_path)
    again = MoE.from_pretrained(tmp_path, 1, device=device).gate_up
    assert_close(again.dequantize(), matrices.dequantize())
    assert matrices.input_scales is None or torch.equal(again.input_scales, matrices.input_scales)
    scales[1, 0] *= 2
    with pytest.raises(
        ValueError, match=r"^save_pretrained: .*experts.1.gate_proj.* one value for"
    ):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("case", ["modelopt-fp8", "awq"])
def test_each_rank_reads_its_own_experts(saved):
    x = torch.randn(2, 1, 9, 256)

    def on_rank(team):
        layer = MoE.from_pretrained(saved.folder, 1, group=team, max_tokens=9, **EXACT)
        return layer(x[team.rank])

    expected = block_output(saved.reference(), x[:, 0])
    assert_close(torch.cat(comm.run_threads(on_rank, 2)), expected)


def split_and_save(rank, source, tokens, folder):
    import evenmoe.hf

    model = load(source, **EXACT).to(rank.device)
    options = {"max_tokens": 7, "balance": "exact", "timeout": timeout_on(rank.device)}
    evenmoe.hf.parallelize(model, rank.group, **options)
    with torch.no_grad():
        logits = model(tokens[rank.index, None].to(rank.device)).logits
    model.bfloat16().save_pretrained(folder)
    return on_cpu(logits)


@worlds((2,))
@pytest.mark.parametrize("case", ["modelopt-nvfp4", "half-plain"])
def test_a_split_model_gives_its_logits_and_saves_as_it_came(world, saved, tokens, tmp_path):
    logits = world.run(split_and_save, saved.folder, tokens, tmp_path)
    assert_close(torch.cat(logits), saved.reference()(tokens).logits)
    assert_holds(tmp_path, saved.tensors())


@pytest.mark.parametrize("case", ["gptq"])
def test_an_adapter_trains_on_a_packed_layer_but_is_not_merged(saved, tokens):
    skip_without("peft")
    import peft

    gradients = []
    for model in (saved.reference(), load(saved.folder, **EXACT)):
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
        model(tokens, labels=tokens).loss.backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert len(gradients[1]) == 4
    assert_gradients_close(gradients[1], gradients[0], torch.float32)
    with pytest.raises(RuntimeError, match="size"):
        model.merge_and_unload()


def unstacked(saved):
    """Quantisers save Llama 4's experts one by one."""
    packed, floats = saved.tensors(), load_file(saved.dequantized / "model.safetensors")
    for name in [name for name in packed if name.endswith("_proj")]:
        stem, _, kind = name.rpartition(".")
        parts, (count, columns, rows) = kind.split("_")[:-1], packed.pop(name).shape
        names = [f"{stem}.{e}.{part}_proj.weight" for e in range(count) for part in parts]
        matrix = torch.empty(rows // len(parts), columns)
        tensors, values, _ = CHANNELS(dict.fromkeys(names, matrix))
        packed |= {key: tensor.contiguous() for key, tensor in tensors.items()}
        floats[name] = torch.cat(list(values.values())).view(count, rows, columns).mT.contiguous()
    for folder, tensors in zip(saved, (packed, floats), strict=True):
        save_file(tensors, folder / "model.safetensors")


CHANNELS = packers.gptq(-1, symmetric=False)
# What differs in the config, a writer, and what is quantised. Between them they have renamed
# tensors, biases, a quantised head, a block-diagonal layer and a vision model.
FAMILIES = {
    "mixtral": ({}, CHANNELS, r"(w\d|_proj|lm_head)\.weight"),
    "qwen2_moe": ({}, CHANNELS, r"_proj\.weight"),
    "kimi_k25": ({}, CHANNELS, r"experts\..*weight"),
    "llama4_text": ({}, CHANNELS, r"_proj\.weight"),
    "deepseek_v4": (
        {"moe_intermediate_size": 32, "num_hash_layers": 0},
        packers.deepseek_v4(),
        r"\.(w\d|wo_a|wo_b|wq_a)\.weight",
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(device, family, tokens, tmp_path, monkeypatch):
    changes, writer, pattern = FAMILIES[family]
    monkeypatch.setitem(families.CONFIGS, family, families.CONFIGS.get(family, {}) | changes)
    plain = families.tiny_model(family)
    saved = schemes.write(tmp_path, plain, writer, pattern)
    if family == "llama4_text":
        unstacked(saved)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    expected = type(plain).from_pretrained(saved.dequantized, **options)(tokens).logits
    model = load(saved.folder, model_class=type(plain), **EXACT)
    model = pickle.loads(pickle.dumps(model)).to(device)
    assert_close(model(tokens.to(device)).logits.cpu(), expected)
    assert_saves_as(model.bfloat16(), saved.tensors(), tmp_path / "out")


@pytest.mark.parametrize("case", ["awq"])
def test_a_model_without_its_head(saved, tokens, tmp_path):
    from transformers import AutoModel

    load(saved.folder, model_class=AutoModel).save_pretrained(tmp_path)
    expected = saved.reference().model(tokens).last_hidden_state
    assert_close(load(tmp_path, model_class=AutoModel, **EXACT)(tokens).last_hidden_state, expected)


def test_a_layer_expands_its_small_projections(tmp_path):
    model = tiny_model("qwen3_moe", moe_intermediate_size=32)
    saved = schemes.write(tmp_path, model, packers.modelopt("NVFP4"), r"(gate|_proj)\.weight")
    x = torch.randn(1, 9, 64)
    assert_close(
        MoE.from_pretrained(saved.folder, 1, **EXACT)(x), block_output(saved.reference(), x)
    )
