"""ops.routing against a reference that is written from its definition."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from evenmoe import ops
from support import assert_identical, each_float, embedded, moved

each_order = pytest.mark.parametrize("sm_first", [False, True], ids=["pick_first", "softmax_first"])
# One rounding to the type, and a few of fp32.
RTOL = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-8 + 1e-5}
ATOL = {torch.float32: 1e-30, torch.float16: 2**-24, torch.bfloat16: 1e-30}


def new_logits(tokens, experts, dtype=torch.float32):
    """Eighths: many tie, and the softmax of those that do not stays apart in every type."""
    return (torch.randint(-24, 25, (tokens, experts)) / 8).to(dtype)


def reference(logits, k, sm_first=False, expt_indx=None, simulated_ep=1, n_rows=None):
    """Each row's weight, each row's slot, and each expert's rows."""
    experts = logits.shape[1]
    kept = experts // simulated_ep
    live = logits[: None if n_rows is None else max(int(n_rows), 0)].double()
    if expt_indx is None:
        ids = live.argsort(dim=1, descending=True, stable=True)[:, :k].sort().values
    else:
        ids = expt_indx[: len(live)].long()
    named = (ids >= 0) & (ids < experts)
    weights = (live.softmax(1) if sm_first else live).gather(1, ids * named)
    if not sm_first:
        weights = weights.masked_fill(~named, -1e300).softmax(1)
    ids = ids.masked_fill(~named | (ids >= kept), kept)
    if simulated_ep > 1:
        order = (ids == kept).int().argsort(dim=1, stable=True)
        ids, weights = ids.gather(1, order), weights.gather(1, order)
    hist = ids.flatten().bincount(minlength=kept + 1)[:kept]
    slots = ids.flatten().argsort(stable=True)[: hist.sum()]
    return weights.flatten()[slots], slots, hist


def assert_table(got, expected, length=None):
    expected = torch.as_tensor(expected, dtype=torch.int32)
    tail = torch.full(((length or len(expected)) - len(expected),), -1, dtype=torch.int32)
    assert_identical(got, torch.cat([expected, tail]))


def check(device, logits, k, **options):
    data, gather, scatter = ops.routing(moved(logits, device), k, **moved(options, device))
    weights, slots, hist = reference(logits, k, **options)
    total, experts = len(logits) * k, len(hist)
    assert (data.num_experts, data.top_k) == (experts, k)
    assert_table(data.hist, hist)
    assert_table(data.token_offs_raw, [0, *hist.cumsum(0).tolist()])
    rows = torch.full((total,), -1).index_put((slots,), torch.arange(len(slots)))
    for row_slot, slot_row in ((gather.src, gather.dst), (scatter.dst, scatter.src)):
        assert_table(row_slot, slots, total)
        assert_table(slot_row, rows)

    length = total if total <= experts else experts - 1 + math.ceil((total - experts + 1) / 16)
    assert list(data.token_offs_pad) == list(data.block_pid_map) == [16, 32, 64, 128]
    for block in data.token_offs_pad:
        tiles = (hist + block - 1) // block
        assert_table(data.token_offs_pad[block], [0, *tiles.cumsum(0).tolist()])
        entries = [(b << 16) + e for e, count in enumerate(tiles.tolist()) for b in range(count)]
        assert_table(data.block_pid_map[block], entries, length)

    assert (data.gate_scal.dtype, data.gate_scal.shape) == (logits.dtype, (total,))
    expected = torch.cat([weights, weights.new_zeros(total - len(weights))])
    limits = {"rtol": RTOL[logits.dtype], "atol": ATOL[logits.dtype]}
    torch.testing.assert_close(data.gate_scal.cpu().double(), expected, **limits)


@each_order
@each_float
@pytest.mark.parametrize(
    ("tokens", "experts", "k"),
    [(0, 8, 2), (1, 1, 1), (1, 256, 8), (371, 128, 4), (33, 70, 70), (255, 1500, 8), (5000, 3, 2)],
)
def test_tables(device, dtype, sm_first, tokens, experts, k):
    check(device, new_logits(tokens, experts, dtype), k, sm_first=sm_first)


@each_order
@pytest.mark.parametrize(("tokens", "experts", "k"), [(9, 32767, 3), (3, 256, 256), (40000, 8, 2)])
def test_extreme_shapes(device, sm_first, tokens, experts, k):
    check(device, new_logits(tokens, experts), k, sm_first=sm_first)


def given_picks(tokens, experts, k, dtype=torch.int32):
    return torch.rand(tokens, experts).argsort(1)[:, :k].to(dtype)


