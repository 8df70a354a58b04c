"""Inputs that have broken other MoE libraries."""

import pytest
import torch

import evenmoe
from evenmoe._tools import reference
from support import (
    GPT_OSS,
    assert_close,
    assert_identical,
    check,
    each_float,
    each_layout,
    embedded,
    ids_with_counts,
    large,
    moved,
    problem,
    run,
)

NAN = float("nan")


@each_float
@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_no_tokens_or_no_picks(target, tokens, top_k, dtype):
    y = run(target, problem(tokens, top_k=top_k, dtype=dtype, bias=dtype))
    assert_identical(y, torch.zeros(tokens, 128, dtype=dtype))


@pytest.mark.parametrize(
    ("skipped", "dtype"),
    [
        (-1, torch.int32),
        (4, torch.int32),
        (2**30, torch.int32),
        (-(2**31), torch.int32),
        (2**32 + 1, torch.int64),
        (-(2**32), torch.int64),
    ],
    ids=str,
)
def test_ids_out_of_range_are_skipped_with_their_weights(target, skipped, dtype):
    arguments = problem(ids=torch.tensor([[0, skipped], [skipped, 3]], dtype=dtype))
    arguments["weights"] = torch.tensor([[0.5, NAN], [NAN, 0.5]])
    alone = {"ids": torch.tensor([[0], [3]]), "weights": torch.full((2, 1), 0.5)}
    assert_close(run(target, arguments), reference.experts(**arguments | alone))


@pytest.mark.parametrize("tokens", [2, 700])
def test_a_token_with_no_expert_is_never_read_and_gives_zeros(target, tokens):
    arguments = problem(tokens, bias=torch.bfloat16)
    arguments["ids"][::2] = -1
    arguments["x"][::2] = NAN
    arguments["weights"][::2] = NAN
    assert (check(target, arguments)[::2] == 0).all()


def test_every_id_skipped(target):
    arguments = problem(bias=torch.bfloat16, ids=torch.full((300, 2), -1))
    assert (run(target, arguments) == 0).all()


@each_layout
def test_empty_experts_are_never_read(target, transposed):
    # Widths that end inside a tile, where a careless kernel runs on into the next expert.
    ids = ids_with_counts([0, 3, 0, 5, 0, 170, 0])
    arguments = problem(0, 72, 40, 7, bias=torch.float32, ids=ids, transposed=transposed)
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        arguments[name][::2] = NAN
    check(target, arguments)


def test_a_nan_token_stays_in_its_row(target):
    arguments = problem(200, 72, 40)
    clean = run(target, arguments)
    arguments["x"][77] = NAN
    y = run(target, arguments)
    others = torch.arange(200) != 77
    assert y[77].isnan().all()
    assert_identical(y[others], clean[others])


def test_duplicate_ids_each_contribute(target):
    arguments = problem(ids=torch.zeros(1, 4, dtype=torch.int32))
    once = {"ids": arguments["ids"][:, :1], "weights": arguments["weights"].sum(1, keepdim=True)}
    assert_close(run(target, arguments), reference.experts(**arguments | once))


def test_strided_routing_equals_contiguous(target):
    arguments = problem(37)
    for view in (lambda t: embedded(t, padding=3, fill=1), lambda t: t.T.contiguous().T):
        strided = {name: view(arguments[name]) for name in ("ids", "weights")}
        assert_identical(run(target, arguments | strided), run(target, arguments))


def test_repeats_are_identical(target):
    size, repeats = (1024, 50) if target.device.type == "cuda" else (128, 5)
    arguments = moved(problem(512, size, size, experts=16, top_k=8), target.device)
    first, *others = (evenmoe.experts(**arguments, kernel=target.kernel) for _ in range(repeats))
    assert first.isfinite().all()
    assert (torch.stack(others) == first).all()


def test_many_trips_through_the_pipeline_are_identical(gpu_target):
    arguments = problem(6000, 1096, 136, experts=2, activation=GPT_OSS, transposed=True)
    arguments = moved(arguments, gpu_target.device)
    first = evenmoe.experts(**arguments, kernel=gpu_target.kernel)
    differences = sum(
        (evenmoe.experts(**arguments, kernel=gpu_target.kernel) != first).sum() for _ in range(1000)
    )
    assert differences == 0
    assert_close(first, reference.experts(**arguments))


@pytest.mark.parametrize("name", ["x", "gate_up", "out"])
@large
def test_strides_beyond_32_bits(target, name):
    arguments = problem(experts=3, ids=torch.tensor([[0, 2], [1, 2], [2, 0]]))
    expected = reference.experts(**arguments)
    arguments = moved(arguments, target.device)
    dense = arguments.get(name, arguments["x"])
    sparse = dense.new_empty_strided(dense.shape, (2**30, *dense.stride()[1:]))
    arguments[name] = sparse.copy_(dense)
    assert_close(evenmoe.experts(**arguments, kernel=target.kernel), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@large
def test_row_offsets_beyond_32_bits(gpu_target, dtype):
    device, kernel, tokens = gpu_target.device, gpu_target.kernel, 37_500
    arguments = moved(problem(tokens=1, hidden=7168, inner=128, experts=8, dtype=dtype), device)
    arguments["x"] = torch.randn(tokens, 7168, dtype=dtype, device=device)
    arguments["weights"], arguments["ids"] = evenmoe.route(torch.randn(tokens, 8, device=device), 8)
    if kernel == "auto":  # It might choose another for fewer tokens.
        kernel = evenmoe.plan_experts(**arguments).down
    y = evenmoe.experts(**arguments, kernel=kernel)[-300:]
    last = arguments | {name: arguments[name][-300:] for name in ("x", "ids", "weights")}
    assert_identical(y, evenmoe.experts(**last, kernel=kernel))
    # Over this depth, tensor cores and float64 round some bf16 activations to different neighbours,
    # which shows among two million outputs. fp16 has the same offsets and finer steps.
    if dtype == torch.float16:
        assert_close(y, reference.experts(**last))
