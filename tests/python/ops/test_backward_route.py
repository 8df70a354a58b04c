"""The gradient of route() against float64 autograd."""

import pytest
import torch

import evenmoe
from support import SCORINGS, assert_close, assert_identical, each_float, embedded, moved, scores_of
from support.backward import guarded_allocations

each_scoring = pytest.mark.parametrize("scoring", SCORINGS)
each_norm = pytest.mark.parametrize("renormalize", [True, False], ids=["renormalized", "raw"])


def gradient(device, logits, grad, **options):
    """The logits' gradient and the ids, on the CPU."""
    logits = moved(logits, device).requires_grad_()
    grad, options = moved(grad, device), moved(options, device)
    with guarded_allocations():
        weights, ids = evenmoe.route(logits, grad.shape[1], **options)
        (result,) = torch.autograd.grad(weights, logits, grad)
    assert_identical(weights, evenmoe.route(logits.detach(), grad.shape[1], **options)[0])
    return result.cpu(), ids.cpu().long()


def check(device, logits, top_k, *, scoring, renormalize, scale=1.0, **options):
    grad = torch.randn(len(logits), top_k)
    got, ids = gradient(
        device, logits, grad, scoring=scoring, renormalize=renormalize, scale=scale, **options
    )
    exact = logits.double().requires_grad_()
    weights = scores_of(exact, scoring).gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    assert got.dtype == logits.dtype
    assert_close(got, torch.autograd.grad(weights * scale, exact, grad.double())[0])
    if renormalize or scoring != "softmax":
        assert not got.scatter(1, ids, 0).any(), "an expert that was not picked has a gradient"


@each_scoring
@each_norm
@each_float
def test_types(device, dtype, scoring, renormalize):
    check(device, torch.randn(70, 40).to(dtype), 4, scoring=scoring, renormalize=renormalize)


@each_scoring
@each_norm
def test_sizes(device, scoring, renormalize):
    for tokens, experts, top_k in [
        (0, 8, 2),
        (1, 3, 3),
        (1500, 128, 8),
        (9, 33, 33),
        (5, 1100, 40),
    ]:
        logits = torch.randn(tokens, experts)
        check(device, logits, top_k, scoring=scoring, renormalize=renormalize)


@each_scoring
@each_norm
def test_groups_bias_and_scale(device, scoring, renormalize):
    options = {"bias": torch.randn(64) / 50, "groups": 8, "top_groups": 3, "scale": 2.5}
    check(device, torch.randn(50, 64), 6, scoring=scoring, renormalize=renormalize, **options)


@each_scoring
def test_strides_change_no_bit(device, scoring):
    logits, ones = torch.randn(4, 4), torch.ones(()).expand(4, 2)
    options = {"scoring": scoring, "renormalize": False}
    strided, _ = gradient(device, embedded(logits, padding=4, fill=1e9), ones, **options)
    assert_identical(strided, gradient(device, logits, ones.contiguous(), **options)[0])


@each_scoring
def test_rows_that_are_not_finite_leave_the_others_alone(device, scoring):
    logits, grad = torch.randn(4, 8), torch.randn(4, 4)
    clean, _ = gradient(device, logits, grad, scoring=scoring)
    logits[0], logits[1], logits[2, 5] = torch.nan, -torch.inf, torch.inf
    assert_identical(gradient(device, logits, grad, scoring=scoring)[0][3], clean[3])


def test_the_bias_has_no_gradient(device):
    bias = torch.randn(8, device=device, requires_grad=True)
    weights, _ = evenmoe.route(torch.randn(3, 8, device=device), 2, bias=bias)
    assert not weights.requires_grad
