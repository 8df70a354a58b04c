"""Every MoE family of the installed transformers, against its own eager experts.

Only a family's experts change with the implementation, so its MoE blocks stand for its logits.
A family that cannot be built here fails: none is skipped.
"""

import ast
import importlib
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch

from support import assert_close
from support.backward import assert_gradients_close
from support.models import COMMON

HIDDEN = 32
PACKAGE = Path(importlib.util.find_spec("transformers").origin).parent  # Importing it is slow.
SOURCES = {
    path.parent.name: f"transformers.models.{path.parent.name}.{path.stem}"
    for path in sorted(PACKAGE.glob("models/*/modeling_*.py"))
    if b"@use_experts_implementation" in path.read_bytes()
}
# The first that matches a config's key sets it. The others, such as E and K, stay the family's own.
SIZES = {
    "hidden_size|embed_dim": HIDDEN,
    "moe_hidden_size|moe_latent_size": 16,
    ".*(intermediate|ffn_hidden)_size.*": 24,
    "vocab_size": 96,
}
UNSET = {"(n_routed|num)_experts": 8, "num_experts_per_tok|top_k_experts": 2, "n_shared_experts": 1}


@pytest.fixture(autouse=True)
def implementation():
    importlib.import_module("evenmoe.hf")
    return importlib.import_module("evenmoe.hf._interface")


def classes_of(module, base):
    return [
        each for each in vars(module).values() if inspect.isclass(each) and issubclass(each, base)
    ]


def blocks_of(module):
    """The classes that make experts, or the experts themselves where only whole layers do."""
    decorated = r"^@use_experts_implementation(?s:.*?)^class (\w+)"
    for name in re.findall(decorated, inspect.getsource(module), re.MULTILINE):
        blocks = [
            each
            for each in classes_of(module, torch.nn.Module)
            if name in inspect.unwrap(each.__init__).__code__.co_names
            and "attention_mask" not in inspect.signature(each.forward).parameters
        ]
        yield from blocks or [getattr(module, name)]


def small_config(module, block):
    from transformers import PreTrainedConfig

    def fitness(kind):
        has_experts = any(
            re.search("expert|moe", key) for key in inspect.signature(kind).parameters
        )
        return has_experts, sum(block.__name__.startswith(kind.__name__[:n]) for n in range(40))

    config = max(classes_of(module, PreTrainedConfig), key=fitness)()
    lacking = {"shared_expert_intermediate_size": None}  # From the defaults of Qwen3-Omni's talker.
    for key, value in (lacking | vars(config)).items():
        sizes = SIZES | UNSET if value is None else SIZES
        size = next((sizes[pattern] for pattern in sizes if re.fullmatch(pattern, key)), None)
        if size is not None:
            setattr(config, key, [size] * len(value) if isinstance(value, list) else size)
    return config


def randomized(module):
    for tensor in module.state_dict().values():
        tensor.normal_(std=0.3) if tensor.is_floating_point() else tensor.random_(4)
    return module.eval()


def results(module, run):
    """The output, and the gradients of the input and of the parameters."""
    x = torch.randn(1, 5, HIDDEN, generator=torch.Generator().manual_seed(1))
    x = x.to(next(module.parameters()).device).requires_grad_()
    y = run(x)
    y = y[0] if isinstance(y, tuple) else y
    leaves = {"x": x} | {name: p for name, p in module.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(y.square().sum(), list(leaves.values()), allow_unused=True)
    return y, {name: each for name, each in zip(leaves, gradients, strict=True) if each is not None}


def compare(module, run, monkeypatch, implementation):
    calls, matrices = [], implementation.matrices
    monkeypatch.setattr(
        implementation, "matrices", lambda m, *a: calls.append(m) or matrices(m, *a)
    )
    found, outcomes = implementation.experts_modules(module).values(), []
    for name in ("eager", "evenmoe"):
        assert not calls
        for experts in found:
            experts.config._experts_implementation = name
        outcomes.append(results(module, run))
    assert set(calls) == set(found) != set()
    (expected, wanted), (y, gradients) = outcomes
    assert_close(y, expected)
    assert_gradients_close(gradients, wanted, torch.float32)


def test_the_walk_finds_the_families():
    assert len(SOURCES) > 50
    assert {"mixtral", "gpt_oss", "gemma4", "nemotron_h"} <= SOURCES.keys()


@pytest.mark.parametrize("family", SOURCES)
def test_a_familys_blocks_give_their_own_outputs_and_gradients(
    device, family, monkeypatch, implementation
):
    module = importlib.import_module(SOURCES[family])
    kinds = list(blocks_of(module))
    assert kinds
    for kind in kinds:
        config, takes = small_config(module, kind), inspect.signature(kind).parameters
        further = {
            "layer_idx": config.to_dict().get("num_hidden_layers", 1) - 1,
            "intermediate_size": 24,
        }
        block = randomized(kind(config, **{k: v for k, v in further.items() if k in takes})).to(
            device
        )
        for experts in implementation.experts_modules(block).values():
            assert implementation.fused_activation(experts) is not None
        run = block
        if hasattr(block, "_apply_gate"):
            routing = torch.randn(5, block.num_experts, device=device).softmax(1).topk(2)
            run = lambda x, b=block, r=routing: b(x[0], r.indices, r.values)  # noqa: E731
        compare(block, run, monkeypatch, implementation)


@pytest.mark.parametrize("family", ["ergo", "muse_spark"])
def test_a_model_that_normalises_its_experts_outputs(device, family, monkeypatch, implementation):
    import transformers

    if not hasattr(transformers.models, family):
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    module = importlib.import_module(SOURCES[family])
    sizes = {"hidden_size": HIDDEN, "head_dim": 8, "moe_intermediate_size": 24}
    if family == "ergo":
        sizes |= {
            "num_experts": 8,
            "first_dense_intermediate_size": 24,
            "shared_intermediate_size": 24,
        }
        config = transformers.ErgoConfig(**COMMON | sizes)
        model = module.ErgoForCausalLM(config)
    else:
        sizes |= {"num_local_experts": 8, "moe_hidden_size": 16}
        config = transformers.MuseSparkTextConfig(**COMMON | sizes)
        model = module.MuseSparkTextModel(config)
    model = randomized(model).to(device)
    for experts in implementation.experts_modules(model).values():
        assert "has_post_expert_norm" in implementation.why_not_fused(experts)
    compare(
        model, lambda x: model(inputs_embeds=x, use_cache=False)[0], monkeypatch, implementation
    )


def test_evenmoe_knows_all_that_transformers_implementations_read(implementation):
    read = {
        node.attr
        for name in ("moe", "finegrained_fp8", "sonicmoe")
        for function in ast.parse((PACKAGE / f"integrations/{name}.py").read_bytes()).body
        if getattr(function, "name", "").endswith("experts_forward")
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
    }
    tensors = {
        name + suffix
        for name in ("gate_up_proj", "up_proj", "down_proj")
        for suffix in ("", "_bias", "_scale_inv")
    }
    called = {"act_fn", "_apply_gate", "_apply_post_expert_norm"}
    # The last says that ids from E up may come, which are always skipped.
    settings = {"config", "num_experts", "activation_scheme", "block_size", "_is_expert_parallel"}
    assert read >= {"has_gate", "down_proj", "block_size"}
    assert read <= {*implementation.FLAGS, *tensors, *called, *settings}
    assert not implementation._NEW_FLAGS
