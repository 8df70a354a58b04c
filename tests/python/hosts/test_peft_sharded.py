"""peft's target_parameters on experts that are split over ranks, against peft on one device."""

import importlib
import pickle

import pytest
import torch

from hosts import test_checkpoint_families as families
from hosts.test_schemes import EXACT, load
from support import quantized_models, skip_without
from support.adapters import adapted, no_updates, step
from support.backward import assert_gradients_close
from support.sharding import RANKS, ddp, grid


def step_on_rank(rank, source, plain, tokens, is_split_first, on_mesh):
    """DistributedDataParallel only where it has to find the replicas."""
    hf = importlib.import_module("evenmoe.hf")
    model = load(source, **EXACT) if source else pickle.loads(plain)
    model = model if is_split_first else adapted(model)
    hf.parallelize(model, grid(rank)["ep"] if on_mesh else None, balance="exact")
    model = (adapted(model) if is_split_first else model).to(rank.device)
    wrapped, own = ddp(rank, model) if on_mesh else model, tokens[rank.index, None].to(rank.device)
    with no_updates(pickle.loads(plain)):
        wrapped(own, labels=own, use_cache=False).loss.backward()
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("kind", "is_split_first", "on_mesh"),
    [
        ("gpt_oss", True, True),
        ("gpt_oss", False, False),
        ("deepseek", False, False),
        ("llama4_text", False, False),
    ],
)
def test_every_rank_gets_the_whole_gradient(four, kind, is_split_first, on_mesh, tmp_path_factory):
    skip_without("peft")
    if kind in quantized_models.KINDS:
        saved = quantized_models.checkpoint(kind, tmp_path_factory)
        source, plain = saved.folder, saved.reference()
    else:
        source, plain = None, families.tiny_model(kind)
    tokens = torch.randint(1, 96, (RANKS, 7))
    results = four.run(step_on_rank, source, pickle.dumps(plain), tokens, is_split_first, on_mesh)
    expected = step(adapted(plain), tokens)
    del expected["logits"]
    for gradients in results:
        assert_gradients_close(gradients, expected, torch.float32)
