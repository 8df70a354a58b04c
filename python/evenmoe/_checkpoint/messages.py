"""The words of errors about checkpoints."""

import reprlib

from evenmoe._torch.library import error_message

LOADING = "MoE.from_pretrained"

_brief = reprlib.Repr()
_brief.maxstring = 300


def load_error(argument: str, expected: str, got: object) -> str:
    return error_message(LOADING, argument, expected, got)


def shown(value: object) -> str:
    """For what came from outside: short, and with control characters spelt out."""
    return _brief.repr(value)
