"""PyTorch's grouped matmul. Three of its forms are sorted rows times their experts' matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._ops.grouped_depth import depth_op
from evenmoe._ops.matmul_operands import (
    Matrices,
    Stored,
    check_depth,
    check_limits,
    check_matrices,
    output_gradient,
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
)
from evenmoe._torch.library import (
    autocast,
    check_type,
    define,
    define_backward,
    error_message,
    mark_written,
    stream_of,
)
from evenmoe._torch.limits import MAX_EXPERTS, MAX_ROWS, MAX_WIDTH, check_limit

_NAME = "grouped_mm"


def grouped_mm(
    a: Tensor,
    b: Matrices,
    offs: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    grad_buffer: Tensor | None = None,
    settings: MatmulSettings | None = None,
) -> Tensor:
    """A matmul for each of E groups, in the four forms of ``torch.nn.functional.grouped_mm``.

    Group e has the range ``g`` from ``offs[e - 1]`` to ``offs[e]``:

    - ``[M, K]`` by ``[E, K, N]`` gives ``[M, N]``, with ``out[g] = a[g] @ b[e]``.
    - ``[M, K]`` by ``[K, N]`` gives ``[E, M, N]``, with ``out[e] = a[:, g] @ b[g]``.
    - ``[E, M, K]`` by ``[K, N]`` gives ``[M, N]``, with ``out[:, g] = a[e] @ b[:, g]``.
    - ``[E, M, K]`` by ``[E, K, N]`` gives ``[E, M, N]``, with ``out[e] = a[e] @ b[e]``.

    Any widths, offsets and strides will do, it follows autocast, and it never waits for the GPU. It
    is differentiable, once, in a and b. What lies past the last offset is not read; it gives zeros,
    and gets zero gradients, as do the matrices of empty groups.

    Args:
        a: float32, float16 or bfloat16.
        b: Of a's type. With three axes it may be quantised along K, and is then frozen. Pass
            ``[E, N, K]`` parameters as ``w.mT``.
        offs: ``[E]``, int32 or int64: where each group ends. None if a and b both have three axes.
        out_dtype: If given, it must be a's type, as in PyTorch.
        grad_buffer: For a b with three axes, a float32 tensor shaped like it, such as Megatron's
            ``main_grad``, to which the backward pass adds b's gradient in place of returning it.
            Contiguous, or the transpose of that. A pass that names its ``inputs`` adds to it only
            if it reaches b.
        settings: By default ``matmul_settings()``. A sum over a group's range, as in the second
            form and in the gradient of E matrices, follows only ``kernel``.

    Returns:
        A tensor of a's type. That of the third form is the transpose of a contiguous one.
    """
    check_type(_NAME, "a", a, Tensor)
    check_matrices(_NAME, "a", a, "[M, K]", "[E, M, K]")
    check_matrices(_NAME, "b", b, "[K, N]", "[E, K, N]")
    check_depth(_NAME, "b", b, a.shape[-1])
    _check_groups(a, b, offs)
    _check_limits(a, b, offs)
    if isinstance(b, Tensor):
        a, b = autocast(a, b)
    else:
        (a,) = autocast(a)
    _check_operands(a, b, out_dtype)
    refuse_tangents(_NAME, a, b)
    flat = flat_settings(_NAME, settings)

    if len(b.shape) == 2:
        if not isinstance(b, Tensor):
            rule = "have shape [E, K, N] if it is quantised"
            raise ValueError(error_message(_NAME, "b", rule, list(b.shape)))
        if grad_buffer is not None:
            rule = "be None unless b has shape [E, K, N]"
            raise ValueError(error_message(_NAME, "grad_buffer", rule, "a tensor"))
        if a.dim() == 2:
            return depth_op(_by_rows(a.mT), _by_rows(b), offs, *flat)
        return _forward_op(_by_rows(b.mT), *Stored(a), offs, None, *flat).mT

    if grad_buffer is not None:
        check_grad_buffer(_NAME, "grad_buffer", grad_buffer, "b", b)
        grad_buffer = grad_buffer.mT
    weights = stored(_NAME, "b", b, -2)
    if a.dim() == 2:
        return _forward_op(a, *weights, offs, grad_buffer, *flat)
    groups, rows = a.shape[:2]
    offs = torch.arange(1, groups + 1, device=a.device) * rows
    result = _forward_op(_by_rows(a.flatten(0, 1)), *weights, offs, grad_buffer, *flat)
    return result.view(groups, rows, result.shape[1])


def _by_rows(matrix: Tensor) -> Tensor:
    """The tuned kernels need contiguous rows along the grouped axis."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _check_groups(a: Tensor, b: Matrices, offs: Any) -> None:
    counts = [stack.shape[0] for stack in (a, b) if len(stack.shape) == 3]
    if len(counts) == 2:
        if offs is not None:
            rule = "be None if a and b both have three axes"
            raise ValueError(error_message(_NAME, "offs", rule, type(offs).__name__))
        if counts[1] != counts[0]:
            rule = f"have shape [E={counts[0]}, K, N]"
            raise ValueError(error_message(_NAME, "b", rule, list(b.shape)))
        return
    check_type(_NAME, "offs", offs, Tensor)
    if offs.dtype not in (torch.int32, torch.int64):
        raise TypeError(error_message(_NAME, "offs", "be int32 or int64", offs.dtype))
    if offs.dim() != 1 or (counts and offs.shape[0] != counts[0]):
        rule = f"have shape [E={counts[0]}]" if counts else "have shape [E]"
        raise ValueError(error_message(_NAME, "offs", rule, list(offs.shape)))
    if offs.shape[0] == 0:
        raise ValueError(error_message(_NAME, "offs", "have at least one group", "none"))
    if offs.device != a.device:
        raise ValueError(error_message(_NAME, "offs", f"be on {a.device} like a", offs.device))


