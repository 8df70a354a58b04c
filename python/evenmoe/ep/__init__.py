"""Expert parallelism that keeps every rank equally loaded, with MoonEP's August 2026 interface."""

from evenmoe.ep import buffer, prefetch
from evenmoe.ep._buffer import Buffer
from evenmoe.ep._memory import create_expert_range
from evenmoe.ep._plan import MoonEPCommPlan

__all__ = ["Buffer", "MoonEPCommPlan", "buffer", "create_expert_range", "prefetch"]
