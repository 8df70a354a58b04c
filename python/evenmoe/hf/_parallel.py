"""Splits the experts of a loaded transformers model over ranks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evenmoe import comm
from evenmoe._nn.arguments import check_ranks, check_settings
from evenmoe._nn.packed import PackedModule
from evenmoe._sharding import Sharding, gathered, group_of, is_dtensor, sharding_of
from evenmoe._torch.library import check_type, error_message
from evenmoe.comm._teams import team_of
from evenmoe.ep._shared_buffers import Settings
from evenmoe.hf import _interface
from evenmoe.hf._buffers import GrowingBuffers, attach, checked_shape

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
) -> None:
    """Makes a transformers model expert-parallel, in place. Every rank passes the same model.

    Rank r of R keeps experts ``[r * E / R, (r + 1) * E / R)`` of each layer, as new parameters, so
    make the optimizer afterwards. All ranks then run the model together, each on its own batch.
    Across processes the parameters are DTensors, whose gradient is the mean over the ranks.

    Args:
        model: One whose experts modules have transformers' interface and a fused gate, or any
            module round it, such as peft's.
        group: A process group, a DeviceMesh, a ``comm.Team``, or None for the default group.
        max_tokens: The most tokens (batch times length) that a rank passes in one call. Without
            it the buffer grows as needed, for which the ranks meet on the host once a pass.
        balance, timeout, copy_cost, transport: As for ``ep.Buffer``.
    """
    check_type(_OPERATION, "model", model, nn.Module)
    team = team_of(group_of(group), _OPERATION)
    group = torch.distributed.group.WORLD if group is None else group
    modules = _interface.experts_modules(model)
    hosts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    if not modules or not hosts:
        raise _refusal("model", "be a transformers model with experts", type(model).__name__)
    # A model that is refused stays as it was.
    chosen: dict[str, Settings] = {}
    for name, module in modules.items():
        if sharding_of(module) or is_dtensor(module.down_proj):
            raise _refusal(name, "hold all its experts", "a module that is already split")
        shape = checked_shape(_OPERATION, name, module, team.size)
        tokens = 1 if max_tokens is None else max_tokens
        chosen[name] = Settings(tokens, *shape, balance, timeout, copy_cost, transport)
        check_settings(_OPERATION, chosen[name])
        check_ranks(_OPERATION, chosen[name], team.size)

    hosts[0].set_experts_implementation("evenmoe")
    growing = {each: GrowingBuffers(_OPERATION, group_of(group), each) for each in chosen.values()}
    for name, module in modules.items():
        settings = chosen[name]
        share = settings.experts // team.size
        module.local_experts = range(team.rank * share, (team.rank + 1) * share)
        module.config._experts_implementation_internal = "evenmoe"  # Some have a copy of their own.
        _keep_own_quantized(module)
        Sharding.apply(module, group, module.local_experts, settings.experts, _tensor_names(module))
        module.register_forward_pre_hook(_refuse_other_implementations)
        if max_tokens is None:
            growing[settings].add(module)
            module.register_forward_pre_hook(partial(_fit, growing[settings]), with_kwargs=True)
        else:
            attach(module, group_of(group), settings)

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
    return [*(_quantized_names(module) or matrices), *biases]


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


def _fit(buffers: GrowingBuffers, module: Any, args: tuple[Any, ...], named: Any) -> None:
    buffers.fit(module, len(args[0] if args else named["hidden_states"]))


def _save_pretrained(
    model: Any, folder: Any, *args: Any, state_dict: dict[str, Tensor] | None = None, **options: Any
) -> None:
    """All ranks call it, and rank 0 writes the whole model, unless it is given a whole state."""
    shardings = [sharding for each in model.modules() if (sharding := sharding_of(each))]
    if state_dict is None and any(sharding.mesh is None for sharding in shardings):
        rule = "hold all its experts, or be split across processes"
        raise ValueError(
            error_message("save_pretrained", "the model", rule, "one split over threads")
        )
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
