"""The general grouped matmul."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._ops.activation import Activation, values_of
from evenmoe._ops.grouped_mm import grouped_mm
from evenmoe._ops.matmul_operands import (
    Matrices,
    Stored,
    check_depth,
    check_limits,
    check_matrices,
    schema_of,
    stored,
)
from evenmoe._ops.matmul_settings import SETTINGS, MatmulSettings, Precision, flat_settings
from evenmoe._ops.routing import GatherIndex, RoutingData, ScatterIndex
from evenmoe._quant.formats import FORMATS, new_parts
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.argument_types import check_optional, check_types
from evenmoe._torch.autograd import refuse_tangents, wants_gradient
from evenmoe._torch.library import (
    autocast,
    check_type,
    check_workspace,
    define,
    error_message,
    mark_written,
    stream_of,
)

_NAME = "grouped_matmul"
_NO_ACTIVATION = Activation("identity", gated=False)
_NO_PRECISION = Precision()


@dataclass(frozen=True)
class MatmulPlan:
    """What a call of ``grouped_matmul`` launches, and what it costs.

    Attributes:
        name: The mode, the types and the shapes, as a label for profiles.
        kernel: As ``evenmoe info`` lists it.
        tile: Rows, channels and depth; 0 for what the CPU chooses once it runs.
        grid: Blocks, or the most CPU threads.
        splits: split_k, less the parts that would be left with no 32 of the depth.
        workspace_bytes: The least that a caller's workspace may have.
        flops: 2 * N * K for each row that has an expert.
        flop_bits: The width of x's elements.
        bytes: Of x, w and the output, without bias, scales and tables. A ragged matmul counts only
            the tokens and experts in use, and one output row for each of its own rows.
    """

    name: str
    kernel: str
    tile: tuple[int, int, int]
    grid: int
    splits: int
    workspace_bytes: int
    flops: int
    flop_bits: int
    bytes: int


def grouped_matmul(
    x: Matrices,
    w: Matrices,
    bias: Tensor | None = None,
    routing: RoutingData | None = None,
    gather: GatherIndex | None = None,
    scatter: ScatterIndex | None = None,
    *,
    offs: Tensor | None = None,
    precision: Precision | None = None,
    betas: Tensor | None = None,
    gammas: Tensor | None = None,
    out_alpha: float | None = None,
    activation: Activation | None = None,
    out: Matrices | None = None,
    workspace: Tensor | None = None,
    settings: MatmulSettings | None = None,
) -> Any:
    """Multiplies each row by its expert's matrix, with a fused gather, epilogue and scatter.

    For row r of expert e it computes, in fp32 and with the operands' scales,
    ``activation((input[r] @ w[e] + bias[e] * betas[r]) * out_alpha) * gammas[r]``. It behaves as
    ``matmul_ogs`` of triton_kernels 3.5, and has three modes:

    - Plain: x ``[M, K]``, w ``[K, N]``, bias ``[N]``. A gather or scatter has one pick a token.
    - Batched: x ``[B, M, K]``, w ``[B, K, N]``, bias ``[B, N]``. No routing, gather or scatter.
    - Ragged, with ``routing`` or ``offs``: x ``[M, K]``, w ``[E, K, N]``, bias ``[E, N]``.

    Sizes need no alignment and may be 0. Inputs may have any strides and are used in place, except
    a batched x whose first two axes cannot be viewed as one. The weights of empty experts and
    unused inputs are never read, and no value in gather, scatter or offs can cause an access out of
    bounds. The call never waits for the GPU.

    Args:
        x: Of any float type, fp8 included; or quantised along K, with 8-bit elements and scales
            that each belong to one row, or one scale for all.
        w: Of x's type, unless one of the two is fp8 or quantised. Blocks run along K.
        bias: Of any float type.
        routing: From ``ops.routing``: which rows each expert has, and the k picks a token.
        gather: Row r reads ``x[gather.src[r] // k]`` in place of ``x[r]``.
        scatter: Output row t is the sum of rows ``scatter.src[t * k + j]``, skipping -1. Each is
            first rounded as an output would be, unless split_k is over 1 or K is 0. It must come
            from the same routing as gather.
        offs: In place of routing, ``[E]``: where each expert's rows end. Later rows give zeros.
        precision: Scales, and the output's type.
        betas: A factor of the bias for each row of the product, of any float type.
        gammas: A factor of the result for each row. Pass ``routing.gate_scal`` to weight the picks.
        out_alpha: Multiplies before the activation.
        activation: One with a gate halves N.
        out: Contiguous memory for the result, apart from x and w. Its type is the output's, and it
            turns autocast off.
        workspace: Contiguous scratch memory of ``plan_grouped_matmul(...).workspace_bytes``.
        settings: By default ``matmul_settings()``.

    Returns:
        A Tensor, or a QuantizedTensor if the output is MXFP8. With routing and no scatter, the
        rows that no expert has are unspecified.

    Raises:
        InapplicableError: The settings cannot be followed for these tensors.
        NotImplementedError: An argument requires a gradient. Only a call with x, w, offs and
            settings alone, which is ``grouped_mm``, is differentiable.
    """
    terms = (bias, betas, gammas)
    refuse_tangents(_NAME, x, w, *terms)
    if wants_gradient(x, w, *terms, out):
        others = (routing, gather, scatter, precision, out_alpha, activation, out, *terms)
        if offs is not None and isinstance(x, Tensor) and all(item is None for item in others):
            _check_shapes(x, w, ragged=True)  # grouped_mm has other forms too.
            return grouped_mm(x, w, offs, settings=settings)
        raise NotImplementedError(
            f"{_NAME}: only a call with x, w and offs alone has a gradient; make any other under"
            " torch.no_grad()"
        )
    result, arguments = _prepare(
        x, w, bias, routing, gather, scatter, offs=offs, precision=precision, betas=betas,
        gammas=gammas, out_alpha=out_alpha, activation=activation, out=out, settings=settings,
    )  # fmt: skip
    check_optional(_NAME, Tensor, workspace=workspace)
    _op(*arguments, workspace)
    if out is not None or precision is not None:
        mark_written(*[tensor for tensor in arguments[_OUTPUTS] if tensor is not None])
    return result


def plan_grouped_matmul(
    x: Matrices,
    w: Matrices,
    bias: Tensor | None = None,
    routing: RoutingData | None = None,
    gather: GatherIndex | None = None,
    scatter: ScatterIndex | None = None,
    *,
    offs: Tensor | None = None,
    precision: Precision | None = None,
    betas: Tensor | None = None,
    gammas: Tensor | None = None,
    out_alpha: float | None = None,
    activation: Activation | None = None,
    out: Matrices | None = None,
    settings: MatmulSettings | None = None,
) -> MatmulPlan:
    """Checks the arguments of ``grouped_matmul``, less ``workspace``, and says what it would do.

    A ragged matmul's cost depends on its routing, so for that this call waits for the GPU.
    """
    _, arguments = _prepare(
        x, w, bias, routing, gather, scatter, offs=offs, precision=precision, betas=betas,
        gammas=gammas, out_alpha=out_alpha, activation=activation, out=out, settings=settings,
    )  # fmt: skip
    offs, gather_src = (None if table is None else table.cpu() for table in arguments[_TABLES])
    plan = MatmulPlan(*_core.plan_grouped_matmul(*_for_core(arguments), offs, gather_src))
    return (
        plan
        if arguments[0].is_cuda
        else replace(plan, grid=min(plan.grid, torch.get_num_threads()))
    )


def _prepare(
    x: Matrices,
    w: Matrices,
    bias: Tensor | None,
    routing: RoutingData | None,
    gather: GatherIndex | None,
    scatter: ScatterIndex | None,
    *,
    offs: Tensor | None,
    precision: Precision | None,
    betas: Tensor | None,
    gammas: Tensor | None,
    out_alpha: float | None,
    activation: Activation | None,
    out: Matrices | None,
    settings: MatmulSettings | None,
) -> tuple[Matrices, tuple[Any, ...]]:
    """The result, not yet written, and the op's arguments but for the workspace."""
    p = _NO_PRECISION if precision is None else precision
    a = _NO_ACTIVATION if activation is None else activation
    check_type(_NAME, "precision", p, Precision)
    check_type(_NAME, "activation", a, Activation)
    check_optional(_NAME, Tensor, bias=bias, offs=offs, betas=betas, gammas=gammas)
    check_optional(_NAME, float, out_alpha=out_alpha)
    if precision is not None:
        check_types(_NAME, bool, saturate_inf=p.saturate_inf)
        check_optional(_NAME, Tensor, x_scale=p.x_scale, w_scale=p.w_scale, checksum=p.checksum)
        check_optional(_NAME, Tensor, expected_scale=p.expected_scale, actual_scale=p.actual_scale)
    tables, top_k = _tables(routing, gather, scatter, offs)
    _check_shapes(x, w, ragged=tables[0] is not None)
    check_limits(_NAME, "w", w, x.shape[:-1])
    if routing is not None:
        _check_rows(x, routing, gathered=gather is not None)
    if out is None:
        x, w = _autocast(x, w)
    inputs = _adjoining(stored(_NAME, "x", x, -1, p.x_scale))
    weights = stored(_NAME, "w", w, -2, p.w_scale)

    if out is None:
        rows = list(x.shape[:-1])
        if scatter is not None:
            rows = [scatter.src.numel() // max(top_k, 1)]
        elif gather is not None:
            rows = [gather.src.numel()]
        if scatter is not None or gather is not None:
            check_limits(_NAME, "w", w, rows)
        shape = [*rows, w.shape[-1] // 2 if a.gated else w.shape[-1]]
        out = _new_output(inputs, shape, p.out_dtype)
    outputs = *_output_tensors(out, p.out_dtype), p.actual_scale, p.checksum, p.expected_scale
    alpha = 1.0 if out_alpha is None else out_alpha
    options = top_k, alpha, p.saturate_inf, offs is not None
    gate = values_of(a)
    launch = flat_settings(_NAME, settings)
    terms = bias, betas, gammas
    return out, (*inputs, *weights, *outputs, *tables, *terms, *options, *gate, *launch)


def _tables(
    routing: RoutingData | None,
    gather: GatherIndex | None,
    scatter: ScatterIndex | None,
    offs: Tensor | None,
) -> tuple[tuple[Tensor | None, ...], int]:
    """The ends of the experts' rows, the gather, the scatter and its inverse; and top_k."""
    check_optional(_NAME, RoutingData, routing=routing)
    check_optional(_NAME, GatherIndex, gather=gather)
    check_optional(_NAME, ScatterIndex, scatter=scatter)
    if routing is not None and offs is not None:
        raise ValueError(
            error_message(_NAME, "offs", "be left out when routing is given", "a tensor")
        )
    ends = offs if routing is None else routing.token_offs_raw[1:]
    scattering = (None, None) if scatter is None else (scatter.src, scatter.dst)
    top_k = 1 if routing is None else routing.top_k
    return (ends, None if gather is None else gather.src, *scattering), top_k


def _check_shapes(x: Matrices, w: Matrices, ragged: bool) -> None:
    if ragged:
        check_matrices(_NAME, "x", x, "[M, K]", when=" with routing or offs")
        check_matrices(_NAME, "w", w, "[E, K, N]", when=" with routing or offs")
    else:
        check_matrices(_NAME, "x", x, "[M, K]", "[B, M, K]")
        plain = len(x.shape) == 2
        shape = "[K, N]" if plain else "[B, K, N]"
        check_matrices(_NAME, "w", w, shape, when=" without routing or offs")
        if not plain and w.shape[0] != x.shape[0]:
            rule = f"have shape [B={x.shape[0]}, K, N]"
            raise ValueError(error_message(_NAME, "w", rule, list(w.shape)))
    check_depth(_NAME, "w", w, x.shape[-1])


def _check_rows(x: Matrices, routing: RoutingData, gathered: bool) -> None:
    """The core clamps what tables say, so it would take a routing of other tokens in silence."""
    slots = routing.gate_scal.shape[0]
    rows, each = (slots // max(routing.top_k, 1), "token") if gathered else (slots, "slot")
    if x.shape[0] != rows:
        rule = f"have {rows} rows, one for each {each} of the routing"
        raise ValueError(error_message(_NAME, "x", rule, x.shape[0]))


def _autocast(x: Matrices, w: Matrices) -> tuple[Matrices, Matrices]:
    x, w = [autocast(item)[0] if isinstance(item, Tensor) else item for item in (x, w)]
    return x, w


def _adjoining(x: Stored) -> Stored:
    """The core takes a batch as one matrix, so one whose strides forbid that is copied."""

    def merged(stack: Tensor) -> Tensor:
        return stack.flatten(0, 1).unflatten(0, stack.shape[:2]) if stack.dim() == 3 else stack

    return Stored(merged(x.data), None if x.scales is None else merged(x.scales), *x[2:])


def _new_output(x: Stored, shape: list[int], dtype: torch.dtype | str | None) -> Matrices:
    if dtype is None:
        dtype = x.data.dtype
        if x.scales is not None and not FORMATS[x.format].one_scale_a_matrix:
            dtype = "mxfp8" if FORMATS[x.format].is_mx else torch.bfloat16
    if isinstance(dtype, torch.dtype):
        return x.data.new_empty(shape, dtype=dtype)
    if dtype != "mxfp8":
        raise ValueError(
            error_message(_NAME, "out_dtype", "be a torch.dtype or 'mxfp8'", repr(dtype))
        )
    data, scales = new_parts(x.data, shape, "mxfp8")
    return QuantizedTensor(data, scales, "mxfp8")


def _output_tensors(out: Matrices, dtype: torch.dtype | str | None) -> tuple[Tensor, Tensor | None]:
    check_matrices(_NAME, "out", out, "[M, N]", "[B, M, N]")
    kind = out.dtype if isinstance(out, Tensor) else out.format
    if dtype is not None and kind != dtype:
        raise TypeError(error_message(_NAME, "out", f"be {dtype} like out_dtype", kind))
    if isinstance(out, Tensor):
        return out, None
    if kind != "mxfp8" or out.axis != len(out.shape) - 1:
        rule = "be a Tensor, or mxfp8 along its last axis"
        raise TypeError(error_message(_NAME, "out", rule, f"{kind} along axis {out.axis}"))
    return out._stored[:2]


# Where the op's arguments lie.
_OUTPUTS, _TABLES = slice(10, 14), slice(15, 17)


def _for_core(values: tuple[Any, ...]) -> tuple[Any, Any]:
    """The tensors and the options."""
    tensors = values[:5], values[5:10], values[10], values[11:22]
    return tensors, (values[22:26], values[26:34], values[34:])


def _kernel(*arguments: Any) -> None:
    x, workspace = arguments[0], arguments[-1]
    if workspace is not None:
        check_workspace(_NAME, workspace, x)
    _core.grouped_matmul(*_for_core(arguments[:-1]), workspace, stream_of(x))


_op = define(
    f"grouped_matmul({schema_of('x')}, {schema_of('w')}, Tensor(a!) out, Tensor(b!)? out_scales,"
    " Tensor(c!)? actual_scale, Tensor(d!)? checksum, Tensor? expected_scale,"
    " Tensor? offs, Tensor? gather, Tensor? scatter, Tensor? scatter_inverse,"
    " Tensor? bias, Tensor? betas, Tensor? gammas,"
    " int top_k, float out_alpha, bool saturate_inf, bool zero_unused_rows,"
    " str kind, bool gated, bool interleaved, float alpha, float? limit, float up_offset,"
    f" float gate_cap, float? up_cap, {SETTINGS}, Tensor(e!)? workspace) -> ()",
    _kernel,
)
