"""The estimate behind `evenmoe plan`: its plans against real buffers', and its arithmetic."""

import dataclasses
import itertools

import pytest
import torch

from evenmoe import _core
from evenmoe._sharding import dry_run
from evenmoe._tools.bench.workload import Shape
from evenmoe._tools.plan import steps
from evenmoe._tools.plan.model import Model
from support.ep import each, each_balance, on_cpu, opened, places_of, routing, uneven, worlds
from support.ep_reference import Setup

CASES = {
    "mild": (Setup(S=128, K=4, m=8, P=32, copy_cost=40), 0.2),
    "skewed": (Setup(S=200, K=8, m=6, P=16, copy_cost=20), 1.5),
    "dear-copies": (Setup(S=64, K=2, m=3, P=128, copy_cost=10_000), 1.0),
    "no-padding": (Setup(S=33, K=5, m=7, P=1, copy_cost=0), 3.0),
    "one-expert-each": (Setup(S=65, K=1, m=1, copy_cost=3), 2.0),
    "all-expert-0": (Setup(S=40, K=4, m=3, copy_cost=5), "expert-0"),
}
# A row is 200 bytes and takes 6 ms. An expert is 6,000 bytes, and its gradient 12,000.
MODEL = Model(Shape("", 100, 10, 4, 2), 2, False, 1, 2, 1e6, 1e9, 1e4, 1e3)


def plan_each(rank, setup, routings):
    with opened(rank, setup) as buffer:
        return on_cpu([buffer.plan(ids[rank.index].to(rank.device)) for ids in routings])


def moves_of(plans, per_host):
    """A token goes once to the sender's counterpart on a host, which writes each pick's row."""
    moves = torch.zeros(len(plans), len(plans), dtype=torch.int32)
    for rank, plan in enumerate(plans):
        targets = places_of(plan)[0]
        for via in range(rank % per_host, len(plans), per_host):
            there = targets // per_host == via // per_host
            moves[rank, via] += there.any(1).sum()
            moves[via] += targets[there & (targets != via)].bincount(minlength=len(plans))
    return moves


@worlds((), (1, 3, 8), (), (3,), hierarchical=[("threads", 8)])
@each_balance
@each("case", CASES)
def test_a_dry_run_equals_the_plan_of_real_buffers(world, balance, case):
    setup, ranks = case[0]._replace(balance=balance), world.size
    routings = [routing(setup, ranks, case[1])]
    routings.append(routing(setup, ranks, case[1], uneven(setup, ranks), skipped=0.1))
    by_routing = zip(*world.run(plan_each, setup, routings), strict=True)
    for ids, plans in zip(routings, by_routing, strict=True):
        step = torch.full((ranks, setup.S, setup.K), -1, dtype=torch.int32)
        for own, part in zip(step, ids, strict=True):
            own[: len(part)] = part
        options = balance, setup.P, setup.copy_cost, world.ranks_per_host
        ours = dry_run(step, setup.m * ranks, *options)
        assert torch.equal(ours.tokens, moves_of(plans, world.ranks_per_host))
        for rank, plan in enumerate(plans):
            ends = plan["cu_seqlens"]
            assert ours.capacity == plan["NvS"]
            assert ours.padded_rows[rank] == ends[-1]
            assert ours.rows[rank] == sum((places_of(other)[0] == rank).sum() for other in plans)
            assert ours.groups[rank] == len(set(ends.tolist()) - {0})
            assert torch.equal(ours.experts_to_copy, plan["experts_to_copy"])
            copies = [ours.copies()[:, rank].sum(), ours.copies()[rank].sum()]
            assert copies == plan["remote_stats"].tolist()


