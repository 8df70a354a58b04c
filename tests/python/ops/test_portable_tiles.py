"""Each tile of the mma.sync kernels, in each format. All SMs but two idle, so that a block takes
many tiles."""

import pytest
import torch

import evenmoe
from evenmoe import Activation, ops
from evenmoe._tools import reference
from evenmoe._torch import devices
from support import GATES, assert_close, assert_identical, moved
from support.quantized import PACKED, dequantized, plain_values, stored_as, uneven

BYTES = ["fp8", "fp8_block", "fp8_block_g64", "fp8_block_g32", "mxfp8"]
TUNED = [*PACKED, *BYTES, "fp8_channel", "int8_channel"]
# By the tile's rows: groups for each count of granules, and of more than one tile.
COUNTS = {
    16: [1, 0, 9, 2, 17],
    64: [5, 20, 0, 40, 64, 70],
    128: [7, 20, 40, 60, 75, 90, 0, 110, 128, 300],
}
EXPERTS = 10
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def on_two_sms(gpu, **settings):
    idle = devices.info(gpu).processors - 2
    return ops.MatmulSettings(kernel="portable", idle_sms=idle, **settings)


def placed(w, gpu):
    """[E, N, K] as grouped_matmul takes it."""
    return moved(w, gpu).transpose(1, 2)


def check_every_tile(gpu, x, w, dtype, gate="halves", biased=True):
    """Groups take the first of x's rows, so every tile must give those the same bits."""
    activation, bias = Activation(**GATES[gate]), torch.randn(w.shape[:2]) * biased
    exact = dequantized({"x": torch.empty(0, dtype=dtype), "gate_up": w, "down": None})["gate_up"]
    values = plain_values(x) if isinstance(x, evenmoe.QuantizedTensor) else x.double()
    common = {"x": moved(x, gpu), "w": placed(w, gpu), "bias": bias.to(gpu) if biased else None}
    common |= {"activation": activation, "precision": ops.Precision(out_dtype=dtype)}

    # Weights with block scales have no wide tile, unless the rows are fp8.
    is_scaled = getattr(w, "format", "") in ("fp8_block", "mxfp8") and type(x) is torch.Tensor
    first_rows = []
    for height in (16, 64) if is_scaled else COUNTS:
        counts = COUNTS[height] + [1] * (EXPERTS - len(COUNTS[height]))
        sources = torch.cat([torch.arange(count) for count in counts]).int().to(gpu)
        arguments = common | {"gather": ops.GatherIndex(sources, sources)}
        arguments["offs"] = torch.tensor(counts).cumsum(0).int().to(gpu)
        arguments["settings"] = on_two_sms(gpu, block_m=height)
        y = ops.grouped_matmul(**arguments)
        sums = [values[:count] @ exact[e].double().T + bias[e] for e, count in enumerate(counts)]
        assert_close(y, reference.activate(torch.cat(sums), activation))
        first_rows.append(y[0])
    for row in first_rows[1:]:
        assert_identical(row, first_rows[0])


def operands(dtype, channels, depth=576):
    """More steps than any ring has stages, and a last tile of channels that is not full."""
    w = uneven(torch.randn(EXPERTS, channels, depth) / depth**0.5)
    return torch.randn(max(COUNTS[128]), depth).to(dtype), w.to(dtype)


@each_half
@pytest.mark.parametrize("storage", TUNED)
def test_quantized_weights(gpu, storage, dtype):
    x, w = operands(dtype, 384 if storage == "fp8_block" else 448)
    check_every_tile(gpu, x, stored_as(w, storage), dtype)


@each_half
@pytest.mark.parametrize("storage", ["fp8", "fp8_block", "fp8_channel"])
def test_fp8_rows(gpu, storage, dtype):
    x, w = operands(dtype, 384, 1168)
    check_every_tile(gpu, evenmoe.quantize(x, "fp8_row"), stored_as(w, storage), dtype)


@each_half
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
def test_plain_weights_that_end_inside_a_step_and_an_atom(gpu, dtype, gate, transposed, biased):
    x, w = operands(dtype, 368, 584)
    check_every_tile(gpu, x, w.mT.contiguous().mT if transposed else w, dtype, gate, biased)


@pytest.mark.parametrize("gate", ["interleaved", "ungated"])
@pytest.mark.parametrize("storage", ["nvfp4-fast", "mxfp8", "fp8_block", "int8_channel"])
def test_other_gates_on_quantized_weights(gpu, storage, gate):
    x, w = operands(torch.bfloat16, 496, 160)
    check_every_tile(gpu, x, stored_as(w, storage), torch.bfloat16, gate)


