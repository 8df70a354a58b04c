"""Modules that keep quantised matrices in buffers, where no cast and no optimiser reaches them."""

from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenmoe._quant.tensor import QuantizedTensor, Spec
from evenmoe._torch.library import error_message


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

    The buffers have the layout that suits their device. Read as attributes or from a state dict,
    they are views in the standard one, which can be written to.
    """

    _DATA_SUFFIX = "_data"

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[str, tuple[Spec, torch.dtype]] = {}

    def __getattr__(self, name: str) -> Any:
        packed = () if name == "_packed" else getattr(self, "_packed", ())
        if name in packed:
            return self._matrices_of(name)
        if packed and (owner := name.rpartition("_")[0]) in packed and name in self._keys(owner):
            return self._standard(owner)[self._keys(owner).index(name)]
        return super().__getattr__(name)

    def _matrices_of(self, name: str) -> QuantizedTensor:
        data, scales = (self._buffers[key] for key in self._keys(name))
        assert data is not None
        spec, dtype = self._packed[name]
        if spec.fast_shape is not None and scales is not None:  # torch.func has swapped them.
            return QuantizedTensor(data.flatten(2), scales, spec.format)
        if data.dtype != dtype:
            data = data.view(dtype).squeeze(-1)
        return QuantizedTensor._from_stored(data, scales, spec)

    def _keys(self, name: str) -> tuple[str, str]:
        return name + self._DATA_SUFFIX, name + "_scales"

    def _hold(self, name: str, matrices: QuantizedTensor) -> None:
        self._parameters.pop(name, None)
        data, scales = matrices._stored
        self._packed[name] = matrices._spec, data.dtype
        if data.is_floating_point():
            # As bytes, since DistributedDataParallel broadcasts buffers and Gloo knows no fp8; and
            # in another shape, so that copy_ refuses fp8 values in place of casting them.
            data = data.view(torch.uint8).unsqueeze(-1)
        self._buffers.update(zip(self._keys(name), (data, scales), strict=True))

    def _drop(self, name: str) -> None:
        del self._packed[name]
        for key in self._keys(name):
            del self._buffers[key]

    def _standard(self, name: str) -> tuple[Tensor, Tensor]:
        """Views of the elements and the scales, as a checkpoint has them."""
        return self._matrices_of(name)._parts()

    def _expose(self) -> dict[str, str]:
        """Leaves buffers in the standard layout, and returns what ``_absorb`` takes."""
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
        before, packed = self._stored(), dict(self._packed)
        formats = self._expose()
        try:
            for key in before:
                _check_type(prefix + key, state_dict.get(prefix + key), getattr(self, key).dtype)
            super()._load_from_state_dict(state_dict, prefix, *args, **named)
        finally:
            if args[0].get("assign_to_params_buffers"):
                self._absorb(formats)
            else:  # The values went through the views.
                self._buffers.update(before)
                self._packed.update(packed)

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
        raise TypeError(error_message("load_state_dict", key, f"be {dtype}", tensor.dtype))
