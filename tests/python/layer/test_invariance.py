"""With bitwise_invariance, a token's output has the same bits in any batch."""

import pytest
import torch

import evenmoe
from evenmoe import Activation, MoE
from evenmoe._tools import reference
from support import (
    GATES,
    GPT_OSS,
    KINDS,
    SCORINGS,
    assert_close,
    assert_identical,
    embedded,
    moved,
    problem,
)
from support.lora import adapted, paired
from support.quantized import SERVED, dequantized, quantized

# Four experts get groups for each of Hopper's tiles, and for both of the CPU's ways to multiply.
TOKENS, BATCHES = 700, (1, 2, 3, 13, 70, 210)
ON = {"bitwise_invariance": True}
OPERANDS = [*SERVED, ("fp8_row", True), ("mxfp8", True), ("nvfp4-fast", True), ("mxfp4", False)]


def assert_invariant(layer, *tokens):
    """Of a function of tensors with a row for each token. Batches are drawn in any order."""
    whole = layer(*tokens)
    assert whole.any()
    for size in BATCHES:
        rows = torch.randperm(TOKENS)[:size].to(whole.device)
        assert_identical(layer(*(each[rows] for each in tokens)), whole[rows])
    return whole


def check(device, arguments):
    placed = moved(arguments, device) | ON
    x, ids, weights = (placed.pop(name) for name in ("x", "ids", "weights"))

    def layer(*tokens):
        return evenmoe.experts(*tokens, **placed)

    whole = assert_invariant(layer, x, ids, weights)
    assert_identical(
        layer(x[:1].clone().requires_grad_(), ids[:1], weights[:1]).detach(), whole[:1]
    )
    assert_identical(layer(x.clone().requires_grad_(), ids, weights).detach(), whole)
    assert_identical(
        layer(moved(embedded(x[:5].cpu(), step=2), device), ids[:5], weights[:5]), whole[:5]
    )
    return whole.cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(("storage", "rounded"), OPERANDS)
def test_every_format(device, storage, rounded, dtype):
    arguments = quantized(problem(TOKENS, 384, 192, 4, 2, dtype=dtype, bias=dtype), storage)
    arguments["quantize_activations"] = rounded
    deviation = reference.deviation(
        check(device, arguments), reference.experts(**dequantized(arguments))
    )
    assert deviation.within(reference.tolerance(dtype, rounded)), deviation


@pytest.mark.parametrize(
    ("storage", "rounded"),
    [("plain", False), ("fast", True), ("fp8_block", True), ("fp8_channel", True)],
)
def test_adapters(device, storage, rounded):
    arguments = quantized(problem(TOKENS, 384, 192, 4, 2, bias=torch.float32), storage)
    check(device, paired(adapted(arguments, (32, 16))) | {"quantize_activations": rounded})


@pytest.mark.parametrize("storage", ["plain", "fp8_block"])
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_activation(device, kind, gate, storage):
    activation = Activation(kind, limit=1.5, **GATES[gate])
    arguments = quantized(problem(TOKENS, 128, 64, 4, 2, activation=activation), storage)
    check(device, arguments | {"quantize_activations": storage != "plain"})


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float32},
        {"hidden": 67, "inner": 29},
        {"transposed": True},
        {"activation": GPT_OSS, "bias": torch.float32},
    ],
    ids=["fp32", "odd", "transposed", "gpt_oss"],
)
def test_other_weights(device, options):
    check(device, problem(TOKENS, **{"hidden": 320, "inner": 192, "top_k": 2} | options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("activation", [Activation(), torch.relu], ids=["fused", "callable"])
def test_the_gradient_of_x(device, activation, dtype):
    gated = Activation(gated=isinstance(activation, Activation))
    arguments = moved(problem(TOKENS, 320, 192, 4, 2, dtype=dtype, activation=gated), device)
    tokens = [arguments.pop(name) for name in ("x", "ids", "weights")]

    def gradient(x, ids, weights, grad):
        x = x.clone().requires_grad_()
        y = evenmoe.experts(x, ids, weights, **arguments | ON | {"activation": activation})
        return torch.autograd.grad(y, x, grad)[0]

    assert_invariant(gradient, *tokens, torch.randn_like(tokens[0]))


def test_a_callable_activation(device):
    arguments = problem(TOKENS, 320, 192, 4, 2, activation=Activation(gated=False))
    check(device, arguments | {"activation": torch.relu})


@pytest.mark.parametrize("scoring", SCORINGS)
def test_route(device, scoring):
    def layer(logits):
        weights, ids = evenmoe.route(logits, 5, scoring=scoring, groups=3, top_groups=2)
        return torch.cat([weights, ids.float()], 1)

    assert_invariant(layer, torch.randn(TOKENS, 45, device=device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize(
    "options",
    [
        {"router_bias": True, "bias": True},
        {"router_fp32": True, "scoring": "sigmoid", "score_bias": True},
        {"shared_intermediate_size": 72, "shared_gate": True},
        {"latent_size": 128, "latent_norm_eps": 1e-6, "input_norm_eps": 1e-6},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_whole_layer(device, options, dtype):
    layer = MoE(1024, 64, 8, 2, **options, **ON, device=device, dtype=dtype)
    x = torch.randn(TOKENS, 1024, device=device, dtype=dtype)
    with torch.no_grad():
        whole = assert_invariant(layer, x)
    assert_identical(layer(x[:9]).detach(), whole[:9])


def test_a_layer_learns_as_without_it(device):
    layer = MoE(64, 32, 8, 2, router_bias=True, latent_size=48, device=device)
    x, results = torch.randn(2, 19, 64, device=device, requires_grad=True), []
    for layer.bitwise_invariance in (True, False):
        y = layer(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected)


def test_a_layer_compiles_whole(device):
    layer = MoE(64, 32, 8, 2, router_fp32=True, **ON, device=device, dtype=torch.bfloat16)
    x = torch.randn(19, 64, device=device, dtype=torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_identical(compiled(x).detach()[:3], layer(x[:3]).detach())


@pytest.mark.usefixtures("_no_collection")
def test_a_graph_gives_the_eager_bits(gpu):
    layer = MoE(256, 64, 8, 2, **ON, device=gpu, dtype=torch.bfloat16).requires_grad_(False)
    x = torch.randn(TOKENS, 256, device=gpu, dtype=torch.bfloat16)
    whole = layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x[7:8])
    graph.replay()
    assert_identical(y, whole[7:8])


def test_rows_that_would_change_the_kernel_are_refused(gpu):
    arguments = moved(problem(3, 128, 64), gpu) | ON
    x = arguments["x"]
    arguments["x"] = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    with pytest.raises(ValueError, match=r"experts: .*x .*aligned.*bitwise_invariance"):
        evenmoe.experts(**arguments)


def test_what_cannot_be_invariant_is_refused():
    arguments = problem(3)
    with pytest.raises(TypeError, match=r"experts: .*bitwise_invariance to be of type bool"):
        evenmoe.experts(**arguments, bitwise_invariance=1)
    with pytest.raises(ValueError, match="bitwise_invariance to be left out with output_norm"):
        evenmoe.experts(**arguments, **ON, output_norm=lambda rows, _: rows)
