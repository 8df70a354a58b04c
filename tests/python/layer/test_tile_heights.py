"""A GPU kernel has code for each height of a tile, and carries state from tile to tile."""

import pytest
import torch

import evenmoe
from evenmoe import Activation
from evenmoe._tools import reference
from layer.test_kernel_families import check_both_passes
from support import Target, assert_close, each_layout, ids_with_counts, moved, problem
from support.backward import assert_gradients_close, gradients, random_gradient
from support.quantized import CHANNEL, PACKED, dequantized, quantized, quantized_problem

# The mean decides between the two medium tiles of 4-bit weights.
HEIGHTS = {"low": [*range(1, 66, 7)], "tall": [*range(3, 162, 8), 333]}


@each_layout
@pytest.mark.parametrize("inner", [72, 392], ids=["shallow", "deep"])
@pytest.mark.parametrize("bias", [None, torch.float32], ids=["plain", "biased"])
def test_every_height_in_both_passes(target, inner, bias, transposed):
    ids = ids_with_counts(HEIGHTS["tall"])
    options = {"ids": ids, "bias": bias, "transposed": transposed}
    arguments = problem(0, 264, inner, len(HEIGHTS["tall"]), **options)
    check_both_passes(target.device, arguments, target.kernel)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_long_groups_that_end_in_every_slice(gpu_target, dtype):
    """They take the tallest tiles, and a weight gradient has them as its depth."""
    counts = [*range(241, 530, 15), 256, 512, 513, 769, 1100] * 2
    arguments = problem(0, 520, 456, len(counts), ids=ids_with_counts(counts), dtype=dtype)
    check_both_passes(gpu_target.device, arguments, gpu_target.kernel)


@pytest.mark.parametrize("counts", HEIGHTS.values(), ids=HEIGHTS)
@pytest.mark.parametrize("storage", [*PACKED, "mxfp8"])
def test_every_height_with_quantized_weights(gpu_target, storage, counts):
    """The first product has more steps than there are stages, and the second has one."""
    arguments = quantized_problem(storage, 0, 768, 64, len(counts), ids=ids_with_counts(counts))
    y = evenmoe.experts(**moved(arguments, gpu_target.device), kernel=gpu_target.kernel)
    assert_close(y, reference.experts(**dequantized(arguments)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "storage", [*PACKED, "mxfp8", "fp8", "fp8_block", "fp8_block_g32", *CHANNEL, "nvfp4-by-halves"]
)
def test_every_height_back_through_quantized_weights(gpu, storage, dtype):
    """A stored row's scales change along the depth: with every row, or in the middle of a step."""
    ids, inner = ids_with_counts(HEIGHTS["tall"]), 96 if storage.endswith("halves") else 192
    arguments = problem(0, 336, inner, len(HEIGHTS["tall"]), ids=ids, dtype=dtype)
    arguments = quantized(arguments, storage.replace("by-halves", "fast"))
    if storage.endswith("halves"):
        for name in ("gate_up", "down"):
            q = evenmoe.quantize(arguments[name].dequantize(dtype), "nvfp4")
            q.global_scales[:, 96:] *= 0.7
            arguments[name] = q.with_layout("fast")
    grad, names = random_gradient(arguments), ("x", "weights")
    got = gradients(Target(gpu, "auto"), arguments, grad, names)
    expected = reference.experts_gradients(grad, **dequantized(arguments), parameters=False)
    assert_gradients_close(got, expected, dtype)


@pytest.mark.parametrize("kind", ["silu", "gelu"])
def test_every_sm_takes_many_tiles_of_one_step(gpu_target, kind):
    counts = [1, 2, 0, 3, 1] * 500 + [200]
    options = {"ids": ids_with_counts(counts), "activation": Activation(kind)}
    arguments = problem(0, 16, 8, len(counts), **options)
    check_both_passes(gpu_target.device, arguments, gpu_target.kernel)


def test_a_weight_gradient_has_many_tiles_for_every_sm(gpu_target):
    counts = [1, 2, 0, 3, 1] * 500
    arguments = problem(0, 264, 72, len(counts), ids=ids_with_counts(counts))
    check_both_passes(gpu_target.device, arguments, gpu_target.kernel)


def test_more_tokens_than_a_grid_is_high(device):
    check_both_passes(device, problem(2**16 + 1, 64, 8, 2, 2))


@pytest.mark.parametrize("storage", ["fp8_channel", "int8_channel"])
@pytest.mark.parametrize("hidden", [1040, 3072, 4112])
def test_a_row_has_one_scale_wherever_its_largest_value_lies(device, storage, hidden):
    """Kernels keep the start of a long row in registers, and read the rest twice."""
    columns = torch.arange(7, hidden, 128)
    arguments = quantized_problem(storage, len(columns), hidden, 16, 2)
    arguments["x"][torch.arange(len(columns)), columns] = 30
    y = evenmoe.experts(**moved(arguments, device), quantize_activations=True)
    deviation = reference.deviation(y, reference.experts(**dequantized(arguments)))
    assert deviation.within(reference.tolerance(y.dtype, True))
