"""The plug-in for SGLang, which ``EVENMOE_SGLANG=1`` turns on. SGLang imports it by itself."""

from evenmoe._serving import check_release

__all__: list[str] = []


def register() -> None:
    """Makes every MoE layer that SGLang builds in this process run on evenmoe."""
    try:
        import sglang

        check_release("EVENMOE_SGLANG", "SGLang", sglang.__version__, "1.0")
        from evenmoe.sglang import _hooks

        _hooks.register()
    except Exception as error:
        raise StartupError(error) from error


class StartupError(BaseException):
    """SGLang logs any ``Exception`` of a plug-in, and then starts without it."""
