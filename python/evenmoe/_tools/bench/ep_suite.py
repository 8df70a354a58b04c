"""Expert parallelism on ranks that are threads: runs the parts, and reports on them."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from rich import box
from rich.table import Column, Table

from evenmoe._tools.bench import ep_all_to_all, ep_layer, ep_replicas, ep_tokens, link
from evenmoe._tools.bench.ep_setting import Record, Setting, release_memory
from evenmoe._tools.bench.suite import describe, failure
from evenmoe._tools.output import new_console, plain, save_json

PARTS: dict[str, Callable[[Setting], Iterator[Record]]] = {
    "plan": ep_tokens.measure_planning,
    "exchange": ep_tokens.measure_exchange,
    "prefetch": ep_replicas.measure_prefetch,
    "reduce": ep_replicas.measure_reduce,
    "layer": ep_layer.measure,
}
# They run only when asked for.
FURTHER_PARTS = {"overlap": ep_layer.measure_overlap, "all_to_all": ep_all_to_all.measure}
# By the key that a record must have: the heading, and the cell's format.
_COLUMNS = {
    "us": ("us", "{us:,.1f}"),
    "copy_us": ("plain copy (share)", "{copy_us:,.1f} ({share_of_copy:.0%})"),
    "alone_us": ("no exchange", "{alone_us:,.1f}"),
    "speedup": ("plain layer over it", "{speedup:.2f}"),
    "gbps": ("GB/s", "{gbps:,.1f}"),
    "copied_experts": ("most rows, copies", "{most_rows:,}, {copied_experts}"),
    "memory_bytes": ("MiB a rank", "{mib:,.0f}"),
}


def run(setting: Setting, parts: Sequence[str], json_path: Path) -> bool:
    """False if a part failed or gave a wrong result. The file is rewritten after every record."""
    torch.manual_seed(0)
    description = _describe(setting, parts)
    records: dict[str, Record] = {}

    def save() -> None:
        results = list(records.values())
        document = {"setting": description, "results": results, "summary": _summarise(results)}
        save_json(json_path, document)

    save()  # A bad path should fail before the work, not after.
    for part in parts:
        start = time.monotonic()
        try:
            release_memory(setting.device)
            for record in (PARTS | FURTHER_PARTS)[part](setting):
                records[record["name"]] = {"part": part} | record
                save()
        except Exception as error:  # The other parts still count.
            traceback.print_exc()
            records[part] = {"part": part, "name": part, "status": "failed", "note": failure(error)}
            save()
        print(f"{part}: {time.monotonic() - start:.1f} s", file=sys.stderr, flush=True)

    _print(description, list(records.values()), json_path)
    return all(record["status"] == "ok" for record in records.values())


def _describe(setting: Setting, parts: Sequence[str]) -> Record:
    threaded = any(part != "all_to_all" for part in parts)
    links = [link.describe(setting.devices, setting.transport)] if threaded else []
    if "all_to_all" in parts:
        links.append("all_to_all runs as processes, over Gloo on the loopback")
    return describe("ep", setting.device, setting.dtype) | {
        "link": "; ".join(links),
        "transport": setting.transport if threaded else "collective",
        "ranks": setting.ranks,
        "tokens": setting.tokens,
        **{key: value for key, value in setting.shape._asdict().items() if key != "name"},
        "routings": [
            {"maxvio": maxvio, "reached": routing.maxvio, "sigma": routing.sigma}
            for maxvio, routing in setting.routings.items()
        ],
    }


def _summarise(records: list[Record]) -> dict[str, float]:
    good = [record for record in records if record["status"] == "ok" and "us" in record]
    layers: dict[str, dict[float, float]] = {}
    for record in good:
        if record["part"] == "layer":
            layers.setdefault(record["balance"], {})[record["maxvio"]] = record["us"]
    summary = {
        f"{balance}_most_over_least_skewed": times[max(times)] / times[min(times)]
        for balance, times in layers.items()
        if len(times) > 1
    }
    exact, auto, off = (layers.get(balance, {}) for balance in ("exact", "auto", "off"))
    if common := auto.keys() & exact.keys() & off.keys():
        ratios = (auto[maxvio] / min(exact[maxvio], off[maxvio]) for maxvio in common)
        summary["worst_auto_over_best"] = max(ratios)
    if shares := [record["share_of_copy"] for record in good if "share_of_copy" in record]:
        summary["least_share_of_copy"] = min(shares)
    if plans := [record["us"] for record in good if record["part"] == "plan"]:
        summary["slowest_plan_us"] = max(plans)
    return summary


def _print(description: Record, records: list[Record], json_path: Path) -> None:
    console = new_console(wide=True)
    columns = {key: column for key, column in _COLUMNS.items() if any(key in r for r in records)}
    headings = (Column(heading, justify="right") for heading, _ in columns.values())
    table = Table("", *headings, "check", box=box.SIMPLE_HEAD)
    notes = []
    for record in records:
        if "us" not in record:
            notes.append(f"{record['name']}: {_pairs(record, 'part', 'name')}")
            continue
        most_rows, mib = max(record.get("rows", [0])), record.get("memory_bytes", 0) / 2**20
        values = record | {"most_rows": most_rows, "mib": mib}
        texts = (
            form.format(**values) if key in record else "" for key, (_, form) in columns.items()
        )
        table.add_row(record["name"], *texts, record["status"])
    reached = ", ".join(f"{routing['reached']:.3g}" for routing in description["routings"])
    console.print(_pairs(description, "link", "routings"), f"maxvio reached: {reached}", sep="\n")
    console.print(table)
    remark = f"The slowest rank counts, and GB/s are reads plus writes; {description['link']}."
    console.print(
        remark, *notes, _pairs(_summarise(records)), plain(f"Wrote {json_path}"), sep="\n"
    )


def _pairs(values: Record, *left_out: str) -> str:
    return ", ".join(
        f"{key} {round(value, 3) if isinstance(value, float) else value}"
        for key, value in values.items()
        if key not in left_out
    )
