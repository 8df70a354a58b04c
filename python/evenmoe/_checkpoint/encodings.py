"""The ways in which checkpoints save a quantised matrix. Each is a row that both loaders read."""

from typing import NamedTuple, Self

import torch

from evenmoe._checkpoint.headers import FLOATS

WHOLE = 0  # As a block's extent.
BLOCK = 128
MX_BLOCK = 32
FP8_BLOCKS = (BLOCK, 64, 32)
INT4_GROUPS = (32, 64, BLOCK)
SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float8_e8m0fnu)
# Roles of one number a matrix: NVFP4's global scale either way up, and scales of activations.
SCALARS = ("factor", "divisor", "input_scales", "unused")
# Roles of tensors that can hold only one thing, and what that is.
CONSTANTS = {
    "shape": "the matrix's shape",
    "groups": "the columns' groups in order (act-order is not read)",
    "eights": "zero points of 8, as sym says",
    "no_bias": "zeros, as the model has no such bias",
}

_E4M3, _BYTES, _WORDS = (torch.float8_e4m3fn,), (torch.uint8,), (torch.int32,)
_E8M0 = torch.uint8, torch.float8_e8m0fnu


class Field(NamedTuple):
    """One of the tensors that a matrix is saved as.

    Attributes:
        suffix: Follows the matrix's name or, if it starts with a dot, replaces its ".weight".
        role: "data", "scales" or "zeros"; or one of ``SCALARS`` or ``CONSTANTS``.
        types: Those that it may have.
        steps: Of ``packing``, from the file to the standard layout.
        optional: Whether a checkpoint may lack it.
    """

    suffix: str
    role: str
    types: tuple[torch.dtype, ...]
    steps: tuple[str, ...] = ()
    optional: bool = False

    def name_for(self, matrix: str) -> str:
        return (matrix.removesuffix(".weight") if self.suffix[:1] == "." else matrix) + self.suffix


class Encoding(NamedTuple):
    """Its first two fields are the elements and their scales.

    Attributes:
        format: That of the ``QuantizedTensor``, whose own blocks may be parts of these.
        block: The rows and columns that share a saved scale.
        fields: Its tensors.
    """

    format: str
    block: tuple[int, int]
    fields: tuple[Field, ...]

    def plus(self, *fields: Field) -> Self:
        return self._replace(fields=(*self.fields, *fields))


def _row(format: str, block: tuple[int, int], *fields: Field) -> Encoding:
    return Encoding(format, block, fields)


_FP8, _INT8 = Field("", "data", _E4M3), Field("", "data", (torch.int8,))
_FP4 = Field("_packed", "data", _BYTES)
_SCALES, _MX_SCALES = Field("_scale", "scales", FLOATS), Field("_scale", "scales", _E8M0)
_NV_SCALES = Field("_scale", "scales", _E4M3)
_SHAPE = Field("_shape", "shape", (torch.int32, torch.int64), ("vector",), optional=True)
_TURNED_SCALES = Field(".scales", "scales", FLOATS, ("turn",))
_NO_BIAS = Field(".bias", "no_bias", FLOATS, ("vector",), optional=True)
_MX = 1, MX_BLOCK

# Static scales of activations. Only those of fp8 ones are used.
INPUT_SCALE = Field(".input_scale", "input_scales", FLOATS)
UNUSED_INPUT_SCALE = Field(".input_scale", "unused", FLOATS, optional=True)
UNUSED_INPUT_GLOBAL_SCALE = Field(".input_global_scale", "unused", FLOATS, optional=True)
UNUSED_INPUT_ZERO = Field(".input_zero_point", "unused", (torch.int8,), optional=True)

GPT_OSS = _row(
    "mxfp4", _MX, Field("_blocks", "data", _BYTES, ("blocks",)), Field("_scales", "scales", _BYTES)
)
MINIMAX_MXFP8 = _row("mxfp8", _MX, _FP8, _MX_SCALES._replace(suffix="_scale_inv"))
MXFP4 = _row("mxfp4", _MX, _FP4, _MX_SCALES)
MXFP8 = _row("mxfp8", _MX, _FP8, _MX_SCALES)
NVFP4 = _row("nvfp4", (1, 16), _FP4, _NV_SCALES, Field("_global_scale", "divisor", FLOATS))
MODELOPT_NVFP4 = _row(
    "nvfp4", (1, 16), _FP4._replace(suffix=""), _NV_SCALES, Field("_scale_2", "factor", FLOATS)
)
MODELOPT_FP8_CHANNEL = _row("fp8_channel", (1, WHOLE), _FP8, _SCALES._replace(steps=("vector",)))
FP8_TENSOR = _row("fp8_channel", (WHOLE, WHOLE), _FP8, _SCALES)
FP8_CHANNEL = _row("fp8_channel", (1, WHOLE), _FP8, _SCALES)
FP8_ROW = _row("fp8_row", (1, BLOCK), _FP8, _SCALES)


def fp8_block(side: int) -> Encoding:
    return _row("fp8_block", (side, side), _FP8, _SCALES)


def deepseek_fp8(side: int, suffix: str) -> Encoding:
    return _row("fp8_block", (side, side), _FP8, Field(suffix, "scales", SCALE_TYPES))


def deepseek_fp4(suffix: str) -> Encoding:
    return _row("mxfp4", _MX, _INT8, _MX_SCALES._replace(suffix=suffix))


def int8(rows: int) -> list[Encoding]:
    """Without quantised activations, compressed-tensors packs the elements in words."""
    words = Field("_packed", "data", _WORDS, ("bytes", "sign"))
    return [
        _row("int8_channel", (rows, WHOLE), _INT8, _SCALES),
        _row("int8_channel", (rows, WHOLE), words, _SCALES, _SHAPE),
    ]


def int4(group: int, symmetric: bool) -> Encoding:
    """compressed-tensors adds 8 to its zero points as to its elements, so the two cancel."""
    row = _row("int4", (1, group), Field("_packed", "data", _WORDS, ("bytes",)), _SCALES, _SHAPE)
    zeros = Field("_zero_point", "zeros", _WORDS, ("turn", "bytes", "split", "turn"))
    return row if symmetric else row.plus(zeros)


def awq(group: int) -> Encoding:
    data = Field(".qweight", "data", _WORDS, ("bytes", "awq"))
    zeros = Field(".qzeros", "zeros", _WORDS, ("bytes", "split", "unshuffle", "turn"))
    return _row("int4", (1, group), data, _TURNED_SCALES, zeros)


def gptq(group: int, symmetric: bool, version: int) -> Encoding:
    """Early releases of AutoGPTQ gave a bias of zeros to layers that have none."""
    steps = ("add_one",) * (version == 1) + ("bytes", "split", "turn")
    zeros = Field(".qzeros", "eights" if symmetric else "zeros", _WORDS, steps)
    order = Field(".g_idx", "groups", (torch.int32, torch.int64), ("vector",), optional=True)
    data = Field(".qweight", "data", _WORDS, ("turn", "bytes"))
    return _row("int4", (1, group), data, _TURNED_SCALES, zeros, order, _NO_BIAS)
