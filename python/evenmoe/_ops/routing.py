"""The routing tables of triton_kernels, which grouped_matmul and swiglu take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._ops.differentiable import define_differentiable, new_like
from evenmoe._torch.argument_types import check_optional, check_types
from evenmoe._torch.autograd import refuse_tangents, wants_gradient
from evenmoe._torch.library import check_type, define, error_message, stream_of

_BLOCK_SIZES = (16, 32, 64, 128)


class RoutingData(NamedTuple):
    """Which of the sorted rows each expert has. All tables but the first are int32.

    Attributes:
        gate_scal: ``[G]``, of the logits' type: each row's routing weight, then zeros.
        hist: ``[E]``: the number of rows of each expert.
        token_offs_raw: ``[E + 1]``: their prefix sums. The last is the number of rows in use.
        token_offs_pad: For each tile height of 16, 32, 64 and 128 rows, ``[E + 1]``: the prefix
            sums of the experts' numbers of tiles.
        block_pid_map: For the same heights: ``(b << 16) + e`` for tile b of expert e, then -1. Its
            length is G if ``G <= E``, and else ``E - 1 + ceil((G - E + 1) / 16)``. An entry
            overflows if an expert has more than 32,768 tiles; evenmoe's kernels do not read it.
        num_experts: E, which counts only the experts that ``simulated_ep`` keeps.
        top_k: The number of slots of each token.
    """

    gate_scal: Tensor
    hist: Tensor
    token_offs_raw: Tensor
    token_offs_pad: dict[int, Tensor]
    block_pid_map: dict[int, Tensor]
    num_experts: int
    top_k: int


class GatherIndex(NamedTuple):
    """Tells ``grouped_matmul`` which token each sorted row reads.

    Attributes:
        src: ``[G]`` int32: each row's slot, or -1 for a row that is not in use.
        dst: ``[G]`` int32: each slot's row, or -1 for a slot that was skipped.
    """

    src: Tensor
    dst: Tensor


class ScatterIndex(NamedTuple):
    """Tells ``grouped_matmul`` which sorted rows each token sums.

    Attributes:
        src: ``[G]`` int32: each slot's row, or -1 for a slot that was skipped.
        dst: ``[G]`` int32: each row's slot, or -1 for a row that is not in use.
    """

    src: Tensor
    dst: Tensor


class Routing(NamedTuple):
    """What ``routing`` returns: the arguments of these names for ``grouped_matmul``."""

    routing: RoutingData
    gather: GatherIndex
    scatter: ScatterIndex


def routing(
    logits: Tensor,
    k: int,
    sm_first: bool = False,
    expt_indx: Tensor | None = None,
    simulated_ep: int = 1,
    n_rows: Tensor | int | None = None,
) -> Routing:
    """Picks each token's ``k`` best experts, and sorts the picks by expert.

    It behaves as ``routing`` of triton_kernels 3.5. Slot ``t * k + j`` is pick j of token t, by
    ascending expert, and there are ``G = T * k``. A stable sort of the slots by expert numbers the
    rows. ``gate_scal`` is differentiable in the logits. The softmax runs in fp32; one that is NaN,
    as on a row of padding, gives weights of 0 and no gradient.

    Args:
        logits: ``[T, E]``, float32, float16 or bfloat16.
        k: The number of experts that each token picks. Ties go to the lower expert, NaN outranks
            every number, and +0 outranks -0.
        sm_first: Take the softmax over all experts, round it to the logits' type, and pick from
            that. Otherwise the logits are picked from, and the softmax is over the picks.
        expt_indx: ``[T, k]``, int32 or int64, distinct for a token: replaces the selection and
            keeps its order. An id outside ``[0, E)`` is skipped, and takes no part in a softmax
            over the picks.
        simulated_ep: A divisor of E. Only the first ``E / simulated_ep`` experts are kept, and the
            tables are sized for them. Other picks are dropped after the softmax; the rest keep
            their weights and order, and move to their token's first slots.
        n_rows: An int, or one int32 or int64 on the device. The tokens from there on are never
            read, and their gradient is 0.

    Returns:
        A ``Routing``. ``gather.src`` and ``scatter.dst`` are one tensor, as are ``gather.dst`` and
        ``scatter.src``.
    """
    check_type("routing", "logits", logits, Tensor)
    check_types("routing", int, k=k, simulated_ep=simulated_ep)
    check_types("routing", bool, sm_first=sm_first)
    if isinstance(n_rows, int):
        check_types("routing", int, n_rows=n_rows)
        n_rows = logits.new_full((), n_rows, dtype=torch.int64)
    check_optional("routing", Tensor, expt_indx=expt_indx, n_rows=n_rows)
    refuse_tangents("routing", logits)
    op = _training_op if wants_gradient(logits) else _op
    gate_scal, row_slot, slot_row, _, hist, raw, padded, tiles = op(
        logits, expt_indx, n_rows, k, sm_first, simulated_ep
    )
    data = RoutingData(
        gate_scal,
        hist,
        raw,
        dict(zip(_BLOCK_SIZES, padded.unbind(), strict=True)),
        dict(zip(_BLOCK_SIZES, tiles.unbind(), strict=True)),
        hist.shape[0],
        k,
    )
    return Routing(data, GatherIndex(row_slot, slot_row), ScatterIndex(slot_row, row_slot))


def _shape(logits: Tensor) -> tuple[int, int]:
    if logits.dim() != 2:
        raise ValueError(
            error_message("routing", "logits", "have shape [T, E]", list(logits.shape))
        )
    return logits.shape[0], logits.shape[1]


def _allocate(logits: Tensor, k: int, kept: int, tiles: int | torch.SymInt) -> tuple[Tensor, ...]:
    tokens, heights = logits.shape[0], len(_BLOCK_SIZES)
    slots = tokens * k
    row_slot = logits.new_empty(slots, dtype=torch.int32)
    shapes = (slots,), (tokens, k), (kept,), (kept + 1,), (heights, kept + 1), (heights, tiles)
    return logits.new_empty(slots), row_slot, *map(row_slot.new_empty, shapes)


def _fake(
    logits: Tensor, _ids: object, _rows: object, k: int, sm_first: bool, simulated_ep: int
) -> tuple[Tensor, ...]:
    tokens, experts = _shape(logits)
    _core.routing_tiles(0, int(experts), (k, sm_first, simulated_ep))  # Checks.
    # The core's formula again, because the number of tokens may be symbolic.
    slots, kept, least = tokens * k, int(experts) // simulated_ep, _BLOCK_SIZES[0]
    tiles = torch.sym_min(slots, (slots + (least - 1) * kept) // least)
    return _allocate(logits, k, kept, tiles)


def _kernel(
    logits: Tensor, expt_indx: Tensor | None, n_rows: Tensor | None, *settings: Any
) -> tuple[Tensor, ...]:
    (tokens, experts), (k, _, simulated_ep) = _shape(logits), settings
    tiles = _core.routing_tiles(tokens, experts, settings)
    outputs = _allocate(logits, k, experts // simulated_ep, tiles)
    _core.routing(logits, expt_indx, n_rows, outputs, settings, stream_of(logits))
    return outputs


def _backward_kernel(
    logits: Tensor, ids: Tensor, slot_row: Tensor, grad: Tensor, *settings: Any
) -> Tensor:
    result = new_like(logits)
    _core.routing_backward((logits, ids, slot_row, grad, result), settings, stream_of(logits))
    return result


_SETTINGS = "int k, bool sm_first, int simulated_ep"
_RESULTS = ", ".join(["Tensor"] * 8)
_op, _training_op = define_differentiable(
    f"routing(Tensor logits, Tensor? expt_indx, Tensor? n_rows, {_SETTINGS}) -> ({_RESULTS})",
    _kernel,
    _fake,
    lambda inputs, output: ((inputs[0], output[3], output[2]), inputs[3:]),
    define(
        f"routing_backward(Tensor logits, Tensor ids, Tensor slot_row, Tensor grad, {_SETTINGS})"
        " -> Tensor",
        _backward_kernel,
        new_like,
    ),
)
