"""Checks what MoE is given: its sizes, its ranks, quantised matrices and its input."""

from typing import Any

import torch
from torch import Tensor

from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._sharding import check_buffer_settings
from evenmoe._torch.library import check_type, error_message
from evenmoe._torch.limits import check_limit
from evenmoe.ep._buffer import Buffer
from evenmoe.ep._endpoint import Layer
from evenmoe.ep._shared_buffers import Settings, shared_buffers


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
    check_buffer_settings("MoE", settings)
    buffers = shared_buffers(group, settings)
    rank, ranks = buffers._team.rank, buffers._team.size
    check_buffer_settings("MoE", settings, ranks)
    return buffers, rank, ranks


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
    parts = new.with_layout("standard")._parts()
    # What has one entry a matrix has one axis, and one entry may stand for all.
    data, scales, *others = (
        (part.expand(shape[0]) if part.dim() == 1 else stacked(part)).contiguous()
        for part in parts.values()
    )
    keywords: dict[str, Any] = dict(zip(list(parts)[2:], others, strict=True))
    return QuantizedTensor(data, scales, new._spec.format, **keywords)


def check_size(operation: str, name: str, size: int, maximum: int, minimum: int = 1) -> None:
    check_type(operation, name, size, int)
    if size < minimum:
        raise ValueError(error_message(operation, name, f"be at least {minimum}", size))
    check_limit(operation, name, size, maximum, minimum)


def check_input(layer: Any, x: Tensor) -> None:
    check_type("MoE", "x", x, Tensor)
    down, dtype = layer.down, layer._dtype
    hidden = layer.to_latent.in_features if "to_latent" in layer._modules else down.shape[1]
    if x.dim() == 0 or x.shape[-1] != hidden:
        rule = f"have shape [..., H={hidden}]"
        raise ValueError(error_message("MoE", "x", rule, list(x.shape)))
    if x.device != down.device:
        raise ValueError(error_message("MoE", "x", f"be on {down.device} like the layer", x.device))
    if x.dtype != dtype and not (
        torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu") or layer._follows_input()
    ):
        raise TypeError(error_message("MoE", "x", f"be {dtype} like the layer", x.dtype))
