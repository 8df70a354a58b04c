"""evenmoe.hf.parallelize."""

import copy
import importlib
import pickle
import weakref

import pytest
import torch
from torch.distributed import checkpoint

from evenmoe import comm
from evenmoe.ep import Buffer
from support import assert_close, assert_identical
from support.backward import assert_gradients_close
from support.ep import CPU, on_cpu, timeout_on, worlds
from support.ep_backward import own_sum
from support.models import each_family, moe_block, tiny_model
from support.ranks import World, uses_pool

LENGTH = 17


def parallelize(*arguments, **options):
    return importlib.import_module("evenmoe.hf").parallelize(*arguments, **options)


def experts_of(model):
    return {name: each for name, each in model.named_parameters() if ".experts." in name}


def parallelized(rank, whole, **options):
    """This rank's model, and its expert parameters.

    The whole comes as bytes, so that the pool's idle processes need not import transformers.
    """
    model = pickle.loads(whole)
    options |= {"max_tokens": 3 * LENGTH, "timeout": timeout_on(rank.device)}
    parallelize(model, rank.group, **options)
    return model.to(rank.device), experts_of(model)


def step(model, tokens):
    """The logits, and the gradients of the mean loss."""
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return output.logits.detach(), {name: p.grad for name, p in model.named_parameters()}


def sharded_step(rank, whole, batches):
    model, experts = parallelized(rank, whole, balance="exact")
    logits, gradients = step(model, batches[rank.index].to(rank.device))
    dense = {name: on_cpu(t) for name, t in gradients.items() if name not in experts}
    return on_cpu(logits), dense, {name: own_sum(gradients[name]) for name in experts}


@worlds((2,), (2,), (), (2,))
@each_family
def test_logits_and_gradients_equal_the_whole_models(world, family):
    whole = tiny_model(family).requires_grad_().train()
    batches = torch.randint(1, 96, (world.size, 3, LENGTH))
    logits, dense, experts = zip(
        *world.run(sharded_step, pickle.dumps(whole), batches), strict=True
    )
    expected_logits, expected = step(whole.to(world.device), batches.flatten(0, 1).to(world.device))
    assert_close(torch.cat(logits), expected_logits)
    got = {name: sum(own[name] for own in dense) for name in dense[0]}
    got |= {name: torch.cat([own[name] for own in experts]) for name in experts[0]}
    assert_gradients_close({n: t / world.size for n, t in got.items()}, expected, torch.float32)


@worlds((), (2,), (), (2,))
def test_gradient_checkpointing_changes_no_experts_gradient(world):
    whole = tiny_model("mixtral").requires_grad_().train()
    batches = torch.randint(1, 96, (world.size, 3, LENGTH))

    def experts_gradients(rank, recompute):
        model, experts = parallelized(rank, pickle.dumps(whole), balance="exact")
        if recompute:
            model.gradient_checkpointing_enable()
        gradients = step(model, batches[rank.index].to(rank.device))[1]
        return {name: on_cpu(gradients[name]) for name in experts}

    results = (world.run(experts_gradients, recompute) for recompute in (True, False))
    for got, expected in zip(*results, strict=True):
        assert_gradients_close(got, expected, torch.float32)


def infer(rank, whole, batches):
    model, _ = parallelized(rank, whole)
    logits = model(batches[rank.index].to(rank.device)).logits
    first, second = (moe_block(model, layer).experts._evenmoe_buffer for layer in (0, 1))
    assert first._source is second._source
    assert len(first._source._buffers) == 1
    return on_cpu(logits)


@worlds((), (2,), (), (2,))
def test_layers_share_a_buffer_and_batches_may_differ_in_size(world):
    whole = tiny_model("qwen3_moe")
    batches = [torch.randint(96, shape) for shape in ((3, LENGTH), (1, 2))]
    for tokens, logits in zip(batches, world.run(infer, pickle.dumps(whole), batches), strict=True):
        assert_close(logits, whole(tokens).logits)


def invariant_logits(rank, whole, batches, balance):
    model, _ = parallelized(rank, whole, balance=balance, bitwise_invariance=True)
    return on_cpu(model(batches[rank.index].to(rank.device)).logits)


@worlds((), (2,), (), (2,))
def test_invariant_logits_have_the_bits_of_one_device_whatever_the_others_run(world):
    whole = tiny_model("deepseek_v3").bfloat16()
    own, *others = (torch.randint(96, (count, LENGTH)) for count in (2, 3, 1))
    pickled = pickle.dumps(whole)
    importlib.import_module("evenmoe.hf")
    whole.to(world.device).set_experts_implementation("evenmoe")
    moe_block(whole).experts.bitwise_invariance = True
    for other, balance in zip(others, ("exact", "off"), strict=True):
        logits = world.run(invariant_logits, pickled, [own, other], balance)[0]
        assert_identical(logits, whole(own.to(world.device)).logits)


def save(rank, whole, folder):
    checkpoint.save(
        parallelized(rank, whole)[0].state_dict(), checkpoint_id=folder, process_group=rank.group
    )


def load(rank, other, folder, tokens):
    model, _ = parallelized(rank, other)
    state = model.state_dict()
    checkpoint.load(state, checkpoint_id=folder, process_group=rank.group)
    model.load_state_dict(state)
    return model(tokens).logits


