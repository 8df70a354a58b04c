"""Plans every step under every balance, and sums up. The result is what the JSON file holds."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean
from typing import Any

import torch

from evenmoe._sharding import dry_run
from evenmoe._tools.bench.skew import maxvio
from evenmoe._tools.plan.model import BALANCES, Model
from evenmoe._tools.plan.steps import MAX_PICKS, Step, Steps
from evenmoe._torch.limits import MAX_ROWS

Record = dict[str, Any]
_TIE = 1.05  # The model cannot tell times apart that are closer than this.


def cluster(model: Model, ranks: int, work: Steps, copy_cost: int | None) -> Record:
    copy_cost = model.copy_cost(ranks) if copy_cost is None else copy_cost
    picks = ranks * work.tokens * model.shape.top_k
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), MAX_PICKS // picks))
    try:
        steps = list(pool.map(partial(_plan_step, model, copy_cost), work.steps))
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, only the running steps finish.

    by_layer: dict[str, list[Record]] = {}
    for step in steps:
        by_layer.setdefault(step["layer"], []).append(step)
    layers = [{"layer": name, **_mean(own)} for name, own in by_layer.items()]
    overall = _mean(layers)
    if not overall["off"]["figures"]["most_rows"]:
        raise ValueError("expected the chosen steps to have some picks, got only negative ids")
    notes = [
        f"A Buffer refuses {balance} at this size: the rows of all ranks would number"
        f" {rows:,}, and its limit is {MAX_ROWS:,}."
        for balance in BALANCES
        if (rows := ranks * steps[0][balance]["buffer_rows"]) > MAX_ROWS
    ]
    return {
        "ranks": ranks,
        "nodes": -(-ranks // model.ranks_per_node),
        "tokens": work.tokens,
        "copy_cost": copy_cost,
        **overall,
        **_verdict({balance: overall[balance]["figures"]["seconds"] for balance in BALANCES}),
        "notes": work.notes + notes,
        "layers": layers,
        "steps": steps,
    }


def _plan_step(model: Model, copy_cost: int, step: Step) -> Record:
    ids, experts = step.ids(), model.shape.experts
    record: Record = {"layer": step.layer, "step": step.number, "maxvio": maxvio(ids, experts)}
    options = model.token_padding, copy_cost, model.ranks_per_host(len(ids))
    for balance in BALANCES:
        plan = dry_run(ids, experts, balance, *options)
        record[balance] = {
            "figures": model.figures(plan),
            "rows": plan.rows.tolist(),
            "copied_experts": [
                [expert for expert in slots if expert >= 0]
                for slots in plan.experts_to_copy.tolist()
            ],
            "buffer_rows": plan.capacity,
        }
    return record


def _mean(records: list[Record]) -> Record:
    mean: Record = {"maxvio": fmean(record["maxvio"] for record in records)}
    for balance in BALANCES:
        figures = [record[balance]["figures"] for record in records]
        mean[balance] = {"figures": {key: fmean(own[key] for own in figures) for key in figures[0]}}
    return mean


def _verdict(seconds: dict[str, float]) -> Record:
    best = min(("auto", "exact"), key=seconds.__getitem__)
    speedup = seconds["off"] / seconds[best]
    verdict = "pays" if speedup >= _TIE else "tie" if speedup > 1 / _TIE else "loses"
    return {"verdict": verdict, "best": best, "speedup": speedup}
