"""A rank's experts as its shard of a DTensor, which is how checkpoints learn what it holds."""

from typing import Any

import torch
from torch import Tensor

from evenmoe._library import complaint


def is_process_group(group: Any) -> bool:
    return torch.distributed.is_available() and isinstance(group, torch.distributed.ProcessGroup)


def as_shard(local: Tensor, group: Any) -> Tensor:
    """Shares the memory of ``local``, and waits for no peer."""
    # Importing these takes a second, which only distributed checkpoints should pay.
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = DeviceMesh.from_group(group, "cuda" if local.is_cuda else "cpu")
    return DTensor.from_local(local.detach(), mesh, [Shard(0)], run_check=False)


def own_shard(name: str, value: Any, group: Any) -> Any:
    """Undoes ``as_shard``. What is no DTensor is left as it is."""
    if not hasattr(value, "device_mesh"):
        return value
    got = value.device_mesh.mesh.tolist()
    ranks = torch.distributed.get_process_group_ranks(group)
    if got != ranks or not value.placements[0].is_shard(0):
        rule = f"be sharded on dim 0 over ranks {ranks}"
        found = f"{list(value.placements)} over {got}"
        raise ValueError(complaint("load_state_dict", name, rule, found))
    return value.to_local()
