"""Problems for each kind of weights that has kernels of its own, and checks of both passes."""

import os

import pytest
import torch

from evenmoe._tools import reference
from support import describe, problem
from support.backward import DIFFERENTIABLE, assert_gradients_close, gradients
from support.quantized import dequantized, quantized, skip_unless_taken

FULL_SIZES = "EVENMOE_FULL_SIZES"  # Set, the CPU too runs what takes minutes or gigabytes.
STORED = {
    "plain": ("plain", False),
    "mxfp4": ("fast", False),
    "mxfp8": ("mxfp8", False),
    "fp8": ("fp8_block", False),
    "fp8-rounded": ("fp8_block", True),
}
each_stored = pytest.mark.parametrize("stored", STORED)


def at_full_size(device):
    return device.type == "cuda" or FULL_SIZES in os.environ


def skip_unless_full_size(device):
    if not at_full_size(device):
        pytest.skip(f"{FULL_SIZES} is not set")


def stored_problem(target, stored, *sizes, **options):
    """With biases. Skips the test if the target is a Hopper kernel that need not take them."""
    storage, rounded = STORED[stored]
    arguments = problem(*sizes, **{"bias": torch.bfloat16} | options)
    if stored != "plain":
        arguments = quantized(arguments, storage) | {"quantize_activations": rounded}
        skip_unless_taken(target, arguments)
    return arguments


def trained(arguments):
    """Quantised weights are frozen."""
    return [name for name in DIFFERENTIABLE if isinstance(arguments.get(name), torch.Tensor)]


def assert_result(y, arguments):
    expected = reference.experts(**dequantized(arguments))
    deviation = reference.deviation(y, expected)
    limit = reference.tolerance(y.dtype, arguments.get("quantize_activations", False))
    assert deviation.within(limit), describe(y, expected, deviation)


def assert_gradients(got, arguments, grad):
    """Tensor cores sum fp8 products in fewer bits, which shows in a gradient of a few values."""
    expected = reference.experts_gradients(grad, **dequantized(arguments))
    if not arguments.get("quantize_activations"):
        assert_gradients_close(got, {name: expected[name] for name in got}, grad.dtype)
        return
    for name, tensor in got.items():
        deviation = reference.deviation(tensor, expected[name])
        assert deviation.within(reference.REQUANTIZED_TOLERANCE), f"{name}: {deviation}"


def checked_gradients(target, arguments, grad):
    """All of them, after comparing them with the reference."""
    got = gradients(target, arguments, grad, trained(arguments))
    assert_gradients(got, arguments, grad)
    return got
