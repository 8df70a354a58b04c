"""The command line. A command is a module with ``add_arguments`` and ``main``."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

from evenmoe import _core, _threads
from evenmoe._cli import bench, info, plan, run
from evenmoe._plan.table import plain

_COMMANDS = {"run": run, "bench": bench, "plan": plan, "info": info}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(plain(message))  # It may quote file names that the shell expanded.


def main(argv: Sequence[str] | None = None) -> int:
    _threads.widen_queues()  # Parsing --device starts CUDA.
    parser = _Parser(prog="evenmoe", description="The Mixture-of-Experts layer.")
    parser.add_argument("--version", action="version", version=f"evenmoe {_core.version}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    try:
        with torch.no_grad():
            return int(_COMMANDS[arguments.command].main(arguments))
    except (
        ValueError,
        TypeError,
        OSError,
        _core.InapplicableError,
        _core.PeerTimeoutError,
        torch.OutOfMemoryError,
    ) as error:
        print(f"evenmoe {arguments.command}: {plain(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
