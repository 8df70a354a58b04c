"""peft's target_parameters on evenmoe's experts, against peft on plain ones."""

import copy
import importlib
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from evenmoe import MoE
from hosts import test_checkpoint_families as families
from hosts.test_schemes import CHANNELS, EXACT, load, unstacked
from support import assert_close, assert_identical, quantized_models, schemes, skip_without
from support.adapters import BOTH, adapted, assert_same_step, config, no_updates, step
from support.backward import assert_gradients_close
from support.models import moe_block, tiny_model


@pytest.fixture(autouse=True)
def peft():
    skip_without("peft")
    importlib.import_module("evenmoe.hf")
    return importlib.import_module("peft")


@pytest.fixture
def tokens():
    return torch.randint(1, 96, (2, 7))


@pytest.fixture
def saved(case, tmp_path_factory):
    if case == "llama4":
        plain, root = families.tiny_model("llama4_text"), tmp_path_factory.mktemp(case)
        unstacked(saved := schemes.write(root, plain, CHANNELS, r"_proj\.weight"))
        return saved
    module = schemes if case in schemes.CASES else quantized_models
    return module.checkpoint(case, tmp_path_factory)


def pair(family, device, **options):
    """The implementation is chosen after the adapters are made, which must do as well."""
    plain = adapted(tiny_model(family), **options)
    model = copy.deepcopy(plain).to(device)
    model.set_experts_implementation("evenmoe")
    return model, plain


def logits(model, tokens):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.cpu()


SETTINGS = {
    "both": {"target_modules": ["q_proj"]},
    "gate-up": {"target_parameters": BOTH[:1]},
    "down": {"target_parameters": BOTH[1:], "use_rslora": True},
    "unequal": {"rank_pattern": {"down_proj": 5}, "alpha_pattern": {"gate_up_proj": 2}},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_step_and_a_merge_equal_plain_pefts(device, family, setting, tokens):
    model, plain = pair(family, device, **SETTINGS[setting])
    assert_same_step(model, plain, tokens)
    model.merge_adapter()
    assert_close(logits(model, tokens), logits(plain, tokens))
    model.unmerge_adapter()
    assert_close(logits(model.merge_and_unload(), tokens), logits(plain, tokens))


def test_other_implementations_keep_pefts_own_way(tokens):
    plain = adapted(tiny_model("mixtral"))
    with pytest.raises(AssertionError), no_updates(plain):
        step(plain, tokens)


def test_an_activation_that_is_called(device, tokens):
    model, plain = pair("mixtral", device)
    for each in (model, plain):
        moe_block(each.get_base_model()).experts.get_base_layer().act_fn = nn.Softplus()
    assert_same_step(model, plain, tokens)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, tokens, reentrant):
    model, plain = pair("mixtral", device)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model, plain, tokens)


def test_fp32_adapters_on_bf16_weights(device, tokens):
    plain = adapted(tiny_model("mixtral").bfloat16())
    model = copy.deepcopy(plain).to(device)
    model.set_experts_implementation("evenmoe")
    x, ids, weights = torch.randn(33, 64).bfloat16(), torch.randint(4, (33, 1)), torch.rand(33, 1)
    results = []
    for each, rows in ((model, x.to(device)), (plain.double(), x.double())):
        experts = moe_block(each.get_base_model()).experts
        y = experts(rows, ids.to(rows.device), weights.to(rows.device))
        y.backward(rows)
        results.append({n: p.grad for n, p in experts.named_parameters() if p.requires_grad})
    assert [each.dtype for each in results[0].values()] == [torch.float32] * 4
    for name, expected in results[1].items():  # Against weights that are never rounded.
        assert (results[0][name].cpu() - expected).norm() < 2**-6 * expected.norm(), name


@pytest.mark.parametrize("case", ["gpt_oss"])
def test_adapters_are_added_switched_and_disabled(device, saved, tokens):
    models = model, plain = adapted(load(saved.folder, **EXACT)), adapted(saved.reference())
    for each in models:
        torch.manual_seed(2)
        each.add_adapter("second", config(r=2, lora_alpha=7))
    model.to(device)
    for active in (["second"], ["default", "second"]):
        for each in models:
            each.base_model.set_adapter(active)
        assert_same_step(model, plain, tokens)
    expected = logits(saved.reference(), tokens)
    with model.disable_adapter():
        assert_close(logits(model, tokens), expected)
    assert_close(logits(model.unload(), tokens), expected)


PACKED = ["gpt_oss", "deepseek", "deepseek_i136", "nvfp4", "awq", "int8", "half-plain", "llama4"]


@pytest.mark.parametrize("case", PACKED)
def test_a_packed_model_equals_its_dequantised_one(device, peft, saved, tokens, tmp_path):
    model = load(saved.folder, **EXACT)
    names = [name for name, _ in model.named_parameters()]
    model, plain = adapted(model).to(device), adapted(saved.reference())
    frozen = [n for n, p in model.get_base_model().named_parameters() if not p.requires_grad]
    assert [name.replace(".base_layer", "") for name in frozen] == names
    assert_same_step(model, plain, tokens)
    for name, each in {"ours": model, "plain": plain}.items():
        each.save_pretrained(tmp_path / name)
    ours, theirs = (load_file(path) for path in sorted(tmp_path.glob("*/*.safetensors")))
    assert ours.keys() == theirs.keys()
    there = peft.PeftModel.from_pretrained(saved.reference(), tmp_path / "ours")
    back = peft.PeftModel.from_pretrained(load(saved.folder, **EXACT), tmp_path / "plain")
    for each in (there, back):
        assert_close(logits(each, tokens), logits(plain, tokens))


