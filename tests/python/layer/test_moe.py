import pytest
import torch
from torch.nn import functional

from evenmoe import MoE
from evenmoe._tools import reference
from support import GPT_OSS, assert_close, assert_identical, each_float


@each_float
def test_the_layer_is_its_router_and_its_experts(device, dtype):
    layer = MoE(64, 40, 6, 2, activation=GPT_OSS, bias=True, device=device, dtype=dtype)
    layer.down_bias.detach().normal_(std=0.1)
    x = torch.randn(3, 11, 64, device=device, dtype=dtype)
    logits, ids = layer.router(x).flatten(0, 1).double().sort(descending=True, stable=True)
    expected = reference.experts(
        x.flatten(0, 1),
        ids[:, :2],
        logits[:, :2].softmax(1),
        layer.gate_up,
        layer.down,
        down_bias=layer.down_bias,
        activation=GPT_OSS,
    )
    assert_close(layer(x), expected.view(x.shape))


def test_the_shared_expert_is_added_unscaled(device):
    layer = MoE(32, 16, 4, 2, shared_intermediate_size=24, scale=2.5, device=device)
    layer.down.detach().zero_()
    x = torch.randn(9, 32, device=device)
    gate, up = (x.double() @ layer.shared_gate_up.double().T).chunk(2, dim=1)
    assert_close(layer(x), (functional.silu(gate) * up) @ layer.shared_down.double().T)


@pytest.mark.parametrize("shape", [(32,), (0, 32), (2, 0, 32), (2, 3, 1, 32)], ids=str)
def test_any_leading_axes(device, shape):
    y = MoE(32, 16, 4, 2, shared_intermediate_size=8, device=device)(
        torch.randn(shape, device=device)
    )
    assert y.shape == shape
    assert y.requires_grad


def test_compiles_with_gradients_on(device):
    torch.compiler.reset()
    layer = MoE(32, 16, 4, 2, shared_intermediate_size=8, router_fp32=True, score_bias=True)
    compiled = torch.compile(layer.to(device), fullgraph=True, backend="aot_eager")
    for tokens in (5, 12):
        x = torch.randn(2, tokens, 32, device=device)
        assert_identical(compiled(x), layer(x))
    got, expected = (torch.autograd.grad(f(x).sum(), layer.gate_up)[0] for f in (compiled, layer))
    assert_identical(got, expected)


def test_autocast(device):
    layer, x = MoE(32, 16, 4, 2, device=device), torch.randn(9, 32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert_identical(y, layer.bfloat16()(x.bfloat16()))


def test_casting_keeps_the_score_bias_exact(device):
    layer = MoE(32, 16, 4, 2, score_bias=True)
    exact = layer.score_bias.normal_().clone()
    layer.to(device, torch.bfloat16)
    assert (layer.down.dtype, layer.score_bias.device) == (torch.bfloat16, device)
    assert_identical(layer.score_bias, exact)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MoE(0, 8, 4, 2), ValueError, "MoE: expected hidden_size to be at least 1, got 0"),
        (lambda: MoE(8, 8.0, 4, 2), TypeError, "intermediate_size to be of type int, got float"),
        (lambda: MoE(8, 8, 4, 5), ValueError, "top_k to be from 1 to 4, got 5"),
        (lambda: MoE(8, 8, 4, 2, groups=3), ValueError, "groups to divide the 4 experts, got 3"),
        (lambda: MoE(8, 8, 4, 2, shared_gate=True), ValueError, "False without a shared expert"),
        (lambda: MoE(8, 8, 4, 2, weight_on_input=True), ValueError, "top_k to be 1 with .*, got 2"),
        (lambda: MoE(8, 8, 4, 2, latent_size=4)(torch.ones(4)), ValueError, r"H=8\], got \[4\]"),
        (lambda: MoE(8, 8, 4, 2, dtype=torch.float64), TypeError, "dtype to be .* torch.float64"),
        (lambda: MoE(8, 8, 4, 2)(torch.ones(2, 4)), ValueError, r"H=8\], got \[2, 4\]"),
        (lambda: MoE(8, 8, 4, 2)(torch.ones(8).half()), TypeError, "float32 like the layer"),
        (
            lambda: MoE(8, 8, 4, 2)(torch.ones(8, device="meta")),
            ValueError,
            "on cpu like the layer",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("router_fp32", [False, True])
def test_the_router_is_called_with_its_hooks(device, router_fp32):
    layer = MoE(32, 16, 8, 2, router_fp32=router_fp32, device=device, dtype=torch.bfloat16)
    x, seen = torch.randn(5, 32, device=device, dtype=torch.bfloat16), []

    def favour_the_last(_module, _inputs, logits):
        seen.append(logits)
        return logits + 100 * torch.arange(8, device=device)

    layer.router.register_forward_hook(favour_the_last)
    assert layer.route(x)[1].tolist() == [[7, 6]] * 5
    assert seen[0].dtype == (torch.float32 if router_fp32 else torch.bfloat16)
    assert_close(seen[0], x.double() @ layer.router.weight.double().T)
