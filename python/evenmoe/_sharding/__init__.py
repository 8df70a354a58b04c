"""Experts that are split across ranks, as PyTorch's own tools see them.

Across a process group a split parameter is a DTensor of all E experts, so that optimizers,
checkpoints and copies learn from the tensor itself what a rank holds. Importing DTensor takes a
second, so this package does it only when a module is split.
"""

from evenmoe._sharding.arguments import own_weights
from evenmoe._sharding.clip import clip_grad_norm_
from evenmoe._sharding.local import gathered, is_dtensor, own_experts
from evenmoe._sharding.modules import Sharding, group_of, sharding_of

__all__ = [
    "Sharding",
    "clip_grad_norm_",
    "gathered",
    "group_of",
    "is_dtensor",
    "own_experts",
    "own_weights",
    "sharding_of",
]
