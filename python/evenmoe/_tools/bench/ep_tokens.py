"""Planning, dispatch and combine, each alone."""

from collections.abc import Iterator

from torch import Tensor

from evenmoe._tools import reference
from evenmoe._tools.bench import link
from evenmoe._tools.bench.ep_setting import Record, Setting, beside_copy
from evenmoe._tools.bench.ranks import Program, ThreadRanks, compare, real_rows, scatter
from evenmoe._tools.bench.suite import status
from evenmoe.ep import MoonEPCommPlan

_PLANS_A_GRAPH = 50
_MOVES_A_GRAPH = 4


def measure_planning(setting: Setting) -> Iterator[Record]:
    for balance in setting.balances:
        if balance == "off":
            continue
        with setting.start_ranks(balance=balance, copy_cost=setting.copy_cost) as group:
            for maxvio, routing in setting.routings.items():
                record = _plan(setting, group, routing.ids, balance)
                yield {"name": f"plan, {balance}, maxvio {maxvio:g}", "balance": balance} | record


def _plan(setting: Setting, group: ThreadRanks, ids: Tensor, balance: str) -> Record:
    own = scatter(ids, group.devices)
    program = Program(group, lambda rank: group.buffers[rank].plan(own[rank]), _PLANS_A_GRAPH)
    (seconds,) = compare([program], setting.budget)
    group.check()
    rows = [real_rows(plan) for plan in program.outputs]
    correct = sum(rows) == ids.numel() and (balance != "exact" or min(rows) == max(rows))
    return {"status": status(correct), "us": seconds * 1e6, "rows": rows}


def measure_exchange(setting: Setting) -> Iterator[Record]:
    with setting.start_ranks() as group:
        for maxvio, routing in setting.routings.items():
            for name, record in _exchange(setting, group, routing.ids):
                yield {"name": f"{name}, maxvio {maxvio:g}"} | record


def _exchange(setting: Setting, group: ThreadRanks, ids: Tensor) -> Iterator[tuple[str, Record]]:
    devices, buffers = group.devices, group.buffers
    x, own = scatter(setting.x, devices), scatter(ids, devices)
    plans = group.each(lambda rank: buffers[rank].plan(own[rank]))

    def dispatch(rank: int) -> None:
        buffers[rank].dispatch(x[rank], plan=plans[rank], zero_copy=True)

    def combine(rank: int) -> Tensor:
        rows = buffers[rank].hidden_nvsh_buffer_view
        return buffers[rank].combine(plans[rank], rows, zero_copy=True)[0]

    group.each(dispatch)
    tolerance, top_k = reference.TOLERANCE[setting.dtype], setting.shape.top_k
    correct = all(
        reference.deviation(y, top_k * x[rank].double()).within(tolerance)
        for rank, y in enumerate(group.each(combine))
    )
    moved = zip(*(_rows_moved(plan) for plan in plans), strict=True)
    ways = ("dispatch", dispatch, None), ("combine", combine, link.neighbours(devices))
    for (name, call, sources), rows in zip(ways, moved, strict=True):
        nbytes = [count * x[0][0].nbytes for count in rows]
        timing = beside_copy(setting, group, call, nbytes, _MOVES_A_GRAPH, sources)
        yield name, {"status": status(correct)} | timing


def _rows_moved(plan: MoonEPCommPlan) -> tuple[int, int]:
    """The least that one rank's dispatch, and its combine, must read and write."""
    sent = int((plan.dst >= 0).sum())
    repeated, repeats = plan.dup_counts.tolist()
    padding = int(plan.zero_fill_ranges[:, 1].sum())
    both = plan.tokens + sent + repeated + repeats
    return both + padding, both + repeated  # Combine reads a repeated row, and writes its sum.
