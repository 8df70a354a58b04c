"""A sharded transformers model in Trainer and peft, by hf.parallelize and by DistributedConfig."""

import copy
import importlib.metadata
import os
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from evenmoe import PeerTimeoutError
from support import assert_close
from support.backward import assert_gradients_close, assert_gradients_identical
from support.models import moe_block, tiny_model
from support.sharding import (
    RANKS,
    TOKENS,
    WIDTH,
    WRAPPERS,
    gradients_of,
    grid,
    mesh_of,
    new_model,
    parameters_of,
)

LENGTH, STEPS = 9, 4
needs_the_interface = pytest.mark.skipif(
    not any(
        file.match("distributed/expert_parallel.py")
        for file in importlib.metadata.files("transformers")
    ),
    reason="this transformers has no EPImplementation",
)
LORA = {
    "r": 2,
    "target_modules": ["q_proj"],
    "target_parameters": ["gate.weight", "experts.gate_up_proj", "experts.down_proj"],
    "init_lora_weights": False,
}


def load(folder, **options):
    import transformers

    importlib.import_module("evenmoe.hf")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {"attn_implementation": "eager", "experts_implementation": "eager"} | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()


def parallelized(folder, group=None, **options):
    model = load(folder)
    importlib.import_module("evenmoe.hf").parallelize(model, group, **options)
    return model


def configured(folder, **sizes):
    from transformers.distributed import DistributedConfig

    return load(folder, distributed_config=DistributedConfig(**sizes, ep_implementation="evenmoe"))


def adapted(model):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**LORA))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    tiny_model("mixtral").save_pretrained(path := tmp_path_factory.mktemp("mixtral"))
    return path


def launched(rank):
    """The environment that torchrun would give."""
    names = {"RANK": rank.index, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
    names |= {"LOCAL_RANK": rank.device.index or 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    return mock.patch.dict(os.environ, {name: str(value) for name, value in names.items()})


def fit(model, device, output, ranks, resume=None, **options):
    """Trains on one global batch of 8 a step. Returns the log's losses and norms."""
    import transformers

    tokens = torch.randint(1, 96, (8 * STEPS, LENGTH), generator=torch.Generator().manual_seed(2))
    options = {"save_steps": 2, "learning_rate": 0.01, "adam_epsilon": 1e-3} | options
    arguments = transformers.TrainingArguments(
        output,
        per_device_train_batch_size=8 // ranks,
        max_steps=STEPS,
        logging_steps=1,
        use_cpu=device.type == "cpu",
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume)
    trainer.save_model()
    steps = trainer.state.log_history[:STEPS]
    return {key: torch.tensor([step[key] for step in steps]) for key in ("loss", "grad_norm")}


def fit_on_rank(rank, build, output, resume=None, **options):
    with launched(rank):
        return fit(build[0](*build[1:2], **build[2]), rank.device, output, RANKS, resume, **options)


def stored(output, name="model"):
    return safetensors.torch.load_file(output / f"{name}.safetensors")


@pytest.fixture(scope="module")
def alone(folder, tmp_path_factory):
    """The log of one device, and its output folder."""
    output = tmp_path_factory.mktemp("alone")
    log = fit(load(folder), torch.device("cpu"), output, 1)
    assert log["grad_norm"].min() > 1  # So the default clips.
    return log, output


def assert_same_run(logs, output, alone, name="model"):
    assert_gradients_close(logs[-1], alone[0], torch.float32)
    got, expected = stored(output, name), stored(alone[1], name)
    assert_gradients_close(got, expected, torch.float32)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (parallelized, {}),
        pytest.param(configured, {"fsdp_size": 4, "ep_size": 2}, marks=needs_the_interface),
    ],
)
def test_trainer_trains_saves_and_resumes(four, folder, alone, build, options, tmp_path):
    build, first, second = (build, folder, options), tmp_path / "first", tmp_path / "second"
    assert_same_run(four.run(fit_on_rank, build, first), first, alone)
    halfway = str(first / "checkpoint-2")
    assert_same_run(four.run(fit_on_rank, build, second, halfway), second, alone)
    log = fit(load(folder), torch.device("cpu"), tmp_path / "alone", 1, halfway)
    assert_same_run([log], tmp_path / "alone", alone)


