"""The layer's two projections apart, for a gate that no kernel fuses."""

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._experts.arguments import split_weights, weights_view
from evenmoe._experts.call import experts
from evenmoe._ops.activation import Activation
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.autograd import refuse_tangents, wants_gradient
from evenmoe._torch.library import (
    autocast,
    capsule,
    define,
    extent,
    new_workspace,
    optional_capsule,
    stream_of,
)

_LINEAR = Activation("identity", gated=False)


def project(
    x: Tensor,
    ids: Tensor,
    matrices: Tensor | QuantizedTensor,
    bias: Tensor | None,
    weights: Tensor | None = None,
) -> Tensor:
    """Multiplies by each pick's matrix from ``matrices`` [E, N, depth].

    Without weights, the way up: [T, depth] to [T * K, N], with zeros for skipped ids. With them,
    the way down: [T * K, depth] to the weighted sum, [T, N].
    """
    data, scales, encoding = split_weights("project", "matrices", matrices)
    x, data = autocast(x, data)
    refuse_tangents("project", x, data, bias, weights)
    if wants_gradient(x, data, bias, weights):
        return _differentiable(x, ids, data if encoding is None else matrices, bias, weights)
    rows = ids.numel() if weights is None else ids.shape[0]
    out = x.new_empty((rows, matrices.shape[1]))
    _op(x, ids, weights, data, scales, encoding, bias, out)
    return out


def _differentiable(
    x: Tensor,
    ids: Tensor,
    matrices: Tensor | QuantizedTensor,
    bias: Tensor | None,
    weights: Tensor | None,
) -> Tensor:
    """Each pick as a token of linear experts whose other matrix is the identity.

    Experts give as many channels as they take, so that matrix also adds or drops zeros.
    """
    (tokens, top_k), (count, width, depth) = ids.shape, matrices.shape
    if weights is None:
        x = x[:, None].expand(tokens, top_k, depth).flatten(0, 1)
    picks = ids.reshape(-1, 1)
    scales = x.new_ones(picks.shape) if weights is None else weights.reshape(-1, 1)
    eye = torch.eye(depth, width, dtype=x.dtype, device=x.device).expand(count, -1, -1)
    if width <= depth:
        y = experts(x, picks, scales, matrices, eye, gate_up_bias=bias, activation=_LINEAR)
        y = y[:, :width]
    else:
        x = torch.nn.functional.pad(x, (0, width - depth))
        y = experts(x, picks, scales, eye, matrices, down_bias=bias, activation=_LINEAR)
    return y if weights is None else y.unflatten(0, (tokens, top_k)).sum(1, dtype=y.dtype)


def _kernel(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    matrices: Tensor,
    scales: Tensor | None,
    encoding: list[int] | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    tensors = _core.ProjectTensors(
        capsule(x),
        capsule(ids),
        optional_capsule(weights),
        weights_view(matrices, scales, encoding),
        optional_capsule(bias),
        capsule(out),
    )
    workspace = new_workspace(x, _core.project_workspace_bytes(tensors))
    _core.project(tensors, extent(workspace), stream_of(x))


_op = define(
    "project(Tensor x, Tensor ids, Tensor? weights, Tensor matrices, Tensor? scales,"
    " int[]? encoding, Tensor? bias, Tensor(a!) out) -> ()",
    _kernel,
)
