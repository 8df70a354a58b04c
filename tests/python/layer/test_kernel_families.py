"""Launches every CUDA kernel at a tiny size and checks its result, for compute-sanitizer.

So that the tools see each fault, tensors are allocated at their exact sizes and left unpoisoned,
only results that are specified are read back, and the references run on the CPU. The tools run one
kernel at a time, so no kernel here waits for another of its own process.
"""

import pytest
import torch

import evenmoe
from evenmoe import Activation, comm, ops
from evenmoe._experts.routed import Router
from evenmoe._tools import reference
from evenmoe._torch import devices
from layer import test_routed
from ops import test_align, test_grouped_mm, test_route, test_routing, test_shuffle, test_swiglu
from quant import test_quantize
from support import (
    FLOATS,
    Target,
    assert_close,
    assert_identical,
    each_float,
    each_layout,
    fp8,
    ids_with_counts,
    lora,
    moved,
    problem,
)
from support.backward import (
    DIFFERENTIABLE,
    PARAMETERS,
    assert_gradients_close,
    expected_gradients,
    random_gradient,
)
from support.ep import (
    CPU,
    layer_reference,
    on_cpu,
    opened,
    own_share,
    plan_with,
    problems,
    routing,
    worlds,
)
from support.ep_backward import check_gradients, step
from support.ep_reference import Setup
from support.matmul import Problem, mismatch
from support.quantized import (
    FOUR_BIT,
    dequantized,
    each_format,
    plain_quantize,
    plain_values,
    quantized_problem,
)

# A group of several tiles, an idle expert and skipped picks; then few enough to need no sort.
MANY, FEW = [170, 0, 3, 9], [2, 0, 3, 1]


def ragged_ids(counts):
    """For three experts."""
    return ids_with_counts(counts).view(-1, 2)


def check_both_passes(device, arguments, kernel="auto"):
    placed, grad = moved(arguments, device) | {"kernel": kernel}, random_gradient(arguments)
    assert_close(evenmoe.experts(**placed), reference.experts(**arguments))
    got = step(None, placed, grad.to(device))
    assert_gradients_close(got, expected_gradients(grad, arguments), grad.dtype)


@each_layout
@each_float
def test_plain_experts(target, dtype, transposed):
    if dtype == torch.float32 and target.kernel.startswith("hopper"):
        pytest.skip("not a case for the Hopper kernels")
    options = {"dtype": dtype, "bias": dtype, "transposed": transposed}
    options["activation"] = Activation(interleaved=transposed)
    for counts in (MANY, FEW):
        arguments = problem(0, 136, 72, 3, ids=ragged_ids(counts), **options)
        check_both_passes(target.device, arguments, target.kernel)


def test_a_pipeline_that_wraps_round(target):
    """More steps of depth than any kernel has stages."""
    arguments = problem(0, 712, 8, 1, ids=ids_with_counts([330]), dtype=torch.float16)
    check_both_passes(target.device, arguments, target.kernel)


@each_float
def test_odd_widths_and_many_picks(device, dtype):
    for hidden in (33, 40):
        check_both_passes(device, problem(9, hidden, 17, 3, 9, dtype=dtype, bias=dtype))


def test_gradients_added_to_buffers(target):
    arguments = problem(0, 72, 40, 3, ids=ragged_ids(MANY), bias=torch.bfloat16)
    grad = random_gradient(arguments)
    sums = moved({name: torch.zeros(arguments[name].shape) for name in PARAMETERS}, target.device)
    options = {"kernel": target.kernel, "grad_buffers": list(sums.values())}
    got = step(None, moved(arguments, target.device), grad.to(target.device), **options)
    assert_gradients_close(got | sums, expected_gradients(grad, arguments), grad.dtype)


@pytest.mark.parametrize(
    ("storage", "rounded"),
    [("fast", False), ("fp8_block", False), ("fp8_block", True)],
    ids=["mxfp4", "fp8", "fp8-rounded"],
)
def test_quantized_experts(target, storage, rounded):
    for counts in (MANY, FEW):
        arguments = quantized_problem(storage, 0, 192, 128, 3, ids=ragged_ids(counts))
        arguments["quantize_activations"] = rounded
        y = evenmoe.experts(**moved(arguments, target.device), kernel=target.kernel)
        deviation = reference.deviation(y, reference.experts(**dequantized(arguments)))
        assert deviation.within(reference.tolerance(y.dtype, rounded))


