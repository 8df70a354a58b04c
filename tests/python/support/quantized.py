"""The quantised formats in plain float64, and problems for experts() that use them."""

import pytest
import torch
from torch.nn import functional

import evenmoe
from evenmoe import QuantizedTensor
from evenmoe._quant import name_of
from evenmoe._tools import reference
from support import moved, problem

E4M3, E5M2, E4M3_FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
MX = ["mxfp4", "mxfp8", "mxfp8_e5m2"]
CHANNEL = ["fp8_channel", "int8_channel"]
FINE = ["fp8_block_g64", "fp8_block_g32"]
INT4 = ["int4", "int4_g64", "int4_g32"]
FOUR_BIT = ["mxfp4", *INT4, "nvfp4"]
FORMATS = [*MX, "fp8", "fp8_block", "fp8_row", *CHANNEL, *FINE, *INT4, "nvfp4"]
# A storage is a format and its variations: the fast layout, zero points, and scales of the other
# 16-bit type than the weights had. "fast" alone is MXFP4's.
PACKED = ["fast", "nvfp4-fast", "int4-fast", "int4_g32-zeros-fast", "int4_g64-zeros-other-fast"]
STORAGES = [*PACKED, *(name for name in FORMATS if name != "int4_g64"), "int4_g64-zeros"]
# Those with kernels of their own on Hopper, and whether the activations are quantised.
SERVED = [
    *((storage, False) for storage in PACKED[:4]),
    *(
        (storage, False)
        for storage in ("fp8_block", "fp8_block_g32", "mxfp8", "fp8_channel", "int8_channel")
    ),
    *((storage, True) for storage in ("fp8_block", "fp8", "fp8_channel", "fast", "int4-fast")),
]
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
    family, _, group = format.partition("_g")
    width = int(
        group or {"fp8_block": 128, "fp8_row": 128, "int4": 128, "nvfp4": 16}.get(family, 32)
    )
    return width if family == "fp8_block" else 1, width


def spread(scales, format, shape):
    """The scale of each value, for blocks along the last axis."""
    if format == "fp8":
        return scales[..., None, None].expand(len(scales), *shape[-2:]).reshape(-1, *shape[-2:])
    height, width = block_of(format, shape)
    whole = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
    return whole[..., : shape[-2], : shape[-1]]


def largest_in_blocks(values, format):
    """Of values that are not negative."""
    height, width = block_of(format, values.shape)
    padded = functional.pad(values, (0, -values.shape[2] % width, 0, -values.shape[1] % height))
    return padded.unflatten(2, (-1, width)).unflatten(1, (-1, height)).amax((2, 4))


