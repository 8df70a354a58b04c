"""experts() on the few tokens of decoding, which on a GPU have a kernel of their own."""

import pytest
import torch

import evenmoe
from evenmoe import Activation
from evenmoe._tools import reference
from evenmoe._torch import devices
from quant import test_experts
from support import (
    GATES,
    GPT_OSS,
    KINDS,
    SITU,
    Target,
    assert_close,
    assert_identical,
    embedded,
    moved,
    problem,
    run,
)
from support.quantized import PACKED, SERVED, dequantized, quantized

TOKEN_KERNELS = [
    Target(device, kernel)
    for device in devices.available()[:2]
    for kernel in devices.info(device).layer_kernels
]
each_target = pytest.mark.parametrize(
    "decoder", [Target(torch.device("cpu"), "auto"), *TOKEN_KERNELS], ids=str
)
each_token_kernel = pytest.mark.parametrize("decoder", TOKEN_KERNELS, ids=str)
# The tiles take small blocks of fp8.
OPERANDS = [("plain", False), *(each for each in SERVED if each[0] != "fp8_block_g32")]
each_operands = pytest.mark.parametrize(
    ("storage", "rounded"), OPERANDS, ids=[f"{name}{'-rounded' * flag}" for name, flag in OPERANDS]
)


def case(storage, rounded, *sizes, **options):
    return quantized(problem(*sizes, **options), storage) | {"quantize_activations": rounded}


def check(target, arguments):
    y = run(target, arguments)
    rounded = arguments.get("quantize_activations", False)
    deviation = reference.deviation(y, reference.experts(**dequantized(arguments)))
    assert deviation.within(reference.tolerance(y.dtype, rounded)), deviation
    assert_identical(run(target, arguments), y)
    return y


@each_target
@each_operands
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(
    "sizes",
    [(3, 64, 64, 2, 1), (2, 320, 192, 5, 3), (1, 1216, 64, 3, 16), (1, 64, 1344, 3, 5)],
    ids=str,
)
def test_shapes(decoder, storage, rounded, gate, sizes):
    activation = Activation(**GATES[gate])
    check(decoder, case(storage, rounded, *sizes, activation=activation, bias=torch.float32))


@each_target
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_activations_on_widths_that_end_inside_a_strip(decoder, kind, gate, dtype):
    activation = Activation(kind, limit=1.5, **GATES[gate])
    check(decoder, problem(2, 136, 72, 3, 2, dtype=dtype, activation=activation, bias=dtype))


@each_target
@pytest.mark.parametrize("storage", [*PACKED, "mxfp8", "fp8", "fp8_block", "int8_channel"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_both_types(decoder, storage, dtype):
    check(decoder, case(storage, False, 2, 384, 256, dtype=dtype, bias=dtype))


@each_target
def test_a_capped_up(decoder):
    check(decoder, problem(1, 136, 72, 3, 2, activation=SITU))


@each_token_kernel
@each_operands
@pytest.mark.parametrize("sizes", [(1, 2880, 2880, 2, 4), (1, 128, 7680, 2, 8)], ids=str)
def test_blocks_with_many_strips_or_long_ones(decoder, storage, rounded, sizes):
    if decoder.kernel == "portable_token":  # It counts on less shared memory.
        sizes = (*sizes[:2], min(sizes[2], 2880), 2, 4)
    check(decoder, case(storage, rounded, *sizes, activation=GPT_OSS, bias=torch.bfloat16))


@each_target
@pytest.mark.parametrize("storage", ["fp8_block", "fp8", "fast", "mxfp8", "int8_channel"])
@pytest.mark.parametrize("scale_format", ["float32", "ue8m0"])
def test_each_projection_rounds_its_input(decoder, storage, scale_format):
    arguments = case(storage, True, 3, 320, 192, 4, 1, bias=torch.float32)
    test_experts.check_rounded(decoder, arguments | {"scale_format": scale_format})


@each_target
@each_operands
def test_skipped_picks_add_nothing_whatever_their_weight(decoder, storage, rounded):
    ids = torch.tensor([[0, -1, 2], [4, 2**40, -7], [-1, 1, 1]])
    arguments = case(storage, rounded, 0, ids=ids, bias=torch.float32)
    y = check(decoder, arguments)
    assert not y[1].any()
    arguments["weights"][(ids < 0) | (ids > 3)] = torch.nan
    assert_identical(run(decoder, arguments), y)


@each_target
def test_strided_inputs_and_a_result_over_x(decoder):
    arguments = problem(3, bias=torch.bfloat16)
    y = check(decoder, arguments)
    views = {name: embedded(arguments[name], offset=8, padding=8) for name in ("x", "gate_up")}
    views |= {name: embedded(arguments[name], step=2) for name in ("weights", "down_bias")}
    views["ids"] = embedded(arguments["ids"], step=3, fill=0)
    placed = moved(arguments | views, decoder.device)
    assert_identical(evenmoe.experts(**placed, out=placed["x"], kernel=decoder.kernel), y)


@each_token_kernel
@each_operands
def test_a_few_tokens_take_it(decoder, storage, rounded):
    family, most = ("portable", 4) if decoder.kernel == "portable_token" else ("auto", 8)
    for tokens in (1, most, most + 1):
        arguments = moved(case(storage, rounded, tokens, 320, 192, 8, 3), decoder.device)
        plan = evenmoe.plan_experts(**arguments, kernel=family)
        assert (plan.down == decoder.kernel) == (tokens <= most)


@each_token_kernel
def test_a_chain_of_calls_sees_each_result(decoder):
    """Each kernel starts before the last has ended."""
    arguments = moved(problem(1, 512, 256, 8, 4, bias=torch.float32), decoder.device)

    def chain(pause):
        x = arguments["x"].clone()
        for _ in range(200):
            evenmoe.experts(**arguments | {"x": x, "weights": arguments["weights"] / 8}, out=x)
            evenmoe.experts(**arguments | {"x": x}, out=x)
            pause()
        return x

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = chain(lambda: None)
    graph.replay()
    assert_identical(got, expected)


@each_token_kernel
@pytest.mark.parametrize(
    ("options", "need"),
    [
        ({"transposed": True}, "contiguous along the depth"),
        ({"top_k": 17}, "at most 16 picks"),
        ({"inner": 8192, "top_k": 16}, "fit shared memory"),
        ({"dtype": torch.float32}, "float16 or bfloat16"),
    ],
    ids=["transposed", "picks", "width", "fp32"],
)
def test_what_it_cannot_run_goes_to_another_kernel(decoder, options, need):
    arguments = problem(1, **options)
    with pytest.raises(evenmoe.InapplicableError, match=f"experts: .*{decoder.kernel}.* {need}"):
        run(decoder, arguments)
    assert_close(run(Target(decoder.device, "auto"), arguments), reference.experts(**arguments))


@each_token_kernel
def test_it_is_refused_for_training(decoder):
    arguments = moved(problem(1), decoder.device)
    arguments["x"].requires_grad_()
    with pytest.raises(evenmoe.InapplicableError, match="wants no gradient"):
        evenmoe.experts(**arguments, kernel=decoder.kernel)
