from evenmoe._core.handles import Capsule, Stream, Workspace

class RoutingOptions:
    def __init__(self, top_k: int, sm_first: bool, simulated_ep: int, /) -> None: ...

# The length of a block_pid_map, and the workspace's bytes.
def routing_sizes(tokens: int, experts: int, options: RoutingOptions, /) -> tuple[int, int]: ...
def routing(
    logits: Capsule,
    expt_indx: Capsule | None,
    n_rows: Capsule | None,
    gate_scal: Capsule,
    row_slot: Capsule,
    slot_row: Capsule,
    ids: Capsule,
    hist: Capsule,
    token_offs_raw: Capsule,
    token_offs_pad: Capsule,
    block_pid_map: Capsule,
    options: RoutingOptions,
    workspace: Workspace,
    stream: Stream,
    /,
) -> None: ...
def routing_backward(
    logits: Capsule,
    ids: Capsule,
    slot_row: Capsule,
    grad_gate_scal: Capsule,
    grad_logits: Capsule,
    options: RoutingOptions,
    stream: Stream,
    /,
) -> None: ...
def swiglu(
    a: Capsule,
    out: Capsule,
    rows: Capsule | None,
    alpha: float,
    limit: float | None,
    input_scale: Capsule | None,
    expected_scale: Capsule | None,
    actual_scale: Capsule | None,
    checksum: Capsule | None,
    saturate_inf: bool,
    stream: Stream,
    /,
) -> None: ...
def swiglu_backward(
    a: Capsule,
    grad_out: Capsule,
    rows: Capsule | None,
    alpha: float,
    limit: float | None,
    grad_a: Capsule,
    stream: Stream,
    /,
) -> None: ...
