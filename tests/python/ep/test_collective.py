"""The collective transport against the symmetric one, and what is special to it.

The other test_ep files run on it too, in the worlds whose ids end in "collective".
"""

import dataclasses
import json
import time

import pytest
import torch

import evenmoe
from evenmoe import PeerTimeoutError
from evenmoe._tools.cli import main
from evenmoe.comm import _group_link
from support import assert_identical
from support.ep import (
    each_balance,
    new_buffer,
    on_cpu,
    opened,
    own_share,
    problems,
    routing,
    uneven,
    worlds,
)
from support.ep_backward import step
from support.ep_reference import Setup
from support.ranks import GPUS, World

each_link = worlds(collective=[("threads", 4), ("processes", 3), ("nccl", 3)])


def everything(rank, setup, by_rank, transport):
    arguments = own_share(rank, by_rank)
    x, ids, weights = (arguments[name] for name in ("x", "ids", "weights"))
    with opened(rank, setup, transport=transport) as buffer:
        assert buffer.transport == transport.replace("auto", "symmetric")
        rows, row_weights, ends, plan = buffer.dispatch(x, weights, ids)
        groups, repeats = plan.dup_counts.tolist()
        used = int(ends[-1])
        results = [rows[:used], row_weights[:used], ends, plan.dst, plan.experts_to_copy]
        results += [plan.dup_groups[:groups], plan.dup_loffs[:repeats]]
        results += [evenmoe.experts(**arguments, buffer=buffer)]
        results += step(buffer, arguments, x.flip(1)).values()
        # An old plan, a clone of it, and one that the buffer cannot know.
        for old in (plan, plan.clone(), dataclasses.replace(plan)):
            buffer.plan(ids.flip(0))
            results += buffer.combine(old, rows, row_weights, apply_weights=True)[:2]
            results += [buffer.dispatch(x, plan=old)[0][:used]]
        return on_cpu(results)


def both(rank, setup, by_rank):
    return [everything(rank, setup, by_rank, transport) for transport in ("collective", "auto")]


@each_link
@each_balance
def test_the_transports_agree_bit_for_bit(world, balance):
    setup = Setup(S=40, H=72, K=4, m=3, balance=balance, copy_cost=2)
    ids = routing(setup, world.size, 1.5, uneven(setup, world.size), skipped=0.1)
    for collective, symmetric in world.run(both, setup, problems(setup, ids, bias=torch.float32)):
        for got, expected in zip(collective, symmetric, strict=True):
            assert_identical(got, expected)


def outlive_many_plans(rank, setup, routings):
    x = torch.ones(setup.S, setup.H, dtype=setup.dtype, device=rank.device)
    ids = [own[rank.index].to(rank.device) for own in routings]
    with opened(rank, setup) as buffer:
        plans = [buffer.plan(ids[number % len(ids)]) for number in range(1026)]
        for plan in plans[:4] + plans[-3:]:  # Two are forgotten, and two have their places.
            rows = buffer.dispatch(x, plan=plan)[0]
            assert (buffer.combine(plan, rows)[0] == setup.K).all()


@worlds(collective=[("threads", 2)])
def test_a_plan_outlives_the_memory_of_its_route(world):
    routings = [routing(Setup(), 2, pattern) for pattern in ("local", "next", 1.0)]
    world.run(outlive_many_plans, Setup(), routings)


def quantized(rank, setup, by_rank):
    arguments, results = own_share(rank, by_rank), []
    arguments |= {
        name: evenmoe.quantize(arguments[name], "fp8_block") for name in ("gate_up", "down")
    }
    for transport in ("collective", "symmetric"):
        with opened(rank, setup, transport=transport) as buffer:
            y = evenmoe.experts(**arguments, buffer=buffer, quantize_activations=True)
            results.append(on_cpu(y))
    return results


@worlds(collective=[("threads", 3)])
def test_they_agree_on_quantized_rows_and_replicas(world):
    setup = Setup(S=20, H=256, K=3)
    ids = routing(setup, world.size, 1.5, uneven(setup, world.size))
    for collective, symmetric in world.run(quantized, setup, problems(setup, ids, 128)):
        assert_identical(collective, symmetric)
        assert collective.any(1).all()


