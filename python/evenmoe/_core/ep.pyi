from evenmoe._core.comm import Team
from evenmoe._core.handles import Capsule, Stream

unnamed_layer: int

class BufferOptions:
    def __init__(
        self,
        max_tokens: int,
        hidden: int,
        top_k: int,
        experts: int,
        slots: int | None,
        token_padding: int,
        dtype: str,
        device_type: str,
        device_index: int,
        balance: str,
        transport: str,
        copy_cost: int | None,
        timeout: float,
        processors: int | None,
        overlap_launches: bool,
        /,
    ) -> None: ...

class Plan:
    def __init__(self, tokens: int, number: int, tensors: list[Capsule], /) -> None: ...

class Buffer:
    slots: int
    collective: bool
    capacity: int
    memory_bytes: int
    def __init__(self, team: Team, options: BufferOptions, /) -> None: ...
    def destroy(self) -> None: ...
    @property
    def destroyed(self) -> bool: ...
    def dispatch_rows(self) -> Capsule: ...
    def combine_rows(self) -> Capsule: ...
    def row_scales(self) -> Capsule: ...
    def row_weights(self) -> Capsule: ...
    def barrier(self, stream: Stream, /) -> None: ...
    def synchronize(self, stream: Stream, /) -> None: ...
    def refuse(self, cause: str, stream: Stream, /) -> None: ...
    def plan(self, ids: Capsule, plan: Plan, stream: Stream, /) -> int: ...
    def dispatch(
        self,
        plan: Plan,
        x: Capsule,
        scales: Capsule | None,
        weights: Capsule | None,
        rows_out: Capsule | None,
        scales_out: Capsule | None,
        weights_out: Capsule | None,
        inter_rank_sync: bool,
        stream: Stream,
        /,
    ) -> None: ...
    def combine(
        self,
        plan: Plan,
        rows: Capsule,
        weights: Capsule | None,
        out: Capsule,
        weights_out: Capsule | None,
        inter_rank_sync: bool,
        apply_weights: bool,
        stream: Stream,
        /,
    ) -> None: ...
    def prefetch(self, table: Capsule, tensors: list[Capsule], stream: Stream, /) -> None: ...
    def reduce_gradients(
        self, table: Capsule, experts: list[Capsule], slots: list[Capsule], stream: Stream, /
    ) -> None: ...
    def reserve(self, parameters: list[Capsule], gradients: bool, stream: Stream, /) -> None: ...
    def replicas(self, parameters: list[Capsule], /) -> list[Capsule]: ...
    def push_replicas(
        self, table: Capsule, parameters: list[Capsule], stream: Stream, /
    ) -> None: ...
    def replica_gradients(self, parameters: list[Capsule], /) -> list[Capsule]: ...
    def reduce_replica_gradients(
        self, table: Capsule, gradients: list[Capsule], stream: Stream, /
    ) -> None: ...

def rows_on_rank(
    picks: int, local_experts: int, padding: int, ranks: int, balanced: bool, /
) -> int: ...
