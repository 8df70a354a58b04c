"""gpt-oss's gated activation, as an op of its own."""

import math
from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._ops.differentiable import define_differentiable, new_like
from evenmoe._ops.routing import RoutingData
from evenmoe._torch.argument_types import check_optional, check_types
from evenmoe._torch.autograd import refuse_tangents, wants_gradient
from evenmoe._torch.library import check_type, define, error_message, mark_written, stream_of
from evenmoe._torch.limits import MAX_WIDTH, check_limit

_SCALES = ("input_scale", "expected_scale", "actual_scale", "checksum")
_MAX_ROWS = 2**36


def swiglu(
    a: Tensor,
    alpha: float,
    limit: float | None = None,
    routing: RoutingData | None = None,
    *,
    input_scale: Tensor | None = None,
    expected_scale: Tensor | None = None,
    actual_scale: Tensor | None = None,
    checksum: Tensor | None = None,
    saturate_inf: bool = False,
) -> Tensor:
    """Computes ``g * sigmoid(alpha * g) * (u + 1)`` in fp32, from interleaved gates and ups.

    Here ``g = min(a[..., ::2] * input_scale, limit)`` and
    ``u = clamp(a[..., 1::2] * input_scale, -limit, limit)``. It is differentiable, except with fp8,
    a scale or ``saturate_inf``. A clamp passes the gradient at its limit, and none beyond. Each
    scale is a float32 tensor of one element, on the device.

    Args:
        a: ``[..., 2N]``: float32, float16, bfloat16 or fp8.
        alpha: The sigmoid's slope.
        limit: The clamps' limit, or None for no clamps.
        routing: Only its rows are processed. The others are unspecified, and have no gradient.
        input_scale: Multiplies ``a``.
        expected_scale: The results are stored times its inverse.
        actual_scale: Raised in place to the scale that would just have fitted every result, as in
            ``Precision``.
        checksum: One float32 or int32. The results' bits are XORed into it.
        saturate_inf: Clamp to the type's largest value (65,472 for float16), as fp8 always does.

    Returns:
        ``[..., N]``, of ``a``'s type.
    """
    check_type("swiglu", "a", a, Tensor)
    check_types("swiglu", float, alpha=alpha)
    check_optional("swiglu", float, limit=limit)
    check_types("swiglu", bool, saturate_inf=saturate_inf)
    offsets = None
    if routing is not None:
        check_type("swiglu", "routing", routing, RoutingData)
        offsets = routing.token_offs_raw
    scales = input_scale, expected_scale, actual_scale, checksum
    plain = not saturate_inf
    for name, scale in zip(_SCALES, scales, strict=True):
        if scale is not None:
            check_type("swiglu", name, scale, Tensor)
            plain = False
    refuse_tangents("swiglu", a, input_scale, expected_scale)
    if wants_gradient(a, input_scale, expected_scale):
        if not plain or a.element_size() == 1:
            raise NotImplementedError(
                "swiglu: evenmoe has no gradient with fp8, a scale or saturate_inf; detach the"
                " arguments or use torch.no_grad()"
            )
        return _training_op(a, offsets, alpha, limit)  # type: ignore[no-any-return]
    if plain:
        return _op(a, offsets, alpha, limit)  # type: ignore[no-any-return]
    out = _allocate(a)
    _scaled_op(a, out, offsets, alpha, limit, *scales, saturate_inf)
    mark_written(*[report for report in scales[2:] if report is not None])
    return out


def _allocate(a: Tensor, *_: object) -> Tensor:
    if a.dim() == 0 or a.shape[-1] % 2 != 0:
        raise ValueError(error_message("swiglu", "a", "have shape [..., 2N]", list(a.shape)))
    if not torch.compiler.is_compiling():
        check_limit("swiglu", "the number of rows in a", math.prod(a.shape[:-1]), _MAX_ROWS)
        check_limit("swiglu", "the width of a", a.shape[-1], 2 * MAX_WIDTH)
    return a.new_empty((*a.shape[:-1], a.shape[-1] // 2))


def _matrix(tensor: Tensor) -> Tensor:
    """With contiguous rows. Copies only if it must."""
    if tensor.dim() != 2:
        tensor = tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])
    in_place = tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]
    return tensor if in_place else tensor.contiguous()


def _for_core(
    a: Tensor, out: Tensor, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return _matrix(a), _matrix(out), None if offsets is None else offsets[-1:]


def _scaled_kernel(a: Tensor, out: Tensor, offsets: Tensor | None, *others: Any) -> None:
    _core.swiglu(_for_core(a, out, offsets), others[:2], others[2:6], others[6], stream_of(a))


def _kernel(a: Tensor, offsets: Tensor | None, *settings: Any) -> Tensor:
    out = _allocate(a)
    _scaled_kernel(a, out, offsets, *settings, None, None, None, None, False)
    return out


def _backward_kernel(a: Tensor, offsets: Tensor | None, grad: Tensor, *settings: Any) -> Tensor:
    result = new_like(a)
    tensors = _for_core(a, grad.contiguous(), offsets)
    _core.swiglu_backward(tensors, _matrix(result), settings, stream_of(a))
    return result


_SETTINGS = "float alpha, float? limit"
_op, _training_op = define_differentiable(
    f"swiglu(Tensor a, Tensor? routing, {_SETTINGS}) -> Tensor",
    _kernel,
    _allocate,
    lambda inputs, _: (inputs[:2], inputs[2:]),
    define(
        f"swiglu_backward(Tensor a, Tensor? routing, Tensor grad, {_SETTINGS}) -> Tensor",
        _backward_kernel,
        new_like,
    ),
)
_scaled_op = define(
    f"swiglu_out(Tensor a, Tensor(a!) out, Tensor? routing, {_SETTINGS}, Tensor? input_scale,"
    " Tensor? expected_scale, Tensor(b!)? actual_scale, Tensor(c!)? checksum,"
    " bool saturate_inf) -> ()",
    _scaled_kernel,
)
