"""MXFP4 and block-fp8 checkpoints in transformers models."""

import copy
import importlib
import json
import pickle
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed import checkpoint as distributed_checkpoint
from torch.nn.parallel import DistributedDataParallel

from evenmoe import MoE, experts
from support import assert_close, assert_identical, skip_without
from support.backward import assert_gradients_close
from support.ep import on_cpu, timeout_on, worlds
from support.models import block_output, moe_block, rms, tiny_model
from support.quantized_models import (
    SHARED,
    checkpoint,
    each_fault,
    each_kind,
    each_method,
    held_bytes,
    padding_bytes,
)

EXACT = {"dtype": torch.float32, "quantize_activations": False}


def hf():
    return importlib.import_module("evenmoe.hf")


def load(folder, **options):
    return hf().from_pretrained(folder, attn_implementation="eager", **options)


@pytest.fixture
def saved(kind, tmp_path_factory):
    return checkpoint(kind, tmp_path_factory)


@pytest.fixture
def tokens():
    return torch.randint(1, 96, (2, 11))


def step(model, tokens):
    """The logits, and the gradient of the embeddings, which passes through every layer."""
    embeddings = model.get_input_embeddings()(tokens).detach().requires_grad_()
    output = model(inputs_embeds=embeddings, labels=tokens, use_cache=False)
    return output.logits.detach(), {"x": torch.autograd.grad(output.loss, embeddings)[0]}


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek", "qwen_bf16"])
def test_the_references_are_transformers_dequantised_models(kind, saved):
    """Not those with short blocks, which transformers 5.17 cannot dequantise."""
    import transformers

    if kind != "gpt_oss":
        skip_without("accelerate")
    scheme = transformers.Mxfp4Config if kind == "gpt_oss" else transformers.FineGrainedFP8Config
    model = transformers.AutoModelForCausalLM.from_pretrained(
        saved.folder, dtype=torch.float32, quantization_config=scheme(dequantize=True)
    )
    expected = moe_block(saved.reference()).state_dict()
    for name, tensor in moe_block(model).state_dict().items():
        assert_identical(tensor.float(), expected[name])


@each_kind
def test_logits_text_and_gradients_equal_the_dequantised_models(device, saved, tokens):
    model, reference = load(saved.folder, **EXACT).to(device), saved.reference().to(device)
    tokens = tokens.to(device)
    (logits, got), (expected, wanted) = step(model, tokens), step(reference, tokens)
    assert_close(logits, expected)
    assert_gradients_close(got, wanted, torch.float32)
    texts = (
        each.generate(tokens, max_new_tokens=3, do_sample=False) for each in (model, reference)
    )
    assert torch.equal(*texts)


