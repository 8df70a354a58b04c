"""The layer under autograd, on one device or across ranks.

The forward op keeps the pre-activation. Tensors go by their names in the request's FIELDS.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._experts.forward import check_limits, forward, new_result
from evenmoe._experts.precision import for_backward
from evenmoe._experts.ranks import define_op, peers_and_stream, refuse_range
from evenmoe._experts.request import (
    FIELDS,
    GRADIENTS,
    LEARNED,
    PARAMETERS,
    TENSORS,
    Request,
    differentiable,
    flatten,
    resolved,
    unflatten,
)
from evenmoe._quant.formats import scales_shape
from evenmoe._torch.autograd import (
    asked_for,
    check_grad_buffer,
    compiled_pass_asks_for,
    is_traced,
    let_change,
    new_gradient,
    refuse_second_order,
    usual_layout,
)
from evenmoe._torch.library import (
    define,
    define_backward,
    error_message,
    is_plain_eager,
    mark_written,
)
from evenmoe._torch.limits import MAX_WIDTH, check_limit
from evenmoe.ep._endpoint import BufferSource, source_named

_BUFFERS = slice(len(FIELDS) + 2, len(FIELDS) + 2 + len(PARAMETERS))  # In a forward op.
# Among GRADIENTS. Only theirs need a pool as large as the experts: the core sees to adapters'.
_PARAMETERS = slice(2, 2 + len(PARAMETERS))


def train(
    request: Request, source: BufferSource | None, buffers: Sequence[Tensor | None]
) -> Tensor:
    if source is None:
        op, sizes, handle = _forward_op, (request.ids.numel(), False), []
    else:
        trained = any(
            p is not None and p.requires_grad for p in differentiable(request)[_PARAMETERS]
        )
        op, sizes, handle = _forward_across_ranks, (source._capacity, trained), [source._handle]
    absent = [None] * (len(PARAMETERS) - len(buffers))
    inputs = *flatten(request), *sizes, *buffers, *absent, *handle
    result: Tensor = (_Eager.apply if is_plain_eager(request.x) else op)(*inputs)[0]
    return result


def check_grad_buffers(buffers: Sequence[Tensor | None], request: Request) -> None:
    if not isinstance(buffers, (tuple, list)):
        rule = "be a tuple or a list"
        raise TypeError(error_message("experts", "grad_buffers", rule, type(buffers).__name__))
    if len(buffers) not in (2, 4):
        rule = "have 2 entries (gate_up, down) or 4 (and their biases)"
        raise ValueError(error_message("experts", "grad_buffers", rule, len(buffers)))
    projections = request.gate_up, request.down
    matrices = [each.weights if each.format == "none" else each for each in projections]
    parameters = *matrices, *(each.bias for each in projections)
    for name, buffer, parameter in zip(PARAMETERS, buffers, parameters, strict=False):
        if buffer is not None:
            check_grad_buffer("experts", f"grad_buffers' entry for {name}", buffer, name, parameter)


def _new_results(request: Request, rows: int, *_: Any) -> tuple[Tensor, Tensor]:
    """The result and the pre-activation, whose width is the depth of a backward matmul."""
    x, options, width = request.x, request.options, request.gate_up.channels
    check_limits(request)
    check_limit("experts", "gate_up's rows, when a gradient is wanted,", width, MAX_WIDTH, 1)
    # As pre_activation_width(), for sizes that may be symbolic.
    if options.quantize_activations and options.precision is None:
        inner = width // 2 if options.gated else width
        kept = inner + 4 * (scales_shape("fp8_row", [inner])[0] + 1)
        width = width + (kept + x.itemsize - 1) // x.itemsize
    for a in (request.gate_up.lora_a, request.down.lora_a):
        if a is not None and a.dim() == 3:
            width = width + (a.shape[1] + 7) // 8 * 8
    return new_result(request), x.new_empty((rows, width))


def _new_stamped_results(request: Request, rows: int, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *_new_results(request, rows), request.x.new_empty(1, dtype=torch.int32)


def _forward_kernel(
    request: Request, rows: int, trained: bool, *_buffers: Any, source: BufferSource | None = None
) -> tuple[Tensor, ...]:
    """The gradient buffers only pass through, on their way to ``_remember``."""
    if source is None:
        out, pre_activation = _new_results(request, rows)
        return forward(request, out, pre_activation=pre_activation), pre_activation
    out, pre_activation, stamp = _new_stamped_results(request, rows)
    when = "when a gradient is wanted (or call under torch.no_grad())"
    refuse_range(request, source, when, "has no backward pass")
    forward(
        request, out, source=source, pre_activation=pre_activation, stamp=stamp, trained=trained
    )
    return out, pre_activation, stamp


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, *kept = output
    ctx.settings = dict(zip(FIELDS, inputs, strict=False))
    ctx.save_for_backward(*map(ctx.settings.pop, TENSORS), *kept)
    # The buffers are not saved: they change in between, and a hook must not swap in a copy.
    ctx.buffers = dict(zip(PARAMETERS, inputs[_BUFFERS], strict=True))
    let_change(inputs[_BUFFERS])
    ctx.handle = inputs[-1] if len(inputs) > _BUFFERS.stop else None
    eager = ctx.handle is not None and type(out) is Tensor
    ctx.source = source_named(ctx.handle) if eager else None  # The caller may drop it meanwhile.
    ctx.mark_non_differentiable(kept[0])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    try:
        gradients = _gradients(ctx, grad)
    except BaseException as error:
        if ctx.source is not None:
            ctx.source._refuse(error)
        raise
    return *map(gradients.get, FIELDS), *[None] * (len(ctx.needs_input_grad) - len(FIELDS))


class _Eager(torch.autograd.Function):
    """The forward ops' own formula. PyTorch's wrapper takes time by the square of the arguments."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = (_forward_across_ranks if len(inputs) > _BUFFERS.stop else _forward_op)(*inputs)
        _remember(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


def _gradients(ctx: Any, grad: Tensor | None) -> dict[str, Tensor]:
    """Those that autograd asks for, less those that are added to buffers."""
    refuse_second_order("experts")
    if grad is None and ctx.handle is None:
        return {}
    saved = ctx.saved_tensors
    tensors, kept = dict(zip(TENSORS, saved, strict=False)), saved[len(TENSORS) :]
    if grad is None:  # The peers still need this rank.
        grad = torch.zeros_like(tensors["x"])
    asked = asked_for(ctx, list(map(tensors.get, FIELDS)), grad)
    wanted = [name for name, is_asked in zip(FIELDS, asked, strict=False) if is_asked]
    buffers = {name: total for name in wanted if (total := ctx.buffers.get(name)) is not None}
    inputs = {name: tensors[name] for name in wanted}
    arguments = *map((ctx.settings | tensors).get, FIELDS), grad, *kept
    if ctx.handle is None:
        gradients = _on_one_device(arguments, inputs, buffers, is_traced(grad))
    else:
        gradients = _across_ranks(arguments, inputs, buffers, grad, ctx.handle)
    mark_written(*buffers.values())
    return {name: gradient.to(inputs[name].dtype) for name, gradient in gradients.items()}


def _on_one_device(
    arguments: Sequence[Any], inputs: dict[str, Tensor], buffers: dict[str, Tensor], traced: bool
) -> dict[str, Tensor]:
    """The op writes each gradient where it is to be. It adds to all the parameters' or to none."""

    def new(name: str, like: Tensor) -> Tensor:
        if name == "x":
            return torch.empty_like(like, memory_format=torch.contiguous_format)
        if name == "weights":
            return like.new_empty(like.shape, dtype=torch.float32)
        return new_gradient(like, accumulate=bool(buffers))

    gradients = {name: new(name, like) for name, like in inputs.items() if name not in buffers}
    compiled = [GRADIENTS.index(name) for name in buffers] if traced else []
    _backward_op(*arguments, bool(buffers), compiled, *map((gradients | buffers).get, GRADIENTS))
    return gradients


def _across_ranks(
    arguments: Sequence[Any],
    inputs: dict[str, Tensor],
    buffers: dict[str, Tensor],
    grad: Tensor,
    handle: int,
) -> dict[str, Tensor]:
    """The op returns contiguous gradients. An eager pass goes round it to add in place."""
    in_place = {n: b for n, b in buffers.items() if type(grad) is Tensor and b.is_contiguous()}
    wanted = [name in inputs and name not in in_place for name in LEARNED]
    if in_place:
        *_, pre_activation, stamp = arguments
        request, source = resolved(unflatten(arguments)), source_named(handle)
        results = _ranks_kernel(
            request,
            grad.resolve_neg(),
            pre_activation,
            stamp,
            wanted,
            rounds=False,
            source=source,
            buffers=in_place,
        )
    else:
        results = _backward_across_ranks(*arguments, wanted, not buffers, handle)
    gradients = {}
    for name, gradient in zip(GRADIENTS, results, strict=True):
        if name not in inputs or name in in_place:
            continue
        if name in buffers:
            _add_op(buffers[name], gradient, inputs[name], is_traced(grad))
        elif name in PARAMETERS and not inputs[name].is_contiguous():
            # In the parameter's layout, so that autograd takes it for ``.grad`` as it is.
            gradients[name] = torch.empty_like(inputs[name]).copy_(gradient)
        else:
            gradients[name] = gradient
    return gradients


def _run_backward(
    request: Request,
    grad: Tensor,
    pre_activation: Tensor,
    outputs: Sequence[Tensor | None],
    accumulate: bool,
    source: BufferSource | None = None,
    stamp: Tensor | None = None,
) -> None:
    """Every backward op's way into the core. ``outputs`` are for GRADIENTS."""
    grad = usual_layout(grad)
    # Layers that share a buffer may have made it anew since the forward pass.
    trained = source is not None and any(each is not None for each in outputs[_PARAMETERS])
    peers, stream = peers_and_stream(source, grad, None, stamp, trained)
    request = for_backward(request, pre_activation)
    _core.experts_backward(request, pre_activation, grad, outputs, accumulate, peers, stream)


def _backward_kernel(
    request: Request,
    grad: Tensor,
    pre_activation: Tensor,
    accumulate: bool,
    compiled: list[int],
    *gradients: Tensor | None,
) -> None:
    """``compiled`` lists the buffers whose pass was recorded for all gradients."""
    outputs = list(gradients)
    for index in compiled:
        if not compiled_pass_asks_for("experts", differentiable(request)[index]):
            outputs[index] = None
    _run_backward(request, grad, pre_activation, outputs, accumulate)


def _new_gradients(request: Request, *arguments: Any) -> tuple[Tensor, ...]:
    """An op cannot return None, so the parameters' gradients that are not wanted are empty.

    Those of x and the weights are always computed, since a rank computes its peers' with its own.
    The others are fp32, but if it ``rounds``, those of the two matrices have their own type.
    """
    (x, weights, *parameters), (*_, wanted, rounds) = differentiable(request), arguments

    def new(name: str, parameter: Any, asked: bool) -> Any:
        is_rounded = rounds and asked and name in PARAMETERS[:2] and parameter.dtype == x.dtype
        dtype = x.dtype if is_rounded else torch.float32
        return x.new_empty(parameter.shape if asked else (0,), dtype=dtype)

    grad_x = torch.empty_like(x, memory_format=torch.contiguous_format)
    grad_weights = x.new_empty(weights.shape, dtype=torch.float32)
    return grad_x, grad_weights, *map(new, LEARNED, parameters, wanted)


def _ranks_kernel(
    request: Request,
    grad: Tensor,
    pre_activation: Tensor,
    stamp: Tensor,
    wanted: list[bool],
    rounds: bool,
    *,
    source: BufferSource,
    buffers: dict[str, Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """The gradients across ranks. Those of the parameters in ``buffers`` are added there."""
    results = _new_gradients(request, wanted, rounds)
    outputs = dict(zip(GRADIENTS[:2], results, strict=False)) | (buffers or {})
    for name, gradient, asked in zip(LEARNED, results[2:], wanted, strict=True):
        if asked:
            outputs[name] = gradient.zero_() if buffers else gradient
    listed = list(map(outputs.get, GRADIENTS))
    _run_backward(request, grad, pre_activation, listed, bool(buffers), source, stamp)
    return results


def _add_kernel(total: Tensor, gradient: Tensor, parameter: Tensor, compiled: bool) -> None:
    if not compiled or compiled_pass_asks_for("experts", parameter):
        total.add_(gradient)


_TRAINING = "SymInt rows, bool trained, " + ", ".join(f"Tensor? {n}_buffer" for n in PARAMETERS)
_OUTPUTS = ", ".join(
    f"Tensor({a}!)? grad_{n}" for a, n in zip("abcdefghij", GRADIENTS, strict=True)
)

_forward_op = define_op(
    "experts_training", _TRAINING, "(Tensor, Tensor)", _forward_kernel, _new_results
)
_forward_across_ranks = define_op(
    "experts_across_ranks_training",
    _TRAINING,
    "(Tensor, Tensor, Tensor)",
    _forward_kernel,
    _new_stamped_results,
    across_ranks=True,
)
_backward_op = define_op(
    "experts_backward",
    f"Tensor grad, Tensor pre_activation, bool accumulate, int[] compiled, {_OUTPUTS}",
    "()",
    _backward_kernel,
)
_backward_across_ranks = define_op(
    "experts_across_ranks_backward",
    "Tensor grad, Tensor pre_activation, Tensor stamp, bool[] wanted, bool rounds",
    f"({', '.join('Tensor' for _ in GRADIENTS)})",
    _ranks_kernel,
    _new_gradients,
    across_ranks=True,
)
_add_op = define(
    "add_gradient(Tensor(a!) total, Tensor gradient, Tensor parameter, bool compiled) -> ()",
    _add_kernel,
)
for _op in (_forward_op, _forward_across_ranks):
    define_backward(_op, _backward, _remember)
