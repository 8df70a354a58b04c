"""The public functions, which make a Request and choose its way to the core."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._experts import unfused
from evenmoe._experts.backward import check_grad_buffers, train
from evenmoe._experts.forward import infer
from evenmoe._experts.lora import Pair, with_adapters
from evenmoe._experts.precision import check_masters, with_copies
from evenmoe._experts.ranks import peers_and_stream
from evenmoe._experts.request import (
    PARAMETERS,
    Request,
    checked_request,
    differentiable,
    request_values,
)
from evenmoe._ops.activation import Activation
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._sharding import own_weights
from evenmoe._torch.argument_types import check_optional
from evenmoe._torch.autograd import refuse_tangents, wants_gradient
from evenmoe._torch.library import (
    check_type,
    error_message,
    is_plain_eager,
    mark_written,
    stream_of,
)
from evenmoe.ep._buffer import Buffer
from evenmoe.ep._endpoint import BufferSource

_IDENTITY = Activation("identity", gated=False)


@dataclass(frozen=True)
class ExpertsPlan:
    """What a call of ``experts`` would do.

    Attributes:
        gate_up: The name of the first projection's kernel.
        down: The name of the second projection's kernel.
        workspace_bytes: The scratch memory that the call needs.
    """

    gate_up: str
    down: str
    workspace_bytes: int


def experts(
    x: Tensor | QuantizedTensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_lora: Pair | None = None,
    down_lora: Pair | None = None,
    lora_scale: float = 1.0,
    activation: Activation | Callable[[Tensor], Tensor] = Activation(),
    output_norm: Callable[[Tensor, Tensor], Tensor] | None = None,
    buffer: Buffer | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    grad_buffers: Sequence[Tensor | None] | None = None,
    kernel: str = "auto",
    quantize_activations: bool = False,
    scale_format: str = "float32",
    precision: str | None = None,
    bitwise_invariance: bool = False,
) -> Tensor:
    """Runs each token through the experts that it picked, and sums their weighted outputs.

    That is ``y[t] = sum over j of weights[t, j] * expert[ids[t, j]](x[t])``, where an expert is
    ``down(activation(gate_up(x)))``. There are T tokens of width H, each with K picks among E
    experts of inner width I.

    Inputs may have any strides and are used in place. The call never waits for the GPU. It is
    differentiable, once, in x, the weights, the adapters and the parameters that are not quantised.

    Args:
        x: ``[T, H]``, float32, float16 or bfloat16. For inference it may be quantised already, in
            e4m3 as "fp8_row", "fp8_channel" (a scale a token) or "fp8". Its type is then that of
            ``out``, or else of plain weights, or else bfloat16.
        ids: ``[T, K]``, int32 or int64. One outside ``[0, E)`` is skipped, with its weight.
        weights: ``[T, K]``, of any float type.
        gate_up: ``[E, 2I, H]``, of x's type or quantised; ``[E, I, H]`` for an activation without
            a gate. Pass ``w.mT`` for weights that are stored as ``[E, H, 2I]``.
        down: ``[E, H, I]``, of x's type or quantised.
        gate_up_bias: ``[E, 2I]`` or ``[E, I]``, of any float type.
        down_bias: ``[E, H]``, of any float type; added before weighting.
        gate_up_lora: A low-rank adapter ``(a, b)``, ``[E, r, H]`` and ``[E, 2I, r]``, of any float
            type. gate_up then acts as ``gate_up + lora_scale * b @ a``, which is never formed, so
            it may be quantised. The adapter reads its input before ``quantize_activations`` rounds
            that. It cannot go with a quantised x. Across ranks it is split as the weights are.
        down_lora: Likewise for down: ``[E, r, I]`` and ``[E, H, r]``, of any rank.
        lora_scale: Multiplies both adapters' products.
        activation: What stands between the two projections. An ``Activation`` is fused into the
            kernels. Any other function or module is called between them, which is slower. It gets
            gate_up's output as ``[T * K, 2I]``, where row ``t * K + j`` is pick j of token t, or
            zeros if that is skipped, and returns ``[T * K, I]``. Its own parameters get their
            gradients. It cannot go with ``buffer``, ``out``, ``workspace``, ``grad_buffers``,
            ``quantize_activations`` or ``precision``.
        output_norm: A function or module that is applied to each pick's output before its weight.
            It gets those outputs, ``[T * K, H]``, and their experts, ``[T * K]``, and returns new
            outputs. The result then has x's type even under autocast. It cannot go with
            ``buffer``, ``out`` or ``workspace``.
        buffer: Runs the layer across the buffer's ranks, all of which must call, even with no
            tokens. Ids are then global. The weights and biases are this rank's E / R experts, or
            whole ``[E + B, ...]`` ranges. Each expert must be dense in memory, in any order of
            axes. Unless its balance is "off", the buffer needs at least E / R slots (the default),
            except with ranges. The first call reserves the slot pool, so it cannot be captured in
            a graph. If a gradient is wanted, ranges are refused, and all ranks must run the
            backward pass. A plain expert's gradient is the sum over all ranks' tokens. Weights may
            also be DTensors of all E experts, sharded on dim 0, whose gradient is the mean.
        out: ``[T, H]`` with contiguous rows, to hold the result. May be x. Turns autocast off.
            Refused if a gradient is wanted.
        workspace: Contiguous scratch memory of at least ``plan_experts(...).workspace_bytes``. By
            default each call takes its own from PyTorch's allocator. Not used if a gradient is
            wanted.
        grad_buffers: An entry for each of gate_up and down, or for those and the two biases. It is
            a float32 tensor to which the backward pass adds the parameter's gradient in place of
            returning it, or None to leave that gradient to autograd. Each is shaped like its
            parameter, and is contiguous or, for a matrix, the transpose of that. No two may
            overlap. The buffer of a frozen parameter is not touched. A backward pass that names
            its ``inputs`` adds only to the buffers of the parameters that it reaches; under
            torch.compile such a pass raises NotImplementedError if the compiled function itself
            derives two parameters of one size and only one is asked for. Across ranks only plain
            ``[E / R, ...]`` parameters take buffers; a contiguous one is added to in place, and a
            transposed one, or any under torch.compile, goes through a temporary.
        kernel: "auto", or a name that ``evenmoe info`` lists. "auto" takes another kernel where
            one does not apply.
        quantize_activations: Rounds the input of each projection to "fp8_row", or with the
            weights' ``input_scales`` if they have any. Gradients pass through that unchanged.
        scale_format: "float32", or "ue8m0" to round the scales of quantised activations up to
            powers of two.
        precision: "fp8" rounds both operands of every product to e4m3, forward and backward, with
            a scale for each 128 values or each 128 x 128 weights. gate_up and down are then master
            weights, in float32 or x's type, whose fp8 copies are kept until they change. x must be
            bfloat16 or float32. It takes the place of the two arguments above, and cannot go with
            adapters.
        bitwise_invariance: Gives a token's output, and its row of x's gradient, the same bits alone
            or in any batch, at any position, with or without gradients, and on one device or across
            any ranks. A callable activation must be invariant itself. It cannot go with
            ``output_norm``.

    Returns:
        ``[T, H]``, of x's type or autocast's.

    Raises:
        InapplicableError: The forced kernel cannot run these tensors. The message says why.
    """
    try:
        own_activation = None
        if not isinstance(activation, Activation) and callable(activation):
            own_activation, activation = activation, _IDENTITY
            _refuse_beside(
                "a callable activation",
                buffer=buffer,
                out=out,
                workspace=workspace,
                grad_buffers=grad_buffers,
                quantize_activations=quantize_activations,
                precision=precision,
                **{"a quantised x": x if isinstance(x, QuantizedTensor) else None},
            )
        tokens: Any = x, ids, weights
        if output_norm is not None:
            if not callable(output_norm):
                got = type(output_norm).__name__
                raise TypeError(error_message("experts", "output_norm", "be callable", got))
            others = {"out": out, "workspace": workspace, "bitwise_invariance": bitwise_invariance}
            _refuse_beside("output_norm", buffer=buffer, **others)
            tokens = unfused.picks_as_tokens(*tokens)
        parameters: Sequence[Any] = gate_up, down, gate_up_bias, down_bias
        if buffer is not None:
            parameters = _own(parameters, buffer, grad_buffers)
        keywords = kernel, quantize_activations, scale_format, precision, bitwise_invariance
        values = request_values(tokens, parameters, activation, keywords, out)

        y, rows, adapted = None, values[0], gate_up_lora is not None or down_lora is not None
        if (
            own_activation is None
            and not adapted
            and precision is None
            and buffer is None
            and grad_buffers is None
            and is_plain_eager(rows)
        ):
            y = _try_eagerly(values, rows, out, workspace)
        if y is None:
            request = checked_request(values, buffer is not None)
            if adapted:
                request = with_adapters(request, gate_up_lora, down_lora, lora_scale, buffer)
            if precision is not None:
                check_masters(request)
            if own_activation is None:
                y = _through_ops(request, buffer, out, workspace, grad_buffers)
            else:
                y = unfused.with_activation(request, own_activation)
    except BaseException as error:
        if isinstance(buffer, BufferSource):
            buffer._refuse(error)
        raise
    if out is not None:
        mark_written(out)
    if output_norm is None:
        return y
    return unfused.normalized_sum(output_norm, y, ids, weights, gate_up.shape[0]).to(
        tokens[0].dtype
    )


def plan_experts(
    x: Tensor | QuantizedTensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_lora: Pair | None = None,
    down_lora: Pair | None = None,
    lora_scale: float = 1.0,
    activation: Activation = Activation(),
    buffer: Buffer | None = None,
    kernel: str = "auto",
    quantize_activations: bool = False,
    scale_format: str = "float32",
    precision: str | None = None,
    bitwise_invariance: bool = False,
) -> ExpertsPlan:
    """Checks the arguments of ``experts`` and says what it would do, whatever their contents.

    The arguments are those of ``experts``, where the activation must be an ``Activation``.

    Returns:
        Each projection's kernel, and the size of the workspace. One that is large enough for T
        tokens is large enough for fewer.
    """
    parameters: Sequence[Any] = gate_up, down, gate_up_bias, down_bias
    if buffer is not None:
        parameters = _own(parameters, buffer)
    keywords = kernel, quantize_activations, scale_format, precision, bitwise_invariance
    values = request_values((x, ids, weights), parameters, activation, keywords, None)
    request = checked_request(values, buffer is not None)
    request = with_adapters(request, gate_up_lora, down_lora, lora_scale, buffer)
    if precision is not None:
        check_masters(request)
        request = with_copies(request)
    peers, _ = peers_and_stream(buffer, request.x, None)
    return ExpertsPlan(*_core.plan_experts(request, peers))


def _own(parameters: Sequence[Any], buffer: Buffer, grad_buffers: object = None) -> list[Any]:
    """This rank's part of the PARAMETERS."""
    if not isinstance(buffer, BufferSource):
        check_type("experts", "buffer", buffer, Buffer)
    totals = grad_buffers if isinstance(grad_buffers, (tuple, list)) else ()
    return [
        own_weights(name, value, buffer, totals[index] if index < len(totals) else None)
        for index, (name, value) in enumerate(zip(PARAMETERS, parameters, strict=True))
    ]


