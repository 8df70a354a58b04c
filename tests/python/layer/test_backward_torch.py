"""The backward pass inside PyTorch: what is saved, checkpoints, graphs, compilation and models."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import evenmoe
from evenmoe import ops
from support import GPT_OSS, assert_identical, moved, problem
from support.backward import (
    DIFFERENTIABLE,
    assert_gradients_close,
    assert_gradients_identical,
    expected_gradients,
    leaves_of,
    random_gradient,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layer(logits, **arguments):
    weights, ids = evenmoe.route(logits, 2)
    return evenmoe.experts(ids=ids, weights=weights, **arguments)


def layer_inputs(device, tokens):
    arguments = problem(tokens, activation=GPT_OSS, bias=torch.float32, transposed=True)
    del arguments["ids"], arguments["weights"]
    return moved(arguments | {"logits": torch.randn(tokens, 4)}, device)


def step(function, arguments, names=("logits", *DIFFERENTIABLE), **options):
    """The result and the gradients, with x for the result's gradient."""
    leaves = leaves_of(arguments, names)
    y = function(**arguments | leaves, **options)
    results = torch.autograd.grad(y, list(leaves.values()), arguments["x"], allow_unused=True)
    named = zip(("y", *leaves), (y.detach(), *results), strict=True)
    return {name: tensor for name, tensor in named if tensor is not None}


def new_buffers(arguments):
    return [torch.ones_like(arguments[name], dtype=torch.float32) for name in ("gate_up", "down")]


def test_only_the_inputs_and_the_pre_activation_are_saved(device):
    arguments = moved(problem(10, 128, 40, bias=torch.float32), device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        evenmoe.experts(**arguments)
        assert not saved
        evenmoe.experts(**arguments | leaves_of(arguments), grad_buffers=new_buffers(arguments))
    inputs = {arguments[name].data_ptr() for name in ("ids", *DIFFERENTIABLE)}
    assert inputs <= {tensor.data_ptr() for tensor in saved}
    others = [tensor for tensor in saved if tensor.data_ptr() not in inputs]
    assert [(t.shape, t.untyped_storage().nbytes()) for t in others] == [((20, 80), 20 * 80 * 2)]


def test_saved_tensors_may_be_offloaded(device):
    arguments = layer_inputs(device, 50)
    pack, unpack = partial(torch.Tensor.to, device="cpu", copy=True), lambda t: t.to(device)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        got = step(layer, arguments)
    assert_gradients_identical(got, step(layer, arguments))


@pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
@pytest.mark.parametrize("buffered", [False, True], ids=["returned", "buffered"])
def test_checkpointing(device, reentrant, buffered):
    arguments, results = layer_inputs(device, 50), []
    for wrap in (lambda function, x: function(x), partial(checkpoint, use_reentrant=reentrant)):
        leaves = leaves_of(arguments, ("logits", *DIFFERENTIABLE))
        buffers = new_buffers(arguments) if buffered else None
        bound = partial(layer, **arguments | leaves, grad_buffers=buffers)
        wrap(lambda x, bound=bound: bound(x=x), leaves["x"]).backward(arguments["x"])
        results.append({name: leaf.grad for name, leaf in leaves.items()})
        if buffered:
            assert leaves["gate_up"].grad is leaves["down"].grad is None
            results[-1].update(gate_up=buffers[0], down=buffers[1])
    assert_gradients_identical(*results)


def test_autocast(device):
    arguments = problem(20, dtype=torch.float32, bias=torch.float32)
    placed, grad = moved(arguments, device), random_gradient(arguments).bfloat16()
    leaves = leaves_of(placed)
    with torch.autocast(device.type, torch.bfloat16):
        y = evenmoe.experts(**placed | leaves)
    y.backward(grad.to(device))
    cast = {name: arguments[name].bfloat16() for name in ("x", "gate_up", "down")}
    got = {name: leaf.grad for name, leaf in leaves.items()}
    assert_gradients_close(got, expected_gradients(grad, arguments | cast), torch.bfloat16)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_for_any_number_of_tokens(device, backend):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 33):
        arguments = layer_inputs(device, tokens)
        assert_gradients_identical(step(compiled, arguments), step(layer, arguments))


def test_compiled_with_frozen_inputs(device):
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    arguments, names = layer_inputs(device, 6), ["logits", "down"]
    assert_gradients_identical(step(compiled, arguments, names), step(layer, arguments, names))


def test_compiled_code_adds_to_buffers(device):
    arguments, results = layer_inputs(device, 6), []
    for function in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer):
        buffers = new_buffers(arguments)
        for _ in range(2):
            got = step(function, arguments, grad_buffers=buffers)
        assert "down" not in got
        results.append(got | {"gate_up": buffers[0], "down": buffers[1]})
    assert_gradients_identical(*results)


