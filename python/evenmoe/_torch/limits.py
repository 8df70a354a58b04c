"""The core's limits, for refusing a call before its results are allocated."""

from evenmoe import _core
from evenmoe._torch.library import error_message

MAX_EXPERTS = _core.max_experts
MAX_ROWS = _core.max_rows
MAX_WIDTH = _core.max_width
MAX_RANKS = _core.max_ranks
MAX_TOP_K_ACROSS_RANKS = _core.max_top_k_across_ranks


def check_limit(operation: str, quantity: str, size: int, maximum: int, minimum: int = 0) -> None:
    """Sizes that are too small are left to the core. So are symbolic ones, which need no guard."""
    if isinstance(size, int) and size > maximum:
        raise ValueError(
            error_message(operation, quantity, f"be from {minimum} to {maximum}", size)
        )
