"""The four forms of grouped_mm, forward and backward."""

import itertools

import pytest
import torch

import evenmoe
from evenmoe import ops
from support import assert_close, assert_identical, each_float, each_layout, embedded, moved


def operands(device, counts, depth=40, width=24, dtype=torch.float32, transposed=False, spare=3):
    """a, b, offs and the output's gradient, with NaN wherever they must not be read."""
    rows = sum(counts)
    a, grad = (torch.randn(rows + spare, n).to(dtype) for n in (depth, width))
    b = torch.randn(len(counts), depth, width).to(dtype)
    a[rows:] = grad[rows:] = b[torch.tensor(counts) == 0] = float("nan")
    offs = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    b = b.mT.contiguous().mT if transposed else b
    return [moved(tensor, device) for tensor in (a, b, offs, grad)]


def reference(a, b, offs, grad):
    a, b, grad = (tensor.detach().double() for tensor in (a, b, grad))
    y, grad_a, grad_b = map(torch.zeros_like, (grad, a, b))
    for expert, ends in enumerate(itertools.pairwise([0, *offs.tolist()])):
        rows = slice(*ends)
        y[rows], grad_a[rows] = a[rows] @ b[expert], grad[rows] @ b[expert].T
        grad_b[expert] = a[rows].T @ grad[rows]
    return y, grad_a, grad_b


def both_passes(a, b, offs, grad, function=ops.grouped_mm, **options):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    torch.full([1 << 16], float("nan"), device=a.device)  # Poisons the memory that is reused.
    y = function(a, b, offs=offs, **options)
    return y, *torch.autograd.grad(y, (a, b), grad)


def check(arguments, **options):
    results = both_passes(*arguments, **options)
    for got, expected in zip(results, reference(*arguments), strict=True):
        assert_close(got, expected)
        assert not got[expected == 0].any()
    return results


each_other_form = pytest.mark.parametrize("form", ["2d-2d", "3d-2d", "3d-3d"])


def in_form(form, device, counts, *sizes, by_columns=False, **options):
    """Arguments and results of another form, which are those of sorted rows in other roles."""
    if form == "3d-3d":
        counts, options = [max(counts)] * len(counts), options | {"spare": 0}
    a, b, offs, grad = operands(device, counts, *sizes, **options)
    if by_columns:
        a, grad = a.mT.contiguous().mT, grad.mT.contiguous().mT
    y, grad_a, grad_b = reference(a, b, offs, grad)
    if form == "2d-2d":
        return (a.mT, grad, offs, b), (grad_b, grad_a.mT, y)
    if form == "3d-2d":
        return (b.mT, a.mT, offs, grad.mT), (y.mT, grad_b.mT, grad_a.mT)
    a, grad, y, grad_a = (t.unflatten(0, (len(b), counts[0])) for t in (a, grad, y, grad_a))
    return (a, b, None, grad), (y, grad_a, grad_b)


def check_form(arguments, expected, **options):
    for got, right in zip(both_passes(*arguments, **options), expected, strict=True):
        assert_close(got, right)
        assert not got[right == 0].any()


@each_float
@each_layout
def test_both_passes(target, dtype, transposed):
    arguments = operands(target.device, [3, 0, 170, 0, 21], 136, 72, dtype, transposed)
    settings = ops.MatmulSettings(kernel=target.kernel)
    if dtype == torch.float32 and target.kernel.startswith("hopper"):
        with pytest.raises(evenmoe.InapplicableError):
            both_passes(*arguments, settings=settings)
        return
    _, _, grad_b = check(arguments, settings=settings)
    assert grad_b.stride() == arguments[1].stride()


@each_other_form
@each_layout
@pytest.mark.parametrize("by_columns", [False, True], ids=["by-rows", "by-columns"])
def test_every_kernel_takes_the_other_forms_in_either_layout(target, form, transposed, by_columns):
    layout = {"transposed": transposed, "by_columns": by_columns}
    case = in_form(form, target.device, [3, 0, 170, 0, 21], 136, 72, torch.bfloat16, **layout)
    check_form(*case, settings=ops.MatmulSettings(kernel=target.kernel))


@each_other_form
@each_float
def test_the_other_forms_take_any_sizes(device, form, dtype):
    for widths in [(1, 1), (33, 257), (0, 8), (8, 0)]:
        check_form(*in_form(form, device, [5, 0, 9], *widths, dtype))
    for spare in (0, 4):
        check_form(*in_form(form, device, [0, 0], dtype=dtype, spare=spare))


@each_other_form
def test_the_other_forms_take_any_strides(device, form):
    (a, b, offs, grad), expected = in_form(form, "cpu", [5, 0, 9], dtype=torch.float16)
    for step in (1, 2):
        views = [embedded(tensor, offset=1, padding=3, step=step) for tensor in (a, b, grad)]
        arguments = moved((*views[:2], offs, views[2]), device)
        check_form(arguments, moved(expected, device))


