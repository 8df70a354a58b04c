"""evenmoe.moonep: its plan, its pools, and a training step that is written with its calls."""

import math

import pytest
import torch

import evenmoe
from evenmoe import ep, moonep, ops
from evenmoe._tools import reference as layer_reference
from support import assert_close, assert_identical, moved
from support import ep_reference as reference
from support.ep import (
    HostBarrier,
    all_tokens,
    captured,
    each,
    on_cpu,
    own_share,
    places_of,
    plan_with,
    problems,
    replay,
    routing,
    three_ranks,
    timeout_on,
    uneven,
    worlds,
)

E4M3 = torch.float8_e4m3fn
PROJECTIONS = ("gate", "up", "down")
GAP = 7  # What lies round a rank's slots.


class Setup(reference.Setup):
    def capacity(self, ranks):
        return math.ceil(super().capacity(ranks) / self.P) * self.P


def new_buffer(rank, setup):
    return moonep.Buffer(
        *(setup.S, setup.H, setup.K, setup.m * rank.size, rank.size, None, setup.P, rank.group),
        device=rank.device,
        dtype=setup.dtype,
        balance=setup.balance,
        transport=rank.transport,
        timeout=timeout_on(rank.device),
    )


def new_pool(rank, like, dtype=None, start=32):
    """[R, m, ...] in shared memory with gaps between ranks, and this rank's whole chunk."""
    dtype = dtype or like.dtype
    nbytes = (start + like.numel()) * dtype.itemsize
    size = moonep.buffer.pad_to_granularity(nbytes, device=rank.device) // dtype.itemsize
    chunks = moonep.buffer.create_nvl_dist_tensor(
        [size], dtype, rank.index, rank.size, rank.group, device=rank.device
    ).view(rank.size, size)
    pool = chunks[:, start : start + like.numel()].unflatten(1, like.shape)
    return pool, chunks[rank.index].fill_(GAP)


def named(local, pools, kind, pool_name):
    names = [f"local_{p}_{kind}" for p in PROJECTIONS] + [f"{p}_{pool_name}" for p in PROJECTIONS]
    return dict(zip(names, [*local, *pools], strict=True))


