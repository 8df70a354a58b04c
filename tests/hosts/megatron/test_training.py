"""A GPT model trains as it does without evenmoe."""

from functools import partial

from harness import BF16, LENGTH, Job, Trainer, new_hybrid
from training import STEPS, assert_trains_alike, assert_trains_in_fp8, each_job

EP2, EP4 = {"expert_model_parallel_size": 2}, {"expert_model_parallel_size": 4}
PIPELINE = EP2 | {"pipeline_model_parallel_size": 2}
INTERLEAVED = PIPELINE | {"virtual_pipeline_model_parallel_size": 2, "num_layers": 4}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SHARED = {"moe_shared_expert_intermediate_size": 16}
BIAS = {"add_bias_linear": True}
SHARDED = {"use_distributed_optimizer": True}
# Buckets of a few experts each.
OVERLAP = SHARDED | {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 2500}
COMBINED = {"overlap_moe_expert_parallel_comm": True}
DEFERRED = {"delay_wgrad_compute": True}


def recomputed(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def follows(job, steps):
    assert_trains_alike(partial(Trainer, job), job.options.get("bf16"), steps)


@each_job(
    {
        "expert and data": Job(EP2 | SHARED, OVERLAP, grouped=True),
        "deferred weight gradients": Job(
            EP2 | BF16 | COMBINED | DEFERRED, OVERLAP | DEFERRED, grouped=True
        ),
        "pipeline and recomputation": Job(PIPELINE | FULL, lengths=(LENGTH,) * 3),
    }
)
def test_loss_and_norm_follow_megatrons_for_20_steps(four_ranks, job):
    four_ranks.run(follows, job, STEPS)


@each_job({"sequential": Job({}), "grouped": Job(BF16 | BIAS, SHARDED, grouped=True)})
def test_one_rank_follows_megatrons_for_20_steps(one_rank, job):
    one_rank.run(follows, job, STEPS)


@each_job(
    {
        "recompute layernorm": Job(EP2 | recomputed("layernorm"), grouped=True),
        "sequential, overlapped": Job(EP2 | BIAS, OVERLAP),
        "padding between experts": Job(EP2 | {"ffn_hidden_size": 10}, OVERLAP, grouped=True),
        "biases in main_grad": Job(EP2 | BIAS, SHARDED, grouped=True),
        "bf16 main_grad, deferred": Job(
            EP2 | BF16 | COMBINED | DEFERRED,
            {"grad_reduce_in_fp32": False} | DEFERRED,
            grouped=True,
        ),
        "averaged in the collective": Job(EP2, {"average_in_collective": True}, grouped=True),
        "recompute moe": Job(EP2 | SHARED | recomputed("moe", "shared_experts"), grouped=True),
        "recompute moe_act": Job(EP2 | recomputed("moe_act"), grouped=True),
        "collective": Job(EP2, ours={"balance": "exact", "transport": "collective"}, grouped=True),
        "unbalanced": Job(EP2, ours={"balance": "off"}),
        "hybrid model": Job(EP2 | {"num_layers": 4}, OVERLAP, grouped=True, build=new_hybrid),
        "chunked mlp": Job(EP2 | {"mlp_chunks_for_training": 2}, OVERLAP, grouped=True),
        # Megatron allows these only in 16 bits, which would hide more.
        "combined 1F1B, deferred": Job(
            INTERLEAVED | SHARED | {"unchecked": COMBINED | DEFERRED},
            OVERLAP | DEFERRED,
            grouped=True,
            lengths=(LENGTH,) * 4,
        ),
        "interleaved": Job(INTERLEAVED, OVERLAP, grouped=True, lengths=(LENGTH,) * 4),
        "growing in flight": Job(
            INTERLEAVED | FULL | {"variable_seq_lengths": True}, lengths=(8, 16, 40, 70)
        ),
        "max_tokens": Job(EP4 | BF16, SHARDED, {"max_tokens": 2 * LENGTH}, grouped=True),
        "data alone": Job({}, SHARDED),
        "tensor and sequence": Job(
            EP4 | {"tensor_model_parallel_size": 2, "sequence_parallel": True}
        ),
    }
)
def test_two_steps_follow_megatrons(four_ranks, job):
    four_ranks.run(follows, job, 2)


def test_fp8_follows_megatrons_bf16(four_ranks):
    job = Job(EP2 | BF16, SHARDED, {"balance": "exact", "precision": "fp8"}, grouped=True)
    four_ranks.run(assert_trains_in_fp8, partial(Trainer, job))