@pytest.mark.parametrize(
    ("storage", "rounded"),
    [("plain", False), ("fast", False), ("fp8_block", False), ("fp8_block", True)],
    ids=["bf16", "mxfp4", "fp8", "fp8-rounded"],
)
@pytest.mark.parametrize("tokens", [1, 200], ids=["one_token", "sorted_input"])
def test_paths_that_only_auto_takes(device, storage, rounded, tokens):
    ids = torch.tensor([[1, -1, 0]] * tokens)
    arguments = quantized_problem(storage, 0, 64, 2112, 2, ids=ids, bias=torch.float32)
    arguments["quantize_activations"] = rounded
    y = evenmoe.experts(**moved(arguments, device))
    deviation = reference.deviation(y, reference.experts(**dequantized(arguments)))
    assert deviation.within(reference.tolerance(y.dtype, rounded))


@pytest.mark.parametrize(
    ("storage", "tuned"),
    [(name, False) for name in ("fast", "mxfp8", "fp8_block", "fp8_row")]
    + [(name, True) for name in ("fast", "int4_g32-zeros-fast", "fp8_block", "int8_channel")],
)
def test_gradients_through_quantized_weights(device, storage, tuned):
    sizes, counts = ((192, 128), MANY) if tuned else ((66, 34), FEW)
    arguments = quantized_problem(storage, 0, *sizes, 3, ids=ragged_ids(counts))
    grad, names = random_gradient(arguments), ("x", "weights")
    got = step(None, moved(arguments, device), grad.to(device), names)
    expected = reference.experts_gradients(grad, **dequantized(arguments), parameters=False)
    assert_gradients_close(got, expected, grad.dtype)


@pytest.mark.parametrize("ranks", [(16, 8), (3, 5)], ids=["fused", "apart"])
def test_adapters(target, ranks):
    arguments = lora.adapted(problem(0, 136, 72, 3, ids=ragged_ids(MANY)), ranks)
    grad, device = random_gradient(arguments), target.device
    placed = moved(arguments, device) | {"kernel": target.kernel}
    got = lora.results(evenmoe.experts, placed, grad.to(device))
    lora.assert_adapted(got, arguments, grad, fused=device.type == "cuda")


def test_adapters_beside_fp8_rows(target):
    arguments = lora.adapted(
        quantized_problem("fp8_block", 0, 192, 128, 3, ids=ragged_ids(MANY)), (16, 8)
    )
    arguments["quantize_activations"] = True
    placed = lora.paired(moved(arguments, target.device))
    y = evenmoe.experts(**placed, kernel=target.kernel).cpu()
    expected = lora.expected_results(arguments, torch.zeros_like(y))["y"]
    assert reference.deviation(y, expected).within(reference.REQUANTIZED_TOLERANCE)


@pytest.mark.parametrize("inner", [128, 72], ids=["fused", "apart"])
def test_fp8_training(device, inner):
    arguments = problem(0, 144, inner, 3, ids=ragged_ids(MANY))
    grad = random_gradient(arguments)
    placed = moved(arguments, device) | fp8.FP8
    expected = fp8.expected_results(arguments, grad)
    for _ in range(3):  # With temporary copies of the weights, new ones, and kept ones.
        got = lora.results(evenmoe.experts, placed, grad.to(device), DIFFERENTIABLE)
        fp8.assert_follows_recipe(got, expected, grad.dtype)


def check_matmul(device, case, settings=None, moves=False):
    y = ops.grouped_matmul(**moved(case.arguments(moves, moves), device), settings=settings)
    expected, _ = case.expected(case.kind, moves, settings.split_k if settings else 1)
    assert mismatch(case.live_rows(moved(y, CPU), moves), expected, case.kind) is None


@each_float
@pytest.mark.parametrize("block_m", [16, 32, 64, 128])
def test_the_general_matmul(device, dtype, block_m):
    case = Problem(CPU, 20, 40, 72, x=dtype)
    check_matmul(device, case, ops.MatmulSettings(block_m=block_m), moves=True)


def test_a_queue_of_tiles_that_wraps_round(gpu_target):
    """Two SMs take all the tiles."""
    case = Problem(CPU, 30, 520, 72, x=torch.bfloat16, experts=12)
    idle = devices.info(gpu_target.device).processors - 2
    settings = ops.MatmulSettings(idle_sms=idle, kernel=gpu_target.kernel)
    check_matmul(gpu_target.device, case, settings, moves=True)


@pytest.mark.parametrize("mode", ["plain", "batched", "ragged"])
@pytest.mark.parametrize("x", [torch.float16, torch.float8_e5m2, "mxfp8"], ids=str)
def test_modes_splits_and_narrow_outputs(device, mode, x):
    case = Problem(CPU, 9, 40, 70, mode, x, "mxfp4" if x == "mxfp8" else None)
    check_matmul(device, case)
    check_matmul(device, case, ops.MatmulSettings(split_k=2), moves=mode != "batched")