@uses_pool
def test_a_checkpoint_of_two_cpu_ranks_loads_on_one_and_into_a_plain_model(tmp_path):
    whole, other, tokens = tiny_model("gpt_oss"), tiny_model("gpt_oss"), torch.randint(96, (2, 9))
    World("processes", CPU, 2).run(save, pickle.dumps(whole), tmp_path)
    (logits,) = World("processes", CPU, 1).run(load, pickle.dumps(other), tmp_path, tokens)
    assert_close(logits, whole(tokens).logits)
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.load(other.state_dict(), checkpoint_id=tmp_path)
    torch.testing.assert_close(other.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_cpu_rank_keeps_only_its_own_experts():
    whole = tiny_model("gpt_oss")

    def check(team):
        model = copy.deepcopy(whole)
        before = weakref.ref(moe_block(model).experts.down_proj)
        parallelize(model, team, max_tokens=8)
        experts = experts_of(model)
        own = range(2 * team.rank, 2 * team.rank + 2)
        assert before() is None
        assert moe_block(model).experts.local_experts == own
        assert len(experts) == 2 * 4
        for name, parameter in experts.items():
            assert torch.equal(parameter, whole.get_parameter(name)[own])
            assert parameter.untyped_storage().nbytes() == parameter.nbytes
            assert not parameter.requires_grad

    comm.run_threads(check, 2)


@pytest.mark.parametrize("option", ["copy_cost", "max_replicas"])
def test_an_option_reaches_the_buffer_on_the_cpu(monkeypatch, option):
    model, given = tiny_model("mixtral"), []

    def buffer(*sizes, **options):
        given.append(options[option])
        return Buffer(*sizes, **options)

    def run(team):
        parallelize(model, team, max_tokens=8, **{option: 7})
        model(torch.randint(96, (1, 8)))

    monkeypatch.setattr("evenmoe.ep._shared_buffers.Buffer", buffer)
    comm.run_threads(run, 1)
    assert given == [7]


def compiled_logits(rank, whole, tokens):
    torch.compiler.reset()
    compiled = torch.compile(parallelized(rank, whole)[0], fullgraph=True, backend="aot_eager")
    return compiled(tokens, use_cache=False).logits


# No threads: without a GPU, PyTorch can crash once the first thread that compiled has ended.
@worlds((2,))
def test_a_sharded_model_compiles_whole(world):
    whole, tokens = tiny_model("mixtral", num_hidden_layers=1), torch.randint(96, (2, 9))
    for logits in world.run(compiled_logits, pickle.dumps(whole), tokens):
        assert_close(logits, whole(tokens).logits)


def refuse(model, message, error=ValueError, ranks=1, **options):
    before = list(model.parameters())
    options = {"max_tokens": 8} | options
    with pytest.raises(error, match=f"parallelize: expected {message}"):
        comm.run_threads(lambda team: parallelize(model, team, **options), ranks)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


def test_bad_arguments_are_refused_on_the_cpu():
    model = tiny_model("mixtral")
    refuse(model, "max_tokens to be at least 1, got 0", max_tokens=0)
    refuse(model, "max_tokens to be of type int, got float", TypeError, max_tokens=8.0)
    refuse(model, "balance to be one of exact, auto, off, got 'on'", balance="on")
    refuse(model, "copy_cost to be at least 0, got -1", copy_cost=-1)
    refuse(model, "max_replicas to be at least 1, got 0", max_replicas=0)
    refuse(model, "max_replicas to be .*, got 1048576", max_replicas=2**20)
    refuse(model, "timeout to be positive .*, got 0", timeout=0)
    refuse(model, "max_tokens to keep the rows of all ranks' buffers within", max_tokens=2**30)
    refuse(model, "the experts of model.layers.0.mlp.experts .* the 3 ranks, got 4", ranks=3)
    with pytest.raises(ValueError, match="parallelize: expected group to be given"):
        parallelize(model, max_tokens=8)


def test_models_that_cannot_be_sharded_are_refused_on_the_cpu():
    dense = tiny_model("deepseek_v3", first_k_dense_replace=2)
    refuse(dense, "model to be a transformers model with experts, got DeepseekV3ForCausalLM")
    model = tiny_model("mixtral")
    moe_block(model).experts.act_fn = torch.nn.Tanh()
    refuse(model, "model.layers.1.mlp.experts to have a gate that evenmoe fuses")
    refuse(model.double(), ".* or bfloat16 .*, got torch.float64", TypeError)


def test_a_sharded_model_refuses_what_needs_all_experts_on_the_cpu(tmp_path):
    model, tokens = tiny_model("mixtral"), torch.randint(96, (1, 8))
    comm.run_threads(lambda team: parallelize(model, team, max_tokens=8), 1)
    refuse(model, ".* to hold all its experts, got a module that is already sharded")
    with pytest.raises(
        ValueError,
        match=r"save_pretrained: expected the model to hold all .*, got one sharded over threads",
    ):
        model.save_pretrained(tmp_path)
    moe_block(model, 0).experts.act_fn = torch.nn.Tanh()
    with pytest.raises(ValueError, match="gate to stay one that evenmoe fuses"):
        model(tokens)
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="implementation to stay 'evenmoe', got 'eager'"):
        model(tokens)
