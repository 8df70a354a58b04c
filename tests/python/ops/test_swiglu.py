"""ops.swiglu against its formula in float64."""

import math

import numpy as np
import pytest
import torch

from evenmoe import ops
from evenmoe._nn.activation import _at_most
from support import FLOATS, assert_identical, each_float, embedded, moved

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]
each_type = pytest.mark.parametrize("dtype", FLOATS + FP8, ids=str)
ALPHA = 1.702


def largest(dtype):
    return 65472 if dtype == torch.float16 else torch.finfo(dtype).max


def reference(a, limit=None, scale=1.0):
    gate, up = a[..., ::2].double() * scale, a[..., 1::2].double() * scale
    if limit is not None:
        gate, up = _at_most(gate, limit), -_at_most(-_at_most(up, limit), limit)
    return gate * torch.sigmoid(ALPHA * gate) * (up + 1)


def assert_rounded(got, exact, dtype):
    """Within half a step of the type, and a few of fp32."""
    assert got.dtype == dtype
    step = 2**-3 if dtype == torch.float8_e4m3fnuz else torch.finfo(dtype).eps
    if dtype in FP8:
        exact = exact.clamp(-largest(dtype), largest(dtype))
    limits = {"rtol": step / 2 + 2e-6, "atol": torch.finfo(dtype).tiny * step / 2 + 2e-6}
    torch.testing.assert_close(got.cpu().double(), exact, equal_nan=True, **limits)


def scalar(value, device):
    return torch.tensor([value], dtype=torch.float32, device=device)


def routing_with(rows, tokens, device):
    return ops.routing(torch.zeros(tokens, 2, device=device), 1, n_rows=rows).routing


@each_type
@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.parametrize(
    "shape", [(0, 8), (3, 0), (2,), (7, 10), (131, 2080), (5, 1030), (2, 1, 3, 2, 32)], ids=str
)
def test_values(device, dtype, limit, shape):
    a = (2 * torch.randn(shape)).to(dtype)
    assert_rounded(ops.swiglu(a.to(device), ALPHA, limit), reference(a, limit), dtype)


@each_type
@pytest.mark.parametrize(
    "view", [{"offset": 1}, {"padding": 16}, {"padding": 3}, {"step": 2}], ids=str
)
def test_views(device, dtype, view):
    a = torch.randn(37, 64).to(dtype)
    assert_rounded(ops.swiglu(moved(embedded(a, **view), device), ALPHA), reference(a), dtype)


@each_type
@pytest.mark.parametrize("width", [6, 1280])
def test_scales(device, dtype, width):
    a = (2 * torch.randn(90, width)).to(dtype)
    actual = scalar(0, device)
    scales = {"input_scale": scalar(1.25, device), "expected_scale": scalar(4, device)}
    got = ops.swiglu(a.to(device), ALPHA, 7, actual_scale=actual, **scales)
    exact = reference(a, 7, 1.25)
    assert_rounded(got, exact / 4, dtype)
    expected = exact.abs().max().item() / largest(dtype) + 1e-30
    assert actual.item() == pytest.approx(expected, rel=2e-6, abs=0)


def test_actual_scale_only_rises_and_counts_nan_as_infinity(device):
    a, actual = torch.ones(4, 8, dtype=torch.float16, device=device), scalar(3, device)
    ops.swiglu(a, ALPHA, actual_scale=actual)
    assert actual.item() == 3
    a[2, 3] = math.nan
    assert ops.swiglu(a, ALPHA, 7, actual_scale=actual).isnan().nonzero().tolist() == [[2, 1]]
    assert actual.item() == math.inf


def test_checksum_is_of_the_results_bits(device):
    checksum = torch.tensor([5], dtype=torch.int32, device=device)
    out = ops.swiglu(torch.randn(4500, 2048, device=device), ALPHA, checksum=checksum)
    assert checksum.item() == 5 ^ np.bitwise_xor.reduce(out.cpu().view(torch.int32).numpy(), None)


