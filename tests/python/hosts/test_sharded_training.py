"""Under PyTorch's wrappers, a sharded model's step is one device's on the global batch."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import evenmoe
from support.backward import assert_gradients_close, assert_gradients_identical
from support.ep import worlds
from support.ep_backward import Stack, split_stack
from support.sharding import (
    LAYOUTS,
    RANKS,
    TOKENS,
    WIDTH,
    WRAPPERS,
    ddp,
    gradients_of,
    grid,
    mesh_of,
    new_model,
    own_batch,
    parameters_of,
    sharded_model,
    whole,
)

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.5, momentum=0.9, foreach=False),
    "foreach": lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3, fused=True),
    "adafactor": lambda p: torch.optim.Adafactor(p, 0.01),
}
CLIPS = {"torch": nn.utils.clip_grad_norm_, "evenmoe": evenmoe.clip_grad_norm_}


def batches(*steps):
    return torch.randn(*steps, RANKS, TOKENS, WIDTH)


def train(model, wrapped, steps, optimizer, clip):
    """Each step adds up two microbatches. Returns the norms, and the parameters at the end."""
    optimizer, norms = OPTIMIZERS[optimizer](model.parameters()), {}
    for step, (first, second) in enumerate(steps):
        optimizer.zero_grad()
        with getattr(wrapped, "no_sync", contextlib.nullcontext)():
            wrapped(first).square().mean().backward()
        wrapped(second).square().mean().backward()
        norms[f"norm {step}"] = whole(CLIPS[clip](model.parameters(), 0.1))
        optimizer.step()
    return norms | parameters_of(model)


def train_sharded(rank, layout, wrapper, state, steps, *how):
    model = sharded_model(rank, layout, state)
    wrapped = WRAPPERS[wrapper](rank, model)
    return train(model, wrapped, steps[:, :, rank.index].to(rank.device), *how)


def assert_all_equal(by_rank, expected, dtype=torch.float32):
    assert_gradients_close(by_rank[0], expected, dtype)
    for other in by_rank[1:]:
        assert_gradients_identical(other, by_rank[0])


@pytest.mark.parametrize(
    ("layout", "wrapper", "optimizer", "clip"),
    [
        ("world", "ddp", "sgd", "torch"),
        ("world", "ddp-views", "foreach", "evenmoe"),
        ("flat-mesh", "ddp", "fused", "torch"),
        ("world", "ddp-mesh", "adafactor", "torch"),
        ("mesh", "ddp", "foreach", "torch"),
        ("mesh-ep-first", "ddp", "sgd", "evenmoe"),
        ("submesh", "ddp", "fused", "evenmoe"),
        ("subgroup", "ddp", "sgd", "torch"),
        ("world", "fsdp", "foreach", "torch"),
        ("flat-mesh", "fsdp", "fused", "evenmoe"),
        ("world", "hsdp", "sgd", "torch"),
        ("mesh", "fsdp", "fused", "torch"),
        ("submesh", "fsdp", "foreach", "evenmoe"),
        ("subgroup", "fsdp", "sgd", "torch"),
        ("mesh", "hsdp", "foreach", "torch"),
        ("submesh", "hsdp", "sgd", "evenmoe"),
        ("submesh", "fsdp-across", "sgd", "evenmoe"),
        ("mesh", "fsdp-across", "foreach", "evenmoe"),
    ],
)
def test_steps_equal_one_devices(four, layout, wrapper, optimizer, clip):
    model, steps = new_model(), batches(2, 2)
    got = four.run(train_sharded, layout, wrapper, model.state_dict(), steps, optimizer, clip)
    expected = train(model, model, steps, optimizer, "torch")
    assert expected["norm 1"] > 0.1
    assert_all_equal(got, expected)


def expected_gradients(model, batch):
    model(batch).square().mean().backward()
    return gradients_of(model)


def gradients_on_rank(rank, prepare, state, batch, *options):
    model, wrapped = prepare(rank, state, *options)
    wrapped(own_batch(rank, batch)).float().square().mean().backward()
    return gradients_of(model)


class Recomputed(nn.Module):
    """Stands for any module of the user's round the model."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


