"""The experts block on one device under autograd: a forward op that keeps the pre-activation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._experts.arguments import (
    INPUT_COUNT,
    INPUTS,
    SETTINGS,
    new_result,
    new_training_results,
    views,
)
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.autograd import (
    asked_for,
    check_grad_buffer,
    compiled_pass_asks_for,
    is_traced,
    let_change,
    refuse_second_order,
)
from evenmoe._torch.library import (
    capsule,
    define,
    error_message,
    extent,
    mark_written,
    new_workspace,
    optional_capsule,
    stream_of,
)

_PARAMETERS = ("gate_up", "down", "gate_up_bias", "down_bias")
FIRST_SETTING = INPUT_COUNT + len(_PARAMETERS)  # In a forward op, the buffers lie in between.


def differentiable_experts(
    inputs: Sequence[Tensor | None], buffers: Sequence[Tensor | None], settings: Sequence[Any]
) -> Tensor:
    result: Tensor = _forward_op(*inputs, *padded_buffers(buffers), *settings)[0]
    return result


def padded_buffers(buffers: Sequence[Tensor | None]) -> list[Tensor | None]:
    """An entry for each parameter."""
    return list(buffers) + [None] * (len(_PARAMETERS) - len(buffers))


def check_grad_buffers(
    buffers: Sequence[Tensor | None], parameters: Sequence[Tensor | QuantizedTensor | None]
) -> None:
    if not isinstance(buffers, (tuple, list)):
        rule = "be a tuple or a list"
        raise TypeError(error_message("experts", "grad_buffers", rule, type(buffers).__name__))
    if len(buffers) not in (2, 4):
        rule = "have 2 entries (gate_up, down) or 4 (and their biases)"
        raise ValueError(error_message("experts", "grad_buffers", rule, len(buffers)))
    for name, buffer, parameter in zip(_PARAMETERS, buffers, parameters, strict=False):
        if buffer is not None:
            check_grad_buffer("experts", f"grad_buffers' entry for {name}", buffer, name, parameter)


def _allocate(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, settings = arguments[:INPUT_COUNT], arguments[FIRST_SETTING:]
    return new_training_results(inputs, settings, rows=inputs[1].numel())


def _forward_kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The gradient buffers only pass through, on their way to ``remember``."""
    out, pre_activation = _allocate(*arguments)
    tensors, options = views(arguments[:INPUT_COUNT], out, arguments[FIRST_SETTING:])
    tensors.set_pre_activation(capsule(pre_activation))
    workspace = new_workspace(out, _core.plan_experts(tensors, options).workspace_bytes)
    _core.experts(tensors, options, extent(workspace), stream_of(out))
    return out, pre_activation


def backward_arguments(
    grad: Tensor,
    pre_activation: Tensor,
    inputs: Sequence[Any],
    outputs: Sequence[Tensor | None],
    settings: Sequence[Any],
) -> tuple[Tensor, _core.ExpertsTensors, _core.ExpertsGradients, _core.ExpertsOptions]:
    """The core's views, after the gradient that they borrow, which the caller must hold."""
    if grad.stride() != (grad.shape[1], 1) or grad.data_ptr() % 16:
        # Or the layout that autograd happens to pass would choose the kernels, and so the bits.
        grad = grad.clone(memory_format=torch.contiguous_format)
    tensors, options = views(inputs, grad, settings)
    tensors.set_pre_activation(capsule(pre_activation))
    gradients = _core.ExpertsGradients(capsule(grad), *map(optional_capsule, outputs))
    return grad, tensors, gradients, options


def _backward_kernel(grad: Tensor, pre_activation: Tensor, *arguments: Any) -> None:
    """``compiled`` lists the inputs with buffers whose pass was recorded for all gradients."""
    inputs, rest = arguments[:INPUT_COUNT], arguments[INPUT_COUNT:]
    outputs, (accumulate, compiled, *settings) = list(rest[:6]), rest[6:]
    for i in compiled:
        if not compiled_pass_asks_for("experts", inputs[i]):
            outputs[i - 1] = None
    grad, tensors, gradients, options = backward_arguments(
        grad, pre_activation, inputs, outputs, settings
    )
    plan = _core.plan_experts_backward(tensors, gradients, options, accumulate)
    workspace = new_workspace(grad, plan.workspace_bytes)
    _core.experts_backward(
        tensors, gradients, options, accumulate, extent(workspace), stream_of(grad)
    )


def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:INPUT_COUNT])
    # The buffers are not saved: they change in between, and a hook must not swap in a copy.
    ctx.buffers, ctx.settings = inputs[INPUT_COUNT:FIRST_SETTING], inputs[FIRST_SETTING:]
    let_change(ctx.buffers)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _new_gradient(parameter: Tensor, accumulate: bool) -> Tensor:
    """Oriented like the parameter, so that autograd takes it for ``.grad`` without a copy."""
    if parameter.dim() == 3 and parameter.stride(1) < parameter.stride(2):
        return _new_gradient(parameter.mT, accumulate).mT
    if accumulate:
        return parameter.new_zeros(parameter.shape, dtype=torch.float32)
    return parameter.new_empty(parameter.shape)


def _backward(ctx: Any, grad: Tensor | None, _pre_activation: None) -> tuple[Tensor | None, ...]:
    refuse_second_order("experts")
    results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad is None:
        return tuple(results)
    pre_activation, *inputs = ctx.saved_tensors
    x, _, weights, *_ = inputs
    wanted = asked_for(ctx, inputs, grad)
    buffers = {i: b for i, b in enumerate(ctx.buffers, 3) if b is not None and wanted[i]}
    # The core adds to all the parameters' gradients or to none, so the rest then start as zeros.
    accumulate = bool(buffers)
    own = {
        i: _new_gradient(inputs[i], accumulate)
        for i in range(3, 7)
        if wanted[i] and i not in buffers
    }
    if wanted[0]:
        own[0] = new_result(x)
    if wanted[2]:
        own[2] = weights.new_empty(weights.shape, dtype=torch.float32)
    outputs = map((own | buffers).get, (0, 2, 3, 4, 5, 6))
    compiled = list(buffers) if is_traced(grad) else []
    _backward_op(grad, pre_activation, *inputs, *outputs, accumulate, compiled, *ctx.settings)
    mark_written(*buffers.values())
    for i, gradient in own.items():
        results[i] = gradient.to(inputs[i].dtype)
    return tuple(results)


BUFFERS = ", ".join(f"Tensor? {name}_buffer" for name in _PARAMETERS)
_GRADIENTS = ", ".join(
    f"Tensor({alias}!)? grad_{name}"
    for alias, name in zip("abcdef", ("x", "weights", *_PARAMETERS), strict=True)
)
_forward_op = define(
    f"experts_training({INPUTS}, {BUFFERS}, {SETTINGS}) -> (Tensor, Tensor)",
    _forward_kernel,
    _allocate,
)
_backward_op = define(
    f"experts_backward(Tensor grad, Tensor pre_activation, {INPUTS}, {_GRADIENTS},"
    f" bool accumulate, int[] compiled, {SETTINGS}) -> ()",
    _backward_kernel,
)
torch.library.register_autograd("evenmoe::experts_training", _backward, setup_context=remember)
