"""The planner against the plain one."""

import dataclasses
import random
from collections import Counter

import pytest
import torch

from support import ep_reference as reference
from support.ep import (
    check_plans,
    each,
    each_device,
    each_world,
    on_cpu,
    opened,
    routing,
    three_ranks,
    uneven,
    worlds,
)
from support.ep_reference import Setup

CASES = {
    "one-token": (Setup(S=1, K=1, m=1, P=1, sms=1), 1.0),
    "one-token-many-picks": (Setup(S=1, K=8, m=4, P=128), 1.0),
    "full-groups": (Setup(S=96, K=2, m=2, P=8), "round-robin"),
    "ragged-groups": (Setup(S=37, K=3, m=5, P=16, sms=3), "round-robin"),
    "mild": (Setup(S=128, K=4, m=8, P=32), 0.1),
    "skewed": (Setup(S=256, K=8, m=12, P=128), 1.0),
    "very-skewed": (Setup(S=200, K=4, m=6, P=4, sms=7), 5.0),
    "no-padding": (Setup(S=33, K=5, m=7, P=1), 2.0),
    "odd-padding": (Setup(S=50, K=2, m=3, P=7), 2.0),
    "one-expert-each": (Setup(S=65, K=1, m=1), 3.0),
    "one-slot": (Setup(S=64, K=4, m=8, B=1), "rank-0"),
    "few-slots": (Setup(S=64, K=8, m=16, B=3, P=2), "rank-0"),
    "spare-slots": (Setup(S=24, K=2, m=2, B=5), 2.0),
    "many-experts": (Setup(S=70, K=8, m=1025, B=4, P=2), 1.5),
    "many-tokens": (Setup(S=2048, K=2, m=4, P=128, sms=2), 1.0),
    "all-local": (Setup(S=31, K=3, m=4), "local"),
    "all-to-next": (Setup(S=31, K=3, m=4), "next"),
    "all-expert-0": (Setup(S=40, K=4, m=3), "expert-0"),
    "one-remote-expert": (Setup(S=17, K=8, m=2), "one-remote"),
    "32-picks": (Setup(S=19, K=32, m=40, P=4), 1.0),
}


def plan_each(rank, setup, routings):
    with opened(rank, setup) as buffer:
        return on_cpu([buffer.plan(ids[rank.index].to(rank.device)) for ids in routings])


def checked(world, setup, routings):
    """For each routing, the ranks' plans and the rank that computes each pick."""
    by_routing = zip(*world.run(plan_each, setup, routings), strict=True)
    return [
        (plans, check_plans(setup, ids, plans))
        for ids, plans in zip(routings, by_routing, strict=True)
    ]


@each_world
@each("case", CASES)
def test_plans_equal_the_plain_planners(world, case):
    setup, pattern = case
    ((_, chosen),) = checked(world, setup, [routing(setup, world.size, pattern)])
    assert Counter(chosen.values()) == dict.fromkeys(range(world.size), setup.S * setup.K)


@three_ranks
def test_a_giver_that_gives_too_much_receives_in_turn(world):
    ids = torch.repeat_interleave(torch.tensor([4, 4, 4, 4, 1, 1])).view(3, 6, 1)
    ((plans, _),) = checked(world, Setup(S=6, K=1, m=2, P=1), [list(ids)])
    assert plans[0]["experts_to_copy"].tolist() == [[2, -1], [-1, -1], [0, -1]]
    assert plans[0]["cu_seqlens"].tolist() == [0, 4, 4, 4, 4, 4, 6, 6]
    assert plans[2]["cu_seqlens"].tolist() == [0, 0, 0, 0, 1, 2, 6, 6]


def random_setup(draw, balance):
    m = draw.choice([1, 2, 3, 8, 33])
    return Setup(
        S=draw.choice([1, 7, 40, 130]),
        K=draw.choice([1, 2, 3, 8]),
        m=m,
        B=draw.choice([None, draw.randint(1, m)]),
        P=draw.choice([1, 4, 16]),
        balance=balance,
        copy_cost=draw.choice([0, 2, 20]),
    )


