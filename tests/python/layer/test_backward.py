"""The gradients of experts() against float64: sizes, activations, types and memory layouts."""

import pytest
import torch

import evenmoe
from evenmoe import Activation
from evenmoe._tools import reference
from support import (
    FLOATS,
    GATES,
    GPT_OSS,
    KINDS,
    SITU,
    Guarded,
    assert_identical,
    each_float,
    each_layout,
    embedded,
    ids_with_counts,
    large,
    moved,
    problem,
    run,
)
from support.backward import (
    DIFFERENTIABLE,
    PARAMETERS,
    assert_gradients_close,
    assert_gradients_identical,
    check_gradients,
    expected_gradients,
    gradients,
    guarded_allocations,
    leaves_of,
    plain_autograd,
    random_gradient,
    refused,
)

ROWS = {
    "one": [1],
    "8": [7, 8, 9, 1],
    "64": [63, 64, 65, 0],
    "128": [0, 127, 128, 129],
    "160": [159, 160, 161],
    "skewed": [700, 1, 0, 0, 2, 321],
}


def test_the_rounding_reference_is_autograd_where_nothing_rounds():
    arguments = problem(30, 24, 16, dtype=torch.float64, activation=GPT_OSS, bias=torch.float64)
    arguments["ids"][::4, 0] = -1
    grad = random_gradient(arguments)
    torch.testing.assert_close(
        reference.experts_gradients(grad, **arguments), plain_autograd(grad, arguments)
    )


@each_float
@each_layout
def test_types(target, dtype, transposed):
    got = check_gradients(target, problem(37, dtype=dtype, bias=dtype, transposed=transposed))
    for name in ("gate_up", "down") if got else ():
        assert (got[name].mT if transposed else got[name]).is_contiguous()


@each_layout
@pytest.mark.parametrize("counts", ROWS.values(), ids=ROWS)
def test_rows_around_tile_edges(target, counts, transposed):
    options = {"ids": ids_with_counts(counts), "bias": torch.float32, "transposed": transposed}
    check_gradients(target, problem(hidden=200, inner=136, experts=len(counts), **options))


def test_thousands_of_rows(target):
    ids = ids_with_counts([2500, 0, 1030]).view(-1, 2)
    check_gradients(target, problem(hidden=72, inner=40, experts=3, ids=ids, bias=torch.bfloat16))


@each_layout
def test_more_tiles_than_sms(gpu_target, transposed):
    ids = ids_with_counts([3000, 2500, 0, 4100, 2049, 701]).view(-1, 2)
    options = {"ids": ids, "bias": torch.bfloat16, "transposed": transposed}
    check_gradients(gpu_target, problem(hidden=520, inner=264, experts=6, **options))


@each_layout
def test_more_experts_than_sms(target, transposed):
    check_gradients(target, problem(150, 72, 40, experts=300, top_k=8, transposed=transposed))


@each_layout
@pytest.mark.parametrize(
    ("hidden", "inner"),
    [
        (8, 8),
        (8, 72),
        (72, 8),
        (200, 520),
        (520, 200),
        (2880, 16),
        (100, 33),
        (257, 192),
        (128, 33),
    ],
)
def test_widths(target, hidden, inner, transposed):
    arguments = problem(45, hidden, inner, 3, bias=torch.bfloat16, transposed=transposed)
    check_gradients(target, arguments)


@each_layout
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("kind", KINDS)
def test_activations(target, kind, gate, transposed):
    options = {"activation": Activation(kind, **GATES[gate]), "transposed": transposed}
    for bias in (None, torch.bfloat16):
        check_gradients(target, problem(41, 72, 136, 3, bias=bias, **options))


@each_float
@pytest.mark.parametrize(
    ("activation", "transposed"),
    [
        (GPT_OSS, True),
        (Activation(alpha=1.702, limit=1.0, up_offset=1.0), False),
        (Activation("gelu", limit=0.5), True),
        (Activation("relu2", gated=False, limit=0.75), False),
        (SITU, False),
        (Activation("silu_clamp", limit=1.0), True),
    ],
    ids=["gpt_oss", "halves", "gelu", "ungated", "situ", "silu_clamp"],
)
def test_clamps(target, activation, transposed, dtype):
    options = {"dtype": dtype, "activation": activation, "bias": dtype, "transposed": transposed}
    arguments = problem(150, 136, 72, 3, **options)
    # The gradient jumps at a limit. On a grid the first product is exact in any order, so the
    # reference falls on the same side, and many values land on the limit itself.
    for name, steps in (("x", 4), ("gate_up", 32), ("gate_up_bias", 32)):
        arguments[name].mul_(steps).round_().div_(steps)
    check_gradients(target, arguments)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_saturated_gates(target, kind):
    arguments = problem(20, activation=Activation(kind))
    arguments["x"] *= 200
    check_gradients(target, arguments)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_routing_weights_and_biases_of_any_type(target, dtype):
    arguments = problem(20, bias=dtype)
    arguments.update(weights=arguments["weights"].to(dtype), ids=arguments["ids"].long())
    check_gradients(target, arguments)


