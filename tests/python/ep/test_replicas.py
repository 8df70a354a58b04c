"""Copies of experts: prefetch, the slot pool, and the reduction of gradients. All bit for bit."""

import math

import pytest
import torch

from evenmoe import ep
from support import assert_identical
from support import ep_reference as reference
from support.ep import (
    each,
    each_device,
    each_kind,
    each_world,
    on_cpu,
    opened,
    plan_with,
    routing,
    shared_range,
)
from support.ep_reference import Setup


def table_for(pattern, setup, ranks):
    """An [R, B] experts_to_copy that a planner might never make."""
    shape, experts = (ranks, setup.slots), setup.m * ranks
    rank, slot = torch.arange(ranks)[:, None], torch.arange(setup.slots)
    following, anything = (rank + 1) % ranks * setup.m, torch.randint(experts, shape)
    table = {
        "ring": following + slot % setup.m,
        "holes": torch.where((rank + slot) % 2 == 0, anything, -1),
        "repeats": following + 0 * slot,
        "one-expert": torch.where(slot < 2, experts - 1, -1) + 0 * rank,
        "empty": torch.full(shape, -1),
        "one-way": torch.where(rank % 2 == 1, slot % setup.m, -1),
        "random": torch.randint(-1, experts, shape),
    }[pattern]
    return table.int()


PATTERNS = ["ring", "holes", "repeats", "one-expert", "empty", "one-way", "random"]


def random_bits(shape, dtype):
    size = math.prod(shape) * dtype.itemsize
    bits = torch.randint(2 if dtype == torch.bool else 256, (size,), dtype=torch.uint8)
    return bits.view(dtype).view(shape)


def copy_of(tensor, device):
    """By its bytes, so that any type and any NaN arrive as they are."""
    raw = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return tensor.view(raw).to(device, copy=True).view(tensor.dtype)


def after_prefetch(tensor, row, experts):
    expected = copy_of(tensor, "cpu")
    for slot, expert in enumerate(row.tolist()):
        if expert >= 0:
            expected[experts + slot] = tensor[expert]
    return expected


def prefetch_three(rank, setup, tables, weights, scales):
    results = []
    with opened(rank, setup) as buffer:
        for index, table in enumerate(tables):
            tensors = [copy_of(tensor, rank.device) for tensor in weights + scales]
            names = (f"full_{p}_{k}" for k in ("weight", "scale") for p in ("gate", "up", "down"))
            named, beside = dict(zip(names, tensors, strict=False)), index % 2 == 1
            event = buffer.prefetch_weight(plan_with(buffer, table), beside, **named)
            assert (event is not None) == beside
            if beside:
                event.wait()
            results.append(on_cpu(tensors))
    return results


@each_world
@pytest.mark.parametrize("mxfp4", [False, True], ids=["bf16", "mxfp4"])
def test_prefetch_weight(world, mxfp4):
    setup = Setup(m=2, B=3)
    experts = setup.m * world.size
    dtype, shapes = torch.uint8 if mxfp4 else torch.bfloat16, [(32, 128), (32, 128), (128, 16)]
    weights = [random_bits((experts + 3, *shape), dtype) for shape in shapes]
    scales = [random_bits((experts + 3, 32, 8), torch.float8_e8m0fnu) for _ in shapes] * mxfp4
    tables = [table_for(pattern, setup, world.size) for pattern in PATTERNS]
    for rank, results in enumerate(world.run(prefetch_three, setup, tables, weights, scales)):
        for table, tensors in zip(tables, results, strict=True):
            for got, before in zip(tensors, weights + scales, strict=True):
                assert_identical(got, after_prefetch(before, table[rank], experts))


def awkward_tensors(count):
    shapes = {
        torch.bfloat16: (33, 7),
        torch.float16: (100,),
        torch.float32: (),
        torch.float64: (3, 5),
        torch.int8: (1, 13),
        torch.int16: (2, 3, 2, 5),
        torch.bool: (9,),
        torch.float8_e4m3fn: (129, 130),
        torch.uint8: (300_001,),  # Many trips through one pipeline.
        torch.int32: (0,),
    }
    tensors = [random_bits((count, *shape), dtype) for dtype, shape in shapes.items()]
    return [*tensors, random_bits((count, 24, 40), torch.bfloat16).mT]


def prefetch_any(rank, setup, table, tensors):
    tensors = [copy_of(tensor, rank.device) for tensor in tensors]
    with opened(rank, setup) as buffer:
        buffer.prefetch(plan_with(buffer, table), tensors)
        return [copy_of(tensor, "cpu") for tensor in tensors]


