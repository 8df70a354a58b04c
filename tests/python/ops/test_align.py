import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evenmoe import ops
from support import Guarded, embedded, moved

FLAGS = ["pad_sorted_ids", "ignore_invalid_experts", "cap_length", "mark_unused"]


def blocks(rows, block):
    return -(-rows // block)


def laid_out(positions, block, length, sentinel, unused):
    """positions[e] lists expert e's; returns the three results as lists."""
    rows, owners = [], []
    for expert, own in enumerate(positions):
        rows += [*own, *[sentinel] * (-len(own) % block)]
        owners += [expert] * blocks(len(own), block)
    tail = [unused] * (blocks(length, block) - len(owners))
    return [rows + [sentinel] * (length - len(rows)), owners + tail, [len(rows)]]


def reference(
    ids,
    block,
    experts,
    expert_map=None,
    pad_sorted_ids=False,
    *,
    ignore_invalid_experts=False,
    cap_length=False,
    mark_unused=False,
    return_scatter_idx=False,
):
    mapping = list(range(experts)) if expert_map is None else expert_map.tolist()
    positions = [[] for _ in range(experts)]
    for position, expert in enumerate(ids.flatten().tolist()):
        if 0 <= expert < experts and not (ignore_invalid_experts and mapping[expert] < 0):
            positions[mapping[expert] if ignore_invalid_experts else expert].append(position)
    length = ids.numel() + experts * (block - 1)
    if pad_sorted_ids:
        length = blocks(length, block) * block
    if cap_length and ids.numel() < experts:
        length = min(length, ids.numel() * block)
    rows, owners, total = laid_out(positions, block, length, ids.numel(), -1 if mark_unused else 0)
    if not ignore_invalid_experts:
        owners = [mapping[owner] if owner >= 0 else -1 for owner in owners]
    if not return_scatter_idx:
        return [rows, owners, total]
    kept = set(itertools.chain(*positions))
    return [rows, owners, total, [[pick if pick in kept else -1] for pick in range(ids.numel())]]


def check_both_forms(device, function, expected):
    """function(out=) must give the expected lists, in new tensors and in a caller's buffers."""
    expected = [torch.tensor(values, dtype=torch.int32) for values in expected]
    expected[3:] = [column.view(-1, 1) for column in expected[3:]]
    buffers = [Guarded(values.shape, torch.int32, device) for values in expected]
    for out in (None, tuple(buffer.tensor for buffer in buffers)):
        for got, values in zip(function(out=out), expected, strict=True):
            torch.testing.assert_close(got.cpu(), values, rtol=0, atol=0)
    assert all(buffer.intact() for buffer in buffers)


def check(device, *arguments, **options):
    placed = [moved(argument, device) for argument in arguments]
    check_both_forms(
        device,
        lambda out: ops.align_block_size(*placed, **options, out=out),
        reference(*arguments, **options),
    )


def test_a_worked_example(device):
    ids = torch.tensor([[2, 0], [2, 3], [2, -1]], device=device)
    sorted_ids, expert_ids, total = ops.align_block_size(ids, 2, 4)
    assert sorted_ids.tolist() == [1, 6, 0, 2, 4, 6, 3, 6, 6, 6]
    assert expert_ids.tolist() == [0, 2, 2, 3, 0]
    assert total.tolist() == [8]


@pytest.mark.parametrize("experts", [1, 256, 513, 5000, 32767])
@pytest.mark.parametrize("picks", [0, 1, 31, 33, 1024, 1025, 4097, 32768, 300_001])
def test_sizes(device, picks, experts):
    ids = torch.randint(-1, experts + 1, (picks,), dtype=torch.int32)
    check(device, ids, 16 if experts < 1000 else 3, experts)


@pytest.mark.parametrize("block", [1, 7, 64, 128, 1000])
def test_block_sizes(device, block):
    check(device, torch.randint(60, (500, 8)), block, 60)


@pytest.mark.parametrize("picks", [100, 70_000])
def test_one_expert_takes_everything_or_none_takes_anything(device, picks):
    for expert in (0, 255, -1, 256, 2**30, 2**32 + 1):
        check(device, torch.full((picks,), expert), 64, 256)


@pytest.mark.parametrize("tokens", [0, 2, 300])
@pytest.mark.parametrize("map_type", [None, torch.int32, torch.int64], ids=str)
def test_every_option(device, tokens, map_type):
    ids = torch.randint(-1, 13, (tokens, 3))
    maps = [[-1, -1, 0, 1, 2, -1, -1, 5, 4, 3, -1, -1], [2, -1, 0, 1, *[-1] * 8]]
    for values, *flags in itertools.product(maps, *[[False, True]] * len(FLAGS)):
        expert_map = map_type and torch.tensor(values, dtype=map_type)
        check(device, ids, 8, 12, expert_map, **dict(zip(FLAGS, flags, strict=True)))


@pytest.mark.parametrize(("tokens", "experts"), [(0, 4), (1, 256), (300, 12), (20_000, 513)])
def test_scatter_idx_names_the_picks_that_are_kept(device, tokens, experts):
    ids = torch.randint(-1, experts + 1, (3, tokens)).T
    expert_map = torch.randint(-experts, experts, (experts,)).clamp(min=-1)
    options = {"return_scatter_idx": True, "cap_length": True}
    check(device, ids, 8, experts, **options)
    check(device, ids.int(), 8, experts, expert_map, ignore_invalid_experts=True, **options)


def test_what_scatter_idx_refuses(device):
    ids = torch.tensor([[1], [0], [1]], dtype=torch.int32, device=device)
    *three, column = ops.align_block_size(ids, 2, 2, return_scatter_idx=True)
    for options, words in [
        ({"expert_map": ids[:2, 0]}, "ignore_invalid_experts to be set for scatter_idx"),
        ({"out": tuple(three)}, "out to hold 4 tensors, got 3"),
        ({"out": (*three, column[:2])}, r"scatter_idx to have shape \[n=3, 1\]"),
        ({"out": (*three, ids)}, "scatter_idx to be memory of its own"),
    ]:
        with pytest.raises(ValueError, match=f"align_block_size: expected {words}"):
            ops.align_block_size(ids, 2, 2, return_scatter_idx=True, **options)


def test_scatter_idx_compiles(device):
    def both_forms(ids):
        first = ops.align_block_size(ids, 2, 4, return_scatter_idx=True)
        out = tuple(map(torch.empty_like, first))
        return first[3], ops.align_block_size(ids + 1, 2, 4, return_scatter_idx=True, out=out)[3]

    compiled = torch.compile(both_forms, fullgraph=True, dynamic=True, backend="aot_eager")
    columns = compiled(torch.tensor([[2, 0], [3, -1]], device=device))
    assert [column.tolist() for column in columns] == [[[0], [1], [2], [-1]], [[0], [1], [-1], [3]]]


def test_strided_inputs(device):
    ids, expert_map = torch.randint(6, (50, 4)), torch.randperm(6)
    check(device, embedded(ids, padding=3, fill=1), 4, 6, embedded(expert_map, step=2, fill=0))
    check(device, ids.T, 4, 6)
    check(device, ids[:, 1], 4, 6)


def test_longer_buffers_are_filled_whole(device):
    ids = torch.tensor([1, 1, 1], device=device)
    out = tuple(Guarded([n], torch.int32, device).tensor for n in (9, 6, 1))
    ops.align_block_size(ids, 2, 2, mark_unused=True, out=out)
    assert [t.tolist() for t in out] == [[0, 1, 2, *[3] * 6], [1, 1, *[-1] * 4], [4]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("experts", "capacity", "block"),
    [(1, 1, 1), (5, 0, 4), (8, 13, 4), (256, 512, 64), (1500, 20, 16), (32767, 3, 2)],
)
def test_batched(device, experts, capacity, block, dtype):
    counts = torch.randint(-2, capacity + 3, (experts,), dtype=dtype)
    positions = [
        range(expert * capacity, expert * capacity + count)
        for expert, count in enumerate(counts.clamp(0, capacity).tolist())
    ]
    length = experts * blocks(capacity, block) * block
    check_both_forms(
        device,
        lambda out: ops.batched_align_block_size(capacity, block, counts.to(device), out=out),
        laid_out(positions, block, length, experts * capacity, -1),
    )


@given(
    sizes=st.tuples(
        st.integers(0, 3000), st.integers(1, 8), st.integers(1, 700), st.integers(1, 70)
    ),
    flags=st.fixed_dictionaries({flag: st.booleans() for flag in FLAGS}),
)
def test_any_sort(device, sizes, flags):
    torch.manual_seed(sum(sizes))
    tokens, top_k, experts, block = sizes
    skewed = (torch.rand(tokens, top_k) ** 3 * (experts + 2)).int() - 1
    check(device, skewed, block, experts, torch.randint(-1, experts, (experts,)), **flags)
