"""Experts that are sharded across ranks, as PyTorch's own tools see them.

Across a process group a sharded parameter is a DTensor of all E experts, so that optimizers,
checkpoints and copies learn from the tensor itself what a rank holds. Importing DTensor takes a
second, so the modules that need it are imported only when something is sharded.

Hosts and tools may use the names below, and nothing else of this package.
"""

from evenmoe._sharding.adapters import own_part
from evenmoe._sharding.arguments import own_weights
from evenmoe._sharding.buffers import LayerBuffers, Settings, check_buffer_settings, rank_in
from evenmoe._sharding.clip import clip_grad_norm_
from evenmoe._sharding.local import gathered, group_of, is_dtensor, is_sharded, own_experts
from evenmoe._sharding.modules import is_sharded_by_host, sharding_of
from evenmoe._sharding.planner import DryRun, draw_ids, dry_run
from evenmoe._sharding.setup import (
    accept_host_sharding,
    ignore_buffers_in_ddp,
    on_sharding,
    shard_experts,
)
from evenmoe._sharding.state import shard_like, shard_optimizer_state

__all__ = [
    "DryRun",
    "LayerBuffers",
    "Settings",
    "accept_host_sharding",
    "check_buffer_settings",
    "clip_grad_norm_",
    "draw_ids",
    "dry_run",
    "gathered",
    "group_of",
    "ignore_buffers_in_ddp",
    "is_dtensor",
    "is_sharded",
    "is_sharded_by_host",
    "on_sharding",
    "own_experts",
    "own_part",
    "own_weights",
    "rank_in",
    "shard_experts",
    "shard_like",
    "shard_optimizer_state",
    "sharding_of",
]
