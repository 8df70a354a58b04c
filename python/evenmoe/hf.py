"""Importing this module makes ``model.set_experts_implementation("evenmoe")`` work."""

from evenmoe import _transformers
from evenmoe._transformers import fused_activation
from evenmoe._transformers_parallel import parallelize

__all__ = ["fused_activation", "parallelize"]

_transformers.register()
