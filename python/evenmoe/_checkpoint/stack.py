"""A stack of quantised matrices as a checkpoint has it: its way in, and its way back."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from evenmoe._checkpoint import packing
from evenmoe._checkpoint.encodings import BLOCK, CONSTANTS, MX_BLOCK, SCALARS, Encoding, Field
from evenmoe._checkpoint.reader import Checkpoint
from evenmoe._quant.formats import FORMATS
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.library import error_message

EXPERT = "{e}"  # In a name, for an expert's number.

_Block = tuple[int, int]


class Stack(NamedTuple):
    """All but the values. Pickles of models hold it, and so its fields are here to stay.

    Attributes:
        encoding: With only the fields that are there, each in the one type that it has.
        shape: E, N and K. A dense layer is a stack of one.
        names: The fields', for each part of the rows, such as the gate and the up.
        stacked: Whether each tensor holds all experts, along its first axis.
        halves: 2 if the blocks start anew halfway down a part.
        slices: The matrices that a dense layer's rows are cut into, if it is block-diagonal.
    """

    encoding: Encoding
    shape: tuple[int, int, int]
    names: tuple[tuple[str, ...], ...]
    stacked: bool = False
    halves: int = 1
    slices: int = 1

    def tensors(self, expert: int) -> Iterator[tuple[int, Field, str]]:
        """The part, the field and the name of each that holds some of this expert."""
        for part, names in enumerate(self.names):
            for field, name in zip(self.encoding.fields, names, strict=True):
                yield part, field, name.replace(EXPERT, str(expert))

    def saved_shape(self, field: Field) -> list[int]:
        shape = packing.saved_shape(field.steps, self._unpacked_shape(field.role))
        return [self.shape[0], *shape] if self.stacked else shape

    def held(self) -> tuple[str, _Block]:
        """The format in memory and its block, which lies within a saved one."""
        format, block = self.encoding.format, self.encoding.block
        cuts = len(self.names) * self.halves * self.slices
        if format == "int4":
            return format, (1, block[1] or BLOCK)
        if format != "fp8_block":
            return format, (1, block[1])
        if cuts == 1 or self.shape[1] // cuts % block[0] == 0:
            return format, block
        return ("fp8_row", (1, BLOCK)) if block[0] == BLOCK else (format, (MX_BLOCK, MX_BLOCK))

    def read(
        self, checkpoint: Checkpoint, experts: range, device: torch.device | str
    ) -> tuple[QuantizedTensor, Tensor]:
        """These experts, and their ``SCALARS`` as they were saved: float32 [E, parts, fields].

        Each is unpacked and laid out for the device by itself, so no stack is in memory twice.
        """
        count = sum(field.role in SCALARS for field in self.encoding.fields)
        scalars = torch.zeros(
            len(experts), len(self.names), count, dtype=torch.float32, device="cpu"
        )
        stored: list[Tensor | None] = []
        for index, expert in enumerate(experts):
            one = self._read_one(checkpoint, expert, scalars[index], device)
            if len(experts) == 1:
                return one, scalars
            stored, spec = stored or [_room_for(t, len(experts)) for t in one._stored], one._spec
            if one.device.type == "meta":
                break
            for place, whole in enumerate(stored):
                if whole is not None:
                    whole[index : index + 1] = cast(Tensor, one._stored[place])
            del one  # Before the next is read.
        return QuantizedTensor._from_stored(stored, spec), scalars

    def write(self, held: Mapping[str, Tensor], scalars: Tensor) -> dict[str, Tensor]:
        """The checkpoint's tensors, on the CPU, from the parts of what ``read`` gave."""
        count, rows = self.shape[0], self.shape[1] // len(self.names)
        saved: dict[str, list[Tensor]] = {}
        for expert in range(count):
            own = slice(expert * self.slices, (expert + 1) * self.slices)
            parts = {role: _rows_of(tensor[own].cpu()) for role, tensor in held.items()}
            columns = [iter(each) for each in scalars[expert].cpu()]
            as_read = self._of_scalars(scalars[expert].cpu())
            for part, field, name in self.tensors(expert):
                role = field.role
                if role in CONSTANTS:
                    tensor = self._constant(role)
                elif role in SCALARS:
                    tensor = next(columns[part]).view(1, 1)
                    if role == "input_scales" and parts[role][0] != as_read[role][0]:
                        tensor = parts[role][:1].view(1, 1)
                    elif role in ("factor", "divisor"):
                        now = parts["global_scales"].split(rows)[part]
                        if (now != as_read["global_scales"].split(rows)[part]).any():
                            now = self._coarsened(name, now, (1, 0), (0, 0))
                            tensor = now if role == "factor" else 1 / now
                else:
                    tensor = parts[role].chunk(len(self.names))[part]
                    if role != "data":
                        tensor = self._coarsened(name, tensor, self.held()[1], self.encoding.block)
                tensor = narrowed(packing.pack(field.steps, tensor), field.types[0])
                saved.setdefault(name, []).append(tensor)
        join: Callable[[list[Tensor]], Tensor] = torch.stack if self.stacked else _own_copy
        return {name: join(each) for name, each in saved.items()}

    def _unpacked_shape(self, role: str) -> tuple[int, int]:
        """Of one part of one expert."""
        rows, columns = self.shape[1] // len(self.names), self.shape[2]
        if role == "data":
            return rows, columns // FORMATS[self.encoding.format].packing
        if role in ("scales", "zeros", "eights"):
            high, wide = self.encoding.block
            return self.halves * _count(rows // self.halves, high), _count(columns, wide)
        return {"shape": 2, "groups": columns, "no_bias": rows}.get(role, 1), 1

    def _constant(self, role: str) -> Tensor:
        rows, columns = self.shape[1] // len(self.names), self.shape[2]
        if role == "shape":
            return torch.tensor([[rows], [columns]], device="cpu")
        if role == "groups":
            return torch.arange(columns, device="cpu")[:, None] // (
                self.encoding.block[1] or columns
            )
        value, dtype = (8, torch.uint8) if role == "eights" else (0, torch.float32)
        return torch.full(self._unpacked_shape(role), value, dtype=dtype, device="cpu")

    def _in_memory(self, role: str, tensor: Tensor) -> Tensor:
        format, block = self.held()
        if role == "data":
            return tensor.view(FORMATS[format].elements[0])
        if FORMATS[format].is_mx:
            return tensor.view(torch.uint8)
        tensor = tensor if format in ("int4", "nvfp4") else tensor.float()
        return self._regrid(tensor, self.encoding.block, block)

    def _regrid(self, grid: Tensor, old: _Block, new: _Block) -> Tensor:
        """Each new block takes the entry of the old one that its first element lies in."""
        if old == new:
            return grid
        grid = grid.unflatten(0, (self.halves, -1))
        sizes = self.shape[1] // len(self.names) // self.halves, self.shape[2]
        for axis, size, before, after in zip((1, 2), sizes, old, new, strict=True):
            firsts = torch.arange(0, size, after or size, device="cpu")
            grid = grid.index_select(axis, firsts // (before or size))
        return grid.flatten(0, 1)

    def _coarsened(self, name: str, grid: Tensor, held: _Block, saved: _Block) -> Tensor:
        coarse = self._regrid(grid, held, saved)
        if held != saved and not self._regrid(coarse, saved, held).allclose(
            grid, 0, 0, equal_nan=True
        ):
            rule, got = "have one value for each of the checkpoint's blocks", "several"
            raise ValueError(error_message("save_pretrained", name, rule, got))
        return coarse

    def _of_scalars(self, scalars: Tensor) -> dict[str, Tensor]:
        """The gate and the up take the same input, which is rounded once, by the larger scale."""
        roles = [field.role for field in self.encoding.fields if field.role in SCALARS]
        parts = {}
        for role, numbers in zip(roles, scalars.T, strict=True):
            if role == "input_scales":
                parts[role] = numbers.max().repeat(self.slices)
            elif role != "unused":
                by_row = numbers.repeat_interleave(self.shape[1] // len(numbers))[:, None]
                parts["global_scales"] = by_row if role == "factor" else 1 / by_row
        return parts

    def _read_one(
        self, checkpoint: Checkpoint, expert: int, scalars: Tensor, device: torch.device | str
    ) -> QuantizedTensor:
        """It also fills in this expert's ``scalars``."""
        parts: list[dict[str, Tensor]] = [{} for _ in self.names]
        numbers = iter(scalars.view(-1))
        for part, field, name in self.tensors(expert):
            tensor = checkpoint.tensor(name, expert if self.stacked else None)
            tensor = tensor.to(device) if field.role == "data" else tensor
            tensor = packing.unpack(field.steps, tensor, self._unpacked_shape(field.role))
            if field.role in SCALARS:
                number = next(numbers).copy_(tensor[0, 0]).item()
                if field.role in ("divisor", "input_scales") and not 0 < number < torch.inf:
                    raise ValueError(checkpoint.message(name, "be positive and finite", number))
            elif field.role not in CONSTANTS:
                parts[part][field.role] = self._in_memory(field.role, tensor).to(device)
            elif (tensor != self._constant(field.role)).any():
                rule = f"hold {CONSTANTS[field.role]}"
                raise ValueError(checkpoint.message(name, rule, "other values"))
        named: dict[str, Any] = {
            role: each.to(device) for role, each in self._of_scalars(scalars).items()
        }
        for role in list(parts[0]):
            pieces = [part.pop(role) for part in parts]
            named[role] = torch.cat(pieces) if len(pieces) > 1 else pieces[0].contiguous()
        named = {
            k: v.unflatten(0, (self.slices, -1)) if v.dim() > 1 else v for k, v in named.items()
        }
        format, (_, group) = self.held()
        size = group if format in ("int4", "fp8_block") else None
        return QuantizedTensor(format=format, group_size=size, **named)


def _count(size: int, block: int) -> int:
    return -(-size // (block or size))


def _room_for(one: Tensor | None, count: int) -> Tensor | None:
    return None if one is None else one.new_empty(count, *one.shape[1:])


def _rows_of(matrices: Tensor) -> Tensor:
    return matrices.flatten(0, 1) if matrices.dim() > 1 else matrices


def _own_copy(only: list[Tensor]) -> Tensor:
    """safetensors refuses views of one storage."""
    return only[0].clone(memory_format=torch.contiguous_format)


def narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales that were written to stay float32, if their old type would round them."""
    if tensor.itemsize == 1 or tensor.dtype == dtype:
        return tensor.view(dtype)
    narrow = tensor.to(dtype)
    is_exact = tensor.is_meta or narrow.to(tensor.dtype).allclose(tensor, 0, 0, equal_nan=True)
    return narrow if is_exact else tensor
