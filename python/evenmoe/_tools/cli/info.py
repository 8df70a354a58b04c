"""Show the build, the devices and their kernels."""

import argparse

import torch
from rich.table import Table

import evenmoe
from evenmoe._tools.output import new_console
from evenmoe._torch import devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def main(arguments: argparse.Namespace) -> int:
    console = new_console()
    console.print(f"evenmoe {evenmoe.__version__} ({devices.build()}), torch {torch.__version__}")
    table = Table("device", "name", "processors", "kernels")
    for device in devices.available():
        info = devices.info(device)
        name, processors = info.name, f"{info.processors} threads, {torch.get_num_threads()} used"
        if device.type == "cuda":
            name, processors = f"{name} (sm_{info.compute_capability})", f"{info.processors} SMs"
        table.add_row(str(device), name, processors, "\n".join(devices.experts_kernels(device)))
    console.print(table)
    if reason := devices.why_no_gpu():
        console.print(f"No GPU is listed: {reason}.")
    return 0
