"""Humming 0.1.21's block, in the steps that vLLM 0.36 takes.

indexed: sort into tiles, [quantise], gate+up, activation, down, sum.
grouped: sort, scatter [and quantise], gate+up, activation, down, gather and sum.

Humming has the matmuls and the passes over rows. The sort is evenmoe's, which is faster than
vLLM's, and the sum is in humming_glue.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import QuantizedTensor
from evenmoe._tools.bench.workload import Block, Builder, Matrices, Row
from evenmoe._tools.output import type_name
from evenmoe.ops import align_block_size

# Its fp8 products need 32 weights to a scale, and nvfp4 has 16.
KINDS = "int4", "mxfp4", "nvfp4", "int4 x fp8", "mxfp4 x fp8"

_GEMM_TYPES = {"indexed": "indexed", "grouped": "grouped_contiguous"}
_SCHEMAS: dict[str, dict[str, Any]] = {
    "int4": {"b_dtype": "uint4", "weight_scale_group_size": 128},
    "mxfp4": {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0", "weight_scale_group_size": 32},
    "nvfp4": {
        "b_dtype": "float4e2m1",
        "bs_dtype": "float8e4m3",
        "weight_scale_group_size": 16,
        "weight_scale_2_type": "tensor",
    },
}
# In C++, with an approximate exponential and division, as under vLLM.
_SWIGLU = (
    "__fdividef(a, 1.f + [](float v) { float r; "
    'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(v * -1.4426950408889634f)); return r; }(a))'
    " * b"
)

_Rows = tuple[Tensor, Tensor | None]  # With a scale for each, if they are fp8.


class _Matmul(NamedTuple):
    layer: Any
    options: dict[str, Any]
    tile_rows: int


class _Plan(NamedTuple):
    enter: Callable[..., _Rows]
    gate_up: _Matmul
    activate: Callable[..., _Rows]
    down: _Matmul


def forms(row: Row) -> dict[str, Builder]:
    return {form: partial(_build, row, form) for form in _GEMM_TYPES}


def _build(row: Row, form: str, matrices: Matrices) -> Block:
    from humming.forward import humming_forward
    from humming.ops import get_stream_k_locks_numel

    from evenmoe._tools.bench.peers import humming_glue

    experts, top_k = row.shape.experts, row.shape.top_k
    locks = torch.zeros(get_stream_k_locks_numel(), dtype=torch.int32, device=matrices.down.device)
    packed: dict[str, dict[str, Tensor]] = {}  # By the first call, which brings the dtype.

    def block(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        plan = _plan(row, form, x.dtype, len(x))

        def multiply(name: str, rows: _Rows, **routing: Any) -> Tensor:
            layer, options, _ = getattr(plan, name)
            if name not in packed:
                packed[name] = _packed(layer, getattr(matrices, name))
            out = x.new_empty(ids.numel(), layer.shape_n - layer.pad_shape_n)
            operands = {"inputs": rows[0], "input_scale": rows[1], **packed[name]}
            humming_forward(layer, outputs=out, locks=locks, **operands, **options, **routing)
            return out

        if form == "indexed":
            sizes = plan.gate_up.tile_rows, plan.down.tile_rows
            tiles = {size: _tiles(ids, size, experts) for size in set(sizes)}
            channels = multiply("gate_up", plan.enter(x), top_k=top_k, **tiles[sizes[0]])
            picks = multiply("down", plan.activate(channels), top_k=1, **tiles[sizes[1]])
            return humming_glue.weighted_sum(picks, weights, None)

        order, owners = align_block_size(ids, 1, experts)[:2]
        places, offsets = humming_glue.places_and_offsets(order, owners, ids.numel(), experts)
        scattered = plan.enter(x, places.view_as(ids), offsets[-1:])
        channels = multiply("gate_up", scattered, expert_layout=offsets)
        picks = multiply("down", plan.activate(channels, None, offsets[-1:]), expert_layout=offsets)
        return humming_glue.weighted_sum(picks, weights, places)

    return block


def _tiles(ids: Tensor, tile_rows: int, experts: int) -> dict[str, Tensor]:
    tables = align_block_size(ids, tile_rows, experts, cap_length=True)
    return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))


def _packed(layer: Any, matrices: QuantizedTensor) -> dict[str, Tensor]:
    """The same codes and scales, in Humming's layout."""
    from humming.transform import transform_humming_tensors

    standard, rows, columns = matrices.with_layout("standard"), layer.shape_n, layer.shape_k
    codes = _padded(standard.data, rows, columns // 2)
    scales = _padded(standard.scales, rows, columns // layer.weight_scale_group_size)
    if matrices.format == "mxfp4":
        scales = scales.view(torch.float8_e8m0fnu)
    parts = {"weight": codes.view(torch.int32), "weight_scale": scales}
    if standard.global_scales is not None:  # quantize gives all rows of a matrix the same.
        parts["weight_scale_2"] = standard.global_scales[:, 0, 0].contiguous()
    packed: dict[str, Tensor] = transform_humming_tensors(layer, parts, already_padded=True)
    return packed


def _padded(stack: Tensor, rows: int, columns: int) -> Tensor:
    """Repeats the edges, since zeros would widen the range of scales that it folds into fp8."""
    bits = stack.view(torch.uint8) if stack.itemsize == 1 else stack
    for axis, size in ((1, rows), (2, columns)):
        if size > stack.shape[axis]:
            sources = torch.arange(size, device=stack.device).clamp(max=stack.shape[axis] - 1)
            bits = bits.index_select(axis, sources)
    return bits.contiguous().view(stack.dtype)


@cache
def _plan(row: Row, form: str, dtype: torch.dtype, tokens: int) -> _Plan:
    """Compiles the kernels that Humming's tables give for so many tokens, and no others."""
    if dtype.itemsize != 2:
        raise NotImplementedError("it takes 16-bit floats only")
    _, hidden, inner, _, top_k = row.shape
    picks, copies = tokens * top_k, top_k if form == "grouped" else None
    enter: Callable[..., _Rows] = _unchanged
    if copies or row.rounded:
        enter = _row_pass(dtype, tokens, hidden, row.rounded, copies=copies)
    return _Plan(
        enter,
        _matmul(_layer(row, dtype, 2 * inner, hidden), form, picks),
        _row_pass(dtype, picks, inner, row.rounded, activation=_SWIGLU),
        _matmul(_layer(row, dtype, hidden, inner), form, picks),
    )


def _unchanged(x: Tensor) -> _Rows:
    return x, None


def _layer(row: Row, dtype: torch.dtype, outputs: int, inputs: int) -> Any:
    from humming.schema import HummingInputSchema, HummingWeightSchema
    from humming.transform import prepare_layer_config

    return prepare_layer_config(
        outputs,
        inputs,
        HummingWeightSchema(**{"bs_dtype": type_name(dtype)} | _SCHEMAS[row.format]),
        HummingInputSchema(a_dtype="float8e4m3" if row.rounded else type_name(dtype)),
        num_experts=row.shape.experts,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        torch_dtype=dtype,
    )


def _matmul(layer: Any, form: str, picks: int) -> _Matmul:
    from humming.kernel.humming import HummingKernel
    from humming.tune import get_heuristics_config

    gemm_type = _GEMM_TYPES[form]
    tuning = get_heuristics_config(layer, shape_m=picks, gemm_type=gemm_type)
    compute = {"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": gemm_type}
    configs = {"compute_config": json.dumps(compute), "tuning_config": json.dumps(tuning)}
    HummingKernel.prepare_kernels(layer.to_str(), **configs)
    return _Matmul(layer, configs | {"valid_shape_m": picks}, tuning["block_shape"][0])


def _row_pass(
    dtype: torch.dtype,
    rows: int,
    width: int,
    fp8: bool,
    activation: str | None = None,
    copies: int | None = None,
) -> Callable[..., _Rows]:
    """What ``humming.ops.process_input`` launches. That would compile for every number of rows."""
    from humming.config import ProcessInputProblemConfig
    from humming.dtypes import DataType
    from humming.kernel.process_input import ProcessInputKernel
    from humming.tune.process_input import get_process_input_tuning_intervals

    problem = ProcessInputProblemConfig(
        input_dtype=DataType.from_torch_dtype(dtype),
        hidden_size=width,
        quant_mode="dynamic_token" if fp8 else "none",
        quant_dtype="float8e4m3" if fp8 else None,
        group_scale_dtype="float32" if fp8 else None,
        activation_type="binary_split" if activation else "none",
        activation_impl=activation,
        layout="scatter" if copies else "normal",
        scatter_width=copies or 1,
    )
    intervals = get_process_input_tuning_intervals(problem, use_pdl=False)
    tuning = next(tuning for low, high, tuning in intervals if low < rows <= high)
    device = torch.cuda.current_device()
    kernels = ProcessInputKernel.prepare_kernels(problem, [(0, 1 << 30, tuning)], device)
    count = rows * (copies or 1)

    def run(inputs: Tensor, places: Tensor | None = None, valid: Tensor | None = None) -> _Rows:
        out, scales = inputs.new_empty(count, width, dtype=problem.output_torch_dtype), None
        if fp8:  # Its matmul reads scales four at a time.
            scales = inputs.new_empty(count + -count % 4, 1, dtype=torch.float32)[:count]
        launch = torch.ops.humming.launch_process_input.default
        launch(kernels, inputs, out, None, scales, None, places, valid)
        return out, scales

    return run
