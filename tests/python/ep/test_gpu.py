"""What only a GPU shows: the largest sizes, graphs, a busy device, and NCCL."""

import pytest
import torch
from torch import distributed

from evenmoe import ep
from support import assert_identical, large
from support import ep_reference as reference
from support.ep import (
    HostBarrier,
    captured,
    check_plans,
    each,
    on_cpu,
    opened,
    plan_with,
    replay,
    routing,
    worlds,
)
from support.ep_reference import Setup
from support.ranks import ACROSS_GPUS, Pool, World


def noise(rank, *shape, dtype, seed=None):
    generator = torch.Generator(rank.device).manual_seed(rank.index if seed is None else seed)
    if dtype == torch.uint8:
        return torch.randint(256, shape, dtype=dtype, device=rank.device, generator=generator)
    return torch.randn(shape, dtype=dtype, device=rank.device, generator=generator)


def carried(tensor, device):
    """Through the host: PyTorch's first copy between two GPUs sets up peer access, which may wait
    for a kernel that waits for this rank."""
    return tensor if tensor.device == device else tensor.cpu().to(device)


def large_round_trip(rank, setup, ids, views):
    x, own = noise(rank, setup.S, setup.H, dtype=setup.dtype), ids[rank.index].to(rank.device)
    with opened(rank, setup) as buffer:
        views[rank.index] = buffer.hidden_nvsh_buffer_view  # Threads can read each other's.
        rows, _, _, plan = buffer.dispatch(x, None, own, zero_copy=True)
        buffer.barrier()
        there, row = reference.decode(plan.dst, setup.S, setup.K, plan.NvS)
        for peer in range(rank.size):
            for k in range(setup.K):
                sent = there[:, k] == peer
                arrived = views[peer][carried(row[sent, k], views[peer].device)]
                assert torch.equal(carried(arrived, rank.device), x[sent])
        for first, count in plan.zero_fill_ranges.tolist():
            assert count == 0 or not rows[first : first + count].any()
        assert plan.cu_seqlens[-1] - plan.zero_fill_ranges[:, 1].sum() == plan.N

        y, _, _ = buffer.combine(plan, rows, zero_copy=True)
        for part in (slice(256), slice(-256, None)):
            terms = x[part, None].float().expand(-1, setup.K, -1)
            assert_identical(y[part], reference.combine(there[part], terms, x.dtype).to(x.dtype))
        # Two roundings, each of at most half a step of bf16.
        assert ((y / setup.K - x).abs() <= x.abs() * (2**-7 + 2**-13)).all()


@each(
    "case",
    {
        "wide": (8, Setup(S=8192, H=7168, K=16, m=14, P=128)),
        "beyond-32-bits": (2, Setup(S=40_000, H=7168, K=8, m=8, P=128)),
    },
)
@large
def test_large_buffers(gpu, case):
    ranks, setup = case
    World("threads", gpu, ranks).run(large_round_trip, setup, routing(setup, ranks), {})


def large_prefetch(rank, setup, shapes, dtype):
    experts = setup.m * rank.size
    table = torch.tensor([[experts - 6, -1, 0, experts - 1]] * rank.size, dtype=torch.int32)
    with opened(rank, setup) as buffer:
        plan = plan_with(buffer, table)
        tensors = [noise(rank, experts + 4, *shape, dtype=dtype) for shape in shapes]
        idle = [tensor[experts + 1].clone() for tensor in tensors]
        buffer.prefetch(plan, tensors)
        for tensor, untouched in zip(tensors, idle, strict=True):
            for slot, expert in enumerate(table[0].tolist()):
                source = untouched if expert < 0 else tensor[expert]
                assert torch.equal(tensor[experts + slot], source)


@each(
    "case",
    {
        "bf16": (52, [(7168, 3072)], torch.bfloat16),
        "mxfp4": (4, [(6144, 1792), (6144, 112), (3584, 1536), (3584, 96)], torch.uint8),
    },
)
@large
def test_large_prefetch(gpu, case):
    m, shapes, dtype = case
    World("threads", gpu, 2).run(large_prefetch, Setup(m=m, B=4), shapes, dtype)


