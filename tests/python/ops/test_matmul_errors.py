"""What grouped_matmul and grouped_mm refuse, and in which words."""

import re

import pytest
import torch

import evenmoe
from evenmoe import Activation, ops
from evenmoe.ops import Precision
from support.matmul import Problem


def refusals(a):
    """Changes to good arguments, with the error and the words that follow "expected"."""
    x, w, gather, scatter = a["x"], a["w"], a["gather"], a["scatter"]
    one, offs = x.new_ones(1), a["routing"].token_offs_raw[1:]
    fp8 = {"x": x.to(torch.float8_e5m2), "w": w.to(torch.float8_e5m2)}
    mx = {"out": evenmoe.quantize(a["out"], "mxfp8")}
    return [
        ({"x": [1.0]}, TypeError, "x to be a Tensor or a QuantizedTensor, got list"),
        (
            {"x": x[None]},
            ValueError,
            "x to have shape [M, K] with routing or offs, got [1, 20, 96]",
        ),
        ({"x": x.double()}, TypeError, "x to be of a float type, or quantised, got float64"),
        ({"x": x.int()}, TypeError, "x to be of a float type, got int32"),
        ({"x": evenmoe.quantize(x, "mxfp4")}, TypeError, "x to be plain, mxfp8,"),
        ({"x": x[:3]}, ValueError, "x to have 20 rows, one for each token of the routing, got 3"),
        ({"gather": None}, ValueError, "x to have 40 rows, one for each slot of the routing"),
        ({"w": w.half()}, TypeError, "w to be float32 like x, or fp8 or quantised, got float16"),
        ({"w": w.mT}, ValueError, "w to have shape [..., K=96, N], got [5, 64, 96]"),
        ({"w": w[:4]}, ValueError, "offs to have shape [E=4], got [5]"),
        ({"w": evenmoe.quantize(w, "mxfp4")}, ValueError, "w to have its blocks along K"),
        ({"routing": None}, ValueError, "w to have shape [K, N] without routing or offs"),
        ({"routing": offs}, TypeError, "routing to be of type RoutingData, got Tensor"),
        ({"offs": offs}, ValueError, "offs to be left out when routing is given"),
        ({"bias": a["bias"][:, 1:]}, ValueError, "bias to have shape [E=5, N=64], got [5, 63]"),
        ({"gather": scatter}, TypeError, "gather to be of type GatherIndex, got ScatterIndex"),
        ({"gather": gather._replace(src=one)}, TypeError, "gather to be int32 or int64"),
        ({"scatter": scatter._replace(src=offs)}, ValueError, "scatter to have shape [T*k=40]"),
        ({"betas": one}, ValueError, "betas to have shape [G=40], got [1]"),
        ({"gammas": offs}, TypeError, "gammas to be float32, float16 or bfloat16, got int32"),
        ({"out_alpha": float("nan")}, ValueError, "out_alpha to be finite"),
        ({"activation": Activation("swish")}, ValueError, "activation.kind to be one of"),
        ({"activation": Activation(limit=-1.0)}, ValueError, "activation.limit to be positive"),
        (
            {"w": w[..., 1:], "bias": None, "activation": Activation()},
            ValueError,
            "N to be even for a gated activation, got 63",
        ),
        ({"out": a["out"][1:]}, ValueError, "out to have shape [20, 64], got [19, 64]"),
        ({"out": x.new_zeros(64, 20).T}, ValueError, "out to be contiguous, got strides [1, 20]"),
        ({"out": a["out"].int()}, TypeError, "out to be of a float type, got int32"),
        ({"out": x.view(-1, 64)[:20]}, ValueError, "out to be memory of its own"),
        ({"precision": Precision(out_dtype=torch.half)}, TypeError, "out to be torch.float16"),
        ({"precision": Precision(out_dtype="fp4"), "out": None}, ValueError, "out_dtype to be"),
        ({"precision": Precision(x_scale=one)}, TypeError, "x to be float8_e4m3fn, float8_e5m2"),
        ({"precision": Precision(x_scale=2.0)}, TypeError, "x_scale to be of type Tensor"),
        (
            fp8 | {"precision": Precision(w_scale=x.new_ones(4))},
            ValueError,
            "the fp8 scales of w to have shape [E=5], got [4]",
        ),
        (
            {"precision": Precision(actual_scale=one.half())},
            TypeError,
            "actual_scale to be float32",
        ),
        ({"precision": Precision(expected_scale=x)}, ValueError, "expected_scale to have one"),
        (
            {"precision": Precision(expected_scale=one, actual_scale=one)},
            ValueError,
            "actual_scale to be memory of its own",
        ),
        (
            mx | {"precision": Precision(expected_scale=one)},
            ValueError,
            "expected_scale and actual_scale to be left out for an MX output",
        ),
        ({"workspace": one}, ValueError, "workspace to have at least"),
        ({"settings": {"block_m": 16}}, TypeError, "settings to be of type MatmulSettings"),
        ({"settings": ops.MatmulSettings(kernel="best")}, ValueError, "kernel to be one of auto,"),
    ]


