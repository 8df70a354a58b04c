"""experts() with quantised weights and activations, on every kernel."""

import itertools

import pytest
import torch

import evenmoe
from evenmoe import Activation, QuantizedTensor
from evenmoe._quant import name_of
from evenmoe._tools import reference
from evenmoe._torch import devices
from support import (
    GATES,
    GPT_OSS,
    SITU,
    Target,
    assert_close,
    assert_identical,
    describe,
    ids_with_counts,
    moved,
    problem,
    run,
)
from support.backward import assert_gradients_close, gradients, random_gradient
from support.quantized import (
    E4M3,
    E4M3_FNUZ,
    E5M2,
    PACKED,
    SERVED,
    STORAGES,
    dequantized,
    each_channel,
    hopper_takes,
    in_pairs,
    magnitudes,
    plain_values,
    quantized,
    quantized_problem,
    rebuilt,
    routing_gradient_as_run,
    skip_unless_taken,
    stored_as,
    takes_rounded_rows,
)

TRAINED = ("x", "weights", "gate_up_bias", "down_bias")
each_storage = pytest.mark.parametrize("storage", STORAGES)
# The cases that have kernels of their own.
each_served = pytest.mark.parametrize(
    ("storage", "rounded"),
    SERVED,
    ids=[f"{storage}{'-rounded' * rounded}" for storage, rounded in SERVED],
)


def identity_like(down):
    """Hands the activation's channels on, in the same format so that the same kernels run."""
    experts, hidden, inner = down.shape
    eye = torch.eye(hidden, inner).expand(experts, -1, -1)
    if isinstance(down, torch.Tensor):
        return eye.to(down.dtype).contiguous()
    q = evenmoe.quantize(eye, name_of(down)).with_layout("standard")
    if q.format == "int4":
        q = rebuilt(q, data=in_pairs(8 + eye.long()), scales=torch.ones_like(q.scales))
    return q.with_layout(down.layout)


def nearest_that_rounds_to(rounded, values, scale_format, whole):
    """Of all the numbers that "fp8_row" turns into ``rounded``, those closest to ``values``."""
    elements, scales = reference.fp8_rows(rounded, scale_format, whole)
    assert_close(rounded, elements * scales)  # Or they were never quantised.
    grid = torch.cat([-magnitudes(E4M3)[1:].flip(0), magnitudes(E4M3)])
    edges = torch.cat([grid[:1], (grid[1:] + grid[:-1]) / 2, grid[-1:]])
    if scale_format == "ue8m0":  # A largest code of 448 may have been 224 at twice the scale.
        edges[0], edges[-1] = -464, 464
    place = torch.searchsorted(grid, elements.contiguous())
    return values.clamp(edges[place] * scales, edges[place + 1] * scales)


def reads_codes(target, arguments, name):
    """On the fp8 tensor cores, which round neither those rows nor the values of int4."""
    q = arguments[name]
    symmetric = takes_rounded_rows(q) and name_of(q) in ("mxfp4", "int4") and q.zeros is None
    plan = evenmoe.plan_experts(**moved(arguments, target.device), kernel=target.kernel)
    return symmetric and q.shape[2] % 32 == 0 and getattr(plan, name) == "hopper_wide"


def check_rounded(target, arguments):
    """Each projection at the usual tolerance, though a last bit can flip a code between them.

    With the identity for ``down``, the result is the quantised activation in x's type, from which
    quantising again recovers every code and scale. The activation lay among the numbers that round
    to those codes, so the nearest of them must be within tolerance of the reference. The second
    projection is then compared with a reference that starts from the same codes.
    """
    x, ids, weights = (arguments[name] for name in ("x", "ids", "weights"))
    exact, inner = dequantized(arguments), arguments["down"].shape[2]
    scale_format = arguments.get("scale_format", "float32")
    whole = {name: reference.scales_whole_rows(arguments[name])[0] for name in ("gate_up", "down")}
    assert ids.shape[1] == 1
    assert inner <= x.shape[1]
    probe = {"down": identity_like(arguments["down"]), "weights": torch.ones_like(weights)}
    hidden = run(target, arguments | probe | {"down_bias": None})[:, :inner]

    of_codes = [name for name in whole if reads_codes(target, arguments, name)]
    exact |= {name: plain_values(arguments[name]) for name in of_codes}

    def linear(rows, name):
        result, rounded = 0, torch.mul(*reference.fp8_rows(rows, scale_format, whole[name]))
        if takes_rounded_rows(arguments[name]) and name not in of_codes:
            # The probe has handed down's on as they were.
            rounded = (rows if name == "down" else rounded.to(x.dtype)).double()
        for expert, matrix in enumerate(exact[name]):
            bias = exact[f"{name}_bias"][expert] if f"{name}_bias" in exact else 0
            result += torch.where(ids == expert, rounded @ matrix.double().T + bias, 0)
        return result

    expected = reference.activate(linear(x, "gate_up"), arguments["activation"])
    deviation = reference.deviation(
        nearest_that_rounds_to(hidden, expected, scale_format, whole["down"]), expected
    )
    assert deviation.within(reference.TOLERANCE[x.dtype]), describe(hidden, expected, deviation)
    assert_close(run(target, arguments), linear(hidden, "down").to(x.dtype).double() * weights)


