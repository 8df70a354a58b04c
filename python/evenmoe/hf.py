"""Importing this module makes ``model.set_experts_implementation("evenmoe")`` work."""

from evenmoe import _transformers
from evenmoe._plan.record import record_routing
from evenmoe._transformers import fused_activation
from evenmoe._transformers_parallel import parallelize

__all__ = ["fused_activation", "parallelize", "record_routing"]

_transformers.register()
