"""Checks what MoE is given: its sizes, its ranks and quantised matrices."""

from typing import Any

from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.library import check_type, error_message
from evenmoe._torch.limits import MAX_RANKS, MAX_ROWS, MAX_TOP_K_ACROSS_RANKS, check_limit
from evenmoe.ep._buffer import Buffer
from evenmoe.ep._endpoint import Layer
from evenmoe.ep._shared_buffers import Settings, shared_buffers

_LONGEST_TIMEOUT = 1e9  # Seconds, as in the core.


def join(
    group: Any, max_tokens: int | None, buffer: Buffer | None, settings: Settings
) -> tuple[Layer, int, int]:
    """The layer's buffer, its rank, and the number of ranks."""
    if buffer is not None:
        check_type("MoE", "buffer", buffer, Buffer)
        if group is not None or max_tokens is not None:
            rule = "be left out, since the buffer has its own"
            raise ValueError(error_message("MoE", "group and max_tokens", rule, "one of them"))
        shape = "H={}, K={} and E={}".format
        wanted = shape(settings.hidden, settings.top_k, settings.experts)
        got = shape(buffer.hidden_nvsh_buffer_view.shape[1], buffer._sizes.K, buffer._sizes.E)
        if got != wanted:
            raise ValueError(error_message("MoE", "buffer", f"have {wanted} like the layer", got))
        return buffer.for_layer(), buffer._rank, buffer._sizes.R
    if group is None or max_tokens is None:
        missing, given = ("group", "max_tokens") if group is None else ("max_tokens", "group")
        raise ValueError(error_message("MoE", missing, f"be given together with {given}", None))
    check_settings("MoE", settings)
    buffers = shared_buffers(group, settings)
    rank, ranks = buffers._team.rank, buffers._team.size
    check_ranks("MoE", settings, ranks)
    return buffers, rank, ranks


def check_settings(operation: str, settings: Settings) -> None:
    """What the buffer would refuse only at the layer's first call."""
    check_size(operation, "max_tokens", settings.max_tokens, MAX_ROWS)
    check_limit(operation, "top_k across ranks", settings.top_k, MAX_TOP_K_ACROSS_RANKS, 1)
    if settings.balance not in ("exact", "auto", "off"):
        rule = "be one of exact, auto, off"
        raise ValueError(error_message(operation, "balance", rule, repr(settings.balance)))
    if settings.transport not in ("auto", "symmetric", "collective"):
        rule = "be one of auto, symmetric, collective"
        raise ValueError(error_message(operation, "transport", rule, repr(settings.transport)))
    if settings.copy_cost is not None:
        check_size(operation, "copy_cost", settings.copy_cost, MAX_ROWS, least=0)
    if (timeout := settings.timeout) is None:
        return
    check_type(operation, "timeout", timeout, int if isinstance(timeout, int) else float)
    if not 0 < timeout <= _LONGEST_TIMEOUT:
        rule = f"be positive and at most {_LONGEST_TIMEOUT:g} seconds"
        raise ValueError(error_message(operation, "timeout", rule, timeout))


def check_ranks(operation: str, settings: Settings, ranks: int) -> None:
    """The same, of what depends on the group."""
    check_limit(operation, "the number of ranks", ranks, MAX_RANKS, 1)
    if settings.experts % ranks:
        rule = f"be a multiple of the group's {ranks} ranks"
        raise ValueError(error_message(operation, "num_experts", rule, settings.experts))
    if (rows := ranks * settings.capacity(ranks)) > MAX_ROWS:
        rule = f"keep the rows of all ranks' buffers within {MAX_ROWS}"
        got = f"{settings.max_tokens}, which needs {rows}"
        raise ValueError(error_message(operation, "max_tokens", rule, got))


def stacked(matrices: Any) -> Any:
    return matrices[None] if len(matrices.shape) == 2 else matrices


def checked_matrices(name: str, new: QuantizedTensor, old: Any) -> QuantizedTensor:
    """As a stack whose every tensor has the experts first."""
    if old is None:
        raise ValueError(error_message("MoE", name, "stay None in this layer", "matrices"))
    shape = [1] * (3 - len(old.shape)) + list(old.shape)
    if [1] * (3 - len(new.shape)) + list(new.shape) != shape:
        raise ValueError(error_message("MoE", name, f"have shape {shape}", list(new.shape)))
    if new.axis != len(new.shape) - 1:
        raise ValueError(error_message("MoE", name, "be quantised along its last axis", new.axis))
    if new.device != old.device and old.device.type != "meta":
        raise ValueError(
            error_message("MoE", name, f"be on {old.device} like the layer", new.device)
        )
    if new.layout == "fast" and len(new.shape) == 3:
        return new
    standard = new.with_layout("standard")
    data, scales = stacked(standard.data), standard.scales
    scales = scales.expand(shape[0]) if new.format == "fp8" else stacked(scales)
    return QuantizedTensor(data.contiguous(), scales.contiguous(), new.format)


def check_size(operation: str, name: str, size: int, most: int, least: int = 1) -> None:
    check_type(operation, name, size, int)
    if size < least:
        raise ValueError(error_message(operation, name, f"be at least {least}", size))
    check_limit(operation, name, size, most, least)
