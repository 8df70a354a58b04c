"""quantize() and QuantizedTensor against plain float64, byte for byte."""

import io
import json
import math
import os
import pickle
from pathlib import Path

import pytest
import torch

from evenmoe import QuantizedTensor, quantize
from evenmoe._quant import formats, name_of
from evenmoe._tools import reference
from support import FLOATS, assert_identical, each_float, embedded, moved
from support.backward import guarded_allocations
from support.quantized import (
    E4M3,
    E4M3_FNUZ,
    E5M2,
    FORMATS,
    INT4,
    MX,
    PACKED,
    STORAGES,
    as_bytes,
    block_of,
    code_values,
    each_channel,
    each_format,
    each_mx,
    magnitudes,
    plain_quantize,
    plain_values,
    rebuilt,
    stored_as,
)

ELEMENTS = {"mxfp4": torch.uint8, "mxfp8": E4M3, "mxfp8_e5m2": E5M2}
each_rounding = pytest.mark.parametrize("rounding", ["up", "down"])
each_fp8 = pytest.mark.parametrize("dtype", [E4M3, E5M2, E4M3_FNUZ], ids=str)


def wide_ranging(*shape, dtype=torch.bfloat16):
    """Rows of very different sizes, whose values reach each format's subnormals."""
    exponents = torch.randint(-8, 9, (*shape[:-1], 1)) - torch.randint(20, shape)
    return (torch.randn(shape) * 2.0**exponents).to(dtype)


def assert_parts(q, data, *others):
    own, *rest = q._parts().values()
    assert_identical(as_bytes(own), as_bytes(data))
    for got, expected in zip(rest, others, strict=True):
        assert_identical(got, expected)


def parts_of(q):
    return q._parts().values()


def assert_same_values(got, expected):
    """Bit for bit, but one NaN is as good as another."""
    got = got.cpu()
    assert torch.equal(got.isnan(), expected.isnan())
    assert_identical(got.masked_fill(got.isnan(), 0), expected.masked_fill(got.isnan(), 0))


def check(device, w, format, rounding="up", dtype=None, symmetric=True):
    with guarded_allocations():
        options = {"scale_rounding": rounding, "dtype": dtype, "symmetric": symmetric}
        q = quantize(moved(w, device), format, **options)
        decoded = [q.dequantize(out) for out in FLOATS]
    assert (name_of(q), q.shape, q.axis, q.device.type) == (format, w.shape, 2, device.type)
    assert_parts(q, *plain_quantize(w, format, rounding, dtype, symmetric))
    for got in decoded:
        assert_same_values(got, plain_values(q).float().to(got.dtype))
    return q


def test_every_format_of_the_core_is_tested():
    assert list(formats.FORMATS) == FORMATS


@each_format
@each_float
@pytest.mark.parametrize("shape", [(2, 130, 258), (3, 64, 128), (1, 1, 2), (2, 3, 1094)], ids=str)
def test_bytes_and_values(device, format, dtype, shape):
    check(device, wide_ranging(*shape, dtype=dtype), format)


@pytest.mark.parametrize("format", INT4)
@each_float
def test_zero_points_span_each_groups_own_values(device, format, dtype):
    w = wide_ranging(2, 9, 290, dtype=dtype)
    w[0, 1], w[0, 2], w[0, 3] = w[0, 1].abs(), -w[0, 2].abs(), 0
    q = check(device, w, format, symmetric=False)
    assert (q.format, q.group_size) == ("int4", block_of(format, w.shape)[1])
    assert q.zeros[0, 1:4].unique(dim=1).flatten().tolist()[::2] == [0, 0]
    steps = q.scales.cpu().double().repeat_interleave(q.group_size, 2)[..., :290]
    assert ((plain_values(q) - w).abs() <= 0.5001 * steps).all()