@each_device
def test_prefetch_takes_any_tensors(world):
    setup = Setup(m=2, B=3, sms=1)
    table, tensors = table_for("holes", setup, world.size), awkward_tensors(2 * world.size + 3)
    for rank, results in enumerate(world.run(prefetch_any, setup, table, tensors)):
        for got, before in zip(results, tensors, strict=True):
            assert_identical(got, after_prefetch(before, table[rank], 2 * world.size))


def prefetch_from_owners(rank, setup, ids, weights):
    with opened(rank, setup) as buffer:
        whole = shared_range(rank, setup, weights)
        plan = buffer.plan(ids[rank.index].to(rank.device))  # Also waits for the owners.
        buffer.prefetch(plan, [whole])
        return on_cpu([plan.experts_to_copy[rank.index], whole[len(weights) :]])


@each_kind
def test_prefetch_reads_the_owners_memory(world):
    setup = Setup(S=64, K=4, m=4, B=2)
    weights = torch.randn(4 * world.size, 64, 32).bfloat16()
    results = world.run(prefetch_from_owners, setup, routing(setup, world.size, "rank-0"), weights)
    for row, slots in results[1:]:
        assert row[0] >= 0
        assert_identical(slots[row >= 0], weights[row[row >= 0]])
        assert (slots[row < 0] == 0).all()


def push(rank, setup, tables, tensors):
    own = [copy_of(tensor.chunk(rank.size)[rank.index], rank.device) for tensor in tensors]
    own[0] = torch.nn.Parameter(own[0])
    with opened(rank, setup) as buffer:
        sizes = [buffer.memory_bytes]
        for parameters in (own[:1], own, own[:2], own):
            buffer.reserve(parameters)
            sizes.append(buffer.memory_bytes)
        results = []
        for table in tables:
            slots = buffer.push_replicas(plan_with(buffer, table), own)
            results.append([copy_of(tensor, "cpu") for tensor in slots])
        assert sizes[0] < sizes[1] <= sizes[2] == sizes[3] == sizes[4] == buffer.memory_bytes
    return results


@each_world
def test_owners_push_ordinary_parameters(world):
    setup = Setup(m=2, B=3)
    tensors = awkward_tensors(2 * world.size)
    tables = [table_for(pattern, setup, world.size) for pattern in PATTERNS]
    for rank, results in enumerate(world.run(push, setup, tables, tensors)):
        for table, slots in zip(tables, results, strict=True):
            for got, source in zip(slots, tensors, strict=True):
                assert got.shape == (3, *source.shape[1:])
                for slot in (table[rank] >= 0).nonzero().flatten().tolist():
                    assert_identical(got[slot], source[table[rank, slot]])


GRADIENTS = {
    "two-each": (Setup(m=2, B=3), [(16, 128), (16, 128), (128, 16)]),
    "one-each": (Setup(m=1, B=2), [(5, 7), (1, 1), (3, 4)]),
    "one-pipeline": (Setup(m=2, B=2, sms=1), [(8, 8), (8, 8), (130, 257)]),
}


def uneven_magnitudes(*shape):
    """Values whose sum depends on the order."""
    return torch.randn(shape) * 4.0 ** torch.randint(-4, 5, shape)


def shared_tensor(rank, shape):
    size = ep.buffer.pad_to_granularity(4 * math.prod(shape), device=rank.device) // 4
    flat = ep.buffer.create_nvl_single_owner_tensor(
        [size], torch.float32, rank.size - 1, rank.index, rank.group, device=rank.device
    )
    return flat[: math.prod(shape)].view(shape)


def reduce_three(rank, setup, tables, gradients, slots, shared):
    results = []
    with opened(rank, setup) as buffer:
        if shared:
            pools = [shared_tensor(rank, tensor.shape) for tensor in slots]
        for index, table in enumerate(tables):
            plan, own = plan_with(buffer, table), [copy_of(g, rank.device) for g in gradients]
            if shared:  # No barrier follows: reduce_grad has its own.
                for pool, values in zip(pools, slots, strict=True):
                    pool[rank.index].copy_(values[rank.index])
            else:
                pools = [copy_of(tensor, rank.device) for tensor in slots]
            event = buffer.reduce_grad(plan, index % 2 == 1, *own, *pools)
            assert (event is not None) == (index % 2 == 1)
            buffer.barrier()
            results.append(on_cpu([own, pools]))
            buffer.barrier()
    return results


