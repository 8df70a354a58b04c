"""The experts block across ranks under autograd. Its ops meet the peers, so they are ordered."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from evenmoe._experts.arguments import (
    INPUT_COUNT,
    INPUTS,
    PARAMETERS,
    SETTINGS,
    new_result,
    new_training_results,
    views,
)
from evenmoe._experts.backward import (
    BUFFERS,
    FIRST_SETTING,
    backward_arguments,
    padded_buffers,
    remember,
)
from evenmoe._torch.autograd import (
    asked_for,
    compiled_pass_asks_for,
    is_traced,
    refuse_second_order,
)
from evenmoe._torch.library import (
    capsule,
    define,
    error_message,
    extent,
    mark_written,
    new_workspace,
)
from evenmoe.ep._endpoint import BufferSource, source_named

_Result = TypeVar("_Result")


def differentiable_across_ranks(
    inputs: Sequence[Tensor | None],
    sums: Sequence[Tensor | None],
    settings: Sequence[Any],
    source: BufferSource,
) -> Tensor:
    trained = any(tensor is not None and tensor.requires_grad for tensor in inputs[PARAMETERS])
    exchange = source._capacity, trained, source._handle
    result: Tensor = _forward_op(*inputs, *padded_buffers(sums), *settings, *exchange)[0]
    return result


def _allocate(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the pre-activation, and the stamp by which a backward pass names this call."""
    inputs, settings = arguments[:INPUT_COUNT], arguments[FIRST_SETTING:-3]
    out, pre_activation = new_training_results(inputs, settings, rows=arguments[-3])
    return out, pre_activation, out.new_empty(1, dtype=torch.int32)


def _on_all_ranks(kernel: Callable[..., _Result]) -> Callable[..., _Result]:
    """Gives it the source that its last argument names, and tells the peers if it fails."""

    def guarded(*arguments: Any, **named: Any) -> _Result:
        source = source_named(arguments[-1])
        try:
            return kernel(source, *arguments, **named)
        except BaseException as error:
            source._refuse(error)
            raise

    return guarded