def test_int4_and_nvfp4_by_hand(device):
    data = torch.tensor([[0xF0, 0x18]], dtype=torch.uint8, device=device)
    scale = torch.full((1, 1), 0.5, device=device)
    assert QuantizedTensor(data, scale, "int4").dequantize().tolist() == [[-4, 3.5, 0, -3.5]]
    q = QuantizedTensor(data, scale.half(), "int4", zeros=(6 * scale).byte())
    assert q.dequantize().tolist() == [[-1.5, 6, 2.5, -1]]
    q = QuantizedTensor(data, scale.to(E4M3), "nvfp4", global_scales=6 * scale[0])
    assert q.dequantize().tolist() == [[0, -9, 0, 0.75]]


def test_the_scales_tell_the_group_size():
    for format in ("int4_g32", "int4_g64", "fp8_block_g32", "fp8_block_g64"):
        q = quantize(torch.randn(2, 70, 192), format)
        assert QuantizedTensor(q.data, q.scales, q.format).group_size == int(format[-2:])


@each_mx
def test_scales_rounded_down_saturate(device, format):
    w = wide_ranging(2, 9, 70)
    q = check(device, w, format, "down")
    assert (plain_values(q).abs().amax(2) <= w.abs().amax(2)).all()


@each_fp8
def test_each_fp8_type(device, dtype):
    assert check(device, wide_ranging(3, 131, 67), "fp8", dtype=dtype).data.dtype == dtype


@each_channel
@pytest.mark.parametrize("columns", [1, 31, 33, 1024, 1025, 5001])
def test_a_row_of_any_width_has_one_scale(device, format, columns):
    w = wide_ranging(2, 11, columns)
    w[0, 3], w[1, :, -1] = 0, 1000  # A row of zeros, and rows whose last value sets the scale.
    q = check(device, w, format)
    assert (q.scales.shape, q.scales.dtype) == ((2, 11, 1), torch.float32)
    assert q.data.dtype == (torch.int8 if format == "int8_channel" else E4M3)
    assert not q.dequantize()[0, 3].any()


def test_int8_ties_go_to_even_and_every_code_is_read(device):
    ties = torch.arange(-127, 127) + 0.5
    ends = torch.tensor([-127.0, 127])
    w = torch.cat([ties, ties.nextafter(ends[:1]), ties.nextafter(ends[1:]), ends])
    q = check(device, w[None, None], "int8_channel")
    assert q.data.flatten()[125:130].tolist() == [-2, 0, 0, 2, 2]
    codes = torch.arange(-128, 128, device=device)
    q = QuantizedTensor(codes.to(torch.int8), torch.full([1], 0.5, device=device), "int8_channel")
    assert_identical(q.dequantize(), codes / 2)


@each_format
def test_any_strides(device, format):
    w = wide_ranging(2, 5, 66 if "4" in format else 65)
    for view in (embedded(w, offset=1, padding=3), embedded(w, step=2), w[:1].expand(3, -1, -1)):
        check(device, view, format)


@each_mx
@each_rounding
def test_every_tie_and_its_neighbours(device, format, rounding):
    table = magnitudes(ELEMENTS[format]).float()
    ties = (table[1:] + table[:-1]) / 2
    near = torch.cat([table, ties, ties.nextafter(table[:1]), ties.nextafter(table[-1:])])
    near = torch.cat([near, -near])
    check(device, torch.stack([near, table[-1].expand_as(near)], 1)[None], format, rounding)


def test_fp4_ties_go_away_from_zero_and_the_low_nibble_is_first(device):
    q = quantize(torch.tensor([0.25, 2.5, 5, -0.75, -0.0, 6], device=device), "mxfp4")
    assert (q.data.tolist(), q.scales.tolist()) == ([0x51, 0xA7, 0x78], [127])
    assert q.dequantize().tolist() == [0.5, 3, 6, -1, 0, 6]