def inside_another_module(rank, state):
    model = sharded_model(rank, "world", state)
    return model, ddp(rank, Recomputed(model))


def a_copy(rank, state):
    model = copy.deepcopy(sharded_model(rank, "submesh", state))
    return model, ddp(rank, model)


def a_copy_of_the_wrapper(rank, state):
    wrapped = copy.deepcopy(ddp(rank, sharded_model(rank, "submesh", state)))
    return wrapped.module, wrapped


def from_meta(rank, state, layout, wrapper):
    with torch.device("meta"):
        model = new_model(LAYOUTS[layout](rank))
    WRAPPERS[wrapper](rank, model).to_empty(device=rank.device)
    for name, parameter in model.named_parameters():
        values = state[name].to(rank.device)
        parameter.detach().copy_(
            distribute_tensor(values, parameter.device_mesh, parameter.placements)
        )
    return model, model


def assigned_from_meta(rank, state):
    with torch.device("meta"):
        model = new_model(rank.group)
    model.load_state_dict(state, assign=True)
    return model, ddp(rank, model)


def with_new_parameters(rank, state):
    model = sharded_model(rank, "world", state)
    own = model.first.moe.local_experts
    model.first.moe.down = former = nn.Parameter(state["first.moe.down"][own])
    model.second.moe.down = nn.Parameter(state["second.moe.down"].clone())
    with pytest.raises(ValueError, match=r"SGD: expected its .* model's own .*, got a former down"):
        torch.optim.SGD([former]).step()
    return model, ddp(rank, model)


def with_other_replicas(rank, state):
    """As if each rank had its own seed."""
    first = {name: tensor + (rank.index > 1) for name, tensor in state.items()}
    model = sharded_model(rank, "submesh", first)
    return model, ddp(rank, model)


def among_ignored_params(rank, state):
    model = sharded_model(rank, "submesh", state).to(rank.device)
    experts = {parameter for parameter in model.parameters() if isinstance(parameter, DTensor)}
    return model, WRAPPERS["fsdp"](rank, model, ignored_params=experts)


def replicated(rank, state):
    model = sharded_model(rank, "submesh", state)
    return model, replicate(model, mesh=mesh_of(rank.device.type, "all"))


def compiled(rank, state, layout, wrapper):
    torch.compiler.reset()
    model = sharded_model(rank, layout, state).to(rank.device)
    for block in model:
        block.moe.compile(fullgraph=True, backend="aot_eager")
    return model, WRAPPERS[wrapper](rank, model)


@pytest.mark.parametrize(
    "case",
    [
        (inside_another_module,),
        (a_copy,),
        (a_copy_of_the_wrapper,),
        (from_meta, "world", "fsdp"),
        (from_meta, "mesh", "fsdp"),
        (assigned_from_meta,),
        (with_new_parameters,),
        (with_other_replicas,),
        (among_ignored_params,),
        (replicated,),
        (compiled, "mesh", "ddp"),
        (compiled, "world", "fsdp"),
    ],
    ids=lambda case: "-".join([case[0].__name__, *case[1:]]),
)
def test_the_sharding_survives(four, case):
    model, batch = new_model(), batches()
    got = four.run(gradients_on_rank, case[0], model.state_dict(), batch, *case[1:])
    assert_all_equal(got, expected_gradients(model, batch))


def only_experts(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith((".gate_up", ".down")))
    return model


def frozen_but_for_experts(rank, state, wrapper):
    model = only_experts(sharded_model(rank, "submesh", state))
    return model, WRAPPERS[wrapper](rank, model)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_experts_alone_may_train(four, wrapper):
    model, batch = only_experts(new_model()), batches()
    got = four.run(gradients_on_rank, frozen_but_for_experts, model.state_dict(), batch, wrapper)
    assert_all_equal(got, expected_gradients(model, batch))


def in_mixed_precision(rank, state, layout):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = WRAPPERS["fsdp"](rank, sharded_model(rank, layout, state), mp_policy=policy)
    return model, model


