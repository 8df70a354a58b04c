"""What grouped_matmul computes."""

from dataclasses import replace

import pytest
import torch

import evenmoe
from evenmoe import Activation, ops
from evenmoe._tools import reference
from support import (
    GPT_OSS,
    SITU,
    assert_close,
    assert_identical,
    each_float,
    embedded,
    large,
    moved,
)
from support.matmul import FP8, NAN, Problem, mismatch, rounded, run, scale_for
from support.quantized import plain_values

TIGHT = reference.TOLERANCE[torch.float32]
FUSED, SPLIT = ops.MatmulSettings(fused_scatter=True), ops.MatmulSettings(split_k=3)
# Between them, every way in which a result reaches the output.
each_ending = pytest.mark.parametrize(
    ("settings", "scatter", "top_k"),
    [
        pytest.param(None, False, 2, id="direct"),
        pytest.param(None, True, 1, id="moved"),
        pytest.param(None, True, 3, id="summed"),
        pytest.param(FUSED, True, 1, id="fused"),
        pytest.param(FUSED, True, 3, id="fused-summed"),
        pytest.param(SPLIT, False, 2, id="split"),
        pytest.param(SPLIT, True, 3, id="split-summed"),
    ],
)


@each_ending
@pytest.mark.parametrize(
    "activation", [None, GPT_OSS, SITU, Activation(), Activation("gelu", gated=False)], ids=str
)
def test_the_terms_apply_in_order(device, settings, scatter, top_k, activation):
    problem = Problem(device, 37, 70, 99, experts=12, top_k=top_k, shards=3)
    betas, gammas = (problem.for_rows(torch.randn(problem.live, device=device)) for _ in range(2))
    terms = {"betas": betas, "gammas": gammas.half(), "out_alpha": 0.3, "activation": activation}
    assert problem.fault(settings, True, scatter, limit=TIGHT, **terms) is None


@pytest.mark.parametrize("mode", ["plain", "batched", "ragged"])
@each_float
def test_every_kernel_takes_every_mode(target, mode, dtype):
    problem = Problem(target.device, 45, 144, 72, mode, dtype)
    settings, moves = ops.MatmulSettings(kernel=target.kernel), mode != "batched"
    terms = {"gammas": problem.gammas, "activation": GPT_OSS}
    if dtype == torch.float32 and target.kernel.startswith("hopper"):
        with pytest.raises(evenmoe.InapplicableError, match=f"{target.kernel}.* needs"):
            problem.fault(settings)
        return
    assert problem.fault(settings) is None
    assert problem.fault(settings, moves, moves, **terms) is None


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 257, 5), (130, 7, 131)], ids=str)
@pytest.mark.parametrize("mode", ["plain", "batched", "ragged"])
def test_no_size_needs_alignment(device, mode, sizes):
    assert Problem(device, *sizes, mode, torch.bfloat16).fault() is None


@pytest.mark.parametrize("mode", ["plain", "batched", "ragged"])
@pytest.mark.parametrize("sizes", [(0, 6, 8), (5, 0, 8), (5, 6, 0)], ids=str)
def test_a_size_may_be_zero(device, mode, sizes):
    problem = Problem(device, *sizes, mode)
    for moves in {False, mode != "batched"}:
        y = ops.grouped_matmul(**problem.arguments(moves, moves))
        rows = problem.results()
        assert_close(problem.live_rows(y, moves), problem.summed(rows) if moves else rows)


def test_two_matmuls_make_the_layer(device):
    x, logits = torch.randn(50, 64, device=device), torch.randn(50, 8, device=device)
    first, second = (torch.randn(8, 64, n, device=device) / 8 for n in (128, 64))
    biases = [torch.randn(8, n, device=device) for n in (128, 64)]
    routing, gather, scatter = ops.routing(logits, 3)
    hidden = ops.grouped_matmul(x, first, biases[0], routing, gather, activation=GPT_OSS)
    y = ops.grouped_matmul(
        hidden, second, biases[1], routing, scatter=scatter, gammas=routing.gate_scal
    )
    top, ids = logits.topk(3)
    layer = {"gate_up_bias": biases[0], "down_bias": biases[1], "activation": GPT_OSS}
    assert_close(y, reference.experts(x, ids, top.softmax(1), first.mT, second.mT, **layer))


@pytest.mark.parametrize("settings", [None, SPLIT], ids=["default", "split"])
def test_offsets_may_cut_a_gather_that_repeats_rows(device, settings):
    x, w = torch.randn(3, 16, device=device).half(), torch.randn(2, 16, 8, device=device).half()
    tokens, offs = torch.randint(3, [200], device=device), torch.tensor([70, 150], device=device)
    gather = ops.GatherIndex(tokens, tokens)
    y = run((200, 8), x.dtype, device, x=x, w=w, gather=gather, offs=offs, settings=settings)
    x, w = x[tokens].double(), w.double()
    assert_close(y[:150], torch.cat([x[:70] @ w[0], x[70:150] @ w[1]]))
    assert not y[150:].any()


