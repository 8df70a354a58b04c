from evenmoe._core.handles import Capsule, Operand, Stream, Workspace

class MatmulTensors:
    def __init__(self, x: Operand, w: Operand, out: Capsule, /) -> None: ...
    def set_encoding(
        self,
        out_scales: Capsule | None,
        actual_scale: Capsule | None,
        checksum: Capsule | None,
        expected_scale: Capsule | None,
        /,
    ) -> None: ...
    def set_tables(
        self,
        offs: Capsule | None,
        gather: Capsule | None,
        scatter: Capsule | None,
        scatter_inverse: Capsule | None,
        /,
    ) -> None: ...
    def set_terms(
        self, bias: Capsule | None, betas: Capsule | None, gammas: Capsule | None, /
    ) -> None: ...

class MatmulSettings:
    def __init__(
        self,
        block_m: int,
        block_k: int,
        num_stages: int,
        epilogue_subtile: int,
        persistent: bool | None,
        idle_sms: int,
        allow_tf32: bool,
        split_k: int,
        fused_scatter: bool,
        bitwise_invariance: bool,
        kernel: str,
        /,
    ) -> None: ...

class MatmulOptions:
    def __init__(self, settings: MatmulSettings, zero_unused_rows: bool, /) -> None: ...
    def set_epilogue(
        self,
        top_k: int,
        out_alpha: float,
        saturate_inf: bool,
        kind: str,
        gated: bool,
        interleaved: bool,
        alpha: float,
        limit: float | None,
        up_offset: float,
        /,
    ) -> None: ...

class MatmulPlan:
    name: str
    kernel: str
    tile: tuple[int, int, int]
    grid: int
    splits: int
    workspace_bytes: int

def plan_grouped_matmul(tensors: MatmulTensors, options: MatmulOptions, /) -> MatmulPlan: ...
def grouped_matmul_workspace_bytes(tensors: MatmulTensors, options: MatmulOptions, /) -> int: ...
def grouped_matmul_cost(
    tensors: MatmulTensors, options: MatmulOptions, offs: Capsule | None, gather: Capsule | None, /
) -> tuple[int, int, int]: ...
def grouped_matmul(
    tensors: MatmulTensors, options: MatmulOptions, workspace: Workspace, stream: Stream, /
) -> None: ...

class MatmulBackwardTensors:
    def __init__(
        self,
        x: Capsule,
        w: Operand,
        offs: Capsule,
        grad_out: Capsule,
        grad_x: Capsule | None,
        grad_w: Capsule | None,
        /,
    ) -> None: ...

def grouped_matmul_backward_workspace_bytes(
    tensors: MatmulBackwardTensors, settings: MatmulSettings, accumulate: bool, /
) -> int: ...
def grouped_matmul_backward(
    tensors: MatmulBackwardTensors,
    settings: MatmulSettings,
    accumulate: bool,
    workspace: Workspace,
    stream: Stream,
    /,
) -> None: ...