@pytest.mark.parametrize("height", COUNTS)
def test_a_block_finds_its_tiles_among_many_groups(gpu, height):
    """More tiles than its table holds, in more groups than it searches at once."""
    counts = torch.randint(3, (700,)) * torch.randint(30, (700,))
    counts[[5, 300]] = 70 * height
    x, w = torch.randn(int(counts.sum()), 8).bfloat16(), torch.randn(700, 8, 8).bfloat16()
    offs, settings = counts.cumsum(0).int().to(gpu), on_two_sms(gpu, block_m=height)
    y = ops.grouped_matmul(x.to(gpu), placed(w, gpu), offs=offs, settings=settings)
    assert_close(y, (w.double().repeat_interleave(counts, 0) @ x.double()[..., None])[..., 0])


def read_out(device, kernel, q, dtype):
    """Each value of one [N, K] matrix, from both passes over one-hot rows."""
    rows, columns = q.shape[1:]

    def through(x, down):
        picks = torch.zeros(len(x), 1, dtype=torch.int32), torch.ones(len(x), 1)
        tensors = moved((*picks, q, down[None].to(dtype)), device)
        return evenmoe.experts(
            x, *tensors, activation=Activation("identity", gated=False), kernel=kernel
        )

    x = torch.eye(columns, dtype=dtype, device=device).requires_grad_()
    y = through(x, torch.eye(columns, rows))
    (grad,) = torch.autograd.grad(y, x, x.detach())
    return y.detach().cpu()[:, :rows].T, grad.cpu()[:rows]


@each_half
@pytest.mark.parametrize("storage", TUNED)
def test_both_passes_round_a_weight_only_once(target, storage, dtype):
    """Rows differ widely in size, which the backward pass meets along its depth."""
    sizes = 2.0 ** torch.randint(-4, 9, (1, 160, 1))
    q = stored_as((torch.randn(1, 160, 320) * sizes).to(dtype), storage)
    info = torch.finfo(dtype)
    for got in read_out(*target, q, dtype):
        torch.testing.assert_close(
            got.double(), plain_values(q)[0], rtol=0.505 * info.eps, atol=info.tiny
        )


@each_half
def test_every_mxfp8_scale_rounds_an_element_once(gpu_target, dtype):
    """A channel has one element, since an infinite one would spread."""
    some = torch.tensor([0x00, 0x01, 0x07, 0x0B, 0x38, 0xBF, 0x7E, 0x7F], dtype=torch.uint8)
    codes = torch.zeros(256 * len(some), 128, dtype=torch.uint8)
    codes[:, 0] = some.repeat(256)
    scales = torch.full((len(codes), 4), 127, dtype=torch.uint8)
    scales[:, 0] = torch.arange(256).repeat_interleave(len(some))
    w = evenmoe.QuantizedTensor(codes.view(torch.float8_e4m3fn)[None], scales[None], "mxfp8")
    gpu, x = gpu_target.device, torch.eye(1, 128, dtype=dtype)
    offs, settings = (
        torch.tensor([1], dtype=torch.int32),
        ops.MatmulSettings(kernel=gpu_target.kernel),
    )
    y = ops.grouped_matmul(x.to(gpu), placed(w, gpu), offs=offs.to(gpu), settings=settings)
    expected = w.dequantize(torch.float32)[0, :, 0].to(dtype)
    tiny = torch.finfo(torch.float32).tiny
    torch.testing.assert_close(y[0].cpu(), expected, rtol=0, atol=tiny, equal_nan=True)


@each_half
def test_every_e4m3_code_is_widened_exactly(gpu, dtype):
    """Before sm_89 no instruction does it. A NaN would spread, so a channel has one code."""
    codes = torch.zeros(256, 16, dtype=torch.uint8)
    codes[:, :2] = torch.arange(256)[:, None]
    data = codes.view(torch.float8_e4m3fn)
    w = evenmoe.QuantizedTensor(data[None], torch.ones(1, 256, 1), "fp8_channel")
    x, offs = torch.eye(2, 16, dtype=dtype), torch.tensor([2], dtype=torch.int32)
    y = ops.grouped_matmul(x.to(gpu), placed(w, gpu), offs=offs.to(gpu), settings=on_two_sms(gpu))
    torch.testing.assert_close(y.cpu(), data[:, :2].to(dtype).T, rtol=0, atol=0, equal_nan=True)
