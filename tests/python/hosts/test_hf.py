"""evenmoe inside transformers models."""

import copy
import importlib
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn import functional

from evenmoe import Activation
from support import assert_close, assert_identical
from support.backward import assert_gradients_close
from support.models import each_family, moe_block, rms, tiny_model


@pytest.fixture(autouse=True)
def hf():
    return importlib.import_module("evenmoe.hf")


def logits(model, implementation, tokens):
    model.set_experts_implementation(implementation)
    return model(tokens).logits


@each_family
def test_logits_in_fp32(device, family, hf):
    model, tokens = tiny_model(family).to(device), torch.randint(96, (3, 17), device=device)
    got, expected = logits(model, "evenmoe", tokens), logits(model, "eager", tokens)
    assert_close(got, expected)
    assert not torch.equal(got, expected), "evenmoe was not called"
    assert hf.fused_activation(moe_block(model).experts) is not None


@each_family
def test_logits_in_bf16(device, family):
    # In a second MoE layer, rounding would change some tokens' experts.
    model = tiny_model(family, num_hidden_layers=2 if family == "deepseek_v3" else 1)
    model, tokens = model.to(device, torch.bfloat16), torch.randint(96, (3, 17), device=device)
    got, expected = logits(model, "evenmoe", tokens), logits(model, "eager", tokens)
    assert rms(got - expected) <= 2 * torch.finfo(torch.bfloat16).eps * rms(expected)
    assert not torch.equal(got, expected), "evenmoe was not called"


@each_family
def test_generate(device, family):
    model, prompt = tiny_model(family).to(device), torch.randint(1, 96, (2, 5), device=device)
    texts = []
    for implementation in ("eager", "evenmoe"):
        model.set_experts_implementation(implementation)
        texts.append(model.generate(prompt, max_new_tokens=8, do_sample=False))
    assert texts[0].shape == (2, 13)
    assert torch.equal(*texts)


def test_chosen_while_loading_and_with_gradients_on(device, tmp_path):
    model, tokens = tiny_model("gpt_oss"), torch.randint(96, (2, 9))
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, experts_implementation="evenmoe").to(device)
    got = loaded(tokens.to(device)).logits
    assert_close(got, model(tokens).logits)
    got.sum().backward()
    assert moe_block(loaded).experts.down_proj.grad.any()


def make_experts(gate=None, act_fn=None, *, numbers=None, **flags):
    """A module with transformers' interface, whose eager forward is the reference."""
    from transformers.integrations.moe import use_experts_implementation

    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts = 5
            self.act_fn = act_fn or torch.nn.SiLU()
            vars(self).update(numbers or {})
            first, channels = (
                ("gate_up_proj", 48) if flags.get("has_gate", True) else ("up_proj", 24)
            )
            self.first = first
            for name, shape in ((first, (5, channels, 32)), ("down_proj", (5, 32, 24))):
                matrices = torch.randn(shape) / 4
                stored = matrices.mT.contiguous() if flags.get("is_transposed") else matrices
                setattr(self, name, torch.nn.Parameter(stored))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(shape[:2])))

        def linear(self, name, x, ids):
            matrices = getattr(self, name)[ids]
            y = torch.einsum("tkni,tki->tkn", matrices.mT if self.is_transposed else matrices, x)
            return y + getattr(self, f"{name}_bias")[ids] if self.has_bias else y

        def forward(self, x, ids, weights):
            live = (ids >= 0) & (ids < 5)
            ids = ids * live
            channels = self.linear(self.first, x[:, None].expand(-1, ids.shape[1], -1), ids)
            hidden = (self._apply_gate if self.has_gate else self.act_fn)(channels)
            y = self.linear("down_proj", hidden, ids) * weights[..., None]
            return y.masked_fill(~live[..., None], 0).sum(1)

    if gate:
        Experts._apply_gate = gate
    config = SimpleNamespace(_experts_implementation="evenmoe")
    return use_experts_implementation(**flags)(Experts)(config).requires_grad_(False)


