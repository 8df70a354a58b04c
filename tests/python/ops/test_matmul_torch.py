"""grouped_matmul inside PyTorch: compilation, graphs and autograd's bookkeeping."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import evenmoe
from evenmoe import ops
from support import GPT_OSS, assert_identical
from support.matmul import Problem


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.compiler.reset()
    yield
    ops.reset_matmul_settings()


def layer(x, logits, first, second, reported):
    """Through an MX activation to an fp8 output, with its scale."""
    routing, gather, scatter = ops.routing(logits, 2)
    hidden = ops.grouped_matmul(
        x, first, None, routing, gather, activation=GPT_OSS,
        precision=ops.Precision(out_dtype="mxfp8"),
    )  # fmt: skip
    precision = ops.Precision(out_dtype=torch.float8_e5m2, actual_scale=reported)
    return ops.grouped_matmul(
        hidden, second, None, routing, None, scatter, gammas=routing.gate_scal, precision=precision
    )


def weights_of(device):
    first, second = (torch.randn(4, 64, n, device=device).bfloat16() / 8 for n in (128, 48))
    return evenmoe.quantize(first, "mxfp4", axis=1).with_layout("fast"), second


def tokens_of(device, count):
    return torch.randn(count, 64, device=device).bfloat16(), torch.randn(count, 4, device=device)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_any_number_of_tokens(device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled, weights = torch.compile(layer, fullgraph=True, backend=counter), weights_of(device)
    for count in (5, 33):
        tokens, scales = tokens_of(device, count), [torch.zeros(1, device=device) for _ in range(2)]
        for tensor in tokens:
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_identical(
            compiled(*tokens, *weights, scales[0]), layer(*tokens, *weights, scales[1])
        )
        assert scales[0] == scales[1] > 0
    assert counter.frame_count == 1


def test_compiles_with_everything_dynamic_and_fills_a_callers_output(device):
    arguments = Problem(device, mode="batched").arguments()
    expected = ops.grouped_matmul(**arguments)
    compiled = torch.compile(ops.grouped_matmul, fullgraph=True, dynamic=True, backend="aot_eager")
    out = torch.zeros_like(expected)
    compiled(**arguments, out=out)
    assert_identical(out, expected)


def test_compiled_code_follows_the_settings(device):
    arguments = Problem(device, mode="plain").arguments()
    compiled = torch.compile(ops.grouped_matmul, fullgraph=True, backend="aot_eager")
    compiled(**arguments)
    ops.set_matmul_settings(block_m=48)
    with pytest.raises(evenmoe.InapplicableError, match="block_m"):
        compiled(**arguments)


@pytest.mark.usefixtures("_no_collection")
@pytest.mark.parametrize("settings", [{}, {"fused_scatter": True}, {"split_k": 2}], ids=str)
def test_a_graph_replays_with_new_routing(gpu, settings):
    ops.set_matmul_settings(**settings)
    tokens, weights = tokens_of(gpu, 70), weights_of(gpu)
    scales = [torch.zeros(1, device=gpu) for _ in range(2)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(*tokens, *weights, scales[0])
    for _ in range(3):
        for tensor in tokens:
            tensor.normal_()
        graph.replay()
        assert_identical(y, layer(*tokens, *weights, scales[1]))
        assert scales[0] == scales[1] > 0


def test_meta_tensors_give_the_real_shape():
    x, w = torch.empty(3, 5, 8, device="meta"), torch.empty(3, 8, 12, device="meta")
    assert ops.grouped_matmul(x, w, activation=GPT_OSS).shape == (3, 5, 6)


def test_autograd_notices_an_overwritten_output():
    out = torch.ones(20, 64)
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    ops.grouped_matmul(**Problem(out.device, mode="plain").arguments(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
