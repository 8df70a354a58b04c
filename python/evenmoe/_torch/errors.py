"""The exceptions that Python has no type for."""

from evenmoe import _core


class InapplicableError(RuntimeError):
    """A forced kernel cannot run these tensors, or on this device."""


class PeerTimeoutError(RuntimeError):
    """Another rank did not arrive in time, or has gone."""


_core.raise_as(InapplicableError, PeerTimeoutError)
