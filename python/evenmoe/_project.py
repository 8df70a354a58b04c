"""The layer's two projections apart, for a gate that no kernel fuses."""

from torch import Tensor

from evenmoe import _core
from evenmoe._autograd import forward_only
from evenmoe._library import (
    autocast,
    capsule,
    define,
    extent,
    new_workspace,
    optional_capsule,
    stream_of,
)

_LACK = "evenmoe.hf: an experts module whose gate is not fused"


def project(
    x: Tensor, ids: Tensor, matrices: Tensor, bias: Tensor | None, weights: Tensor | None = None
) -> Tensor:
    """Multiplies by each pick's matrix from ``matrices`` [E, N, depth].

    Without weights, the way up: [T, depth] to [T * K, N], with zeros for skipped ids. With them,
    the way down: [T * K, depth] to the weighted sum, [T, N].
    """
    x, matrices = autocast(x, matrices)
    rows = ids.numel() if weights is None else ids.shape[0]
    out = x.new_empty((rows, matrices.shape[1]))
    forward_only(_LACK, _op, x, ids, weights, matrices, bias, out, out=out)
    return out


def _kernel(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    matrices: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    tensors = _core.ProjectTensors(
        capsule(x),
        capsule(ids),
        optional_capsule(weights),
        capsule(matrices),
        optional_capsule(bias),
        capsule(out),
    )
    workspace = new_workspace(x, _core.project_workspace_bytes(tensors))
    _core.project(tensors, extent(workspace), stream_of(x))


_op = define(
    "project(Tensor x, Tensor ids, Tensor? weights, Tensor matrices, Tensor? bias,"
    " Tensor(a!) out) -> ()",
    _kernel,
)
