from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._checkpoint.families import PER_EXPERT
from evenmoe._experts.arguments import (
    INPUT_COUNT,
    INPUTS,
    SETTINGS,
    new_result,
    split_weights,
    views,
)
from evenmoe._experts.backward import check_grad_buffers, differentiable_experts
from evenmoe._experts.backward_ranks import differentiable_across_ranks
from evenmoe._experts.ranks import across_ranks
from evenmoe._ops.activation import Activation
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._sharding import own_weights
from evenmoe._torch.argument_types import check_optional
from evenmoe._torch.autograd import refuse_tangents, wants_gradient
from evenmoe._torch.library import (
    autocast,
    check_type,
    check_workspace,
    define,
    error_message,
    exchange,
    extent,
    is_plain_eager,
    mark_written,
    new_workspace,
    stream_of,
)
from evenmoe.ep._buffer import Buffer
from evenmoe.ep._endpoint import BufferSource


@dataclass(frozen=True)
class ExpertsPlan:
    """The kernel of each projection, and the workspace that a call needs."""

    gate_up: str
    down: str
    workspace_bytes: int


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = Activation(),
    buffer: Buffer | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    grad_buffers: Sequence[Tensor | None] | None = None,
    kernel: str = "auto",
    quantize_activations: bool = False,
    scale_format: str = "float32",
) -> Tensor:
    """Computes ``y[t] = sum over j of weights[t, j] * expert[ids[t, j]](x[t])``.

    Inputs may have any strides and are used in place. The call never waits for the GPU. It is
    differentiable, once, in x, the weights and the parameters that are not quantised.

    Args:
        x: [T, H], float32, float16 or bfloat16.
        ids: [T, K], int32 or int64. One outside [0, E) is skipped, with its weight.
        weights: [T, K], any float type.
        gate_up: [E, 2I, H] of x's type or quantised; [E, I, H] for an activation without a gate.
        down: [E, H, I] of x's type or quantised.
        gate_up_bias: [E, 2I] or [E, I], any float type.
        down_bias: [E, H], any float type; added before weighting.
        activation: What stands between the two projections.
        buffer: Runs the layer across its ranks, all of which must call, even with no tokens. Ids
            are then global. The weights and biases are this rank's E / R experts, or whole
            [E + B, ...] ranges. The first call reserves the slot pool, so it cannot be captured.
            If a gradient is wanted, ranges are refused, and all ranks must run the backward
            pass. A plain expert's gradient is the sum over all ranks' tokens. Weights may also
            be DTensors of all E experts, sharded on dim 0, whose gradient is the mean.
        out: [T, H] with contiguous rows, to hold the result. May be x. Turns autocast off.
            Refused if a gradient is wanted.
        workspace: Contiguous scratch memory of at least ``plan_experts(...).workspace_bytes``.
            Not used if a gradient is wanted.
        grad_buffers: For (gate_up, down), or those and the two biases: a float32 tensor to which
            the backward pass adds the parameter's gradient in place of returning it, or None.
        kernel: "auto", or one that ``evenmoe info`` lists.
        quantize_activations: Rounds the input of each projection to "fp8_row". Gradients pass
            through that rounding unchanged.
        scale_format: "ue8m0" rounds the scales of quantised activations up to powers of two.

    Raises:
        InapplicableError: The forced kernel cannot run these tensors.
    """
    biases, choices = (gate_up_bias, down_bias), (kernel, quantize_activations, scale_format)
    if buffer is None:
        inputs, settings = _arguments(
            x, ids, weights, gate_up, down, biases, activation, choices, out
        )
        if workspace is None and grad_buffers is None and is_plain_eager(x):
            training = torch.is_grad_enabled()
            result = _core.try_experts(exchange, inputs, out, settings, training, stream_of(x))
            if result is not None:
                if out is not None:
                    mark_written(out)
                return result
        return _run(
            inputs, settings, choices, (gate_up, down, *biases), None, out, workspace, grad_buffers
        )
    try:
        own = _own(buffer, (gate_up, down, *biases), grad_buffers)
        inputs, settings = _arguments(
            x, ids, weights, own[0], own[1], own[2:], activation, choices, out
        )
        return _run(inputs, settings, choices, own, buffer, out, workspace, grad_buffers)
    except BaseException as error:
        if isinstance(buffer, BufferSource):
            buffer._refuse(error)
        raise


def _own(buffer: Buffer, parameters: tuple[Any, ...], grad_buffers: object = None) -> Any:
    """This rank's part of the matrices and biases."""
    if not isinstance(buffer, BufferSource):
        check_type("experts", "buffer", buffer, Buffer)
    sums = grad_buffers if isinstance(grad_buffers, (tuple, list)) else ()
    return tuple(
        own_weights(name, value, buffer, sums[index] if index < len(sums) else None)
        for index, (name, value) in enumerate(zip(PER_EXPERT, parameters, strict=True))
    )


