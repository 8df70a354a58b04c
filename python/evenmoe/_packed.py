"""Modules that keep quantised matrices in buffers, where no cast and no optimiser reaches them."""

from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenmoe._library import complaint
from evenmoe._quantized import QuantizedTensor, Spec


def sparing(fn: Callable[[Tensor], Tensor], spared: Collection[Any]) -> Callable[[Tensor], Tensor]:
    """``fn`` for ``Module._apply``, except that it may move these tensors but not cast them."""
    identities = {id(tensor) for tensor in spared}

    def apply(tensor: Tensor) -> Tensor:
        if id(tensor) not in identities:
            return fn(tensor)
        probe = fn(tensor.new_empty(0))
        return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

    return apply


class PackedModule(nn.Module):
    """Each stack of matrices reads as a QuantizedTensor attribute, and lies in two buffers.

    The buffers have the layout that suits their device. All that leaves the module, in a state dict
    or a pickle, has the standard one.
    """

    _DATA_SUFFIX = "_data"

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[str, tuple[Spec, torch.dtype]] = {}

    def __getattr__(self, name: str) -> Any:
        if name == "_packed" or name not in getattr(self, "_packed", ()):
            return super().__getattr__(name)
        data, scales = (self._buffers[key] for key in self._keys(name))
        assert data is not None
        spec, dtype = self._packed[name]
        return QuantizedTensor._from_stored(data.view(dtype), scales, spec)

    def _keys(self, name: str) -> tuple[str, str]:
        return name + self._DATA_SUFFIX, name + "_scales"

    def _hold(self, name: str, matrices: QuantizedTensor) -> None:
        self._parameters.pop(name, None)
        data, scales = matrices._stored
        # As bytes, since DistributedDataParallel broadcasts buffers and Gloo knows no fp8.
        self._buffers.update(zip(self._keys(name), (data.view(torch.uint8), scales), strict=True))
        self._packed[name] = matrices._spec, data.dtype

    def _drop(self, name: str) -> None:
        del self._packed[name]
        for key in self._keys(name):
            del self._buffers[key]

    def _standard(self, name: str) -> tuple[Tensor, Tensor]:
        """The elements and the scales, as a checkpoint has them."""
        matrices = getattr(self, name).with_layout("standard")
        return matrices.data, matrices.scales

    def _expose(self) -> dict[str, str]:
        """Leaves plain buffers in the standard layout, and returns what ``_absorb`` takes."""
        formats = {name: getattr(self, name).format for name in self._packed}
        for name in formats:
            self._buffers.update(zip(self._keys(name), self._standard(name), strict=True))
            del self._packed[name]
        return formats

    def _absorb(self, formats: dict[str, str]) -> None:
        for name, kind in formats.items():
            data, scales = (getattr(self, key) for key in self._keys(name))
            self._hold(name, QuantizedTensor(data.flatten(2), scales, kind))

    def _stored(self) -> dict[str, Tensor | None]:
        return {key: self._buffers[key] for name in self._packed for key in self._keys(name)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        held = [tensor for tensor in self._stored().values() if tensor is not None]
        moves = any(fn(tensor.new_empty(0)).device != tensor.device for tensor in held)
        keys = list(self._stored())
        formats = self._expose() if moves else {}
        del held  # Or both layouts would stay in memory.
        try:
            fn = sparing(fn, [self._buffers[key] for key in keys])
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._absorb(formats)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._packed:
            for key, tensor in zip(self._keys(name), self._standard(name), strict=True):
                destination[prefix + key] = tensor

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **named: Any) -> None:
        before = self._stored()
        formats = self._expose()
        try:
            for key in before:
                _check_type(prefix + key, state_dict.get(prefix + key), getattr(self, key).dtype)
            super()._load_from_state_dict(state_dict, prefix, *args, **named)
        finally:
            self._absorb(formats)
            if not args[0].get("assign_to_params_buffers"):
                self._return_to(before)

    def _return_to(self, before: dict[str, Tensor | None]) -> None:
        """A captured graph holds the old addresses, which a change of layout has left behind."""
        for key, old in before.items():
            new = self._buffers[key]
            if old is not None and new is not None and old.shape == new.shape:
                self._buffers[key] = old.copy_(new)

    def __getstate__(self) -> dict[str, Any]:
        """QuantizedTensors pickle as the standard layout."""
        buffers = self._buffers | dict.fromkeys(self._stored())
        matrices = {name: getattr(self, name) for name in self._packed}
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_buffers": buffers, "_packed": matrices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_packed": {}})  # type: ignore[no-untyped-call]
        for name, matrices in state["_packed"].items():
            self._hold(name, matrices)


def _check_type(key: str, tensor: object, dtype: torch.dtype) -> None:
    """PyTorch would cast it, and the codes would then stand for other values."""
    if isinstance(tensor, Tensor) and tensor.dtype != dtype:
        raise TypeError(complaint("load_state_dict", key, f"be {dtype}", tensor.dtype))
