"""What users attach to an experts module runs: hooks, wrappers, parametrisations and adapters."""

import copy
import importlib
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

from evenmoe import Activation
from hosts.test_hf import LIMIT, clamp_then_activate, eager, inputs, make_experts
from support import assert_close
from support.backward import assert_gradients_close
from support.models import moe_block, tiny_model


@pytest.fixture(autouse=True)
def implementation():
    importlib.import_module("evenmoe.hf")
    return importlib.import_module("evenmoe.hf._interface")


class Counting(nn.Module):
    """It equals SiLU until its third call."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return nn.functional.silu(x) * (1 if self.calls < 3 else 2)


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def scaled_gate(self, channels):
    gate, up = channels.chunk(2, dim=-1)
    return self.act_fn(gate) * up * getattr(self, "gain", 1)


def wrapped_gate(self, channels):
    gate, up = channels.chunk(2, dim=-1)
    return getattr(self, "inner", self.act_fn)(gate) * up


def parametrised_gain(module):
    module.gain = nn.Parameter(torch.tensor(0.5))
    parametrize.register_parametrization(module, "gain", Doubled())


def hooked_inner(module):
    module.inner = nn.SiLU()
    module.inner.register_forward_hook(lambda _m, _x, y: y + 1)


# Several leave the gate's values as they were, and show only in a gradient.
CHANGES = {
    "forward_hook": (
        lambda m: m.act_fn.register_forward_hook(lambda _m, _x, y: 2 * y),
        "act_fn has forward hooks",
    ),
    "pre_hook": (
        lambda m: m.act_fn.register_forward_pre_hook(lambda _m, x: x[0].detach()),
        "act_fn has forward hooks",
    ),
    "backward_hook": (
        lambda m: m.act_fn.register_full_backward_hook(lambda _m, grad, _: (3 * grad[0],)),
        "act_fn has backward hooks",
    ),
    "patched_forward": (lambda m: setattr(m.act_fn, "forward", torch.tanh), "act_fn is wrapped"),
    "wrapped": (
        lambda m: setattr(m, "act_fn", nn.Sequential(m.act_fn, Doubled())),
        "act_fn is wrapped",
    ),
    "parameter": (lambda m: setattr(m, "gain", nn.Parameter(torch.tensor(1.0))), "may use gain"),
    "parametrised": (parametrised_gain, "may use gain"),
    "other_submodule": (hooked_inner, "may use inner"),
}


def outcome(module, run, x, ids, weights):
    leaves = {"x": x.clone().requires_grad_(), "weights": weights.clone().requires_grad_()}
    y = run(leaves["x"], ids, leaves["weights"])
    leaves |= dict(module.named_parameters())
    gradients = torch.autograd.grad(y.square().sum(), list(leaves.values()), allow_unused=True)
    return {"y": y} | {n: g for n, g in zip(leaves, gradients, strict=True) if g is not None}


def assert_follows_eager(module, arguments, run=None):
    got = outcome(module, run or module, *arguments)
    module.config._experts_implementation = "eager"
    assert_gradients_close(got, outcome(module, module, *arguments), torch.float32)
    module.config._experts_implementation = "evenmoe"


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_attached_after_the_first_call_runs(device, implementation, change):
    module = make_experts(wrapped_gate if change == "other_submodule" else scaled_gate)
    arguments, (apply, reason) = inputs(device), CHANGES[change]
    module.to(device)(*arguments)
    assert implementation.why_not_fused(module) is None
    apply(module)
    assert reason in implementation.why_not_fused(module)
    assert_follows_eager(module.to(device).requires_grad_(), arguments)
    told = []
    vars(module)["_evenmoe_buffer"] = SimpleNamespace(_refuse=told.append)
    with pytest.raises(ValueError, match=f"gate to stay one that evenmoe fuses, got .*{reason}"):
        module(*arguments)
    assert len(told) == 1


def test_a_hook_sees_each_real_call_and_no_probe(implementation):
    module, arguments, seen = make_experts(), inputs("cpu"), []
    for register in (
        module.act_fn.register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        seen.clear()
        with register(lambda m, _x, y: seen.append(y.shape) if m is module.act_fn else None):
            module(*arguments)
            module(*arguments)
        assert seen == [(21 * 3, 24)] * 2
        assert implementation.fused_activation(module) == Activation()
    with FlopCounterMode(display=False):
        assert implementation.fused_activation(module) == Activation()


def test_a_users_own_activation_module_is_called(implementation):
    module, arguments = make_experts(act_fn=Counting()), inputs("cpu")
    first, second, third = (module(*arguments) for _ in range(3))
    assert "is a Counting" in implementation.why_not_fused(module)
    assert_close(second, first)
    assert_close(third, 2 * first)


def test_settings_of_the_gate_are_followed(implementation):
    def dropping(self, channels):
        return nn.functional.dropout(scaled_gate(self, channels), 0.5, self.training)

    module = make_experts(dropping, nn.GELU()).eval()
    assert implementation.fused_activation(module) == Activation("gelu")
    module.act_fn.approximate = "tanh"
    assert implementation.fused_activation(module) == Activation("gelu_tanh")
    state = torch.get_rng_state()
    assert implementation.why_not_fused(module.train()) == "its gate equals no Activation"
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("change", ["act_fn", "gate", "hook"])
def test_a_change_between_an_eager_call_and_compiling_is_followed(change):
    torch.compiler.reset()
    module, arguments = make_experts(scaled_gate), inputs("cpu")
    module(*arguments)
    if change == "act_fn":
        module.act_fn = nn.GELU()
    elif change == "gate":
        module._apply_gate = lambda channels: channels[..., ::2]
    else:
        CHANGES["forward_hook"][0](module)
    y = torch.compile(module, fullgraph=True, backend="eager")(*arguments)
    assert_close(y, eager(module, *arguments))


def test_a_change_after_compiling_is_followed():
    torch.compiler.reset()
    module, arguments = make_experts(clamp_then_activate, **LIMIT), inputs("cpu")
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    changes = [("limit", 1.5), ("limit", 0.5), ("limit", 0.25), ("act_fn", nn.GELU())]
    for name, value in (*changes, ("_apply_gate", lambda channels: channels[..., ::2])):
        setattr(module, name, value)
        assert_close(compiled(*arguments), eager(module, *arguments))


@pytest.mark.parametrize(
    "gate", [None, lambda self, channels: channels[..., ::2].tanh()], ids=["fused", "called"]
)
def test_a_norm_on_each_experts_output(device, gate):
    """By hand, as transformers 5.17 has no such family. Skipped picks must not reach the sum."""
    torch.compiler.reset()
    module = make_experts(gate, has_bias=True).to(device).requires_grad_()
    x, ids, weights = inputs(device)
    weights[(ids < 0) | (ids > 4)] = torch.nan
    module.post_expert_norm = nn.LayerNorm(32, device=device)
    nn.init.normal_(module.post_expert_norm.bias)
    module._apply_post_expert_norm = lambda rows, ids: (
        module.post_expert_norm(rows) * (ids[:, None] + 1)
    )
    module.has_post_expert_norm = True

    def by_hand(x, ids, weights):
        tokens, picks = torch.where((ids >= 0) & (ids < 5))
        own, plain = ids[tokens, picks], type(module).forward.__wrapped__
        rows = plain(module, x[tokens], own[:, None], x.new_ones(len(own), 1))
        rows = module._apply_post_expert_norm(rows, own) * weights[tokens, picks, None]
        return torch.zeros_like(x).index_add(0, tokens, rows)

    expected = outcome(module, by_hand, x, ids, weights)
    for run in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        assert_gradients_close(outcome(module, run, x, ids, weights), expected, torch.float32)
    assert module(*inputs(device, 0)).shape == (0, 32)


def test_an_unknown_flag_is_refused_by_name(implementation, monkeypatch):
    module, arguments = make_experts(), inputs("cpu")
    module.has_pre_expert_norm = False
    module(*arguments)
    module.has_pre_expert_norm = True
    assert "has_pre_expert_norm=True" in implementation.why_not_fused(module)
    with pytest.raises(ValueError, match=r"Experts to have only flags .* has_pre_expert_norm=True"):
        module(*arguments)

    monkeypatch.setitem(implementation._NEW_FLAGS, "weights_on", "output")
    module = make_experts(act_fn=nn.PReLU())
    module.weights_on = "output"
    module(*arguments)
    module.weights_on = "input"
    with pytest.raises(ValueError, match="got weights_on='input'"):
        module(*arguments)


def test_what_was_found_about_a_gate_is_not_copied(implementation):
    model = tiny_model("mixtral")
    assert implementation.fused_activation(moe_block(model).experts) == Activation()
    assert b"evenmoe._" not in pickle.dumps(model)
    assert implementation.fused_activation(moe_block(copy.deepcopy(model)).experts) == Activation()
