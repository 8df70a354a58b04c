"""Shards the experts of a loaded transformers model over ranks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evenmoe import comm
from evenmoe._nn import PackedModule
from evenmoe._sharding import (
    LayerBuffers,
    Settings,
    check_buffer_settings,
    gathered,
    group_of,
    is_dtensor,
    rank_in,
    shard_experts,
    sharding_of,
)
from evenmoe._torch import check_type, error_message
from evenmoe.hf import _interface, _llama4

_OPERATION = "parallelize"


def parallelize(
    model: nn.Module,
    group: Any = None,
    *,
    max_tokens: int | None = None,
    balance: str = "auto",
    timeout: float | None = None,
    copy_cost: int | None = None,
    transport: str = "auto",
    max_replicas: int | None = None,
    bitwise_invariance: bool = False,
) -> None:
    """Makes a transformers model expert-parallel, in place. Every rank passes the same model.

    Rank r of R keeps experts ``[r * E / R, (r + 1) * E / R)`` of each layer, as new parameters, so
    make the optimizer afterwards. Routers and shared experts stay the model's own, and quantised
    experts stay packed. Across processes the new parameters are DTensors, whose gradient is the
    mean over the ranks, and the model can be wrapped in ``DistributedDataParallel`` or FSDP2.

    All ranks then run every forward and backward pass together, each on its own batch, and all call
    ``save_pretrained``.

    Args:
        model: A transformers model with experts, or any module round one, such as peft's.
        group: A process group, a ``DeviceMesh``, a ``comm.Team``, or None for the default group.
        max_tokens: The most tokens (batch times length) that a rank passes in one call. Without
            it the buffer grows as needed, for which the ranks synchronise on the host once a pass.
            CUDA graphs and ``torch.compile(fullgraph=True)`` need it.
        balance: "exact" gives every rank as many rows, "auto" copies an expert to another rank only
            where that saves time, and "off" copies none.
        timeout: Seconds that a wait for a peer may last; by default the group's own time-out.
        copy_cost: For "auto", the rows that a rank multiplies while one expert is copied.
        transport: How rows travel between ranks, as for ``ep.Buffer``.
        max_replicas: For "auto", as for ``ep.Buffer``. It saves memory in inference.
        bitwise_invariance: As for ``experts``. A rank's logits then have the same bits with any
            number of ranks, any balance and transport, and whatever the other ranks' batches are.
            The router, attention and all else stay the model's own, so they may still depend on
            the rank's own batch.

    Raises:
        ValueError: The model has no experts, is already sharded, or has a gate or a norm that is
            not fused; or R does not divide E. The model is then left as it was.
    """
    check_type(_OPERATION, "model", model, nn.Module)
    check_type(_OPERATION, "bitwise_invariance", bitwise_invariance, bool)
    rank, ranks = rank_in(_OPERATION, group_of(group))
    group = torch.distributed.group.WORLD if group is None else group
    stand_ins = _llama4.stand_ins(_OPERATION, model)
    modules = _interface.experts_modules(model) | stand_ins
    hosts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    if not modules or not hosts:
        raise _refusal("model", "be a transformers model with experts", type(model).__name__)
    # A model that is refused stays as it was.
    chosen: dict[str, Settings] = {}
    for name, module in modules.items():
        if sharding_of(module) or is_dtensor(module.down_proj):
            raise _refusal(name, "hold all its experts", "a module that is already sharded")
        shape = _interface.checked_shape(_OPERATION, name, module, ranks)
        tokens = 1 if max_tokens is None else max_tokens
        settings = Settings(tokens, *shape, balance, timeout, copy_cost, transport, max_replicas)
        check_buffer_settings(_OPERATION, settings, ranks)
        chosen[name] = settings._replace(max_tokens=max_tokens or 0)

    hosts[0].set_experts_implementation("evenmoe")
    _llama4.install(model, stand_ins)
    buffers = {each: LayerBuffers(_OPERATION, group_of(group), each) for each in chosen.values()}
    for name, module in modules.items():
        settings = chosen[name]
        share = settings.experts // ranks
        module.local_experts = range(rank * share, (rank + 1) * share)
        module.bitwise_invariance = bitwise_invariance
        module.config._experts_implementation_internal = "evenmoe"  # Some have a copy of their own.
        _keep_own_quantized(module)
        shard_experts(module, group, module.local_experts, settings.experts, _tensor_names(module))
        module.register_forward_pre_hook(_refuse_other_implementations)
        buffers[settings].add(module)
        if max_tokens is None:
            module.register_forward_pre_hook(partial(_fit, buffers[settings]), with_kwargs=True)

    for host in hosts:
        vars(host)["save_pretrained"] = partial(_save_pretrained, host)
        if host.can_generate() and _spans_all_ranks(group):
            vars(host)["generate"] = partial(_generate, host)


def _refusal(argument: str, rule: str, got: object) -> ValueError:
    return ValueError(error_message(_OPERATION, argument, rule, got))


def _quantized_names(module: Any) -> list[str]:
    """Those of the elements and the scales."""
    if isinstance(module, PackedModule):
        return list(module._stored())
    names = _interface.matrix_names(module) if _interface.is_fp8(module) else ()
    return [name + suffix for name in names for suffix in ("", "_scale_inv")]


def _tensor_names(module: Any) -> list[str]:
    """Those of all that has an entry for each expert."""
    matrices = _interface.matrix_names(module)
    biases = [f"{name}_bias" for name in matrices if module.has_bias]
    return list(dict.fromkeys([*_quantized_names(module), *matrices, *biases]))


def _keep_own_quantized(module: Any) -> None:
    """As buffers, being frozen. They are copies, since views would keep all ranks' experts."""
    names, own = _quantized_names(module), module.local_experts
    formats = module._expose() if isinstance(module, PackedModule) else {}
    for name in names:
        part = getattr(module, name).detach()[own.start : own.stop]
        module._parameters.pop(name, None)
        module._buffers[name] = part.clone(memory_format=torch.contiguous_format)
    if formats:
        module._absorb(formats)


