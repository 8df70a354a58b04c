"""The shuffles against a list of the rows that they move."""

import json

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from evenmoe import ops
from evenmoe._tools.cli import main
from support import assert_identical, embedded, large, moved

each_padding = pytest.mark.parametrize("padded", [False, True], ids=["packed", "padded"])


def reference(rows, counts, start, end, padded):
    """The rank-major row of each expert-major one, and the totals."""
    ranks, experts = counts.shape
    chunks, row = {}, 0
    for rank, own in enumerate(counts.tolist()):
        row, stop = (rank * rows // ranks, (rank + 1) * rows // ranks) if padded else (row, rows)
        for expert, count in enumerate(own):
            chunks[expert, rank] = range(row, min(row + max(count, 0), stop))
            row = chunks[expert, rank].stop
    taken = [
        [row for rank in range(ranks) for row in chunks[expert, rank]]
        for expert in range(experts)[start:end]
    ]
    order = torch.tensor([row for own in taken for row in own], dtype=torch.int64)
    return order, torch.tensor([*map(len, taken), len(order)], dtype=counts.dtype)


def new_tokens(rows, width, dtype=torch.bfloat16):
    """Random bits, so NaNs with payloads too."""
    count = rows * width * dtype.itemsize
    bits = torch.randint(2 if dtype == torch.bool else 256, (count + 16,), dtype=torch.uint8)
    return bits[:count].view(dtype).view(rows, width)


def as_bytes(tokens):
    copy = torch.empty(tokens.shape, dtype=tokens.dtype).copy_(tokens)
    return copy.view(torch.uint8) if copy.numel() else copy


def check(device, tokens, counts, start=None, end=None, padded=False):
    order, totals = reference(len(tokens), counts, start, end, padded)
    arguments = moved(tokens, device), moved(counts, device), start, end, padded
    source = as_bytes(tokens)
    combined, got_totals = ops.combine_shuffling(*arguments)
    assert (combined.shape, combined.dtype) == (tokens.shape, tokens.dtype)
    assert_identical(got_totals, totals)
    assert torch.equal(as_bytes(combined)[: len(order)], source[order])

    expected = torch.zeros_like(source).index_copy(0, order, source[: len(order)])
    assert torch.equal(as_bytes(ops.split_shuffling(*arguments))[order], expected[order])
    assert torch.equal(as_bytes(ops.split_shuffling(*arguments, init_with_zeros=True)), expected)


@each_padding
@pytest.mark.parametrize("kind", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("start", "end"), [(None, None), (2, 5), (None, 1), (6, None), (3, 3)])
def test_ranges(device, padded, kind, start, end):
    counts = torch.randint(-4, 12, (4, 7), dtype=kind).clamp(min=0)
    check(device, new_tokens(4 * 80, 648), counts, start, end, padded)


@each_padding
@pytest.mark.parametrize(
    ("rows", "width", "ranks", "experts"),
    [(0, 8, 2, 3), (12, 0, 2, 3), (1, 1, 1, 1), (9000, 8, 8, 256), (8400, 3, 2100, 2)],
)
def test_shapes(device, padded, rows, width, ranks, experts):
    check(device, new_tokens(rows, width), torch.randint(4, (ranks, experts)), padded=padded)


@pytest.mark.parametrize("width", [1, 7, 64])
@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.float8_e4m3fn, torch.int16, torch.float32, torch.float64, torch.complex128],
    ids=str,
)
def test_any_element_type(device, dtype, width):
    check(device, new_tokens(200, width, dtype), torch.randint(9, (3, 8)), 1, 7)


@pytest.mark.parametrize("view", [{"offset": 1}, {"offset": 4}, {"padding": 2}], ids=str)
def test_views(device, view):
    tokens = embedded(torch.randn(100, 64).half(), **view)
    check(device, tokens, torch.randint(9, (4, 3)).T)


@each_padding
@pytest.mark.parametrize("kind", [torch.int32, torch.int64], ids=str)
def test_counts_are_not_trusted(device, padded, kind):
    limits = torch.iinfo(kind)
    for _ in range(10):
        choices = torch.tensor([limits.min, -1, 0, 3, 3, 9, 9, 41, limits.max], dtype=kind)
        check(device, new_tokens(60, 8), choices[torch.randint(9, (3, 4))], 1, 4, padded)