def test_fused_and_separate_swiglu_agree(device):
    arguments = Problem(device, x=torch.float16).arguments(gather=True)
    apart = ops.grouped_matmul(**arguments | {"precision": ops.Precision(out_dtype=torch.float32)})
    apart = ops.swiglu(apart, GPT_OSS.alpha, GPT_OSS.limit, routing=arguments["routing"])
    assert_close(ops.grouped_matmul(**arguments, activation=GPT_OSS), apart)


@pytest.mark.parametrize("mode", ["plain", "batched"])
def test_inputs_may_have_any_strides(device, mode):
    problem = Problem(torch.device("cpu"), 9, 24, 40, mode)
    arguments = problem.arguments() | {"gammas": problem.gammas, "betas": problem.gammas}
    for name in ("x", "w", "bias", "gammas", "betas"):
        arguments[name] = embedded(arguments[name], offset=1, padding=3, step=2)
    if mode == "batched":
        arguments["x"] = arguments["x"].transpose(0, 1).contiguous().transpose(0, 1)
    y = ops.grouped_matmul(**moved(arguments, device))
    assert_close(problem.live_rows(y), problem.results(problem.gammas, problem.gammas))


def test_an_output_needs_no_alignment(device):
    problem = Problem(device, x=torch.bfloat16)
    out = torch.empty(problem.rows * 64 + 1, dtype=torch.bfloat16, device=device)[1:].view(-1, 64)
    assert_close(ops.grouped_matmul(**problem.arguments(), out=out), problem.results())


@large
def test_rows_may_lie_beyond_32_bits(device):
    memory = torch.empty(2**31 + 64, dtype=torch.uint8, device=device).view(torch.float8_e5m2)
    x = memory.as_strided((3, 64), (2**30, 1)).copy_(torch.randn(3, 64))
    w = torch.randn(64, 8, device=device).bfloat16()
    y = ops.grouped_matmul(x, w, precision=ops.Precision(out_dtype=torch.float32))
    assert_close(y, x.double() @ w.double())


@pytest.mark.parametrize("settings", [None, FUSED, SPLIT], ids=["default", "fused", "split"])
@pytest.mark.parametrize("top_k", [1, 2])
def test_no_table_can_lead_a_kernel_astray(device, settings, top_k):
    """Whatever the result, `run` finds the memory around it intact."""
    problem = Problem(device, x=torch.float16, top_k=top_k)
    wild = torch.tensor([-1, -(2**31), 2**31 - 1, 0, 7, problem.rows], device=device).int()

    def noise(count):
        return wild[torch.randint(len(wild), [count], device=device)]

    for _ in range(3):
        tables = {
            "routing": problem.routing._replace(token_offs_raw=noise(6)),
            "gather": ops.GatherIndex(noise(problem.rows), noise(problem.rows)),
            "scatter": ops.ScatterIndex(noise(problem.rows), noise(problem.rows)),
        }
        arguments = problem.arguments(gather=True) | tables
        run((20, 64), torch.float16, device, **arguments, settings=settings)


@each_ending
@pytest.mark.parametrize("kind", [*FP8, "mxfp8", torch.bfloat16, torch.float32], ids=str)
def test_every_output_type(device, settings, scatter, top_k, kind):
    fp8 = torch.float8_e4m3fn
    problem = Problem(device, 37, 70, 99, x=fp8, experts=12, top_k=top_k, shards=3)
    assert problem.fault(settings, True, scatter, kind=kind, gammas=problem.gammas) is None


@pytest.mark.parametrize("x", [torch.float16, torch.float32, FP8[0], "mxfp8_e5m2"], ids=str)
@pytest.mark.parametrize("w", [torch.float8_e5m2, "mxfp4", "mxfp8"], ids=str)
def test_narrow_operands_mix_with_any_other(device, x, w):
    problem = Problem(device, 20, 40, 70, x=x, w=w)
    assert problem.fault(gather=True, kind=torch.float32, limit=TIGHT) is None


@pytest.mark.parametrize("x_format", [None, "fp8", "fp8_row", "fp8_channel", "int8_channel"])
@pytest.mark.parametrize(
    ("w_format", "axis"),
    [("fp8", 1), ("fp8_block", 1), ("fp8_block", 2), ("fp8_channel", 1), ("int8_channel", 1)],
)
def test_operands_that_carry_fp32_scales(device, x_format, w_format, axis):
    x = torch.randn(30, 272, device=device).bfloat16()
    w = torch.randn(3, 272, 136, device=device) * torch.linspace(0.1, 3, 136, device=device)
    x = evenmoe.quantize(x, x_format) if x_format else x
    w = evenmoe.quantize(w, w_format, axis=axis)
    offs = torch.tensor([11, 11, 30], device=device)
    y = ops.grouped_matmul(x, w, offs=offs, precision=ops.Precision(out_dtype=torch.bfloat16))
    x, w = (x.dequantize(torch.float32) if x_format else x).double(), w.dequantize(torch.float32)
    assert_close(y, torch.cat([x[:11] @ w[0].double(), x[11:] @ w[2].double()]))