@pytest.mark.parametrize("top_k", [3, 9, 40])
def test_picks_a_token(target, top_k):
    check_gradients(target, problem(19, 72, 72, experts=7, top_k=top_k, bias=torch.float32))


@pytest.mark.parametrize("name", ["x", "gate_up", "down"])
@pytest.mark.parametrize(
    ("layout", "awkward"),
    [({"offset": 8, "padding": 24}, False), ({"offset": 1, "step": 2}, True)],
    ids=["padded", "gaps"],
)
def test_views(target, name, layout, awkward):
    arguments = problem(40, 72, 136)
    arguments[name] = embedded(arguments[name], **layout)
    check_gradients(target, arguments, awkward=awkward)


def test_a_gradient_is_the_same_when_it_alone_is_wanted(target):
    arguments = problem(70, 72, 136, bias=torch.bfloat16)
    grad = random_gradient(arguments)
    together = gradients(target, arguments, grad)
    for name in DIFFERENTIABLE:
        assert_identical(gradients(target, arguments, grad, [name])[name], together[name])


@pytest.mark.parametrize("tokens", [3, 400])
@pytest.mark.parametrize("activation", [Activation(), GPT_OSS], ids=["swiglu", "gpt_oss"])
def test_wanting_a_gradient_changes_no_bit_of_the_result(target, activation, tokens):
    arguments = problem(tokens, 200, 136, activation=activation, bias=torch.float32)
    placed = moved(arguments, target.device)
    with guarded_allocations():
        y = evenmoe.experts(**placed | leaves_of(placed), kernel=target.kernel)
    assert y.requires_grad
    assert_identical(y, run(target, arguments))


