from evenmoe._core.handles import Capsule, Operand, Stream, Workspace

whole_axis: int
packed_tile: tuple[int, int]

class FormatTraits:
    name: str
    dtypes: list[str]
    packing: int
    scale_dtype: str
    block: tuple[int, int]
    has_fast_layout: bool
    is_mx: bool
    one_scale_a_matrix: bool
    is_transposable: bool

def formats() -> list[FormatTraits]: ...
def quantize_workspace_bytes(format: str, experts: int, /) -> int: ...
def quantize(
    values: Capsule, out: Operand, scale_rounding: str, workspace: Workspace, stream: Stream, /
) -> None: ...
def dequantize(quantized: Operand, out: Capsule, stream: Stream, /) -> None: ...
def fast_layout_bytes(rows: int, columns: int, /) -> int: ...
def to_fast_layout(standard: Operand, out: Capsule, stream: Stream, /) -> None: ...
def from_fast_layout(fast: Operand, out: Operand, stream: Stream, /) -> None: ...
