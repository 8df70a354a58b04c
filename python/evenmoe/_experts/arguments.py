"""What the ops of the experts block have in common, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from evenmoe import _core
from evenmoe._quant.formats import FORMATS, raw_operand, spans_rows
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.library import capsule, error_message, optional_capsule
from evenmoe._torch.limits import MAX_EXPERTS, MAX_ROWS, MAX_WIDTH, check_limit

INPUTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down,"
    " Tensor? gate_up_bias, Tensor? down_bias, Tensor? gate_up_scales, Tensor? down_scales"
)
INPUT_COUNT = 9
PARAMETERS = slice(3, 7)  # Among the inputs: those that experts can learn.
# The encodings are those of gate_up and down, as split_weights() gives them.
SETTINGS = (
    "str kind, bool gated, bool interleaved, float alpha, float? limit, float up_offset,"
    " str kernel, bool quantize_activations, str scale_format,"
    " int[]? gate_up_encoding, int[]? down_encoding"
)

_FORMAT_NAMES = ("none", *FORMATS)  # Numbered as the core's Format is.
_LARGE = 2**20  # Elements. A smaller result is made first, to keep short calls short.


def split_weights(
    operation: str, name: str, weights: Tensor | QuantizedTensor
) -> tuple[Tensor, Tensor | None, list[int] | None]:
    """A stack [E, N, K] as an op takes it: its elements, its scales and its encoding.

    An encoding is the format's number and, in the fast layout, N and K. Plain weights have none.
    """
    if isinstance(weights, Tensor):
        return weights, None, None
    if not isinstance(weights, QuantizedTensor):
        rule = "be of type Tensor or QuantizedTensor"
        raise TypeError(error_message(operation, name, rule, type(weights).__name__))
    (data, scales), (format, rank, axis, fast_shape) = weights._stored, weights._spec
    if rank != 3:
        raise ValueError(error_message(operation, name, "have three axes", list(weights.shape)))
    if axis != 2:
        if not spans_rows(format):
            rule = f"have its {format} blocks along the last axis, which is summed over"
            raise ValueError(error_message(operation, name, rule, f"blocks along axis {axis}"))
        data, scales = weights._parts()
    return data, scales, [_FORMAT_NAMES.index(format), *(fast_shape or ())]


def weights_view(data: Tensor, scales: Tensor | None, encoding: Sequence[int] | None) -> Any:
    """What the core takes for the results of ``split_weights``."""
    if encoding is None:
        return capsule(data)
    return raw_operand(data, scales, _FORMAT_NAMES[encoding[0]], encoding[1:])


def _channels_of(gate_up: Tensor, settings: Sequence[Any]) -> int:
    encoding: Sequence[int] = settings[-2] or ()
    if len(encoding) > 1:
        return encoding[1]
    return gate_up.shape[1] if gate_up.dim() == 3 else 0  # The core refuses any other rank.


def new_result(x: Tensor, *inputs: Any) -> Tensor:
    """``inputs`` are those that follow x. A backward pass need not give them again."""
    if not is_compiling() and isinstance(size := x.numel(), int) and size > _LARGE:
        _check_limits(x, *inputs)
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def new_training_results(
    inputs: Sequence[Any], settings: Sequence[Any], rows: int
) -> tuple[Tensor, Tensor]:
    """The result and the pre-activation, whose width is the depth of a backward matmul."""
    x, channels = inputs[0], _channels_of(inputs[3], settings)
    _check_limits(*inputs)
    check_limit("experts", "gate_up's rows, when a gradient is wanted,", channels, MAX_WIDTH, 1)
    gated, quantized = settings[1], settings[7]
    if quantized:  # As the core's pre_activation_width(), for sizes that may be symbolic.
        inner = channels // 2 if gated else channels
        kept = inner + 4 * ((inner + 127) // 128 + 1)
        channels = channels + (kept + x.itemsize - 1) // x.itemsize
    return new_result(x), x.new_empty((rows, channels))


def _check_limits(x: Tensor, *inputs: Any) -> None:
    """Shapes of the wrong rank are left to the core."""
    if x.dim() == 2:
        check_limit("experts", "the number of tokens", x.shape[0], MAX_ROWS)
        check_limit("experts", "an expert's input width", x.shape[1], MAX_WIDTH, 1)
    if inputs:
        ids, _, gate_up, down, *_ = inputs
        check_limit("experts", "the number of ids", ids.numel(), MAX_ROWS)
        if gate_up.dim() == down.dim() == 3:
            check_limit("experts", "the experts in gate_up", gate_up.shape[0], MAX_EXPERTS, 1)
            check_limit("experts", "an expert's output width", down.shape[2], MAX_WIDTH, 1)


def views(
    inputs: Sequence[Any], out: Tensor, settings: Sequence[Any]
) -> tuple[_core.ExpertsTensors, _core.ExpertsOptions]:
    x, ids, weights, gate_up, down, gate_up_bias, down_bias, gate_up_scales, down_scales = inputs
    tensors = _core.ExpertsTensors(
        capsule(x),
        capsule(ids),
        capsule(weights),
        weights_view(gate_up, gate_up_scales, settings[-2]),
        weights_view(down, down_scales, settings[-1]),
        optional_capsule(gate_up_bias),
        optional_capsule(down_bias),
        capsule(out),
    )
    return tensors, _core.ExpertsOptions(*settings[:-2])
