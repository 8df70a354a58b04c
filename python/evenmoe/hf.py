"""Importing this module makes ``model.set_experts_implementation("evenmoe")`` work."""

from evenmoe import _transformers
from evenmoe._transformers import fused_activation

__all__ = ["fused_activation"]

_transformers.register()
