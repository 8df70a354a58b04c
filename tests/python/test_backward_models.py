"""The gradients of whole layers and models against transformers' eager ones."""

import importlib

import pytest
import torch
from torch import distributed

from backward_support import assert_gradients_close
from evenmoe import MoE
from models import block_output, each_family, moe_block, tiny_model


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