def large_reduce(rank, setup, shape, table):
    f32 = torch.float32
    with opened(rank, setup) as buffer:
        slots = ep.buffer.create_nvl_dist_tensor(
            [setup.slots, *shape], f32, rank.index, rank.size, rank.group, device=rank.device
        ).unflatten(0, (rank.size, setup.slots))
        slots[rank.index] = noise(rank, setup.slots, *shape, dtype=f32)
        gradient = noise(rank, setup.m, *shape, dtype=f32, seed=99)
        expected = gradient.clone()
        buffer.barrier()
        for peer, slot in (table // setup.m == rank.index).nonzero().tolist():
            expected[int(table[peer, slot]) % setup.m] += slots[peer, slot]
        buffer.reduce_gradients(plan_with(buffer, table), [gradient], [slots])
        assert torch.equal(gradient, expected)
        assert slots[rank.index].flatten(1).any(1).tolist() == (table[rank.index] < 0).tolist()


@large
def test_large_reduce(gpu):
    table = torch.randint(-1, 8, (4, 3), dtype=torch.int32)
    World("threads", gpu, 4).run(large_reduce, Setup(m=2, B=3), (7168, 3072), table)


def replay_everything(rank, setup, routings, host_barrier):
    x = noise(rank, setup.S, setup.H, dtype=setup.dtype)
    weights = noise(rank, setup.S, setup.K, dtype=torch.float32)
    parameter = noise(rank, setup.m, 8, 32, dtype=torch.float32)
    ids = routings[0][rank.index].to(rank.device)
    beside = (
        host_barrier.threads is None or rank.size == 1
    )  # Side streams lie outside the partitions.
    with opened(rank, setup) as buffer:
        buffer.reserve([parameter], gradients=True)
        (slot_gradients,) = buffer.replica_gradients([parameter])

        def step():
            rows, row_weights, _, plan, *_ = buffer.dispatch(x, weights, ids, None, None, beside)
            (replicas,) = buffer.push_replicas(plan, [parameter])
            slot_gradients.copy_(replicas)
            gradient = parameter * 2
            buffer.reduce_replica_gradients(plan, [gradient], beside)
            y, gathered, _ = buffer.combine(plan, rows, row_weights, apply_weights=True)
            return plan, rows, y, gathered, gradient

        step()
        graph, (plan, *results) = captured(rank, host_barrier, step)
        plans = []
        for new in routings[1:]:
            ids.copy_(new[rank.index])
            replay(rank, host_barrier, graph)
            buffer.synchronize()
            plans.append(on_cpu(plan))
            for got, expected in zip(results, step()[1:], strict=True):
                assert_identical(got, expected)
        return plans


@worlds(gpu_processes=(2, *ACROSS_GPUS), gpu_threads=(1, 8))
@pytest.mark.usefixtures("_no_collection")
def test_every_operation_replays_with_new_routing(world):
    setup = Setup(S=64, H=256, K=4, m=4)
    routings = [routing(setup, world.size, pattern) for pattern in (0.0, 2.0, "rank-0", "next")]
    results = world.run(replay_everything, setup, routings, HostBarrier(world))
    for ids, plans in zip(routings[1:], zip(*results, strict=True), strict=True):
        check_plans(setup, ids, plans)


def round_trip(rank, buffer, ids):
    x = torch.full((len(ids[0]), 64), rank.index + 1, dtype=torch.bfloat16, device=rank.device)
    rows, _, _, plan = buffer.dispatch(x, None, ids[rank.index].to(rank.device))
    assert torch.equal(buffer.combine(plan, rows)[0], plan.K * x)


def beside_a_long_kernel(rank, setup, ids):
    busy = torch.cuda.Stream()
    with opened(rank, setup) as buffer:
        round_trip(rank, buffer, ids)  # Loading a kernel would wait for the long one.
        with torch.cuda.stream(busy):
            torch.cuda._sleep(3_000_000_000)
        round_trip(rank, buffer, ids)
        buffer.synchronize()
        assert not busy.query()


@worlds(gpu_processes=(2,))
def test_a_busy_gpu_holds_nothing_up(world):
    setup = Setup(S=512, K=4, sms=1024)
    world.run(beside_a_long_kernel, setup, routing(setup, world.size))


def through_nccl(rank, setup, ids):
    total = torch.ones(1, device=rank.device)
    distributed.all_reduce(total)
    buffer = ep.Buffer(setup.S, setup.H, setup.K, setup.m * 2, 2, timeout=10)  # All defaults.
    round_trip(rank, buffer, ids)
    buffer.destroy()
    return distributed.get_backend(), total.item()


def own_nccl_host(rank):
    """NCCL refuses two ranks on one GPU of one host."""
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@pytest.mark.skipif(not distributed.is_nccl_available(), reason="PyTorch has no NCCL")
def test_processes_meet_through_nccl(gpu):
    setup = Setup()
    with Pool(2, "nccl", own_nccl_host) as pool:
        assert pool.run(range(2), gpu, through_nccl, setup, routing(setup, 2)) == [("nccl", 2)] * 2
