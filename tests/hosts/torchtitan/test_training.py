"""A model trains as it does without evenmoe."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from harness import HIDDEN, INNER, TOKENS, Job, Trainer
from torchtitan.config.transform import LoRATransform, apply_transforms
from torchtitan.config.transform.base import convert_config_type
from torchtitan.distributed.activation_remat import (
    ActivationRematConfig,
    DefaultActivationRematConfig,
    FullActivationRematConfig,
)
from torchtitan.models.common.activation import ClampedSwiGLU, SiTUGLU
from torchtitan.models.common.config_utils import make_shared_expert_ffn_config
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear
from torchtitan.models.gpt_oss.sharding import routed_expert_linear_sharding_config
from training import (
    assert_follows,
    assert_same_gradients,
    assert_trains_alike,
    assert_trains_in_fp8,
    each_job,
)

import evenmoe
from evenmoe.torchtitan import EvenMoeTransform

EP2, EP4 = {"expert_parallel_degree": 2}, {"expert_parallel_degree": 4}
PIPELINE = EP2 | {"pipeline_parallel_degree": 2, "num_pp_microbatches": 4}
TENSOR = EP4 | {"tensor_parallel_degree": 2}
FULL = FullActivationRematConfig()
ZEROS = dict.fromkeys(("weight", "bias"), torch.nn.init.zeros_)  # The harness fills them.


def pipeline(schedule):
    parts = [[f"layers.{index}"] for index in range(4)]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    names = "pipeline_parallel_schedule", "pipeline_parallel_module_fqns_per_model_part"
    return PIPELINE | dict(zip(names, (schedule, parts), strict=True))


def like_gpt_oss(config):
    sharding = routed_expert_linear_sharding_config(
        enable_ep=config.parallelism.expert_parallel_degree > 1
    )
    for block in config.model.layers:
        experts = block.feed_forward.routed_experts
        experts.activation_fn = ClampedSwiGLU.Config(swiglu_limit=3.0)
        experts.w13, experts.w2 = (
            replace(
                convert_config_type(linear, GptOssGroupedLinear),
                param_init=ZEROS,
                sharding_config=sharding,
            )
            for linear in (experts.w13, experts.w2)
        )


def like_kimi(config):
    """A shared expert, a balancing bias and SiTU-GLU."""
    for block in config.model.layers:
        moe = block.feed_forward
        moe.routed_experts.activation_fn = SiTUGLU.Config(beta=1.5, linear_beta=0.7)
        moe.load_balance_coeff = 1e-3
        moe.shared_experts = make_shared_expert_ffn_config(
            dim=HIDDEN,
            hidden_dim=INNER,
            w13_param_init=ZEROS,
            w2_param_init=ZEROS,
            enable_sp=config.parallelism.enable_sequence_parallel,
        )


def with_typechecking(config):
    config.debug.spmd_typechecking = True


def follows(job):
    assert_trains_alike(partial(Trainer, job), job.rounded)


def has_the_same_gradients(job):
    ours, theirs = Trainer(job, True), Trainer(job, False)
    losses = ours.forward_backward(0), theirs.forward_backward(0)
    assert_follows(*losses, 1e-2 if job.rounded else 1e-5)
    assert_same_gradients(ours.first_gradients, theirs.first_gradients, job.rounded)


@each_job(
    {
        "expert and data": Job(EP2, padding=5),
        "pipeline and recomputation": Job(PIPELINE | {"num_pp_microbatches": 2}, FULL),
    }
)
def test_loss_and_norm_follow_torchtitans_for_20_steps(four_ranks, job):
    four_ranks.run(follows, job)


@each_job({"biases": Job(edit=like_gpt_oss, padding=5), "bf16": Job(rounded="bfloat16")})
def test_one_rank_follows_torchtitans_for_20_steps(one_rank, job):
    one_rank.run(follows, job)


@each_job(
    {
        "data alone": Job(),
        "biases": Job(EP4, None, edit=like_gpt_oss, padding=5),
        "shared expert": Job(EP4, FULL, edit=like_kimi, ours={"transport": "collective"}),
        "fp32 parameters": Job(EP2, rounded="float32", ours={"balance": "off"}),
        "bf16": Job(EP2, rounded="bfloat16"),
        "typechecking": Job(EP2, edit=with_typechecking),
        "lora elsewhere": Job(EP2, later=(LoRATransform(target_modules=["wo"]),)),
        "replicated, accumulated": Job(
            EP2 | {"data_parallel_replicate_degree": 2, "fsdp_defer_gradient_reduction": True},
            accumulation=2,
        ),
        "tensor": Job(TENSOR, ours={"max_tokens": TOKENS // 2}, padding=5),
        "tensor without sequence": Job(TENSOR | {"enable_sequence_parallel": False}),
        "context": Job(EP4 | {"context_parallel_degree": 2}, padding=5),
        "interleaved": Job(pipeline("Interleaved1F1B"), layers=4),
        # torchtitan's own recomputation fails under this schedule.
        "zero bubble": Job(pipeline("ZBVZeroBubble"), None, layers=4),
    }
)
def test_the_gradients_are_torchtitans(four_ranks, job):
    four_ranks.run(has_the_same_gradients, job)


def test_fp8_follows_torchtitans_bf16(four_ranks):
    job = Job(EP2, rounded="bfloat16", ours={"precision": "fp8"})
    four_ranks.run(assert_trains_in_fp8, partial(Trainer, job))


def count_calls(remat):
    trainer = Trainer(Job(remat=remat, layers=1), True)
    with mock.patch.object(evenmoe, "experts", wraps=evenmoe.experts) as experts:
        trainer.forward_backward(0)
    return experts.call_count


@pytest.mark.parametrize(
    ("remat", "calls"),
    [
        (DefaultActivationRematConfig(), 1),
        (FULL, 2),
        (ActivationRematConfig(save_regions=["*"], recompute_regions=["*.evenmoe"]), 2),
    ],
)
def test_the_policy_decides_whether_the_experts_are_recomputed(one_rank, remat, calls):
    assert one_rank.run(count_calls, remat) == [calls]


def replays_graphs():
    ranks = {"expert_parallel_degree": torch.distributed.get_world_size()}

    def swap(config):
        config = apply_transforms(config, [EvenMoeTransform(max_tokens=TOKENS)])
        config.training.disable_cuda_graphs = False
        return replace(config)

    job = Job(ranks, rounded="bfloat16")
    trainers = Trainer(job, swap), Trainer(job, False)
    got, expected = ([each.step(index) for index in range(6)] for each in trainers)
    trainers[0].engine.close()
    assert_follows(got, expected, 3e-2)


@pytest.mark.parametrize("size", [1, 4])
def test_steps_replay_from_a_cuda_graph(one_rank, four_ranks, size):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    (one_rank if size == 1 else four_ranks).run(replays_graphs)
