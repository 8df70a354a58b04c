"""MoE(group=) and MoE(buffer=)."""

import copy
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from evenmoe import MoE
from evenmoe._checkpoint import families
from support import GPT_OSS, assert_close, assert_identical
from support.ep import (
    HostBarrier,
    captured,
    each_device,
    layer_reference,
    on_cpu,
    opened,
    replay,
    timeout_on,
    worlds,
)
from support.ep_reference import Setup
from support.models import block_output, each_family, tiny_model
from support.ranks import ACROSS_GPUS

OPTIONS = {"activation": GPT_OSS, "bias": True, "shared_intermediate_size": 16, "score_bias": True}


def whole_layer(world, inner=24, **options):
    layer = MoE(32, inner, 2 * world.size, 2, **options)
    for bias in (layer.down_bias, layer.score_bias):
        if bias is not None:
            bias.detach().normal_(std=0.3)
    return layer


def split_layer(rank, state, **options):
    """This rank's part of the layer whose state this is."""
    if "buffer" not in options:
        options = {"group": rank.group, "max_tokens": 40, "balance": "exact"} | options
        options["timeout"] = timeout_on(rank.device)
    experts, hidden, inner = state["down"].shape
    layer = MoE(hidden, inner, experts, 2, **options)
    own = {name: state[name][layer.local_experts] for name in families.PER_EXPERT if name in state}
    layer.load_state_dict(state | own)
    return layer.to(rank.device)


def batches(world, hidden=32):
    return [torch.randn((4, 0, 1, 3)[rank % 4], 10, hidden) for rank in range(world.size)]


def buffer_of(layer, x):
    return layer._buffer._buffer_for(x)


def forward(rank, state, inputs, balance):
    layer = split_layer(rank, state, **OPTIONS, balance=balance)
    assert layer.local_experts == range(2 * rank.index, 2 * rank.index + 2)
    assert f"E={2 * rank.size} (range(" in repr(layer)
    return on_cpu(layer(inputs[rank.index].to(rank.device)))


@worlds((1, 2, 8, (2, 5, 7)), (3,), (2, *ACROSS_GPUS), (1, 8))
@pytest.mark.parametrize("balance", ["exact", "auto"])
def test_a_split_layer_equals_the_whole(world, balance):
    whole, inputs = whole_layer(world, **OPTIONS), batches(world)
    for x, y in zip(inputs, world.run(forward, whole.state_dict(), inputs, balance), strict=True):
        assert_close(y, whole(x))


def copied_experts(rank):
    x = torch.zeros(1, 8, device=rank.device)
    ids = torch.zeros(400, 1, dtype=torch.int32, device=rank.device)  # All pick rank 0's expert.
    options = {"group": rank.group, "max_tokens": 4096, "timeout": timeout_on(rank.device)}
    layers = [MoE(8, 8, 2, 1, **options, copy_cost=cost, device=rank.device) for cost in (0, None)]
    return [int((buffer_of(layer, x).plan(ids).experts_to_copy >= 0).sum()) for layer in layers]


@worlds((), (2,), (), (2,))
def test_the_copy_cost_decides_what_auto_copies(world):
    assert world.run(copied_experts) == [[1, 0], [1, 0]]


def forward_on_own_buffer(rank, state, inputs):
    with opened(rank, Setup(S=40, H=32, dtype=torch.float32)) as buffer:
        layer = copy.deepcopy(split_layer(rank, state, buffer=buffer))
        return on_cpu(layer(inputs[rank.index].to(rank.device)))


@each_device
def test_a_layer_takes_a_buffer(world):
    whole, inputs = whole_layer(world), batches(world)
    results = world.run(forward_on_own_buffer, whole.state_dict(), inputs)
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, whole(x))


def share(rank, states, inputs):
    x = inputs[rank.index].to(rank.device)
    layers = [split_layer(rank, state) for state in states]
    layers += [copy.deepcopy(layers[0]), split_layer(rank, states[0], max_tokens=50)]
    results = on_cpu([layer(x) for layer in layers])
    first, *others = (weakref.ref(buffer_of(layer, x)) for layer in layers)
    assert [other() is first() for other in others] == [True, True, False]

    # As if rank 0 had collected the old layers, and the others not yet.
    del layers[rank.index > 0 :]
    assert (first() is None) == (rank.index == 0)
    return [*results, on_cpu(split_layer(rank, states[0])(x))]


@worlds((3,), (2,), (2, *ACROSS_GPUS), (4,))
def test_layers_of_one_shape_share_a_buffer_that_goes_with_them(world):
    wholes, inputs = [whole_layer(world, inner) for inner in (8, 72)], batches(world)
    results = world.run(share, [whole.state_dict() for whole in wholes], inputs)
    for x, outputs in zip(inputs, results, strict=True):
        for y, index in zip(outputs, (0, 1, 0, 0, 0), strict=True):
            assert_close(y, wholes[index](x))


def move(rank, state, inputs):
    layer, x = split_layer(rank, state).cpu(), inputs[rank.index]
    first = layer(x)
    old = weakref.ref(buffer_of(layer, x))
    layer, x = layer.to(rank.device), x.to(rank.device)
    assert_close(layer(x), first)
    with torch.autocast(rank.device.type, torch.float16):
        under_autocast = layer(x)
    layer, x = layer.half(), x.half()
    assert old() is None
    assert_identical(layer(x), under_autocast)
    weights, ids = layer.route(x)
    return on_cpu([under_autocast.flatten(0, 1), weights, ids, buffer_of(layer, x).plan(ids)])


