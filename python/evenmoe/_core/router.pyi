from typing import Any

from evenmoe._core.handles import Capsule, Dlpack, Stream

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
    group_score: str,
    stream: Stream,
    /,
) -> None: ...
def try_route(
    dlpack: Dlpack, tensors: tuple[Any, ...], settings: tuple[Any, ...], stream: Stream, /
) -> bool: ...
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
    group_score: str,
    stream: Stream,
    /,
) -> None: ...
