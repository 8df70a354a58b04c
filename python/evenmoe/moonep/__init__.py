"""MoonEP's interface as of September 2026: ``import evenmoe.moonep as moonep``."""

from evenmoe._torch import publish as _publish
from evenmoe.ep import MoonEPCommPlan
from evenmoe.moonep import buffer, prefetch
from evenmoe.moonep._buffer import Buffer

__all__ = ["Buffer", "MoonEPCommPlan", "buffer", "prefetch"]

_publish.publish_classes(__name__)
