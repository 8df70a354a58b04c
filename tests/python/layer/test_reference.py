"""The yardstick itself: it must notice what it is there to notice."""

import math

import pytest
import torch

from evenmoe import Activation
from evenmoe._tools import reference


def test_a_layer_small_enough_to_work_out():
    x, weights = torch.tensor([[1.0, 2.0]]), torch.tensor([[0.5, 9.0]])
    gate_up, down = torch.tensor([[[1.0, 1.0], [2.0, -2.0]]]), torch.tensor([[[1.0], [10.0]]])
    y = reference.experts(
        x,
        torch.tensor([[0, 1]]),
        weights,
        gate_up,
        down,
        down_bias=torch.ones(1, 2),
        activation=Activation("relu2", limit=2.5, up_offset=1),
    )
    hidden = 2.5**2 * (-2 + 1)
    assert y.tolist() == [[0.5 * (hidden + 1), 0.5 * (10 * hidden + 1)]]


def test_errors_are_relative_to_the_value_or_the_rms():
    expected = torch.tensor([4.0, 0.0, 0.0, 0.0])
    assert reference.deviation(expected + torch.tensor([1, 0, 0, 0]), expected) == (0.25, 0.125)
    assert reference.deviation(expected + torch.tensor([0, 1, 0, 0]), expected) == (0.5, 0.25)


@pytest.mark.parametrize("got", [[math.nan, math.inf], [math.inf, math.inf], [1, 2], [1]], ids=str)
def test_nans_stray_infinities_and_other_shapes_fail(got):
    expected = torch.tensor([1, math.inf])
    assert reference.deviation(expected, expected) == (0, 0)
    assert reference.deviation(torch.tensor(got), expected).max == math.inf
