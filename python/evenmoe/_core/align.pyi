from evenmoe._core.handles import Capsule, Stream, Workspace

class AlignSizes:
    sorted_ids: int
    workspace_bytes: int

class AlignOptions:
    def __init__(
        self,
        block_size: int,
        num_experts: int,
        pad_sorted_ids: bool,
        cap_length: bool,
        mark_unused: bool,
        ignore_invalid_experts: bool,
        /,
    ) -> None: ...

class BatchedAlignOptions:
    def __init__(self, block_size: int, capacity: int, /) -> None: ...

def align_sizes(picks: int, options: AlignOptions, /) -> AlignSizes: ...
def align_block_size(
    topk_ids: Capsule,
    expert_map: Capsule | None,
    sorted_ids: Capsule,
    expert_ids: Capsule,
    total: Capsule,
    options: AlignOptions,
    workspace: Workspace,
    stream: Stream,
    /,
) -> None: ...
def batched_align_sizes(num_experts: int, options: BatchedAlignOptions, /) -> AlignSizes: ...
def batched_align_block_size(
    counts: Capsule,
    sorted_ids: Capsule,
    expert_ids: Capsule,
    total: Capsule,
    options: BatchedAlignOptions,
    workspace: Workspace,
    stream: Stream,
    /,
) -> None: ...
