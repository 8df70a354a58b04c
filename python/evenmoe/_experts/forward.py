"""The forward pass, on one device or across ranks, and its ops for when no gradient is wanted."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from evenmoe import _core
from evenmoe._experts.precision import for_forward
from evenmoe._experts.ranks import define_op, peers_and_stream, refuse_range
from evenmoe._experts.request import Request, flatten, resolved
from evenmoe._torch.library import check_workspace
from evenmoe._torch.limits import MAX_EXPERTS, MAX_ROWS, MAX_WIDTH, check_limit
from evenmoe.ep._endpoint import BufferSource

_LARGE = 2**20  # Elements. A smaller result is made first, to keep short calls short.


def infer(
    request: Request, source: BufferSource | None, out: Tensor | None, workspace: Tensor | None
) -> Tensor:
    if source is None:
        out = new_result(request) if out is None else out
        _op(*flatten(request), out, workspace)
        return out
    if is_compiling() or (out is None and workspace is None):
        result: Tensor = _op_across_ranks(*flatten(request), source._handle)
        return result if out is None else out.copy_(result)
    return forward(resolved(request), out, workspace, source=source)  # The op cannot write to them.


def forward(
    request: Request,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    *,
    source: BufferSource | None = None,
    pre_activation: Tensor | None = None,
    stamp: Tensor | None = None,
    trained: bool = False,
) -> Tensor:
    """Every forward op's way into the core."""
    x = request.x
    out = new_result(request) if out is None else out
    if source is not None and request.options.precision is not None:
        why = "would be quantised while its owners may still be writing"
        refuse_range(request, source, "with precision='fp8'", why)
    peers, stream = peers_and_stream(source, x, request.gate_up.weights, stamp, trained)
    if workspace is not None:
        check_workspace("experts", workspace, x)
    request = for_forward(request, pre_activation)
    _core.experts(request, out, pre_activation, peers, workspace, stream)
    return out


def new_result(request: Request) -> Tensor:
    if not is_compiling() and isinstance(size := request.x.numel(), int) and size > _LARGE:
        check_limits(request)
    return torch.empty_like(request.x, memory_format=torch.contiguous_format)


def check_limits(request: Request) -> None:
    """Those of the core, before a result is allocated. Shapes of the wrong rank are left to it."""
    x, gate_up, down = request.x, request.gate_up.weights, request.down.weights
    if x.dim() == 2:
        check_limit("experts", "the number of tokens", x.shape[0], MAX_ROWS)
        check_limit("experts", "an expert's input width", x.shape[1], MAX_WIDTH, 1)
    check_limit("experts", "the number of ids", request.ids.numel(), MAX_ROWS)
    if gate_up.dim() == down.dim() == 3:
        check_limit("experts", "the experts in gate_up", gate_up.shape[0], MAX_EXPERTS, 1)
        check_limit("experts", "an expert's output width", down.shape[2], MAX_WIDTH, 1)


def _fill(request: Request, out: Tensor, workspace: Tensor | None) -> None:
    forward(request, out, workspace)


_op = define_op("experts", "Tensor(a!) out, Tensor(b!)? workspace", "()", _fill)
_op_across_ranks = define_op(
    "experts_across_ranks", "", "Tensor", forward, new_result, across_ranks=True
)
