"""Checkpoints move both ways between torchtitan's experts and evenmoe's."""

import pytest
import torch
from harness import Job, Trainer
from torchtitan.components.checkpointer import CheckpointManager
from training import assert_follows


def with_checkpoints(config):
    config.checkpointer = CheckpointManager.Config(interval=1, keep_latest_k=0)


def resume(folder, saves, ranks):
    jobs = [Job({"expert_parallel_degree": each}, edit=with_checkpoints) for each in ranks]
    first = Trainer(jobs[0], saves, folder=folder)
    first.step(0)
    assert first.engine.save_checkpoint()
    expected = [first.step(index) for index in (1, 2)]  # The second shows the optimizer's state.
    first.engine.close()

    second = Trainer(jobs[1], not saves, seed=1, folder=folder)
    assert second.engine.load_checkpoint()
    assert_follows([second.step(index) for index in (1, 2)], expected, 1e-5)
    second.engine.close()


@pytest.mark.parametrize(
    ("saves", "ranks"), [(True, (4, 2)), (False, (2, 4))], ids=["from evenmoe", "to evenmoe"]
)
def test_training_resumes_on_other_ranks(four_ranks, tmp_path, saves, ranks):
    four_ranks.run(resume, tmp_path, saves, ranks)


def converts():
    ours, theirs = (Trainer(Job(), swap).engine for swap in (True, False))
    state, expected = (each.model_parts[0].state_dict() for each in (ours, theirs))
    converted = ours.state_dict_adapter.to_hf(state)
    assert "model.layers.0.mlp.experts.7.up_proj.weight" in converted
    torch.testing.assert_close(converted, theirs.state_dict_adapter.to_hf(expected), rtol=0, atol=0)
    torch.testing.assert_close(ours.state_dict_adapter.from_hf(converted), expected, rtol=0, atol=0)


def test_hugging_faces_names_convert_both_ways(one_rank):
    one_rank.run(converts)
