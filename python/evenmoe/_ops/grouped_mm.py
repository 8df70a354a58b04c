"""Sorted rows times their experts' matrices, under autograd."""

from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._ops.matmul_operands import (
    Matrices,
    Stored,
    check_depth,
    check_limits,
    check_matrices,
    schema_of,
    stored,
)
from evenmoe._ops.matmul_settings import SETTINGS, MatmulSettings, flat_settings
from evenmoe._quant.formats import FLOATS
from evenmoe._torch.autograd import (
    asked_for,
    check_grad_buffer,
    compiled_pass_asks_for,
    is_traced,
    let_change,
    new_gradient,
    refuse_second_order,
    refuse_tangents,
    usual_layout,
)
from evenmoe._torch.library import (
    autocast,
    check_type,
    define,
    error_message,
    mark_written,
    stream_of,
)

_NAME = "grouped_mm"


def grouped_mm(
    a: Tensor,
    b: Matrices,
    offs: Tensor,
    *,
    grad_buffer: Tensor | None = None,
    settings: MatmulSettings | None = None,
) -> Tensor:
    """Multiplies rows ``offs[e - 1]`` to ``offs[e]`` of a by ``b[e]``, like ``torch._grouped_mm``.

    Of that function's forms it has only this one. Any widths and strides will do, it follows
    autocast, and it never waits for the GPU. It is differentiable, once, in a and b. Rows past the
    last offset are not read; they give zeros, and get zero gradients, as do the matrices of empty
    groups.

    Args:
        a: ``[M, K]``, float32, float16 or bfloat16.
        b: ``[E, K, N]`` of a's type; or quantised along K, and then frozen. Pass ``[E, N, K]``
            parameters as ``w.mT``.
        offs: ``[E]``, int32 or int64: where each group's rows end.
        grad_buffer: A float32 tensor shaped like b, such as Megatron's ``main_grad``, to which the
            backward pass adds b's gradient in place of returning it. Contiguous, or the transpose
            of that. A pass that names its ``inputs`` adds to it only if it reaches b.
        settings: By default ``matmul_settings()``.

    Returns:
        ``[M, N]``, of a's type.
    """
    check_type(_NAME, "a", a, Tensor)
    check_matrices(_NAME, "a", a, "[M, K]")
    check_matrices(_NAME, "b", b, "[E, K, N]")
    check_depth(_NAME, "b", b, a.shape[1])
    check_limits(_NAME, "b", b, a.shape[:1])
    check_type(_NAME, "offs", offs, Tensor)
    if isinstance(b, Tensor):
        a, b = autocast(a, b)
    else:
        (a,) = autocast(a)
    _check_operands(a, b, offs)
    refuse_tangents(_NAME, a, b)
    if grad_buffer is not None:
        check_grad_buffer(_NAME, "grad_buffer", grad_buffer, "b", b)
        grad_buffer = grad_buffer.mT
    weights, flat = stored(_NAME, "b", b, -2), flat_settings(_NAME, settings)
    result: Tensor = _forward_op(a, *weights, offs, grad_buffer, *flat)
    return result


def _check_operands(a: Tensor, b: Matrices, offs: Tensor) -> None:
    """The core would use grouped_matmul's names."""
    if a.dtype not in FLOATS:
        raise TypeError(error_message(_NAME, "a", "be float32, float16 or bfloat16", a.dtype))
    if isinstance(b, Tensor) and b.dtype != a.dtype:
        rule = f"be {a.dtype} like a, or a QuantizedTensor"
        raise TypeError(error_message(_NAME, "b", rule, b.dtype))
    if offs.dtype not in (torch.int32, torch.int64):
        raise TypeError(error_message(_NAME, "offs", "be int32 or int64", offs.dtype))
    if offs.shape != (b.shape[0],):
        rule = f"have shape [E={b.shape[0]}]"
        raise ValueError(error_message(_NAME, "offs", rule, list(offs.shape)))
    for name, device in (("b", b.device), ("offs", offs.device)):
        if device != a.device:
            raise ValueError(error_message(_NAME, name, f"be on {a.device} like a", device))


def _allocate(a: Tensor, *arguments: Any) -> Tensor:
    b = Stored(*arguments[:5])
    return a.new_empty((a.shape[0], b.fast[0] if b.fast else b.data.shape[1]))


def _forward_kernel(a: Tensor, *arguments: Any) -> Tensor:
    """The gradient buffer only passes through, on its way to ``_remember``."""
    out = _allocate(a, *arguments)
    _core.grouped_mm(a, arguments[:5], arguments[5], out, arguments[7:], stream_of(a))
    return out


def _backward_kernel(grad: Tensor, a: Tensor, *arguments: Any) -> None:
    b, (offs, grad_a, grad_b, accumulate, compiled) = arguments[:5], arguments[5:10]
    if accumulate and compiled and not compiled_pass_asks_for(_NAME, b[0]):
        grad_b, accumulate = None, False
    tensors = a, b, offs, usual_layout(grad), (grad_a, grad_b)
    _core.grouped_mm_backward(*tensors, accumulate, arguments[10:], stream_of(a))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, scales, extra, ctx.format, ctx.fast, offs, ctx.buffer, *ctx.settings = inputs
    # The buffer is not saved: it changes in between, and a hook must not swap in a copy.
    ctx.save_for_backward(a, b, scales, extra, offs)
    let_change([ctx.buffer])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_order(_NAME)
    a, b, scales, extra, offs = ctx.saved_tensors
    wanted = asked_for(ctx, (a, b), grad)
    grad_a = a.new_empty(a.shape) if wanted[0] else None
    grad_b = buffer = None
    if wanted[1] and ctx.format == "none":
        buffer = ctx.buffer
        grad_b = new_gradient(b) if buffer is None else None
    outputs = grad_a, grad_b if buffer is None else buffer, buffer is not None, is_traced(grad)
    _backward_op(grad, a, b, scales, extra, ctx.format, ctx.fast, offs, *outputs, *ctx.settings)
    if buffer is not None:
        mark_written(buffer)
    return grad_a, grad_b, *[None] * (len(wanted) - 2)


_INPUTS = f"Tensor a, {schema_of('b')}, Tensor offs"
_forward_op = define(
    f"grouped_mm({_INPUTS}, Tensor? grad_buffer, {SETTINGS}) -> Tensor", _forward_kernel, _allocate
)
_backward_op = define(
    f"grouped_mm_backward(Tensor grad, {_INPUTS}, Tensor(a!)? grad_a, Tensor(b!)? grad_b,"
    f" bool accumulate, bool compiled, {SETTINGS}) -> ()",
    _backward_kernel,
)
torch.library.register_autograd("evenmoe::grouped_mm", _backward, setup_context=_remember)