@each_order
@pytest.mark.parametrize("given", [None, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("simulated_ep", [1, 4, 96])
@pytest.mark.parametrize("k", [4, 40])
def test_given_picks_shards_and_dead_tokens(device, sm_first, given, simulated_ep, k):
    logits = new_logits(70, 96, torch.bfloat16)
    logits[61:] = math.nan
    picks = given and embedded(given_picks(70, 96, k, given), padding=3, fill=0)
    options = {"sm_first": sm_first, "expt_indx": picks, "simulated_ep": simulated_ep}
    check(device, embedded(logits, offset=1, step=2), k, n_rows=torch.tensor([61]), **options)


@pytest.mark.parametrize(
    "n_rows", [-3, 0, 4, 2**40, torch.tensor(5, dtype=torch.int32)], ids=lambda n: str(int(n))
)
def test_any_n_rows(device, n_rows):
    check(device, new_logits(9, 8), 2, n_rows=n_rows)


@each_order
@pytest.mark.parametrize("simulated_ep", [1, 2])
def test_given_ids_that_name_no_expert_are_dead(device, sm_first, simulated_ep):
    picks = torch.tensor([[3, -1, 0], [8, 2**32 + 1, -7], [7, 1, 2**31]])
    options = {"sm_first": sm_first, "simulated_ep": simulated_ep}
    check(device, new_logits(3, 8), 3, expt_indx=picks, **options)


def test_a_softmax_over_the_picks_ignores_the_other_logits(device):
    logits = torch.tensor([[math.nan, -300.0, math.inf, -301.0]])
    check(device, logits, 2, expt_indx=torch.tensor([[3, 1]]))


def experts_picked(device, logits, k, **options):
    return ops.routing(logits.to(device), k, **options).routing.hist.nonzero().flatten().tolist()


def test_ranking(device):
    assert experts_picked(device, torch.tensor([[-0.0, 0.0, -0.0, 0.0, -1.0]]), 3) == [0, 1, 3]
    assert experts_picked(device, torch.tensor([[1.0, math.inf, math.nan]]), 1) == [2]
    assert experts_picked(device, torch.full((1, 40), -math.inf), 2) == [0, 1]


def test_softmax_first_ranks_the_rounded_scores(device):
    logits = torch.tensor([[0, 2**-12]], dtype=torch.bfloat16)
    assert experts_picked(device, logits, 1) == [1]
    assert experts_picked(device, logits, 1, sm_first=True) == [0]


@each_order
@each_float
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("simulated_ep", [1, 4])
def test_gradient(device, dtype, sm_first, given, simulated_ep):
    logits = new_logits(50, 72, dtype)
    logits[45:] = math.nan
    picks = given_picks(50, 72, 5) if given else None
    options = {"sm_first": sm_first, "expt_indx": picks, "simulated_ep": simulated_ep, "n_rows": 45}
    exact = logits.double().requires_grad_()
    weights = reference(exact, 5, **options)[0]
    incoming = torch.randn(250).to(dtype)
    incoming[len(weights) :] = math.nan
    (expected,) = torch.autograd.grad(weights, exact, incoming[: len(weights)].double())

    leaf = logits.to(device).requires_grad_()
    ops.routing(leaf, 5, **moved(options, device)).routing.gate_scal.backward(incoming.to(device))
    assert leaf.grad.dtype == dtype
    torch.testing.assert_close(leaf.grad.cpu().double(), expected, rtol=RTOL[dtype], atol=1e-6)


def flattened(logits, n_rows):
    data, gather, scatter = ops.routing(logits, 2, simulated_ep=2, n_rows=n_rows)
    tables = *data.token_offs_pad.values(), *data.block_pid_map.values()
    return *data[:3], *tables, *gather, *scatter


def test_one_compiled_graph_serves_any_number_of_tokens(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(flattened, fullgraph=True, backend=counter)
    for tokens in (30, 3, 200):
        logits = new_logits(tokens, 16).to(device).requires_grad_()
        torch._dynamo.mark_dynamic(logits, 0)
        n_rows = torch.tensor(tokens - 1, device=device)
        results = []
        for function in (compiled, flattened):
            outputs = function(logits, n_rows)
            results.append((*outputs, *torch.autograd.grad(outputs[0].sum(), logits)))
        for got, expected in zip(*results, strict=True):
            assert_identical(got, expected)
    assert counter.frame_count == 1


@pytest.mark.parametrize("tokens", [0, 3, 4, 5, 12, 13, 100])
def test_meta_tensors_give_the_real_shapes(tokens):
    real, meta = (flattened(new_logits(tokens, 16).to(where), None) for where in ("cpu", "meta"))
    assert [(t.shape, t.dtype) for t in meta] == [(t.shape, t.dtype) for t in real]


def test_a_graph_replays_with_new_logits_and_n_rows(gpu):
    logits, n_rows = torch.randn(3000, 16, device=gpu), torch.tensor(3000, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = flattened(logits, n_rows)
    for count in (3000, 17):
        logits.normal_()
        n_rows.fill_(count)
        graph.replay()
        for got, expected in zip(results, flattened(logits, n_rows), strict=True):
            assert_identical(got, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": torch.zeros(8)}, ValueError, r"logits to have shape \[T, E\], got \[8\]"),
        ({"logits": torch.zeros(3, 8).double()}, TypeError, "logits to be float32.*got float64"),
        ({"logits": torch.zeros(1, 32768)}, ValueError, "experts in logits.*32767, got 32768"),
        ({"k": 9}, ValueError, "k to be from 1 to 8, got 9"),
        ({"k": 2.0}, TypeError, "k to be of type int, got float"),
        ({"simulated_ep": 3}, ValueError, "simulated_ep to divide the 8 experts, got 3"),
        ({"simulated_ep": 0}, ValueError, "simulated_ep to divide the 8 experts, got 0"),
        ({"expt_indx": torch.zeros(3, 2)}, TypeError, "expt_indx to be int32 or int64"),
        (
            {"expt_indx": torch.zeros(3, 1).int()},
            ValueError,
            r"expt_indx.*\[T=3, k=2\], got \[3, 1",
        ),
        ({"expt_indx": [[0, 1]] * 3}, TypeError, "expt_indx to be of type Tensor, got list"),
        ({"n_rows": torch.zeros(1)}, TypeError, "n_rows to be int32 or int64, got float32"),
        ({"n_rows": torch.zeros(2).int()}, ValueError, "n_rows to have one element"),
    ],
)
def test_errors(device, changes, error, message):
    with pytest.raises(error, match=f"routing: expected .*{message}"):
        ops.routing(**moved({"logits": torch.zeros(3, 8), "k": 2} | changes, device))