@pytest.mark.usefixtures("_no_collection")
@pytest.mark.parametrize("tokens", [4, 3000])
def test_a_graph_replays_both_passes_with_new_ids(gpu_target, tokens):
    device, kernel = gpu_target
    static = layer_inputs(device, tokens)
    step(layer, static, kernel=kernel)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer, static, kernel=kernel)
    for _ in range(2):
        static["x"].normal_()
        static["logits"].normal_()
        graph.replay()
        assert_gradients_identical(results, step(layer, static, kernel=kernel))


def test_a_graph_can_be_walked_twice(device):
    arguments = layer_inputs(device, 20)
    loss = layer(**arguments | {"x": (x := arguments["x"].requires_grad_())}).sum()
    assert_identical(*(torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)))


def test_a_double_backward_is_refused():
    arguments, logits = problem(), torch.randn(4, 4, requires_grad=True)
    x = arguments["x"].requires_grad_()
    cases = (
        ("experts", evenmoe.experts(**arguments), x),
        ("route", evenmoe.route(logits, 2)[0], logits),
    )
    for name, result, leaf in cases:
        with pytest.raises(NotImplementedError, match=f"{name}: evenmoe has no double backward"):
            torch.autograd.grad(result.sum(), leaf, create_graph=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused():
    arguments = problem(4, 32, 16, dtype=torch.float32)
    x, down, counts = arguments["x"], arguments["down"], torch.ones(2, 2, dtype=torch.int32)
    cases = {
        "experts": lambda x: evenmoe.experts(**arguments | {"x": x}),
        "route": lambda x: evenmoe.route(x, 2)[0],
        "routing": lambda x: ops.routing(x, 2).routing.gate_scal,
        "swiglu": lambda x: ops.swiglu(x, 1.0),
        "grouped_mm": lambda x: ops.grouped_mm(x, down, torch.arange(1, 5)),
        "grouped_matmul": lambda x: ops.grouped_matmul(x, down[0]),
        "combine_shuffling": lambda x: ops.combine_shuffling(x, counts)[0],
        "split_shuffling": lambda x: ops.split_shuffling(x, counts),
    }
    for name, function in cases.items():
        message = f"{name}: evenmoe has no forward-mode"
        with pytest.raises(NotImplementedError, match=message):
            torch.func.jvp(function, (x,), (x,))
        expected = function(x)
        with forward_ad.dual_level():
            assert_identical(function(x), expected)
            with pytest.raises(NotImplementedError, match=message):
                function(forward_ad.make_dual(x, x))


def test_out_is_refused_when_a_gradient_is_wanted():
    arguments = problem()
    out = torch.empty_like(arguments["x"])
    arguments["down"].requires_grad_()
    with pytest.raises(ValueError, match="experts: expected out to be left out when a gradient"):
        evenmoe.experts(**arguments, out=out)
    with torch.no_grad():
        assert evenmoe.experts(**arguments, out=out) is out


def test_bad_inputs_are_named_when_a_gradient_is_wanted():
    arguments = problem()
    arguments["x"].requires_grad_()
    with pytest.raises(ValueError, match=r"experts: expected gate_up to have shape .* got \[3\]"):
        evenmoe.experts(**arguments | {"gate_up": torch.zeros(3, dtype=torch.bfloat16)})


DOWN = torch.zeros(4, 16, 8)


@pytest.mark.parametrize(
    ("buffers", "error", "message"),
    [
        (DOWN, TypeError, "be a tuple or a list, got Tensor"),
        ([DOWN], ValueError, "have 2 entries .* got 1"),
        ([None, 3], TypeError, "down to be of type Tensor, got int"),
        ([None, DOWN.bfloat16()], TypeError, "down to be float32, got torch.bfloat16"),
        ([DOWN, None], ValueError, r"gate_up to have shape \[4, 16, 16\], got \[4, 16, 8\]"),
        ([None, DOWN.to("meta")], ValueError, "down to be on cpu like down, got meta"),
        ([None, DOWN[:1].expand_as(DOWN)], ValueError, "down to be contiguous, or the transpose"),
        ([None, DOWN.clone().requires_grad_()], ValueError, "down to need no gradient"),
        ([None, None, None, DOWN], ValueError, "down_bias to be None like down_bias"),
    ],
)
def test_bad_gradient_buffers(buffers, error, message):
    with pytest.raises(error, match=f"experts: expected grad_buffers.*{message}"):
        evenmoe.experts(**problem(4, 16, 8), grad_buffers=buffers)


def test_gradient_buffers_that_overlap_are_refused_and_left_alone(device):
    arguments, memory = moved(problem(4, 16, 8), device), torch.zeros(1536, device=device)

    def backward(down_start):
        buffers = memory[:1024].view(4, 16, 16), memory[down_start:][:512].view(4, 16, 8)
        evenmoe.experts(**arguments | leaves_of(arguments), grad_buffers=buffers).sum().backward()

    with pytest.raises(ValueError, match=r"gradient of down to be .* the gradient of gate_up"):
        backward(1020)
    assert not memory.any()
    backward(1024)
    assert memory[:1024].any()
    assert memory[1024:].any()