def _refuse_other_implementations(module: Any, _inputs: object) -> None:
    """They would take this rank's experts for the first ones of the layer."""
    if (chosen := module.config._experts_implementation) != "evenmoe":
        raise _refusal("the experts implementation", "stay 'evenmoe'", repr(chosen))


def _fit(buffers: LayerBuffers, module: Any, args: tuple[Any, ...], named: Any) -> None:
    buffers.fit(module, len(args[0] if args else named["hidden_states"]))


def _save_pretrained(
    model: Any, folder: Any, *args: Any, state_dict: dict[str, Tensor] | None = None, **options: Any
) -> None:
    """All ranks call it, and rank 0 writes the whole model, unless it is given a whole state."""
    shardings = [sharding for each in model.modules() if (sharding := sharding_of(each))]
    if state_dict is None and any(sharding.mesh is None for sharding in shardings):
        rule = "hold all its experts, or be sharded across processes"
        got = "one sharded over threads"
        raise ValueError(error_message("save_pretrained", "the model", rule, got))
    state = model.state_dict() if state_dict is None else state_dict
    meshes = {tensor.device_mesh for tensor in state.values() if is_dtensor(tensor)}
    writes = not meshes or torch.distributed.get_rank() == 0
    state = gathered(state, keep=writes)
    if writes:
        vars(model)["state_dict"] = lambda: state  # With a quantizer it ignores the argument.
        try:
            type(model).save_pretrained(model, folder, *args, **options)
        finally:
            del model.state_dict
    for group in (group for mesh in meshes for group in mesh.get_all_groups()):
        torch.distributed.barrier(group)  # So that any rank may read the files next.


def _spans_all_ranks(group: Any) -> bool:
    return not isinstance(group, comm.Team) and group.size() == torch.distributed.get_world_size()


def _generate(model: Any, *args: Any, **options: Any) -> Any:
    """A rank whose sequences have ended goes on running its experts for the others."""
    if options.get("synced_gpus") is None:
        options["synced_gpus"] = True
    return type(model).generate(model, *args, **options)
