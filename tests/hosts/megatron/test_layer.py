"""One MoELayer's output and gradients under each of its options, against Megatron's own."""

from unittest import mock

import pytest
import torch
from harness import BF16, DEVICE, EXPERTS, HIDDEN, new_layer
from megatron.core import activations
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer.moe import moe_layer
from torch import nn
from torch.nn import functional
from training import assert_close

import evenmoe.megatron

PLAIN = {"gated_linear_unit": False}
DROP = {"moe_expert_capacity_factor": 0.6}
ON_INPUT = {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True}
SIGMOID = {"moe_router_score_function": "sigmoid"}
SITU = {"activation_func_tanh_clamp_scale": 1.5}
OPTIONS = {
    "sequential": {"grouped": False},
    "one expert a rank": {"num_moe_experts": 4, "grouped": False},
    "biases": {"add_bias_linear": True},
    "fused swiglu": {"bias_activation_fusion": True},
    "clamped swiglu": {"activation_func_clamp_value": 0.8},
    "offset": {"glu_linear_offset": 0.5},
    "situ": SITU,
    "situ, capped": SITU | {"activation_func_tanh_clamp_scale_linear": 0.7},
    "geglu": {"activation_func": functional.gelu},
    "gpt-oss": {
        "activation_func": quick_gelu,
        "activation_func_clamp_value": 0.8,
        "glu_linear_offset": 1.0,
        "add_bias_linear": True,
        "bias_activation_fusion": True,
    },
    "quick_gelu": PLAIN | {"activation_func": activations.quick_gelu},
    "fast_gelu": PLAIN | {"activation_func": activations.fast_gelu},
    "squared_relu": PLAIN | {"activation_func": activations.squared_relu},
    "clamp without a gate": PLAIN
    | {"activation_func": functional.gelu, "activation_func_clamp_value": 0.8},
    "probs on input": ON_INPUT | {"add_bias_linear": True},
    "probs on input, dropped": ON_INPUT | DROP | {"add_bias_linear": True},
    "drop by probs": DROP,
    "drop by position": DROP | {"moe_token_drop_policy": "position"},
    "pad to capacity": {
        "moe_expert_capacity_factor": 1.3,
        "moe_pad_expert_input_to_capacity": True,
    },
    "gated shared expert": {
        "moe_shared_expert_intermediate_size": 16,
        "moe_shared_expert_gate": True,
    },
    "latent": {"moe_latent_size": 24, "moe_shared_expert_intermediate_size": 16},
    "allgather": {"moe_token_dispatcher_type": "allgather"},
    "deepseek's router": SIGMOID
    | {
        "moe_router_enable_expert_bias": True,
        "moe_router_num_groups": 4,
        "moe_router_group_topk": 2,
        "moe_router_topk": 3,
        "moe_router_topk_scaling_factor": 2.5,
        "moe_router_load_balancing_type": "seq_aux_loss",
    },
    "sinkhorn": {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0},
    "z-loss and jitter": {"moe_z_loss_coeff": 0.1, "moe_input_jitter_eps": 0.1},
    "fp64 router": {"moe_router_dtype": "fp64"},
    "bf16 router": BF16 | {"moe_router_dtype": None},
    "fp16": {"fp16": True, "params_dtype": torch.float16},
}


class Linear(nn.Linear):
    """In place of Transformer Engine's, for the latent projections."""

    def __init__(self, inputs, outputs, *, bias, **_):
        super().__init__(inputs, outputs, bias)

    def forward(self, x):
        return super().forward(x), None


def results(swap, options, prepare=None, **arguments):
    ranks, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    options = {"grouped": True, "expert_model_parallel_size": ranks} | options
    with mock.patch.multiple(moe_layer, HAVE_TE=True, TELinear=Linear):
        layer = new_layer(**options)
    if swap:
        evenmoe.megatron.parallelize(layer, balance="exact")
    if prepare is not None:
        prepare(layer)
    generator = torch.Generator().manual_seed(rank)
    x, grad = torch.randn(2, 12, 2, HIDDEN, generator=generator).to(layer.router.weight)
    y, _ = layer(x.requires_grad_(), **arguments)
    y.backward(grad)
    trained = {name: p.grad for name, p in layer.named_parameters() if p.requires_grad}
    return {"y": y.detach(), "x": x.grad} | trained


def compare(options, prepare=None, **arguments):
    got, expected = (results(swap, options, prepare, **arguments) for swap in (True, False))
    # In 16 bits, Megatron rounds after each of an expert's five steps.
    assert_close(got, expected, max(1e-5, 4 * torch.finfo(got["y"].dtype).eps))


@pytest.fixture(scope="module", params=["one_rank", "four_ranks"])
def ranks(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_an_option_is_honoured(ranks, options):
    ranks.run(compare, options)


def picks_alone_and_in_a_batch():
    layer = new_layer(grouped=True, expert_model_parallel_size=torch.distributed.get_world_size())
    layer.config.batch_invariant_mode = True  # The config itself would ask for FlashAttention.
    evenmoe.megatron.parallelize(layer)
    x, weights = torch.randn(90, HIDDEN, device=DEVICE), torch.rand(90, 2, device=DEVICE)
    tokens = x, torch.randint(EXPERTS, (90, 2), device=DEVICE), weights
    alone, batch = layer.experts(*(each[:1] for each in tokens)), layer.experts(*tokens)
    assert torch.equal(alone[0], batch[0][:1])


def test_batch_invariant_mode_turns_ours_on(ranks):
    ranks.run(picks_alone_and_in_a_batch)


def with_padding():
    compare({}, padding_mask=(torch.arange(12) >= torch.tensor([[12], [7]])).to(DEVICE))


def test_padding_leaves_the_auxiliary_loss(ranks):
    ranks.run(with_padding)


def freeze_all(layer):
    layer.experts.requires_grad_(False)


def freeze_one(layer):
    layer.experts.linear_fc1.weight1.requires_grad_(False)


def scatter(layer):
    for parameter in layer.parameters():
        parameter.data = parameter.data.clone()


@pytest.mark.parametrize("prepare", [freeze_all, freeze_one, scatter])
def test_parameters_may_change_after_set_up(ranks, prepare):
    ranks.run(compare, {}, prepare)


def overlap_dispatch_with_weight_gradients():
    def switch_on(layer):  # The config itself would ask for Transformer Engine.
        layer.config.overlap_dispatch_backward_with_experts_wgrad = True
        layer.setup_delayed_wgrad_for_dispatch_backward_overlap()

    assert_close(results(True, {}, switch_on), results(False, {}), 1e-5)


def test_backward_dw_may_run_inside_the_backward_pass(ranks):
    ranks.run(overlap_dispatch_with_weight_gradients)
