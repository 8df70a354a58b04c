"""The hard inputs that need much memory or many repeats, with plain and quantised weights."""

import pytest
import torch

import evenmoe
from evenmoe import ops
from evenmoe._torch import devices
from support import assert_close, assert_identical, ids_with_counts, large, moved
from support.backward import PARAMETERS, assert_gradients_identical, leaves_of, random_gradient
from support.hard import (
    STORED,
    assert_gradients,
    assert_result,
    at_full_size,
    each_stored,
    skip_unless_full_size,
    stored_problem,
    trained,
)

TOKENS = ("x", "ids", "weights")


def both_passes(target, placed, grad):
    """The result, as "y", and all gradients."""
    leaves = leaves_of(placed, trained(placed))
    y = evenmoe.experts(**placed | leaves, kernel=target.kernel)
    got = torch.autograd.grad(y, list(leaves.values()), grad)
    return dict(zip(leaves, got, strict=True)) | {"y": y.detach()}


def assert_repeatable(function, repeats):
    """Returns the first results, which are finite. The device is waited for only at the end."""
    first = function()
    differences = dict.fromkeys(first, 0)
    for _ in range(repeats):
        for name, tensor in function().items():
            bits = (t.contiguous().view(torch.int16) for t in (tensor, first[name]))
            differences[name] += torch.ne(*bits).sum()
    assert {name: int(count) for name, count in differences.items()} == dict.fromkeys(first, 0)
    assert all(tensor.isfinite().all() for tensor in first.values())
    return first


def far_apart(tensor):
    return tensor.new_empty_strided(tensor.shape, (2**30, *tensor.stride()[1:])).copy_(tensor)


@pytest.mark.parametrize("stored", ["plain", "mxfp4", "fp8", "fp8-rounded"])
@large
def test_the_last_of_2_to_the_31_values(target, stored):
    skip_unless_full_size(target.device)
    if target.kernel == "auto":
        pytest.skip("it may choose other kernels for fewer tokens")
    device, tokens, last = target.device, 37_500, slice(-300, None)
    placed = moved(stored_problem(target, stored, 1, 7168, 128, 8), device)
    placed["x"] = torch.randn(tokens, 7168, dtype=torch.bfloat16, device=device)
    placed["weights"], placed["ids"] = evenmoe.route(torch.randn(tokens, 8, device=device), 8)
    grad = torch.zeros_like(placed["x"])  # So the last tokens alone give the parameters' gradients.
    grad[last].normal_()
    got = both_passes(target, placed, grad)
    alone = both_passes(target, placed | {name: placed[name][last] for name in TOKENS}, grad[last])
    for name in got.keys() - PARAMETERS:
        assert_identical(got[name][last], alone[name])
    for name in got.keys() & PARAMETERS:
        assert_close(got[name], alone[name])


@each_stored
@large
def test_tokens_2_to_the_30_apart(target, stored):
    arguments = stored_problem(target, stored, 3)
    placed, grad = moved((arguments, random_gradient(arguments)), target.device)
    got = both_passes(target, placed | {"x": far_apart(placed["x"])}, grad)
    assert_gradients_identical(got, both_passes(target, placed, grad))
    assert_result(got["y"].cpu(), arguments)


def all_gradients(function):
    """With the rows for its result's gradient too, so that both lie far apart."""

    def both(rows):
        y = function(rows.requires_grad_())
        return y, *torch.autograd.grad(y, rows, rows.detach()[:, : y.shape[1]].to(y.dtype))

    return both


def one_group(rows):
    matrix = torch.arange(128 * 64, device=rows.device).view(1, 128, 64).remainder(7).to(rows.dtype)
    offs, leaves = torch.tensor([3], device=rows.device), (rows, matrix)
    y = ops.grouped_mm(rows.requires_grad_(), matrix.requires_grad_(), offs)
    return y, *torch.autograd.grad(y, leaves, rows.detach()[:, :64])


def counts_for(rows):
    return torch.tensor([[0, 1], [2, 0]], device=rows.device)


OPERATIONS = {
    "route": all_gradients(lambda rows: evenmoe.route(rows, 4)[0]),
    "routing": all_gradients(lambda rows: ops.routing(rows, 4).routing.gate_scal.view(3, 4)),
    "swiglu": all_gradients(lambda rows: ops.swiglu(rows, 1.702)),
    "grouped_mm": one_group,
    "combine_shuffling": lambda rows: ops.combine_shuffling(rows, counts_for(rows)),
    "split_shuffling": lambda rows: [ops.split_shuffling(rows, counts_for(rows))],
    **{
        format: lambda rows, format=format: [evenmoe.quantize(rows, format).dequantize()]
        for format in ("mxfp4", "fp8", "fp8_block", "fp8_row")
    },
}


