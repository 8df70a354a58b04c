"""Importing this module makes ``model.set_experts_implementation("evenmoe")`` work."""

from evenmoe import _transformers, _transformers_loading
from evenmoe._plan.record import record_routing
from evenmoe._transformers import fused_activation
from evenmoe._transformers_loading import from_pretrained
from evenmoe._transformers_parallel import parallelize

__all__ = ["from_pretrained", "fused_activation", "parallelize", "record_routing"]

_transformers.register()
_transformers_loading.register()
