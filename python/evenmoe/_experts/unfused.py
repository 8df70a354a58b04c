"""What no kernel fuses: a caller's own activation, a norm on each expert's output, a router."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._experts.forward import check_limits
from evenmoe._experts.request import (
    Projection,
    Request,
    check_scale_format,
    differentiable,
    in_usual_strides,
    schema_of,
)
from evenmoe._torch.autograd import (
    asked_for,
    new_gradient,
    refuse_second_order,
    refuse_tangents,
    usual_layout,
    wants_gradient,
)
from evenmoe._torch.library import (
    autocast,
    check_type,
    define,
    define_backward,
    error_message,
    stream_of,
)


class _Product(NamedTuple):
    """One projection by itself.

    Without weights it is gate_up, from [T, H] to a row for each pick. With them it is down, from
    those rows to the weighted sum.
    """

    x: Tensor
    ids: Tensor
    weights: Tensor | None
    matrices: Projection
    kernel: str
    bitwise_invariance: bool


def with_activation(request: Request, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs the projections apart, and calls the activation in between."""
    x, ids, weights, gate_up, down, options = request
    _check_picks(x, ids, weights)
    refuse_tangents("experts", *differentiable(request))
    check_limits(request)
    check_scale_format("experts", options.scale_format)
    expected = [*gate_up.weights.shape[:1], x.shape[1]]
    if (sizes := [*down.weights.shape[:1], down.channels]) != expected:
        rule = f"start with the axes [E, H] = {expected}"
        raise ValueError(error_message("experts", "down", rule, sizes))
    settings = options.kernel, options.bitwise_invariance
    pre_activation = _adapted(x, ids, None, gate_up, *settings)
    rows = activation(pre_activation)
    check_type("experts", "the result of activation", rows, Tensor)
    refuse_tangents("experts", rows)
    return _adapted(rows.to(pre_activation.dtype), ids, weights, down, *settings)


def invariant_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, with the same bits for a row in any batch."""
    rows, weight = autocast(input.reshape(-1, input.shape[-1]), weight)
    matrix = _plain(weight[None], None if bias is None else bias[None])
    ids = rows.new_zeros((rows.shape[0], 1), dtype=torch.int32)
    y = _project(in_usual_strides(rows), ids, None, matrix, "auto", True)
    return y.view(*input.shape[:-1], weight.shape[0])


def picks_as_tokens(x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x, ids and weights for which the layer gives each pick's output, without its weight."""
    _check_picks(x, ids, weights)
    picks = ids.reshape(-1, 1)
    return x.repeat_interleave(ids.shape[1], dim=0), picks, weights.new_ones(picks.shape)


def normalized_sum(
    norm: Callable[[Tensor, Tensor], Tensor],
    outputs: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: int,
) -> Tensor:
    """In fp32, of the outputs for ``picks_as_tokens``."""
    known = ids.clamp(0, experts - 1)
    rows = norm(outputs, known.flatten())
    check_type("experts", "the result of output_norm", rows, Tensor)
    if rows.shape != outputs.shape:
        rule, got = f"have shape {list(outputs.shape)}", list(rows.shape)
        raise ValueError(error_message("experts", "the result of output_norm", rule, got))
    skipped = (ids != known)[..., None]
    factors = weights[..., None].float().masked_fill(skipped, 0)
    products: Tensor = rows.unflatten(0, ids.shape).masked_fill(skipped, 0) * factors
    return products.sum(1)


