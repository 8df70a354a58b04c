from evenmoe._core.handles import Capsule, Stream, Workspace

def shuffle_workspace_bytes(ranks: int, experts: int, /) -> int: ...

# Combines if it is given totals to fill, and splits otherwise.
def shuffle(
    tokens: Capsule,
    counts: Capsule,
    out: Capsule,
    totals: Capsule | None,
    expert_start: int,
    expert_end: int,
    is_padded: bool,
    init_with_zeros: bool,
    workspace: Workspace,
    stream: Stream,
    /,
) -> None: ...
