"""fp8 training quantises its weights once for each change, and its copies are never stale."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import evenmoe
from evenmoe._experts import fp8_copies
from support import assert_identical, moved, problem
from support.backward import assert_gradients_identical, leaves_of
from support.fp8 import FP8
from support.ranks import World, uses_pool

MATRICES = "gate_up", "down"


def trained(device, hidden=256, inner=144, **options):
    arguments = moved(problem(40, hidden, inner, **options), device)
    return arguments | leaves_of(arguments, ("x", *MATRICES)) | FP8


def started(arguments):
    """Runs the forward pass, and returns what runs the backward pass."""
    y, leaves = evenmoe.experts(**arguments), {n: arguments[n] for n in ("x", *MATRICES)}

    def finish():
        gradients = torch.autograd.grad(y, list(leaves.values()), y.detach())
        return dict(zip(leaves, gradients, strict=True)) | {"y": y.detach()}

    return finish


def step(arguments):
    return started(arguments)()


def without_copies(arguments):
    """Weights in new memory have none."""
    return step(arguments | {n: arguments[n].detach().clone().requires_grad_() for n in MATRICES})


def warmed_up(arguments):
    for _ in range(2):
        step(arguments)
    return arguments


def copies_of(weights):
    return [each for each in fp8_copies._kept.get(weights.untyped_storage(), {}).values() if each]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(256, 144), (136, 131)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_any_write_is_seen(device, dtype, sizes, transposed):
    arguments = warmed_up(trained(device, *sizes, dtype=dtype, transposed=transposed))
    writes = [
        lambda w: None,
        lambda w: w.mul_(1.25),
        lambda w: w[:, -1, -1].add_(4),
        lambda w: w[:, 3, 4:6].copy_(w[:, 3, 4:6].flip(1)),
        lambda w: w[:, 64:66].copy_(w[:, 64:66].flip(1)),
        lambda w: w[..., ::2].neg_(),
        lambda w: w.copy_(w.flip(0)),
    ]
    for write in writes:
        for name in MATRICES:
            write(arguments[name].data)  # No version counter sees this.
        assert_gradients_identical(step(arguments), without_copies(arguments))
    assert all(len(copies_of(arguments[name])) == 1 for name in MATRICES)


@pytest.mark.parametrize("transposed", [False, True])
def test_only_a_block_that_changed_is_quantised_again(device, transposed):
    arguments = warmed_up(trained(device, transposed=transposed))
    (copies,) = copies_of(weights := arguments["gate_up"])
    for copy in (copies.forward, copies.backward):
        copy.data.view(torch.uint8).zero_()
    weights.data.view(torch.int16)[2, 130, 5] ^= 1
    step(arguments)
    expected = torch.zeros_like(weights, dtype=torch.uint8)
    block = 2, slice(128, 256), slice(128)
    expected[block] = evenmoe.quantize(weights, "fp8_block").data.view(torch.uint8)[block]
    for copy in (copies.forward, copies.backward):
        assert torch.equal(copy.data.view(torch.uint8), expected)


def test_layers_may_take_turns_in_one_memory(device):
    """As when weights are offloaded, or gathered into one buffer."""
    arguments = warmed_up(trained(device))
    layers = [{name: torch.randn_like(arguments[name]) / 16 for name in MATRICES} for _ in "ab"]

    def load(layer):
        for name in MATRICES:
            arguments[name].data.copy_(layer[name])

    passes = []
    for layer in layers:
        load(layer)
        passes.append(started(arguments))
    for layer, finish in zip(layers, passes, strict=True):
        load(layer)
        assert_gradients_identical(finish(), without_copies(arguments))


def test_training_may_follow_inference(device):
    arguments = trained(device)
    with torch.inference_mode():
        first, second = (evenmoe.experts(**arguments) for _ in range(2))
    assert_identical(second, first)
    assert copies_of(arguments["down"])[0].backward is None
    assert_gradients_identical(step(arguments), without_copies(arguments))


def test_both_matrices_may_lie_in_a_flat_buffer(device):
    arguments = trained(device)
    flat = torch.cat([arguments[name].detach().flatten() for name in MATRICES])
    parts = flat.split([arguments[name].numel() for name in MATRICES])
    for name, part in zip(MATRICES, parts, strict=True):
        arguments[name].data = part.view_as(arguments[name])
    warmed_up(arguments)
    flat.mul_(0.75)
    assert_gradients_identical(step(arguments), without_copies(arguments))
    assert len(copies_of(flat)) == 2


def test_copies_go_with_the_weights(device):
    arguments = trained(device)
    step(arguments)
    assert not copies_of(arguments["down"])
    step(arguments)
    freed, dropped = (weakref.ref(*copies_of(arguments[name])) for name in MATRICES)
    arguments["gate_up"].untyped_storage().resize_(0)  # As FSDP does, before the next layer runs.
    step(trained(device))
    assert freed() is None
    assert dropped() is not None
    arguments.clear()
    gc.collect()
    assert dropped() is None


def test_views_that_overlap_do_not_pile_up(device):
    arguments = trained(device)
    count, stack = len(arguments["down"]), arguments["down"].detach().repeat(2, 1, 1)
    for first in range(count):
        warmed_up(arguments | {"down": stack[first : first + count].requires_grad_()})
        assert 1 <= len(copies_of(stack)) <= 2


def trained_under_fsdp(rank, reshards, keeps):
    """Each step's gradients, and how many matrices have copies afterwards."""
    torch.manual_seed(0)
    fp8_copies._kept.clear()
    model = nn.Sequential(*(evenmoe.MoE(32, 16, 4, 2, **FP8) for _ in range(4)))
    mesh = DeviceMesh.from_group(rank.group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshards)
    optimizer, gradients = torch.optim.SGD(model.parameters(), lr=100), []
    with mock.patch.object(fp8_copies, "_may_keep", return_value=keeps):
        for microbatches in torch.randn(3, 2, rank.size, 20, 32):
            for x in microbatches[:, rank.index]:
                (x + model(x)).square().mean().backward()
            gradients += [each.grad.to_local().clone() for each in model.parameters()]
            optimizer.step()
            optimizer.zero_grad()
    return gradients, sum(any(views.values()) for views in fp8_copies._kept.values())


@uses_pool
@pytest.mark.parametrize(("reshards", "matrices"), [(True, 0), (False, 8)])
def test_fsdp_keeps_copies_only_of_weights_that_stay_gathered(reshards, matrices):
    world = World("processes", torch.device("cpu"), 2)
    (got, kept), (expected, _) = (
        world.run(trained_under_fsdp, reshards, k)[0] for k in (True, False)
    )
    assert kept == matrices
    for pair in zip(got, expected, strict=True):
        assert pair[0].any()
        assert_identical(*pair)


def test_a_graph_sees_writes_and_outlives_the_copies(gpu):
    arguments = warmed_up(trained(gpu))
    # The leaves above belong to the default stream.
    arguments |= leaves_of(arguments, ("x", *MATRICES))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(arguments)
    fp8_copies._kept.clear()
    torch.cuda.empty_cache()
    arguments["down"].data.mul_(0.75)
    graph.replay()
    expected = without_copies(arguments | leaves_of(arguments, ["x"]))
    assert_gradients_identical(results, expected)
