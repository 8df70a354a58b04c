"""How a plug-in declines, always while the engine starts."""

from evenmoe._torch.library import error_message


def refusal(switch: str, subject: str, rule: str, got: object) -> ValueError:
    message = error_message(f"{switch}=1", subject, rule, got)
    return ValueError(f"{message}. Unset {switch} to use the engine's own kernels")


def require(switch: str, holds: object, subject: str, rule: str, got: object) -> None:
    if not holds:
        raise refusal(switch, subject, rule, got)


def check_release(switch: str, engine: str, version: str, tested: str) -> None:
    """The interfaces that the plug-ins use change between minor releases."""
    require(switch, version.startswith(f"{tested}."), engine, f"be of release {tested}", version)