@pytest.mark.parametrize("case", ["gpt_oss", "deepseek", "awq"])
def test_transformers_adds_saves_and_loads_adapters(saved, tokens, tmp_path):
    models = model, plain = load(saved.folder, **EXACT), saved.reference()
    for each in models:
        torch.manual_seed(1)
        each.add_adapter(config(target_modules=["o_proj"]))
    assert_same_step(model, plain, tokens)
    model.save_pretrained(tmp_path)
    for each in (load(saved.folder, **EXACT), saved.reference()):
        each.load_adapter(tmp_path)
        assert_close(logits(each, tokens), logits(plain, tokens))


@pytest.mark.parametrize("case", ["deepseek"])
def test_a_merge_into_packed_weights_is_refused_before_it_starts(saved, tokens):
    model = adapted(load(saved.folder), target_modules=["embed_tokens"])
    before, wrapper = logits(model, tokens), moe_block(model.get_base_model()).experts
    for merge in (model.merge_and_unload, model.merge_adapter, wrapper.merge):
        with pytest.raises(TypeError, match="merging an adapter: expected down_proj to hold float"):
            merge()
    assert_identical(logits(pickle.loads(pickle.dumps(model)), tokens), before)


def test_a_forward_that_would_drop_the_adapter_is_refused(tokens):
    model, _ = pair("mixtral", "cpu")
    moe_block(model.get_base_model()).experts.get_base_layer().forward = lambda x, *_: x
    with pytest.raises(RuntimeError, match="expected MixtralExperts to run on evenmoe, which app"):
        model(tokens)


def test_a_call_on_another_thread_leaves_this_ones_adapters(tokens):
    (model, plain), results = pair("mixtral", "cpu"), []

    def overtake(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(logits, model, tokens).result())

    experts = moe_block(model.get_base_model()).experts.get_base_layer()
    handle = experts.register_forward_pre_hook(overtake)
    assert_close(logits(model, tokens), logits(plain, tokens))
    assert_close(results[0], logits(plain, tokens))


@pytest.mark.parametrize("case", ["gpt_oss"])
def test_it_compiles_whole(device, saved, tokens):
    torch.compiler.reset()
    model = adapted(load(saved.folder, **EXACT)).to(device)
    expected = step(copy.deepcopy(model), tokens)
    moe_block(model.get_base_model()).compile(fullgraph=True, backend="aot_eager")
    for _ in range(2):  # The first call changes the module.
        assert_gradients_close(step(model, tokens), expected, torch.float32)


class PlainLayer(MoE):
    def forward(self, x):
        """peft adds to the weights of a layer with a forward of its own."""
        return super().forward(x)


@pytest.mark.parametrize("format", [None, "int4_g32"])
def test_an_moe_and_its_shared_expert(device, format):
    layer, plain = (kind(64, 32, 4, 2, shared_intermediate_size=96) for kind in (MoE, PlainLayer))
    plain.load_state_dict(layer.state_dict())
    names = ["gate_up", "down", "shared_gate_up", "shared_down"]
    if format:
        layer.quantize(format)
        for name in names:
            getattr(plain, name).data = getattr(layer, name).dequantize(torch.float32).squeeze(0)
    model, plain = (adapted(nn.Sequential(m), target_parameters=names) for m in (layer, plain))
    x = torch.randn(19, 64)

    def results(each, rows):
        (y := each(rows)).backward(rows)
        return {"y": y} | {n: p.grad for n, p in each.named_parameters() if p.requires_grad}

    model.to(device)
    with no_updates(plain):
        got = results(model, x.to(device))
    assert len(got) == 9
    assert_gradients_close(got, results(plain, x), torch.float32)


UNTESTED = """
import sys, pytest, torch, evenmoe
layers = [torch.nn.Sequential(evenmoe.MoE(32, 32, 2, 1)) for _ in range(2)]
assert "peft" not in sys.modules
import peft
peft.__version__ = "0.23.0"
config = peft.LoraConfig(target_modules=[], target_parameters=["down"], init_lora_weights=False)
with pytest.warns(UserWarning, match="not those of 0.23.0"):
    model = peft.get_peft_model(layers[0], config)
x = torch.randn(3, 32)
torch.testing.assert_close(model(x), model.merge_and_unload()(x))
layers[1][0].quantize("mxfp4")
with pytest.raises(ValueError, match="to be 0.21 or 0.22, .* to adapt packed 0.down, got 0.23.0"):
    peft.get_peft_model(layers[1], config)
"""


def test_modules_are_made_after_an_import_of_peft_has_failed(monkeypatch):
    MoE(32, 32, 2, 1)
    monkeypatch.delattr(sys.modules["peft.tuners.lora"], "_evenmoe_installed")
    monkeypatch.delitem(sys.modules, "peft")
    assert MoE(32, 32, 2, 1)(torch.randn(3, 32)).shape == (3, 32)


def test_an_untested_release_keeps_its_own_way_and_is_refused_packed_weights():
    subprocess.run([sys.executable, "-c", UNTESTED], check=True, timeout=240)