def _run(
    inputs: tuple[Any, ...],
    settings: tuple[Any, ...],
    choices: tuple[str, bool, str],
    parameters: tuple[Any, ...],
    buffer: Buffer | None,
    out: Tensor | None,
    workspace: Tensor | None,
    grad_buffers: Sequence[Tensor | None] | None,
) -> Tensor:
    """Through the registered ops."""
    inputs = _checked(inputs, choices, buffer)
    if out is not None or workspace is not None:
        check_optional("experts", Tensor, out=out, workspace=workspace)
    if grad_buffers is not None:
        check_grad_buffers(grad_buffers, parameters)
    refuse_tangents("experts", *inputs)
    if wants_gradient(*inputs[:-2], out):
        if out is not None:
            rule = "be left out when a gradient is wanted (or call under torch.no_grad())"
            raise ValueError(error_message("experts", "out", rule, "a tensor"))
        if buffer is not None:
            return differentiable_across_ranks(inputs, grad_buffers or (), settings, buffer)
        return differentiable_experts(inputs, grad_buffers or (), settings)
    if buffer is not None:
        result = across_ranks(buffer._handle, out, workspace, settings, *inputs)
    else:
        result = new_result(*inputs) if out is None else out
        _op(*inputs, result, workspace, *settings)
    if out is not None:
        mark_written(out)
    return result


def plan_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = Activation(),
    buffer: Buffer | None = None,
    kernel: str = "auto",
    quantize_activations: bool = False,
    scale_format: str = "float32",
) -> ExpertsPlan:
    """Checks the arguments of ``experts`` and says what it would do, reading no tensor's contents.

    A workspace that is large enough for T tokens is large enough for fewer.
    """
    biases, choices = (gate_up_bias, down_bias), (kernel, quantize_activations, scale_format)
    own: Any = gate_up, down, *biases
    own = own if buffer is None else _own(buffer, own)
    inputs, settings = _arguments(
        x, ids, weights, own[0], own[1], own[2:], activation, choices, None
    )
    inputs = _checked(inputs, choices, buffer)
    out = new_result(*inputs)
    layer = _core if buffer is None else buffer._buffer_for(out)._core
    plan = layer.plan_experts(*views(inputs, out, settings))
    return ExpertsPlan(plan.gate_up, plan.down, plan.workspace_bytes)


def _arguments(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    biases: tuple[Tensor | None, Tensor | None],
    activation: Activation,
    choices: tuple[str, bool, str],
    out: Tensor | None,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The ops' INPUTS and SETTINGS, with no more checks than forming them takes."""
    check_type("experts", "x", x, Tensor)
    check_type("experts", "activation", activation, Activation)
    gate_up, gate_up_scales, gate_up_encoding = split_weights("experts", "gate_up", gate_up)
    down, down_scales, down_encoding = split_weights("experts", "down", down)
    if out is None:
        x, gate_up, down = autocast(x, gate_up, down)
    a = activation
    curve = a.kind, a.gated, a.interleaved, a.alpha, a.limit, a.up_offset
    inputs = x, ids, weights, gate_up, down, *biases, gate_up_scales, down_scales
    return inputs, (*curve, *choices, gate_up_encoding, down_encoding)


def _checked(
    inputs: tuple[Any, ...], choices: tuple[str, bool, str], buffer: Buffer | None
) -> tuple[Any, ...]:
    """The inputs of a call that needs an op, with a scale for each expert if they may travel."""
    _, ids, weights, gate_up, down, gate_up_bias, down_bias, gate_up_scales, down_scales = inputs
    for name, tensor in (("ids", ids), ("weights", weights), ("gate_up", gate_up), ("down", down)):
        check_type("experts", name, tensor, Tensor)
    for name, bias in (("gate_up_bias", gate_up_bias), ("down_bias", down_bias)):
        if bias is not None:
            check_type("experts", name, bias, Tensor)
    check_type("experts", "kernel", choices[0], str)
    check_type("experts", "quantize_activations", choices[1], bool)
    check_type("experts", "scale_format", choices[2], str)
    if buffer is None:
        return inputs
    scales = _for_each_expert(gate_up_scales, gate_up), _for_each_expert(down_scales, down)
    return *inputs[:-2], *scales


def _for_each_expert(scales: Tensor | None, data: Tensor) -> Tensor | None:
    """One scale for all is this rank's own, so a replica needs a copy to take along."""
    if scales is None or scales.shape[0] == data.shape[0]:
        return scales
    return scales.repeat(data.shape[0])


def _kernel(*arguments: Any) -> None:
    x, out, workspace = arguments[0], arguments[INPUT_COUNT], arguments[INPUT_COUNT + 1]
    tensors, options = views(arguments[:INPUT_COUNT], out, arguments[INPUT_COUNT + 2 :])
    if workspace is None:
        workspace = new_workspace(x, _core.plan_experts(tensors, options).workspace_bytes)
    else:
        check_workspace("experts", workspace, x)
    _core.experts(tensors, options, extent(workspace), stream_of(x))


_op = define(f"experts({INPUTS}, Tensor(a!) out, Tensor(b!)? workspace, {SETTINGS}) -> ()", _kernel)
