"""Rows of NaN or infinity, with which engines pad a batch, harm no other row and no gradient."""

import pytest
import torch

import evenmoe
from evenmoe import ops
from evenmoe._nn.padding import padded_call
from evenmoe._nn.router import load_of
from support import assert_identical, each_float, problem
from support.backward import (
    PARAMETERS,
    assert_gradients_close,
    check_gradients,
    gradients,
    random_gradient,
    refused,
)

INF, NAN = float("inf"), float("nan")
each_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])


def padded_logits(scoring, device):
    """The odd rows are padding."""
    logits = torch.randn(8, 12, device=device)
    logits[1::2] = NAN
    logits[3] = -INF
    if scoring == "softmax":
        logits[5], logits[7] = torch.randn(2, 12)
        logits[5, 4], logits[7, 9] = INF, NAN
    logits[2, 3] = -INF
    return logits


@each_scoring
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("groups", [1, 3])
def test_route_gives_them_no_weight_and_no_gradient(device, scoring, renormalize, groups):
    logits, grad = padded_logits(scoring, device), torch.randn(8, 3, device=device)
    grad[1::2] = NAN

    def step(logits, grad):
        logits = logits.clone().requires_grad_()
        options = {"scoring": scoring, "renormalize": renormalize, "groups": groups, "scale": 2.5}
        weights, _ = evenmoe.route(logits, 3, **options)
        return weights, *torch.autograd.grad(weights, logits, grad)

    for got, alone in zip(step(logits, grad), step(logits[::2], grad[::2]), strict=True):
        assert not got[1::2].any()
        assert_identical(got[::2], alone)


def test_sigmoid_scores_each_logit_alone(device):
    logits = torch.tensor([[NAN, INF, 0, -INF]], device=device)
    weights, ids = evenmoe.route(logits, 4, scoring="sigmoid", renormalize=False)
    assert (weights.tolist(), ids.tolist()) == ([[0, 1, 0.5, 0]], [[0, 1, 2, 3]])


@pytest.mark.parametrize("sm_first", [False, True])
def test_routing_tables_give_them_no_weight_and_no_gradient(device, sm_first):
    logits = padded_logits("softmax", device).requires_grad_()
    data, gather, _ = ops.routing(logits, 2, sm_first)
    weights = data.gate_scal[gather.dst.long()].view(8, 2)
    (weights * torch.randn_like(weights)).sum().backward()
    assert weights[::2].all()
    assert not weights[1::2].any()
    assert not logits.grad[1::2].any()


@each_scoring
def test_the_load_leaves_them_out(device, scoring):
    def step(logits):
        logits = logits.clone().requires_grad_()
        load = load_of(logits, evenmoe.route(logits, 3, scoring=scoring)[1], scoring)
        return load, *torch.autograd.grad(load.loss, logits)

    logits = padded_logits(scoring, device)
    (load, grad), (expected, alone) = step(logits), step(logits[::2])
    torch.testing.assert_close(load, expected)
    torch.testing.assert_close(grad[::2], alone)
    assert not grad[1::2].any()
    nothing, grad = step(logits[1::2])
    assert not any(tensor.any() for tensor in (*nothing, grad))


def pad(arguments, grad, rows, kind):
    """What is left of these tokens is a weight of 0, or a gradient of 0."""
    arguments["x"][rows] = NAN
    if kind == "no_weight":
        arguments["weights"][rows], grad[rows] = 0, NAN
    elif kind == "one_infinity":
        arguments["x"][rows], arguments["weights"][rows] = 1, 0
        arguments["x"][rows, 3] = INF
    else:
        grad[rows] = 0
        arguments["weights"][rows] = NAN if kind == "nan_weight" else 1


@each_float
@pytest.mark.parametrize("kind", ["no_weight", "one_infinity", "no_gradient", "nan_weight"])
def test_experts_leave_them_out_of_every_gradient(target, kind, dtype):
    arguments = problem(301, 64, 136, dtype=dtype, bias=torch.float32)
    grad, rows = random_gradient(arguments), torch.rand(301) < 0.3
    rows[0] = rows[-1] = True
    if refused(target, arguments):
        return
    ids = arguments["ids"].masked_fill(rows[:, None], -1)
    expected = gradients(target, arguments | {"ids": ids}, grad)
    pad(arguments, grad, rows, kind)
    got = gradients(target, arguments, grad)
    assert not got["x"][rows].any()
    if kind in ("no_weight", "one_infinity"):  # That gradient is the output's, and route drops it.
        got["weights"][rows] = 0
    assert_gradients_close(got, expected, dtype)


@pytest.mark.parametrize("quantize_activations", [False, True])
def test_a_batch_of_nothing_else(target, quantize_activations):
    arguments = problem(70, bias=torch.float32) | {"quantize_activations": quantize_activations}
    if quantize_activations and target.kernel.startswith("hopper"):
        pytest.skip("Hopper's kernels take fp8 rows only with fp8 weights")
    grad = random_gradient(arguments)
    pad(arguments, grad, slice(None), "no_gradient")
    assert [name for name, t in gradients(target, arguments, grad).items() if t.any()] == []


def test_a_weight_of_zero_still_has_its_own_gradient(target):
    arguments = problem(50, bias=torch.float32)
    arguments["weights"][::2, 0] = 0
    assert check_gradients(target, arguments)["weights"].all()


def test_a_token_that_counts_still_spreads_its_nan(target):
    arguments = problem(20, bias=torch.float32)
    arguments["x"][3] = NAN
    got = gradients(target, arguments, random_gradient(arguments))
    assert all(got[name].isnan().any() for name in PARAMETERS[:3])


def test_a_router_leaves_them_out_of_its_gradient(device):
    router, x = torch.nn.Linear(16, 8, device=device), torch.randn(6, 16, device=device)
    x[1], x[3, 5], x[5, :2] = NAN, INF, torch.tensor([INF, -INF])

    def step(x, project):
        x = x.clone().requires_grad_()
        weights, _ = evenmoe.route(project(x), 2)
        return torch.autograd.grad(weights.square().sum(), [x, *router.parameters()])

    of_x, *got = step(x, lambda x: padded_call(router, x))
    alone, *expected = step(x[::2], router)
    torch.testing.assert_close([of_x[::2], *got], [alone, *expected])
    assert not of_x[1::2].any()
