"""Records a transformers model's routing, for ``evenmoe plan``."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from evenmoe._checkpoint import TRACE_SHAPE_KEY
from evenmoe._torch import check_type, error_message
from evenmoe.hf._interface import experts_modules

_OPERATION = "record_routing"


@contextlib.contextmanager
def record_routing(model: nn.Module, path: str | os.PathLike[str]) -> Iterator[None]:
    """Saves the experts that each token picks within the ``with`` block, for ``evenmoe plan``.

    It works with every experts implementation, in a model that is not compiled. Each layer's ids
    are copied to the host as it runs. Padding tokens are routed, so they are recorded too; gradient
    checkpointing records a token once. A block that raises writes nothing.

    Args:
        model: A model whose experts modules have transformers' interface.
        path: The .safetensors file to write. It holds int16 [tokens, K] ids under each layer's
            name, with all calls one after another, and the layers' shape if they share one.
    """
    check_type(_OPERATION, "model", model, nn.Module)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(error_message(_OPERATION, "path", "be a path", type(path).__name__))
    file = Path(path).absolute()
    if file.suffix != ".safetensors" or file.is_dir() or not file.parent.is_dir():
        rule = "be a .safetensors file in a folder that exists"
        raise ValueError(error_message(_OPERATION, "path", rule, repr(str(path))))
    modules = experts_modules(model)
    if not modules:
        rule = "have experts modules with transformers' interface"
        raise ValueError(error_message(_OPERATION, "model", rule, type(model).__name__))

    for name, module in modules.items():
        # transformers 5.17's expert parallelism replaces the ids before they reach the module.
        is_share = module.num_experts < module.down_proj.shape[0]
        if is_share and not hasattr(module, "_is_expert_parallel"):
            rule, got = "get all ranks' ids", "only its own rank's"
            raise ValueError(error_message(_OPERATION, name, rule, got))

    calls: dict[str, list[Tensor]] = {}
    shapes: set[str] = set()

    def note(name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch._C._current_graph_task_id() >= 0:  # Checkpointing runs it again, in backward.
            return
        signature = inspect.signature(type(module).forward)  # Its own may be a wrapper's.
        _, x, ids, *_ = signature.bind(module, *args, **kwargs).arguments.values()
        count = max(module.num_experts, module.down_proj.shape[0])  # One may be this rank's share.
        ids = ids.detach().reshape(-1, ids.shape[-1])
        ids = ids.where((ids >= 0) & (ids < count), -1)
        calls.setdefault(name, []).append(ids.to("cpu", torch.int16))
        inner = module.down_proj.shape[1 if module.is_transposed else 2]
        # The estimate counts three matrices, so an expert of two gets the width that costs as much.
        inner = inner if module.has_gate else round(inner * 2 / 3)
        shapes.add(f"{x.shape[-1]},{inner},{count},{ids.shape[1]}")

    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            hook = partial(note, name or "experts")
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield
    if not calls:
        rule = "run, uncompiled, in the block"
        raise ValueError(error_message(_OPERATION, "model", rule, "no call"))
    metadata = {TRACE_SHAPE_KEY: shapes.pop()} if len(shapes) == 1 else None
    layers = {name: torch.cat(parts) for name, parts in calls.items()}
    safetensors.torch.save_file(layers, file, metadata)