def test_sorted_rows_with_offsets(device):
    arguments = test_grouped_mm.operands(CPU, [3, 0, 21], dtype=torch.bfloat16)
    a, b, offs, grad = moved(tuple(arguments), device)
    y = ops.grouped_mm(a.requires_grad_(), b.requires_grad_(), offs)
    results = y, *torch.autograd.grad(y, (a, b), grad)
    for got, expected in zip(results, test_grouped_mm.reference(*arguments), strict=True):
        assert_close(got, expected)


def test_a_token_that_its_kernel_routes(device):
    logits = test_routed.random_logits(1, 40)
    assert test_routed.check(Target(device, "auto"), logits, Router(3, "softmax", True)).any()


@pytest.mark.parametrize("experts", [40, 2100], ids=["keys_kept", "keys_recomputed"])
def test_the_router(device, experts):
    logits, grad = torch.randn(5, experts), torch.randn(5, 3)
    test_route.check(device, logits, 3)
    test_route.check(device, logits, 3, scoring="sigmoid", bias=logits[0], groups=4, top_groups=2)
    placed, exact = moved(logits, device).requires_grad_(), logits.double().requires_grad_()
    (got,) = torch.autograd.grad(evenmoe.route(placed, 3)[0], placed, grad.to(device))
    assert_close(got, *torch.autograd.grad(exact.topk(3).values.softmax(1), exact, grad.double()))


@pytest.mark.parametrize("sm_first", [False, True])
@pytest.mark.parametrize("experts", [40, 2100], ids=["keys_kept", "keys_recomputed"])
def test_routing_tables(device, experts, sm_first):
    logits, grad = test_routing.new_logits(9, experts), torch.randn(27)
    test_routing.check(device, logits, 3, sm_first=sm_first, simulated_ep=2, n_rows=torch.tensor(7))
    placed, exact = moved(logits, device).requires_grad_(), logits.double().requires_grad_()
    weights = ops.routing(placed, 3, sm_first).routing.gate_scal
    (got,) = torch.autograd.grad(weights, placed, grad.to(device))
    weights = test_routing.reference(exact, 3, sm_first)[0]
    assert_close(got, *torch.autograd.grad(weights, exact, grad.double()))


@pytest.mark.parametrize(("picks", "experts"), [(50, 7), (4200, 520)], ids=["block", "grid"])
def test_the_sort(device, picks, experts):
    ids = torch.randint(-1, experts + 1, (picks,))
    got = ops.align_block_size(ids.to(device), 4, experts)
    assert [table.tolist() for table in got] == test_align.reference(ids, 4, experts)


def test_a_batch_of_counts(device):
    got = ops.batched_align_block_size(4, 2, torch.tensor([3, 0, 1]).to(device))
    expected = test_align.laid_out([[0, 1, 2], [], [8]], 2, 12, 12, -1)
    assert [table.tolist() for table in got] == expected


@each_format
@pytest.mark.parametrize("shape", [(2, 32, 64), (2, 130, 134)], ids=["whole", "ragged"])
def test_formats(device, format, shape):
    for dtype in FLOATS:
        w = torch.randn(shape).to(dtype)
        q = evenmoe.quantize(w.to(device), format)
        q = q.with_layout("fast") if format in FOUR_BIT else q
        test_quantize.assert_parts(q, *plain_quantize(w, format))
        assert_identical(q.dequantize(dtype), plain_values(q).float().to(dtype))


@test_swiglu.each_type
@pytest.mark.parametrize("width", [10, 64])
def test_swiglu_and_its_gradient(device, dtype, width):
    a, alpha = torch.randn(5, width).to(dtype), test_swiglu.ALPHA
    exact, largest = a.double().requires_grad_(), torch.zeros(1).to(device)
    expected = test_swiglu.reference(exact)
    got = ops.swiglu(a.to(device), alpha, actual_scale=largest)
    test_swiglu.assert_rounded(got, expected.detach(), dtype)
    if dtype in FLOATS:
        leaf, grad = a.to(device).requires_grad_(), torch.randn(expected.shape).to(dtype)
        (got,) = torch.autograd.grad(ops.swiglu(leaf, alpha), leaf, grad.to(device))
        test_swiglu.assert_rounded(got, *torch.autograd.grad(expected, exact, grad.double()), dtype)


