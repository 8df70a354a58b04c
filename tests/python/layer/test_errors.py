"""Bad input is refused before anything is written, in words that name what is wrong."""

import re

import pytest
import torch

import evenmoe
from evenmoe import Activation, InapplicableError, _core, ops
from support import moved, problem

NAN = float("nan")
FLOAT = "be float32, float16 or bfloat16"


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


def refused(error, operation, message):
    """In the message, * stands for any text."""
    return pytest.raises(
        error, match=f"^{operation}: expected " + re.escape(message).replace(r"\*", ".*")
    )


def cases(*rows):
    names = [re.sub(r"\W+", "_", row[2]) for row in rows]
    return pytest.mark.parametrize(("change", "error", "message"), rows, ids=names)


@cases(
    ({"x": [1.0]}, TypeError, "x to be of type Tensor, got list"),
    ({"x": zeros(2, 4, 128)}, ValueError, "x to have shape [T, H], got [2, 4, 128]"),
    ({"x": zeros(1, 1, 1, 4, 128)}, ValueError, "x to have at most 4 axes, got 5"),
    ({"x": zeros(4, 128).double()}, TypeError, f"x to {FLOAT}, got float64"),
    ({"x": ints(4, 128)}, TypeError, f"x to {FLOAT}, got int32"),
    ({"ids": None}, TypeError, "ids to be of type Tensor, got NoneType"),
    ({"ids": zeros(4, 2)}, TypeError, "ids to be int32 or int64, got bfloat16"),
    ({"ids": ints(4, 2).bool()}, TypeError, "ids to be int32 or int64, got bool"),
    ({"ids": ints(4, 2).byte()}, TypeError, "ids to be int32 or int64, got uint8"),
    ({"ids": ints(5, 2)}, ValueError, "ids to have shape [T=4, K], got [5, 2]"),
    ({"weights": zeros(4, 3)}, ValueError, "weights to have shape [T=4, K=2], got [4, 3]"),
    ({"gate_up": zeros(4, 256, 128).half()}, TypeError, "gate_up to be bfloat16, got float16"),
    (
        {"gate_up": zeros(4, 256, 128).to(torch.float8_e4m3fn)},
        TypeError,
        "gate_up to *, got float8",
    ),
    ({"gate_up": zeros(4, 128, 256)}, ValueError, "gate_up to have shape [E, 2I, H=128], got"),
    ({"gate_up": zeros(4, 255, 128)}, ValueError, "gate_up to * an even 2I, got [4, 255, 128]"),
    ({"down": zeros(3, 128, 128)}, ValueError, "down to have shape [E=4, H=128, I=128], got [3,"),
    (
        {"gate_up": zeros(0, 2, 128), "down": zeros(0, 128, 1)},
        ValueError,
        "gate_up to hold *, got 0",
    ),
    (
        {"gate_up": zeros(32768, 2, 128), "down": zeros(32768, 128, 1)},
        ValueError,
        "gate_up to hold from 1 to 32767 experts, got 32768",
    ),
    ({"gate_up_bias": zeros(4, 128)}, ValueError, "gate_up_bias to have shape [E=4, 2I=256]"),
    ({"down_bias": ints(4, 128)}, TypeError, f"down_bias to {FLOAT}, got int32"),
    ({"out": zeros(4, 128).float()}, TypeError, "out to be bfloat16, got float32"),
    ({"out": zeros(4, 64)}, ValueError, "out to have shape [T=4, H=128], got [4, 64]"),
    ({"out": zeros(128, 4).T}, ValueError, "out to have contiguous rows *, got strides [1, 4]"),
    ({"workspace": zeros(8)}, ValueError, "workspace to have at least * bytes, got 16"),
    ({"workspace": zeros(8)[::2]}, ValueError, "workspace to be contiguous, got strides [2]"),
    ({"activation": "silu"}, TypeError, "activation to be of type Activation, got str"),
    (
        {"activation": Activation("swish")},
        ValueError,
        "activation.kind to be one of *, got 'swish'",
    ),
    ({"activation": Activation(limit=0)}, ValueError, "activation.limit to be positive, got 0"),
    ({"activation": Activation(alpha=NAN)}, ValueError, "activation.alpha to be finite, got nan"),
    ({"activation": Activation("gelu", alpha=2)}, ValueError, "activation.alpha to be 1 *, got 2"),
    (
        {"activation": Activation(gated=False, interleaved=True)},
        ValueError,
        "activation.interleaved",
    ),
    ({"activation": Activation(gated=False, up_offset=1)}, ValueError, "activation.up_offset"),
    ({"activation": Activation(gate_cap=4)}, ValueError, "activation.gate_cap to be 1 *, got 4"),
    ({"activation": Activation(up_cap=4)}, ValueError, "activation.up_cap to be left out *, got 4"),
    ({"activation": Activation("situ", gate_cap=0)}, ValueError, "activation.gate_cap to be pos"),
    ({"activation": Activation("situ", up_cap=NAN)}, ValueError, "activation.up_cap to be pos"),
    ({"kernel": "fast"}, ValueError, "kernel to be one of auto, *, got 'fast'"),
)
def test_experts(device, change, error, message):
    arguments = moved(problem() | {"out": zeros(4, 128)} | change, device)
    with refused(error, "experts", message):
        evenmoe.experts(**arguments)
    assert (arguments["out"] == 0).all()


