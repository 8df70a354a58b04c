"""The plug-in for vLLM, which ``EVENMOE_VLLM=1`` turns on. vLLM imports it by itself."""

from evenmoe._serving import check_release

__all__: list[str] = []


def register() -> None:
    """Makes every MoE layer that vLLM builds in this process run on evenmoe."""
    import vllm

    check_release("EVENMOE_VLLM", "vLLM", vllm.__version__, "0.36")
    from evenmoe.vllm import _layer

    _layer.register()
