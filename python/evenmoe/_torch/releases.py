"""Declining a release of a trainer that its adapter has not been tested with."""

from evenmoe._torch.library import error_message


def require_release(adapter: str, host: str, version: str, tested: str) -> None:
    """An adapter calls this before its other imports, which another release may lack."""
    if not version.startswith(f"{tested}."):
        rule = f"be release {tested}, the only one that is tested"
        raise ImportError(error_message(adapter, host, rule, version))
