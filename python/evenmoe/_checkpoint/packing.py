"""The steps between a saved tensor and the standard layout. Each can be undone exactly."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# GPTQModel takes 1 from every zero point in one subtraction, so a zero of 0 borrows from the next.
_ONES = 0x11111111


class _Step(NamedTuple):
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor], Tensor]
    shape: Callable[[int, int], list[int]] = lambda rows, columns: [rows, columns]  # Of ``write``.


def _filled(tensor: Tensor, multiple: int) -> Tensor:
    return pad(tensor, (0, -tensor.shape[1] % multiple)).contiguous()


def _split(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)


def _join(nibbles: Tensor) -> Tensor:
    nibbles = nibbles if nibbles.shape[1] % 2 == 0 else _filled(nibbles, 2)
    return (nibbles[:, 1::2] << 4).bitwise_or_(nibbles[:, ::2])


def _shuffled(nibbles: Tensor, piles: int) -> Tensor:
    return _filled(nibbles, 8).view(len(nibbles), -1, piles, 8 // piles).mT.flatten(1)


def _swap_(octets: Tensor) -> Tensor:
    """Transposes each square of four nibbles, which makes pairs along a row pairs down a column."""
    upper, lower = octets[::2], octets[1::2]
    difference = (upper >> 4).bitwise_xor_(lower).bitwise_and_(15)
    lower ^= difference
    upper ^= difference.bitwise_left_shift_(4)
    return octets


def _from_awq(octets: Tensor) -> Tensor:
    """Like "split", "unshuffle", "turn" and a pairing, but never with a byte for each nibble."""
    half = len(octets) // 2
    columns = _swap_(octets).view(half, -1).T.contiguous()
    return columns.view(2, -1, 2, 2, half).permute(1, 3, 0, 2, 4).reshape(-1, half)


def _to_awq(pairs: Tensor) -> Tensor:
    half = pairs.shape[1]
    eights = pad(pairs, (0, 0, 0, -len(pairs) % 8)).view(-1, 2, 2, 2, half)
    return _swap_(eights.permute(4, 2, 0, 3, 1).reshape(2 * half, -1))


def _retyped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Through one axis, since ``contiguous`` leaves any stride on an axis of length 1."""
    return tensor.contiguous().view(-1).view(dtype).view(len(tensor), -1)


_STEPS = {
    "turn": _Step(torch.t, torch.t, lambda rows, columns: [columns, rows]),
    "bytes": _Step(
        lambda words: _retyped(words, torch.uint8),
        lambda octets: _retyped(_filled(octets, 4), torch.int32),
        lambda rows, columns: [rows, -(-columns // 4)],
    ),
    "split": _Step(_split, _join, lambda rows, columns: [rows, -(-columns // 2)]),
    # AWQ has each eight nibbles in the order 0, 2, 4, 6, 1, 3, 5, 7.
    "unshuffle": _Step(lambda each: _shuffled(each, 2), lambda each: _shuffled(each, 4)),
    "awq": _Step(_from_awq, _to_awq, lambda rows, columns: [2 * columns, -(-rows // 2)]),
    "add_one": _Step(lambda words: words + _ONES, lambda words: words - _ONES),
    "sign": _Step(lambda octets: octets ^ 128, lambda codes: codes.view(torch.uint8) ^ 128),
    "blocks": _Step(
        lambda blocks: blocks.flatten(1),
        lambda octets: octets.unflatten(1, (-1, 16)),
        lambda rows, columns: [rows, columns // 16, 16],
    ),
    "vector": _Step(lambda each: each.view(-1, 1), torch.flatten, lambda rows, _: [rows]),
    "scalar": _Step(lambda each: each.view(1, 1), torch.squeeze, lambda *_: []),
}


def saved_shape(steps: Sequence[str], shape: Sequence[int]) -> list[int]:
    for step in reversed(steps):
        shape = _STEPS[step].shape(*shape)
    return list(shape)


def unpack(steps: Sequence[str], tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Without what fills up the last word of a row. It may overwrite ``tensor``."""
    for step in steps:
        tensor = _STEPS[step].read(tensor)
    return tensor[: shape[0], : shape[1]]


def pack(steps: Sequence[str], tensor: Tensor) -> Tensor:
    for step in reversed(steps):
        tensor = _STEPS[step].write(tensor)
    return tensor
