import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evenmoe
from support import FLOATS, SCORINGS, assert_identical, each_float, embedded, moved, scores_of

INF, NAN = float("inf"), float("nan")
# Scores closer than this may be ranked either way in fp32.
ROUNDING = 2e-6


def route(device, logits, top_k, **options):
    weights, ids = evenmoe.route(moved(logits, device), top_k, **moved(options, device))
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert weights.shape == ids.shape == (len(logits), top_k)
    return weights.cpu(), ids.cpu().long()


def ranked(values):
    return values.sort(descending=True, stable=True)


def check(
    device,
    logits,
    top_k,
    *,
    scoring="softmax",
    renormalize=True,
    bias=None,
    groups=1,
    top_groups=1,
    group_score="top2",
    scale=1.0,
):
    weights, ids = route(
        device,
        logits,
        top_k,
        scoring=scoring,
        renormalize=renormalize,
        bias=bias,
        groups=groups,
        top_groups=top_groups,
        group_score=group_score,
        scale=scale,
    )
    logits = logits.double()
    scores = scores_of(logits, scoring)
    assert (ids.sort().values.diff() > 0).all()
    expected = scores.gather(1, ids)
    if renormalize:
        expected = expected / (expected.sum(1, keepdim=True) + 1e-20)
    torch.testing.assert_close(weights.double(), expected * scale, rtol=2e-5, atol=1e-30)

    if bias is None and groups == 1:
        assert torch.equal(ids, ranked(logits).indices[:, :top_k])
        return
    choice = scores if bias is None else scores + bias.double()
    grouped = choice.view(len(logits), groups, -1)
    ratings = ranked(ranked(grouped).values[..., : 2 if group_score == "top2" else 1].sum(2))
    out = torch.ones_like(ratings.values, dtype=torch.bool)
    out.scatter_(1, ratings.indices[:, :top_groups], False)
    best = ranked(grouped.masked_fill(out[..., None], -INF).flatten(1)).values[:, :top_k]
    clear = (-ratings.values.diff()[:, top_groups - 1 : top_groups] > ROUNDING).all(1)
    assert clear.any()
    torch.testing.assert_close(choice.gather(1, ids)[clear], best[clear], rtol=0, atol=ROUNDING)


@each_float
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(
    ("experts", "top_k"),
    [
        (1, 1),
        (2, 2),
        (8, 2),
        (31, 5),
        (32, 4),
        (33, 33),
        (128, 8),
        (256, 8),
        (257, 40),
        (513, 6),
        (1024, 300),
        (5000, 64),
        (32767, 8),
    ],
)
def test_sizes(device, experts, top_k, scoring, dtype):
    logits = (2 * torch.randn(19, experts)).to(dtype)
    check(device, logits, top_k, scoring=scoring)
    check(device, logits, top_k, scoring=scoring, renormalize=False, scale=2.5)


def test_every_expert_picked(device):
    check(device, torch.randn(3, 2000), 2000)


@pytest.mark.parametrize("tokens", [0, 1, 70_001])
def test_token_counts(device, tokens):
    check(device, torch.randn(tokens, 12), 3)


@each_float
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "top_k"),
    [
        (256, 8, 4, 8),
        (64, 1, 1, 6),
        (12, 3, 1, 4),
        (16, 16, 5, 5),
        (160, 8, 8, 6),
        (990, 33, 3, 70),
        (2048, 256, 40, 16),
        (32767, 7, 2, 8),
    ],
)
def test_groups_and_bias(device, experts, groups, top_groups, top_k, scoring, dtype):
    logits, bias = torch.randn(23, experts).to(dtype), (torch.randn(experts) / 4 - 0.5).to(dtype)
    options = {"scoring": scoring, "groups": groups, "top_groups": top_groups}
    check(device, logits, top_k, **options, bias=bias, scale=2.5)
    check(device, logits, top_k, **options, renormalize=False)
    for steering in (None, bias):
        check(device, logits, top_k, **options, bias=steering, group_score="max")


