"""An error on one rank ends its peers' call too. They are told once, however often it is caught."""

from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


def mark_reported(error: _Error) -> _Error:
    """Marks it as the core does: the peers have been told, or it cost them no call."""
    vars(error)["_reported"] = True
    return error


def mark_remote(error: _Error) -> _Error:
    """Marks one that only passes on another rank's."""
    vars(error)["_remote"] = True
    return mark_reported(error)


def is_reported(error: BaseException) -> bool:
    # Activation checkpointing ends a recomputation with that one, and then goes on.
    return "_reported" in vars(error) or type(error).__name__ == "_StopRecomputationError"


def is_remote(error: BaseException) -> bool:
    return "_remote" in vars(error)


def describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    return text[:1000].encode(errors="replace").decode()
