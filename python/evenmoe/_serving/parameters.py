"""How an engine's parameters encode one projection, as their names, types and shapes tell.

Engines load a checkpoint's tensors much as they were saved, with the experts stacked and the gate
joined to the up. So they are read as a checkpoint is, by the same rows of ``encodings``.
"""

from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch import Tensor

from evenmoe._checkpoint import encodings, packing
from evenmoe._checkpoint.encodings import CONSTANTS, INT4_GROUPS, SCALARS, WHOLE, Encoding, Field
from evenmoe._checkpoint.headers import FLOATS
from evenmoe._checkpoint.reader import Checkpoint
from evenmoe._checkpoint.stack import Stack, narrowed
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.library import error_message

# No matrix's values depend on these, once the plug-in has refused act-order.
_UNUSED = {"bias", "weight_bias", "weight_shape", "input_scale", "input_global_scale"}
_UNUSED |= {"g_idx", "weight_g_idx", "g_idx_sort_indices"}
_BYTES = (torch.uint8,)


def _turned(encoding: Encoding) -> Encoding:
    fields = (field._replace(steps=("turn", *field.steps)) for field in encoding.fields)
    return encoding._replace(fields=tuple(fields))


def _candidates() -> Iterator[Encoding]:
    yield encodings.FP8_TENSOR.plus(encodings.INPUT_SCALE)
    yield from (encodings.FP8_TENSOR, encodings.FP8_CHANNEL, encodings.MXFP8, encodings.MXFP4)
    yield from map(encodings.fp8_block, encodings.FP8_BLOCKS)
    yield from (encodings.NVFP4, encodings.MODELOPT_NVFP4, encodings.deepseek_fp4("_scale"))
    words = encodings.int8(1)
    for group in (*INT4_GROUPS, WHOLE):
        words += [encodings.int4(group, symmetric) for symmetric in (True, False)]
        yield from (encodings.awq(group), encodings.gptq(group, symmetric=True, version=2))
        # The engines' "moe_wna16" repacks AWQ and GPTQ as it loads them.
        data, scales = Field(".qweight", "data", _BYTES), Field(".scales", "scales", FLOATS)
        zeros = Field(".qzeros", "zeros", _BYTES, ("turn", "split", "turn"))
        yield Encoding("int4", (1, group), (data, scales))
        yield Encoding("int4", (1, group), (data, scales, zeros))
    yield from words
    yield from map(_turned, words)  # As SGLang holds them.


def _key(name: str) -> str:
    """Engines add and drop these two endings."""
    return name.removesuffix("_packed").removesuffix("_inv")


def _key_of(field: Field) -> str:
    return _key(field.name_for(".weight").removeprefix("."))


def find_stack(
    parameters: Mapping[str, Tensor], shape: tuple[int, int, int], parts: int
) -> Stack | None:
    """Of parameters named without their projection, whose rows are ``parts`` matrices each.

    Each part of the result names the parameters that it is cut from. One that no row explains
    gives None, since it may change the values.
    """
    names = {_key(name): name for name, tensor in parameters.items() if tensor.numel()}
    for encoding in _candidates():
        fields = tuple(field for field in encoding.fields if field.role not in CONSTANTS)
        keys = list(map(_key_of, fields))
        if not set(keys) <= set(names) <= _UNUSED | set(map(_key_of, encoding.fields)):
            continue
        if encoding.block[0] == 1 and shape[2] % (encoding.block[1] or 1):
            continue  # Ranks would cut through a group.
        own = tuple(names[key] for key in keys)
        labels = tuple(tuple(f"{name} {part}" for name in own) for part in range(parts))
        stack = Stack(encoding._replace(fields=fields), shape, labels, stacked=True)
        if all(_cut(stack, *each) for each in zip(fields, map(parameters.get, own), strict=True)):
            return stack
    return None


def names_in(stack: Stack) -> list[str]:
    """Of its fields' parameters."""
    return [label.split()[0] for label in stack.names[0]]


def _cut(stack: Stack, field: Field, tensor: Tensor | None) -> list[Tensor]:
    """Into the stack's parts, or into none if it is not this field."""
    if tensor is None or tensor.dtype not in field.types:
        return []
    parts, shape = len(stack.names), stack.saved_shape(field)
    if field.role in SCALARS or (field.role == "scales" and stack.encoding.block[0] == WHOLE):
        if tensor.shape not in ((shape[0],), (shape[0], parts)):
            return []
        return list(tensor.view(shape[0], -1, 1).expand(-1, parts, 1).split(1, dim=1))
    rows = 2 if "awq" in field.steps or field.steps.count("turn") % 2 else 1
    shape[rows] *= parts
    return list(tensor.chunk(parts, rows)) if list(tensor.shape) == shape else []


class _Parameters:
    """What ``Stack.read`` needs of a checkpoint."""

    def __init__(self, label: str, stack: Stack, tensors: list[Tensor]) -> None:
        self._label, self._parts = label, dict[str, Tensor]()
        for index, (field, tensor) in enumerate(zip(stack.encoding.fields, tensors, strict=True)):
            parts = _cut(stack, field, tensor if field.role == "data" else tensor.cpu())
            self._parts |= {names[index]: p for names, p in zip(stack.names, parts, strict=True)}

    def tensor(self, name: str, expert: int) -> Tensor:
        return self._parts[name][expert]

    def message(self, name: str, rule: str, got: object) -> str:
        return error_message("evenmoe", self._label + name.split()[0], rule, got)


def read(label: str, stack: Stack, tensors: list[Tensor]) -> QuantizedTensor:
    """From its fields' tensors, which it may overwrite or share."""
    source = cast(Checkpoint, _Parameters(label, stack, tensors))
    return stack.read(source, range(stack.shape[0]), tensors[0].device)[0]


def write(stack: Stack, weights: QuantizedTensor, tensors: list[Tensor]) -> None:
    """Undoes ``read``, but for the ``SCALARS``. The tensors may share the weights' memory."""
    fields = zip(stack.encoding.fields, tensors, strict=True)
    written = [(field, tensor) for field, tensor in fields if field.role not in SCALARS]
    copies = [getattr(weights, field.role).clone() for field, _ in written]
    for (field, tensor), copy in zip(written, copies, strict=True):
        parts = (copy if field.role == "data" else copy.cpu()).chunk(len(stack.names), 1)
        for targets, matrices in zip(_cut(stack, field, tensor), parts, strict=True):
            for target, matrix in zip(targets, matrices, strict=True):
                if field.role != "data":
                    matrix = stack._regrid(matrix, stack.held()[1], stack.encoding.block)
                target.copy_(narrowed(packing.pack(field.steps, matrix), tensor.dtype))
