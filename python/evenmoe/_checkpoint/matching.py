"""Finds which matrices a checkpoint has quantised, and how, from its names and headers alone."""

from collections.abc import Iterator, Sequence

import torch

from evenmoe._checkpoint import fp8_grids
from evenmoe._checkpoint.encodings import MX_BLOCK, SCALARS, WHOLE, Encoding, Field
from evenmoe._checkpoint.headers import FLOATS, Header, check_tensor
from evenmoe._checkpoint.messages import shown
from evenmoe._checkpoint.reader import Checkpoint
from evenmoe._checkpoint.schemes import MARKS, Scheme
from evenmoe._checkpoint.stack import EXPERT, Stack
from evenmoe._quant.formats import FORMATS

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_MATRIX_ENDINGS = "weight", "_proj"
_DATA_SUFFIXES = {"_packed": "", "_blocks": "", ".qweight": ".weight"}


def holds(checkpoint: Checkpoint, matrix: str) -> bool:
    """Whether it has anything of this matrix, under any scheme."""
    names = (Field(suffix, "data", ()).name_for(matrix) for suffix in ("", *_DATA_SUFFIXES, *MARKS))
    return any(name in checkpoint for name in names)


def is_marked(checkpoint: Checkpoint, scheme: Scheme, matrix: str) -> bool:
    """Whether it has scales, or elements under a name of their own. Opens no shard."""
    fields = (field for each in scheme.encodings for field in each.fields[:2] if field.suffix)
    return any(field.name_for(matrix) in checkpoint for field in fields)


def marks_of(checkpoint: Checkpoint, matrix: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Its scales under any scheme, each with the methods that name them so."""
    names = ((Field(suffix, "scales", ()).name_for(matrix), who) for suffix, who in MARKS.items())
    return ((name, who) for name, who in names if name in checkpoint)


def quantized_matrices(checkpoint: Checkpoint, headers: dict[str, Header]) -> dict[str, str]:
    """The name that each would have as floats, and that of its elements, whatever the scheme."""
    found = {}
    for name, (dtype, shape) in headers.items():
        suffix = next((each for each in _DATA_SUFFIXES if name.endswith(each)), "")
        matrix = name.removesuffix(suffix) + _DATA_SUFFIXES.get(suffix, "")
        if len(shape) > 1 and matrix.endswith(_MATRIX_ENDINGS):
            is_narrow = dtype in (*_FP8, torch.int8, torch.uint8)
            if suffix or is_narrow or any(marks_of(checkpoint, matrix)):
                found[matrix] = name
        elif dtype in _FP8 and "scale" not in name.rpartition(".")[2]:
            found[name] = name
    return found


def check_unquantized(checkpoint: Checkpoint, headers: dict[str, Header]) -> None:
    """For a loader that would cast the elements, and drop their scales."""
    for name in quantized_matrices(checkpoint, headers).values():
        rule = f"have a quantization_config, since {shown(name)} is quantised"
        raise ValueError(checkpoint.message("config.json", rule, "none"))


def find_stack(
    checkpoint: Checkpoint,
    scheme: Scheme,
    matrices: Sequence[str],
    shape: Sequence[int],
    experts: range,
    *,
    biased: bool = False,
    slices: int = 1,
) -> Stack:
    """Checks the headers of these experts, and opens no other's shard.

    Args:
        checkpoint: Where they are.
        scheme: Its scheme.
        matrices: The names that the parts of the rows would have as floats.
        shape: [E, N, K], or [N, K] for a dense layer.
        experts: Those that will be read.
        biased: Whether the model has a bias beside them.
        slices: As for ``Stack``.
    """
    count, rows, columns = (1, *shape)[-3:]
    stacked = len(shape) == 3 and EXPERT not in matrices[0]
    first = matrices[0].replace(EXPERT, str(experts.start))

    def stack_of(encoding: Encoding) -> Stack:
        fields = []
        for field in encoding.fields:
            name = field.name_for(first)
            if field.optional and (name not in checkpoint or (field.role == "no_bias" and biased)):
                continue
            if field.role in SCALARS or (field.role, encoding.block) == ("scales", (WHOLE, WHOLE)):
                is_bare = name in checkpoint and len(checkpoint.header(name).shape) == stacked
                field = field._replace(steps=("scalar" if is_bare else "vector",))
            fields.append(field)
        names = tuple(tuple(field.name_for(matrix) for field in fields) for matrix in matrices)
        encoding = encoding._replace(fields=tuple(fields))
        return Stack(encoding, (count, rows, columns), names, stacked, slices=slices)

    def fit(stack: Stack) -> tuple[int, ...]:
        """The best one is taken, and its check then tells what does not fit."""
        own = [(field, name) for part, field, name in stack.tensors(experts.start) if part == 0]
        found = [(field, checkpoint.header(name)) for field, name in own if name in checkpoint]
        return (
            sum(header.dtype in field.types for field, header in found if field.role == "data"),
            sum(header.dtype in field.types for field, header in found),
            sum(list(header.shape) == stack.saved_shape(field) for field, header in found),
            len(found) - len(own),
        )

    stack = max(map(stack_of, scheme.encodings), key=fit)
    if stack.encoding.format == "fp8_block" and first.endswith("gate_up_proj"):
        stack = _halved(checkpoint, stack)
    _check_sizes(checkpoint, stack, first)
    return _checked(checkpoint, stack, experts)


def _halved(checkpoint: Checkpoint, stack: Stack) -> Stack:
    """transformers stacks a gate and an up that it has loaded apart, and their scales with them."""
    (data, scales, *_), side = stack.names[0], stack.encoding.block[0]
    fp8_grids.check_unambiguous(checkpoint.operation, data, stack.shape, side)
    apart = fp8_grids.scales_shape(stack.shape, 2, side)
    return stack._replace(halves=2) if list(checkpoint.header(scales).shape) == apart else stack


def _check_sizes(checkpoint: Checkpoint, stack: Stack, name: str) -> None:
    (_, rows, columns), (format, (high, _)) = stack.shape, stack.held()
    multiple = MX_BLOCK if "blocks" in stack.encoding.fields[0].steps else FORMATS[format].packing
    if columns % multiple:
        rule = f"have rows of whole blocks of {multiple}"
        raise ValueError(checkpoint.message(name, rule, f"{columns} in config.json"))
    cuts = len(stack.names) * stack.halves * stack.slices
    if cuts > 1 and rows // cuts % high:
        rule = f"have a multiple of {high} rows, for fp8 blocks finer than 128"
        raise ValueError(checkpoint.message(name, rule, f"{rows // cuts} in config.json"))


def _checked(checkpoint: Checkpoint, stack: Stack, experts: range) -> Stack:
    """Each field gets the type that it has in the first tensor, and must have in the others."""
    types: dict[Field, torch.dtype] = {}
    shapes = {field: stack.saved_shape(field) for field in stack.encoding.fields}
    for expert in experts[: 1 if stack.stacked else None]:
        for _, field, name in stack.tensors(expert):
            header = checkpoint.header(name)
            if field.role == "data" and header.dtype in FLOATS and types:
                rule = "be quantised, like the matrices that it is stacked with"
                raise TypeError(checkpoint.message(name, rule, header.dtype))
            check_tensor(checkpoint.operation, name, header, field.types, shapes[field])
            assert isinstance(header.dtype, torch.dtype)
            first = types.setdefault(field, header.dtype)
            check_tensor(checkpoint.operation, name, header, [first], header.shape)
    fields = tuple(field._replace(types=(dtype,)) for field, dtype in types.items())
    return stack._replace(encoding=stack.encoding._replace(fields=fields))
