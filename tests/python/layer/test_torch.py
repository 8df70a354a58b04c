"""Life inside PyTorch: streams, graphs, compilation, autocast and autograd."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import evenmoe
from evenmoe import ops
from evenmoe._tools import reference
from support import GPT_OSS, assert_close, assert_identical, moved, problem


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layer(logits, kernel="auto", **arguments):
    weights, ids = evenmoe.route(logits, 2)
    y = evenmoe.experts(ids=ids, weights=weights, kernel=kernel, **arguments)
    return y, *ops.align_block_size(ids, 4, 4), *ops.batched_align_block_size(3, 2, ids[0])


def layer_inputs(device, tokens):
    arguments = problem(tokens, activation=GPT_OSS, bias=torch.float32, transposed=True)
    del arguments["ids"], arguments["weights"]
    return moved(arguments | {"logits": torch.randn(tokens, 4)}, device)


def assert_all_identical(got, expected):
    for one, other in zip(got, expected, strict=True):
        assert_identical(one, other)


@pytest.mark.parametrize("tokens", [4, 3000])
def test_a_graph_replays_with_new_ids_after_larger_calls(gpu_target, tokens):
    device, kernel = gpu_target
    static = layer_inputs(device, tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(kernel=kernel, **static)
    layer(kernel=kernel, **layer_inputs(device, 4096))
    canaries = [torch.full((1 << bits,), 7, device=device) for bits in range(6, 22)]
    for _ in range(3):
        static["x"].normal_()
        static["logits"].normal_()
        graph.replay()
        assert_all_identical(results, layer(kernel=kernel, **static))
    assert all((canary == 7).all() for canary in canaries)


def test_work_is_queued_on_the_current_stream(gpu_target):
    device, kernel = gpu_target
    arguments = layer_inputs(device, 300)
    expected = layer(kernel=kernel, **arguments)
    late = {name: torch.zeros_like(arguments[name]) for name in ("x", "logits")}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # Any other stream would read the inputs too early.
        for name, tensor in late.items():
            tensor.copy_(arguments[name])
        results = layer(kernel=kernel, **arguments | late)
    torch.cuda.synchronize()
    assert_all_identical(results, expected)


def test_calls_from_several_threads(device):
    inputs = [layer_inputs(device, tokens) for tokens in (3, 50, 200, 400)]
    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(lambda arguments: layer(**arguments), inputs))
    for got, arguments in zip(results, inputs, strict=True):
        assert_all_identical(got, layer(**arguments))


def test_a_threads_first_call_may_be_a_single_token(device):
    """Its first use of the GPU is then the driver's, which needs a context that it lacks."""
    arguments = moved(problem(1), device)
    expected = evenmoe.experts(**arguments)
    evenmoe.experts(**arguments)  # Leaves memory in PyTorch's cache, so the thread allocates none.
    with ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(lambda: evenmoe.experts(**arguments)).result(), expected)


def test_the_number_of_threads_changes_no_bit():
    arguments, threads = layer_inputs("cpu", 300), torch.get_num_threads()
    expected = layer(**arguments)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_all_identical(layer(**arguments), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_any_number_of_tokens(device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for tokens in (5, 33, 200):
        arguments = layer_inputs(device, tokens)
        for name in ("x", "logits"):
            torch._dynamo.mark_dynamic(arguments[name], 0)
        assert_all_identical(compiled(**arguments), layer(**arguments))
    assert counter.frame_count == 1


def test_the_graph_that_keys_the_compilers_cache_names_the_release():
    counter = CompileCounterWithBackend("eager")
    torch.compile(layer, backend=counter, fullgraph=True)(**layer_inputs("cpu", 4))
    calls = re.findall(r"torch\.ops\.evenmoe\.\w+\.(\w+)", counter.graphs[0].code)
    assert set(calls) == {"v" + evenmoe.__version__.replace(".", "_")}


def test_compiles_with_everything_dynamic(device):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 1):
        arguments = layer_inputs(device, tokens)
        assert_all_identical(compiled(**arguments), layer(**arguments))


def test_compiled_code_fills_a_callers_buffers(device):
    arguments = moved(problem(9), device)
    expected = evenmoe.experts(**arguments), *ops.align_block_size(arguments["ids"], 4, 4)
    buffers = [torch.zeros_like(tensor) for tensor in expected]
    size = evenmoe.plan_experts(**arguments).workspace_bytes
    workspace = torch.empty(size, dtype=torch.uint8, device=device)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def fill(y, *aligned):
        evenmoe.experts(**arguments, out=y, workspace=workspace)
        ops.align_block_size(arguments["ids"], 4, 4, out=aligned)

    fill(*buffers)
    assert_all_identical(buffers, expected)


@pytest.mark.parametrize("tokens", [0, 2, 40])
@pytest.mark.parametrize("option", ["pad_sorted_ids", "cap_length"])
def test_meta_tensors_give_the_real_shapes(option, tokens):
    ids = torch.zeros(tokens, 3, dtype=torch.int64)
    real, meta = (ops.align_block_size(t, 8, 13, **{option: True}) for t in (ids, ids.to("meta")))
    assert [(t.shape, t.dtype) for t in meta] == [(t.shape, t.dtype) for t in real]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_the_operands_of_the_matmuls(device, dtype):
    arguments = problem(20, dtype=torch.float32, bias=torch.float32)
    with torch.autocast(device.type, dtype):
        y = evenmoe.experts(**moved(arguments, device))
        weights, _ = evenmoe.route(torch.randn(3, 4, device=device), 2)
    assert (y.dtype, weights.dtype) == (dtype, torch.float32)
    cast = {name: arguments[name].to(dtype) for name in ("x", "gate_up", "down")}
    assert_close(y, reference.experts(**arguments | cast))


def test_autograd_notices_an_overwritten_buffer():
    arguments = problem()
    loss = (arguments["x"] * torch.ones(1, requires_grad=True)).sum()
    evenmoe.experts(**arguments, out=arguments["x"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    arguments = moved(problem(), device)
    expected = evenmoe.experts(**arguments)
    with torch.inference_mode():
        assert_identical(evenmoe.experts(**arguments, out=torch.empty_like(expected)), expected)
