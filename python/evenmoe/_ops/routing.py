from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._torch.argument_types import check_optional, check_types
from evenmoe._torch.autograd import refuse_second_order, refuse_tangents, wants_gradient
from evenmoe._torch.library import (
    capsule,
    check_type,
    define,
    error_message,
    extent,
    new_workspace,
    optional_capsule,
    stream_of,
)

_BLOCK_SIZES = (16, 32, 64, 128)


class RoutingData(NamedTuple):
    """Which rows each expert has. The tables are int32.

    Attributes:
        gate_scal: [G], of the logits' type: each row's weight, then zeros.
        hist: [E]: each expert's rows.
        token_offs_raw: [E + 1]: their prefix sums. The last is R, the number of rows.
        token_offs_pad: For tiles of 16, 32, 64 and 128 rows, [E + 1]: the prefix sums of tiles.
        block_pid_map: For the same: ``(b << 16) + e`` for tile b of expert e, then -1.
        num_experts: E, which counts only the experts that ``simulated_ep`` keeps.
        top_k: Slots a token.
    """

    gate_scal: Tensor
    hist: Tensor
    token_offs_raw: Tensor
    token_offs_pad: dict[int, Tensor]
    block_pid_map: dict[int, Tensor]
    num_experts: int
    top_k: int


class GatherIndex(NamedTuple):
    """``src`` has each row's slot, and ``dst`` each slot's row: [G] int32, -1 where dead."""

    src: Tensor
    dst: Tensor


class ScatterIndex(NamedTuple):
    """``src`` has each slot's row, and ``dst`` each row's slot: [G] int32, -1 where dead."""

    src: Tensor
    dst: Tensor


class Routing(NamedTuple):
    """What ``routing`` returns."""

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

    Slot ``t * k + j`` is pick j of token t, by ascending expert, and there are G = T * k. Sorting
    the live slots stably by expert numbers the rows. ``gate_scal`` is differentiable in the logits.

    Args:
        logits: [T, E], float32, float16 or bfloat16.
        k: Picks a token. Ties go to the lower expert, and NaN outranks every number.
        sm_first: Take the softmax over all experts, round it to the logits' type, and pick from
            that. Otherwise the logits are picked from, and the softmax is over the picks.
        expt_indx: [T, k], int32 or int64, distinct for a token: replaces the selection and keeps
            its order. An id outside [0, E) is dead.
        simulated_ep: Keep the first ``E / simulated_ep`` experts. Other picks die after the
            softmax, and the survivors move to their token's first slots.
        n_rows: An int, or one on the device. The tokens from there on are dead, and never read.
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
    _core.routing_sizes(0, int(experts), _core.RoutingOptions(k, sm_first, simulated_ep))  # Checks.
    # The core's formula again, because the number of tokens may be symbolic.
    slots, kept, least = tokens * k, int(experts) // simulated_ep, _BLOCK_SIZES[0]
    tiles = torch.sym_min(slots, (slots + (least - 1) * kept) // least)
    return _allocate(logits, k, kept, tiles)


def _kernel(
    logits: Tensor,
    expt_indx: Tensor | None,
    n_rows: Tensor | None,
    k: int,
    sm_first: bool,
    simulated_ep: int,
) -> tuple[Tensor, ...]:
    tokens, experts = _shape(logits)
    options = _core.RoutingOptions(k, sm_first, simulated_ep)
    tiles, workspace_bytes = _core.routing_sizes(tokens, experts, options)
    outputs = _allocate(logits, k, experts // simulated_ep, tiles)
    gate_scal, row_slot, slot_row, ids, hist, raw, padded, tile_maps = map(capsule, outputs)
    workspace = new_workspace(logits, workspace_bytes)
    _core.routing(
        capsule(logits),
        optional_capsule(expt_indx),
        optional_capsule(n_rows),
        gate_scal,
        row_slot,
        slot_row,
        ids,
        hist,
        raw,
        padded,
        tile_maps,
        options,
        extent(workspace),
        stream_of(logits),
    )
    return outputs


def _allocate_gradient(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


def _backward_kernel(
    logits: Tensor, ids: Tensor, slot_row: Tensor, grad: Tensor, *settings: Any
) -> Tensor:
    result = _allocate_gradient(logits)
    tensors = capsule(logits), capsule(ids), capsule(slot_row), capsule(grad), capsule(result)
    _core.routing_backward(*tensors, _core.RoutingOptions(*settings), stream_of(logits))
    return result


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    slot_row, ids = output[2:4]
    ctx.save_for_backward(inputs[0], ids, slot_row)
    ctx.settings = inputs[3:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    refuse_second_order("routing")
    result = None if grad is None else _backward_op(*ctx.saved_tensors, grad, *ctx.settings)
    return result, *[None] * (len(ctx.needs_input_grad) - 1)


_SETTINGS = "int k, bool sm_first, int simulated_ep"
_RESULTS = ", ".join(["Tensor"] * 8)
_SIGNATURE = f"(Tensor logits, Tensor? expt_indx, Tensor? n_rows, {_SETTINGS}) -> ({_RESULTS})"
_op = define(f"routing{_SIGNATURE}", _kernel, _fake)
_training_op = define(f"routing_training{_SIGNATURE}", _kernel, _fake)
_backward_op = define(
    f"routing_backward(Tensor logits, Tensor ids, Tensor slot_row, Tensor grad, {_SETTINGS})"
    " -> Tensor",
    _backward_kernel,
    _allocate_gradient,
)
torch.library.register_autograd("evenmoe::routing_training", _backward, setup_context=_remember)
