"""The quantised formats in plain float64, and problems for experts() that use them."""

import pytest
import torch
from torch.nn import functional

import evenmoe
from evenmoe import QuantizedTensor
from support import moved, problem

E4M3, E5M2, E4M3_FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
MX = ["mxfp4", "mxfp8", "mxfp8_e5m2"]
CHANNEL = ["fp8_channel", "int8_channel"]
FORMATS = [*MX, "fp8", "fp8_block", "fp8_row", *CHANNEL]
# "fast" is MXFP4 in the fast layout.
STORAGES = ["fast", *FORMATS]
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)

each_mx = pytest.mark.parametrize("format", MX)
each_channel = pytest.mark.parametrize("format", CHANNEL)
each_format = pytest.mark.parametrize("format", FORMATS)


def as_bytes(tensor):
    return tensor.cpu().view(torch.uint8)


def code_values(dtype):
    """What each code stands for; uint8 means e2m1."""
    if dtype == torch.uint8:
        return torch.cat([FP4, -FP4])
    return torch.arange(256, dtype=torch.uint8).view(dtype).double()


def magnitudes(dtype):
    """The finite values of the codes without a sign, which ascend."""
    values = code_values(dtype)
    values = values[: len(values) // 2]
    return values[values.isfinite()]


def nearest_codes(values, dtype):
    """Saturates. Ties go to the even code, but away from zero in e2m1."""
    if dtype == torch.int8:
        return values.round().clamp(-127, 127).to(dtype).view(torch.uint8)
    table, size = magnitudes(dtype), values.abs().contiguous()
    midpoints = (table[1:] + table[:-1]) / 2
    low, high = (torch.searchsorted(midpoints, size, right=right) for right in (False, True))
    if dtype == torch.uint8:
        return (high + 8 * values.signbit()).to(torch.uint8)
    codes = torch.where(low % 2 == 0, low, high)
    negative = values.signbit() & ((codes > 0) | (dtype != E4M3_FNUZ))
    return (codes + 128 * negative).to(torch.uint8)


def block_of(format, shape):
    if format == "fp8":
        return shape[-2:]
    if format in CHANNEL:
        return 1, shape[-1]
    return {"fp8_block": (128, 128), "fp8_row": (1, 128)}.get(format, (1, 32))


def spread(scales, format, shape):
    """The scale of each value, for blocks along the last axis."""
    if format == "fp8":
        return scales[..., None, None].expand(len(scales), *shape[-2:]).reshape(-1, *shape[-2:])
    height, width = block_of(format, shape)
    whole = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
    return whole[..., : shape[-2], : shape[-1]]


def plain_quantize(w, format, rounding="up", dtype=None):
    """The bytes of the elements, and the scales, of a finite stack [E, N, K]."""
    others = {"mxfp4": torch.uint8, "mxfp8_e5m2": E5M2, "int8_channel": torch.int8}
    dtype = dtype or others.get(format, E4M3)
    height, width = block_of(format, w.shape)
    padded = functional.pad(w.float().abs(), (0, -w.shape[2] % width, 0, -w.shape[1] % height))
    amax = padded.unflatten(2, (-1, width)).unflatten(1, (-1, height)).amax((2, 4))
    ratio = amax / magnitudes(dtype)[-1].float()
    if format in MX:
        exponent = ratio.double().log2()
        exponent = exponent.ceil().clamp(min=-126) if rounding == "up" else exponent.floor()
        scales = torch.where(ratio == 0, 0, exponent + 127).clamp(min=0)
        factors = torch.where(scales == 0, 0, 2 ** (127 - scales))
        codes = nearest_codes(w.double() * spread(factors, format, w.shape), dtype)
        packed = codes[..., ::2] | codes[..., 1::2] << 4 if format == "mxfp4" else codes
        return packed, scales.to(torch.uint8)
    scales = ratio.clamp(min=2.0**-126)
    scales = scales.flatten() if format == "fp8" else scales
    return nearest_codes((w.float() / spread(scales, format, w.shape)).double(), dtype), scales


def plain_values(q):
    """Of a stack with blocks along its last axis, in float64 on the CPU."""
    data, scales = q.data, q.scales.cpu().double()
    codes = as_bytes(data).long()
    if q.format == "mxfp4":
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    if q.format in MX:
        scales = torch.where(scales == 255, torch.nan, 2 ** (scales - 127))
    return code_values(data.dtype)[codes] * spread(scales, q.format, q.shape)


def stored_as(weights, storage):
    if storage == "fast":
        return evenmoe.quantize(weights, "mxfp4").with_layout("fast")
    return weights if storage == "plain" else evenmoe.quantize(weights, storage)


def uneven(weights):
    """Blocks and experts of different sizes, so that a wrong scale shows."""
    experts, rows, columns = weights.shape
    factors = 0.4 + torch.rand(experts, -(-rows // 128), -(-columns // 128))
    return (weights * spread(factors, "fp8_block", weights.shape)).to(weights.dtype)


def quantized(arguments, storage, down_storage=None):
    storages = {"gate_up": storage, "down": down_storage or storage}
    return arguments | {
        name: stored_as(uneven(arguments[name]), storages[name]) for name in storages
    }


def quantized_problem(storage, *sizes, **options):
    return quantized(problem(*sizes, **options), storage)


def dequantized(arguments):
    """With float64 weights, for the reference."""
    return {
        name: plain_values(value) if isinstance(value, QuantizedTensor) else value
        for name, value in arguments.items()
    }


def routing_gradient_as_run(arguments, grad, device, kernel="auto"):
    """From each pick's output, in which the result is linear, and so with the same fp8 codes."""
    placed, columns = moved(arguments, device), []
    placed["x"] = placed["x"].detach().requires_grad_()  # So that the same kernels run.
    for pick in torch.eye(arguments["ids"].shape[1], device=device):
        y = evenmoe.experts(**placed | {"weights": pick.expand_as(placed["ids"])}, kernel=kernel)
        columns.append((y.detach().cpu().double() * grad.cpu()).sum(1))
    return torch.stack(columns, 1)


def hopper_takes(arguments):
    """Whether the Hopper kernels must run this forward pass. They may refuse any other."""
    formats = {"fp8", "fp8_block"} | (set() if arguments.get("quantize_activations") else {"mxfp4"})

    def takes(q):
        if not isinstance(q, QuantizedTensor) or q.format not in formats:
            return False
        stored = q.layout == "fast" or (q.data.dtype == E4M3 and q.data.is_contiguous())
        return stored and all(size % 64 == 0 for size in q.shape[1:])

    weights = arguments["gate_up"], arguments["down"]
    return arguments["x"].dtype == torch.bfloat16 and all(map(takes, weights))


def skip_unless_taken(target, arguments):
    if target.kernel.startswith("hopper") and not hopper_takes(arguments):
        pytest.skip("not a case for the Hopper kernels")
