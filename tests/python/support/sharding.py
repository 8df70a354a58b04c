"""A small model that the fixture `four` shards in several ways, and wraps as trainers do."""

import functools
from collections import OrderedDict

from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from evenmoe import MoE
from support.ranks import TIMEOUT

RANKS, TOKENS, WIDTH = 4, 6, 32


@functools.cache
def mesh_of(device_type, *names):
    return init_device_mesh(device_type, (2, 2) if len(names) == 2 else (4,), mesh_dim_names=names)


def grid(rank):
    return mesh_of(rank.device.type, "dp", "ep")


LAYOUTS = {
    "world": lambda rank: rank.group,
    "flat-mesh": lambda rank: mesh_of(rank.device.type, "all"),
    "mesh": grid,
    "mesh-ep-first": lambda rank: mesh_of(rank.device.type, "ep", "dp"),
    "submesh": lambda rank: grid(rank)["ep"],
    "subgroup": lambda rank: grid(rank).get_group("dp"),
}


class Block(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.moe = MoE(WIDTH, 16, 4, 2, bias=True, shared_intermediate_size=8, **options)

    def forward(self, x):
        return x + self.moe(self.linear(x))


def new_model(group=None, **options):
    if group is not None:
        options |= {"group": group, "max_tokens": TOKENS, "balance": "exact", "timeout": TIMEOUT}
    return nn.Sequential(OrderedDict(first=Block(**options), second=Block(**options)))


def sharded_model(rank, layout, state):
    model = new_model(LAYOUTS[layout](rank))
    model.load_state_dict(state)
    return model


def ddp(rank, model, **options):
    return DistributedDataParallel(model.to(rank.device), **options)


def fsdp(rank, model, mesh=None, **options):
    mesh = mesh or mesh_of(rank.device.type, "all")
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp_across(rank, model, **options):
    """Each layer first, over the axis that crosses its experts' one."""
    for block in model:
        fully_shard(block.moe, mesh=grid(rank)["dp"], **options)
    return fsdp(rank, model, **options)


WRAPPERS = {
    "ddp": ddp,
    "ddp-views": functools.partial(ddp, gradient_as_bucket_view=True, find_unused_parameters=True),
    "ddp-mesh": lambda rank, model: ddp(rank, model, device_mesh=grid(rank)._flatten()),
    "fsdp": fsdp,
    "hsdp": lambda rank, model, **options: fsdp(rank, model, grid(rank), **options),
    "fsdp-across": fsdp_across,
}


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).to("cpu", copy=True)


def parameters_of(model):
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def gradients_of(model):
    return {n: whole(p.grad) for n, p in model.named_parameters() if p.grad is not None}


def own_batch(rank, batch):
    return batch[distributed.get_rank()].to(rank.device)
