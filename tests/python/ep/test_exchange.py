"""Dispatch and combine, bit for bit against the plain exchange."""

import random
from typing import NamedTuple

import pytest
import torch

from support import assert_identical, embedded, moved
from support import ep_reference as reference
from support.ep import (
    check_plans,
    each,
    each_device,
    each_kind,
    each_world,
    each_world_and_gpu_processes,
    on_cpu,
    opened,
    places_of,
    routing,
    uneven,
    worlds,
)
from support.ep_reference import Setup

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NAN = float("nan")

CASES = {
    "narrow": (Setup(S=9, H=8, K=1, m=1, P=1), 1.0),
    "skewed": (Setup(S=70, H=128, K=4, m=4, P=16), 2.0),
    "32-picks": (Setup(S=11, H=64, K=32, m=8, P=4), 1.0),
    "few-slots": (Setup(S=40, H=128, K=4, m=8, B=2, sms=3), "rank-0"),
    "all-local": (Setup(S=33, H=32, K=3, m=4), "local"),
    "all-to-next": (Setup(S=33, H=32, K=3, m=4), "next"),
    "all-expert-0": (Setup(S=20, H=128, K=4, P=128), "expert-0"),
    "one-remote-expert": (Setup(S=20, H=16, K=8), "one-remote"),
}
TYPES = {
    "bf16-1": Setup(H=1),
    "bf16-100": Setup(H=100),
    "bf16-257": Setup(H=257),
    "bf16-2880": Setup(H=2880),
    "bf16-20000": Setup(S=5, H=20000),
    "fp16-33": Setup(H=33, dtype=torch.float16),
    "fp16-1024": Setup(H=1024, dtype=torch.float16),
    "fp32-7": Setup(H=7, dtype=torch.float32),
    "fp32-1100": Setup(H=1100, dtype=torch.float32),
    "e4m3-512": Setup(H=512, dtype=E4M3),
    "e4m3-131": Setup(H=131, dtype=E4M3),
    "e5m2-384": Setup(H=384, dtype=E5M2),
}


class Inputs(NamedTuple):
    """With an item for each rank."""

    ids: list
    x: list
    scales: list
    weights: list
    outputs: torch.Tensor  # What the experts make of the rows.


