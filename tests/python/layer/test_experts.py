"""experts() against the reference: sizes, activations, types and memory layouts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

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
    assert_close,
    assert_identical,
    check,
    each_float,
    each_layout,
    embedded,
    ids_with_counts,
    moved,
    problem,
    run,
)

ROWS = {
    "one": [1],
    "8": [7, 8, 9, 1],
    "16": [15, 0, 16, 17],
    "32": [31, 32, 33],
    "64": [63, 64, 65, 0],
    "128": [0, 127, 128, 129],
    "160": [159, 160, 161],
    "256": [255, 256, 257],
    "320": [319, 320, 321],
    "skewed": [700, 1, 0, 0, 2, 481],
}


@each_float
def test_types(target, dtype):
    check(target, problem(37, dtype=dtype))


@each_layout
@pytest.mark.parametrize("counts", ROWS.values(), ids=ROWS)
def test_rows_around_tile_edges(target, counts, transposed):
    ids = ids_with_counts(counts)
    check(
        target, problem(hidden=200, inner=136, experts=len(counts), ids=ids, transposed=transposed)
    )


@pytest.mark.parametrize("picks", [(1, 1), (1, 8), (4, 8), (3, 11), (32, 1)], ids=str)
def test_a_few_picks_over_many_tiles(target, picks):
    """Around the number that the narrow kernel sorts for itself, with repeated and skipped ids."""
    ids = torch.randint(-2, 26, picks)
    check(target, problem(hidden=64, inner=1088, experts=24, ids=ids, bias=torch.float32))


def test_more_tiles_than_sms(target):
    ids = ids_with_counts([3000, 2500, 0, 4100, 2049, 701]).view(-1, 2)
    check(target, problem(hidden=520, inner=392, experts=6, ids=ids, bias=torch.bfloat16))


@each_layout
def test_more_experts_than_sms(target, transposed):
    check(target, problem(300, 136, 72, experts=600, top_k=8, transposed=transposed))


def test_most_experts(target):
    ids = torch.randint(32767, (40, 4))
    ids[0, :2] = torch.tensor([0, 32766])
    check(target, problem(hidden=16, inner=16, experts=32767, ids=ids))


@each_layout
@pytest.mark.parametrize(
    ("hidden", "inner"),
    [
        (8, 8),
        (8, 72),
        (72, 8),
        (64, 64),
        (200, 72),
        (256, 512),
        (2880, 192),
        (72, 2880),
        (100, 33),
        (257, 192),
        (128, 33),
        (1, 1),
    ],
)
def test_widths(target, hidden, inner, transposed):
    check(target, problem(45, hidden, inner, 3, bias=torch.bfloat16, transposed=transposed))


@each_float
def test_odd_widths_in_every_type(target, dtype):
    check(target, problem(150, 257, 33, dtype=dtype, activation=GPT_OSS, bias=dtype))


@pytest.mark.parametrize("tokens", [1, 16])
def test_deep_products_for_few_tokens(target, tokens):
    check(target, problem(tokens, 2048, 768, experts=2))


@each_layout
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("kind", KINDS)
def test_activations(target, kind, gate, transposed):
    activation = Activation(kind, **GATES[gate])
    for bias in (None, *FLOATS):
        check(
            target, problem(41, 72, 136, 3, activation=activation, bias=bias, transposed=transposed)
        )


@each_layout
@each_float
@pytest.mark.parametrize(
    "activation",
    [
        GPT_OSS,
        Activation(alpha=1.702, limit=1.0, up_offset=1.0),
        Activation("gelu", limit=0.5),
        Activation("relu2", gated=False, limit=0.75),
        SITU,
        Activation("silu_clamp", limit=1.0),
    ],
    ids=["gpt_oss", "halves", "gelu", "ungated", "situ", "silu_clamp"],
)
def test_clamps(target, activation, dtype, transposed):
    options = {"dtype": dtype, "activation": activation, "bias": dtype, "transposed": transposed}
    check(target, problem(350, 136, 200, 3, **options))


@pytest.mark.parametrize("kind", [*KINDS[:3], "situ"])
def test_saturated_gates(target, kind):
    arguments = problem(20, activation=Activation(kind))
    arguments["x"] *= 200
    check(target, arguments)


@pytest.mark.parametrize("name", ["gate_up_bias", "down_bias"])
def test_one_bias_alone(target, name):
    arguments = problem(20, bias=torch.float32)
    del arguments[name]
    check(target, arguments)


@each_float
@pytest.mark.parametrize("weights", FLOATS, ids=str)
def test_routing_weights_of_any_type(target, dtype, weights):
    arguments = problem(20, dtype=dtype)
    arguments["weights"] = arguments["weights"].to(weights)
    arguments["ids"] = arguments["ids"].long()
    check(target, arguments)


@pytest.mark.parametrize("top_k", [1, 3, 8, 9, 40])
def test_picks_a_token(target, top_k):
    check(target, problem(19, 72, 72, experts=7, top_k=top_k))


@pytest.mark.parametrize("name", ["x", "gate_up", "down"])
@pytest.mark.parametrize(
    ("layout", "awkward"),
    [
        ({"offset": 8, "padding": 24}, False),
        ({"offset": 1}, True),
        ({"offset": 4}, True),
        ({"padding": 3}, True),
        ({"step": 2}, True),
    ],
    ids=["padded", "shifted_1", "shifted_4", "odd_rows", "gaps"],
)
def test_views(target, name, layout, awkward):
    for transposed in (False, True):
        arguments = problem(40, 72, 136, transposed=transposed)
        tensor = arguments[name]
        flip = transposed and name != "x"
        arguments[name] = embedded(tensor.mT, **layout).mT if flip else embedded(tensor, **layout)
        check(target, arguments, awkward=awkward)


def test_each_matrix_has_its_own_layout(target):
    for name in ("gate_up", "down"):
        arguments = problem(40, 72, 136)
        arguments[name] = arguments[name].mT.contiguous().mT
        check(target, arguments)


def test_every_other_expert_of_a_larger_tensor(target):
    arguments = problem(40, experts=8, bias=torch.float32, ids=torch.randint(4, (40, 2)))
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        arguments[name] = arguments[name][1::2]
    check(target, arguments)


def test_strided_biases(target):
    arguments = problem(20, bias=torch.bfloat16)
    for name in ("gate_up_bias", "down_bias"):
        arguments[name] = embedded(arguments[name], offset=1, step=3)
    check(target, arguments)


def test_broadcast_inputs(target):
    arguments = problem(20)
    for name in ("x", "weights", "gate_up"):
        arguments[name] = arguments[name][:1].expand_as(arguments[name])
    check(target, arguments, awkward=True)


@pytest.mark.parametrize(("shift", "padding"), [(0, 8), (2, 0), (0, 3)])
def test_output_rows_may_lie_anywhere(target, shift, padding):
    arguments = problem(20)
    rows = Guarded([20, 128 + padding], torch.bfloat16, target.device, shift).tensor
    out = rows[:, :128]
    assert evenmoe.experts(**moved(arguments, target.device), out=out, kernel=target.kernel) is out
    assert_identical(out, run(target, arguments))
    assert rows[:, 128:].isnan().all()


def test_output_may_be_the_input(target):
    arguments = problem(300)
    placed = moved(arguments, target.device)
    evenmoe.experts(**placed, out=placed["x"], kernel=target.kernel)
    assert_identical(placed["x"], run(target, arguments))


def test_defaults(device):
    arguments = problem(20)
    placed = moved(arguments, device)
    y = evenmoe.experts(*(placed[name] for name in ("x", "ids", "weights", "gate_up", "down")))
    assert (y.dtype, y.device) == (torch.bfloat16, device)
    assert_close(y, reference.experts(**arguments))


def test_workspace_is_bounded_and_grows_with_the_tokens(device):
    hidden, inner, top_k = 256, 128, 4
    sizes = []
    for tokens in (0, 1, 16, 256, 4096):
        plan = evenmoe.plan_experts(**moved(problem(tokens, hidden, inner, 8, top_k), device))
        assert plan.workspace_bytes <= tokens * top_k * ((hidden + inner) * 2 + 8) + (32 << 20)
        assert "auto" not in (plan.gate_up, plan.down)
        sizes.append(plan.workspace_bytes)
    assert sizes == sorted(sizes)


WIDTHS = st.integers(2, 40).map(lambda n: 8 * n) | st.integers(16, 150)


@given(
    sizes=st.tuples(st.integers(0, 200), WIDTHS, WIDTHS, st.integers(1, 9), st.integers(1, 5)),
    dtype=st.sampled_from(FLOATS),
    kind=st.sampled_from(KINDS),
    gate=st.sampled_from(list(GATES)),
    bias=st.sampled_from([None, *FLOATS]),
    transposed=st.booleans(),
)
def test_any_problem(target, sizes, dtype, kind, gate, bias, transposed):
    torch.manual_seed(sum(sizes))
    activation = Activation(kind, **GATES[gate])
    arguments = problem(
        *sizes, dtype=dtype, activation=activation, bias=bias, transposed=transposed
    )
    arguments["ids"] = torch.randint(-1, sizes[3] + 1, arguments["ids"].shape)
    check(target, arguments)
