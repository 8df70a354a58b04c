"""The operations around the matmuls on drawn problems, in poisoned and guarded memory."""

import torch

from evenmoe import ops
from ops import test_align, test_backward_route, test_route, test_routing, test_shuffle, test_swiglu
from quant import test_quantize
from support import FLOATS, moved
from support.matmul import FP8
from support.properties import INTEGERS, Draws, drawn, watched
from support.quantized import FORMATS, FOUR_BIT, MX


@drawn
def test_the_router_and_its_gradient(device, data):
    draw = Draws(data)
    groups = draw.choice("groups", 1, 1, 2, 3, 8)
    size, top_groups = draw.size("group size", 1, 330), draw.number("top_groups", 1, groups)
    top_k, dtype = draw.size("top_k", 1, min(top_groups * size, 40)), draw.choice("dtype", *FLOATS)
    logits = torch.randn(draw.size("tokens", 9, 130), groups * size).to(dtype)
    bias = draw.choice("bias", None, *FLOATS)
    options = {
        "scoring": draw.choice("scoring", "softmax", "sigmoid", "sqrtsoftplus"),
        "renormalize": draw.flag("renormalize"),
        "bias": draw.view("bias", bias and (torch.randn(groups * size) / 4).to(bias)),
        "groups": groups,
        "top_groups": top_groups,
        "scale": draw.choice("scale", 1.0, 2.5),
    }
    logits = draw.view("logits", logits)
    with watched():
        test_route.check(device, logits, top_k, **options)
        if top_k > 1:  # A lone weight may be constant, and its gradient mere rounding.
            test_backward_route.check(device, logits, top_k, **options)


@drawn
def test_routing_and_its_gradient(device, data):
    draw = Draws(data)
    shards, tokens = draw.choice("simulated_ep", 1, 2, 5), draw.size("tokens", 0, 330)
    experts, dtype = shards * draw.size("experts", 1, 130), draw.choice("dtype", *FLOATS)
    k = draw.size("k", 1, min(experts, 40))
    logits = test_routing.new_logits(tokens, experts, dtype)
    options = {"sm_first": draw.flag("sm_first"), "simulated_ep": shards}
    if draw.flag("given"):
        picks = draw.spoiled(test_routing.given_picks(tokens, experts, k, torch.int64), experts)
        options["expt_indx"] = draw.view("expt_indx", picks)
    if draw.flag("dead tokens"):
        live = draw.number("n_rows", 0, tokens + 1)
        logits[live:] = torch.nan
        options["n_rows"] = draw.view("n_rows", torch.tensor([live]))
    exact = logits.double().requires_grad_()
    weights, grad = test_routing.reference(exact, k, **options)[0], torch.randn(tokens * k)
    grad = grad.to(dtype).index_fill(0, torch.arange(len(weights), tokens * k), torch.nan)
    (expected,) = torch.autograd.grad(weights, exact, grad[: len(weights)].double())

    logits, grad = draw.view("logits", logits), moved(draw.view("grad", grad), device)
    with watched():
        test_routing.check(device, logits, k, **options)
        leaf = moved(logits, device).requires_grad_()
        weights = ops.routing(leaf, k, **moved(options, device)).routing.gate_scal
        (got,) = torch.autograd.grad(weights, leaf, grad)
    rtol = test_routing.RTOL[dtype]
    torch.testing.assert_close(got.cpu().double(), expected, rtol=rtol, atol=1e-6)


@drawn
def test_swiglu_and_its_gradient(device, data):
    draw = Draws(data)
    dtype, limit = draw.choice("dtype", *FLOATS, *FP8), draw.choice("limit", None, 1.5)
    rows, width = draw.size("rows", 0, 70), draw.size("width", 0, 700)
    a, grad = torch.randn(rows, 2 * width), torch.randn(rows, width)
    live = draw.choice("live rows", rows, rows // 2)
    a[live:] = grad[live:] = torch.nan
    routing = test_swiglu.routing_with(live, rows, device) if live < rows else None
    a, grad = a.to(dtype), grad.to(dtype)
    exact = a.double().requires_grad_()
    expected = test_swiglu.reference(exact[:live], limit)

    leaf, incoming = moved((draw.view("a", a), draw.view("grad", grad)), device)
    with watched():
        y = ops.swiglu(leaf.requires_grad_(dtype in FLOATS), test_swiglu.ALPHA, limit, routing)
        got = torch.autograd.grad(y, leaf, incoming) if dtype in FLOATS else None
    test_swiglu.assert_rounded(y.detach()[:live], expected.detach(), dtype)
    if got:
        expected = torch.autograd.grad(expected, exact, grad[:live].double())
        test_swiglu.assert_rounded(*got, *expected, dtype)


@drawn
def test_align_block_size(device, data):
    draw = Draws(data)
    experts, block = draw.size("experts", 1, 1100), draw.size("block_size", 1, 130)
    tokens = draw.choice("scale", 1, 8) * draw.size("tokens", 0, 330)
    ids = draw.ids((tokens, draw.number("top_k", 1, 9)), experts)
    ids = ids.flatten() if draw.flag("flat") else ids
    map_type = draw.choice("map", None, *INTEGERS)
    expert_map = map_type and torch.randint(-1, experts, [experts], dtype=map_type)
    arguments = draw.view("ids", ids), block, experts, draw.view("map", expert_map)
    flags = {flag: draw.flag(flag) for flag in test_align.FLAGS}
    with watched():
        test_align.check(device, *arguments, **flags)


@drawn
def test_formats(device, data):
    draw = Draws(data)
    format, dtype = draw.choice("format", *FORMATS), draw.choice("dtype", *FLOATS)
    columns = draw.size("columns", 1, 330)
    columns += columns % 2 * (format in FOUR_BIT)
    shape = draw.number("matrices", 1, 3), draw.size("rows", 1, 170), columns
    w = draw.view("w", test_quantize.wide_ranging(*shape, dtype=dtype))
    rounding = draw.choice("rounding", "up", "down") if format in MX else "up"
    elements = draw.choice("elements", *FP8) if format == "fp8" else None
    with watched():
        q = test_quantize.check(device, w, format, rounding, elements)
        view = draw.view("q", q.with_layout("standard"))
        for layout in ("standard", "fast")[: 1 + (format in FOUR_BIT)]:
            test_quantize.assert_parts(view.with_layout(layout), *test_quantize.parts_of(q))
            values = view.with_layout(layout).dequantize()
            test_quantize.assert_same_values(values, q.dequantize().cpu())


@drawn
def test_the_shuffles(device, data):
    draw = Draws(data)
    ranks, experts = draw.number("ranks", 1, 9), draw.size("experts", 1, 40)
    dtype = draw.choice("dtype", *FLOATS, torch.uint8, torch.int64)
    rows, width = ranks * draw.size("rows a rank", 0, 70), draw.size("width", 0, 330)
    # Some are negative, and their sum may pass the rows.
    most = draw.choice("fullness", 2, 1, 4) * rows // (ranks * experts) + 2
    counts = torch.randint(-1, most, (ranks, experts), dtype=draw.choice("counts", *INTEGERS))
    start = draw.number("expert_start", 0, experts - 1)
    end, padded = draw.number("expert_end", start, experts), draw.flag("is_padded")
    tokens = draw.view("tokens", test_shuffle.new_tokens(rows, width, dtype))
    counts = draw.view("counts", counts)
    with watched():
        test_shuffle.check(device, tokens, counts, start, end, padded)
