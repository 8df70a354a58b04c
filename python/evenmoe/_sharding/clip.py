"""Clipping by the norm of a whole model's gradient, wherever its parts lie."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from evenmoe._sharding.arguments import used_across
from evenmoe._sharding.local import is_dtensor
from evenmoe._torch.argument_types import check_optional, check_types
from evenmoe._torch.library import check_type
from evenmoe.comm._teams import team_of, timeout_of


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clips gradients by their total norm, for any mix of whole and sharded parameters.

    It takes the place of ``torch.nn.utils.clip_grad_norm_`` in a model whose experts are sharded.
    The norm is that of the whole model's gradient, so every rank scales by the same factor. All
    ranks call it together, with the same parameters.

    DTensors may lie on any meshes. A plain parameter counts as sharded once an eager call of
    ``experts(..., buffer=)`` has used it.

    Args:
        parameters: Those whose gradients are scaled, in place. One without a gradient is skipped.
        max_norm: The largest total norm that is left as it is.
        norm_type: The order of the norm, which may be ``"inf"``.
        error_if_nonfinite: Raise ``RuntimeError`` if the total norm is NaN or infinite.
        foreach: Whether to use PyTorch's kernels for lists of tensors; by default, if it has them.

    Returns:
        The norm before clipping, as a plain tensor that is the same on all ranks.
    """
    operation = "clip_grad_norm_"
    check_types(operation, bool, error_if_nonfinite=error_if_nonfinite)
    check_optional(operation, bool, foreach=foreach)
    max_norm, norm_type = float(max_norm), float(norm_type)
    by_place: dict[tuple[Any, Any], list[Any]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        check_type(operation, "each of parameters", parameter, Tensor)
        if (gradient := parameter.grad) is not None:
            mesh = gradient.device_mesh if is_dtensor(gradient) else None
            by_place.setdefault((mesh, used_across.get(parameter)), []).append(parameter)
    if not by_place:
        return torch.tensor(0.0)

    norms = []
    for (_, group), alike in by_place.items():
        gradients = [parameter.grad for parameter in alike]
        if group is not None:
            gradients = _across_ranks(group, gradients, norm_type)
        norm: Any = get_total_norm(gradients, norm_type, foreach=foreach)
        norms.append(norm.full_tensor() if is_dtensor(norm) else norm)
    stacked = torch.stack([norm.to(norms[0].device) for norm in norms])
    total: Tensor = torch.linalg.vector_norm(stacked, norm_type or 1)  # Order 0 counts tensors.
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"{operation}: expected the gradients' norm to be finite, got {total}")
    for alike in by_place.values():
        clip_grads_with_norm_(alike, max_norm, total, foreach)
    return total


def _across_ranks(group: Any, gradients: list[Tensor], order: float) -> list[Tensor]:
    """For each plain gradient, its norm on every rank. They are gathered on the host."""
    own = torch.stack([torch.linalg.vector_norm(each, order).float() for each in gradients])
    team = team_of(group, "clip_grad_norm_")
    everyones = team.all_gather(own.cpu().numpy().tobytes(), timeout_of(group, None))
    table = torch.frombuffer(bytearray(everyones), dtype=torch.float32).view(team.size, -1)
    return list(table.to(own.device).T)