def test_256_ranks_with_more_rows_than_a_buffer_numbers():
    ids = torch.full((256, 4096, 8), -1, dtype=torch.int32)
    ids[:, :64] = torch.randint(1024, (256, 64, 8)) // 2
    off, exact = (dry_run(ids, 1024, balance, 128, 0) for balance in ("off", "exact"))
    assert 256 * off.capacity > 2**31
    assert off.rows.tolist() == (ids[ids >= 0] // 4).bincount(minlength=256).tolist()
    assert exact.rows.tolist() == [512] * 256
    assert exact.copies()[:, 128:].sum(0).min() >= 1


def worked_example(model, balance):
    """Four ranks of one expert, two to a node. Each has 3 tokens, which pick expert 0 twice."""
    return model.figures(dry_run(torch.zeros(4, 3, 2, dtype=torch.int32), 4, balance, 1, 0))


def test_a_token_crosses_once_and_the_slowest_link_counts():
    assert worked_example(MODEL, "off") == pytest.approx(
        {
            **{"least_rows": 0, "most_rows": 24, "most_padded_rows": 24, "copies": 0},
            **{"intra_token_bytes": 2 * 3 * 200, "inter_token_bytes": 2 * 6 * 200},
            **{"intra_copy_bytes": 0, "inter_copy_bytes": 0},
            **{"multiply_seconds": 24 * 0.006, "tokens_seconds": 2 * 1.2, "copies_seconds": 0},
            "seconds": 2.544,
        }
    )


def test_copies_queue_on_their_owners_link():
    assert worked_example(MODEL, "exact") == pytest.approx(
        {
            **{"least_rows": 6, "most_rows": 6, "most_padded_rows": 6, "copies": 3},
            **{"intra_token_bytes": 0, "inter_token_bytes": 0},
            **{"intra_copy_bytes": 6000, "inter_copy_bytes": 12_000},
            **{"multiply_seconds": 6 * 0.006, "tokens_seconds": 0, "copies_seconds": 12},
            "seconds": 12.036,
        }
    )


def test_in_two_levels_a_token_crosses_once_and_is_then_forwarded():
    """All pick experts 0 and 1, so each counterpart keeps one of a token's two picks."""
    ids = torch.arange(2, dtype=torch.int32).expand(4, 3, 2).contiguous()
    model = dataclasses.replace(MODEL, hierarchical=True)
    figures = model.figures(dry_run(ids, 4, "off", 1, 0, model.ranks_per_host(4)))
    assert figures["inter_token_bytes"] == 2 * 6 * 200
    assert figures["intra_token_bytes"] == 2 * 12 * 200
    assert figures["tokens_seconds"] == pytest.approx(2 * (0.6 + 0.12))
    assert MODEL.figures(dry_run(ids, 4, "off", 1, 0))["inter_token_bytes"] == 2 * 12 * 200
    assert [model.ranks_per_host(ranks) for ranks in (2, 4, 5)] == [1, 2, 1]


def test_training_counts_the_backward_pass():
    training = dataclasses.replace(MODEL, training=True)
    assert worked_example(training, "off")["seconds"] == pytest.approx(3 * 0.144 + 5 * 1.2)
    exact = worked_example(training, "exact")
    assert exact["seconds"] == pytest.approx(3 * 0.036 + 2 * 12 + 24)
    assert exact["inter_copy_bytes"] == 2 * (2 * 6000 + 12_000)


def test_few_rows_wait_for_their_weights():
    slow = dataclasses.replace(MODEL, memory_speed=100)
    assert worked_example(slow, "off")["multiply_seconds"] == pytest.approx(60)


def test_copy_cost_follows_the_slowest_link_in_use():
    model = Model(Shape("", 7168, 2048, 256, 8), 2, False, 128, 8, 600e12, 3e12, 360e9, 50e9)
    assert (model.copy_cost(8), model.copy_cost(16)) == (1667, 12_000)
    assert dataclasses.replace(model, element_bytes=4).copy_cost(16) == 24_000
    assert dataclasses.replace(model, training=True).copy_cost(16) == 16_000
    assert dataclasses.replace(model, ranks_per_node=1, intra_speed=1).copy_cost(2) == 12_000


def test_draws_are_without_replacement_by_popularity():
    popularity, ids = torch.tensor([1, 5, 2, 12]), torch.empty(200_000, 3, dtype=torch.int32)
    _core.draw_routing(popularity, 1, ids)
    seen = (ids * torch.tensor([16, 4, 1])).sum(1).bincount(minlength=64) / len(ids)
    expected = torch.zeros(64)
    for order in itertools.permutations(range(4), 3):
        a, b, c = popularity[list(order)].tolist()
        expected[16 * order[0] + 4 * order[1] + order[2]] = a / 20 * b / (20 - a) * c / (20 - a - b)
    assert not seen[expected == 0].any()
    assert ((seen - expected).abs() <= 5 * (expected / len(ids)).sqrt()).all()


@pytest.mark.parametrize(
    ("experts", "top_k", "skew"), [(8, 2, 1), (8, 2, 3), (8, 1, 5), (256, 8, 0.5), (256, 8, 20)]
)
def test_synthetic_steps_reach_their_skew(experts, top_k, skew):
    work = steps.from_skew(Shape("", 8, 8, experts, top_k), skew, 4, 4096, 2)
    first, second = (step.ids() for step in work.steps)
    for ids in (first, second):
        assert ids.flatten().bincount().max() * experts / ids.numel() - 1 == pytest.approx(
            skew, rel=0.02
        )
    assert torch.equal(first, work.steps[0].ids())
    assert not torch.equal(first, second)


def test_a_trace_is_shared_out_cut_or_repeated():
    def cut(tokens, most=4):
        work = steps.from_trace({"a": torch.arange(13).short()[:, None]}, 2, tokens, most)
        return [step.ids()[..., 0].tolist() for step in work.steps], " ".join(work.notes)

    assert cut(None) == ([[[*range(7)], [*range(7, 13), -1]]], "")
    assert cut(3)[0] == [[[0, 1, 2], [3, 4, 5]], [[6, 7, 8], [9, 10, 11]]]
    assert cut(1, 2) == ([[[0], [1]], [[6], [7]]], "The steps cover 4 of the trace's 13 tokens.")
    assert cut(8)[0] == [[[*range(8)], [*range(8, 13), 0, 1, 2]]]
    assert "repeated" in cut(8)[1]


@pytest.mark.parametrize(
    ("sizes", "experts", "padding", "message"),
    [
        ((257, 1, 1), 257, 1, "the number of ranks"),
        ((2, 1, 33), 64, 1, "top_k"),
        ((2, 0, 1), 2, 1, "tokens of a rank"),
        ((2, 1, 1), 3, 1, "multiple of the 2 ranks"),
        ((2, 1, 1), 2, 0, "token_padding"),
        ((1, 1, 1), 32767, 65536, "with padding"),
    ],
)
def test_the_core_refuses_what_a_buffer_would(sizes, experts, padding, message):
    with pytest.raises(ValueError, match=message):
        dry_run(torch.zeros(sizes, dtype=torch.int32), experts, "auto", padding, 0)
