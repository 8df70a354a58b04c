"""What the plug-ins for serving engines share. tests/hosts runs it in the engines themselves."""

import pytest
import torch
from torch import nn

import evenmoe
from evenmoe._serving import LayerConfig, Ranks, ServedLayer
from evenmoe._serving.exchange import leanest_pool
from support.ranks import World, uses_pool

E, H, I = 3, 128, 64  # noqa: E741
CONFIG = LayerConfig(
    *("SWITCH", "layers.0.experts", E, 1, H, I, 16, torch.float32, evenmoe.Activation()),
    *(False, 1.0, "float32", False, False, None),
)


def module_of(**parameters):
    frozen = {name: nn.Parameter(each, requires_grad=False) for name, each in parameters.items()}
    return nn.ParameterDict(frozen)


def plain(**others):
    weights = {"w13_weight": torch.randn(E, 2 * I, H) / 8, "w2_weight": torch.randn(E, H, I) / 8}
    return module_of(**weights | others)


@pytest.mark.parametrize("scales_input", [False, True])
def test_routing_weights_and_the_scale_go_where_the_model_says(scales_input):
    module = plain()
    layer = ServedLayer(module, CONFIG._replace(scales_input=scales_input, scale=2.5))
    layer.pack(module, None, None)
    x, ids, weights = torch.randn(5, H), torch.randint(E, (5, 1)), torch.rand(5, 1)
    inner, outer = (weights, 1) if scales_input else (1, weights)
    gate, up = (module.w13_weight[ids[:, 0]] @ (inner * x)[..., None]).chunk(2, 1)
    expected = (module.w2_weight[ids[:, 0]] @ (nn.functional.silu(gate) * up))[..., 0]
    torch.testing.assert_close(layer(x, ids, weights), 2.5 * outer * expected)


@pytest.mark.parametrize(
    ("tokens", "ranks", "slots"), [(4096, 8, 8), (4096, 64, 4), (4096, 128, 2), (2**20, 8, 32)]
)
def test_the_pool_shrinks_where_slots_take_more_than_rows(tokens, ranks, slots):
    deepseek = tokens, 7168, 8, 256
    assert leanest_pool(deepseek, ranks, 6 * 7168 * 2048, 2 * (7168 + 2048)) == slots


def test_one_line_reports_all_layers():
    modules = {f"layers.{index}.experts": plain() for index in (1, 2, 3, 5)}
    layers = [ServedLayer(each, CONFIG._replace(name=name)) for name, each in modules.items()]
    *others, last = (a.pack(b, None, None) for a, b in zip(layers, modules.values(), strict=True))
    assert others == [None] * 3
    assert "runs 4 MoE layers: layers.{1-3,5}.experts with float32 weights" in last


@pytest.mark.parametrize(
    "others",
    [
        {"w2_pre_quant_scale": torch.ones(E, I)},
        {"w2_weight": torch.ones(E, H, I, dtype=torch.float8_e4m3fn)},
        {"w2_weight": torch.ones(E, I, H)},
        {
            "w2_weight": torch.ones(E, H, 6, dtype=torch.int32),
            "w2_weight_scale": torch.ones(E, H, 2),
        },
    ],
    ids=["unknown", "no-scales", "transposed", "other-width"],
)
def test_parameters_that_no_scheme_explains_are_declined(others):
    with pytest.raises(ValueError, match=r"SWITCH=1: expected layers\.0\.experts\.w2_\* to hold"):
        ServedLayer(plain(**others), CONFIG)


def test_a_lone_expert_survives_repacking():
    q = [evenmoe.quantize(torch.randn(1, n, k) / 8, "mxfp4") for n, k in ((2 * I, H), (H, I))]
    parts = {"w13_weight": q[0].data, "w13_weight_scale": q[0].scales}
    parts |= {"w2_weight": q[1].data, "w2_weight_scale": q[1].scales}
    module = module_of(**parts)
    layer = ServedLayer(module, CONFIG._replace(experts=1))
    tokens = torch.randn(5, H), torch.zeros(5, 1, dtype=torch.int32), torch.rand(5, 1)
    for _ in range(2):  # Some loaders finish twice.
        layer.pack(module, None, None)
        assert torch.equal(layer(*tokens), evenmoe.experts(*tokens, *q))
    with pytest.raises(ValueError, match=r"layers\.0\.experts to hold no repacked weights"):
        module.state_dict()
    layer.unpack(module)
    assert all(torch.equal(module.state_dict()[name], each) for name, each in parts.items())


def test_bitwise_invariance_reaches_the_kernels():
    module = plain()
    layer = ServedLayer(module, CONFIG._replace(bitwise_invariance=True))
    layer.pack(module, None, None)
    tokens = torch.randn(90, H), torch.randint(E, (90, 1)), torch.rand(90, 1)
    assert torch.equal(layer(*(each[:1] for each in tokens)), layer(*tokens)[:1])


INVARIANT = CONFIG._replace(top_k=3, bitwise_invariance=True)


def served(weights, tokens, config=INVARIANT):
    module = module_of(**weights)
    layer = ServedLayer(module, config)
    layer.pack(module, None, None)
    return layer(*tokens)


def served_on_rank(rank, weights, tokens, sharing):
    own = {name: each.chunk(rank.size)[rank.index] for name, each in weights.items()}
    ranks = Ranks(rank.group, rank.index, rank.size, sharing, None)
    return served(own, tokens, INVARIANT._replace(experts=E // rank.size, ranks=ranks))


@uses_pool
@pytest.mark.parametrize("sharing", [1, 3])
def test_invariant_ranks_give_one_devices_bits(sharing):
    weights = dict(plain())
    tokens = torch.randn(11, H), torch.randint(E, (11, 3)), torch.rand(11, 3)
    parts = World("processes", torch.device("cpu"), 3).run(served_on_rank, weights, tokens, sharing)
    assert torch.equal(sum(parts[:sharing]), served(weights, tokens))  # As the engine sums them.


def decoded_on_rank(rank, weights, tokens, sharing):
    module = module_of(
        **{name: each.chunk(rank.size)[rank.index] for name, each in weights.items()}
    )
    ranks = Ranks(rank.group, rank.index, rank.size, sharing, None)
    layer = ServedLayer(module, CONFIG._replace(experts=1, top_k=3, max_tokens=300, ranks=ranks))
    report, few = layer.pack(module, None, None), 64 * sharing
    assert f"the latency path for up to {few} tokens" in report
    results = [
        layer(*(each[:count] for each in tokens), most)
        for count, most in ((5, few), (few, few), (few + 1, few + 1), (5, None))
    ]
    with pytest.raises(ValueError, match="64"):  # So that buffer is the one in use.
        layer(*tokens, few)
    return results


@uses_pool
@pytest.mark.parametrize("sharing", [1, 2])
def test_few_tokens_on_every_rank_take_a_buffer_of_their_own(sharing):
    weights = {name: torch.cat([each, each[:1]]) for name, each in plain().items()}
    tokens = torch.randn(200, H), torch.randint(4, (200, 3)), torch.rand(200, 3)
    by_rank = World("processes", torch.device("cpu"), 4).run(
        decoded_on_rank, weights, tokens, sharing
    )
    expected = evenmoe.experts(*tokens, weights["w13_weight"], weights["w2_weight"])
    for parts in zip(*by_rank[:sharing], strict=True):
        torch.testing.assert_close(sum(parts), expected[: len(parts[0])])