@_on_all_ranks
def _forward_kernel(source: BufferSource, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, (*settings, _, trained, _) = arguments[:INPUT_COUNT], arguments[FIRST_SETTING:]
    out, pre_activation, stamp = _allocate(*arguments)
    buffer, gate_up = source._buffer_for(out), inputs[3]
    sizes = buffer._sizes
    if gate_up.shape[:1] == (sizes.E + sizes.B,):
        rule = (
            f"hold this rank's {sizes.E // sizes.R} experts when a gradient is wanted"
            " (or call under torch.no_grad())"
        )
        got = "an [E + B] range, which has no backward pass"
        raise ValueError(error_message("experts", "gate_up", rule, got))
    tensors, options = views(inputs, out, settings)
    tensors.set_pre_activation(capsule(pre_activation))
    workspace = new_workspace(out, buffer._core.plan_experts(tensors, options).workspace_bytes)
    call = tensors, options, trained, source._identity(gate_up), capsule(stamp)
    buffer._core.experts(*call, extent(workspace), buffer._streams.current())
    return out, pre_activation, stamp


def _new_gradients(
    _grad: Tensor, _pre_activation: Tensor, _stamp: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    """Of x, the weights and the parameters. An op cannot return None, so unwanted ones are empty.

    The first two are always computed, since a rank computes its peers' along with its own.
    """
    x, weights, parameters = arguments[0], arguments[2], arguments[PARAMETERS]
    wanted = arguments[INPUT_COUNT]
    shapes = [p.shape if asked else (0,) for p, asked in zip(parameters, wanted, strict=True)]
    floats = (x.new_empty(shape, dtype=torch.float32) for shape in (weights.shape, *shapes))
    return new_result(x), *floats


@_on_all_ranks
def _backward_kernel(
    source: BufferSource,
    grad: Tensor,
    pre_activation: Tensor,
    stamp: Tensor,
    *arguments: Any,
    sums: Sequence[Tensor | None] = (),
) -> tuple[Tensor, ...]:
    """A parameter's gradient is added to its entry of ``sums``, if any, and then not returned."""
    inputs, (wanted, *settings, _) = arguments[:INPUT_COUNT], arguments[INPUT_COUNT:]
    accumulate, sums = any(total is not None for total in sums), padded_buffers(sums)
    fresh = [asked and total is None for asked, total in zip(wanted, sums, strict=True)]
    results = _new_gradients(grad, pre_activation, stamp, *inputs, fresh)
    outputs: list[Tensor | None] = [*results[:2], *sums]
    for i, is_fresh in enumerate(fresh, 2):
        if is_fresh:  # The core adds to all the parameters' gradients or to none.
            outputs[i] = results[i].zero_() if accumulate else results[i]
    grad, tensors, gradients, options = backward_arguments(
        grad, pre_activation, inputs, outputs, settings
    )
    buffer = source._buffer_for(grad)
    call = tensors, gradients, options, accumulate
    workspace = new_workspace(grad, buffer._core.plan_experts_backward(*call).workspace_bytes)
    identity = source._identity(None), capsule(stamp)
    buffer._core.experts_backward(*call, *identity, extent(workspace), buffer._streams.current())
    return results


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    remember(ctx, inputs[:-3], output[:2])
    ctx.save_for_backward(*ctx.to_save, output[2])
    ctx.handle = inputs[-1]
    if not _is_traced(output[0]):
        ctx.source = source_named(ctx.handle)  # The caller may drop it before the backward pass.


def _is_traced(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """In the parameter's type and layout, so that autograd takes it for ``.grad`` as it is."""
    if parameter.is_contiguous():
        return gradient.to(parameter.dtype)
    return torch.empty_like(parameter).copy_(gradient)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    try:
        return _gradients(ctx, grad)
    except BaseException as error:
        if hasattr(ctx, "source"):
            ctx.source._refuse(error)
        raise


def _gradients(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_second_order("experts")
    pre_activation, *inputs, stamp = ctx.saved_tensors
    if grad is None:  # The peers still need this rank.
        grad = torch.zeros_like(inputs[0])
    needed = asked_for(ctx, inputs, grad)
    wanted = needed[PARAMETERS]
    # The core adds in place only to contiguous sums, and an ordered op writes to no argument.
    direct = [
        total if asked and total is not None and total.is_contiguous() else None
        for asked, total in zip(wanted, ctx.buffers, strict=True)
    ]
    arguments: Any = grad, pre_activation, stamp, *inputs, wanted, *ctx.settings, ctx.handle
    if _is_traced(grad) or all(total is None for total in direct):
        direct = [None] * len(wanted)
        gradients = _backward_op(*arguments)
    else:
        gradients = _backward_kernel(*arguments, sums=direct)

    results: list[Tensor | None] = [None] * len(needed)
    for i, gradient in zip((0, 2), gradients, strict=False):
        if needed[i]:
            results[i] = gradient.to(inputs[i].dtype)
    for i, (gradient, total) in enumerate(zip(gradients[2:], ctx.buffers, strict=True), 3):
        if needed[i] and total is None:
            results[i] = _like(inputs[i], gradient)
        elif direct[i - 3] is not None:
            mark_written(total)
        elif needed[i]:
            _add_op(total, gradient, inputs[i], is_traced(grad))
            mark_written(total)
    return tuple(results)


def _add_kernel(total: Tensor, gradient: Tensor, parameter: Tensor, compiled: bool) -> None:
    if not compiled or compiled_pass_asks_for("experts", parameter):
        total.add_(gradient)


_add_op = define(
    "add_gradient(Tensor(a!) total, Tensor gradient, Tensor parameter, bool compiled) -> ()",
    _add_kernel,
)
_forward_op = define(
    f"experts_across_ranks_training({INPUTS}, {BUFFERS}, {SETTINGS},"
    " SymInt capacity, bool trained, SymInt buffer) -> (Tensor, Tensor, Tensor)",
    _forward_kernel,
    _allocate,
    ordered=True,
)
_backward_op = define(
    f"experts_across_ranks_backward(Tensor grad, Tensor pre_activation, Tensor stamp, {INPUTS},"
    f" bool[] wanted, {SETTINGS}, SymInt buffer)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward_kernel,
    _new_gradients,
    ordered=True,
)
torch.library.register_autograd(
    "evenmoe::experts_across_ranks_training", _backward, setup_context=_remember
)
