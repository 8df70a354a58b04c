"""The MoE module and its parts."""