def in_pairs(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def plain_int4(w, format, symmetric):
    dtype, w = torch.float16 if w.dtype == torch.float16 else torch.bfloat16, w.float()
    below, above = (largest_in_blocks(side.clamp(min=0), format) for side in (-w, w))
    exact = torch.maximum(below, above) / 7.5 if symmetric else below / 15 + above / 15
    exact = exact.clamp(min=2.0**-126)
    nearest = exact.to(dtype)
    scales = (nearest.view(torch.int16) + (nearest.float() < exact)).view(dtype)
    zeros = torch.full_like(exact, 8) if symmetric else (below / scales).round()
    codes = (w / spread(scales, format, w.shape)).round() + spread(zeros, format, w.shape)
    parts = in_pairs(codes.clamp(int(symmetric), 15).long()), scales
    return parts if symmetric else (*parts, zeros.to(torch.uint8))


def plain_nvfp4(w):
    w = w.float()
    whole = (w.abs().amax((1, 2), keepdim=True) / (6 * 448)).clamp(min=2.0**-117)
    scales = nearest_codes((largest_in_blocks(w.abs(), "nvfp4") / 6 / whole).double(), E4M3)
    steps = spread(scales.view(E4M3).float() * whole, "nvfp4", w.shape)
    codes = nearest_codes(torch.where(steps > 0, w / steps, 0).double(), torch.uint8)
    return in_pairs(codes), scales.view(E4M3), whole.expand(-1, w.shape[1], 1)


def plain_quantize(w, format, rounding="up", dtype=None, symmetric=True):
    """The bytes of the elements, the scales and any extra, of a finite stack [E, N, K]."""
    if format in INT4:
        return plain_int4(w, format, symmetric)
    if format == "nvfp4":
        return plain_nvfp4(w)
    others = {"mxfp4": torch.uint8, "mxfp8_e5m2": E5M2, "int8_channel": torch.int8}
    dtype = dtype or others.get(format, E4M3)
    ratio = largest_in_blocks(w.float().abs(), format) / magnitudes(dtype)[-1].float()
    if format in MX:
        exponent = ratio.double().log2()
        exponent = exponent.ceil().clamp(min=-126) if rounding == "up" else exponent.floor()
        scales = torch.where(ratio == 0, 0, exponent + 127).clamp(min=0)
        factors = torch.where(scales == 0, 0, 2 ** (127 - scales))
        codes = nearest_codes(w.double() * spread(factors, format, w.shape), dtype)
        return in_pairs(codes) if format == "mxfp4" else codes, scales.to(torch.uint8)
    scales = ratio.clamp(min=2.0**-126)
    scales = scales.flatten() if format == "fp8" else scales
    return nearest_codes((w.float() / spread(scales, format, w.shape)).double(), dtype), scales


def plain_values(q):
    """Of a stack with blocks along its last axis, in float64 on the CPU."""
    data, scales, format = q.data, q.scales.cpu().double(), name_of(q)
    codes = as_bytes(data).long()
    if data.dtype == torch.uint8:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    if format in MX:
        scales = torch.where(scales == 255, torch.nan, 2 ** (scales - 127))
    if format == "nvfp4":
        scales = (scales * q.global_scales.cpu()).float().double()
    elements = code_values(data.dtype)[codes]
    if format in INT4:
        elements = codes - (8 if q.zeros is None else spread(q.zeros.cpu(), format, q.shape))
    return elements * spread(scales, format, q.shape)


def rebuilt(q, change=lambda part: part, **replaced):
    """Through the constructor, from its parts or others."""
    parts = {name: change(part) for name, part in q._parts().items()} | replaced
    return QuantizedTensor(**parts, format=q.format, group_size=q.group_size, axis=q.axis)


def with_input_scales(q, scales):
    return rebuilt(q, input_scales=scales).with_layout(q.layout)


def stored_as(weights, storage):
    if storage == "plain":
        return weights
    format, *options = ("mxfp4-fast" if storage == "fast" else storage).split("-")
    if "other" in options:
        weights = weights.bfloat16() if weights.dtype == torch.float16 else weights.half()
    q = evenmoe.quantize(weights, format, symmetric="zeros" not in options)
    return q.with_layout("fast") if "fast" in options else q


def uneven(weights):
    """Blocks and experts of different sizes, so that a wrong scale shows."""
    experts, rows, columns = weights.shape
    factors = 0.4 + torch.rand(experts, -(-rows // 128), -(-columns // 128))
    return (weights * spread(factors, "fp8_block", weights.shape)).to(weights.dtype)


def quantized(arguments, storage, down_storage=None):
    storages = {"gate_up": storage, "down": down_storage or storage}
    stored = {name: stored_as(uneven(arguments[name]), storages[name]) for name in storages}
    for q in stored.values():
        if getattr(q, "format", None) == "nvfp4":  # As gate and up may, each row has its own.
            q.global_scales.mul_(0.5 + torch.rand(q.global_scales.shape, device=q.device))
    return arguments | stored


def quantized_problem(storage, *sizes, **options):
    return quantized(problem(*sizes, **options), storage)


def dequantized(arguments):
    """With float64 weights, for the reference. Some formats' values are rounded to x's type."""

    def values(q):
        exact = plain_values(q)
        return (
            exact.float().to(arguments["x"].dtype).double() if name_of(q) in INT4 + FINE else exact
        )

    exact = {
        name: values(value) if isinstance(value, QuantizedTensor) else value
        for name, value in arguments.items()
    }
    whole = reference.scales_whole_rows(arguments["gate_up"], arguments["down"])
    return exact | {"whole_rows": whole} if any(whole) else exact


def takes_rounded_rows(weights):
    """Whether its product reads quantised rows as their values in x's type."""
    exact = "fp8", "fp8_block", "fp8_row", "fp8_channel"
    return isinstance(weights, QuantizedTensor) and name_of(weights) not in exact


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

    def takes(q):
        if not isinstance(q, QuantizedTensor) or q.format == "fp8_row":
            return False
        stored = q.layout == "fast" or (
            q.data.dtype in (E4M3, torch.int8) and q.data.is_contiguous()
        )
        unit = 64 if name_of(q) == "fp8_block" else 32
        return stored and all(size % unit == 0 for size in q.shape[1:])

    weights = arguments["gate_up"], arguments["down"]
    return arguments["x"].dtype != torch.float32 and all(map(takes, weights))


def skip_unless_taken(target, arguments):
    if target.kernel.startswith("hopper") and not hopper_takes(arguments):
        pytest.skip("not a case for the Hopper kernels")
