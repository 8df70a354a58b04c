"""The gradients of whole layers and models against transformers' eager ones."""

import importlib

import pytest
import torch
from torch import distributed

from evenmoe import MoE
from support import assert_close, assert_identical
from support.backward import assert_gradients_close
from support.models import block_output, each_family, moe_block, tiny_model


def parameter_gradients(module, loss):
    module.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@each_family
def test_a_models_gradients(device, family):
    importlib.import_module("evenmoe.hf")
    model, results = tiny_model(family).to(device).requires_grad_().train(), []
    tokens = torch.randint(1, 96, (3, 17), device=device)
    for implementation in ("evenmoe", "eager"):
        model.set_experts_implementation(implementation)
        results.append(parameter_gradients(model, model(tokens, labels=tokens).loss))
    got, expected = results
    assert_gradients_close(got, expected, torch.float32)
    assert not all(torch.equal(got[name], expected[name]) for name in got), "evenmoe was not called"


@each_family
def test_a_loaded_layers_gradients(device, family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    layer = MoE.from_pretrained(tmp_path, layer=1, device=device)
    x, grad = torch.randn(2, 19, 64, requires_grad=True), torch.randn(2, 19, 64)
    block = moe_block(model).requires_grad_()
    theirs = parameter_gradients(block, (block_output(model, x) * grad).sum())
    router = next(
        t for name, t in theirs.items() if name.endswith(("gate.weight", "router.weight"))
    )
    down = theirs["experts.down_proj"]
    expected = {"x": x.grad, "router": router, "down": down.mT if family == "gpt_oss" else down}

    x = x.detach().to(device).requires_grad_()
    ours = parameter_gradients(layer, (layer(x) * grad.to(device)).sum())
    assert all(gradient.any() for gradient in ours.values())
    got = {"x": x.grad, "router": ours["router.weight"], "down": ours["down"]}
    assert_gradients_close(got, expected, torch.float32)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_load_balancing_loss_is_transformers(device, scoring):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    layer = MoE(32, 16, 8, 2, scoring=scoring, device=device)
    x = torch.randn(3, 11, 32, device=device)
    y, (loss, counts) = layer(x, return_load=True)
    assert_identical(y, layer(x))
    assert_identical(counts, layer.route(x)[1].flatten().bincount(minlength=8))
    logits = layer.router(x.view(-1, 32))
    logits = logits if scoring == "softmax" else logits.sigmoid().log()
    expected = load_balancing_loss_func((logits,), 8, 2)
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(t, layer.router.weight)[0] for t in (loss, expected)))


def test_the_load_compiles_and_is_zero_for_no_tokens(device):
    torch.compiler.reset()
    layer, x = MoE(32, 16, 8, 2, device=device), torch.randn(9, 32, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, return_load=True), layer(x, return_load=True))
    _, load = layer(x[:0], return_load=True)
    assert (load.loss.item(), load.counts.tolist()) == (0, [0] * 8)


@pytest.fixture
def _process_group(tmp_path):
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("_process_group")
def test_ddp_sees_every_gradient_on_the_cpu_even_of_idle_experts():
    layer = MoE(32, 16, 8, 2, bias=True, shared_intermediate_size=8)
    inputs = torch.randn(2, 1, 32)
    expected = [parameter_gradients(layer, layer(x).square().sum()) for x in inputs]
    wrapped = torch.nn.parallel.DistributedDataParallel(layer)
    for x, wanted in zip(inputs, expected, strict=True):  # DDP reports a missing one a step late.
        got = parameter_gradients(layer, wrapped(x).square().sum())
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