@pytest.mark.parametrize("name", OPERATIONS)
@large
def test_every_other_operation_takes_rows_2_to_the_30_apart(device, name):
    rows = torch.randn(3, 128, device=device).bfloat16()
    for got, expected in zip(*map(OPERATIONS[name], (far_apart(rows), rows)), strict=True):
        assert_identical(got, expected)


@each_stored
def test_sums_of_eight_picks_repeat(target, stored):
    tokens, width, repeats = (512, 1024, 50) if at_full_size(target.device) else (64, 128, 2)
    arguments = stored_problem(target, stored, tokens, width, width, 16, 8)
    placed, grad = moved((arguments, random_gradient(arguments)), target.device)
    assert_repeatable(lambda: both_passes(target, placed, grad), repeats)


@pytest.mark.parametrize("frozen", [True, False], ids=["fp8_block", "learning"])
def test_all_zero_fp8_blocks(target, frozen):
    if not frozen and target.kernel.startswith("hopper"):
        pytest.skip("not a case for the Hopper kernels")
    width, repeats = (2048, 100) if at_full_size(target.device) else (128, 2)
    ids = ids_with_counts([256, 128, 128, 256])
    stored = "fp8-rounded" if frozen else "plain"
    arguments = stored_problem(target, stored, 0, width, width, ids=ids, bias=torch.float32)
    arguments["quantize_activations"] = True
    arguments["x"][5] = arguments["gate_up_bias"][ids[5]] = 0  # And so its activation too.
    grad = random_gradient(arguments)
    grad[ids[:, 0] == 1, 7] = 0
    placed = moved((arguments, grad), target.device)
    got = moved(assert_repeatable(lambda: both_passes(target, *placed), repeats), "cpu")
    y = got.pop("y")
    assert_result(y, arguments)
    bias = arguments["down_bias"][ids[5]].bfloat16() * arguments["weights"][5]
    assert_close(y[5:6], bias)
    assert not any(got[name][1, 7].any() for name in got.keys() & {"down", "down_bias"})
    assert_gradients(got, arguments, grad)


@each_stored
def test_one_processor_reuses_its_stages(target, stored):
    device, counts = target.device, [700, 3, 0, 330]
    w = stored_problem(target, stored, 0, 128, 704)["down"]
    x = torch.randn(sum(counts), 704).bfloat16()
    x = evenmoe.quantize(x, "fp8_row") if STORED[stored][1] else x
    arguments = {"x": x, "w": w.transpose(1, 2), "offs": torch.tensor(counts).cumsum(0)}
    arguments = moved(arguments, device)
    idle = devices.info(device).processors - 1
    arguments["settings"] = ops.MatmulSettings(persistent=True, idle_sms=idle, kernel=target.kernel)
    assert ops.plan_grouped_matmul(**arguments).grid == 1
    repeats = 1000 if at_full_size(device) else 2
    got = assert_repeatable(lambda: {"y": ops.grouped_matmul(**arguments)}, repeats)
    x, w = ((t if isinstance(t, torch.Tensor) else t.dequantize()).double() for t in (x, w))
    expected = [rows @ matrix.T for rows, matrix in zip(x.split(counts), w, strict=True)]
    assert_close(got["y"], torch.cat(expected))


@each_stored
@pytest.mark.usefixtures("_no_collection")
def test_a_graph_keeps_its_workspace_through_larger_calls(gpu_target, stored):
    def inputs(tokens):
        arguments = stored_problem(gpu_target, stored, tokens)
        return moved((arguments, random_gradient(arguments)), gpu_target.device)

    (static, grad), graph = inputs(4), torch.cuda.CUDAGraph()
    both_passes(gpu_target, static, grad)
    with torch.cuda.graph(graph):
        got = both_passes(gpu_target, static, grad)
    both_passes(gpu_target, *inputs(4096))
    canaries = [torch.full([1 << bits], 7, device=gpu_target.device) for bits in range(6, 22)]
    for _ in range(3):
        static["x"].normal_()
        static["ids"].random_(-1, 4)
        graph.replay()
        assert_gradients_identical(got, both_passes(gpu_target, static, grad))
    assert all((canary == 7).all() for canary in canaries)
