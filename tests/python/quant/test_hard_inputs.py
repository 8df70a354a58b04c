"""The small hard inputs through both passes, with plain and with quantised weights."""

import pytest
import torch

import evenmoe
from evenmoe import MoE, ops
from ops import test_align
from support import (
    assert_close,
    assert_identical,
    check,
    each_float,
    embedded,
    ids_with_counts,
    moved,
    run,
)
from support.backward import PARAMETERS, assert_gradients_identical, gradients, random_gradient
from support.hard import (
    assert_result,
    checked_gradients,
    each_stored,
    skip_unless_full_size,
    stored_problem,
    trained,
)
from support.matmul import run as run_matmul
from support.quantized import plain_values

each_skipped = pytest.mark.parametrize("skipped", [-1, 4, 2**30])


@each_stored
def test_empty_experts(target, stored):
    arguments = stored_problem(target, stored, ids=ids_with_counts([3, 0, 5, 0]).view(4, 2))
    assert_result(run(target, arguments), arguments)
    got = checked_gradients(target, arguments, random_gradient(arguments))
    assert not any(got[name][1::2].any() for name in got.keys() & PARAMETERS)


@each_stored
def test_zero_tokens(target, stored):
    arguments = stored_problem(target, stored, 0)
    assert run(target, arguments).shape == (0, 128)
    for name, got in checked_gradients(target, arguments, random_gradient(arguments)).items():
        assert_identical(got, torch.zeros_like(arguments[name]))


def test_zero_tokens_give_every_parameter_of_a_layer_zeros(device):
    layer = MoE(128, 128, 4, 2, bias=True, shared_intermediate_size=128, device=device)
    y = layer(torch.zeros(0, 128, device=device))
    assert y.shape == (0, 128)
    y.sum().backward()
    for parameter in layer.parameters():
        assert_identical(parameter.grad, torch.zeros_like(parameter))


@each_stored
@each_skipped
def test_ids_that_name_no_expert(target, stored, skipped):
    arguments = stored_problem(target, stored, ids=torch.tensor([[0, skipped], [skipped, 3]]))
    arguments["weights"].fill_(0.5)
    alone = {"ids": torch.tensor([[0], [3]]), "weights": torch.full((2, 1), 0.5)}
    assert_result(run(target, arguments), arguments | alone)
    got = checked_gradients(target, arguments, random_gradient(arguments))
    assert got["weights"].flatten()[1:3].tolist() == [0, 0]


@each_skipped
@pytest.mark.parametrize("mapped_first", [False, True])
def test_they_are_not_looked_up_in_an_expert_map(device, skipped, mapped_first):
    ids, identity = torch.tensor([[0, skipped], [skipped, 3]]), torch.arange(4)
    identity = embedded(identity, offset=1, padding=1, fill=2)
    test_align.check(device, ids, 4, 4, identity, ignore_invalid_experts=mapped_first)


@each_stored
def test_a_token_with_no_expert(target, stored):
    arguments = stored_problem(target, stored, ids=torch.tensor([[-1, -1], [0, 1]]))
    y = run(target, arguments)
    assert_result(y, arguments)
    assert not y[0].any()
    got = checked_gradients(target, arguments, random_gradient(arguments))
    assert not got["x"][0].any()


@each_float
@pytest.mark.parametrize("sm_first", [False, True])
def test_routing_tables_of_logits_that_are_not_finite(device, sm_first, dtype):
    logits = torch.randn(4, 8).to(dtype)
    logits[0], logits[1], logits[2, 5] = torch.nan, -torch.inf, torch.inf

    def picks(logits):
        data, gather, _ = moved(ops.routing(logits.to(device), 4, sm_first), "cpu")
        rows = gather.dst.view(-1, 4)
        assert sorted(rows.flatten().tolist()) == list(range(rows.numel()))
        return torch.repeat_interleave(data.hist)[rows], data.gate_scal[rows]

    ids, weights = picks(logits)
    assert (ids.diff() > 0).all()
    for got, alone in zip((ids, weights), picks(logits[3:]), strict=True):
        assert_identical(got[3:], alone)


@each_stored
def test_duplicate_ids(target, stored):
    arguments = stored_problem(target, stored, experts=8, ids=torch.tensor([[0, 0, 0, 0]]))
    once = {"ids": torch.tensor([[0]]), "weights": arguments["weights"].sum(1, keepdim=True)}
    assert_result(run(target, arguments), arguments | once)
    checked_gradients(target, arguments, random_gradient(arguments))


@pytest.mark.parametrize(
    ("stored", "hidden", "inner"),
    [
        (stored, hidden, inner)
        for stored in ("plain", "mxfp4", "mxfp8", "fp8-rounded")
        for hidden in (100, 257, 2880)
        for inner in (33, 192)
        if stored != "mxfp4" or hidden % 2 == inner % 2 == 0  # It packs pairs.
    ],
)
def test_odd_widths(target, stored, hidden, inner):
    if hidden * inner > 2**19 and target.kernel.startswith("cpu"):
        skip_unless_full_size(target.device)  # "auto" runs it.
    arguments = stored_problem(target, stored, 4, hidden, inner)
    y = check(target, arguments) if stored == "plain" else run(target, arguments)
    if y is not None:
        assert_result(y, arguments)
        checked_gradients(target, arguments, random_gradient(arguments))


@each_stored
def test_strided_routing_and_a_broadcast_gradient(target, stored):
    arguments, logits = stored_problem(target, stored), torch.randn(4, 4)
    ones, results = torch.ones((), dtype=torch.bfloat16).expand(4, 128), []
    for padding in (0, 1):
        view = moved(embedded(logits, padding=4 * padding, fill=1e9), target.device)
        weights, ids = moved(evenmoe.route(view, 2), "cpu")
        arguments["ids"] = embedded(ids, padding=3 * padding, fill=1)
        arguments["weights"] = embedded(weights, padding=3 * padding, fill=1e9)
        names, grad = trained(arguments), ones if padding else ones.contiguous()
        got = gradients(target, arguments, grad, names)
        tables = ops.routing(view, 2)
        got |= {"gate_scal": tables.routing.gate_scal, "slots": tables.gather.src}
        results.append(got | {"y": run(target, arguments)})
    assert_gradients_identical(*results)


def test_fp8_rows_past_the_groups_do_not_leak(target):
    offs = torch.tensor([1, 31, 33, 0]).cumsum(0)
    x = evenmoe.quantize(torch.randn(128, 128), "fp8_row")
    w = evenmoe.quantize(torch.randn(4, 128, 128), "fp8_block")
    experts = torch.repeat_interleave(torch.tensor([1, 31, 33]))
    rows = x.dequantize()[:65].double()
    expected = torch.einsum("rk,rnk->rn", rows, plain_values(w)[experts])
    results = []
    for code, scale in ((0, 0), (0x7F, torch.nan)):
        x.data.view(torch.uint8)[65:], x.scales[65:] = code, scale
        w.data.view(torch.uint8)[3], w.scales[3] = code, scale
        arguments = moved({"x": x, "w": w.transpose(1, 2), "offs": offs}, target.device)
        settings = ops.MatmulSettings(kernel=target.kernel)
        y = run_matmul((128, 128), torch.bfloat16, target.device, **arguments, settings=settings)
        results.append(y)
    assert_identical(*results)
    assert_close(y[:65], expected)
