from evenmoe._core.handles import Capsule, Stream

def route(
    logits: Capsule,
    bias: Capsule | None,
    weights: Capsule,
    ids: Capsule,
    scoring: str,
    renormalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
    stream: Stream,
    /,
) -> None: ...
def route_backward(
    logits: Capsule,
    ids: Capsule,
    grad_weights: Capsule,
    grad_logits: Capsule,
    scoring: str,
    renormalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
    stream: Stream,
    /,
) -> None: ...
