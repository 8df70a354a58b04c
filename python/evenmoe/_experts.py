from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._activation import Activation
from evenmoe._autograd import forward_only
from evenmoe._library import (
    autocast,
    capsule,
    check_type,
    complaint,
    define,
    extent,
    mark_written,
    new_workspace,
    optional_capsule,
    stream_of,
)


@dataclass(frozen=True)
class ExpertsPlan:
    """The kernel of each projection, and the workspace that a call needs."""

    gate_up: str
    down: str
    workspace_bytes: int


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = Activation(),
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    kernel: str = "auto",
) -> Tensor:
    """Computes ``y[t] = sum over j of weights[t, j] * expert[ids[t, j]](x[t])``.

    Inputs may have any strides and are used in place. The call never waits for the GPU.

    Args:
        x: [T, H], float32, float16 or bfloat16.
        ids: [T, K], int32 or int64. One outside [0, E) is skipped, with its weight.
        weights: [T, K], any float type.
        gate_up: [E, 2I, H] of x's type, or [E, I, H] for an activation without a gate.
        down: [E, H, I] of x's type.
        gate_up_bias: [E, 2I] or [E, I], any float type.
        down_bias: [E, H], any float type; added before weighting.
        activation: What stands between the two projections.
        out: [T, H] with contiguous rows, to hold the result. May be x. Turns autocast off.
        workspace: Contiguous scratch memory of at least ``plan_experts(...).workspace_bytes``.
        kernel: "auto", or one that ``evenmoe info`` lists.

    Raises:
        InapplicableError: The forced kernel cannot run these tensors.
    """
    x, gate_up, down, result = _operands(x, ids, weights, gate_up, down, activation, out)
    forward_only(
        "experts",
        _op,
        x,
        ids,
        weights,
        gate_up,
        down,
        gate_up_bias,
        down_bias,
        result,
        workspace,
        *_options(activation, kernel),
        out=result,
    )
    if out is not None:
        mark_written(out)
    return result


def plan_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = Activation(),
    kernel: str = "auto",
) -> ExpertsPlan:
    """Checks the arguments of ``experts`` and says what it would do, reading no tensor's contents.

    A workspace that is large enough for T tokens is large enough for fewer.
    """
    x, gate_up, down, out = _operands(x, ids, weights, gate_up, down, activation, None)
    tensors = _views(x, ids, weights, gate_up, down, gate_up_bias, down_bias, out)
    plan = _core.plan_experts(tensors, _core.ExpertsOptions(*_options(activation, kernel)))
    return ExpertsPlan(plan.gate_up, plan.down, plan.workspace_bytes)


def _operands(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: Activation,
    out: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_type("experts", "x", x, Tensor)
    check_type("experts", "ids", ids, Tensor)
    check_type("experts", "weights", weights, Tensor)
    check_type("experts", "gate_up", gate_up, Tensor)
    check_type("experts", "down", down, Tensor)
    check_type("experts", "activation", activation, Activation)
    if out is None:
        x, gate_up, down = autocast(x, gate_up, down)
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
    return x, gate_up, down, out


def _options(a: Activation, kernel: str) -> tuple[str, bool, bool, float, float | None, float, str]:
    return a.kind, a.gated, a.interleaved, a.alpha, a.limit, a.up_offset, kernel


def _views(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    out: Tensor,
) -> _core.ExpertsTensors:
    return _core.ExpertsTensors(
        capsule(x),
        capsule(ids),
        capsule(weights),
        capsule(gate_up),
        capsule(down),
        optional_capsule(gate_up_bias),
        optional_capsule(down_bias),
        capsule(out),
    )


def _kernel(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    out: Tensor,
    workspace: Tensor | None,
    *settings: Any,
) -> None:
    tensors = _views(x, ids, weights, gate_up, down, gate_up_bias, down_bias, out)
    options = _core.ExpertsOptions(*settings)
    if workspace is None:
        workspace = new_workspace(x, _core.plan_experts(tensors, options).workspace_bytes)
    elif workspace.device != x.device:
        rule = f"be on {x.device} like x"
        raise ValueError(complaint("experts", "workspace", rule, workspace.device))
    elif not workspace.is_contiguous():
        strides = f"strides {list(workspace.stride())}"
        raise ValueError(complaint("experts", "workspace", "be contiguous", strides))
    _core.experts(tensors, options, extent(workspace), stream_of(x))


_op = define(
    "experts(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down,"
    " Tensor? gate_up_bias, Tensor? down_bias, Tensor(a!) out, Tensor(b!)? workspace, str kind,"
    " bool gated, bool interleaved, float alpha, float? limit, float up_offset, str kernel) -> ()",
    _kernel,
)
