"""Splits the experts of a loaded transformers model over ranks."""

from typing import Any, NoReturn

import torch
from torch import nn

from evenmoe import _sharding, _transformers, comm
from evenmoe._formats import FLOATS
from evenmoe._library import check_type, complaint
from evenmoe._moe_arguments import check_ranks, check_settings
from evenmoe._packed import PackedModule
from evenmoe.ep._sharing import Settings, shared_buffers

_OPERATION = "parallelize"
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def parallelize(
    model: nn.Module,
    group: Any = None,
    *,
    max_tokens: int,
    balance: str = "auto",
    timeout: float = 100.0,
    copy_cost: int | None = None,
) -> dict[str, nn.Parameter]:
    """Makes a transformers model expert-parallel, in place. Every rank passes the same model.

    Rank r of R keeps experts ``[r * E / R, (r + 1) * E / R)`` of each layer, as new parameters, so
    make the optimizer afterwards. All ranks then run the model together, each on its own batch.

    Args:
        model: A model whose experts modules have transformers' interface and a fused gate.
        group: A process group, a ``comm.Team``, or None for the default group.
        max_tokens: The most tokens (batch times length) that a rank passes in one call.
        balance, timeout, copy_cost: As for ``ep.Buffer``.

    Returns:
        This rank's expert parameters, by their names in the model. ``DistributedDataParallel``
        around the model leaves them alone. Their gradients are sums over all ranks' tokens:
        ``exclude_experts`` divides them by R, for when the others are averaged. Quantised matrices
        are split too, but are frozen and not among them.
    """
    check_type(_OPERATION, "model", model, nn.Module)
    team = comm._team_of(group, _OPERATION)
    group = torch.distributed.group.WORLD if group is None else group
    modules = _transformers.experts_modules(model)
    if not modules or not hasattr(model, "set_experts_implementation"):
        raise _refusal("model", "be a transformers model with experts", type(model).__name__)
    # A model that is refused stays as it was.
    chosen: dict[str, Settings] = {}
    for name, module in modules.items():
        shape = _checked_shape(name, module, team.size)
        chosen[name] = Settings(max_tokens, *shape, balance, timeout, copy_cost)
        check_settings(_OPERATION, chosen[name])
        check_ranks(_OPERATION, chosen[name], team.size)

    model.set_experts_implementation("evenmoe")  # type: ignore[operator]
    parameters: dict[str, nn.Parameter] = {}
    ignored = list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for name, module in modules.items():
        settings = chosen[name]
        share = settings.experts // team.size
        own = range(team.rank * share, (team.rank + 1) * share)
        parameters |= {f"{name}.{key}": value for key, value in _keep(module, own).items()}
        ignored += [f"{name}.{key}" for key in _tensor_names(module)]
        vars(module).update(local_experts=own, _evenmoe_buffer=shared_buffers(group, settings))
        vars(module)["_evenmoe_split"] = team.size, _tensor_names(module)
        module.register_forward_pre_hook(_refuse_other_implementations)
        if _sharding.is_process_group(group):
            module.register_state_dict_post_hook(_save_shards)
            module.register_load_state_dict_pre_hook(_load_shards)

    # Or DDP would overwrite every rank's experts with rank 0's.
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    vars(model)["save_pretrained"] = _refuse_saving
    return parameters


def _refusal(argument: str, rule: str, got: object) -> ValueError:
    return ValueError(complaint(_OPERATION, argument, rule, got))


def _checked_shape(name: str, module: Any, ranks: int) -> tuple[int, int, int]:
    """H, K and E of a module that can be split."""
    if hasattr(module, "_evenmoe_buffer") or hasattr(module.down_proj, "device_mesh"):
        raise _refusal(name, "hold all its experts", "a module that is already split")
    down = _transformers.matrices(module)[1]
    if isinstance(down, torch.Tensor) and down.dtype not in FLOATS:
        rule = "be MXFP4, block fp8, float32, float16 or bfloat16 (see from_pretrained)"
        raise TypeError(complaint(_OPERATION, name, rule, down.dtype))
    if _transformers.fused_activation(module) is None:
        got = f"that of {type(module).__name__}, which equals no Activation"
        raise _refusal(name, "have a gate that evenmoe fuses", got)
    experts, hidden, _ = down.shape
    if experts % ranks:
        raise _refusal(f"the experts of {name}", f"be a multiple of the {ranks} ranks", experts)
    for key in _TOP_K_KEYS:
        if isinstance(top_k := getattr(module.config, key, None), int):
            return hidden, top_k, experts
    raise _refusal(f"the config of {name}", f"have one of {', '.join(_TOP_K_KEYS)}", "none")


def _quantized_names(module: Any) -> list[str]:
    """Those of the elements and the scales."""
    if isinstance(module, PackedModule):
        return list(module._stored())
    names = _transformers.matrix_names(module) if _transformers.is_fp8(module) else ()
    return [name + suffix for name in names for suffix in ("", "_scale_inv")]


def _tensor_names(module: Any) -> list[str]:
    """Those of all that has an entry for each expert."""
    matrices = _transformers.matrix_names(module)
    biases = [f"{name}_bias" for name in matrices if module.has_bias]
    return [*(_quantized_names(module) or matrices), *biases]


def _keep(module: Any, own: range) -> dict[str, nn.Parameter]:
    """Returns what can be trained. Copies, since views would keep the other ranks' experts."""
    names, frozen, parameters = _tensor_names(module), _quantized_names(module), {}
    formats = module._expose() if isinstance(module, PackedModule) else {}
    for key in names:
        whole = getattr(module, key)
        part = whole.detach()[own.start : own.stop].clone(memory_format=torch.contiguous_format)
        if isinstance(whole, nn.Parameter):
            part = nn.Parameter(part, whole.requires_grad and key not in frozen)
            if key not in frozen:
                parameters[key] = part
        setattr(module, key, part)
    if formats:
        module._absorb(formats)
    return parameters


def _refuse_other_implementations(module: Any, _inputs: object) -> None:
    """They would take this rank's experts for the first ones of the layer."""
    if (chosen := module.config._experts_implementation) != "evenmoe":
        raise _refusal("the experts implementation", "stay 'evenmoe'", repr(chosen))


def _refuse_saving(*_: object, **__: object) -> NoReturn:
    rule = "hold all its experts (save its state_dict with torch.distributed.checkpoint)"
    raise ValueError(complaint("save_pretrained", "the model", rule, "one that is split"))


def _save_shards(module: Any, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    """A checkpoint would take plain tensors for the same on every rank, and keep one rank's."""
    for key in (prefix + name for name in _tensor_names(module)):
        if not isinstance(state[key], nn.Parameter):  # With keep_vars, they stay themselves.
            state[key] = _sharding.as_shard(state[key], module._evenmoe_buffer._group)


def _load_shards(module: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key in (prefix + name for name in _tensor_names(module)):
        if key in state:
            state[key] = _sharding.own_shard(key, state[key], module._evenmoe_buffer._group)