def _check_picks(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    """What PyTorch's own operations would meet before the core does."""
    for name, tensor in (("x", x), ("ids", ids), ("weights", weights)):
        check_type("experts", name, tensor, Tensor)
    if x.dim() != 2:
        raise ValueError(error_message("experts", "x", "have shape [T, H]", list(x.shape)))
    if ids.dim() != 2 or ids.shape[0] != x.shape[0]:
        rule = f"have shape [T={x.shape[0]}, K]"
        raise ValueError(error_message("experts", "ids", rule, list(ids.shape)))
    if weights.shape != ids.shape:
        rule = "have shape [T={}, K={}]".format(*ids.shape)
        raise ValueError(error_message("experts", "weights", rule, list(weights.shape)))


def _plain(matrices: Tensor, bias: Tensor | None = None) -> Projection:
    return Projection(matrices, None, None, "none", None, None, None, None, bias)


def _adapted(
    x: Tensor, ids: Tensor, weights: Tensor | None, matrices: Projection, *settings: Any
) -> Tensor:
    """A projection, plus its adapter as two more. To those, rows that go by pick are tokens."""
    y = _project(x, ids, weights, matrices._replace(lora_a=None, lora_b=None), *settings)
    a, b = matrices.lora_a, matrices.lora_b
    if a is None or b is None:
        return y
    experts, rank, name = (
        matrices.weights.shape[0],
        a.shape[1:2],
        "gate_up" if weights is None else "down",
    )
    for letter, factor, shape in (
        ("a", a, [experts, *rank, x.shape[-1]]),
        ("b", b, [experts, matrices.channels, *rank]),
    ):
        if list(factor.shape) != shape:
            argument, got = f"{letter} of {name}_lora", list(factor.shape)
            raise ValueError(error_message("experts", argument, f"have shape {shape}", got))
    picks, settings = ids.reshape(-1, 1), ("auto", settings[1])
    thin = _project(x, ids if weights is None else picks, None, _plain(a), *settings)
    return y + _project(thin, picks if weights is None else ids, weights, _plain(b), *settings)


def _project(
    x: Tensor, ids: Tensor, weights: Tensor | None, matrices: Projection, *settings: Any
) -> Tensor:
    op = _training_op if wants_gradient(x, weights, matrices.weights, matrices.bias) else _op
    result: Tensor = op(x, ids, weights, *matrices, *settings)
    return result


def _product(values: Sequence[Any]) -> _Product:
    return _Product(values[0], values[1], values[2], Projection(*values[3:-2]), *values[-2:])


def _new_result(*values: Any) -> Tensor:
    x, ids, weights, matrices, *_ = _product(values)
    return x.new_empty((ids.numel() if weights is None else ids.shape[0], matrices.channels))


def _kernel(*values: Any) -> Tensor:
    out = _new_result(*values)
    _core.project(_product(values), out, stream_of(out))
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings = [None if isinstance(value, Tensor) else value for value in inputs]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_order("experts")
    x, _, weights, matrices, *_, bias, _, _ = tensors = ctx.saved_tensors
    of_x, _, of_weights, of_matrices, *others, of_bias, _, _ = asked_for(ctx, tensors, grad)
    grad_x = x.new_empty(x.shape) if of_x else None
    grad_weights = weights.new_empty(weights.shape, dtype=torch.float32) if of_weights else None
    grad_matrices = new_gradient(matrices) if of_matrices else None
    grad_bias = new_gradient(bias) if of_bias else None
    outputs = grad_x, grad_weights, grad_matrices, grad_bias
    inputs = (s if t is None else t for t, s in zip(tensors, ctx.settings, strict=True))
    _backward_op(grad, *outputs, *inputs)
    grad_weights = None if grad_weights is None else grad_weights.to(weights.dtype)
    return grad_x, None, grad_weights, grad_matrices, *[None] * len(others), grad_bias, None, None


def _backward_kernel(grad: Tensor, *arguments: Any) -> None:
    outputs, product = arguments[:4], _product(arguments[4:])
    x, ids, weights, *_ = product
    if weights is not None:
        x = usual_layout(x)
    elif outputs[2] is not None:  # A pick without a gradient adds nothing, even if x holds NaN.
        ids = ids.masked_fill(grad.any(1).view(ids.shape).logical_not(), -1)
    product = product._replace(x=x, ids=ids)
    _core.project_backward(product, usual_layout(grad), outputs, stream_of(grad))


_op = define(f"project({schema_of(_Product)}) -> Tensor", _kernel, _new_result)
# An op of its own, because autograd's Python wrapper would slow every call of the first.
_training_op = define(f"project_training({schema_of(_Product)}) -> Tensor", _kernel, _new_result)
_backward_op = define(
    "project_backward(Tensor grad, Tensor(a!)? grad_x, Tensor(b!)? grad_weights,"
    f" Tensor(c!)? grad_matrices, Tensor(d!)? grad_bias, {schema_of(_Product)}) -> ()",
    _backward_kernel,
)
define_backward(_training_op, _backward, _remember)