def random_routing(draw, setup, ranks):
    tokens = [draw.choice([0, setup.S, draw.randint(0, setup.S)]) for _ in range(ranks)]
    pattern = draw.choice([0.0, 0.5, 1.5, 4.0, "rank-0", "expert-0", "next"])
    return routing(setup, ranks, pattern, draw.choice([None, tokens]), draw.choice([0, 0, 0.3, 1]))


def check_auto(setup, ids, plans, chosen):
    picks = reference.picks_by_expert(setup, ids)
    rows = Counter((expert, chosen[pick]) for expert in picks for pick in picks[expert])
    exact = reference.destinations(setup._replace(balance="exact"), ids)
    if rows != Counter((expert, exact[pick]) for expert in picks for pick in picks[expert]):
        assert all(plan["remote_stats"][0] <= setup.slots for plan in plans)
    for (expert, rank), count in rows.items():
        own = [pick for pick in picks[expert] if pick[0] == rank]
        assert sum(chosen[pick] == rank for pick in own) == min(len(own), count)


@worlds((2,), (3, 8), (), (3, 8))
@pytest.mark.parametrize("balance", ["exact", "auto", "off"])
@pytest.mark.parametrize("seed", range(5))
def test_any_routing_is_conserved_and_balanced_as_asked(world, balance, seed):
    draw = random.Random(100 * seed + world.size)
    setup = random_setup(draw, balance)
    routings = [random_routing(draw, setup, world.size) for _ in range(8)]
    for ids, (plans, chosen) in zip(routings, checked(world, setup, routings), strict=True):
        loads = [list(chosen.values()).count(rank) for rank in range(world.size)]
        if balance == "exact":
            assert loads == sorted(loads, reverse=True)
            assert loads[0] - loads[-1] <= 1
        elif balance == "off":
            assert (plans[0]["experts_to_copy"] == -1).all()
        else:
            check_auto(setup, ids, plans, chosen)


@worlds((), (8,), (), (8,))
def test_auto_copies_only_what_pays(world):
    setup = Setup(S=512, K=4, m=4, P=128, balance="auto", copy_cost=200)
    routings = [routing(setup, world.size, sigma) for sigma in (0.01, 1.5)]
    (even, _), (skewed, _) = checked(world, setup, routings)
    assert (even[0]["experts_to_copy"] == -1).all()
    assert (skewed[0]["experts_to_copy"] >= 0).any()
    at_home = Counter(reference.destinations(setup._replace(balance="off"), routings[1]).values())
    assert max(plan["cu_seqlens"][-1] for plan in skewed) < 0.7 * max(at_home.values())


def plan_each_form(rank, setup, ids):
    own = ids[rank.index].to(rank.device)
    beyond = torch.where(own < 0, 2**32, own.long())  # A valid id in its low 32 bits.
    with opened(rank, setup) as buffer:
        forms = own, beyond, own.T.contiguous().T, own.repeat(1, 2)[:, : setup.K], own.flatten()
        return on_cpu([buffer.plan(form) for form in forms])


@each_device
def test_ids_of_any_integer_type_and_strides(world):
    setup = Setup(S=21, K=3)
    ids = routing(setup, world.size, tokens=uneven(setup, world.size), skipped=0.2)
    for plans in zip(*world.run(plan_each_form, setup, ids), strict=True):
        check_plans(setup, ids, plans)


def clone_and_spoil(rank, setup, ids):
    with opened(rank, setup) as buffer:
        plan = buffer.plan(ids[rank.index].to(rank.device))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.N = 0
    clone, values = plan.clone(), [getattr(plan, f.name) for f in dataclasses.fields(plan)]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    for tensor in tensors:
        tensor.fill_(-7)
    return on_cpu(clone)


@each_device
def test_a_plan_is_frozen_and_its_clone_is_deep(world):
    setup = Setup(K=4)
    ids = routing(setup, world.size)
    check_plans(setup, ids, world.run(clone_and_spoil, setup, ids))
