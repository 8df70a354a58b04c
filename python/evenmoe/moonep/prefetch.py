"""MoonEP's helpers for shaping scales: those of ``evenmoe.ep.prefetch``."""

from evenmoe.ep.prefetch import prefetch_retile_nbytes, retile_for_prefetch

__all__ = ["prefetch_retile_nbytes", "retile_for_prefetch"]
