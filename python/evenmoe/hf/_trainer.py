"""Lets transformers' Trainer save and resume a model whose experts run across ranks on evenmoe.

Trainer saves the optimizer from its main process, which holds only some experts, and has no hook
for that. So the methods below override its own. They write the files that one device would, and
other models do not reach them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import is_accelerate_available

from evenmoe._sharding import (
    gathered,
    is_dtensor,
    is_sharded,
    is_sharded_by_host,
    on_sharding,
    shard_like,
    shard_optimizer_state,
    sharding_of,
)
from evenmoe._torch import error_message


def register() -> None:
    """For any sharded module, since a model of the user's own may hold ``MoE`` layers."""
    on_sharding(_install)


@functools.cache
def _install() -> None:
    if not is_accelerate_available():  # Then no Trainer can be made.
        return
    from transformers import trainer, trainer_optimizer

    trainer.Trainer.__init__ = _allowing_checkpoints(trainer.Trainer.__init__)
    overrides: dict[str, Callable[..., None]] = {
        "save_model": _save_model,
        "_save_optimizer_and_scheduler": _save_optimizer,
        "_load_optimizer_and_scheduler": _load_optimizer,
        "_load_from_checkpoint": _load_model,
        "_load_best_model": _load_model,
        "_issue_warnings_after_load": _check_loaded,
    }
    for name, override in overrides.items():
        setattr(trainer.Trainer, name, _if_sharded(getattr(trainer.Trainer, name), override))

    # Its path for DTensors clips without unscaling, and regroups the optimizer's parameters.
    has_mixed = trainer_optimizer.has_mixed_dtensor
    for module in (trainer, trainer_optimizer):
        module.has_mixed_dtensor = lambda tensors: has_mixed(
            tensor for tensor in tensors if not is_sharded(tensor)
        )


def _is_configured(model: object) -> bool:
    """Whether transformers sharded it, by a DistributedConfig."""
    return isinstance(model, nn.Module) and any(map(is_sharded_by_host, model.modules()))


def _allowing_checkpoints(init: Callable[..., None]) -> Callable[..., None]:
    """With a DistributedConfig it refuses its own defaults, as it cannot save the optimizer."""

    @functools.wraps(init)
    def wrapped(
        trainer: Any, model: Any = None, args: Any = None, *rest: Any, **named: Any
    ) -> None:
        lifts = args is not None and _is_configured(model)
        with _replaced(args, "save_only_model", True) if lifts else contextlib.nullcontext():
            init(trainer, model, args, *rest, **named)

    return wrapped


def _if_sharded(method: Any, override: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def wrapped(trainer: Any, *args: Any, **named: Any) -> None:
        model = trainer.model
        sharded = _is_configured(model) or any(sharding_of(module) for module in model.modules())
        if sharded and not trainer.is_fsdp_enabled:  # There, accelerate saves from all ranks.
            override(trainer, functools.partial(method, trainer), *args, **named)
        else:
            method(trainer, *args, **named)

    return wrapped


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


def _save_model(
    trainer: Any, own: Any, output_dir: str | None = None, _internal_call: bool = False
) -> None:
    model, args = trainer.model, trainer.args
    adapted = hasattr(model, "peft_config")
    with contextlib.ExitStack() as stack:
        if _internal_call and not adapted and hasattr(model, "save_pretrained"):
            # Trainer resumes by load_state_dict, which knows only the model's own names.
            save = functools.partial(model.save_pretrained, save_original_format=False)
            stack.enter_context(_replaced(model, "save_pretrained", save))
        if not _is_configured(model):
            state = model.state_dict()
            if adapted:  # An adapter's file has none of the frozen experts.
                trained = {name for name, each in model.named_parameters() if each.requires_grad}
                state = {key: t for key, t in state.items() if key in trained or not is_dtensor(t)}
            save = functools.partial(
                trainer._save, state_dict=gathered(state, keep=args.should_save)
            )
            stack.enter_context(_replaced(trainer, "_save", save))
        own(output_dir, _internal_call)
    trainer.accelerator.wait_for_everyone()


def _load_model(trainer: Any, own: Any, *args: Any, **named: Any) -> None:
    """Its files hold whole tensors, and with a DistributedConfig all parameters are DTensors."""

    def shard(model: nn.Module, state: dict[str, Tensor], *_: object) -> None:
        for key, like in model.state_dict().items():
            if key in state and is_dtensor(like):
                state[key] = shard_like("Trainer", key, state[key], like)

    with trainer.model.register_load_state_dict_pre_hook(shard):
        own(*args, **named)


def _check_loaded(trainer: Any, own: Any, load_result: Any) -> None:
    """Trainer would only warn, and go on with the experts that it started from."""
    state = trainer.model.state_dict()
    tied = getattr(trainer.model, "all_tied_weights_keys", ())
    missing = (key for key in load_result.missing_keys if key not in tied)
    if (key := next((key for key in missing if is_dtensor(state.get(key))), None)) is not None:
        rule = f"have {key} (from_pretrained reads it, and save_original_format=False writes that)"
        raise ValueError(error_message("Trainer", "the checkpoint", rule, "one with other names"))
    own(load_result)


def _save_optimizer(trainer: Any, _own: Any, output_dir: str) -> None:
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

    state = gathered(trainer.optimizer.state_dict(), keep=trainer.args.should_save)
    if trainer.args.should_save:
        torch.save(state, Path(output_dir, OPTIMIZER_NAME))
        torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))


def _load_optimizer(trainer: Any, _own: Any, checkpoint: str | None) -> None:
    """Each rank reads only its own part of the state, where Trainer would put all on each GPU."""
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

    if checkpoint is None or not Path(checkpoint, OPTIMIZER_NAME).is_file():
        return
    load = functools.partial(torch.load, map_location="cpu", weights_only=True)
    state = load(Path(checkpoint, OPTIMIZER_NAME), mmap=True)
    numbers = (number for group in state["param_groups"] for number in group["params"])
    parameters = (each for group in trainer.optimizer.param_groups for each in group["params"])
    for number, parameter in zip(numbers, parameters, strict=False):
        if is_dtensor(parameter):
            shard_optimizer_state("Trainer", parameter, state["state"].get(number, {}))
    trainer.optimizer.load_state_dict(state)
    trainer.lr_scheduler.load_state_dict(load(Path(checkpoint, SCHEDULER_NAME)))