@each_padding
def test_gradients(device, padded):
    counts = torch.randint(5, (3, 4))
    order, _ = reference(51, counts, 1, 3, padded)
    tokens, incoming = torch.randn(51, 6, device=device, requires_grad=True), torch.randn(51, 6)
    arguments = tokens, counts.to(device), 1, 3, padded
    (got,) = torch.autograd.grad(ops.combine_shuffling(*arguments)[0], tokens, incoming.to(device))
    assert_identical(got, torch.zeros(51, 6).index_copy(0, order, incoming[: len(order)]))
    (got,) = torch.autograd.grad(ops.split_shuffling(*arguments), tokens, incoming.to(device))
    assert_identical(got, torch.cat([incoming[order], torch.zeros(51 - len(order), 6)]))


def round_trip(tokens, counts):
    combined, totals = ops.combine_shuffling(tokens, counts, 1)
    return ops.split_shuffling(combined, counts, 1, init_with_zeros=True), totals


def test_one_compiled_graph_serves_any_number_of_rows(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(round_trip, fullgraph=True, backend=counter, dynamic=True)
    for rows in (30, 77):
        tokens = torch.randn(rows, 8, device=device, requires_grad=True)
        counts = torch.randint(5, (2, 3), device=device)
        results = []
        for function in (compiled, round_trip):
            out, totals = function(tokens, counts)
            results.append((out, totals, *torch.autograd.grad(out.sum(), tokens)))
        for got, expected in zip(*results, strict=True):
            assert_identical(got, expected)
    assert counter.frame_count == 1


def test_a_graph_replays_with_new_counts(gpu):
    tokens, counts = torch.randn(900, 512, device=gpu), torch.randint(50, (4, 4), device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = round_trip(tokens, counts)
    for _ in range(3):
        counts.random_(50)
        graph.replay()
        for got, expected in zip(results, round_trip(tokens, counts), strict=True):
            assert_identical(got, expected)


@large
def test_offsets_pass_32_bits(gpu):
    tokens = torch.arange(5, dtype=torch.uint8, device=gpu)[:, None].repeat(1, 2**30 + 1)
    combined, _ = ops.combine_shuffling(tokens, torch.tensor([[1, 2], [1, 1]], device=gpu))
    assert combined.amin(1).tolist() == combined.amax(1).tolist() == [0, 3, 1, 2, 4]


@pytest.mark.parametrize("operation", [ops.combine_shuffling, ops.split_shuffling])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"tokens": torch.zeros(8)}, ValueError, r"tokens to have shape \[T, D\], got \[8\]"),
        ({"token_counts": torch.zeros(3).int()}, ValueError, r"token_counts to have shape \[P, E"),
        ({"token_counts": torch.zeros(2, 3)}, TypeError, "token_counts to be int32 or int64"),
        ({"expert_start": -1}, ValueError, "expert_start to be from 0 to 3, got -1"),
        ({"expert_start": 2, "expert_end": 1}, ValueError, "expert_end to be from 2 to 3, got 1"),
        ({"is_padded": True}, ValueError, "tokens to be a multiple of the 2 ranks, got 7"),
    ],
)
def test_errors(device, operation, changes, error, message):
    arguments = {"tokens": torch.zeros(7, 4), "token_counts": torch.ones(2, 3).int()} | changes
    with pytest.raises(error, match=f"{operation.__name__}: expected .*{message}"):
        operation(**moved(arguments, device))


def test_the_benchmark_reports_a_wrong_result(device, tmp_path, monkeypatch):
    path = tmp_path / "shuffle.json"
    options = "--suite shuffle --dtype fp16 --shapes 64,1,4,1 --tokens 50 --ranks 3 --seconds 0.003"
    monkeypatch.setattr(ops, "split_shuffling", lambda rows, _counts: rows.clone())
    assert main(["bench", *options.split(), "--device", device.type, "--json", str(path)]) == 1
    cells = json.loads(path.read_text())["cells"]
    assert [cell["results"]["evenmoe"]["status"] for cell in cells] == ["ok", "wrong"]
