"""Split layers with torch.distributed: checkpoints, DistributedDataParallel and FSDP2."""

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel

import evenmoe
from backward_support import assert_gradients_close, assert_gradients_identical
from ep_backward_support import Stack, gradients_of, is_expert, split_stack
from ep_support import CPU, worlds
from ranks import World


def save(rank, state, folder):
    model = split_stack(rank, state)
    sharded = model.state_dict()
    assert all(isinstance(sharded[name], DTensor) == is_expert(name) for name in state)
    assert all(sharded[name].shape == state[name].shape for name in state)
    moment = model[0].as_shard(2 * model[0].down)
    checkpoint.save(sharded | {"moment": moment}, checkpoint_id=folder, process_group=rank.group)


def restore(model, folder, **options):
    state, moment = model.state_dict(), torch.zeros_like(model[0].down)
    extra = {"moment": model[0].as_shard(moment)}
    checkpoint.load(state | extra, checkpoint_id=folder, **options)
    return state, moment


def load(rank, folder):
    model = split_stack(rank)
    state, moment = restore(split_stack(rank), folder, process_group=rank.group)
    model.load_state_dict(state)
    assert isinstance(state["0.down"], DTensor)
    assert moment.equal(2 * model[0].down)
    return dict(model.named_parameters())


def joined(by_rank):
    first, *others = by_rank
    assert all(own[n].equal(first[n]) for own in others for n in first if not is_expert(n))
    return {n: torch.cat([own[n] for own in by_rank]) if is_expert(n) else first[n] for n in first}


@worlds((2,))
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_loads_on_other_ranks_and_on_one_device(world, tmp_path):
    state = Stack().state_dict()
    world.run(save, state, tmp_path)
    assert_gradients_identical(joined(World("processes", CPU, 3).run(load, tmp_path)), state)
    whole, moment = restore(Stack(), tmp_path, no_dist=True)
    assert_gradients_identical(whole, state)
    assert moment.equal(2 * state["0.down"])


def train(rank, state, batch, wrapper, bare):
    stack = split_stack(rank, state)
    model = wrapped = stack[0] if bare else stack
    evenmoe.exclude_experts(model, rank.group)
    experts = evenmoe.exclude_experts(model, rank.group)  # Which must not divide twice.
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(model, process_group=rank.group)
    else:
        mesh = DeviceMesh.from_group(rank.group, "cpu")
        for module in [model] if bare else [*model, model]:
            fully_shard(module, mesh=mesh, ignored_params=experts)
    for _ in range(2):
        wrapped(batch[rank.index]).square().mean().backward()
    dense = [parameter for parameter in model.parameters() if parameter not in experts]
    torch.optim.SGD([{"params": dense}, {"params": list(experts)}], foreach=True).step()
    got = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert all(isinstance(got[n], DTensor) == (wrapper == "fsdp" and not is_expert(n)) for n in got)
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in got.items()}


@worlds((2,))
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("bare", [False, True], ids=["stack", "layer"])
def test_data_parallel_gradients_are_those_of_the_global_mean(world, wrapper, bare):
    whole, batch = Stack(), torch.randn(2, 20, 32)
    got = joined(world.run(train, whole.state_dict(), batch, wrapper, bare))
    model = whole[0] if bare else whole
    (2 * model(batch).square().mean()).backward()
    assert_gradients_close(got, gradients_of(model), torch.float32)


def misuse(rank):
    layer = split_stack(rank)[0]
    with pytest.raises(ValueError, match="model to be split over the group's 8 ranks, got 2"):
        evenmoe.exclude_experts(layer)
    with pytest.raises(ValueError, match=r"tensor to have shape \[m=3, ...\], got \[6\]"):
        layer.as_shard(torch.zeros(6))
    state = layer.state_dict()
    mesh = state["down"].device_mesh
    state["down"] = DTensor.from_local(layer.down.detach(), mesh, [Replicate()])
    with pytest.raises(ValueError, match=r"down to be sharded on dim 0 over ranks \[0, 1\], got"):
        layer.load_state_dict(state)


@worlds((2,))
def test_errors(world):
    world.run(misuse)
