"""What is declined, and the manual's examples."""

import dataclasses
import importlib
from unittest import mock

import megatron.core
import pytest
import torch
from harness import DEVICE, HIDDEN, Job, Trainer, new_chunks, new_config, new_layer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import nn
from torch.nn import functional
from training import assert_follows, manual_blocks

import evenmoe.megatron
from evenmoe.megatron import parallelize

# They are set on a finished layer, since most need packages or GPUs to get that far.
DECLINED = [
    {"expert_gtp_weight_remat_size": 2},
    {"fp8": "hybrid"},
    {"fp4": "e2m1"},
    {"quant_recipe": "a recipe"},
    {"use_kitchen": True},
    {"activation_func_fp8_input_store": True},
    {"moe_token_dispatcher_type": "flex"},
    {"moe_megakernel_backend": "mok"},
    {"moe_virtual_expert_load_balance": True},
    {"moe_shared_expert_overlap": True},
    {"moe_expert_rank_capacity_factor": 1.0},
    {"use_transformer_engine_op_fuser": True},
    {"use_te_activation_func": True},
    {"moe_use_grouped_tensor": True},
    {"moe_single_grouped_weight": True},
    {"moe_single_grouped_bias": True},
    {"moe_mlp_glu_interleave_size": 32},
    {"cpu_offloading": True},
    {"moe_paged_stash": True},
    {"offload_modules": ["core_attn", "moe_act"], "fine_grained_activation_offloading": True},
    {"moe_training_matches_inference": True},
    {"transformer_impl": "inference_optimized"},
    {"cuda_graph_impl": "local"},
    {"moe_pad_experts_for_cuda_graph_inference": True},
    {"moe_shortcut_connection": True},
    {"activation_func": functional.relu},
    {"activation_func_tanh_clamp_scale": 2.0, "gated_linear_unit": False},
    dict.fromkeys(
        ("moe_pad_expert_input_to_capacity", "moe_apply_probs_on_input", "add_bias_linear"), True
    ),
]


def declines(options):
    assert options.keys() <= {each.name for each in dataclasses.fields(TransformerConfig)}
    first, second = new_layer(), new_layer()
    vars(second.config).update(options)
    with pytest.raises(ValueError, match=f"megatron.parallelize: expected {next(iter(options))} "):
        parallelize([first, second])
    assert type(first.experts) is SequentialMLP


@pytest.mark.parametrize("options", DECLINED, ids=lambda options: next(iter(options)))
def test_an_option_is_declined_and_the_model_left_alone(one_rank, options):
    one_rank.run(declines, options)


def declines_split_experts():
    layer = new_layer(expert_tensor_parallel_size=2, expert_model_parallel_size=2)
    with pytest.raises(ValueError, match="expert_tensor_parallel_size to be 1"):
        parallelize(layer)
    layer.config.expert_tensor_parallel_size = 1
    with pytest.raises(ValueError, match="tensor-parallel group to have one rank, got 2"):
        parallelize(layer)


def test_tensor_parallel_experts_are_declined(four_ranks):
    four_ranks.run(declines_split_experts)


def declines_models():
    def refuses(model, message, error=ValueError, **options):
        with pytest.raises(error, match=message):
            parallelize(model, **options)

    refuses(None, "model to be of type Module", TypeError)
    refuses(nn.Linear(2, 2), "have a config with num_moe_experts")
    refuses(new_layer(), "balance to be one of", balance="even")
    refuses(new_layer(), "max_tokens to be at least 1", max_tokens=0)
    refuses(Trainer(Job({}), False).chunks, "wrapped in DistributedDataParallel afterwards")
    parallelize(layer := new_layer())
    refuses(layer, "runs on evenmoe already")
    for name, message in [("", "Megatron's own MoELayer"), ("experts", "or SequentialMLP")]:
        module = (layer := new_layer()).get_submodule(name)
        module.__class__ = type("Custom", (type(module),), {})
        refuses(layer, f"{message}, got Custom")


def test_other_models_and_bad_arguments_are_declined(one_rank):
    one_rank.run(declines_models)


def add_adapter(linear):
    linear.adapter = nn.Linear(2, 2)


def mark_for_fsdp(linear):
    linear.weight.__fsdp_param__ = True


def wrap_weight(linear):
    linear.weight.__class__ = type("Quantised", (nn.Parameter,), {})


def declines_later(change, message):
    parallelize(layer := new_layer())
    change(layer.experts.local_experts[1].linear_fc2)
    with pytest.raises(ValueError, match=message):
        layer(torch.zeros(4, 1, HIDDEN, device=DEVICE))


@pytest.mark.parametrize(
    ("change", "message"),
    [(add_adapter, "without adapters"), (mark_for_fsdp, "FSDP"), (wrap_weight, "got Quantised")],
)
def test_what_comes_after_set_up_is_declined_at_the_first_call(one_rank, change, message):
    one_rank.run(declines_later, change, message)


def test_an_untested_release_is_declined():
    with (
        mock.patch.object(megatron.core, "__version__", "0.22.0"),
        pytest.raises(ImportError, match=r"be release 0\.21, .* got 0\.22\.0"),
    ):
        importlib.reload(evenmoe.megatron)


def takes_a_dense_stage():
    (stage,) = new_chunks(new_config())
    for layer in stage.decoder.layers:
        layer.mlp = nn.Identity()
    parallelize(stage)
    stage.config.fp8 = "hybrid"
    with pytest.raises(ValueError, match="fp8"):
        parallelize(stage)


def test_a_stage_without_experts_takes_and_declines_what_the_others_do(one_rank):
    one_rank.run(takes_a_dense_stage)


def runs_the_manual():
    def swap(chunks):
        (code,) = manual_blocks("megatron.md")
        names = {"build_model": lambda: chunks[0]}
        exec(code, names)
        assert type(names["model_provider"]().decoder.layers[0].mlp.experts) is not SequentialMLP

    assert_follows(Trainer(Job({}), swap).step(0), Trainer(Job({}), False).step(0), 1e-5)


def test_the_manuals_example(one_rank):
    one_rank.run(runs_the_manual)
