"""A sharded model's state: checkpoints, state dicts, copies, and writes to its parameters."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor
from torch.optim import swa_utils

import evenmoe
from support import assert_close, assert_identical
from support.backward import assert_gradients_close, assert_gradients_identical
from support.sharding import (
    LAYOUTS,
    RANKS,
    TOKENS,
    WIDTH,
    WRAPPERS,
    new_model,
    own_batch,
    parameters_of,
    sharded_model,
    whole,
)

FULL = StateDictOptions(full_state_dict=True, cpu_offload=True)
FROM_RANK_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def set_up(rank, layout, wrapper, state=None):
    model = (
        new_model(LAYOUTS[layout](rank)) if state is None else sharded_model(rank, layout, state)
    )
    wrapped = WRAPPERS[wrapper](rank, model)
    return model, wrapped, adam(model)


def both(model, optimizer, **options):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer, **options), strict=True))


def put(model, optimizer, state, **options):
    set_model_state_dict(model, state["model"], **options)
    set_optimizer_state_dict(model, optimizer, state["optim"], **options)


def step_and_save(rank, setting, state, batch, folder):
    _, wrapped, optimizer = set_up(rank, *setting, state)
    step(wrapped, optimizer, own_batch(rank, batch))
    checkpoint.save(both(wrapped, optimizer), checkpoint_id=folder)
    return both(wrapped, optimizer, options=FULL)


def resume(rank, setting, batch, source):
    model, wrapped, optimizer = set_up(rank, *setting)
    if isinstance(source, dict):
        empty = {"model": {}, "optim": {}}
        put(wrapped, optimizer, empty if rank.index else source, options=FROM_RANK_0)
    else:
        state = both(wrapped, optimizer)
        checkpoint.load(state, checkpoint_id=source)
        put(wrapped, optimizer, state)
    step(wrapped, optimizer, own_batch(rank, batch))
    return parameters_of(model)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("first", "second"),
    [(("world", "ddp"), ("mesh", "fsdp")), (("submesh", "fsdp"), ("subgroup", "ddp"))],
    ids="-".join,
)
def test_training_resumes_on_other_ranks_and_on_one_device(four, first, second, tmp_path):
    model, batches = new_model(), torch.randn(2, RANKS, TOKENS, WIDTH)
    full = four.run(step_and_save, first, model.state_dict(), batches[0], tmp_path)[0]
    optimizer = adam(model)
    for batch in batches:
        step(model, optimizer, batch)
    for source in (tmp_path, full):
        for own in four.run(resume, second, batches[1], source):
            assert_gradients_close(own, parameters_of(model), torch.float32)

    alone = new_model()
    optimizer = adam(alone)
    state = both(alone, optimizer)
    checkpoint.load(state, checkpoint_id=tmp_path)
    put(alone, optimizer, state)
    step(alone, optimizer, batches[1])
    assert_gradients_close(parameters_of(alone), parameters_of(model), torch.float32)


def resume_from_plain_files(rank, state, optimizer_state, batch, own):
    model, wrapped, optimizer = set_up(rank, "submesh", "ddp", state)
    for parameter, moments in zip(
        model.parameters(), optimizer_state["state"].values(), strict=True
    ):
        if own and isinstance(parameter, DTensor):  # As release 0.1 held them.
            moments |= {k: t[model.first.moe.local_experts] for k, t in moments.items() if t.dim()}
    optimizer.load_state_dict(optimizer_state)
    step(wrapped, optimizer, own_batch(rank, batch))
    assert optimizer.state[model.first.moe.down]["exp_avg"].to_local().shape[0] == 2
    return parameters_of(model)


@pytest.mark.parametrize("own", [False, True], ids=["whole", "own"])
def test_an_optimizers_state_of_plain_tensors_loads_as_it_is(four, own):
    model, batches = new_model(), torch.randn(2, RANKS, TOKENS, WIDTH)
    step(model, optimizer := adam(model), batches[0])
    got = four.run(
        resume_from_plain_files, model.state_dict(), optimizer.state_dict(), batches[1], own
    )
    step(model, optimizer, batches[1])
    assert_gradients_close(got[-1], parameters_of(model), torch.float32)


def quantized(model):
    for block in model:
        block.moe.quantize("mxfp4")
    return model


def quantized_round_trip(rank, layout, wrapper, state, batch, folder):
    def new():
        model = quantized(new_model(LAYOUTS[layout](rank)))
        return model, WRAPPERS[wrapper](rank, model)

    model, wrapped = new()
    set_model_state_dict(model, {} if rank.index else state, options=FROM_RANK_0)
    for _ in range(2):  # The wrapper sends buffers round before a forward pass.
        wrapped(own_batch(rank, batch)).sum().backward()
    checkpoint.save(get_model_state_dict(model), checkpoint_id=folder)
    model, wrapped = new()
    checkpoint.load(model.state_dict(), checkpoint_id=folder)
    y = wrapped(own_batch(rank, batch)).detach().cpu()
    return y, get_model_state_dict(model, options=FULL)


@pytest.mark.parametrize("setting", [("submesh", "ddp"), ("world", "fsdp")], ids="-".join)
def test_quantised_experts_stay_each_ranks_own(four, setting, tmp_path):
    model, batch = quantized(new_model()), torch.randn(RANKS, TOKENS, WIDTH)
    got = four.run(quantized_round_trip, *setting, model.state_dict(), batch, tmp_path)
    assert_close(torch.stack([y for y, _ in got]), model(batch))
    assert_gradients_identical(got[0][1], model.state_dict())


def save_while_training_goes_on(rank, state, folder):
    model = sharded_model(rank, "mesh", state).to(rank.device)
    model.first.moe.quantize("mxfp4")
    saving = checkpoint.async_save(model.state_dict(), checkpoint_id=folder)
    for tensor in model.state_dict().values():
        tensor.zero_()
    saving.result()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_asynchronous_checkpoint_has_the_values_of_its_moment(four, tmp_path):
    model, other = new_model(), new_model()
    four.run(save_while_training_goes_on, model.state_dict(), tmp_path)
    for each in (model, other):
        each.first.moe.quantize("mxfp4")
    checkpoint.load(other.state_dict(), checkpoint_id=tmp_path)
    assert_gradients_identical(other.state_dict(), model.state_dict())


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def save_own_state(rank, state):
    return saved(sharded_model(rank, "world", state).to(rank.device).state_dict())


def load_own_state(rank, files):
    model = new_model(rank.group).to(rank.device)
    own, others = (torch.load(io.BytesIO(files[i])) for i in (rank.index, rank.index - 1))
    assert type(own["first.moe.down"]) is DTensor
    with pytest.raises(
        ValueError, match=r"first.moe.\w+ to hold this rank's .*, got another rank's"
    ):
        model.load_state_dict(others)
    with pytest.raises(ValueError, match=r"down to have shape \[4, 32, 16\], or this rank's \[1, "):
        model.load_state_dict(own | {"first.moe.down": torch.zeros(2, 32, 16)})
    model.load_state_dict(own)
    return parameters_of(model)


def test_a_ranks_file_loads_on_that_rank_alone(four):
    state = new_model().state_dict()
    files = four.run(save_own_state, state)
    assert not any(b"evenmoe" in file for file in files)
    assert_gradients_identical(four.run(load_own_state, files)[0], state)


def write(rank, new):
    layer = new_model(LAYOUTS["mesh"](rank)).first.moe.to(rank.device)
    new = new.to(rank.device)
    ways = [
        lambda p: p.detach().copy_(new),
        lambda p: setattr(p, "data", new),
        lambda p: p.data.mT.copy_(new.mT),
        lambda p: p.data.zero_().add_(new),
        lambda p: torch._foreach_copy_([p.data], [new]),
        lambda p: torch.add(new, 0, out=p.data),
        lambda p: p.data.to_local().copy_(new[layer.local_experts]),
    ]
    for way in ways:
        layer.reset_parameters()
        way(layer.down)
        assert_identical(whole(layer.down), new)
    assert_identical(whole(layer.down[3]), new[3])
    assert torch.allclose(new, layer.down)
    with pytest.raises(
        ValueError, match=r"that is written to lie on this rank \(index its to_local"
    ):
        layer.down.data[3].mT.zero_()


def test_a_write_arrives_or_is_refused(four):
    four.run(write, torch.randn(4, WIDTH, 16))


def draw(rank):
    torch.manual_seed(0)
    layer = new_model(LAYOUTS["mesh"](rank)).first.moe.to(rank.device)
    nn.init.normal_(layer.gate_up, std=2)
    layer.down_bias.data.uniform_()
    return [whole(tensor) for tensor in (layer.gate_up, layer.down, layer.down_bias)]


def test_ranks_seeded_alike_draw_different_experts_and_equal_replicas(four):
    first, *others = four.run(draw)
    assert 1.9 < first[0].std() < 2.1
    assert all(len(experts.unique(dim=0)) == 4 for experts in first)
    assert all(a.equal(b) for own in others for a, b in zip(own, first, strict=True))


def average(model):
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.75))
    for _ in range(2):
        averaged.update_parameters(model)
        torch._foreach_mul_([parameter.data for parameter in model.parameters()], 2)
    return parameters_of(averaged.module.bfloat16())


def average_on_rank(rank, state):
    return average(sharded_model(rank, "world", state).to(rank.device))


def test_a_moving_average_of_a_sharded_model(four):
    model = new_model()
    got = four.run(average_on_rank, model.state_dict())
    assert_gradients_close(got[1], average(model), torch.bfloat16)


def quantize_and_thaw(rank, state, x):
    model = sharded_model(rank, "world", state).to(rank.device)
    layer = model.first.moe
    layer.gate_up = evenmoe.quantize(layer.gate_up, "mxfp8")
    layer.down = evenmoe.quantize(state["first.moe.down"].to(rank.device), "mxfp8")
    layer.down = nn.Parameter(layer.down.dequantize())
    assert isinstance(layer.down, DTensor)
    assert whole(layer.state_dict()["gate_up_data"]).dtype == torch.float8_e4m3fn
    return copy.deepcopy(layer)(own_batch(rank, x)).detach().cpu()


def test_matrices_are_quantised_and_thawed_by_assignment(four):
    model, x = new_model(), torch.randn(RANKS, TOKENS, WIDTH)
    got = four.run(quantize_and_thaw, model.state_dict(), x)
    assert_close(torch.stack(got), model.first.moe.quantize("mxfp8", shared=False)(x))