def test_bad_arguments_are_refused_before_anything_is_written(device):
    out = torch.zeros(20, 64, device=device)
    arguments = Problem(device).arguments(True, True) | {"out": out}
    for changes, error, words in refusals(arguments):
        with pytest.raises(error, match=re.escape(f"grouped_matmul: expected {words}")):
            ops.grouped_matmul(**arguments | changes)
    assert not out.any()


def test_the_workspace_must_hold_no_argument(device):
    arguments = Problem(device, mode="plain").arguments()
    size = ops.plan_grouped_matmul(**arguments).workspace_bytes
    workspace = torch.zeros(size // 4 + 64, device=device)
    with pytest.raises(ValueError, match="got memory that overlaps bias"):
        ops.grouped_matmul(**arguments | {"bias": workspace[:64]}, workspace=workspace)


def test_a_batch_has_one_matrix_of_weights_each_and_one_scale(device):
    x, w = torch.randn(3, 4, 32, device=device), torch.randn(3, 32, 8, device=device)
    with pytest.raises(ValueError, match=re.escape("w to have shape [B=3, K, N], got [2, 32, 8]")):
        ops.grouped_matmul(x, w[:2])
    with pytest.raises(ValueError, match=re.escape("the scale of x to have shape [1], got [3]")):
        ops.grouped_matmul(evenmoe.quantize(x, "fp8"), w)


def test_tensors_must_share_a_device(gpu):
    arguments = Problem(gpu).arguments()
    with pytest.raises(ValueError, match=r"bias to be on cuda:\d like x, got cpu"):
        ops.grouped_matmul(**arguments | {"bias": arguments["bias"].cpu()})


def test_a_gradient_is_refused_rather_than_dropped(device):
    arguments = Problem(device).arguments()
    arguments["bias"].requires_grad_()
    with pytest.raises(NotImplementedError, match="only a call with x, w and offs alone"):
        ops.grouped_matmul(**arguments)
    with torch.no_grad():
        assert not ops.grouped_matmul(**arguments).requires_grad


def test_a_gradient_gives_grouped_matmul_no_other_form():
    x, w = torch.randn(6, 32, requires_grad=True), torch.randn(32, 8)
    with pytest.raises(
        ValueError, match=re.escape("w to have shape [E, K, N] with routing or offs")
    ):
        ops.grouped_matmul(x, w, offs=torch.tensor([2, 6]))


def test_what_grouped_mm_refuses(device):
    a, b = torch.randn(6, 32, device=device), torch.randn(2, 32, 8, device=device)
    offs = torch.tensor([2, 6], device=device)
    for changes, error, words in [
        ({"a": a[0]}, ValueError, "a to have shape [M, K] or [E, M, K], got [32]"),
        ({"a": a.view(2, 3, 32)}, ValueError, "offs to be None if a and b both have three axes"),
        ({"a": a[None], "offs": None}, ValueError, "b to have shape [E=1, K, N], got [2, 32, 8]"),
        ({"a": a[None], "b": b[0]}, ValueError, "offs to have shape [E=1], got [2]"),
        ({"b": b[0], "offs": offs[None]}, ValueError, "offs to have shape [E], got [1, 2]"),
        ({"b": b[0], "offs": offs[:0]}, ValueError, "offs to have at least one group"),
        ({"b": b[0], "grad_buffer": b[0]}, ValueError, "grad_buffer to be None unless b has"),
        (
            {"b": evenmoe.quantize(b[0], "mxfp8", axis=0)},
            ValueError,
            "b to have shape [E, K, N] if it is quantised",
        ),
        ({"offs": None}, TypeError, "offs to be of type Tensor, got NoneType"),
        ({"out_dtype": torch.half}, TypeError, "out_dtype to be torch.float32 like a"),
        ({"a": a.double()}, TypeError, "a to be float32, float16 or bfloat16"),
        ({"b": b[0, 0]}, ValueError, "b to have shape [K, N] or [E, K, N], got [8]"),
        ({"b": b.mT}, ValueError, "b to have shape [..., K=32, N], got [2, 8, 32]"),
        ({"b": b.half()}, TypeError, "b to be torch.float32 like a"),
        ({"offs": [2, 6]}, TypeError, "offs to be of type Tensor, got list"),
        ({"offs": offs.float()}, TypeError, "offs to be int32 or int64"),
        ({"offs": offs[:1]}, ValueError, "offs to have shape [E=2], got [1]"),
        ({"grad_buffer": b.half()}, TypeError, "grad_buffer to be float32"),
        ({"grad_buffer": b.mT}, ValueError, "grad_buffer to have shape [2, 32, 8]"),
        ({"grad_buffer": b[:1].expand_as(b)}, ValueError, "grad_buffer to be contiguous, or"),
        (
            {"b": evenmoe.quantize(b, "mxfp8", axis=1), "grad_buffer": b},
            ValueError,
            "grad_buffer to be None, as quantised weights are frozen",
        ),
    ]:
        with pytest.raises(error, match=re.escape(f"grouped_mm: expected {words}")):
            ops.grouped_mm(**{"a": a, "b": b, "offs": offs} | changes)