def check(target, arguments, rounded=False):
    """Compares with float64, unless this is a Hopper kernel that need not take the case."""
    arguments = arguments | {"quantize_activations": rounded}
    try:
        y = run(target, arguments)
    except evenmoe.InapplicableError:
        assert target.kernel.startswith("hopper")
        assert not hopper_takes(arguments)
        return
    assert_identical(run(target, arguments), y)
    expected = reference.experts(**dequantized(arguments))
    if not rounded:
        assert_close(y, expected)
        return
    deviation = reference.deviation(y, expected)
    assert deviation.within(reference.REQUANTIZED_TOLERANCE), describe(y, expected, deviation)
    if arguments["ids"].shape[1] == 1 and arguments["down"].shape[2] <= y.shape[1]:
        check_rounded(target, arguments)


@each_storage
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_format_and_type(target, storage, dtype):
    check(target, quantized_problem(storage, 21, 192, 128, dtype=dtype, bias=torch.float32))


@pytest.mark.parametrize("storage", ["plain", *STORAGES])
def test_every_format_with_quantized_activations(target, storage):
    check(target, quantized_problem(storage, 21, 320, 192, top_k=1, bias=torch.float32), True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("storage", "inner"),
    [
        ("fp8_block", 130),
        ("fp8_block", 192),
        ("fp8_channel", 96),
        ("int4-fast", 64),
        ("fast", 160),
        ("int4-other-fast", 256),
    ],
)
def test_quantized_activations_of_other_types(target, dtype, storage, inner):
    check(target, quantized_problem(storage, 9, 256, inner, top_k=1, dtype=dtype), True)


@pytest.mark.parametrize("storage", [*PACKED, "mxfp8", "fp8_block", "fp8_channel", "int8_channel"])
def test_float16_on_tall_tiles(gpu_target, storage):
    ids = ids_with_counts([1, 9, 50, 137, 330])
    check(gpu_target, quantized_problem(storage, 0, 320, 192, 5, ids=ids, dtype=torch.float16))


@pytest.mark.parametrize("storage", ["nvfp4-fast", "fp8_channel", "fp8", "int8_channel"])
def test_an_ungated_width_that_is_no_multiple_of_32(target, storage):
    """Nemotron's, cut eight ways."""
    activation = Activation("relu2", gated=False)
    arguments = quantized_problem(storage, 40, 128, 336, activation=activation)
    assert_close(run(target, arguments), reference.experts(**dequantized(arguments)))


@pytest.mark.parametrize("storage", PACKED[1:])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_4_bit_value_is_decoded_exactly(target, storage, dtype):
    """One-hot tokens through an identity read each weight out, as dequantize() rounds it."""
    down = stored_as(torch.randn(1, 128, 128).to(dtype), storage.removesuffix("-fast"))
    down.data.random_()
    if down.format == "nvfp4":
        down.scales.view(torch.uint8).random_().masked_fill_(down.scales.float().isnan(), 0)
        down.global_scales.fill_(0.25)
    else:
        if down.zeros is not None:
            down.zeros.random_(17)  # GPTQ's reach 16.
        down.scales.mul_(2.0 ** torch.randint(-6, 9, down.scales.shape))
    eye = torch.eye(128, dtype=dtype)
    arguments = {"x": eye, "ids": torch.zeros(128, 1).int(), "weights": torch.ones(128, 1)}
    arguments |= {"gate_up": eye[None], "down": down.with_layout("fast")}
    y = run(target, arguments | {"activation": Activation("identity", gated=False)})
    assert torch.equal(y, down.dequantize(dtype)[0].T)


