"""Rows that are quantised with static scales, and rows that arrive as fp8."""

import pytest
import torch

import evenmoe
from evenmoe import Activation
from evenmoe._tools import reference
from support import Target, assert_close, assert_identical, ids_with_counts, moved, problem, run
from support.backward import gradients, random_gradient
from support.quantized import (
    E4M3,
    dequantized,
    plain_values,
    quantized_problem,
    skip_unless_taken,
    stored_as,
    takes_rounded_rows,
    with_input_scales,
)

each_storage = pytest.mark.parametrize("storage", ["fp8", "fp8_channel", "fp8_block", "nvfp4-fast"])
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
IDS = ids_with_counts([3, 0, 150, 20, 9])  # The last are skipped.
SCALES = torch.tensor([0.011, 1, 0.004, 0.3])  # The third saturates.


def statically_rounded(rows, ids, weights):
    scales = SCALES[ids.clamp(max=3)]
    values = (rows.float() / scales).clamp(-448, 448).to(E4M3).double() * scales
    return values.to(rows.dtype).double() if takes_rounded_rows(weights) else values


@each_storage
@each_half
def test_static_scales_round_x_by_expert(target, storage, dtype):
    arguments = quantized_problem(storage, 0, 320, 192, ids=IDS, dtype=dtype, bias=dtype)
    skip_unless_taken(target, arguments)
    exact = dequantized(arguments) | {
        "x": statically_rounded(arguments["x"], IDS, arguments["gate_up"])
    }
    arguments["gate_up"] = with_input_scales(arguments["gate_up"], SCALES)
    y = run(target, arguments | {"quantize_activations": True})
    # The second projection's rounding is dynamic, and far smaller than the saturation.
    assert reference.deviation(y, reference.experts(**exact)).within(
        reference.REQUANTIZED_TOLERANCE
    )
    assert_close(run(target, arguments), reference.experts(**dequantized(arguments)))


@each_storage
@each_half
@pytest.mark.parametrize("static", [("gate_up",), ("down",), ("gate_up", "down")], ids="+".join)
def test_static_scales_give_their_own_codes(target, storage, dtype, static):
    """Through identities. Rounding with a power of two keeps what a static one has left."""
    eye = stored_as(torch.eye(128).expand(4, -1, -1).to(dtype), "fp8")
    eye.data.copy_(torch.eye(128)), eye.scales.fill_(1)
    last = quantized_problem(storage, 0, dtype=dtype)["down"]
    scales = 2.0 ** torch.tensor([-6.0, 0, -8, -2])
    arguments = problem(ids=IDS, dtype=dtype) | {"gate_up": eye, "down": last}
    arguments |= {"activation": Activation("identity", gated=False), "scale_format": "ue8m0"}
    arguments |= {name: with_input_scales(arguments[name], scales) for name in static}
    rows, own = arguments["x"].double(), scales[IDS.clamp(max=3)]
    for name in ("gate_up", "down"):
        if name in static:
            rows = (rows / own).clamp(-448, 448).float().to(E4M3).double() * own
        else:
            rows = torch.mul(*reference.fp8_rows(rows.to(dtype), "ue8m0"))
    expected = reference.experts(**dequantized(arguments) | {"x": rows})
    assert_close(run(target, arguments | {"quantize_activations": True}), expected)


def test_static_scales_saturate_infinity_and_keep_nan(device):
    eye = evenmoe.quantize(448 * torch.eye(128)[None], "fp8", input_scales=torch.tensor(0.5))
    eye.scales.fill_(1 / 448)
    x = torch.zeros(3, 128)
    x[:, 0] = torch.tensor([-torch.inf, 1e30, torch.nan])
    arguments = {"x": x, "ids": torch.zeros(3, 1).int(), "weights": torch.ones(3, 1)}
    arguments |= {"gate_up": eye, "down": eye, "activation": Activation("identity", gated=False)}
    y = run(Target(device, "auto"), arguments | {"quantize_activations": True})
    assert y[:2, 0].tolist() == pytest.approx([-224, 224])
    assert y[2].isnan().all()


@each_storage
def test_gradients_pass_through_static_scales(device, storage):
    arguments = quantized_problem(storage, 40)
    grad = random_gradient(arguments)
    expected = reference.experts_gradients(grad, **dequantized(arguments))
    scales = torch.full([4], 0.05)
    arguments |= {name: with_input_scales(arguments[name], scales) for name in ("gate_up", "down")}
    arguments["quantize_activations"] = True
    for name, got in gradients(Target(device, "auto"), arguments, grad, ("x", "weights")).items():
        assert reference.deviation(got, expected[name]).rms < 0.08, name


@each_storage
@each_half
@pytest.mark.parametrize("format", ["fp8_row", "fp8_channel", "fp8"])
def test_rows_that_arrive_as_fp8(target, storage, dtype, format):
    ids = torch.randint(-1, 4, (37, 2))
    arguments = quantized_problem(storage, 0, 320, 192, ids=ids, dtype=dtype, bias=dtype)
    skip_unless_taken(target, arguments)
    rows = evenmoe.quantize(arguments["x"], format)
    values = plain_values(rows).reshape(rows.shape)
    values = values.float().to(dtype) if takes_rounded_rows(arguments["gate_up"]) else values
    expected = reference.experts(**dequantized(arguments) | {"x": values})
    out = torch.empty(rows.shape, dtype=dtype, device=target.device)
    evenmoe.experts(**moved(arguments | {"x": rows}, target.device), out=out, kernel=target.kernel)
    assert_close(out, expected)


@pytest.mark.parametrize("storage", ["plain", "fp8_block", "int8_channel"])
@pytest.mark.parametrize("tokens", [0, 9, 70])  # The token kernel takes no given rows.
def test_given_rows_give_the_bits_of_those_that_it_quantises(device, storage, tokens):
    arguments = moved(quantized_problem(storage, tokens), device) | {"quantize_activations": True}
    given = arguments | {"x": evenmoe.quantize(arguments["x"], "fp8_row")}
    assert evenmoe.plan_experts(**given).gate_up == evenmoe.plan_experts(**arguments).gate_up
    assert_identical(evenmoe.experts(**given), evenmoe.experts(**arguments))


def test_given_rows_compile(device):
    torch.compiler.reset()
    arguments = moved(quantized_problem("fp8_channel", 9), device)
    arguments["x"] = evenmoe.quantize(arguments["x"], "fp8_channel")
    compiled = torch.compile(evenmoe.experts, fullgraph=True, backend="aot_eager")
    assert_identical(compiled(**arguments), evenmoe.experts(**arguments))


def test_refusals():
    arguments = quantized_problem("fp8_block")
    rows = evenmoe.quantize(arguments["x"], "fp8_row")
    with pytest.raises(TypeError, match=r"x to be \[T, H\] in e4m3, .* got QuantizedTensor\(mxfp8"):
        evenmoe.experts(**arguments | {"x": evenmoe.quantize(arguments["x"], "mxfp8")})
    with pytest.raises(ValueError, match="a quantised x to be left out with a callable activation"):
        evenmoe.experts(**arguments | {"x": rows, "activation": torch.relu})
    arguments["weights"].requires_grad_()
    with pytest.raises(TypeError, match="x to hold floats when a gradient is wanted"):
        evenmoe.experts(**arguments | {"x": rows})