def inputs(device, tokens=21):
    """With the sentinels of transformers (E) and vLLM (-1) among the ids."""
    ids = torch.randint(-1, 6, (tokens, 3), device=device)
    return torch.randn(tokens, 32, device=device), ids, torch.rand(tokens, 3, device=device)


def eager(module, *arguments):
    reference = copy.deepcopy(module).double()
    reference.config._experts_implementation = "eager"
    return reference(*(t.double() if t.is_floating_point() else t for t in arguments))


def clamp_then_activate(self, channels):
    gate, up = channels.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


def activate_then_clamp(self, channels):
    gate, up = channels.chunk(2, dim=-1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def alternating(self, channels):
    return functional.silu(self.swiglu_alpha * channels[..., ::2]) / 2 * (channels[..., 1::2] + 1)


def up_first(self, channels):
    up, gate = channels.chunk(2, dim=-1)
    return self.act_fn(gate) * up


def hidden_clamp(self, channels):
    gate, up = channels.chunk(2, dim=-1)
    return self.act_fn(gate) * up.clamp(max=1000)


def widened(self, channels):
    gate, up = channels.float().chunk(2, dim=-1)
    return (self.act_fn(gate) * up).to(channels.dtype)


def needs_its_width(self, channels):
    return self.act_fn(channels[..., :24]) * channels[..., 24:]


LIMIT = {"numbers": {"limit": 1.5}}
GATES = {
    "default": ({}, Activation()),
    "gelu": ({"act_fn": torch.nn.GELU()}, Activation("gelu")),
    "gelu_tanh": ({"act_fn": torch.nn.GELU("tanh")}, Activation("gelu_tanh")),
    "ungated": (
        {"act_fn": lambda x: x.relu().square(), "has_gate": False, "has_bias": True},
        Activation("relu2", gated=False),
    ),
    "clamped": ({"gate": clamp_then_activate, **LIMIT}, Activation(limit=1.5)),
    "interleaved": (
        {"gate": alternating, "numbers": {"swiglu_alpha": 2}, "is_concatenated": False},
        Activation(interleaved=True, alpha=2, up_offset=1),
    ),
    "clamped_late": (
        {"gate": activate_then_clamp, **LIMIT, "has_bias": True},
        Activation("silu_clamp", limit=1.5),
    ),
    "widened": ({"gate": widened}, Activation()),
    "up_first": ({"gate": up_first, "is_transposed": True, "has_bias": True}, None),
    "hidden_clamp": ({"gate": hidden_clamp}, None),
    "needs_its_width": ({"gate": needs_its_width}, None),
    "unknown_ungated": ({"act_fn": torch.nn.Tanh(), "has_gate": False}, None),
    "learned": ({"act_fn": torch.nn.PReLU(init=1.0), "has_gate": False}, None),
}


@pytest.mark.parametrize(("options", "fused"), GATES.values(), ids=GATES)
def test_gates_are_judged_by_what_they_compute(device, hf, options, fused):
    module = make_experts(**options).to(device)
    assert hf.fused_activation(module) == fused
    for tokens in (21, 0):
        arguments = inputs(device, tokens)
        assert_close(module(*arguments), eager(module, *arguments))


def test_an_unfused_gate_in_bf16(device):
    module = make_experts(up_first, has_bias=True).to(device, torch.bfloat16)
    x, ids, weights = inputs(device, 400)
    y, expected = module(x.bfloat16(), ids, weights), eager(module, x.bfloat16(), ids, weights)
    assert y.dtype == torch.bfloat16
    assert rms(y - expected) <= torch.finfo(torch.bfloat16).eps * rms(expected)


@pytest.mark.parametrize("gate", [name for name, (_, fused) in GATES.items() if fused is None])
def test_an_unfused_gates_gradients(device, gate):
    module = make_experts(**GATES[gate][0]).to(device).requires_grad_()
    reference = copy.deepcopy(module).double()
    reference.config._experts_implementation = "eager"
    for tokens in (21, 0):
        (x, ids, weights), grad = inputs(device, tokens), torch.randn(tokens, 32, device=device)
        results = []
        for layer, dtype in ((module, torch.float32), (reference, torch.float64)):
            leaves = {"x": x.to(dtype, copy=True), "weights": weights.to(dtype, copy=True)}
            y = layer(leaves["x"].requires_grad_(), ids, leaves["weights"].requires_grad_())
            layer.zero_grad()
            y.backward(grad.to(dtype))
            leaves |= dict(layer.named_parameters())
            results.append({"y": y} | {n: t.grad for n, t in leaves.items() if t.grad is not None})
        assert_gradients_close(*results, torch.float32)


def test_an_unfused_gate_trains_compiled_and_under_autocast(device):
    torch.compiler.reset()
    module = make_experts(up_first, has_bias=True).to(device).requires_grad_()
    arguments, parameters = inputs(device, 400), list(module.parameters())
    expected = torch.autograd.grad(module(*arguments).square().sum(), parameters)
    with torch.autocast(device.type, torch.bfloat16):
        y = torch.compile(module, fullgraph=True, backend="aot_eager")(*arguments)
    got = torch.autograd.grad(y.square().sum(), parameters)
    for rounded, exact in zip(got, expected, strict=True):
        assert rms(rounded - exact) <= 2 * torch.finfo(torch.bfloat16).eps * rms(exact)


def test_a_changed_gate_is_noticed(hf):
    module = make_experts(clamp_then_activate, **LIMIT)
    assert hf.fused_activation(module) == Activation(limit=1.5)
    module.limit = 3.0
    assert hf.fused_activation(module) == Activation(limit=3.0)
    module.act_fn = torch.nn.GELU()
    assert hf.fused_activation(module) == Activation("gelu", limit=3.0)
    module._apply_gate = lambda channels: channels[..., ::2]
    assert hf.fused_activation(module) is None


@pytest.mark.parametrize("gate", ["default", "clamped_late"])
def test_autocast_keeps_the_inputs_type(device, gate):
    module = make_experts(**GATES[gate][0]).to(device)
    x, ids, weights = inputs(device)
    with torch.autocast(device.type, torch.bfloat16):
        y = module(x, ids, weights.bfloat16())
    expected = eager(module, x, ids, weights)
    assert y.dtype == torch.float32
    assert rms(y - expected) <= 2 * torch.finfo(torch.bfloat16).eps * rms(expected)


@pytest.mark.parametrize("gate", ["interleaved", "clamped_late"])
def test_a_module_compiles_before_its_first_call(device, gate):
    torch.compiler.reset()
    module, arguments = make_experts(**GATES[gate][0]).to(device), inputs(device)
    y = torch.compile(module, fullgraph=True, backend="aot_eager")(*arguments)
    assert_close(y, eager(module, *arguments))


def test_layers_that_have_run_share_compiled_code():
    torch.compiler.reset()
    counter, arguments = CompileCounter(), inputs("cpu")
    first = make_experts(clamp_then_activate, **LIMIT)
    compiled = torch.compile(lambda module: module(*arguments), fullgraph=True, backend=counter)
    for module in (first, copy.deepcopy(first)):
        expected = module(*arguments)
        assert_identical(compiled(module), expected)
    assert counter.frame_count == 1
    first.limit = 0.5
    assert_close(compiled(first), eager(first, *arguments))


def test_a_model_compiles_whole(device):
    torch.compiler.reset()
    model = tiny_model("mixtral", num_hidden_layers=1).to(device).requires_grad_()
    tokens = torch.randint(96, (2, 9), device=device)
    expected = logits(model, "eager", tokens)
    model.set_experts_implementation("evenmoe")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(tokens, use_cache=False).logits, expected)


@pytest.mark.parametrize("gate", ["default", "clamped_late"])
def test_a_module_is_captured_in_a_graph(gpu, gate):
    module, arguments = make_experts(**GATES[gate][0]).to(gpu), inputs(gpu)
    module(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = module(*arguments)
    arguments[1].random_(5)
    graph.replay()
    assert_identical(y, module(*arguments))