@worlds((), (3,), (), (3,))
def test_the_buffer_follows_the_layer(world):
    whole, inputs = whole_layer(world), batches(world)
    results = world.run(move, whole.state_dict(), inputs)
    parameters = {"gate_up": whole.gate_up.half(), "down": whole.down.half()}
    for x, (y, weights, ids, plan) in zip(inputs, results, strict=True):
        arguments = {"x": x.flatten(0, 1).half(), "ids": ids, "weights": weights} | parameters
        assert_close(y, layer_reference(arguments, plan))


def seeded_alike(rank):
    torch.manual_seed(0)
    layer = MoE(8, 8, 4, 2, shared_intermediate_size=8, group=rank.group, max_tokens=4)
    return {n: getattr(p, "to_local", p.detach)() for n, p in layer.named_parameters()}


@worlds((2,))
def test_ranks_seeded_alike_differ_only_in_their_experts(world):
    first, second = world.run(seeded_alike)
    assert {name for name in first if not first[name].equal(second[name])} == {"gate_up", "down"}


def compiled_forward(rank, state, inputs):
    torch.compiler.reset()
    layer = split_layer(rank, state, **OPTIONS)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    return on_cpu([compiled(x.to(rank.device)) for x in inputs])  # The first makes the buffer.


@worlds((1,), gpu_threads=(1,))
def test_a_split_layer_compiles(world):
    whole, inputs = whole_layer(world, **OPTIONS), [torch.randn(count, 32) for count in (5, 12)]
    (results,) = world.run(compiled_forward, whole.state_dict(), inputs)
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, whole(x))


def replayed_forward(rank, state, inputs, host_barrier):
    layer, new = split_layer(rank, state).requires_grad_(False), inputs[rank.index].to(rank.device)
    x = torch.ones_like(new)
    layer(x)
    graph, y = captured(rank, host_barrier, lambda: layer(x))
    x.copy_(new)
    replay(rank, host_barrier, graph)
    return on_cpu(y)


@worlds(gpu_threads=(4,))
@pytest.mark.usefixtures("_no_collection")
def test_a_split_layer_replays(world):
    whole, inputs = whole_layer(world), batches(world)
    results = world.run(replayed_forward, whole.state_dict(), inputs, HostBarrier(world))
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, whole(x))


def load(rank, folders, inputs):
    layer = MoE.from_pretrained(
        folders[rank.index],
        1,
        group=rank.group,
        max_tokens=40,
        timeout=timeout_on(rank.device),
        device=rank.device,
    )
    return on_cpu([layer.down, layer(inputs[rank.index].to(rank.device))])


@worlds(cpu_threads=(4,))
@each_family
@pytest.mark.parametrize("stacked", [False, True], ids=["original", "stacked"])
def test_ranks_load_their_parts_of_a_checkpoint(world, family, stacked, tmp_path):
    model, inputs = tiny_model(family), batches(world, hidden=64)
    model.save_pretrained(tmp_path, save_original_format=not stacked)
    held, results = zip(*world.run(load, [tmp_path] * 4, inputs), strict=True)
    assert_identical(torch.cat(held), MoE.from_pretrained(tmp_path, 1).down)
    assert_close(torch.cat(results), block_output(model, torch.cat(inputs)))


@worlds(cpu_threads=(2,))
def test_a_rank_needs_no_other_ranks_experts(world, tmp_path):
    model, inputs = tiny_model("olmoe"), batches(world, hidden=64)
    folders = [tmp_path / "0", tmp_path / "1"]
    for rank, folder in enumerate(folders):
        model.save_pretrained(folder)
        tensors = load_file(folder / "model.safetensors")
        others = [f".experts.{expert}." for expert in range(8) if expert // 4 != rank]
        own = {name: tensors[name] for name in tensors if not any(part in name for part in others)}
        assert len(tensors) - len(own) == 2 * 4 * 3  # Layers, experts, projections.
        save_file(own, folder / "own")
        index = {"weight_map": {name: "own" if name in own else "absent" for name in tensors}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    _, results = zip(*world.run(load, folders, inputs), strict=True)
    assert_close(torch.cat(results), block_output(model, torch.cat(inputs)))


def misuse(rank):
    joined = {"group": rank.group, "max_tokens": 4, "device": rank.device}
    with opened(rank, Setup(H=8)) as buffer:
        for experts, options, message in [
            (6, {"group": rank.group}, "max_tokens to be given together with group"),
            (6, {"max_tokens": 4}, "group to be given together with max_tokens"),
            (6, joined | {"max_tokens": 0}, "max_tokens to be at least 1, got 0"),
            (6, joined | {"balance": "even"}, "balance to be one of exact, auto, off, got 'even'"),
            (6, joined | {"timeout": 0}, "timeout to be positive"),
            (4, joined, "num_experts to be a multiple of the group's 3 ranks, got 4"),
            (6, joined | {"buffer": buffer}, "group and max_tokens to be left out"),
            (3, {"buffer": buffer}, "buffer to have H=8, K=2 and E=3 like the layer, got .*E=6"),
        ]:
            with pytest.raises(ValueError, match=f"MoE: expected {message}"):
                MoE(8, 8, experts, 2, **options)
    with pytest.raises(ValueError, match="number of tokens in x to be from 0 to 4, got 5"):
        MoE(8, 8, 6, 2, **joined)(torch.ones(5, 8, device=rank.device))


@worlds((), (3,), (), (3,))
def test_errors(world):
    world.run(misuse)