class OwnModel(torch.nn.Module):
    def __init__(self, state=None, group=None):
        super().__init__()
        importlib.import_module("evenmoe.hf")
        self.embedding = torch.nn.Embedding(96, WIDTH)
        self.layers = new_model(group)
        if state is not None:
            self.load_state_dict(state)

    def forward(self, input_ids, labels):
        y = self.layers(self.embedding(input_ids[:, : TOKENS // 2]))
        return {"loss": 10 * y.square().mean()}


def own_model(state):
    return OwnModel(state, torch.distributed.group.WORLD)


def test_trainer_takes_a_model_of_ones_own(four, tmp_path):
    model, (first, second, alone) = OwnModel(), (tmp_path / name for name in "abc")
    build = own_model, model.state_dict(), {}
    four.run(fit_on_rank, build, first)
    logs = four.run(fit_on_rank, build, second, str(first / "checkpoint-2"))
    assert_same_run(logs, second, (fit(model, torch.device("cpu"), alone, 1), alone))


def resume_wrongly(rank, folder, output, checkpoint):
    with pytest.raises(
        ValueError, match=r"the checkpoint to have model.layers.0.mlp.experts.gate_"
    ):
        fit_on_rank(rank, (parallelized, folder, {}), output, checkpoint)


def test_a_checkpoint_whose_experts_would_not_load_is_refused(four, folder, alone, tmp_path):
    """One device's has the names of Mixtral's release, which Trainer does not map back."""
    four.run(resume_wrongly, folder, tmp_path, str(alone[1] / "checkpoint-2"))


def adapted_before(folder):
    model = adapted(load(folder))
    importlib.import_module("evenmoe.hf").parallelize(model, max_tokens=2 * LENGTH)
    return model


def adapted_after(folder):
    return adapted(parallelized(folder))


def adapted_by_config(folder):
    return adapted(configured(folder, fsdp_size=4, ep_size=4))


@pytest.fixture(scope="module")
def adapted_alone(folder, tmp_path_factory):
    output = tmp_path_factory.mktemp("adapted")
    return fit(adapted(load(folder)), torch.device("cpu"), output, 1), output


@pytest.mark.parametrize(
    "build",
    [adapted_before, adapted_after, pytest.param(adapted_by_config, marks=needs_the_interface)],
)
def test_peft_trains_and_saves_a_whole_adapter(four, folder, adapted_alone, build, tmp_path):
    logs = four.run(fit_on_rank, (build, folder, {}), tmp_path)
    assert_same_run(logs, tmp_path, adapted_alone, "adapter_model")
    if build is adapted_after:
        again, halfway = tmp_path / "again", str(tmp_path / "checkpoint-2")
        logs = four.run(fit_on_rank, (build, folder, {}), again, halfway)
        assert_same_run(logs, again, adapted_alone, "adapter_model")


def gradients_by_config(rank, folder, sizes, tokens, adapt):
    with launched(rank):
        model = configured(folder, **sizes)
    model = adapted(model) if adapt else model
    own = tokens.chunk(sizes["fsdp_size"])[rank.index // sizes["tp_size"]].to(rank.device)
    output = model(own, labels=own, use_cache=False)
    output.loss.backward()
    found = {name: t for name, t in gradients_of(model).items() if ".experts." in name}
    return output.logits.detach().cpu(), found


@needs_the_interface
@pytest.mark.parametrize(("fsdp_size", "adapt"), [(1, False), (2, False), (2, True)])
def test_tensor_parallel_ranks_share_a_batch(four, folder, fsdp_size, adapt):
    sizes = {"fsdp_size": fsdp_size, "tp_size": RANKS // fsdp_size, "ep_size": RANKS}
    tokens, model = torch.randint(1, 96, (2, LENGTH)), load(folder)
    logits, gradients = four.run(gradients_by_config, folder, sizes, tokens, adapt)[0]
    model = adapted(model) if adapt else model
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    assert_close(logits, output.logits[: len(logits)])
    expected = {name: t for name, t in gradients_of(model).items() if ".experts." in name}
    assert_gradients_close(gradients, expected, torch.float32)


def generate_and_save(rank, folder, prompts, output):
    model = copy.deepcopy(parallelized(folder)).to(rank.device).eval()
    prompt = prompts[rank.index].to(rank.device)
    text = model.generate(prompt, max_new_tokens=2 + rank.index, do_sample=False)
    model.save_pretrained(output)
    return text.cpu(), stored(output)


def test_ranks_generate_texts_of_their_own_lengths_and_save_one_model(four, folder, tmp_path):
    prompts = [torch.randint(1, 96, (1, length)) for length in (3, 150, 1, 8)]
    model = load(folder).eval()
    for index, (text, files) in enumerate(four.run(generate_and_save, folder, prompts, tmp_path)):
        assert text.equal(model.generate(prompts[index], max_new_tokens=2 + index, do_sample=False))
        assert_gradients_identical(files, stored(folder))


def abandon_a_step(rank, folder, tokens):
    model, own = parallelized(folder).to(rank.device).eval(), tokens[rank.index].to(rank.device)
    buffer = None

    def run_out_of_memory(*_):
        handle.remove()
        raise torch.OutOfMemoryError

    def logits():
        y = model(own).logits.cpu()
        buffer and buffer.synchronize()
        return y

    with torch.no_grad():
        logits()
        buffer = moe_block(model).experts._evenmoe_buffer._buffer_for(own.float())
        if rank.index == 1:
            handle = model.model.layers[1].register_forward_pre_hook(run_out_of_memory)
            with pytest.raises(torch.OutOfMemoryError):
                logits()
        with pytest.raises((ValueError, PeerTimeoutError), match=r"rank \d") as caught:
            logits()
    return str(caught.value)


def test_a_step_that_one_rank_abandons_fails_on_all(four, folder):
    messages = four.run(abandon_a_step, folder, torch.randint(1, 96, (RANKS, 1, LENGTH)))
    four.close()  # The deadlock has broken their group.
    assert not any("did not arrive" in message for message in messages), messages


def merged_after_a_step(model, wrapped, tokens):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    wrapped(tokens, labels=tokens, use_cache=False).loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    return parameters_of(model.merge_and_unload(safe_merge=True))


def merge_on_rank(rank, folder, tokens):
    model = adapted(parallelized(folder, grid(rank)["ep"]))
    wrapped = WRAPPERS["ddp"](rank, model)
    return merged_after_a_step(model, wrapped, tokens[rank.index].to(rank.device))


def test_an_adapter_merges_into_sharded_experts(four, folder):
    tokens, model = torch.randint(1, 96, (RANKS, 1, LENGTH)), adapted(load(folder))
    got = four.run(merge_on_rank, folder, tokens)[-1]
    assert_gradients_close(got, merged_after_a_step(model, model, tokens[:, 0]), torch.float32)


def gradients_under_fsdp(rank, folder, tokens):
    model = parallelized(folder, grid(rank))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh_of(rank.device.type, "all"), mp_policy=policy)
    own = tokens[rank.index].to(rank.device)
    model(own, labels=own, use_cache=False).loss.backward()
    return gradients_of(model)


def test_fsdp_takes_a_parallelized_model_in_mixed_precision(four, folder):
    tokens = torch.randint(1, 96, (RANKS, 1, LENGTH))
    got = four.run(gradients_under_fsdp, folder, tokens)[0]
    model = load(folder, dtype=torch.bfloat16, experts_implementation="evenmoe").to(four.device)
    for own in tokens.to(four.device):
        (model(own, labels=own, use_cache=False).loss / RANKS).backward()
    for name, expected in gradients_of(model).items():
        assert got[name].dtype == torch.float32
        assert (got[name] - expected).norm() < 2**-5 * expected.norm(), name
