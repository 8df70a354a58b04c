"""Block fp8 as transformers holds it: elements, and the checkpoint's own grid of scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

from evenmoe._checkpoint.encodings import BLOCK, SCALE_TYPES
from evenmoe._checkpoint.headers import Header, check_tensor
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.library import error_message


def check_fp8(
    operation: str, name: str, data: Header | Tensor, scales: Header | Tensor, scales_name: str = ""
) -> None:
    """A gate and an up in one tensor may be cut into blocks together or apart."""
    check_tensor(operation, name, data, [torch.float8_e4m3fn], data.shape)
    parts = (2, 1) if name.endswith("gate_up_proj") else (1,)
    shapes = (scales_shape(data.shape, each) for each in parts)
    check_tensor(operation, scales_name or f"{name}_scale_inv", scales, SCALE_TYPES, *shapes)


def scales_shape(shape: Sequence[int], parts: int = 1, side: int = BLOCK) -> list[int]:
    """For matrices whose rows are so many equal parts, each cut into blocks by itself."""
    *stack, rows, columns = shape
    return [*stack, parts * -(-(rows // parts) // side), -(-columns // side)]


def check_unambiguous(operation: str, name: str, shape: Sequence[int], side: int = BLOCK) -> None:
    """For a gate and an up that were saved as one tensor of this shape."""
    if shape[-2] // 2 % side and scales_shape(shape, 1, side) == scales_shape(shape, 2, side):
        rule = f"hold the gate and the up apart, or have an I that is a multiple of {side}"
        got = f"I={shape[-2] // 2}, where its blocks may or may not start anew at the up"
        raise ValueError(error_message(operation, name, rule, got))


def block_fp8(data: Tensor, scales: Tensor, parts: int = 1) -> QuantizedTensor:
    """Matrices over ``data`` itself, from scales of either ``scales_shape``.

    Where a part ends inside a block, no grid over the whole fits, so each row gets its own scales.
    """
    scales, rows = scales.float(), data.shape[-2] // parts
    if parts == 1 or rows % BLOCK == 0 or list(scales.shape) != scales_shape(data.shape, parts):
        return QuantizedTensor(data, scales, "fp8_block")
    by_row = scales.unflatten(-2, (parts, -1)).repeat_interleave(BLOCK, dim=-2)[..., :rows, :]
    return QuantizedTensor(data, by_row.flatten(-3, -2).contiguous(), "fp8_row")