def _try_eagerly(values: tuple[Any, ...], x: Tensor, out: Any, workspace: Any) -> Tensor | None:
    """Round the dispatcher. None leaves the call to an op, which runs it or says what is wrong."""
    if workspace is not None:
        dense = type(workspace) is Tensor and workspace.layout == torch.strided
        if not (dense and workspace.is_contiguous() and workspace.device == x.device):
            return None
    return _core.try_experts(values, out, workspace, torch.is_grad_enabled(), stream_of(x))


def _through_ops(
    request: Request,
    buffer: Buffer | None,
    out: Tensor | None,
    workspace: Tensor | None,
    grad_buffers: Sequence[Tensor | None] | None,
) -> Tensor:
    if out is not None or workspace is not None:
        check_optional("experts", Tensor, out=out, workspace=workspace)
    if grad_buffers is not None:
        check_grad_buffers(grad_buffers, request)
    tensors = differentiable(request)
    refuse_tangents("experts", *tensors)
    if not wants_gradient(*tensors, out):
        return infer(request, buffer, out, workspace)
    if out is not None:
        rule = "be left out when a gradient is wanted (or call under torch.no_grad())"
        raise ValueError(error_message("experts", "out", rule, "a tensor"))
    if request.options.x_elements is not None:
        rule = "hold floats when a gradient is wanted (or call under torch.no_grad())"
        raise TypeError(error_message("experts", "x", rule, "a QuantizedTensor"))
    return train(request, buffer, grad_buffers or ())


def _refuse_beside(cause: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            got = value if value is True else f"a {type(value).__name__}"
            raise ValueError(error_message("experts", name, f"be left out with {cause}", got))
