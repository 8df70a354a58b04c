"""Modules that keep quantised matrices in buffers, where no cast and no optimiser reaches them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenmoe._peft import watch_for_peft
from evenmoe._quant.formats import FORMATS
from evenmoe._quant.tensor import OPTIONAL_PARTS, QuantizedTensor, Spec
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
    """Each stack of matrices reads as a QuantizedTensor attribute, and lies in a few buffers.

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
        for owner in packed:
            if name.startswith(owner) and name in self._keys(owner):
                return self._standard(owner)[self._keys(owner).index(name)]
        return super().__getattr__(name)

    def _matrices_of(self, name: str) -> QuantizedTensor:
        (spec, dtype), buffers = self._packed[name], self._buffers
        data, scales = buffers[name + self._DATA_SUFFIX], buffers[name + "_scales"]
        assert data is not None
        if spec.fast is not None and scales is not None:  # torch.func has swapped them.
            return self._from_standard(
                name, [buffers[key] for key in self._keys(name)], spec.format
            )
        traits = FORMATS[spec.format]
        if data.dtype != dtype:
            data = data.view(dtype).squeeze(-1)
        if scales is not None and scales.dim() > data.dim():
            scales = scales.view(traits.scales[0]).squeeze(-1)
        extra = None if traits.extra is None else buffers.get(f"{name}_{traits.extra}")
        stored = data, scales, extra, buffers.get(name + "_input_scales")
        return QuantizedTensor._from_stored(stored, spec)

    def _keys(self, name: str) -> tuple[str, ...]:
        """Of the elements, the scales, and those OPTIONAL_PARTS that these matrices have."""
        optional = [
            f"{name}_{part}" for part in OPTIONAL_PARTS if f"{name}_{part}" in self._buffers
        ]
        return name + self._DATA_SUFFIX, name + "_scales", *optional

    def _from_standard(self, name: str, tensors: Sequence[Any], format: str) -> QuantizedTensor:
        """From a tensor for each of its keys."""
        data, scales, *others = tensors
        parts = (key.removeprefix(f"{name}_") for key in self._keys(name)[2:])
        keywords = dict(zip(parts, others, strict=True))
        return QuantizedTensor(data.flatten(2), scales, format, **keywords)

    def _hold(self, name: str, matrices: QuantizedTensor) -> None:
        self._parameters.pop(name, None)
        for key in self._keys(name)[2:]:
            del self._buffers[key]
        data, scales, extra, inputs = matrices._stored
        self._packed[name] = matrices._spec, data.dtype
        held = {self._DATA_SUFFIX: data, "_scales": scales}
        for part in list(matrices._parts())[2:]:
            held[f"_{part}"] = inputs if part == "input_scales" else extra
        for suffix, tensor in held.items():
            if tensor is not None and tensor.is_floating_point() and tensor.itemsize == 1:
                # As bytes, since DistributedDataParallel broadcasts buffers and Gloo knows no fp8;
                # and in another shape, so that copy_ refuses fp8 values in place of casting them.
                held[suffix] = tensor.view(torch.uint8).unsqueeze(-1)
        self._buffers.update({name + suffix: tensor for suffix, tensor in held.items()})

    def _drop(self, name: str) -> None:
        del self._packed[name]
        for key in self._keys(name):
            del self._buffers[key]

    def _standard(self, name: str) -> tuple[Tensor, ...]:
        """A view for each of its keys, as a checkpoint has them."""
        return tuple(self._matrices_of(name)._parts().values())

    def _expose(self) -> dict[str, str]:
        """Leaves buffers in the standard layout, and returns what ``_absorb`` takes."""
        formats = {name: spec.format for name, (spec, _) in self._packed.items()}
        for name in formats:
            self._buffers.update(zip(self._keys(name), self._standard(name), strict=True))
            del self._packed[name]
        return formats

    def _absorb(self, formats: dict[str, str]) -> None:
        for name, kind in formats.items():
            tensors = [getattr(self, key) for key in self._keys(name)]
            self._hold(name, self._from_standard(name, tensors, kind))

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
        watch_for_peft()  # Its wrapper may be in the same pickle.
        super().__setstate__(state | {"_packed": {}})  # type: ignore[no-untyped-call]
        for name, matrices in state["_packed"].items():
            self._hold(name, matrices)


def _check_type(key: str, tensor: object, dtype: torch.dtype) -> None:
    """PyTorch would cast it, and the codes would then stand for other values."""
    if isinstance(tensor, Tensor) and tensor.dtype != dtype:
        raise TypeError(error_message("load_state_dict", key, f"be {dtype}", tensor.dtype))