@each_kind
def test_a_model_stays_packed_and_saves_as_it_came(device, kind, saved, tokens, tmp_path):
    model = load(saved.folder, dtype=torch.float32).to(device, torch.bfloat16)
    padding = padding_bytes(kind, device)
    held = held_bytes(moe_block(model)) - padding
    assert 1 <= held / saved.bytes_of(r"layers\.1\.mlp\.") <= 1.03
    assert held_bytes(model) - model.config.num_hidden_layers * padding <= 1.03 * saved.bytes_of("")
    model.save_pretrained(tmp_path)
    written, original = load_file(tmp_path / "model.safetensors"), saved.tensors()
    assert written.keys() == original.keys()
    for name, tensor in original.items():
        assert_identical(written[name], tensor)
    tokens = tokens.to(device)
    again = load(tmp_path, dtype=torch.float32).to(device, torch.bfloat16)
    pickled = pickle.dumps(model)
    assert b"evenmoe.hf" in pickled  # Whose import registers the implementation.
    assert b"evenmoe._" not in pickled
    for other in (again, copy.deepcopy(model), pickle.loads(pickled)):
        assert_identical(other(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("kind", ["deepseek", "deepseek_i136", "qwen_i200"])
def test_stacked_fp8_experts_load_unless_their_blocks_are_ambiguous(kind, saved, tokens, tmp_path):
    model = load(saved.folder)
    model.save_pretrained(tmp_path, save_original_format=False)
    if kind == "qwen_i200":
        for loader in (load, MoE.from_pretrained):
            with pytest.raises(ValueError, match=r"gate_up_proj to hold the gate and the up apart"):
                loader(tmp_path)
        return
    assert_identical(load(tmp_path)(tokens).logits, model(tokens).logits)
    got, expected = (MoE.from_pretrained(folder, 1).gate_up for folder in (tmp_path, saved.folder))
    assert_identical(got.dequantize(torch.float32), expected.dequantize(torch.float32))


@pytest.mark.parametrize("kind", ["qwen_bf16"])
def test_fp8_experts_quantise_their_activations_unless_told_not_to(device, saved):
    x = torch.randn(1, 40, 128, device=device, dtype=torch.bfloat16)
    default, on, off = (
        block_output(load(saved.folder, quantize_activations=choice).to(device), x)
        for choice in (None, True, False)
    )
    assert_identical(default, on)
    assert 0.01 < rms(on - off) / rms(off) < 1 / 16


@pytest.mark.parametrize("kind", ["qwen_bf16"])
@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_activations_scales_follow_scale_fmt(device, saved, scale_fmt, tmp_path):
    folder = saved.altered(tmp_path / "in", scheme={"scale_fmt": scale_fmt})
    layer = MoE.from_pretrained(folder, 1, dtype=torch.float32, device=device)
    x = torch.randn(9, 128, device=device)
    weights, ids = layer.route(x)
    formats = {"float": "float32", "ue8m0": "ue8m0"}
    run = partial(experts, x, ids, weights, layer.gate_up, layer.down, quantize_activations=True)
    results = {name: run(scale_format=scale_format) for name, scale_format in formats.items()}
    assert not torch.equal(*results.values())
    assert_identical(layer(x), results[scale_fmt])
    load(folder).save_pretrained(tmp_path / "out")
    for source in (folder, tmp_path / "out"):
        module = moe_block(load(source, dtype=torch.float32)).experts.to(device)
        assert_identical(module(x, ids, weights), results[scale_fmt])


@each_method
def test_a_device_map_loads_straight_to_the_device(device, saved, tokens):
    skip_without("accelerate")
    models = load(saved.folder, device_map=str(device)), load(saved.folder).to(device)
    assert_identical(*(model(tokens.to(device)).logits for model in models))


@pytest.mark.parametrize("kind", ["gpt_oss"])
def test_mxfp4_experts_cannot_be_offloaded(saved):
    with pytest.raises(ValueError, match="offload_buffers to be left out"):
        load(saved.folder, device_map="auto", offload_buffers=True)


@each_method
def test_a_model_compiles_whole(device, saved, tokens):
    torch.compiler.reset()
    model, tokens = load(saved.folder, **EXACT).to(device), tokens.to(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(*(each(tokens, use_cache=False).logits for each in (compiled, model)))


def stock_experts(saved):
    """transformers' own FP8Experts, as its loader leaves them on a GPU."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = replace_with_fp8_linear(saved.reference(), [], FineGrainedFP8Config())
    model.set_experts_implementation("evenmoe")
    module = moe_block(model).experts
    for name, tensor in moe_block(load(saved.folder)).experts.state_dict().items():
        setattr(module, name, torch.nn.Parameter(tensor.bfloat16() if "scale" in name else tensor))
    return module


def routed(device):
    ids = torch.tensor([[0, 3], [2, 1], [1, 0]], device=device)
    return torch.randn(3, 128, device=device), ids, torch.rand(3, 2, device=device)


@pytest.mark.parametrize("kind", ["qwen_bf16"])
def test_transformers_own_fp8_experts_run_through_their_registry(device, saved):
    hf()
    module, arguments = stock_experts(saved).to(device), routed(device)
    module.quantize_activations = False
    assert_close(module(*arguments), moe_block(saved.reference()).experts.to(device)(*arguments))


@pytest.mark.parametrize("kind", ["qwen_bf16"])
def test_a_gate_that_is_not_fused(device, saved):
    modules = [moe_block(model).experts for model in (load(saved.folder), saved.reference())]
    for module in modules:
        module.to(device).act_fn = torch.nn.Tanh()
    arguments = routed(device)
    assert_close(*(module(*arguments) for module in modules))


@pytest.mark.parametrize("kind", ["qwen_bf16"])
def test_fp8_experts_that_cannot_run_are_refused_by_name(saved):
    hf()
    stock = stock_experts(saved)

    def refuse(message, error=ValueError, change=None, **attributes):
        module = copy.deepcopy(stock)
        for name, value in attributes.items():
            setattr(module, name, value)
        with pytest.raises(error, match=f"^evenmoe.hf: expected {message}"):
            (change(module) if change else module)(*routed("cpu"))

    refuse("activation_scheme to be dynamic, got 'static'", activation_scheme="static")
    refuse(r"weight_block_size to be \[128, 128\], got \[1, 32\]", block_size=(1, 32))
    refuse("gate_up_proj to be float8_e4m3fn, got torch.float16", TypeError, torch.nn.Module.half)
    short = torch.nn.Parameter(torch.ones(4, 1, 1))
    refuse(r"down_proj_scale_inv to have shape \[4, 1, 2\]", down_proj_scale_inv=short)
    stock.config.expert_dtype = "fp4"
    refuse("expert_dtype to be fp8, got 'fp4'")


def parallelized(rank, pickled):
    model = pickle.loads(pickled)
    whole = held_bytes(moe_block(model.to(rank.device)).experts)
    options = {"max_tokens": 22, "balance": "exact", "timeout": timeout_on(rank.device)}
    hf().parallelize(model, rank.group, **options)
    assert all(name.endswith("_bias") for name, _ in moe_block(model).experts.named_parameters())
    assert held_bytes(moe_block(model).experts) * rank.size == whole
    return model


def sharded_step(rank, whole, batches):
    logits, gradients = step(parallelized(rank, whole), batches[rank.index].to(rank.device))
    return on_cpu(logits), on_cpu(gradients["x"])


@worlds((), (2,), (), (2,))
@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek", "qwen_i200"])
def test_a_sharded_model_equals_the_dequantised_one(world, saved):
    batches, reference = torch.randint(1, 96, (world.size, 2, 11)), saved.reference()
    results = world.run(sharded_step, pickle.dumps(load(saved.folder, **EXACT)), batches)
    for tokens, (logits, gradient) in zip(batches, results, strict=True):
        expected, wanted = step(reference, tokens)
        assert_close(logits, expected)
        assert_gradients_close({"x": gradient}, wanted, torch.float32)


def wrap_and_save(rank, whole, tokens, folder):
    model = parallelized(rank, whole)
    output = DistributedDataParallel(model, process_group=rank.group)(tokens, labels=tokens)
    output.loss.backward()
    distributed_checkpoint.save(model.state_dict(), checkpoint_id=folder, process_group=rank.group)
    return output.logits.detach()


@worlds((2,))
@each_method
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_model_survives_ddp_and_distributed_checkpoints(world, saved, tokens, tmp_path):
    whole = load(saved.folder, **EXACT)
    for logits in world.run(wrap_and_save, pickle.dumps(whole), tokens, tmp_path):
        assert_close(logits, whole(tokens).logits)
    state = {name: torch.zeros_like(tensor) for name, tensor in whole.state_dict().items()}
    distributed_checkpoint.load(state, checkpoint_id=tmp_path, no_dist=True)
    for name, tensor in whole.state_dict().items():
        assert_identical(state[name], tensor)


def adapt_and_step(rank, folder, tokens):
    import peft

    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(load(folder, **EXACT), lora)
    if rank is not None:
        model, tokens = (
            DistributedDataParallel(model, process_group=rank.group),
            tokens[rank.index, None],
        )
    model(tokens, labels=tokens).loss.backward()
    return dict(enumerate(p.grad for p in model.parameters() if p.requires_grad))


@worlds((2,))
@pytest.mark.parametrize("kind", ["deepseek"])
def test_adapters_on_an_fp8_model_train_under_ddp(world, saved, tokens):
    skip_without("peft")
    expected = adapt_and_step(None, saved.folder, tokens)
    assert len(expected) == 4
    for gradients in world.run(adapt_and_step, saved.folder, tokens):
        assert_gradients_close(gradients, expected, torch.float32)


@each_fault
def test_a_faulty_checkpoint_is_refused_by_name(saved, fault, error, message, tmp_path):
    with pytest.raises(error, match=f"^hf.from_pretrained: expected .*{message}"):
        load(saved.altered(tmp_path, **fault))


@pytest.mark.parametrize("kind", ["deepseek"])
def test_floats_that_the_config_does_not_exempt_are_refused(saved, tmp_path):
    saved.altered(tmp_path, {SHARED: torch.Tensor.bfloat16, f"{SHARED}_scale_inv": None})
    with pytest.raises(ValueError, match=f"hold {SHARED}_scale_inv, or list its module in"):
        load(tmp_path)


@each_method
def test_quantised_tensors_need_a_quantization_config(saved, tmp_path):
    config = saved.altered(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": None}))
    with pytest.raises(ValueError, match=r"have a quantization_config, since 'model.layers.*"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["deepseek"])
@pytest.mark.parametrize("key", [{"scoring_func": "softmax"}, {"topk_method": "greedy"}], ids=min)
def test_a_router_that_transformers_would_not_build_is_refused(saved, key, tmp_path):
    with pytest.raises(ValueError, match=f"{min(key)} in config.json .* transformers' deepseek_v3"):
        load(saved.altered(tmp_path, **key))
    load(saved.altered(tmp_path, scoring_func="sigmoid", topk_method="noaux_tc"))


@pytest.mark.parametrize("kind", ["qwen_bf16"])
@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ({"act_fn": torch.nn.GELU()}, "another gate"),
        ({"has_post_expert_norm": True}, "has_post_expert_norm=True"),
        ({"is_transposed": True}, "is_transposed=True"),
        ({"norm": torch.nn.RMSNorm(128)}, "norm.weight"),
    ],
)
def test_experts_that_fp8_would_change_are_refused(saved, change, lost):
    from transformers import Qwen3MoeForCausalLM

    class Changed(Qwen3MoeForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            for name, value in change.items():
                setattr(moe_block(self).experts, name, value)

    with pytest.raises(ValueError, match=f"1.mlp.experts to be .* Qwen3MoeExperts, with {lost}"):
        load(saved.folder, model_class=Changed)


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_i136"])
def test_weights_that_are_written_run(device, saved, tokens):
    model, tokens = load(saved.folder, **EXACT).to(device), tokens.to(device)
    expected, state = model(tokens).logits, {k: t.clone() for k, t in model.state_dict().items()}
    elements = next(k for k in state if k.endswith(("experts.down_proj", "down_proj_blocks")))
    for key in (key for key in state if "1.mlp." in key and "_proj" in key):
        model.state_dict()[key].copy_(torch.zeros_like(state[key]))
        assert not torch.equal(model(tokens).logits, expected), key
        model.load_state_dict(state)
    assert_identical(model(tokens).logits, expected)
    with pytest.raises(
        TypeError, match=f"{elements} to be .*(uint8|float8_e4m3fn), got torch.bfloat16"
    ):
        model.load_state_dict({elements: state[elements].bfloat16()}, strict=False)


@pytest.mark.parametrize("kind", ["deepseek"])
def test_a_missing_router_is_not_drawn_at_random(saved, tmp_path):
    router = "model.layers.1.mlp.gate.weight"
    with pytest.raises(ValueError, match=f"to hold {router}, as its config says"):
        load(saved.altered(tmp_path, {router: None}))


def test_an_unquantised_checkpoint_loads_with_transformers_options(tmp_path):
    from transformers import AutoModel

    tiny_model("mixtral").save_pretrained(tmp_path)
    options = {"use_cache": False, "dtype": "float16", "output_loading_info": True}
    model, report = load(tmp_path, model_class=AutoModel, **options)
    assert (type(model).__name__, model.dtype) == ("MixtralModel", torch.float16)
    assert (model.config._experts_implementation, model.config.use_cache) == ("evenmoe", False)
    assert not report["missing_keys"]
    with pytest.raises(ValueError, match=r"tp_plan to be left out \(use parallelize\)"):
        load(tmp_path, tp_plan="auto")
