"""Megatron's parameters and main_grad are used where they lie."""

from unittest import mock

import pytest
import torch
from harness import BF16, Job, Trainer
from megatron.core.transformer.moe.moe_layer import MoELayer

import evenmoe
import evenmoe.megatron


def then_moved(chunks):
    evenmoe.megatron.parallelize(chunks)
    for parameter in chunks[0].parameters():
        parameter.data = parameter.data.clone()


def shares_memory(job, swap):
    trainer = Trainer(job, swap)
    with mock.patch.object(evenmoe, "experts", wraps=evenmoe.experts) as experts:
        trainer.step(0)
    layer = [each for each in trainer.chunks[0].modules() if isinstance(each, MoELayer)][-1]
    stacks, totals = experts.call_args.args[3:], experts.call_args.kwargs["grad_buffers"]
    for name, stack, total in zip(("fc1", "fc2"), stacks, totals, strict=True):
        own = [p for key, p in layer.experts.named_parameters() if name in key][::-1]
        assert [row.data_ptr() for row in stack] == [p.data_ptr() for p in own]
        if job.grouped:
            assert total.dtype == torch.float32
            assert [row.data_ptr() for row in total] == [p.main_grad.data_ptr() for p in own]


@pytest.mark.parametrize("grouped", [True, False])
@pytest.mark.parametrize(("sharded", "swap"), [(True, True), (False, True), (False, then_moved)])
def test_nothing_is_copied(one_rank, grouped, sharded, swap):
    job = Job(BF16, {"use_distributed_optimizer": sharded}, grouped=grouped, lengths=(8,))
    one_rank.run(shares_memory, job, swap)
