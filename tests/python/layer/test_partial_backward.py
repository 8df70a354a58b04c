"""Backward passes that name their inputs, as in zero-bubble pipelines, with gradient buffers."""

import pytest
import torch

import evenmoe
from evenmoe import _core, ops
from support import assert_identical, moved, problem
from support.backward import PARAMETERS, assert_gradients_identical, leaves_of, random_gradient

each_mode = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
each_call = pytest.mark.parametrize("call", ["backward", "grad"])


def prepared(function, compiled):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function


def walk(call, y, grad, inputs):
    if call == "backward":
        y.backward(grad, inputs=inputs, retain_graph=True)
    else:
        torch.autograd.grad(y, inputs, grad, retain_graph=True, allow_unused=True)


def check_split(function, arguments, grad, call, **options):
    """Each pass adds to the buffers of the parameters that it names, and to no other."""

    def start():
        leaves = leaves_of(arguments)
        sums = {name: torch.zeros_like(leaves[name], dtype=torch.float32) for name in PARAMETERS}
        y = function(**arguments | leaves, grad_buffers=list(sums.values()), **options)
        return leaves, sums, y

    _, expected, y = start()
    y.backward(grad, retain_graph=True)
    assert all(total.any() for total in expected.values())
    leaves, sums, y = start()
    done = set()
    for names in (["x"], ["weights"], ["down", "x"], ["gate_up_bias"], ["gate_up", "down_bias"]):
        walk(call, y, grad, [leaves[name] for name in names])
        done.update(names)
        assert_gradients_identical(
            sums, {n: t if n in done else torch.zeros_like(t) for n, t in expected.items()}
        )


@each_mode
@each_call
def test_a_buffer_is_added_to_by_the_pass_that_names_its_parameter(device, compiled, call):
    # Without a gate the two matrices, and their biases, have as many elements.
    activation = evenmoe.Activation(gated=False)
    arguments = moved(problem(9, 32, 32, bias=torch.float32, activation=activation), device)
    grad = random_gradient(arguments).to(device)
    check_split(prepared(evenmoe.experts, compiled), arguments, grad, call)


@each_mode
def test_parameters_that_are_cast_and_transposed(device, compiled):
    def layer(gate_up, down, **arguments):
        with torch.autocast(device.type, torch.bfloat16):
            return evenmoe.experts(gate_up=gate_up.mT.mT, down=down, **arguments)

    arguments = moved(problem(9, 32, 8, dtype=torch.float32, bias=torch.float32), device)
    grad = random_gradient(arguments).to(device, torch.bfloat16)
    check_split(prepared(layer, compiled), arguments, grad, "backward")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_microbatches_may_be_in_flight_together(device, backend):
    torch.compiler.reset()
    arguments, results = moved(problem(9, 32, 8), device), []
    for function in (torch.compile(evenmoe.experts, backend=backend), evenmoe.experts):
        leaves = leaves_of(arguments)
        sums = {n: torch.zeros_like(leaves[n], dtype=torch.float32) for n in PARAMETERS[:2]}
        outputs = [function(**arguments | leaves, grad_buffers=[*sums.values()]) for _ in range(3)]
        outputs[0].backward(arguments["x"], inputs=[leaves["x"]])
        for y in outputs[1:]:
            y.backward(arguments["x"])
        results.append(sums)
    assert_gradients_identical(*results)


def test_a_compiled_pass_that_cannot_be_told_apart_is_refused():
    arguments = problem(9, 32, 32, dtype=torch.float32, activation=evenmoe.Activation(gated=False))
    leaves, sums = leaves_of(arguments), torch.zeros(2, 4, 32, 32)

    def layer(gate_up, down, **arguments):
        return evenmoe.experts(gate_up=2 * gate_up, down=2 * down, **arguments)

    y = prepared(layer, True)(**arguments | leaves, grad_buffers=[t.clone() for t in sums])
    with pytest.raises(NotImplementedError, match="experts: cannot tell whether"):
        y.sum().backward(inputs=[leaves["down"]], retain_graph=True)


def test_gradients_that_a_pass_does_not_name_are_not_computed(monkeypatch):
    arguments, calls, original = problem(bias=torch.float32), [], _core.experts_backward
    monkeypatch.setattr(_core, "experts_backward", lambda *t: calls.append(t[3]) or original(*t))
    leaves = leaves_of(arguments)
    y = evenmoe.experts(**arguments | leaves).sum()
    whole = dict(
        zip(leaves, torch.autograd.grad(y, list(leaves.values()), retain_graph=True), strict=True)
    )
    for position, (name, leaf) in enumerate(leaves.items()):
        assert_identical(torch.autograd.grad(y, leaf, retain_graph=True)[0], whole[name])
        assert [at for at, given in enumerate(calls[-1]) if given is not None] == [position]


@each_mode
@each_call
def test_grouped_mm(device, compiled, call):
    a, w = (torch.randn(s, device=device, requires_grad=True) for s in ((9, 16), (3, 8, 16)))
    offs, grad = torch.tensor([2, 2, 9], device=device), torch.randn(9, 8, device=device)
    (expected,) = torch.autograd.grad(ops.grouped_mm(a, w.mT, offs), w, grad)
    total = torch.zeros(3, 16, 8, device=device)
    multiply = prepared(lambda a, w, t: ops.grouped_mm(a, w.mT, offs, grad_buffer=t), compiled)
    y = multiply(a, w, total)
    walk(call, y, grad, [a])
    assert not total.any()
    walk(call, y, grad, [w])
    torch.testing.assert_close(total.mT, expected)