@each_mx
@each_rounding
def test_scales_at_the_ends_of_the_range(device, format, rounding):
    largest = magnitudes(ELEMENTS[format])[-1].item()
    amax = [0, largest * 2**-130, largest * 2**-126, largest, largest * (1 + 2**-22), 3e38]
    w = torch.tensor(amax)[None, :, None] * torch.tensor([1, -1, 0.5, -0.0])
    q = check(device, w, format, rounding)
    expected = [0, 1, 1, 127, 128] if rounding == "up" else [0, 0, 1, 127, 127]
    assert q.scales.flatten().tolist()[:5] == expected
    assert q.dequantize()[0, 0].signbit().tolist() == [False, True, False, True]


@each_format
@pytest.mark.parametrize("odd", [math.inf, -math.inf, math.nan, -math.nan], ids=str)
def test_a_value_that_is_not_finite_spoils_its_block_alone(device, format, odd):
    w = torch.randn(2, 130, 192)
    w[1, 129, 130] = odd
    q = quantize(w.to(device), format)
    block = block_of("fp8" if format == "nvfp4" else format, w.shape)  # Its global scale's.
    rows, columns = (
        slice(at // n * n, at // n * n + n) for at, n in zip((129, 130), block, strict=True)
    )
    spoilt = torch.zeros(w.shape, dtype=torch.bool)
    spoilt[1, rows, columns] = True
    assert torch.equal(q.dequantize().isnan().cpu(), spoilt)
    assert format not in MX or q.scales[1, 129, 4] == 255
    on_cpu = quantize(w, format)
    assert_identical(as_bytes(q.data), as_bytes(on_cpu.data))
    assert_same_values(q.scales.float(), on_cpu.scales.float())


@each_format
def test_a_host_that_flushes_subnormals_gives_the_same(format):
    w = (torch.randn(2, 3, 256) * torch.logspace(-8, 0, 256)).half()
    expected = quantize(w, format)
    values = expected.dequantize()
    torch.set_flush_denormal(True)
    try:
        q, decoded = quantize(w, format), expected.dequantize()
    finally:
        torch.set_flush_denormal(False)
    assert_parts(q, *parts_of(expected))
    assert_identical(decoded, values)


@each_format
def test_zeros_stay_zeros(device, format):
    assert not check(device, torch.zeros(2, 3, 40), format).dequantize().any()


@each_mx
def test_every_mx_code_with_every_scale(device, format):
    codes = torch.arange(256, dtype=torch.uint8)
    data, scales = codes.repeat(1, 256, 1), codes[None, :, None]
    scales = scales.repeat(1, 1, 16 if format == "mxfp4" else 8)
    q = QuantizedTensor(data.view(ELEMENTS[format]).to(device), scales.to(device), format)
    for dtype in FLOATS:
        assert_same_values(q.dequantize(dtype), plain_values(q).to(dtype))


@each_mx
def test_every_finite_mx_code_round_trips(device, format):
    values = code_values(ELEMENTS[format])
    codes = values.isfinite().nonzero()[:, 0]
    w = torch.stack([values[codes], values[codes].max().expand(len(codes))], 1).float()
    q = quantize(w.to(device), format)
    first = as_bytes(q.data)[:, 0]
    assert (first & 15 if format == "mxfp4" else first).tolist() == codes.tolist()
    assert_identical(q.dequantize(), w)


@each_fp8
def test_every_fp8_code_round_trips(device, dtype):
    codes, values = torch.arange(256, dtype=torch.uint8), code_values(dtype).float()
    q = QuantizedTensor(codes.view(dtype).to(device), torch.ones(1, device=device), "fp8")
    assert_same_values(q.dequantize(), values)
    finite = values.isfinite()
    assert_parts(quantize(values[finite].to(device), "fp8", dtype=dtype), codes[finite], q.scales)


@each_mx
def test_a_round_trip_is_within_the_mx_tolerance(device, format):
    w = torch.randn(64, 256, device=device)
    deviation = reference.deviation(quantize(w, format).dequantize(), w)
    assert deviation.within(reference.Deviation(max=0.5, rms=0.15))


@pytest.mark.skipif("EVENMOE_MX_BYTES" not in os.environ, reason="EVENMOE_MX_BYTES is not set")
def test_the_bytes_of_triton_kernels_reference(device):
    cases = list(map(json.loads, Path(os.environ["EVENMOE_MX_BYTES"]).read_text().splitlines()))
    assert cases
    for case in cases:
        x = torch.tensor(case["x"], device=device)
        q = quantize(x, case["format"], scale_rounding=case["scale_rounding"])
        assert as_bytes(q.data).tolist() == case["data"]
        assert q.scales.tolist() == case["scales"]
        assert q.dequantize().tolist() == case["decoded"]


@each_format
def test_a_gpu_gives_the_cpus_bytes(gpu, format):
    w = wide_ranging(3, 1000, 1410, dtype=torch.float32)
    expected = quantize(w, format)
    assert_parts(quantize(w.to(gpu), format), *parts_of(expected))


@each_float
@pytest.mark.parametrize("axis", [1, 2])
def test_aligned_blocks_give_them_too(gpu, axis, dtype):
    """They have a kernel of their own, for fp8 training."""
    w = wide_ranging(3, 272, 400, dtype=dtype)
    w[0, 5, 7], w[1, 200, 300], w[2, :128, :128], w[2, 130] = torch.nan, torch.inf, 0, -0.0
    expected = quantize(w, "fp8_block", axis=axis)
    assert_parts(quantize(w.to(gpu), "fp8_block", axis=axis), *parts_of(expected))


@each_format
@pytest.mark.parametrize("shape", [(70,), (34, 130), (4, 130, 36), (2, 34, 4, 2, 6)], ids=str)
def test_any_axis_of_any_rank(device, format, shape):
    w, rank = wide_ranging(*shape), len(shape)
    for axis in range(
        -min(rank, 2) if format.partition("_g")[0] in ("fp8", "fp8_block") else -rank, 0
    ):
        q, last = quantize(w.to(device), format, axis=axis), w.movedim(axis, -1)
        flat = quantize(last.reshape(-1, *(1, *last.shape)[-2:]), format)
        assert (q.shape, q.axis, q.data.stride(axis)) == (w.shape, rank + axis, 1)
        assert_identical(q.dequantize().movedim(axis, -1), flat.dequantize().view(last.shape))
        scales = q.scales if format == "fp8" else q.scales.movedim(axis, -1)
        assert_identical(scales.flatten(), flat.scales.flatten())
        again = rebuilt(q, torch.Tensor.contiguous)
        assert_identical(again.dequantize(), q.dequantize())


@each_format
@pytest.mark.parametrize("shape", [(0,), (0, 4, 32), (2, 0, 32), (2, 4, 0)], ids=str)
def test_empty_tensors(device, format, shape):
    q = quantize(torch.empty(shape, device=device), format)
    assert q.dequantize().shape == q.shape == shape
    assert q.scales.float().isfinite().all()


@pytest.mark.parametrize(
    "shape", [(1, 2), (2, 32, 64), (3, 33, 66), (2, 17, 34), (1, 95, 2880), (0, 5, 6)], ids=str
)
@pytest.mark.parametrize("scale_limit", [1, 130, 255, 256])
def test_the_fast_layout_is_reversible(device, shape, scale_limit):
    *outer, columns = shape
    data = torch.randint(256, (*outer, columns // 2), dtype=torch.uint8)
    scales = torch.randint(scale_limit, (*outer, -(-columns // 32)), dtype=torch.uint8)
    on_cpu = QuantizedTensor(data, scales, "mxfp4")
    parts = (moved(embedded(part, offset=1, padding=1, fill=9), device) for part in (data, scales))
    standard = QuantizedTensor(*parts, "mxfp4")
    with guarded_allocations():
        fast = standard.with_layout("fast")
        assert (fast.layout, fast.shape) == ("fast", shape)
        assert_parts(fast, data, scales)
    assert_same_values(fast.dequantize(), on_cpu.dequantize())
    assert_identical(fast._stored[0], on_cpu.with_layout("fast")._stored[0])  # Padding included.


@pytest.mark.parametrize("shape", [(1, 2), (3, 33, 66), (2, 17, 146), (1, 64, 320)], ids=str)
@pytest.mark.parametrize("storage", PACKED[1:])
def test_the_fast_layout_keeps_any_bytes(device, storage, shape):
    on_cpu = stored_as(torch.randn(shape), storage.removesuffix("-fast"))
    for part in parts_of(on_cpu):
        part.view(torch.uint8).random_()
    with guarded_allocations():
        fast = moved(on_cpu, device).with_layout("fast")
        assert_parts(fast, *parts_of(on_cpu))
    assert_same_values(fast.dequantize(), on_cpu.dequantize())
    assert_identical(fast._stored[0], on_cpu.with_layout("fast")._stored[0])  # Padding included.
    assert rebuilt(fast)._stored[0].is_set_to(fast._stored[0])


@pytest.mark.parametrize(
    ("shape", "tight"),
    [((2, 64, 128), True), ((1, 96, 2880), True), ((2, 64, 96), True), ((2, 64, 32), False)],
)
def test_a_gpu_takes_the_fast_layout_unless_it_wastes_memory(device, shape, tight):
    on_cpu = quantize(torch.randn(shape), "mxfp4")
    q = on_cpu.to(device)
    assert q.layout == ("fast" if tight and device.type == "cuda" else "standard")
    assert on_cpu.nbytes == math.prod(shape) * 17 // 32 <= q.nbytes
    assert q.nbytes <= (1.03 if shape[2] % 64 == 0 else 1.4) * on_cpu.nbytes
    assert q.to(device.type) is q
    assert q.to("cpu").layout == "standard"
    assert_parts(q.to("cpu"), on_cpu.data, on_cpu.scales)


def each_storage_of(w):
    for storage in STORAGES:
        yield stored_as(w, storage).with_layout("fast" if storage in PACKED else "standard")


def test_slices_and_transposes_are_views(device):
    for q in each_storage_of(wide_ranging(5, 130, 36).to(device)):
        values, view = q.dequantize(), q.transpose(-1, 1)[1:4]
        assert (view.shape, view.axis) == ((3, 36, 130), 1)
        assert view._stored[0].data_ptr() == q._stored[0][1].data_ptr()
        assert_identical(view.dequantize(), values[1:4].mT)
        assert_identical(as_bytes(view.data), as_bytes(q.data[1:4].mT))
        if q.layout == "standard" and q.format not in ("fp8", "fp8_block"):
            for axes in ((0, 1), (2, 0)):
                assert_identical(q.transpose(*axes).dequantize(), values.transpose(*axes))


def test_it_is_saved_in_the_standard_layout(device):
    for q in each_storage_of(wide_ranging(2, 36, 64).to(device)):
        q, file = q.transpose(1, 2), io.BytesIO()
        assert_identical(q.__getstate__()["data"], as_bytes(q.data))
        torch.save(q, file)
        file.seek(0)
        for loaded in (torch.load(file, weights_only=True), pickle.loads(pickle.dumps(q))):
            assert (loaded.format, loaded.shape, loaded.axis) == (q.format, q.shape, 1)
            assert_parts(loaded, *parts_of(q))


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "int8_channel", "nvfp4"])
def test_compiles_and_has_meta_shapes(device, format):
    def round_trip(w):
        return quantize(w, format, axis=1).dequantize(torch.float16)

    torch.compiler.reset()
    w = torch.randn(2, 64, 32, device=device)
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical(compiled(w), round_trip(w))
    assert quantize(w.to("meta"), format).scales.shape == quantize(w, format).scales.shape


@each_format
def test_a_graph_replays(gpu, format):
    w, graph = torch.randn(2, 64, 192, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decoded = quantize(w, format).dequantize()
    for size in (3, 0.1):
        w.normal_(std=size)
        graph.replay()
        assert_identical(decoded, quantize(w, format).dequantize())


W = torch.ones(2, 3, 64)
BYTES = torch.zeros(2, 3, 32, dtype=torch.uint8)
REFUSALS = {
    "format to be one of mxfp4, .* got 'int3'": lambda: quantize(W, "int3"),
    "group_size to be 128 or 64 or 32 for int4, got 48": lambda: quantize(W, "int4", group_size=48),
    "group_size to be 32 for mxfp4, got 64": lambda: quantize(W, "mxfp4", group_size=64),
    "symmetric to be True for nvfp4": lambda: quantize(W, "nvfp4", symmetric=False),
    r"int4 scales to have shape \[2, 3, 1\]": lambda: QuantizedTensor(
        torch.zeros(2, 3, 48).byte(),
        W[..., :2],
        "int4",  # Groups of 48, or of 64?
    ),
    r"zeros to have shape \[2, 3, 1\]": lambda: QuantizedTensor(
        BYTES, W[..., :1], "int4", zeros=BYTES
    ),
    "zeros to be left out for mxfp4": lambda: rebuilt(quantize(W, "mxfp4"), zeros=BYTES),
    "global_scales to be given for nvfp4": lambda: rebuilt(
        quantize(W, "nvfp4"), global_scales=None
    ),
    r"global_scales to have shape \[2\] .* or \[2, 3, 1\]": lambda: rebuilt(
        quantize(W, "nvfp4"), global_scales=W[..., 0]
    ),
    r"input_scales to have shape \[2\]": lambda: quantize(W, "fp8", input_scales=W[0, 0]),
    "input_scales to be float32, got float16": lambda: quantize(W, "fp8", input_scales=W.half()),
    "has no fp32 scales": lambda: QuantizedTensor(BYTES, W[..., :1], "int4").with_layout("fast"),
    "w to be of type Tensor, got list": lambda: quantize([1.0], "fp8"),
    "w to be float32, float16 or bfloat16, got float64": lambda: quantize(W.double(), "fp8"),
    "w to have an axis, got a scalar": lambda: quantize(W.sum(), "fp8"),
    r"even length along axis 1 for mxfp4, got \[2, 3, 64\]": lambda: quantize(W, "mxfp4", axis=1),
    "axis to be from -3 to 2, got 3": lambda: quantize(W, "mxfp8", axis=3),
    "axis to be one of the last two for fp8, got 0": lambda: quantize(W, "fp8", axis=0),
    "scale_rounding to be one of up, down": lambda: quantize(W, "mxfp4", scale_rounding="even"),
    "scale_rounding to be up for fp8": lambda: quantize(W, "fp8", scale_rounding="down"),
    "dtype for mxfp8 to be float8_e4m3fn": lambda: quantize(W, "mxfp8", dtype=E5M2),
    "dtype to be float32, .* got torch.int8": lambda: quantize(W, "fp8").dequantize(torch.int8),
    r"scales to have shape \[2, 3, 2\]": lambda: QuantizedTensor(BYTES, BYTES, "mxfp4"),
    r"scales to have shape \[2, 3, 1\]": lambda: QuantizedTensor(
        W.char(), W[..., 0], "int8_channel"
    ),
    "data to be int8, got uint8": lambda: QuantizedTensor(BYTES, W, "int8_channel"),
    "scales to be uint8, got float32": lambda: QuantizedTensor(BYTES, W, "mxfp4"),
    "data to be float8_e4m3fn, got uint8": lambda: QuantizedTensor(BYTES, W, "fp8_block"),
    "scales to be on cpu like data": lambda: QuantizedTensor(BYTES, BYTES.to("meta"), "mxfp4"),
    "fast layout to be a 4-bit matrix": lambda: quantize(W, "fp8").with_layout("fast"),
    "layout to be one of standard, fast": lambda: quantize(W, "fp8").with_layout("swizzled"),
    "the axes to be the last two for fp8": lambda: quantize(W, "fp8").transpose(0, 1),
    "an index to be of type slice, got int": lambda: quantize(W, "fp8")[0],
    "sliced to be a stack": lambda: quantize(W[0], "fp8")[:1],
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=f": expected .*{message}"):
        REFUSALS[message]()