@each_layout
@pytest.mark.parametrize("flipped", [False, True], ids=["rows", "columns"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_accumulation_in_fp32(target, dtype, flipped, transposed):
    ids = ids_with_counts([130, 0, 7, 65]).view(-1, 2)
    options = {"dtype": dtype, "bias": dtype, "transposed": transposed}
    arguments = problem(hidden=200, inner=136, ids=ids, **options)
    if refused(target, arguments):
        return
    guards, buffers, before = [], {}, {}
    for name in PARAMETERS:
        before[name] = torch.randn(arguments[name].shape)
        flip = flipped and before[name].dim() == 3
        shape = (before[name].mT if flip else before[name]).shape
        guards.append(Guarded(shape, torch.float32, target.device))
        buffers[name] = (guards[-1].tensor.mT if flip else guards[-1].tensor).copy_(before[name])
    grad = random_gradient(arguments)
    for _ in range(2):
        got = gradients(target, arguments, grad, grad_buffers=list(buffers.values()))
    assert list(got) == ["x", "weights"]
    assert all(guard.intact() for guard in guards)
    for name, buffer in buffers.items():
        assert_identical(buffer[1], before[name][1])
        got[name] = (buffer.cpu().double() - before[name]).float() / 2
    assert_gradients_close(got, expected_gradients(grad, arguments), dtype)
    assert not torch.equal(got["down"], got["down"].bfloat16().float()), "rounded on the way"


def test_parameters_without_a_buffer_get_their_gradient_and_frozen_ones_none(target):
    arguments = problem(40, bias=torch.bfloat16, transposed=True)
    grad = random_gradient(arguments)
    gate_up, bias = (torch.zeros(arguments[n].shape, device=target.device) for n in PARAMETERS[::3])
    buffers = gate_up, None, None, bias
    got = gradients(target, arguments, grad, PARAMETERS[:3], grad_buffers=buffers)
    assert [(n, t.dtype) for n, t in got.items()] == [(n, torch.bfloat16) for n in PARAMETERS[1:3]]
    assert not bias.any()
    expected = expected_gradients(grad, arguments)
    expected = {name: expected[name] for name in PARAMETERS[:3]}
    assert_gradients_close(got | {"gate_up": gate_up.cpu()}, expected, torch.bfloat16)


@each_layout
def test_empty_experts_get_exact_zeros(target, transposed):
    options = {"bias": torch.bfloat16, "transposed": transposed}
    arguments = problem(ids=ids_with_counts([3, 0, 5, 0]).view(4, 2), **options)
    for name in PARAMETERS:
        arguments[name][1::2] = torch.nan
    got = check_gradients(target, arguments)
    assert [name for name in PARAMETERS if got[name][1::2].any()] == []


@pytest.mark.parametrize("skipped", [-1, 4, 2**30])
def test_skipped_ids_get_exact_zeros(target, skipped):
    arguments = problem(90, bias=torch.bfloat16)
    ids, grad = arguments["ids"], random_gradient(arguments)
    ids[::3], ids[1::3, 0] = skipped, skipped
    arguments["weights"][ids == skipped] = torch.nan
    arguments["x"][::3], grad[::3] = torch.nan, torch.nan
    got = check_gradients(target, arguments, grad)
    assert not got["weights"][ids == skipped].any()
    assert not got["x"][::3].any()


def test_a_nan_token_reaches_only_its_own_expert(target):
    arguments = problem(ids=ids_with_counts([5, 70, 9, 130]), bias=torch.bfloat16)
    grad, spoiled = random_gradient(arguments), arguments["ids"][:, 0] % 2 == 1
    clean = gradients(target, arguments, grad)
    arguments["x"][spoiled], grad[spoiled] = torch.nan, torch.nan
    for name, got in gradients(target, arguments, grad).items():
        others = slice(0, None, 2) if name in PARAMETERS else ~spoiled
        assert_identical(got[others], clean[name][others])


@pytest.mark.parametrize("tokens", [0, 5], ids=["no_tokens", "all_skipped"])
def test_no_rows_give_zeros(target, tokens):
    arguments = problem(ids=torch.full((tokens, 2), -1), bias=torch.bfloat16)
    got = gradients(target, arguments, random_gradient(arguments))
    assert {n: t.shape for n, t in got.items()} == {n: arguments[n].shape for n in DIFFERENTIABLE}
    assert [name for name, tensor in got.items() if tensor.any()] == []


def test_duplicate_ids_each_contribute(target):
    check_gradients(target, problem(ids=torch.zeros(3, 4, dtype=torch.int32), bias=torch.float32))


@pytest.mark.parametrize("tokens", [1, 40])
def test_strided_gradients_and_routing_tensors_change_no_bit(target, tokens):
    arguments = problem(tokens, bias=torch.bfloat16)
    strided = arguments | {
        "ids": embedded(arguments["ids"], padding=3, fill=0),
        "weights": embedded(arguments["weights"], padding=3),
    }
    grad = random_gradient(arguments)
    broadcast = torch.ones((), dtype=grad.dtype).expand_as(grad)
    for view in (broadcast, embedded(grad, step=2), embedded(grad, offset=1)):
        copy = view.clone(memory_format=torch.contiguous_format)
        assert_gradients_identical(
            gradients(target, strided, view), gradients(target, arguments, copy)
        )


def test_repeats_are_bit_identical(target):
    gpu = target.device.type == "cuda"
    sizes, repeats = ((512, 1024, 1024), 50) if gpu else ((128, 136, 136), 3)
    arguments = moved(problem(*sizes, 16, 8, bias=torch.bfloat16), target.device)
    leaves, grad = leaves_of(arguments), random_gradient(arguments).to(target.device)

    def bits():
        y = evenmoe.experts(**arguments | leaves, kernel=target.kernel)
        return [t.view(torch.int16) for t in torch.autograd.grad(y, list(leaves.values()), grad)]

    first = bits()
    differences = sum(
        torch.stack([(a != b).sum() for a, b in zip(bits(), first, strict=True)])
        for _ in range(repeats)
    )
    assert dict(zip(leaves, differences.tolist(), strict=True)) == dict.fromkeys(leaves, 0)


@large
def test_rows_beyond_32_bit_offsets(gpu_target):
    arguments = problem(3)
    grad = random_gradient(arguments).to(gpu_target.device)
    placed = moved(arguments, gpu_target.device)
    apart = placed["x"].new_empty(2**31 + 128).as_strided((3, 128), (2**30, 1)).copy_(placed["x"])
    leaves = leaves_of(placed | {"x": apart})
    y = evenmoe.experts(**placed | leaves, kernel=gpu_target.kernel)
    got = dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad), strict=True))
    assert_gradients_identical(got, gradients(gpu_target, arguments, grad.cpu()))