@each_other_form
def test_the_other_forms_stand_in_for_torchs_own(form):
    arguments, _ = in_form(form, "cpu", [16, 8, 24], 64, 32, spare=0)
    ours = both_passes(*arguments, out_dtype=torch.float32)
    for got, expected in zip(ours, both_passes(*arguments, torch._grouped_mm), strict=True):
        assert_close(got, expected)


@each_other_form
@pytest.mark.parametrize("wanted", [0, 1], ids=["a", "b"])
def test_one_gradient_alone_in_the_other_forms(device, form, wanted):
    (*inputs, offs, grad), expected = in_form(form, device, [5, 0, 9])
    inputs[wanted] = inputs[wanted].detach().requires_grad_()
    ops.grouped_mm(*inputs, offs).backward(grad)
    assert_close(inputs[wanted].grad, expected[1 + wanted])


def test_one_tensor_may_have_two_roles(device):
    a, b, offs, _ = operands(device, [5, 9], 24, 24, spare=0)
    check((a, b, offs, a))
    assert_close(ops.grouped_mm(a.mT, a, offs), reference(a, b, offs, a)[2])


def test_a_batch_takes_quantised_weights_and_a_buffer(device):
    (a, b, _, grad), expected = in_form("3d-3d", device, [5, 5], 64, 32, torch.bfloat16)
    packed = evenmoe.quantize(b, "mxfp8", axis=1)
    assert_close(ops.grouped_mm(a, packed), a.double() @ packed.dequantize(torch.float32).double())
    buffer = torch.ones_like(b.requires_grad_(), dtype=torch.float32)
    ops.grouped_mm(a, b, grad_buffer=buffer).backward(grad)
    assert b.grad is None
    assert_close(buffer, 1 + expected[2])


@pytest.mark.parametrize("widths", [(1, 1), (33, 257), (100, 7), (0, 8), (8, 0)], ids=str)
def test_any_widths(device, widths):
    check(operands(device, [5, 0, 9], *widths, torch.bfloat16))


@pytest.mark.parametrize("spare", [0, 4])
def test_no_rows_give_zero_gradients(device, spare):
    check(operands(device, [0, 0], dtype=torch.bfloat16, spare=spare))


def test_any_strides(device):
    a, b, offs, grad = operands("cpu", [5, 0, 9], dtype=torch.float16)
    a, b, grad = (embedded(tensor, offset=1, padding=3, step=2) for tensor in (a, b, grad))
    offs = embedded(offs.long(), step=3, fill=0)
    check([moved(tensor, device) for tensor in (a, b, offs, grad)])
    check([moved(tensor, device) for tensor in (a, b, offs, grad[0, 0].expand_as(grad))])


def test_the_depth_may_be_split(device):
    check(operands(device, [5, 0, 9], 100, 72), settings=ops.MatmulSettings(split_k=3))


def test_grouped_matmul_takes_the_same_form(device):
    arguments = operands(device, [5, 0, 9], dtype=torch.bfloat16)
    expected = both_passes(*arguments)
    for one, other in zip(both_passes(*arguments, ops.grouped_matmul), expected, strict=True):
        assert_identical(one, other)
    a, b, offs, _ = arguments
    assert_identical(ops.grouped_matmul(a, b, offs=offs), expected[0])
    bias = torch.randn(3, 24, device=device)
    y = ops.grouped_matmul(a, b, bias, offs=offs, out=torch.ones_like(expected[0]))
    assert_close(y[:5], a[:5].double() @ b[0].double() + bias[0])
    assert not y[14:].any()


