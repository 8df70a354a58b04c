"""evenmoe's experts under transformers' own tensor and expert parallelism, on the CPU."""

import importlib
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from support import assert_close
from support.backward import assert_gradients_close
from support.models import moe_block, tiny_model
from support.ranks import Pool, uses_pool

pytestmark = uses_pool
BY_TENSOR = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}


@pytest.fixture(scope="module")
def pair():
    """transformers takes the whole default group, so the shared pool's subgroups will not do."""
    with Pool(
        2, environment=lambda rank: {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    ) as pool:
        yield pool


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def load(rank, folder, by_expert):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    importlib.import_module("evenmoe.hf")
    plan = {"ep_size": 2} if by_expert else {"tp_plan": BY_TENSOR}
    if not hasattr(DistributedConfig, "ep_size"):  # As transformers 5.17 says the same.
        plan = {"enable_expert_parallel": by_expert}
    with mock.patch.object(torch._C, "_get_accelerator", return_value=rank.device):
        config = DistributedConfig(tp_size=2, **plan)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def both_implementations(rank, folder, tokens, by_expert):
    model, results = load(rank, folder, by_expert), []
    for implementation in ("grouped_mm", "evenmoe"):
        model.set_experts_implementation(implementation)
        model.zero_grad()
        with torch.no_grad():  # It may take another way to the experts.
            inferred = local(model(tokens).logits)
        logits = local(model(tokens).logits)
        logits.square().mean().backward()
        gradients = {name: local(p.grad).clone() for name, p in model.named_parameters()}
        results.append(
            gradients | {"logits": logits.detach().clone(), "inferred": inferred.clone()}
        )
    return list(local(moe_block(model).experts.down_proj).shape), *results


@pytest.mark.parametrize(
    ("family", "by_expert", "share"),
    [
        ("mixtral", False, [4, 64, 20]),
        ("mixtral", True, [2, 64, 40]),
        ("gpt_oss", True, [2, 40, 64]),
    ],
    ids=["tensor-mixtral", "expert-mixtral", "expert-gpt_oss"],
)
def test_transformers_own_plans_run_evenmoes_experts(pair, tmp_path, family, by_expert, share):
    model, tokens = tiny_model(family), torch.randint(96, (2, 9))
    model.save_pretrained(tmp_path)
    results = pair.run(
        range(2), torch.device("cpu"), both_implementations, tmp_path, tokens, by_expert
    )
    for shape, theirs, ours in results:
        assert shape == share
        assert_close(ours["inferred"], model(tokens).logits)
        assert_gradients_close(ours, theirs, torch.float32)
        assert not torch.equal(ours["logits"], theirs["logits"]), "evenmoe was not called"


def record(rank, folder, tokens, by_expert):
    model = (
        tiny_model("mixtral").from_pretrained(folder)
        if rank is None
        else load(rank, folder, by_expert)
    )
    path = folder / f"trace-{rank and rank.index}.safetensors"
    try:
        with importlib.import_module("evenmoe.hf").record_routing(model, path), torch.no_grad():
            model(tokens)
    except ValueError as error:
        return str(error)
    return {name: ids.tolist() for name, ids in load_file(path).items()}


@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor", "expert"])
def test_a_recorded_trace_has_all_ranks_experts(pair, tmp_path, by_expert):
    from transformers.distributed import DistributedConfig

    tiny_model("mixtral").save_pretrained(tmp_path)
    arguments = tmp_path, torch.randint(96, (2, 9)), by_expert
    expected = record(None, *arguments)
    assert len(expected) == 2
    for got in pair.run(range(2), torch.device("cpu"), record, *arguments):
        if by_expert and not hasattr(DistributedConfig, "ep_size"):
            assert "to get all ranks' ids, got only its own rank's" in got
        else:
            assert got == expected
