"""Checkpoints move both ways between Megatron's experts and evenmoe's."""

import pytest
import torch
from harness import Job, Trainer
from megatron.core import dist_checkpointing, parallel_state
from training import assert_follows


def state_of(trainer, layout, is_loading=False):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {"distrib_optim_sharding_type": layout, "dp_cp_group": group}
    model = trainer.chunks[0].module.sharded_state_dict(metadata=metadata)
    optimizer = trainer.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
    return {"model": model, "optimizer": optimizer}


def resume(folder, saves, layout, ranks):
    jobs = [
        Job({"expert_model_parallel_size": each}, {"use_distributed_optimizer": True})
        for each in ranks
    ]
    first = Trainer(jobs[0], saves)
    first.step(0)
    dist_checkpointing.save(state_of(first, layout), folder)
    expected = [first.step(index) for index in (1, 2)]  # The second shows the optimizer's state.

    second = Trainer(jobs[1], not saves, seed=1)
    # Without Transformer Engine, Megatron loads only into an optimizer that has made a step,
    second.step(9)
    state = dist_checkpointing.load(state_of(second, layout, is_loading=True), folder)
    second.chunks[0].load_state_dict(state["model"])
    second.optimizer.load_state_dict(state["optimizer"])
    # and leaves all parameters with one count of steps, which each would then advance.
    for part in second.optimizer.chained_optimizers:
        for moments in part.optimizer.state.values():
            moments["step"] = moments["step"].clone()
    assert_follows([second.step(index) for index in (1, 2)], expected, 1e-5)


@pytest.mark.parametrize(
    ("saves", "layout", "ranks"),
    [
        pytest.param(True, "dp_reshardable", (2, 2), id="from evenmoe"),
        pytest.param(False, "dp_reshardable", (2, 2), id="to evenmoe"),
        pytest.param(True, "fully_reshardable", (4, 2), id="from evenmoe, resharded"),
        pytest.param(False, "fully_reshardable", (2, 4), id="to evenmoe, resharded"),
    ],
)
def test_training_resumes(four_ranks, tmp_path, saves, layout, ranks):
    four_ranks.run(resume, tmp_path, saves, layout, ranks)


def swap_states(path, grouped):
    job = Job({}, grouped=grouped)
    for saves in (True, False):
        first, second = Trainer(job, saves), Trainer(job, not saves, seed=1)
        torch.save(first.chunks[0].state_dict(), path)
        second.chunks[0].load_state_dict(torch.load(path))
        assert_follows(second.step(0), first.step(0), 1e-5)


@pytest.mark.parametrize("grouped", [True, False])
def test_a_plain_state_dict_loads(one_rank, tmp_path, grouped):
    one_rank.run(swap_states, tmp_path / "state.pt", grouped)