def test_it_stands_in_for_torchs_own(device):
    """As torchtitan calls it: float32 parameters [E, N, K], cast and transposed on the way."""
    x, w = torch.randn(48, 64, device=device), torch.randn(3, 32, 64, device=device)
    offs = torch.tensor([16, 24, 48], dtype=torch.int32, device=device)
    grad = torch.randn(48, 32, device=device).bfloat16()

    def step(function):
        def call(x, w, offs):
            return function(x.bfloat16(), w.bfloat16().transpose(-2, -1), offs=offs)

        return [result.bfloat16() for result in both_passes(x, w, offs, grad, call)]

    for ours, theirs in zip(step(ops.grouped_mm), step(torch._grouped_mm), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("wanted", [0, 1], ids=["a", "b"])
def test_one_gradient_alone(device, wanted):
    *inputs, offs, grad = arguments = operands(device, [5, 0, 9], dtype=torch.bfloat16)
    expected = both_passes(*arguments)[1 + wanted]
    inputs[wanted].requires_grad_()
    ops.grouped_mm(*inputs, offs).backward(grad)
    assert_identical(inputs[wanted].grad, expected)


@each_layout
def test_a_buffer_collects_the_weights_gradient(device, transposed):
    a, b, offs, grad = operands(device, [5, 0, 9], dtype=torch.bfloat16, transposed=transposed)
    buffer = torch.ones_like(b.requires_grad_(), dtype=torch.float32)
    for _ in range(2):
        ops.grouped_mm(a, b, offs, grad_buffer=buffer).backward(grad)
    assert b.grad is None
    assert_close(buffer, 1 + 2 * reference(a, b, offs, grad)[2])


@pytest.mark.parametrize(
    "format", ["mxfp4", "fast", "mxfp8", "fp8", "fp8_block", "fp8_channel", "int8_channel"]
)
def test_quantised_weights_pass_a_gradient_to_the_rows(device, format):
    a, b, offs, grad = operands(device, [5, 0, 9], 160, 136, torch.bfloat16)
    b = evenmoe.quantize(b.nan_to_num(), "mxfp4" if format == "fast" else format, axis=1)
    b = b.with_layout("fast") if format == "fast" else b
    y = ops.grouped_mm(a.requires_grad_(), b, offs)
    y.backward(grad)
    expected = reference(a, b.dequantize(torch.float32), offs, grad)
    assert_close(y, expected[0])
    assert_close(a.grad, expected[1])


def test_autocast(device):
    a, b, offs, grad = operands(device, [5, 0, 9])
    with torch.autocast(device.type, torch.bfloat16):
        y, grad_a, _ = both_passes(a, b, offs, grad.bfloat16())
        assert_identical(ops.grouped_matmul(a, b, offs=offs), y)
    assert (y.dtype, grad_a.dtype) == (torch.bfloat16, torch.float32)
    assert_close(y, reference(a.bfloat16(), b.bfloat16(), offs, grad)[0])


@pytest.mark.parametrize("form", ["3d-2d", "2d-2d"])
def test_there_is_no_double_backward(device, form):
    (a, b, offs, _), _ = in_form(form, device, [5, 9], spare=0)
    y = ops.grouped_mm(a.requires_grad_(), b, offs)
    with pytest.raises(NotImplementedError, match="grouped_mm: evenmoe has no double backward"):
        torch.autograd.grad(y.sum(), a, create_graph=True)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_any_number_of_rows(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(ops.grouped_mm, fullgraph=True, dynamic=True, backend=backend)
    for turn, counts in enumerate([[5, 0, 9], [30, 2, 0]]):
        arguments = operands(device, counts, dtype=torch.bfloat16, transposed=True)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = both_passes(*arguments, compiled)
        for got, expected in zip(results, both_passes(*arguments), strict=True):
            assert_identical(got, expected)


@each_other_form
def test_the_other_forms_compile_for_any_number_of_rows(device, form):
    torch.compiler.reset()
    compiled = torch.compile(ops.grouped_mm, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, counts in enumerate([[5, 0, 9], [30, 2, 0]]):
        arguments, _ = in_form(form, device, counts, dtype=torch.bfloat16, by_columns=True)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = both_passes(*arguments, compiled)
        for got, expected in zip(results, both_passes(*arguments), strict=True):
            assert_identical(got, expected)


def test_a_buffer_and_quantised_weights_compile(device):
    a, b, offs, grad = operands(device, [5, 9], 64, 32, torch.bfloat16)
    packed = evenmoe.quantize(b, "mxfp4", axis=1).with_layout("fast")

    def both(a, b, buffer):
        return ops.grouped_mm(a, b, offs, grad_buffer=buffer) + ops.grouped_mm(a, packed, offs)

    def step(function):
        buffer, rows = torch.ones_like(b, dtype=torch.float32), a.detach().requires_grad_()
        function(rows, b.detach().requires_grad_(), buffer).backward(grad)
        return rows.grad, buffer

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for got, expected in zip(step(compiled), step(both), strict=True):
        assert_identical(got, expected)


@pytest.mark.usefixtures("_no_collection")
def test_a_graph_replays_both_passes_with_new_offsets(gpu):
    arguments = operands(gpu, [5, 20, 9], dtype=torch.bfloat16, spare=0)
    both_passes(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_passes(*arguments)
    for ends in ([0, 3, 30], [34, 34, 34]):
        arguments[2].copy_(torch.tensor(ends))
        graph.replay()
        for got, expected in zip(results, both_passes(*arguments), strict=True):
            assert_identical(got, expected)


@each_other_form
@pytest.mark.usefixtures("_no_collection")
def test_a_graph_replays_the_other_forms(gpu, form):
    arguments, _ = in_form(form, gpu, [5, 20, 9], dtype=torch.bfloat16, spare=0)
    a, _, offs, _ = arguments
    both_passes(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_passes(*arguments)
    for ends in ([0, 3, 30], [34, 34, 34]):
        a.normal_()
        if offs is not None:
            offs.copy_(torch.tensor(ends))
        graph.replay()
        for got, expected in zip(results, both_passes(*arguments), strict=True):
            assert_identical(got, expected)