@pytest.mark.parametrize("layout", ["world", "mesh"])
def test_fsdp_computes_in_bf16_and_keeps_fp32(four, layout):
    model, batch = new_model(), batches()
    got = four.run(gradients_on_rank, in_mixed_precision, model.state_dict(), batch, layout)
    assert {gradient.dtype for gradient in got[0].values()} == {torch.float32}
    model.to(four.device, torch.bfloat16)
    model(batch.to(four.device, torch.bfloat16)).float().square().mean().backward()
    for name, expected in gradients_of(model).items():
        assert (got[0][name] - expected).norm() < 2**-6 * expected.norm(), name


def scaled_steps(rank, layout, wrapper, optimizer, state, batch):
    """In the first step, one expert's gradient overflows on the last rank that has it."""
    model = sharded_model(rank, layout, state)
    wrapped = WRAPPERS[wrapper](rank, model)
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    scaler, results = torch.amp.GradScaler(rank.device.type, init_scale=16.0), []
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(wrapped(own_batch(rank, batch)).square().mean()).backward()
        if overflows and rank.index == RANKS - 1:
            model.second.moe.down.grad.to_local().flatten()[-1] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        results.append(parameters_of(model) | {"scale": torch.tensor(scaler.get_scale())})
    return results


@pytest.mark.parametrize(
    "case",
    [
        ("world", "ddp", "sgd"),
        ("world", "hsdp", "foreach"),
        ("submesh", "fsdp-across", "sgd"),
        ("mesh", "ddp", "fused"),
    ],
    ids="-".join,
)
def test_all_ranks_skip_a_step_that_overflows_on_one(four, case):
    model, batch = new_model(), batches()
    skipped, taken = zip(*four.run(scaled_steps, *case, model.state_dict(), batch), strict=True)
    scale = {"scale": torch.tensor(8.0)}
    for own in skipped:
        assert_gradients_identical(own, parameters_of(model) | scale)
    expected_gradients(model, batch)
    OPTIMIZERS[case[2]](model.parameters()).step()
    assert_all_equal(taken, parameters_of(model) | scale)


def norms(model):
    clip = evenmoe.clip_grad_norm_
    found = {f"{p}": clip(model.parameters(), torch.inf, p) for p in (0, 1, 3, "inf")}
    return {name: norm.cpu() for name, norm in found.items()}


def norms_on_rank(rank, wrapper, state, batch):
    model = sharded_model(rank, "mesh", state)
    wrapped = WRAPPERS[wrapper](rank, model)
    wrapped(own_batch(rank, batch)).square().mean().backward()
    found = norms(model)
    model.second.moe.down.grad.to_local().fill_(torch.nan if rank.index % 2 else 0)
    with pytest.raises(RuntimeError, match="clip_grad_norm_: expected the gradients' norm to be"):
        evenmoe.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    return found


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_norms_of_any_order(four, wrapper):
    model, batch = new_model(), batches()
    got = four.run(norms_on_rank, wrapper, model.state_dict(), batch)
    gradients = list(expected_gradients(model, batch).values())
    expected = {p: nn.utils.get_total_norm(gradients, float(p)) for p in got[0]}
    assert_all_equal(got, expected)


def sharded_share(rank):
    model = WRAPPERS["fsdp"](rank, new_model(grid(rank)))
    return model.first.moe.down.to_local().numel() / model.first.moe.down.numel()


def test_fsdp_shards_experts_over_their_replicas(four):
    expected = 1 / 4 if torch.__version__ >= "2.12" else 1 / 2
    assert four.run(sharded_share) == [expected] * RANKS


def misuse(rank):
    model, dp = new_model(grid(rank)["ep"]).to(rank.device), grid(rank)["dp"]
    before = parameters_of(model)
    with pytest.raises(
        ValueError, match=r"process_group to have all ranks of first.moe.gate_up, \["
    ):
        DistributedDataParallel(model, process_group=dp.get_group())
    with pytest.raises(ValueError, match=r"fully_shard: expected mesh to have all of the experts'"):
        fully_shard(copy.deepcopy(model), mesh=dp)
    with pytest.raises(ValueError, match="wrap it in DistributedDataParallel or fully_shard"):
        nn.DataParallel(model)
    model(torch.ones(1, WIDTH, device=rank.device)).sum().backward()
    with pytest.raises(TypeError, match=r"expected its tensors to be plain \(to_local\(\) gives"):
        torch.distributed.all_reduce(model.first.moe.down.grad)
    assert_gradients_identical(parameters_of(model), before)


