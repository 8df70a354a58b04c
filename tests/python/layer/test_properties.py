"""experts() and grouped_matmul on drawn problems, in poisoned and guarded memory."""

import torch

import evenmoe
from evenmoe import ops
from evenmoe._tools import reference
from ops import test_grouped_mm
from support import FLOATS, assert_close, assert_identical, moved, problem, run
from support.backward import (
    DIFFERENTIABLE,
    PARAMETERS,
    assert_gradients_close,
    expected_gradients,
    random_gradient,
)
from support.ep_backward import step
from support.hard import assert_gradients, assert_result
from support.matmul import FP8, Problem, mismatch
from support.properties import INTEGERS, Draws, drawn, is_hopper, unless_refused, watched
from support.quantized import STORAGES, dequantized, quantized

TENSORS = ("ids", *DIFFERENTIABLE)


def wants_alignment(draw, target):
    """Always for a forced Hopper kernel, which would refuse most other problems."""
    return is_hopper(target) or draw.flag("aligned")


def on_grid(tensor, steps):
    return tensor.mul_(steps).round_().div_(steps)


def drawn_problem(draw, dtypes, multiple):
    """Whatever must not be read holds NaN."""
    tokens, top_k = draw.size("tokens", 0, 330), draw.choice("top_k", 2, 1, 3, 4, 8, 9)
    experts = draw.choice("experts", 3, 1, 2, 5, 8, 33)
    widest = 330 if experts < 8 else 136
    hidden, inner = (draw.number(name, 8, widest, multiple) for name in ("hidden", "inner"))
    ids = draw.ids((min(tokens, 700 // top_k), top_k), experts)
    options = {"dtype": draw.choice("dtype", *dtypes), "bias": draw.choice("bias", None, *FLOATS)}
    arguments = problem(0, hidden, inner, experts, ids=ids, activation=draw.activation(), **options)
    arguments["weights"] = arguments["weights"].to(draw.choice("weights", *FLOATS[::-1]))
    # The first product is then exact in any order, and so falls on the reference's side of a limit.
    for name, steps in (("x", 32), ("gate_up", 256), ("gate_up_bias", 32), ("down", 256)):
        if name in arguments:
            on_grid(arguments[name], steps)
    live = (ids >= 0) & (ids < experts)
    idle = torch.bincount(ids[live], minlength=experts) == 0
    arguments["weights"][~live] = arguments["x"][~live.any(1)] = torch.nan
    for name in arguments.keys() & PARAMETERS:
        arguments[name][idle] = torch.nan
    return arguments


def viewed(draw, arguments, aligned):
    """A Hopper kernel takes ids, weights and biases anywhere, but x only by rows."""
    options = {"x": (aligned, not aligned), "gate_up": (aligned,), "down": (aligned,)}
    return arguments | {
        name: draw.view(name, arguments[name], *options.get(name, ()))
        for name in TENSORS
        if name in arguments
    }


def plain_problem(draw, target):
    """As the reference takes it, and as the target does."""
    aligned = wants_alignment(draw, target)
    arguments = drawn_problem(draw, *((FLOATS[:2], 8) if aligned else (FLOATS, 1)))
    return arguments, viewed(draw, arguments, aligned)


def forward(draw, target, arguments):
    """The result, which has the same bits by each way of calling."""
    placed = moved(arguments, target.device) | {"kernel": target.kernel}
    with unless_refused(target), watched():
        y = evenmoe.experts(**placed)
        out = draw.view("out", torch.full_like(y, torch.nan), transposes=False)
        evenmoe.experts(**placed, out=out)
    assert_identical(out, y)
    assert_identical(run(target, arguments), y)  # With a caller's workspace.
    assert_identical(evenmoe.experts(**placed), y)  # Round the dispatcher.
    return y


def backward(draw, target, arguments, grad, names):
    names = [name for name in names if name in arguments]
    names = draw.choice("trained", names, names, *([name] for name in names), names[1:])
    placed, grad = moved((arguments, draw.view("grad", grad)), target.device)
    sums = {}
    if PARAMETERS[0] in names and draw.flag("accumulated"):
        for name in arguments.keys() & PARAMETERS & set(names):
            sums[name] = torch.zeros(arguments[name].shape, device=target.device)
    options = {"grad_buffers": [sums.get(name) for name in PARAMETERS]} if sums else {}
    with unless_refused(target), watched():
        return step(None, placed, grad, names, kernel=target.kernel, **options) | sums


@drawn
def test_experts(target, data):
    draw = Draws(data)
    plain, arguments = plain_problem(draw, target)
    assert_close(forward(draw, target, arguments), reference.experts(**plain))


@drawn
def test_the_gradients_of_experts(target, data):
    draw = Draws(data)
    plain, arguments = plain_problem(draw, target)
    grad = on_grid(random_gradient(plain), 32)
    got = backward(draw, target, arguments, grad, DIFFERENTIABLE)
    if not ((plain["ids"] >= 0) & (plain["ids"] < len(plain["down"]))).any():
        assert not any(tensor.any() for tensor in got.values())
        return
    expected = expected_gradients(grad, plain)
    assert_gradients_close(got, {name: expected[name] for name in got}, grad.dtype)


@drawn
def test_quantized_experts(target, data):
    draw = Draws(data)
    aligned = wants_alignment(draw, target)
    dtypes, multiple = (FLOATS[:1], draw.choice("multiple", 64, 16)) if aligned else (FLOATS, 2)
    storages = ("fast", "fp8_block", "fp8") if aligned else ("plain", *STORAGES)
    storages = [draw.choice(name, *storages) for name in ("gate_up", "down")]
    rounded = not (aligned and "fast" in storages) and draw.flag("quantize_activations")
    arguments = quantized(drawn_problem(draw, dtypes, multiple), *storages)
    arguments["quantize_activations"] = rounded
    plain, arguments = dequantized(arguments), viewed(draw, arguments, aligned)
    assert_result(forward(draw, target, arguments), plain)
    # No Hopper kernel runs this backward pass, and scaled weights lie on no grid.
    if not is_hopper(target) and plain["activation"].limit is None:
        grad = on_grid(random_gradient(plain), 32)
        got = backward(draw, target, arguments, grad, ("x", "weights", *PARAMETERS[2:]))
        assert_gradients(got, plain, grad)


def drawn_settings(draw, target):
    if is_hopper(target) or not draw.flag("tuned"):
        return ops.MatmulSettings(kernel=target.kernel)
    split_k = draw.choice("split_k", 1, 2, 5)
    return ops.MatmulSettings(
        block_m=draw.choice("block_m", None, 16, 32, 64, 128),
        block_k=draw.choice("block_k", None, 32, 64, 128),
        num_stages=draw.choice("num_stages", None, 2, 3, 4),
        persistent=draw.choice("persistent", None, False, True),
        split_k=split_k,
        fused_scatter=split_k == 1 and draw.flag("fused_scatter"),
        kernel=target.kernel,
    )


def drawn_types(draw, aligned):
    """Of x, w and the output."""
    if aligned:
        x = draw.choice("x", *FLOATS[:2])
        return x, draw.choice("w", x, *["mxfp4", FP8[0]] * (x == torch.bfloat16)), x
    x = draw.choice("x", *FLOATS, *FP8[:2], "mxfp8")
    w = draw.choice("w", x, *FP8, "mxfp4", "mxfp8")
    narrow = [*FP8, "mxfp8"] * (x in FP8 and w in FP8)  # Only their sums are exact: see Rows.
    return x, w, draw.choice("out", *([x] if w == x in FLOATS else []), *narrow, *FLOATS)


@drawn
def test_grouped_matmul(target, data):
    draw = Draws(data)
    aligned = wants_alignment(draw, target)
    x, w, kind = drawn_types(draw, aligned)
    mode, terms = draw.choice("mode", "ragged", "ragged", "plain", "batched"), {}
    if kind in FLOATS and draw.flag("activated"):
        terms["activation"] = draw.activation()
    gated = "activation" in terms and terms["activation"].gated
    width = draw.number("width", 8, 200, 8 if aligned else 1) * (2 if gated else 1)
    depth = draw.number("depth", 2, 300, 16 if aligned else 2 if w == "mxfp4" else 1)
    rows, shards = draw.size("rows", 1, 170), draw.choice("shards", 1, 2)
    experts = shards * draw.number("experts", 1, 6)
    routed = {"experts": experts, "top_k": draw.number("top_k", 1, min(experts, 4))}
    fast = aligned or draw.flag("fast")
    case = Problem(
        target.device, rows, width, depth, mode, x, w, **routed, shards=shards, fast=fast
    )

    gather, scatter = (mode != "batched" and draw.flag(name) for name in ("gather", "scatter"))
    inputs = case.by_token if gather else case.by_row
    case.by_token = case.by_row = draw.view("x", inputs, aligned, not aligned)
    case.w, case.bias = draw.view("w", case.w, aligned), draw.view("bias", case.bias)
    if draw.flag("gammas"):
        terms["gammas"] = draw.view("gammas", case.gammas)
    if kind in FLOATS and not aligned and draw.flag("betas"):
        terms |= {"betas": draw.view("betas", case.gammas), "out_alpha": 0.3}
    settings, limit = drawn_settings(draw, target), reference.TOLERANCE.get(kind)
    arguments = case.arguments(gather, scatter, out_dtype=kind)
    with unless_refused(target), watched():
        y = ops.grouped_matmul(**arguments, **terms, settings=settings)
        fault = case.fault(settings, gather, scatter, kind=kind, limit=limit, **terms)
    expected, _ = case.expected(kind, scatter, settings.split_k, **terms)
    fault = fault or mismatch(case.live_rows(y, scatter), expected, kind, limit)
    assert fault is None, fault


@drawn
def test_sorted_rows_and_their_gradients(target, data):
    draw = Draws(data)
    aligned = wants_alignment(draw, target)
    counts = [draw.size("rows", 0, 170) for _ in range(draw.number("groups", 1, 5))]
    widths = (draw.number(name, 8, 270, 8 if aligned else 1) for name in ("depth", "width"))
    dtype, spare = draw.choice("dtype", *FLOATS[: 3 - aligned]), draw.choice("spare", 0, 3)
    a, b, offs, grad = plain = test_grouped_mm.operands("cpu", counts, *widths, dtype, spare=spare)
    views = (
        draw.view("a", a, aligned, not aligned),
        draw.view("b", b, aligned),
        draw.view("offs", offs.to(draw.choice("offs", *INTEGERS))),
        draw.view("grad", grad),
    )
    settings = ops.MatmulSettings(kernel=target.kernel)
    with unless_refused(target), watched():
        results = test_grouped_mm.both_passes(*moved(views, target.device), settings=settings)
    for got, expected in zip(results, test_grouped_mm.reference(*plain), strict=True):
        assert_close(got, expected)
