"""Which matrices of a module evenmoe can adapt, and how packed ones look to peft."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Matrix(NamedTuple):
    """One that goes to ``experts`` with its adapters.

    Attributes:
        packed: If it is quantised, its shape in the plain model, with all ranks' experts.
        turned: Whether peft takes its outputs for its inputs, as in a plain model that stores it
            transposed without saying so. Adapter files are then turned too.
    """

    packed: Sequence[int] | None = None
    turned: bool = False


# In the plain module's order of parameters, with None for those that are left to peft.
Description = dict[str, Matrix | None]
_describers: list[Callable[[nn.Module], Description]] = []


def describe_with(describe: Callable[[nn.Module], Description]) -> None:
    """It gives an empty description of a module that is not its own."""
    _describers.append(describe)


def description_of(module: nn.Module) -> Description:
    for describe in _describers:
        if description := describe(module):
            return description
    return {}


def packed_names(module: nn.Module) -> list[str]:
    return [name for name, matrix in description_of(module).items() if matrix and matrix.packed]


def stand_in(module: nn.Module, name: str, shape: Sequence[int]) -> Tensor:
    """peft reads an adapter's sizes, type and device from it. It has no memory to speak of."""
    return torch.empty((), dtype=torch.float32, device=getattr(module, name).device).expand(shape)


class _Placeholder(nn.Parameter):
    """Names a packed matrix among its module's parameters."""


@contextlib.contextmanager
def as_plain(model: nn.Module) -> Iterator[None]:
    """In this block peft finds what it would in the plain model, and in the same order.

    It nests a module's adapters in that order, and their names in a file follow the nesting.
    """
    flagged = []
    for module in model.modules():
        description, held = description_of(module), module._parameters
        if absent := [name for name in packed_names(module) if name not in held]:
            held |= {name: _Placeholder(stand_in(module, name, [0]), False) for name in absent}
            for name in description:
                if name in held:
                    held[name] = held.pop(name)
        if any(matrix and matrix.turned for matrix in description.values()):
            flagged.append((module, module.is_transposed))
            vars(module)["is_transposed"] = False
    try:
        yield
    finally:
        for module, flag in flagged:
            vars(module)["is_transposed"] = flag
        for module in model.modules():  # With the copies that ``modules_to_save`` has made.
            for name, parameter in list(module._parameters.items()):
                if isinstance(parameter, _Placeholder):
                    del module._parameters[name]