def test_what_would_train_wrongly_is_refused(four):
    four.run(misuse)


def clipped_norm(rank, state, batch):
    """The dense gradients are left out, since nothing here averages them."""
    model = split_stack(rank, state)
    model(batch[rank.index].to(rank.device)).square().sum().backward()
    experts = [matrices for layer in model for matrices in (layer.gate_up, layer.down)]
    return [evenmoe.clip_grad_norm_(experts, 0.5).cpu() for _ in range(2)]


@worlds((), (3,), (), (3,))
def test_the_plain_experts_of_threads_clip_by_their_whole_norm(world):
    model, batch = Stack(), torch.randn(3, 5, 32)
    got = world.run(clipped_norm, model.state_dict(), batch)
    model(batch).square().sum().backward()
    gradients = [matrices.grad for layer in model for matrices in (layer.gate_up, layer.down)]
    expected = torch.stack([nn.utils.get_total_norm(gradients), torch.tensor(0.5)])
    assert_all_equal([{"norms": torch.stack(own)} for own in got], {"norms": expected})


class OwnExperts(nn.Module):
    def __init__(self, gate_up, down, buffer=None):
        super().__init__()
        self.gate_up, self.down, self.buffer = nn.Parameter(gate_up), nn.Parameter(down), buffer

    def forward(self, x, **options):
        weights, ids = evenmoe.route(x[:, :RANKS], 2)
        matrices = self.gate_up, self.down
        return evenmoe.experts(x, ids, weights, *matrices, buffer=self.buffer, **options)


def own_parameters(rank, matrices, batch):
    mesh, x = mesh_of(rank.device.type, "all"), own_batch(rank, batch)
    buffer = evenmoe.ep.Buffer(TOKENS, WIDTH, 2, RANKS, RANKS, device=x.device, dtype=x.dtype)
    model = OwnExperts(*(distribute_tensor(each, mesh, [Shard(0)]) for each in matrices), buffer)
    model(x).square().mean().backward()
    with pytest.raises(TypeError, match="expected gate_up to be plain if it has a gradient buffer"):
        model(x, grad_buffers=[torch.zeros_like(each.to_local()) for each in model.parameters()])
    rows = OwnExperts(*(distribute_tensor(each, mesh, [Shard(1)]) for each in matrices), buffer)
    with pytest.raises(ValueError, match=r"gate_up to be sharded on dim 0 over the buffer's ranks"):
        rows(x)
    plain = OwnExperts(*(each.to_local().detach().clone() for each in model.parameters()), buffer)
    with pytest.raises(ValueError, match="gate_up to be hidden from DistributedDataParallel"):
        ddp(rank, plain)(x)
    return gradients_of(model)


def test_experts_takes_a_callers_own_dtensors(four):
    matrices, batch = (torch.randn(4, 16, WIDTH) / 6, torch.randn(4, WIDTH, 8) / 3), batches()
    got = four.run(own_parameters, matrices, batch)
    assert_all_equal(got, expected_gradients(OwnExperts(*matrices), batch.flatten(0, 1)))


def adapted(model):
    import peft

    torch.manual_seed(1)
    targets = {"target_modules": ["first.moe.router"], "target_parameters": ["second.moe.down"]}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


def with_adapters(rank, state, wrapper):
    inner = new_model(rank.group, router_fp32=True)
    inner.load_state_dict(state)
    model = adapted(inner)
    return model, ddp(rank, model) if wrapper == "ddp" else WRAPPERS[wrapper](rank, inner)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_peft_adapts_a_sharded_layer_and_its_router(four, wrapper):
    model, batch = new_model(), batches()
    got = four.run(gradients_on_rank, with_adapters, model.state_dict(), batch, wrapper)
    expected = expected_gradients(adapted(model), batch)
    assert sum("router.lora" in name for name in expected) == 2
    assert_all_equal(got, expected)
