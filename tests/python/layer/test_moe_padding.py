"""Tokens of NaN or infinity leave a layer's other rows, its loss and its gradients as they were."""

import pytest
import torch

from evenmoe import MoE
from support import SCORINGS

KINDS = {
    "plain": {"top_k": 2},
    "gated-latent": {"top_k": 2, "shared_gate": True, "latent_size": 16},
    "norms": {
        "top_k": 2,
        "latent_size": 16,
        "latent_norm_eps": 1e-5,
        "input_norm_eps": 1e-6,
        "expert_scale": True,
    },
    "weight-on-input": {"top_k": 1, "weight_on_input": True, "renormalize": False},
}
each_kind = pytest.mark.parametrize("extras", KINDS.values(), ids=KINDS)


@each_kind
@pytest.mark.parametrize("router_fp32", [False, True])
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("masked", [False, True], ids=["summed", "masked"])
def test_padding_harms_nothing(device, masked, scoring, router_fp32, extras):
    options = {"bias": True, "router_bias": True, "shared_intermediate_size": 8} | extras
    layer = MoE(32, 16, 4, **options, scoring=scoring, router_fp32=router_fp32, device=device)
    x = torch.randn(8, 32, device=device)
    x[1::2], x[3], x[5] = torch.nan, torch.inf, 1
    x[5, 7] = -torch.inf

    def step(x, real):
        x = x.clone().requires_grad_()
        y, load = layer(x, return_load=True)
        loss = (y[real] if masked else y).sum() + load.loss
        of_x, *others = torch.autograd.grad(loss, [x, *layer.parameters()])
        assert of_x.isfinite().all()
        return y[real], load, of_x[real], others

    torch.testing.assert_close(step(x, slice(None, None, 2)), step(x[::2], slice(None)))


@each_kind
def test_compiles(device, extras):
    torch.compiler.reset()
    layer = MoE(32, 16, 4, shared_intermediate_size=8, **extras).to(device)
    x = torch.randn(6, 32)
    x[2] = torch.nan
    got, expected = (
        torch.autograd.grad(function(x.to(device)).sum(), list(layer.parameters()))
        for function in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer)
    )
    torch.testing.assert_close(got, expected)