def test_a_kernel_of_another_device(device):
    kernel = "portable" if device.type == "cpu" else "cpu_generic"
    with refused(InapplicableError, "experts", f"kernel to be one that runs on *, got {kernel}"):
        evenmoe.experts(**moved(problem(), device), kernel=kernel)


def test_a_workspace_that_overlaps_an_input(device):
    arguments = moved(problem(), device)
    workspace = arguments["x"].new_zeros(evenmoe.plan_experts(**arguments).workspace_bytes)
    arguments["x"] = workspace[:512].view(4, 128)
    with refused(ValueError, "experts", "workspace to be memory of its own, got * overlaps x"):
        evenmoe.experts(**arguments, workspace=workspace)


@pytest.mark.parametrize("name", ["ids", "weights", "down", "down_bias", "out", "workspace"])
def test_mixed_devices(device, name):
    arguments = problem(bias=torch.float32) | {"out": zeros(4, 128), "workspace": zeros(8)}
    arguments = moved(arguments, device)
    elsewhere = "meta" if device.type == "cpu" else "cpu"
    arguments[name] = torch.empty_like(arguments[name], device=elsewhere)
    with refused(ValueError, "experts", f"{name} to be on {device} like x, got {elsewhere}"):
        evenmoe.experts(**arguments)


def test_a_device_that_is_absent():
    with pytest.raises(RuntimeError, match=r"CPU-only|NVIDIA driver|CUDA|GPU|cuda"):
        _core.device_info(torch.device("cuda", 99))


@cases(
    ({"logits": None}, TypeError, "logits to be of type Tensor, got NoneType"),
    ({"logits": zeros(8)}, ValueError, "logits to have shape [T, E], got [8]"),
    ({"logits": ints(4, 8)}, TypeError, f"logits to {FLOAT}, got int32"),
    ({"logits": zeros(1, 32768)}, ValueError, "the number of experts * 32767, got 32768"),
    ({"top_k": 0}, ValueError, "top_k to be from 1 to 8, got 0"),
    ({"top_k": 2**40}, ValueError, f"top_k to be from 1 to 8, got {2**40}"),
    ({"top_k": 2.0}, TypeError, "top_k to be of type int, got float"),
    ({"top_k": 3, "groups": 4}, ValueError, "top_k to be from 1 to 2, got 3"),
    (
        {"scoring": "tanh"},
        ValueError,
        "scoring to be one of softmax, sigmoid, sqrtsoftplus, got 'tanh'",
    ),
    ({"bias": zeros(7)}, ValueError, "bias to have shape [E=8], got [7]"),
    ({"groups": 3}, ValueError, "groups to divide the 8 experts, got 3"),
    ({"groups": 2**32 + 1}, ValueError, f"groups to fit in 32 bits, got {2**32 + 1}"),
    ({"groups": 2, "top_groups": 3}, ValueError, "top_groups to be from 1 to 2, got 3"),
    ({"scale": NAN}, ValueError, "scale to be finite, got nan"),
)
def test_route(device, change, error, message):
    with refused(error, "route", message):
        evenmoe.route(**moved({"logits": zeros(4, 8), "top_k": 2} | change, device))


def with_out(arguments, device):
    arguments = moved(arguments, device)
    if "out" in arguments:
        arguments["out"] = tuple(moved(tensor, device) for tensor in arguments["out"])
    return arguments


@cases(
    ({"topk_ids": [1]}, TypeError, "topk_ids to be of type Tensor, got list"),
    ({"topk_ids": zeros(4, 2)}, TypeError, "topk_ids to be int32 or int64, got bfloat16"),
    ({"topk_ids": ints(1, 4, 2)}, ValueError, "topk_ids to have shape [T, K], got [1, 4, 2]"),
    ({"block_size": 0}, ValueError, "block_size to be from 1 to *, got 0"),
    ({"block_size": 2**30}, ValueError, "the padded length to be from 0 to"),
    ({"num_experts": 32768}, ValueError, "num_experts to be from 1 to 32767, got 32768"),
    ({"expert_map": ints(3)}, ValueError, "expert_map to have shape [E=4], got [3]"),
    ({"out": (ints(20), ints(5))}, ValueError, "out to hold 3 tensors, got 2"),
    ({"out": (ints(19), ints(5), ints(1))}, ValueError, "the length of sorted_ids *, got 19"),
    ({"out": (ints(20), ints(4), ints(1))}, ValueError, "the length of expert_ids *, got 4"),
    ({"out": (ints(40)[::2], ints(5), ints(1))}, ValueError, "sorted_ids to be contiguous"),
    ({"out": (ints(20), ints(5), ints(1).long())}, TypeError, "total to be int32, got int64"),
)
def test_align(device, change, error, message):
    arguments = {"topk_ids": ints(4, 2), "block_size": 4, "num_experts": 4} | change
    with refused(error, "align_block_size", message):
        ops.align_block_size(**with_out(arguments, device))


@cases(
    ({"counts": zeros(4)}, TypeError, "counts to be int32 or int64, got bfloat16"),
    ({"counts": ints(2, 2)}, ValueError, "counts to have shape [E], got [2, 2]"),
    ({"capacity": -1}, ValueError, "capacity to be from 0 to *, got -1"),
    ({"out": (ints(31), ints(8), ints(1))}, ValueError, "the length of sorted_ids *, got 31"),
)
def test_batched_align(device, change, error, message):
    arguments = {"capacity": 5, "block_size": 4, "counts": ints(4)} | change
    with refused(error, "batched_align_block_size", message):
        ops.batched_align_block_size(**with_out(arguments, device))