@each_world
@each("case", GRADIENTS)
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "plain"])
def test_reduce_grad(world, case, shared):
    (setup, shapes), ranks = case, world.size
    gradients = [uneven_magnitudes(setup.m * ranks + setup.slots, *shape) for shape in shapes]
    slots = [uneven_magnitudes(ranks, setup.slots, *shape) for shape in shapes]
    tables = [table_for(pattern, setup, ranks) for pattern in PATTERNS]
    results = world.run(reduce_three, setup, tables, gradients, slots, shared)
    for table, by_rank in zip(tables, zip(*results, strict=True), strict=True):
        for index, (gradient, pool) in enumerate(zip(gradients, slots, strict=True)):
            summed, cleared = reference.reduce_gradients(table, gradient, pool)
            for rank, (got, got_slots) in enumerate(by_rank):
                own, expected = slice(rank * setup.m, (rank + 1) * setup.m), gradient.clone()
                expected[own] = summed[own]
                assert_identical(got[index], expected)
                only_own = pool.index_copy(0, torch.tensor(rank), cleared[rank, None])
                assert_identical(got_slots[index], cleared if shared else only_own)


def reduce_through_pool(rank, setup, tables, gradients, slots):
    own = [copy_of(tensor.chunk(rank.size)[rank.index], rank.device) for tensor in gradients]
    parameters = [tensor.bfloat16() for tensor in own]
    with opened(rank, setup) as buffer:
        buffer.reserve(parameters, gradients=True)
        pools = buffer.replica_gradients(parameters)
        for table in tables:
            assert not any(pool.any() for pool in pools)
            for pool, values in zip(pools, slots, strict=True):
                for slot in (table[rank.index] >= 0).nonzero().flatten().tolist():
                    pool[slot].copy_(values[rank.index, slot])
            buffer.reduce_replica_gradients(plan_with(buffer, table), own)
        return on_cpu(own)


@each_world
def test_gradients_accumulate_through_the_pool(world):
    setup, shapes = Setup(m=2, B=3), [(33, 65), (7,), (), (2, 3, 2, 4)]
    gradients = [uneven_magnitudes(2 * world.size, *shape) for shape in shapes]
    slots = [uneven_magnitudes(world.size, 3, *shape) for shape in shapes]
    tables = [table_for(pattern, setup, world.size) for pattern in PATTERNS]
    results = world.run(reduce_through_pool, setup, tables, gradients, slots)
    for got, expected, pool in zip(zip(*results, strict=True), gradients, slots, strict=True):
        for table in tables:
            expected, _ = reference.reduce_gradients(table, expected, pool)
        assert_identical(torch.cat(got), expected)


def reduce_any(rank, setup, table, gradients, slots):
    own = [copy_of(tensor.chunk(rank.size)[rank.index], rank.device) for tensor in gradients]
    with opened(rank, setup) as buffer:
        plan = plan_with(buffer, table)
        buffer.reduce_gradients(plan, own, [copy_of(tensor, rank.device) for tensor in slots])
        return on_cpu(own)


@each_device
def test_reduce_takes_any_list_of_a_ranks_own_experts(world):
    setup, shapes = Setup(m=2), [(), (5,), (2, 3, 4), (2, 1, 3, 2)] * 3
    gradients = [uneven_magnitudes(2 * world.size, *shape) for shape in shapes]
    slots = [uneven_magnitudes(world.size, 2, *shape) for shape in shapes]
    table = table_for("one-expert", setup, world.size)
    results = world.run(reduce_any, setup, table, gradients, slots)
    for got, before, pool in zip(zip(*results, strict=True), gradients, slots, strict=True):
        assert_identical(torch.cat(got), reference.reduce_gradients(table, before, pool)[0])


def test_retiling_is_a_view_of_the_same_bytes():
    sizes = [ep.prefetch.prefetch_retile_nbytes(size) for size in (0, 1, 16384, 16385)]
    assert sizes == [0, 16384, 16384, 32768]
    scales = torch.randn(3, 64, 128)
    tiled = ep.prefetch.retile_for_prefetch(scales)
    assert (tiled.shape, tiled.dtype) == ((3, 128, 256), torch.uint8)
    assert tiled.data_ptr() == scales.data_ptr()
    with pytest.raises(ValueError, match="multiple of 16384 bytes an expert, got 512"):
        ep.prefetch.retile_for_prefetch(scales[0])
    with pytest.raises(ValueError, match="contiguous"):
        ep.prefetch.retile_for_prefetch(scales.mT)