def _check_limits(a: Tensor, b: Matrices, offs: Any) -> None:
    """The axis that is cut into groups is the core's rows, and the other two are its widths."""
    if len(b.shape) == 3:
        check_limits(_NAME, "b", b, a.shape[:-1])
    elif not torch.compiler.is_compiling():
        check_limit(_NAME, "the length of offs", offs.shape[0], MAX_EXPERTS, 1)
        grouped = "K" if a.dim() == 2 else "N"
        for axis, size in zip("MKN", (a.shape[-2], *b.shape), strict=True):
            check_limit(_NAME, axis, size, MAX_ROWS if axis == grouped else MAX_WIDTH)


def _check_operands(a: Tensor, b: Matrices, out_dtype: torch.dtype | None) -> None:
    """The core would use grouped_matmul's names."""
    if a.dtype not in FLOATS:
        raise TypeError(error_message(_NAME, "a", "be float32, float16 or bfloat16", a.dtype))
    if isinstance(b, Tensor) and b.dtype != a.dtype:
        rule = f"be {a.dtype} like a, or a QuantizedTensor"
        raise TypeError(error_message(_NAME, "b", rule, b.dtype))
    if out_dtype is not None and out_dtype != a.dtype:
        raise TypeError(error_message(_NAME, "out_dtype", f"be {a.dtype} like a", out_dtype))
    if b.device != a.device:
        raise ValueError(error_message(_NAME, "b", f"be on {a.device} like a", b.device))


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
    tensors = a, b, offs, output_gradient(grad, a, b[0]), (grad_a, grad_b)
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
_forward_op: Callable[..., Tensor] = define(
    f"grouped_mm({_INPUTS}, Tensor? grad_buffer, {SETTINGS}) -> Tensor", _forward_kernel, _allocate
)
_backward_op = define(
    f"grouped_mm_backward(Tensor grad, {_INPUTS}, Tensor(a!)? grad_a, Tensor(b!)? grad_b,"
    f" bool accumulate, bool compiled, {SETTINGS}) -> ()",
    _backward_kernel,
)
define_backward(_forward_op, _backward, _remember)