def expected_plans(setup, ids):
    """A rank has its own experts' groups, and then those of its guests by ascending id."""
    ranks, m = len(ids), setup.m
    picks, destination = reference.picks_by_expert(setup, ids), reference.destinations(setup, ids)
    plans, groups, copies = [], [], []
    for rank in range(ranks):
        here = {e: [p for p in picks[e] if destination[p] == rank] for e in range(m * ranks)}
        guests = [e for e in here if here[e] and e // m != rank]
        copies.append(guests + [-1] * (m - len(guests)))
        ends, padding = [0], []
        for expert in [*range(rank * m, (rank + 1) * m), *copies[-1]]:
            rows = here.get(expert, [])
            groups.append((rank, ends[-1], rows))
            spare = -len(rows) % setup.P
            padding.append([ends[-1] + len(rows), spare] if spare else [0, 0])
            ends.append(ends[-1] + len(rows) + spare)
        plans.append({"cu_seqlens": ends[1:], "zero_fill_ranges": padding})
    dst, _ = reference.encode(setup, ranks, reference.places_in_order(groups))
    return [plan | {"dst": dst[r], "experts_to_copy": copies} for r, plan in enumerate(plans)]


def exchange(rank, setup, by_rank):
    """One buffer and one plan carry fp8 rows, and then plain ones."""
    ids, x, codes, scales = moved(by_rank[rank.index], rank.device)
    buffer = new_buffer(rank, setup)
    buffer.hidden_nvsh_buffer_view.fill_(GAP)
    pair, _, ends, plan = buffer.dispatch((codes.view(E4M3), scales), None, ids)
    rows, *_ = buffer.dispatch(x, plan=plan.clone())
    y, _, _ = buffer.combine(plan=plan, hidden_nvsh=rows)
    views, *_ = buffer.dispatch((codes.view(E4M3), scales), plan=plan, zero_copy=True)
    assert [pair[0].dtype, views[0].dtype] == [E4M3, E4M3]
    arrived = [rows, *[t for fp8 in (pair, views) for t in (fp8[0].view(torch.uint8), fp8[1])]]
    results = on_cpu([plan, ends, y, arrived])
    buffer.destroy()
    return results


@worlds((3,), (1, 4), (), (1, 4), collective=[("threads", 3)])
@each(
    "case",
    {
        "skewed": (Setup(S=70, H=256, K=4, m=5, P=16), 2.0, False),
        "one-rank-is-hot": (Setup(S=33, H=131, K=3, m=40, P=4), "rank-0", False),
        "uneven": (Setup(S=21, H=8, K=2, m=3, P=128), 1.0, True),
    },
)
def test_the_plan_and_both_kinds_of_rows(world, case):
    setup, pattern, ragged = case
    tokens = uneven(setup, world.size) if ragged else None
    ids = routing(setup, world.size, pattern, tokens, skipped=0.1 * ragged)
    by_rank = [
        (
            own,
            torch.randint(-8, 8, (len(own), setup.H)).bfloat16(),  # Their sums are exact.
            torch.randint(256, (len(own), setup.H), dtype=torch.uint8),
            torch.rand(len(own), math.ceil(setup.H / 128)),
        )
        for own in ids
    ]
    results = world.run(exchange, setup, by_rank)
    places, capacity = [places_of(plan) for plan, *_ in results], setup.capacity(world.size)
    sent = [
        reference.dispatch(
            places, [own[kind][:, None].expand(-1, setup.K, -1) for own in by_rank], capacity
        )
        for kind in (1, 2, 3, 2, 3)
    ]
    for rank, expected in enumerate(expected_plans(setup, ids)):
        plan, ends, y, arrived = results[rank]
        assert plan["NvS"] == capacity
        assert {name: plan[name].tolist() for name in expected} == expected
        assert ends.tolist() == expected["cu_seqlens"]
        for got, right in zip(arrived, sent, strict=True):
            assert len(got) == capacity
            assert_identical(got[: ends[-1]], right[rank, : ends[-1]])
        assert torch.equal(y, by_rank[rank][1] * (places[rank][0] >= 0).sum(1, keepdim=True))


def use_pools(rank, setup, tables, whole, gradients, slots):
    own = [tensor.chunk(rank.size)[rank.index].to(rank.device) for tensor in whole]
    sums = [tensor.chunk(rank.size)[rank.index].to(rank.device, copy=True) for tensor in gradients]
    pools, chunks = zip(*[new_pool(rank, tensor) for tensor in own + sums], strict=True)
    buffer, results = new_buffer(rank, setup), []
    for turn, table in enumerate(tables):
        plan, beside = plan_with(buffer, table), turn == 1
        for pool, values in zip(pools[6:], slots, strict=True):
            pool[rank.index].copy_(values[rank.index])
        weights = named(own[:3], pools[:3], "weight", "prefetch_buffer")
        scales = named(own[3:], pools[3:6], "scale", "scale_prefetch_buffer")
        events = [
            buffer.prefetch_weight(plan, beside, **weights, **scales),
            buffer.reduce_grad(plan, beside, **named(sums, pools[6:], "grad", "reduce_buffer")),
        ]
        assert [event is not None for event in events] == [beside] * 2
        if beside:
            events[1].wait()
        results.append(on_cpu([[pool[rank.index] for pool in pools], sums]))
    for pool, chunk in zip(pools, chunks, strict=True):
        pool[rank.index].fill_(GAP)
        assert (chunk == GAP).all()
    buffer.destroy()
    return results


@worlds((3,), (1, 3), (), (1, 3), collective=[("threads", 3)])
def test_pools_with_gaps_between_ranks(world):
    setup, ranks = Setup(m=3), world.size
    experts = setup.m * ranks
    whole = [
        *(torch.randn(experts, *shape).bfloat16() for shape in [(32, 200), (5, 7), (2, 3, 2, 4)]),
        *(torch.randint(256, (experts, *shape), dtype=torch.uint8) for shape in [(4, 8), (3,)]),
        torch.randn(experts),
    ]
    gradients = [torch.randn(tensor.shape) for tensor in whole[:3]]
    slots = [torch.randn(ranks, setup.m, *tensor.shape[1:]) for tensor in gradients]
    tables = [torch.randint(-2, experts, (ranks, setup.m)).clamp(min=-1).int() for _ in range(3)]
    results = world.run(use_pools, setup, tables, whole, gradients, slots)
    held = [torch.full((ranks, setup.m, *t.shape[1:]), GAP, dtype=t.dtype) for t in whole]
    for table, by_rank in zip(tables, zip(*results, strict=True), strict=True):
        for pool, tensor in zip(held, whole, strict=True):
            pool[table >= 0] = tensor[table[table >= 0].long()]
        reduced = [
            reference.reduce_gradients(table, *p) for p in zip(gradients, slots, strict=True)
        ]
        gradients, cleared = zip(*reduced, strict=True)
        for rank, (pools, sums) in enumerate(by_rank):
            for got, expected in zip(pools, [*held, *cleared], strict=True):
                assert_identical(got, expected[rank])
            for got, expected in zip(sums, gradients, strict=True):
                assert_identical(got, expected.chunk(ranks)[rank])


def training_step(rank, setup, by_rank):
    """The loss is half the sum of the output's squares."""
    arguments = own_share(rank, by_rank)
    x, ids, weights = (arguments[name] for name in ("x", "ids", "weights"))
    own = [w.contiguous() for w in (*arguments["gate_up"].chunk(2, dim=1), arguments["down"])]
    pools, reduce_pools = ([new_pool(rank, w)[0] for w in own] for _ in range(2))
    buffer = new_buffer(rank, setup)

    rows, row_weights, ends, plan = buffer.dispatch(x, weights, ids)
    buffer.prefetch_weight(plan, **named(own, pools, "weight", "prefetch_buffer"))
    stacks = [torch.cat([w, pool[rank.index]]) for w, pool in zip(own, pools, strict=True)]
    gate, up, down = (stack.requires_grad_().mT for stack in stacks)
    rows.requires_grad_()
    inner = torch.nn.functional.silu(ops.grouped_mm(rows, gate, ends))
    outputs = ops.grouped_mm(inner * ops.grouped_mm(rows, up, ends), down, ends)
    outputs = outputs * row_weights[:, None]
    y, _, _ = buffer.combine(plan, outputs.detach())

    grad_outputs, *_ = buffer.dispatch(y, plan=plan)
    grad_rows, *grad_stacks = torch.autograd.grad(outputs, [rows, *stacks], grad_outputs)
    grad_x, _, _ = buffer.combine(plan, grad_rows)
    local = [grad[: setup.m].contiguous() for grad in grad_stacks]
    for pool, grad in zip(reduce_pools, grad_stacks, strict=True):
        pool[rank.index].copy_(grad[setup.m :])
    buffer.reduce_grad(plan, **named(local, reduce_pools, "grad", "reduce_buffer"))

    results = on_cpu([y, grad_x, torch.cat(local[:2], dim=1), local[2]])
    results.append(on_cpu(evenmoe.experts(**arguments, buffer=buffer)))
    buffer.destroy()
    return results


@worlds((), (3,), (), (3,))
@pytest.mark.parametrize("balance", ["exact", "auto"])
def test_a_training_step_is_that_of_one_device(world, balance):
    setup = Setup(S=24, K=3, m=3, dtype=torch.float32, balance=balance)
    by_rank = problems(setup, routing(setup, world.size, 2.0))
    results = world.run(training_step, setup, by_rank)
    y, grad_x, grad_gate_up, grad_down, fused = map(torch.cat, zip(*results, strict=True))
    tokens = all_tokens(by_rank)
    whole = by_rank[0] | tokens
    assert_close(y, layer_reference.experts(**whole))
    assert_close(fused, layer_reference.experts(**whole))
    expected = layer_reference.experts_gradients(y, **whole)
    for name, got in (("x", grad_x), ("gate_up", grad_gate_up), ("down", grad_down)):
        assert_close(got, expected[name])


def call_badly(rank):
    setup, device = Setup(H=128), rank.device
    buffer = new_buffer(rank, setup)
    x = torch.ones(setup.S, setup.H, dtype=setup.dtype, device=device)
    ids = torch.zeros(setup.S, setup.K, dtype=torch.int32, device=device)
    scales = torch.ones(setup.S, 1, device=device)
    pair = torch.zeros(x.shape, dtype=torch.uint8, device=device).view(E4M3), scales
    w = torch.zeros(setup.m, 4, 4, dtype=torch.bfloat16, device=device)
    pool = w.new_zeros(rank.size, *w.shape)
    good = named([w] * 3, [pool] * 3, "weight", "prefetch_buffer")

    def round_trip():
        rows, _, _, plan = buffer.dispatch(x, None, ids)
        assert (buffer.combine(plan, rows)[0] == setup.K).all()
        return plan

    def prefetch(**changes):
        return lambda: buffer.prefetch_weight(plan, **good | changes)

    plan = round_trip()
    for error, message, call in [
        (ValueError, "prefetch_weight: plan is required", buffer.prefetch_weight),
        (ValueError, "up_prefetch_buffer to be given together", prefetch(up_prefetch_buffer=None)),
        (ValueError, "local_gate_scale to be given together", prefetch(local_up_scale=w)),
        (TypeError, r"slots\[1\] to be bfloat16 like", prefetch(up_prefetch_buffer=pool.half())),
        (ValueError, r"slots\[0\] to have shape \[R=3, B=2", prefetch(gate_prefetch_buffer=w)),
        (ValueError, "contiguous within each rank", prefetch(up_prefetch_buffer=pool.mT)),
        (ValueError, "memory of its own", prefetch(up_prefetch_buffer=w.expand_as(pool))),
        (ValueError, r"parameters\[2\] to be contiguous", prefetch(local_down_weight=w.mT)),
        (ValueError, "local_gate_grad to be given together", lambda: buffer.reduce_grad(plan)),
        (TypeError, "hidden_sh to be bfloat16", lambda: buffer.dispatch(pair[0], plan=plan)),
        (ValueError, "blocks=1", lambda: buffer.dispatch((pair[0], scales[:, :0]), plan=plan)),
    ]:
        with pytest.raises(error, match=message):
            call()

    def disagree():
        buffer.dispatch(pair if rank.index == 1 else x, plan=plan)
        buffer.synchronize()

    plan = round_trip()
    with pytest.raises(ValueError, match="all ranks or none to ask for fp8 rows in dispatch"):
        disagree()
    round_trip()
    buffer.destroy()


@three_ranks
def test_bad_calls_change_nothing(world):
    world.run(call_badly)


def test_local_groups_need_a_slot_for_each_expert():
    def make(team):
        with pytest.raises(ValueError, match=r"slots \(B\) to be at least E / R = 4 .*, got 3"):
            ep.Buffer(4, 8, 2, 4, 1, B=3, group=team, device="cpu", local_groups=True)

    evenmoe.comm.run_threads(make, 1)


def replay_a_step(rank, setup, routings, whole, host_barrier):
    own = [whole.chunk(rank.size)[rank.index].to(rank.device)] * 3
    pools = [new_pool(rank, w)[0] for w in own]
    ids = routings[0][rank.index].to(rank.device)
    codes = torch.full((setup.S, setup.H), rank.index + 1, dtype=torch.uint8, device=rank.device)
    pair = codes.view(E4M3), torch.full((setup.S, 1), rank.index + 1.0, device=rank.device)
    buffer = new_buffer(rank, setup)

    def step():
        (rows, scales), _, _, plan = buffer.dispatch(pair, None, ids)
        buffer.prefetch_weight(plan, **named(own, pools, "weight", "prefetch_buffer"))
        return plan, rows.view(torch.uint8), scales

    step()
    graph, (plan, *results) = captured(rank, host_barrier, step)
    ids.copy_(routings[1][rank.index])
    replay(rank, host_barrier, graph)
    buffer.synchronize()
    row, slots = on_cpu([plan.experts_to_copy[rank.index], pools[2][rank.index]])
    assert (row >= 0).any() == (rank.index > 0)
    assert_identical(slots[row >= 0], whole[row[row >= 0].long()])
    for got, expected in zip(results, step()[1:], strict=True):
        assert_identical(got, expected)
    buffer.destroy()


@worlds(gpu_threads=(3,))
@pytest.mark.usefixtures("_no_collection")
def test_a_graph_replays_fp8_rows_and_the_prefetch(world):
    setup = Setup(S=32, H=128, m=4)
    routings = [routing(setup, world.size, pattern) for pattern in ("local", "rank-0")]
    whole = torch.randn(setup.m * world.size, 16, 32).bfloat16()
    world.run(replay_a_step, setup, routings, whole, HostBarrier(world))