def inputs_for(setup, ids):
    """Weights and outputs have few enough bits that their products are exact in fp32."""
    fp8, ranks = setup.dtype.itemsize == 1, len(ids)
    outputs = torch.randn(ranks, setup.capacity(ranks), setup.H).half()
    return Inputs(
        ids,
        [torch.randn(len(own), setup.H).to(setup.dtype) for own in ids],
        [torch.rand(len(own), -(-setup.H // 128)) if fp8 else None for own in ids],
        [torch.randint(-2048, 2048, own.shape) / 1024 for own in ids],
        outputs.to(torch.bfloat16 if fp8 else setup.dtype),
    )


def own_inputs(rank, inputs):
    ids, x, scales, weights = (moved(items[rank.index], rank.device) for items in inputs[:4])
    outputs = inputs.outputs[rank.index].to(rank.device)
    return ids, x if scales is None else (x, scales), weights, outputs


def exchange(rank, setup, rounds):
    results = []
    with opened(rank, setup) as buffer:
        for inputs in rounds:
            ids, hidden, weights, outputs = own_inputs(rank, inputs)
            buffer.hidden_nvsh_buffer_view.fill_(NAN)
            buffer.router_weight_buffer_view.fill_(NAN)
            rows, row_weights, ends, plan = buffer.dispatch(hidden, weights, ids)
            assert torch.equal(ends, plan.cu_seqlens)
            plain, gathered, event = buffer.combine(plan, outputs, row_weights)
            assert event is None
            weighted, _, _ = buffer.combine(plan, outputs, row_weights, apply_weights=True)
            results.append(on_cpu([plan, rows, row_weights, plain, gathered, weighted]))
    return results


def check_rows(setup, plans, got, values):
    """Each rank's rows hold the [T, K, ...] values, with zeros for padding."""
    places = [places_of(plan) for plan in plans]
    expected = reference.dispatch(places, values, plans[0]["NvS"])
    for plan, rows, right in zip(plans, got, expected, strict=True):
        defined = plan["NvS"] if plan["tokens"] == setup.S else plan["cu_seqlens"][-1]
        assert rows.shape == right.shape
        assert_identical(rows[:defined], right[:defined])


def for_each_pick(setup, rows):
    return [own[:, None].expand(-1, setup.K, -1) for own in rows]


def as_bytes(tensors):
    return [tensor.view(torch.uint8) for tensor in tensors]


def check_exchange(world, setup, *rounds):
    by_round = zip(*world.run(exchange, setup, rounds), strict=True)
    for inputs, results in zip(rounds, by_round, strict=True):
        plans, rows, row_weights, plain, gathered, weighted = zip(*results, strict=True)
        check_plans(setup, inputs.ids, plans)
        x = inputs.x
        if inputs.scales[0] is not None:
            rows, scales = zip(*rows, strict=True)
            check_rows(setup, plans, scales, for_each_pick(setup, inputs.scales))
            assert rows[0].dtype == setup.dtype
            rows, x = as_bytes(rows), as_bytes(x)
        check_rows(setup, plans, rows, for_each_pick(setup, x))
        check_rows(setup, plans, row_weights, inputs.weights)

        dtype = inputs.outputs.dtype
        for rank, (plan, weights) in enumerate(zip(plans, inputs.weights, strict=True)):
            place = places_of(plan)
            assert_identical(gathered[rank], torch.where(place[0] >= 0, weights, 0))
            terms = reference.gather(place, inputs.outputs).float()
            summers = place[0] // world.ranks_per_host
            assert_identical(plain[rank], reference.combine(summers, terms, dtype).to(dtype))
            terms *= weights[..., None]
            assert_identical(weighted[rank], reference.combine(summers, terms, dtype).to(dtype))


@each_world
@each("case", CASES)
def test_rows_arrive_and_return(world, case):
    setup, pattern = case
    check_exchange(world, setup, inputs_for(setup, routing(setup, world.size, pattern)))


@each_world_and_gpu_processes
def test_uneven_and_empty_ranks_and_skipped_ids(world):
    setup, ranks = Setup(S=50, H=128, K=4, m=3), world.size
    routings = [
        routing(setup, ranks, 1.5, uneven(setup, ranks), skipped=0.2),
        routing(setup, ranks, tokens=[0] * ranks),
        routing(setup, ranks, skipped=1),
        routing(setup, ranks, "rank-0", [1] + [0] * (ranks - 1)),
    ]
    check_exchange(world, setup, *(inputs_for(setup, ids) for ids in routings))


@worlds((2,), (3,), (), (3,), collective=[("threads", 3)])
@each("setup", TYPES)
def test_any_width_and_type(world, setup):
    setup = setup._replace(K=5, m=3)
    routings = routing(setup, world.size), routing(setup, world.size, 2.0, skipped=0.3)
    check_exchange(world, setup, *(inputs_for(setup, ids) for ids in routings))


@each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, E4M3], ids=str)
@pytest.mark.parametrize(("offset", "padding"), [(1, 0), (0, 3), (0, 16)])
def test_misaligned_and_strided_inputs(world, dtype, offset, padding):
    setup = Setup(H=256, K=3, dtype=dtype)
    inputs = inputs_for(setup, routing(setup, world.size))
    inputs = inputs._replace(
        x=[embedded(x, offset=offset, padding=padding) for x in inputs.x],
        scales=[None if scales is None else scales.T.contiguous().T for scales in inputs.scales],
        weights=[embedded(weights, padding=3, step=2) for weights in inputs.weights],
    )
    check_exchange(world, setup, inputs)


@worlds((3,), (2, 8), (), (2, 8))
@pytest.mark.parametrize("balance", ["exact", "auto", "off"])
@pytest.mark.parametrize("seed", range(3))
def test_any_routing_makes_the_round_trip(world, balance, seed):
    draw, ranks = random.Random(100 * seed + world.size), world.size
    setup = Setup(
        *(draw.randint(1, most) for most in (60, 200, 8, 6)),
        P=draw.choice([1, 4, 32]),
        sms=draw.choice([1, 5, None]),
        balance=balance,
        dtype=draw.choice([torch.bfloat16, torch.float16, torch.float32, E4M3]),
        copy_cost=3,
    )
    routings = [
        routing(setup, ranks, sigma, [draw.randint(0, setup.S) for _ in range(ranks)], skipped)
        for sigma, skipped in ((0.0, 0.5), (1.0, 0.1), (4.0, 0.0))
    ]
    check_exchange(world, setup, *(inputs_for(setup, ids) for ids in routings))


def identity(rank, setup, inputs):
    ids, x, _, _ = own_inputs(rank, inputs)
    with opened(rank, setup) as buffer:
        rows, no_weights, _, plan = buffer.dispatch(x, None, ids)
        y, none_gathered, _ = buffer.combine(plan, rows)
        assert (no_weights, none_gathered) == (None, None)
        return on_cpu(y)


@each_kind
def test_identity_experts_give_k_times_the_token(world):
    setup = Setup(S=64, H=128, K=4, m=4)
    inputs = inputs_for(setup, routing(setup, world.size))
    inputs = inputs._replace(x=[(8 * x).round() / 8 for x in inputs.x])  # 3x is then exact.
    for x, y in zip(inputs.x, world.run(identity, setup, inputs), strict=True):
        assert torch.equal(y, 4 * x)


def old_plan_after_a_newer_one(rank, setup, first, second):
    ids, x, weights, outputs = own_inputs(rank, first)
    new_ids, new_x, new_weights, _ = own_inputs(rank, second)
    with opened(rank, setup) as buffer:
        lies = torch.full((setup.m * rank.size,), 2**30, dtype=torch.int32, device=rank.device)
        *_, plan = buffer.dispatch(x, weights, ids, lies)
        before = on_cpu(buffer.combine(plan, outputs)[0])
        buffer.dispatch(new_x, new_weights, new_ids)
        rows, row_weights, ends, same = buffer.dispatch(new_x, new_weights, new_ids, plan=plan)
        assert ends is None
        assert same is plan
        assert_identical(buffer.combine(plan.clone(), outputs)[0], before)
        return on_cpu([plan, rows, row_weights])


@each_world
def test_plans_outlast_later_ones_and_the_histogram_is_not_trusted(world):
    setup = Setup(S=30, K=4, m=3)
    first, second = (inputs_for(setup, routing(setup, world.size, 2.0)) for _ in range(2))
    results = world.run(old_plan_after_a_newer_one, setup, first, second)
    plans, rows, row_weights = zip(*results, strict=True)
    check_plans(setup, first.ids, plans)
    check_rows(setup, plans, rows, for_each_pick(setup, second.x))
    check_rows(setup, plans, row_weights, second.weights)


def every_mode(rank, setup, inputs, pdl):
    ids, x, weights, _ = own_inputs(rank, inputs)

    def through(buffer, plan=None, beside=False, wait=True, sync=True, **flags):
        rows, row_weights, _, plan, *event = buffer.dispatch(
            x * 1, weights, ids, None, plan, beside, inter_rank_sync=sync, **flags
        )
        assert len(event) == beside
        views = buffer.hidden_nvsh_buffer_view, buffer.router_weight_buffer_view
        names = "zero_copy", "router_weights_zero_copy"
        for result, view, name in zip((rows, row_weights), views, names, strict=True):
            assert (result.data_ptr() == view.data_ptr()) == flags.get(name, False)
        torch.full_like(x, NAN)  # Takes the memory of `x * 1`, if that was let go too soon.
        if beside and wait:
            event[0].wait()
        y, gathered, event = buffer.combine(plan, rows, row_weights, beside and wait, sync, **flags)
        if event is not None:
            event.synchronize()
            assert event.query()
        buffer.barrier()
        return plan, on_cpu([y, gathered] if flags else [y, gathered, rows, row_weights])

    with opened(rank, setup, enable_pdl=pdl) as buffer:
        plan, expected = through(buffer)
        for mode in (
            {"beside": True},
            {"beside": True, "wait": False},
            {"plan": plan},
            {"plan": plan, "sync": False},
            {"zero_copy": True},
            {"router_weights_zero_copy": True},
            {"plan": plan, "beside": True, "zero_copy": True, "router_weights_zero_copy": True},
        ):
            for got, right in zip(through(buffer, **mode)[1], expected, strict=False):
                assert_identical(got, right)
        return on_cpu(plan), expected[0]


@each_world_and_gpu_processes
def test_async_reuse_and_zero_copy_agree(world):
    setup = Setup(S=256, H=1024, K=4, m=4, B=2, P=128)
    inputs = inputs_for(setup, routing(setup, world.size))
    results = world.run(every_mode, setup, inputs, pdl=world.size != 3)
    for (plan, y), terms in zip(results, for_each_pick(setup, inputs.x), strict=True):
        expected = reference.combine(places_of(plan)[0], terms.float(), setup.dtype)
        assert_identical(y, expected.to(setup.dtype))


def rows_written(rank, setup, ids):
    with opened(rank, setup) as buffer:
        view = buffer.hidden_nvsh_buffer_view.fill_(NAN)
        own = ids[rank.index].to(rank.device)
        x = view.new_ones(len(own), setup.H)
        *_, plan = buffer.dispatch(x, None, own, zero_copy=True)
        y, _, _ = buffer.combine(plan, view, zero_copy=True)
        assert torch.equal(y, setup.K * x)
        return int((~view.isnan()).any(1).sum())


@each_kind
def test_one_token_in_a_large_buffer_moves_k_rows(world):
    setup = Setup(S=4096, H=64, K=4, m=4, P=1)
    ids = routing(setup, world.size, tokens=[1] + [0] * (world.size - 1))
    assert sum(world.run(rows_written, setup, ids)) == setup.K


def repeat(rank, setup, inputs, repeats):
    ids, x, weights, outputs = own_inputs(rank, inputs)
    with opened(rank, setup) as buffer:

        def once():
            rows, row_weights, _, plan = buffer.dispatch(x, weights, ids)
            return rows, buffer.combine(plan, outputs, row_weights, apply_weights=True)[0]

        first = once()
        pairs = (pair for _ in range(repeats) for pair in zip(once(), first, strict=True))
        return int(sum((got != right).sum() for got, right in pairs))


@worlds((), (2,), (), (2,))
def test_many_trips_through_one_pipeline_are_identical(world):
    setup = Setup(S=160, H=2048, K=3, m=2, sms=1)
    inputs = inputs_for(setup, routing(setup, world.size))
    check_exchange(world, setup, inputs)
    assert world.run(repeat, setup, inputs, 1000 if world.device.type == "cuda" else 10) == [0, 0]
