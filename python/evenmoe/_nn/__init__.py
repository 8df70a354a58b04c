"""The MoE module. Hosts and tools may use these parts of it."""

from evenmoe._nn.activation import activate
from evenmoe._nn.packed import PackedModule, sparing

__all__ = ["PackedModule", "activate", "sparing"]