def count_traffic(rank, setup, ids):
    batches, post = [], _group_link.HostLink.post

    def counting(link, messages, stream):
        tensors = [(*head, torch.from_dlpack(capsule)) for *head, capsule in messages]
        batches.append([tensor.nbytes for sends, _, _, tensor in tensors if sends])
        return post(link, [(*head, torch.to_dlpack(t)) for *head, t in tensors], stream)

    x = torch.ones(setup.S, setup.H, dtype=setup.dtype)
    with opened(rank, setup) as buffer, pytest.MonkeyPatch.context() as patch:
        plan = buffer.plan(ids[rank.index])
        patch.setattr(_group_link.HostLink, "post", counting)
        buffer.combine(plan, buffer.dispatch(x, plan=plan)[0])
        patch.undo()
    return batches


@worlds(collective=[("processes", 2)])
def test_a_token_crosses_once_and_in_one_message(world):
    setup = Setup(K=4, m=4)
    rows, picks = setup.S * setup.H * 2, setup.S * setup.K * 4
    traffic = world.run(count_traffic, setup, routing(setup, 2, "next"))
    for first, dispatched, second, combined in traffic:
        assert (dispatched, combined) == ([rows + 2 * picks], [rows + picks])  # Labels go one way.
        assert sum(first) == sum(second) < 512  # The ranks compare their calls.


def lose_rank_1(rank):
    patience = 2 if rank.device.type == "cpu" else 8
    x = torch.ones(16, 64, dtype=torch.bfloat16, device=rank.device)
    ids = torch.arange(32, device=rank.device).view(16, 2) % 4
    with opened(rank, Setup()) as patient:  # Loads the kernels, and connects.
        rows, _, _, plan = patient.dispatch(x, None, ids)
        patient.combine(plan, rows)
    buffer = new_buffer(rank, Setup(), timeout=patience)
    rows, _, _, plan = buffer.dispatch(x, None, ids)
    buffer.synchronize()
    if rank.index == 1:
        return time.sleep(1.5 * patience)

    def finish():
        y = buffer.combine(plan, rows)[0]
        assert y.isnan().all()  # Only NCCL gets this far.
        buffer.synchronize()

    for call in (finish, buffer.barrier):
        with pytest.raises(PeerTimeoutError, match=r"on rank 0: rank 1\b"):
            call()
    buffer.destroy()
    return (x + 1).sum().item()


@worlds(collective=[("threads", 2), ("processes", 2), ("nccl", 2)], pooled=False)
def test_a_rank_that_stays_away(world):
    assert world.run_apart(lose_rank_1) == [2048, None]


def capture(rank):
    with opened(rank, Setup()) as buffer:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with torch.cuda.graph(graph, stream=stream):
            torch.ones(1, device=rank.device)
            with pytest.raises(ValueError, match="over NCCL, under graph capture"):
                buffer.barrier()


@pytest.mark.parametrize(
    "world", [World("threads", gpu, 1, transport="collective") for gpu in GPUS[:1]], ids=str
)
@pytest.mark.usefixtures("_no_collection")
def test_capture_is_refused(world):
    world.run(capture)


def test_the_bench_compares_it_with_a_plain_cpu_layer(tmp_path, monkeypatch):
    (folder := tmp_path / "where ranks meet").mkdir()  # A URL would spell its spaces otherwise.
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    path = tmp_path / "ep.json"
    sizes = "--shapes 64,32,8,2 --tokens 40 --ranks 2 --maxvio 2 --seconds 0.001 --balance exact"
    parts = "--parts all_to_all layer --transport collective --rounds 1"
    assert main([*f"bench --suite ep --device cpu {sizes} {parts} --json".split(), str(path)]) == 0
    plain, ours, threaded = json.loads(path.read_text())["results"]
    assert plain["rows"] != ours["rows"] == threaded["rows"] == [80, 80]
    assert ours["speedup"] == pytest.approx(plain["us"] / ours["us"])


def pool_bytes(rank, setup, experts):
    with opened(rank, setup) as buffer:
        before = buffer.memory_bytes
        buffer.reserve([experts.to(rank.device)], gradients=True)
        return buffer.memory_bytes - before


@worlds(collective=[("threads", 2)])
def test_gradients_come_home_through_room_for_one_expert(world):
    experts = torch.empty(8, 2**18, dtype=torch.float32)
    assert world.run(pool_bytes, Setup(m=8), experts) == [2 * experts.nbytes + 2**20] * 2
