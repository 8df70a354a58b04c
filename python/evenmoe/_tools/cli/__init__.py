"""The command line. A command is a module with ``add_arguments`` and ``main``."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

import evenmoe
from evenmoe._tools.cli import bench, info, options, plan, run
from evenmoe._tools.output import plain

_COMMANDS = {"run": run, "bench": bench, "plan": plan, "info": info}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **named: Any) -> None:
        super().__init__(allow_abbrev=False, **named)  # A new flag could break an abbreviation.

    def error(self, message: str) -> NoReturn:
        super().error(plain(message))  # It may quote file names that the shell expanded.


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 for a wrong result, 2 for an error, or the shell's status for a signal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the encoding.
    try:
        try:
            return _run(_parse(argv))
        finally:
            print(end="", flush=True)  # Unlike sys.stdout.flush(), this allows for no stdout.
    except OSError as error:
        # Or Python would try to write the rest as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        print(f"evenmoe: cannot write the output: {error.strerror}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    options.widen_queues()
    return _parser().parse_args(argv)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="evenmoe", description="The Mixture-of-Experts layer.")
    parser.add_argument("--version", action="version", version=f"evenmoe {evenmoe.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    return parser


def _run(arguments: argparse.Namespace) -> int:
    try:
        with torch.no_grad():
            return int(_COMMANDS[arguments.command].main(arguments))
    except BrokenPipeError:
        raise
    except SystemExit as error:
        # rich answers a closed pipe with status 1, which here means a wrong result.
        if isinstance(error.__context__, BrokenPipeError):
            raise BrokenPipeError from None
        raise
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError) as error:
        print(f"evenmoe {arguments.command}: {plain(_explain(error))}", file=sys.stderr)
        return 2


def _explain(error: Exception) -> str:
    # PyTorch raises OutOfMemoryError only for a GPU.
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "out of memory on the host: try fewer tokens or a smaller shape"
    return str(error).strip()
