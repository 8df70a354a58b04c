"""Which models the transform takes, what it declines, and the manual's example."""

import importlib
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torchtitan
from harness import HIDDEN, TOKENS, Job, Trainer, new_config
from torch.fx.experimental.proxy_tensor import make_fx
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import LoRATransform, TokenDispatcherTransform, apply_transforms
from torchtitan.config.transform.base import convert_config_type
from torchtitan.config.transform.dist_moe import DistMoeTransform
from torchtitan.distributed import batch_invariant, cuda_graph
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher
from training import assert_follows, manual_blocks

import evenmoe.torchtitan
from evenmoe.torchtitan import EvenMoeTransform

EP2 = Job({"expert_parallel_degree": 2})
ALL_TO_ALL = TokenDispatcherTransform(dispatcher=AllToAllTokenDispatcher)


def subclass(kind):
    """As the converters to MXFP8 and NVFP4 make them, and users' overrides."""

    class Custom(kind):
        @dataclass(kw_only=True, slots=True)
        class Config(kind.Config):
            pass

    return Custom


def owners(model):
    return {config._owner for _, config, _, _ in model.traverse(RoutedExperts.Config)}


@pytest.mark.parametrize(
    ("family", "flavor"),
    [
        ("qwen3", "30B-A3B"),
        ("deepseek_v3", "16B"),
        ("deepseek_v4", "debugmodel"),
        ("gpt_oss", "20b"),
    ],
)
def test_torchtitans_models_are_taken(family, flavor):
    flavors = importlib.import_module(f"torchtitan.models.{family}.flavors")
    model = flavors.build_model_config(flavor, parallelism=ParallelismConfig(), seq_len=128)
    *_, (_, before, parent, name) = model.traverse(RoutedExperts.Config)
    assert RoutedExperts not in owners(EvenMoeTransform().transform(model))
    with torch.device("meta"):
        ours, theirs = (each.build().state_dict() for each in (getattr(parent, name), before))
    assert {n: t.shape for n, t in ours.items()} == {n: t.shape for n, t in theirs.items()}


def other_linear(moe):
    moe.routed_experts.w2 = convert_config_type(moe.routed_experts.w2, subclass(GroupedLinear))


def other_activation(moe):
    moe.routed_experts.activation_fn = subclass(SwiGLU).Config()


def with_output_norm(moe):
    moe.routed_experts.output_postprocess = new_config(Job()).model.norm


def other_experts(moe):
    moe.routed_experts = convert_config_type(moe.routed_experts, subclass(RoutedExperts))


CHANGES = [
    (other_linear, "w2 to be a plain GroupedLinear"),
    (other_activation, "activation_fn to be SwiGLU, ClampedSwiGLU or SiTUGLU"),
    (with_output_norm, "output_postprocess to be None"),
]


@pytest.mark.parametrize(
    ("change", "message"), [*CHANGES, (other_experts, "layers.1.* torchtitan's own RoutedExperts")]
)
def test_a_part_is_declined_and_the_model_left_alone(change, message):
    model = new_config(Job()).model
    change(model.layers[1].feed_forward)
    with pytest.raises(ValueError, match=f"EvenMoeTransform: expected .*{message}"):
        EvenMoeTransform().transform(model)
    assert owners(model.layers[0]) == {RoutedExperts}


@pytest.mark.parametrize(
    ("change", "message"), [*CHANGES, (ALL_TO_ALL.transform, "token_dispatcher to stay evenmoe's")]
)
def test_a_later_override_is_declined_as_the_model_is_built(change, message):
    moe = EvenMoeTransform().transform(new_config(Job()).model).layers[0].feed_forward
    change(moe)
    with pytest.raises(ValueError, match=message):
        moe.build()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (LoRATransform(), "without LoRA or quantisation"),
        (ALL_TO_ALL, "cannot be combined"),
        (DistMoeTransform(), "cannot be combined"),
    ],
)
def test_other_transforms_of_the_experts_are_declined(other, message, order):
    with pytest.raises(ValueError, match=message):
        apply_transforms(new_config(Job()), [EvenMoeTransform(), other][::order])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"balance": "even"}, "balance to be one of"), ({"max_tokens": 0}, "max_tokens to be at")],
)
def test_bad_arguments_are_declined(options, message):
    with pytest.raises(ValueError, match=message):
        apply_transforms(new_config(Job()), [EvenMoeTransform(**options)])


def test_a_dense_model_is_declined():
    with pytest.raises(ValueError, match="the model to have RoutedExperts"):
        EvenMoeTransform().transform(new_config(Job()).model.norm)


def new_experts():
    return EvenMoeTransform().transform(new_config(Job()).model.first_moe.routed_experts).build()


def test_batch_invariant_mode_turns_ours_on():
    experts = new_experts()
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    tokens = torch.randn(90, HIDDEN), torch.rand(90, 2), torch.randint(2, (90, 2))
    with (
        mock.patch.object(batch_invariant, "_batch_invariant_enabled", True),
        mock.patch.object(evenmoe, "experts", wraps=evenmoe.experts) as call,
    ):
        alone, batch = experts(*(each[:1] for each in tokens), None), experts(*tokens, None)
    assert call.call_args.kwargs["bitwise_invariance"]
    assert torch.equal(alone, batch[:1])


def test_tracing_is_declined():
    picks = torch.zeros(1, 2), torch.zeros(1, 2, dtype=torch.int64)
    with pytest.raises(ValueError, match="GraphTrainer"):
        make_fx(new_experts())(torch.zeros(1, HIDDEN), *picks, torch.zeros(8))


def declines_ranks():
    with pytest.raises(ValueError, match="max_tokens to be given with expert parallelism"):
        Trainer(Job(EP2.parallelism, ours={"max_tokens": None}), True)
    with pytest.raises(ValueError, match="over max_tokens"):
        Trainer(Job(EP2.parallelism, ours={"max_tokens": TOKENS - 1}), True).step(0)
    with (
        mock.patch.object(torch.distributed, "get_backend", return_value="fake"),
        pytest.raises(ValueError, match="have real expert-parallel ranks"),
    ):
        Trainer(EP2, True)


def test_expert_parallelism_needs_enough_max_tokens_and_real_ranks(four_ranks):
    four_ranks.run(declines_ranks)


def test_torchtitan_allows_cuda_graphs_across_ranks():
    config = new_config(EP2)
    config.training.disable_cuda_graphs = False
    with mock.patch.object(cuda_graph, "cuda_graphs_supported", return_value=True):
        with pytest.raises(ValueError, match="CUDA graphs support only"):
            apply_transforms(config, [])
        assert RoutedExperts not in owners(apply_transforms(config, [EvenMoeTransform()]))


def test_an_untested_release_is_declined():
    with (
        mock.patch.object(torchtitan, "__version__", "0.5.0"),
        pytest.raises(ImportError, match=r"be release 0\.4, .* got 0\.5\.0"),
    ):
        importlib.reload(evenmoe.torchtitan)


def runs_the_manual():
    def swap(config):
        (code,) = manual_blocks("torchtitan.md")
        names = {"my_recipe": lambda: config}
        exec(code, names)
        changed = names["my_recipe_on_evenmoe"]()
        assert RoutedExperts not in owners(changed)
        return changed

    assert_follows(*(Trainer(EP2, each).forward_backward(0) for each in (swap, False)), 1e-5)


def test_the_manuals_example(four_ranks):
    four_ranks.run(runs_the_manual)