@each_type
def test_saturation(device, dtype):
    a = torch.tensor([[32.0, 32.0, 32.0, -32.0]]).to(dtype).to(device)
    tiny = scalar(2.0**-126, device)
    clamped = ops.swiglu(a, ALPHA, expected_scale=tiny, saturate_inf=True)
    assert clamped.cpu().double().tolist() == [[largest(dtype), -largest(dtype)]]
    end = largest(dtype) if dtype in FP8 else math.inf
    assert ops.swiglu(a, ALPHA, expected_scale=tiny).cpu().double().tolist() == [[end, -end]]


@pytest.mark.parametrize("rows", [0, 29, 40, 60])
def test_only_the_routings_rows_count(device, rows):
    a, actual = torch.randn(40, 48).half(), scalar(0, device)
    a[rows:] = math.nan
    got = ops.swiglu(a.to(device), ALPHA, None, routing_with(rows, 60, device), actual_scale=actual)
    exact = reference(a[:rows])
    assert_rounded(got[:rows], exact, torch.float16)
    assert actual.item() == pytest.approx(exact.abs().max().item() / 65472 if rows else 0, rel=2e-6)


@each_float
@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.parametrize("width", [10, 1280])
def test_gradient(device, dtype, limit, width):
    a, incoming = torch.randn(70, width).to(dtype), torch.randn(70, width // 2).to(dtype)
    a[0, :6] = torch.tensor([1.5, 1.5, 1.0, -1.5, 2.0, -2.0])  # At the limit, and beyond.
    a[61:], incoming[61:] = math.nan, math.nan
    exact = a.double().requires_grad_()
    reference(exact[:61], limit).backward(incoming[:61].double())
    leaf = a.to(device).requires_grad_()
    ops.swiglu(leaf, ALPHA, limit, routing_with(61, 70, device)).backward(incoming.to(device))
    assert_rounded(leaf.grad, exact.grad, dtype)


def test_compiles(device):
    def function(a, actual, routing):
        scaled = ops.swiglu(a.detach(), ALPHA, 2.0, routing, actual_scale=actual)
        return ops.swiglu(a, ALPHA), scaled

    torch.compiler.reset()
    a, routing = torch.randn(2, 5, 16, device=device).requires_grad_(), routing_with(10, 10, device)
    results = []
    for call in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        actual = scalar(0, device)
        plain, scaled = call(a, actual, routing)
        results.append((plain, scaled, actual, *torch.autograd.grad(plain.sum(), a)))
    for got, expected in zip(*results, strict=True):
        assert_identical(got, expected)


def test_refuses_a_gradient_through_scales(device):
    a = torch.ones(2, 4, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="swiglu: evenmoe has no gradient with fp8, a"):
        ops.swiglu(a, ALPHA, input_scale=scalar(2, device))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": torch.zeros(3, 5)}, ValueError, r"a to have shape \[..., 2N\], got \[3, 5\]"),
        ({"a": torch.zeros(3, 4).int()}, TypeError, "a to be float32, .* or fp8, got int32"),
        ({"alpha": math.nan}, ValueError, "alpha to be finite"),
        ({"limit": -1.0}, ValueError, "limit to be at least 0, got -1"),
        ({"routing": 3}, TypeError, "routing to be of type RoutingData, got int"),
        ({"input_scale": 2.0}, TypeError, "input_scale to be of type Tensor, got float"),
        ({"input_scale": torch.ones(2)}, ValueError, "input_scale to have one element"),
        ({"actual_scale": torch.ones(1).half()}, TypeError, "actual_scale to be float32, got"),
    ],
)
def test_errors(device, changes, error, message):
    with pytest.raises(error, match=f"swiglu: expected {message}"):
        ops.swiglu(**moved({"a": torch.zeros(3, 4), "alpha": 1.0} | changes, device))