@pytest.mark.parametrize("row_bytes", [48, 24, 12, 6, 3])
def test_shuffles(device, row_bytes):
    counts = torch.tensor([[3, 0, 4], [1, 5, 0]])
    test_shuffle.check(device, test_shuffle.new_tokens(13, row_bytes, torch.uint8), counts)


def run_layer(rank, setup, by_rank, grads):
    arguments = own_share(rank, by_rank)
    with opened(rank, setup) as buffer:
        y = evenmoe.experts(**arguments, buffer=buffer)
        got = step(buffer, arguments, grads[rank.index].to(rank.device))
        plan = buffer.plan(arguments["ids"])
        places = {name: on_cpu(getattr(plan, name)) for name in ("dst", "tokens", "K", "NvS")}
        return on_cpu(y), moved(got, CPU), places


# The collective transport waits on the host, and processes have a context each.
@worlds(
    (), (1, 2), (2,), (1,), collective=[("threads", 1), ("threads", 2)], overlapped=[("threads", 1)]
)
def test_the_layer_across_ranks(world):
    wide = 1088 if world.overlap == "always" else 64  # For several slabs.
    for dtype, hidden in ((torch.bfloat16, wide), (torch.float16, 72), (torch.float32, 33)):
        setup = Setup(S=12, H=hidden, K=3, dtype=dtype)
        ids = routing(setup, world.size, "rank-0", skipped=0.1)
        by_rank = problems(setup, ids, bias=torch.float32)
        grads = [random_gradient(arguments) for arguments in by_rank]
        outputs, gradients, plans = zip(*world.run(run_layer, setup, by_rank, grads), strict=True)
        for arguments, y, plan in zip(by_rank, outputs, plans, strict=True):
            assert_close(y, layer_reference(arguments, plan))
        check_gradients(by_rank, grads, gradients, plans)


def run_decoding(rank, setup, by_rank, transport):
    with opened(rank, setup, transport=transport) as buffer:
        return on_cpu(evenmoe.experts(**own_share(rank, by_rank), buffer=buffer))


@worlds((), (1,), (2,), (1,))
@pytest.mark.parametrize("transport", ["symmetric", "fixed"])
def test_the_latency_path(world, transport):
    for dtype, hidden in ((torch.bfloat16, 64), (torch.float16, 72), (torch.float32, 33)):
        setup = Setup(S=12, H=hidden, K=3, dtype=dtype, balance="off")
        by_rank = problems(setup, routing(setup, world.size, skipped=0.1))
        expected = world.run(run_decoding, setup, by_rank, "collective")
        for y, right in zip(
            world.run(run_decoding, setup, by_rank, transport), expected, strict=True
        ):
            assert_identical(y, right)


def run_exchange(rank, setup, ids):
    x, weights = torch.randint(-8, 9, (setup.S, setup.H)).to(setup.dtype), torch.rand(ids.shape)
    experts, table = torch.randn(setup.m, 3, setup.H), torch.tensor([[1, -1]], dtype=torch.int32)
    with opened(rank, setup) as buffer:
        rows, row_weights, _, plan = buffer.dispatch(*moved((x, weights, ids), rank.device))
        y, gathered, _ = buffer.combine(plan, rows, row_weights)
        assert torch.equal(y.cpu(), setup.K * x)
        assert_identical(gathered, weights)

        plan, own = plan_with(buffer, table), moved(experts, rank.device)
        buffer.reserve([own], gradients=True)
        (replicas,), (slots,) = buffer.push_replicas(plan, [own]), buffer.replica_gradients([own])
        slots[0].copy_(replicas[0])
        buffer.reduce_replica_gradients(plan, [own])
        assert_identical(own, torch.stack([experts[0], 2 * experts[1]]))
        assert not slots.cpu().any()


@worlds((), (1,), (), (1,), collective=[("threads", 1)])
@pytest.mark.parametrize("hidden", [33, 2600], ids=["plain_loads", "bulk_copies"])
def test_rows_and_replicas(world, hidden):
    setup = Setup(S=40, H=hidden, K=2, sms=1)
    world.run(run_exchange, setup, *routing(setup, 1))


def run_reductions(rank):
    communicator = comm.Communicator(rank.group, device=rank.device)
    for dtype in (*FLOATS, torch.int32, torch.int64, torch.uint8):
        terms = torch.arange(600).view(2, 300).remainder(97).to(dtype)
        own = moved(terms[rank.index].clone(), rank.device)
        communicator.post(comm.Collective("allreduce", range(2), op="sum"), own, own).wait()
        assert_identical(own, terms[0] + terms[1])


@worlds((), (2,), (), (2,))
def test_reductions(world):
    world.run(run_reductions)