@pytest.mark.parametrize(
    ("storage", "sizes"),
    [("plain", (21, 320, 130)), ("fp8_block", (300, 320, 192)), ("fp8", (5, 2048, 2048, 2))],
    ids=str,
)
def test_scales_that_are_powers_of_two(target, storage, sizes):
    if target.device.type == "cpu" and sizes[1] > 320:
        sizes = 5, 128, 128  # Only Hopper's wide kernel quantises a wide layer's input otherwise.
    arguments = quantized_problem(storage, *sizes, top_k=1, bias=torch.float32)
    check(target, arguments | {"scale_format": "ue8m0"}, True)


def test_a_power_of_two_scale_is_the_least_that_does_not_saturate(device):
    x = torch.zeros(5, 128)
    x[:, 0], x[:, 1] = torch.tensor([448.0, 449, 3.5, 0, torch.nan]), 2.0**-9
    eye = torch.eye(128)[None]
    arguments = {"x": x, "ids": torch.zeros(5, 1).int(), "weights": torch.ones(5, 1)}
    arguments |= {"gate_up": eye, "down": eye, "activation": Activation("identity", gated=False)}
    y = run(
        Target(device, "auto"), arguments | {"quantize_activations": True, "scale_format": "ue8m0"}
    )
    # 2^-9 is the least code at a scale of 1, and ties to zero at a scale of 2.
    assert y[:4, :2].tolist() == [[448, 2.0**-9], [448, 0], [3.5, 2.0**-9], [0, 2.0**-9]]
    assert y[4].isnan().all()


@each_served
@pytest.mark.parametrize("gate", [*GATES, "gpt-oss", "situ"])
def test_gates(target, storage, rounded, gate):
    activation = {"gpt-oss": GPT_OSS, "situ": SITU}.get(gate) or Activation("gelu", **GATES[gate])
    options = {"top_k": 1, "activation": activation, "bias": torch.bfloat16}
    check(target, quantized_problem(storage, 37, 256, 192, **options), rounded)


@each_served
@pytest.mark.parametrize(
    "widths",
    [(2880, 192), (64, 64), (64, 2880), (160, 96), (100, 34), (258, 130), (257, 33)],
    ids=str,
)
def test_widths(target, storage, rounded, widths):
    storage = "mxfp8" if storage in PACKED and widths[0] % 2 else storage
    arguments = quantized_problem(storage, 11, *widths, experts=2, top_k=1, bias=torch.float32)
    check(target, arguments, rounded)


@each_served
def test_group_sizes(target, storage, rounded):
    counts = [1, 0, 2, 8, 9, 16, 17, 33, 64, 129, 161, 0, 417]
    arguments = problem(0, 192, 128, len(counts), ids=ids_with_counts(counts), bias=torch.float32)
    check(target, quantized(arguments, storage), rounded)


@each_served
@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_several_picks_and_skipped_ids(target, storage, rounded, tokens):
    ids = torch.randint(-1, 7, (tokens, 4))
    ids[:, 0] = 2
    check(target, quantized_problem(storage, 0, 128, 256, 6, ids=ids, activation=GPT_OSS), rounded)


@pytest.mark.parametrize("storages", [("plain", "fast"), ("fp8_block", "plain"), ("fast", "fp8")])
def test_the_two_matrices_may_differ(target, storages):
    check(target, quantized(problem(13), *storages))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E4M3_FNUZ], ids=str)
def test_fp8_types_with_one_scale_for_all(target, dtype):
    arguments = problem(13)
    for name in ("gate_up", "down"):
        q = evenmoe.quantize(arguments[name], "fp8", dtype=dtype)
        arguments[name] = QuantizedTensor(q.data, q.scales[:1], "fp8")
    check(target, arguments)


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "fp8_block", "int8_channel", "int4", "nvfp4"])
def test_weights_quantized_before_a_transpose(device, format):
    arguments, target = problem(13, 192, 320), Target(device, "auto")
    axis = 2 if format in ("fp8", "fp8_block") else 1
    for name in ("gate_up", "down"):
        arguments[name] = evenmoe.quantize(arguments[name].mT, format, axis=axis).transpose(1, 2)
    check(target, arguments)


