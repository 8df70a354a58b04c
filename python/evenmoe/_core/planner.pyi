from evenmoe._core.handles import Capsule

planner_max_experts: int
planner_max_top_k: int
planner_max_rows: int
planner_max_width: int
max_popularity: int

def rehearse_plan(
    ids: Capsule,
    experts: int,
    token_padding: int,
    copy_cost: int,
    balance: str,
    loads: Capsule,
    experts_to_copy: Capsule,
    tokens: Capsule,
    /,
) -> int: ...
def draw_routing(popularity: Capsule, seed: int, ids: Capsule, /) -> None: ...