@pytest.mark.parametrize("format", ["fp8_channel", "int8_channel"])
@pytest.mark.parametrize("settings", [None, SPLIT], ids=["default", "split"])
def test_a_batch_with_a_scale_a_token_and_a_channel(device, format, settings):
    x = evenmoe.quantize(torch.randn(3, 20, 261, device=device), format)
    w = evenmoe.quantize(torch.randn(3, 37, 261, device=device), format)
    y = ops.grouped_matmul(x, w.transpose(1, 2), settings=settings)
    assert y.dtype == torch.bfloat16
    assert_close(y, plain_values(x) @ plain_values(w).mT)


@pytest.mark.parametrize("x", [torch.float16, torch.float8_e5m2, "mxfp8"], ids=str)
def test_the_output_is_like_x_by_default(device, x):
    problem = Problem(device, 6, 40, 64, "batched", x, "mxfp4")
    y = ops.grouped_matmul(**problem.arguments())
    assert (y.format if x == "mxfp8" else y.dtype, tuple(y.shape)) == (x, (5, 6, 40))
    assert mismatch(problem.live_rows(y), problem.results(), x) is None


def test_one_scale_may_serve_all_experts(device):
    problem = Problem(device, x=torch.float8_e4m3fn)
    arguments, scale = problem.arguments(out_dtype=torch.float32), torch.tensor(3.0, device=device)
    shared, each = (
        ops.grouped_matmul(
            **arguments | {"precision": replace(arguments["precision"], w_scale=s, acc_scale=2.0)}
        )
        for s in (scale, scale.repeat(5))
    )
    assert_identical(shared, each)


def copy_through(values, device, dtype, **precision):
    """A matmul whose results are these values."""
    x, w = torch.tensor(values, device=device)[:, None], torch.ones(1, 1, device=device)
    return ops.grouped_matmul(x, w, precision=ops.Precision(out_dtype=dtype, **precision))[:, 0]


def test_rows_are_rounded_before_their_sum_unless_the_depth_is_split(device):
    routing, _, scatter = ops.routing(torch.zeros(1, 2, device=device), 2)
    x = torch.tensor([[257.0], [-256.0]], device=device)
    precision = ops.Precision(out_dtype=torch.bfloat16)
    for settings, expected in [(None, 0), (FUSED, 0), (SPLIT, 1)]:
        y = ops.grouped_matmul(
            x, x.new_ones(2, 1, 1), None, routing, None, scatter,
            precision=precision, settings=settings,
        )  # fmt: skip
        assert y.item() == expected


def test_saturation(device):
    values = [1e6, -float("inf"), 1.0]
    assert copy_through(values, device, torch.float16).tolist() == [torch.inf, -torch.inf, 1]
    clamped = copy_through(values, device, torch.float16, saturate_inf=True)
    assert clamped.tolist() == [65472, -65472, 1]
    for dtype in FP8:
        largest = torch.finfo(dtype).max
        assert copy_through(values, device, dtype).float().tolist() == [largest, -largest, 1]
        assert copy_through([NAN], device, dtype, saturate_inf=True).float().isnan().all()


@pytest.mark.parametrize("dtype", [*FP8, torch.float16], ids=str)
def test_the_reported_scale_only_rises(device, dtype):
    reported, expected_scale = torch.zeros((), device=device), torch.tensor(0.25, device=device)
    scales = {"actual_scale": reported, "expected_scale": expected_scale}
    y = copy_through([1.1, -7.3], device, dtype, **scales)
    assert torch.equal(y.float().cpu(), rounded(torch.tensor([1.1, -7.3]) * 4, dtype))
    copy_through([2.0], device, dtype, **scales)
    assert abs(reported.item() - scale_for(7.3, dtype)) <= 1e-10
    copy_through([1.0, NAN], device, dtype, **scales)
    assert reported.item() == torch.inf


@each_ending
def test_the_checksum_is_that_of_the_results(device, settings, scatter, top_k):
    problem = Problem(device, top_k=top_k)
    checksum = torch.zeros(1, dtype=torch.int32, device=device)
    arguments = problem.arguments(scatter=scatter, checksum=checksum)
    expected = 0
    for bits in (
        ops.grouped_matmul(**arguments, settings=settings).view(torch.int32).flatten().tolist()
    ):
        expected ^= bits
    assert checksum.item() == expected != 0


@pytest.mark.parametrize("settings", [None, FUSED, SPLIT], ids=["default", "fused", "split"])
def test_results_repeat_bit_for_bit(device, settings):
    problem = Problem(device, 200, 136, 520, x=torch.bfloat16, experts=8, top_k=4)
    arguments = problem.arguments(True, True) | {"settings": settings}
    first = ops.grouped_matmul(**arguments)
    for _ in range(5):
        assert_identical(ops.grouped_matmul(**arguments), first)