def test_groups_rated_by_their_best_are_those_of_deepseek_v2(device):
    from transformers.models.deepseek_v2 import DeepseekV2Config, modeling_deepseek_v2

    sizes = {"n_routed_experts": 160, "n_group": 8, "topk_group": 3, "num_experts_per_tok": 6}
    config = DeepseekV2Config(
        hidden_size=32, moe_intermediate_size=1, topk_method="group_limited_greedy", **sizes
    )
    router, x = modeling_deepseek_v2.DeepseekV2Moe(config).gate, torch.randn(200, 32)
    torch.nn.init.normal_(router.weight, std=0.2)
    logits, weights, ids = (tensor.detach() for tensor in router(x))
    options = {"groups": 8, "top_groups": 3, "renormalize": False}
    got = route(device, logits, 6, **options, group_score="max")
    weights, order = weights.sort(descending=True)
    assert torch.equal(got[1], ids.gather(1, order))
    torch.testing.assert_close(got[0], weights)
    assert not torch.equal(route(device, logits, 6, **options)[1], got[1])
    with pytest.raises(ValueError, match="route: expected group_score to be one of top2, max"):
        route(device, logits, 6, group_score="mean")


@pytest.mark.parametrize("experts", [8, 300])
def test_ties_go_to_the_lower_expert(device, experts):
    check(device, torch.randint(1, 4, (50, experts)).float(), 5)
    options = {"scoring": "sigmoid", "bias": torch.zeros(experts), "groups": 4, "top_groups": 2}
    assert route(device, torch.ones(1, experts), 3, **options)[1].tolist() == [[0, 1, 2]]


@each_float
def test_positive_zero_outranks_negative_zero(device, dtype):
    logits = torch.tensor([[-0.0, 0.0, -1.0, 0.0, -0.0]], dtype=dtype)
    assert route(device, logits, 4)[1].tolist() == [[1, 3, 0, 4]]


@each_float
@pytest.mark.parametrize("experts", [8, 1000])
@pytest.mark.parametrize(
    "options",
    [{}, {"scoring": "sigmoid"}, {"scoring": "sqrtsoftplus"}, {"groups": 4, "top_groups": 2}],
    ids=str,
)
def test_rows_that_are_not_finite_still_get_distinct_experts(device, options, experts, dtype):
    logits = torch.randn(5, experts).to(dtype)
    logits[0], logits[1], logits[2, 5], logits[3, 6] = NAN, -INF, INF, NAN
    weights, ids = route(device, logits, 4, **options)
    assert ((ids >= 0) & (ids < experts)).all()
    assert (ids.sort().values.diff() > 0).all()
    alone = route(device, logits[4:], 4, **options)
    assert_identical(weights[4:], alone[0])
    assert_identical(ids[4:], alone[1])
    if "groups" not in options:
        assert ids[:2].tolist() == [[0, 1, 2, 3]] * 2
        assert ids[2:4, 0].tolist() == [5, 6]


def test_masked_and_huge_logits(device):
    logits = torch.tensor(
        [[-INF, 1, -INF, 2], [1e4, -1e4, 1e4 - 1, 0], [-1e4, -1e4, -1e4 + 1, -INF]]
    )
    check(device, logits, 3)


def test_sqrt_softplus_over_its_whole_range(device):
    logits = torch.linspace(-120, 120, 960).view(-1, 4)
    check(device, logits, 4, scoring="sqrtsoftplus", renormalize=False)
    weights, _ = route(device, torch.tensor([[INF, NAN, 0, -INF]]), 4, scoring="sqrtsoftplus")
    assert weights.tolist() == [[0, 0, 1, 0]]


def test_strided_logits_equal_contiguous(device):
    logits, bias = torch.randn(4, 4), torch.randn(4)
    expected = route(device, logits, 2, bias=bias)
    for view in (
        embedded(logits, padding=4, fill=1e9),
        embedded(logits, offset=1, step=2, fill=1e9),
    ):
        got = route(device, view, 2, bias=embedded(bias, step=3))
        assert_identical(got[0], expected[0])
        assert_identical(got[1], expected[1])


@given(
    sizes=st.tuples(st.integers(5, 40), st.integers(1, 9), st.integers(1, 50)),
    dtype=st.sampled_from(FLOATS),
    biased=st.booleans(),
    renormalize=st.booleans(),
    data=st.data(),
)
def test_any_router(device, sizes, dtype, biased, renormalize, data):
    torch.manual_seed(sum(sizes))
    tokens, groups, group_size = sizes
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, top_groups * group_size))
    logits = torch.randn(tokens, groups * group_size).to(dtype)
    check(
        device,
        logits,
        top_k,
        scoring=data.draw(st.sampled_from(SCORINGS)),
        renormalize=renormalize,
        bias=torch.randn(logits.shape[1]) / 4 if biased else None,
        groups=groups,
        top_groups=top_groups,
    )
