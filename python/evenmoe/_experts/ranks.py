"""The experts block across ranks, without gradients. Its op meets the peers, so it is ordered."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evenmoe._experts.arguments import INPUT_COUNT, INPUTS, SETTINGS, new_result, views
from evenmoe._torch.library import check_workspace, define, extent, new_workspace
from evenmoe.ep._endpoint import source_named


def across_ranks(
    handle: int,
    out: Tensor | None,
    workspace: Tensor | None,
    settings: tuple[Any, ...],
    *inputs: Any,
) -> Tensor:
    """An ordered op cannot write to its arguments, so eager calls that do go round it."""
    if torch.compiler.is_compiling() or (out is None and workspace is None):
        result: Tensor = _ordered_op(*inputs, *settings, handle)
        return result if out is None else out.copy_(result)
    return _run(inputs, settings, handle, out, workspace)


def _run(
    inputs: Sequence[Any],
    settings: Sequence[Any],
    handle: int,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    source = source_named(handle)
    try:
        out = new_result(*inputs) if out is None else out
        buffer = source._buffer_for(inputs[0])
        tensors, options = views(inputs, out, settings)
        if workspace is not None:
            check_workspace("experts", workspace, inputs[0])
        # Even with a workspace: bad tensors must not get as far as sizing the pool.
        needed = buffer._core.plan_experts(tensors, options).workspace_bytes
        workspace = new_workspace(out, needed) if workspace is None else workspace
        call = tensors, options, False, source._identity(inputs[3]), None
        buffer._core.experts(*call, extent(workspace), buffer._streams.current())
    except BaseException as error:
        source._refuse(error)  # Compiled code has no caller that would.
        raise
    return out


def _ordered_kernel(*arguments: Any) -> Tensor:
    return _run(arguments[:INPUT_COUNT], arguments[INPUT_COUNT:-1], arguments[-1])


_ordered_op = define(
    f"experts_across_ranks({INPUTS}, {SETTINGS}, SymInt buffer) -> Tensor",
    _ordered_kernel,
    new_result,
    ordered=True,
)