def with_scales(q, scales):
    return QuantizedTensor(q.data, scales.to(torch.uint8), q.format).with_layout(q.layout)


@pytest.mark.parametrize("storage", ["fast", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("shifts", [(100,) * 4, (-100,) * 4, (-50, 50, 0, 7)], ids=str)
def test_huge_and_tiny_mx_scales(target, storage, shifts):
    """Powers of two move between x, the weights and the result, which must not notice."""
    arguments = quantized_problem(storage, 19)
    skip_unless_taken(target, arguments)
    expected = reference.experts(**dequantized(arguments))
    by_block = torch.tensor(shifts)
    by_row = torch.tensor([-95, -20, 0, 3, 4, 5, 6, 7, 8, 30, 120])[torch.arange(128) % 11]
    gate_up, down = arguments["gate_up"], arguments["down"]
    shifted = {
        "x": arguments["x"] * (2.0 ** -by_block.repeat_interleave(32)).bfloat16(),
        "gate_up": with_scales(gate_up, gate_up.scales + by_block),
        "down": with_scales(down, down.scales + by_row[:, None]),
    }
    assert_close(run(target, arguments | shifted) * (2.0**-by_row).bfloat16(), expected)


@pytest.mark.parametrize("storage", ["fast", "mxfp4", "mxfp8"])
def test_a_nan_scale_spoils_only_what_it_feeds(target, storage):
    ids = ids_with_counts([3, 20, 5, 0])
    arguments = quantized_problem(storage, ids=ids)
    skip_unless_taken(target, arguments)
    expected = reference.experts(**dequantized(arguments))
    gate_up, down = arguments["gate_up"].scales.clone(), arguments["down"].scales.clone()
    gate_up[0, 200, 1] = down[1, 77, 3] = gate_up[3] = down[3] = 255
    for name, scales in (("gate_up", gate_up), ("down", down)):
        arguments[name] = with_scales(arguments[name], scales)
    y = run(target, arguments)
    spoilt = (ids == 0) | (ids == 1) & (torch.arange(128) == 77)
    assert torch.equal(y.isnan(), spoilt)
    assert_close(y.masked_fill(spoilt, 0), expected.masked_fill(spoilt, 0))


@each_channel
@pytest.mark.parametrize("widths", [(1, 1), (100, 34), (257, 33), (64, 1100)], ids=str)
def test_a_scale_a_row_at_any_width_in_both_passes(target, format, widths):
    """With groups that stream their weights and groups that do not, and rows of zeros."""
    arguments = problem(0, *widths, ids=ids_with_counts([1, 0, 5, 140]), bias=torch.float32)
    for name in ("gate_up", "down"):
        sizes = 2.0 ** torch.randint(-3, 2, (*arguments[name].shape[:2], 1))
        sizes[:, 1::5] = 0
        arguments[name] = evenmoe.quantize(arguments[name] * sizes, format)
    check(target, arguments)
    if not target.kernel.startswith("hopper"):
        grad = random_gradient(arguments)
        expected = reference.experts_gradients(grad, **dequantized(arguments))
        got = gradients(target, arguments, grad, TRAINED)
        assert_gradients_close(got, {name: expected[name] for name in TRAINED}, torch.bfloat16)


@each_channel
@pytest.mark.parametrize("odd", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_what_it_feeds(device, format, odd):
    ids = ids_with_counts([3, 20, 5, 0])
    arguments = problem(ids=ids)
    gate_up, down = arguments["gate_up"], arguments["down"]
    clean = {name: stored_as(arguments[name], format) for name in ("gate_up", "down")}
    expected = reference.experts(**dequantized(arguments | clean))
    gate_up[0, 200, 1] = down[1, 77, 3] = gate_up[3] = down[3] = odd
    stored = {name: stored_as(arguments[name], format) for name in clean}
    y = run(Target(device, "auto"), arguments | stored)
    spoilt = (ids == 0) | (ids == 1) & (torch.arange(128) == 77)
    assert torch.equal(y.isnan(), spoilt)
    assert_close(y.masked_fill(spoilt, 0), expected.masked_fill(spoilt, 0))


# (H, I) of released models.
RELEASED = [(2048, 768), (4096, 2048), (7168, 2048), (3584, 3072), (2048, 512), (5120, 1536)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rounded", [False, True], ids=["exact", "rounded"])
def test_released_shapes_have_tuned_kernels_whole_and_cut_eight_ways(gpu, dtype, rounded):
    if "hopper_wide" not in devices.info(gpu).kernels:
        pytest.skip("needs Hopper")
    shapes = [(hidden, inner // cut, Activation()) for hidden, inner in RELEASED for cut in (1, 8)]
    shapes += [(1024, 2688 // cut, Activation("relu2", gated=False)) for cut in (1, 8)]
    shapes += [(2880, 2880 // cut, GPT_OSS) for cut in (1, 8)]
    formats = [
        "int4",
        "int4_g32",
        "nvfp4",
        "mxfp4",
        "mxfp8",
        "fp8",
        "fp8_channel",
        "int8_channel",
        "fp8_block_g32",
    ]
    for (hidden, inner, activation), format in itertools.product(shapes, formats):
        if inner % 16 and "8" in format:
            continue  # gpt-oss comes in 4 bits, and TMA needs rows of whole 16 bytes.
        sizes = (inner * (1 + activation.gated), hidden), (hidden, inner)
        matrices = [evenmoe.quantize(torch.zeros(1, *s, device=gpu), format) for s in sizes]
        for tokens in (1, 300):
            x = torch.empty(tokens, hidden, dtype=dtype, device=gpu)
            picks = x[:, :2].int(), x[:, :2]
            options = {"activation": activation, "quantize_activations": rounded}
            plan = evenmoe.plan_experts(x, *picks, *matrices, **options)
            assert "portable" not in (plan.gate_up, plan.down), (hidden, inner, format)


@pytest.mark.parametrize("storage", ["int4-fast", "int4_g32-zeros-fast"])
def test_huge_and_tiny_int4_scales(target, storage):
    arguments = quantized_problem(storage, 19)
    expected = reference.experts(**dequantized(arguments))
    by_row = (2.0 ** torch.tensor([-95, -20, 0, 5, 6, 7, 8, 30, 110]))[torch.arange(128) % 9]
    arguments["down"].scales.mul_(by_row[:, None])
    assert_close(run(target, arguments) / by_row.bfloat16(), expected)


def test_fp8_padding_does_not_leak(target):
    ids = ids_with_counts([1, 31, 33, 0, 20])  # The last are skipped, and leave rows unused.
    arguments = quantized_problem("fp8_block", ids=ids) | {"quantize_activations": True}
    clean = moved(arguments, target.device) | {"kernel": target.kernel}
    size = evenmoe.plan_experts(**clean).workspace_bytes
    zeros = torch.zeros(size, dtype=torch.uint8, device=target.device)
    expected = evenmoe.experts(**clean, workspace=zeros).cpu()
    arguments["x"][ids[:, 0] == 4] = torch.nan
    for name in ("gate_up", "down"):
        arguments[name].data.view(torch.uint8)[3] = 0x7F
        arguments[name].scales[3] = torch.nan
    assert expected.isfinite().all()
    assert_identical(run(target, arguments), expected)


def test_an_all_zero_token_and_gradient_column(device):
    width, repeats = (2048, 100) if device.type == "cuda" else (256, 3)
    ids = ids_with_counts([256, 128, 128, 256])
    arguments = moved(problem(0, width, width, ids=ids, bias=torch.float32), device)
    arguments = arguments | {"quantize_activations": True}
    for name in ("gate_up", "down"):
        arguments[name] = stored_as(arguments[name], "fp8_block")
    arguments["x"][5] = arguments["gate_up_bias"][ids[5]] = 0
    grad = random_gradient(arguments).to(device)
    grad[ids[:, 0] == 1, 7] = 0
    leaves = {name: arguments[name].requires_grad_() for name in TRAINED}

    def step():
        y = evenmoe.experts(**arguments)
        return y.detach(), *torch.autograd.grad(y, list(leaves.values()), grad)

    first = step()
    for _ in range(repeats):
        assert all(map(torch.equal, step(), first))
    y, got = first[0], dict(zip(leaves, first[1:], strict=True))
    deviation = reference.deviation(y, reference.experts(**arguments))
    assert deviation.within(reference.REQUANTIZED_TOLERANCE), deviation
    bias = arguments["down_bias"][ids[5]].to(y.dtype) * arguments["weights"][5]
    assert_close(y[5:6], bias.detach())
    expected = reference.experts_gradients(grad, **arguments)
    expected["weights"] = routing_gradient_as_run(arguments, grad, device)
    assert_gradients_close(got, expected, y.dtype)
    assert got["down_bias"][1, 7] == 0


@each_storage
@pytest.mark.parametrize("rounded", [False, True], ids=["exact", "rounded"])
def test_gradients_pass_through_frozen_weights(target, storage, rounded):
    ids = torch.randint(-1, 4, (40, 2))
    activation = Activation(interleaved=storage in PACKED[::2])
    arguments = quantized_problem(
        storage, 0, 192, 128, ids=ids, bias=torch.float32, activation=activation
    )
    arguments["quantize_activations"] = rounded
    skip_unless_taken(target, arguments)
    grad = random_gradient(arguments)
    exact = dequantized(arguments)
    if rounded and reads_codes(target, arguments, "gate_up"):
        # Only the forward pass reads int4 unrounded. A second copy of x meets what that adds.
        rest = plain_values(arguments["gate_up"]) - exact["gate_up"]
        exact |= {"x": exact["x"].repeat(1, 2), "gate_up": torch.cat([exact["gate_up"], rest], 2)}
    elif rounded and takes_rounded_rows(arguments["gate_up"]):
        (whole,) = reference.scales_whole_rows(arguments["gate_up"])
        rows = torch.mul(*reference.fp8_rows(arguments["x"], "float32", whole)).bfloat16()
        exact |= {"x": rows, "quantize_activations": False}
    expected = reference.experts_gradients(grad, **exact)
    expected["x"] = expected["x"][:, : grad.shape[1]]
    if rounded:
        expected["weights"] = routing_gradient_as_run(arguments, grad, *target)
    got = gradients(target, arguments, grad, TRAINED)
    assert_gradients_close(got, {name: expected[name] for name in TRAINED}, torch.bfloat16)


@pytest.mark.parametrize("scale_format", ["float32", "ue8m0"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(150, 256, 136), (3, 37, 13)], ids=str)
def test_gradients_are_those_of_the_quantized_activations(device, sizes, dtype, scale_format):
    """The result is linear in the routing weights and in down, so the forward pass gives both."""
    target, inner = Target(device, "auto"), sizes[2]
    arguments = problem(*sizes, top_k=1, dtype=dtype, bias=torch.float32)
    arguments |= {"quantize_activations": True, "scale_format": scale_format}
    grad, ids = random_gradient(arguments), arguments["ids"]
    expected = reference.experts_gradients(grad, **arguments)
    expected["weights"] = routing_gradient_as_run(arguments, grad, device)
    probe = {"down": identity_like(arguments["down"]), "down_bias": None}
    codes = run(target, arguments | probe | {"weights": torch.ones(ids.shape)})[:, :inner]
    weighted = torch.mul(*reference.fp8_rows(codes, scale_format)) * arguments["weights"]
    rows = torch.eye(4)[:, ids[:, 0]][..., None] * grad.double()
    expected["down"] = rows.mT @ weighted.to(dtype).double()
    assert_gradients_close(gradients(target, arguments, grad), expected, dtype)


def test_a_plain_matrix_learns_beside_a_frozen_one(device):
    arguments = quantized(problem(30, 130, 66), "fast", "plain")
    grad = random_gradient(arguments)
    expected = reference.experts_gradients(grad, **dequantized(arguments))
    got = gradients(Target(device, "auto"), arguments, grad, ("x", "down"))
    assert_gradients_close(got, {name: expected[name] for name in got}, torch.bfloat16)


@pytest.mark.parametrize(
    ("storage", "rounded", "backend"),
    [
        ("fast", False, "aot_eager"),
        ("int8_channel", False, "aot_eager"),
        ("int4_g32-zeros", False, "aot_eager"),
        ("nvfp4-fast", True, "aot_eager"),
        ("fp8_block", True, "inductor"),
    ],
)
def test_compiles_forward_and_backward(device, storage, rounded, backend):
    torch.compiler.reset()
    arguments = moved(quantized_problem(storage, 9), device) | {"quantize_activations": rounded}
    compiled = torch.compile(evenmoe.experts, fullgraph=True, dynamic=True, backend=backend)
    assert_identical(compiled(**arguments), evenmoe.experts(**arguments))
    x, grad = arguments["x"].requires_grad_(), random_gradient(arguments).to(device)
    got, expected = (
        torch.autograd.grad(function(**arguments), x, grad)[0]
        for function in (compiled, evenmoe.experts)
    )
    assert_identical(got, expected)


@each_served
@pytest.mark.parametrize("tokens", [2, 700])
def test_a_graph_replays_with_new_inputs(gpu_target, storage, rounded, tokens):
    device, kernel = gpu_target
    arguments = moved(quantized_problem(storage, tokens), device)
    arguments |= {"kernel": kernel, "quantize_activations": rounded}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = evenmoe.experts(**arguments)
    for _ in range(3):
        arguments["x"].normal_()
        arguments["ids"].random_(-1, 4)
        graph.replay()
        assert_identical(y, evenmoe.experts(**arguments))


def test_autocast_casts_all_but_the_quantized_weights(device):
    arguments = moved(quantized(problem(9, dtype=torch.float32), "fp8_block", "plain"), device)
    with torch.autocast(device.type, torch.bfloat16):
        y = evenmoe.experts(**arguments)
    cast = {name: arguments[name].bfloat16() for name in ("x", "down")}
    assert_identical(y, evenmoe.experts(**arguments | cast))


@pytest.mark.parametrize("storage", ["fast", "fp8_block", "int4_g64-zeros"])
@pytest.mark.parametrize("tracked", [False, True], ids=["inference", "training"])
def test_the_unfused_projections(device, storage, tracked):
    arguments = quantized_problem(storage, 17, 192, 64, top_k=1, dtype=torch.float32)
    own = moved(arguments, device)
    own["x"].requires_grad_(tracked)
    y = evenmoe.experts(**own | {"activation": lambda rows: reference.activate(rows, Activation())})
    assert y.requires_grad == tracked
    assert_close(y, reference.experts(**dequantized(arguments)))


def refusals():
    w = torch.randn(4, 256, 128)
    fast, frozen = stored_as(w[:, :, :64], "fast"), stored_as(w, "fp8")
    return [
        ({"gate_up": evenmoe.quantize(w, "mxfp4", axis=1)}, "gate_up to have its mxfp4 blocks"),
        ({"gate_up": stored_as(w[0], "fast")}, r"gate_up to have three axes, got \[256, 128\]"),
        ({"gate_up": fast}, r"gate_up to have shape \[E, 2I, H=128\], got \[4, 256, 64\]"),
        ({"down": frozen}, r"down to have shape \[E=4, H=128, I=128\], got \[4, 256, 128\]"),
        ({"gate_up": frozen, "grad_buffers": (w, None)}, ".*gate_up to be None, as quantised"),
    ]


def test_refusals():
    for change, message in refusals():
        with pytest.raises(ValueError, match=f"experts: expected {message}"):
            evenmoe.experts(**problem() | change)
    with pytest.raises(TypeError, match="down to be of type Tensor or QuantizedTensor, got tuple"):
        evenmoe.experts(**problem() | {"down": ()})
    with pytest.raises(TypeError, match="quantize_activations to be of type bool, got str"):
        evenmoe.experts(**problem(), quantize_activations="fp8")
    with pytest.raises(ValueError, match="scale_format to be one of float32, ue8m0, got"):
        evenmoe.experts(**problem(), scale_format="e4m3")


@pytest.mark.parametrize(("storage", "rounded"), [("plain", False), ("fp8_block", True)])
def test_odd_numbers_of_tiles_both_ways(gpu_target, storage, rounded):
    """A last tile without a partner, after one band of rows and after several."""
    ids = ids_with_counts([4400, 300, 4600, 400])
    check(gpu_target, quantized_problem(storage, 0, 768, 384, ids=ids), rounded)


def test_wide_experts_quantise_their_input_as_narrow_ones_do(gpu_target):
    """From a certain width, x is quantised into sorted rows, which saves gathering it."""
    wide = problem(0, 192, 2048, 3, ids=torch.randint(-1, 3, (150, 3)))
    wide["down"][..., 128:] = 0
    kept = torch.cat([torch.arange(128), 2048 + torch.arange(128)])
    narrow = wide | {"gate_up": wide["gate_up"][:, kept], "down": wide["down"][..., :128]}

    def result(arguments):
        weights = {name: stored_as(arguments[name], "fp8_block") for name in ("gate_up", "down")}
        return run(gpu_target, arguments | weights | {"quantize_activations": True})

    assert torch.equal(result(wide), result(narrow))
