"""Bad arguments, and the end of a buffer."""

import dataclasses
import gc
import warnings

import numpy as np
import pytest
import torch

import evenmoe
from evenmoe import ep
from support import moved, problem
from support.ep import each_kind, new_buffer, opened, three_ranks, worlds
from support.ep_reference import Setup
from support.ranks import TIMEOUT

GOOD = {"S": 4, "H": 8, "K": 2, "E": 6, "num_ep_ranks": 3}
BAD_OPTIONS = [
    ({"S": 0}, ValueError, r"max_tokens \(S\) to be from 1"),
    ({"S": 2**40}, ValueError, "S to fit in 32 bits"),
    ({"S": 2**70}, ValueError, "S to fit in 64 bits"),
    ({"S": 2**27, "K": 8}, ValueError, "the rows of all ranks"),
    ({"H": 8.0}, TypeError, "H to be of type int, got float"),
    ({"K": 33}, ValueError, "to be from 1 to 32, got 33"),
    ({"E": 7}, ValueError, "multiple of the 3 ranks, got 7"),
    ({"num_ep_ranks": 2}, ValueError, "num_ep_ranks to be the group's size, 3, got 2"),
    ({"num_sms": 0}, ValueError, "num_sms"),
    ({"token_padding": 0}, ValueError, "token_padding"),
    ({"B": 0}, ValueError, r"slots \(B\)"),
    ({"group": 3}, TypeError, "group to be a ProcessGroup"),
    ({"comm_stream_priority": "high"}, TypeError, "comm_stream_priority"),
    ({"enable_pdl": "yes"}, TypeError, "enable_pdl to be of type bool"),
    ({"device": "meta"}, ValueError, "device to be one of cpu"),
    ({"dtype": torch.int32}, TypeError, "dtype to be .* got int32"),
    ({"balance": "even"}, ValueError, "balance to be one of exact, auto, off, got 'even'"),
    ({"transport": "pigeon"}, ValueError, "transport to be one of auto, symmetric"),
    ({"timeout": 0}, ValueError, "timeout to be positive"),
    ({"timeout": float("inf")}, ValueError, "timeout to be positive and at most"),
    ({"timeout": "long"}, TypeError, "timeout"),
    ({"copy_cost": -1}, ValueError, "copy_cost"),
    ({"max_replicas": 0}, ValueError, "max_replicas to be from 1"),
    ({"max_replicas": 1.0}, TypeError, "max_replicas"),
    ({"max_replicas": 1}, ValueError, "max_replicas to be left out unless balance is auto, got 1"),
    ({"max_replicas": 1, "B": 2, "balance": "auto"}, ValueError, "another number of slots"),
    ({"max_replicas": 1, "local_groups": True, "balance": "auto"}, ValueError, "with local_groups"),
]


def construct_badly(rank):
    for options, error, message in BAD_OPTIONS:
        with pytest.raises(error, match=f"Buffer: expected .*{message}"):
            ep.Buffer(**GOOD | {"group": rank.group, "device": rank.device} | options)


@worlds((3,), (3,), (), (3,))
def test_bad_options(world):
    world.run(construct_badly)


def construct_with_numpy(rank):
    sizes = {name: np.int8(size) for name, size in (GOOD | {"S": 100, "num_ep_ranks": 1}).items()}
    buffer = ep.Buffer(**sizes, group=rank.group, device=rank.device, timeout=np.float32(TIMEOUT))
    plan = buffer.plan(torch.zeros(100, 2, dtype=torch.int32, device=rank.device))
    buffer.destroy()
    return plan.N


@worlds(cpu_threads=(1,), gpu_threads=(1,))
def test_numpy_scalars_are_sizes_too(world):
    assert world.run(construct_with_numpy) == [200]


def construct_with_dedup(rank):
    ep.Buffer(4, 8, 2, 2, 1, group=rank.group, device=rank.device).destroy()


@worlds(cpu_threads=(1,), gpu_threads=(1,))
@pytest.mark.parametrize("name", ["EVENMOE_NUM_SMS_DEDUP", "MOONEP_NUM_SMS_DEDUP"])
def test_the_environment_is_checked(world, name, monkeypatch):
    monkeypatch.setenv(name, "1")
    world.run(construct_with_dedup)
    for value in ("0", "many"):
        monkeypatch.setenv(name, value)
        with pytest.raises(ValueError, match=f"{name} to be a whole number from 1"):
            world.run(construct_with_dedup)


def disagree(rank):
    setup = Setup()
    for change, message in [
        ({"S": 17}, r"\(S\) to be the same on all ranks"),
        ({"H": 32}, r"\(H\) to be the same"),
        ({"B": 1}, r"\(B\) to be the same"),
        ({"dtype": torch.float16}, "dtype to be the same"),
        ({"balance": "auto"}, "balance to be the same"),
        ({"K": 33}, r"\(K\) to be"),
        ({"sms": 0}, "num_sms|an error on rank 1"),
        ({"balance": "even"}, "got 'even'" if rank.index == 1 else "rank 1 was given a bad"),
    ]:
        with pytest.raises(ValueError, match=message):
            new_buffer(rank, setup._replace(**change) if rank.index == 1 else setup)
    sizes = {"S": 4, "H": 8, "K": 2, "E": rank.size, "num_ep_ranks": rank.size}
    with pytest.raises(ValueError, match=r"timeout to be positive|an error on rank 1"):
        ep.Buffer(
            **sizes, group=rank.group, device=rank.device, timeout=TIMEOUT * (rank.index != 1)
        )
    with opened(rank, setup) as buffer, pytest.raises(ValueError, match="same pool on all ranks"):
        buffer.reserve([torch.ones(2, 4096 * (1 + rank.index), device=rank.device)])


@each_kind
def test_ranks_that_disagree_all_raise(world):
    world.run(disagree)


def call_badly(rank):
    def zeros(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype, device=rank.device)

    setup, f32 = Setup(S=4, H=8), torch.float32
    x, weights, ids = zeros(4, 8) + 1, zeros(4, 2, dtype=f32), zeros(4, 2, dtype=torch.int32)
    with opened(rank, setup) as buffer:
        rows, row_weights, _, plan = buffer.dispatch(x, weights, ids)
        dispatch, combine, view = buffer.dispatch, buffer.combine, buffer.hidden_nvsh_buffer_view
        three = dict.fromkeys(["full_gate_weight", "full_up_weight", "full_down_weight"], zeros(8))
        layer = moved(problem(4, 8, 8, experts=2), rank.device)
        other, whole = dataclasses.replace(plan, NvS=1), zeros(8, 4, dtype=f32)
        value_errors = {
            r"hidden_sh to have shape \[T, H=8\], got \[4, 9\]": lambda: dispatch(zeros(4, 9)),
            "hidden_sh to have contiguous rows": lambda: dispatch(zeros(8, 4).T, None, ids),
            "hidden_sh to be on .* like the buffer, got meta": lambda: dispatch(x.to("meta")),
            "topk_experts_sk to be given": lambda: dispatch(x),
            r"topk_experts_sk to have shape \[T=3, K=2\]": lambda: dispatch(x[:3], None, ids),
            "at most S=4 tokens, got 8": lambda: dispatch(zeros(8, 8), None, ids.repeat(2, 1)),
            "route_weights_sk to have shape": lambda: dispatch(x, weights[:, :1], ids),
            r"tokens_per_expert to have shape \[E=6\]": lambda: dispatch(x, None, ids, ids[0]),
            "the plan's 4 tokens, got 3": lambda: dispatch(x[:3], plan=plan),
            "plan to have the buffer's .*NvS=1,": lambda: dispatch(x, plan=other),
            "outside the buffer": lambda: dispatch(view[:4], plan=plan),
            "combine: plan is required": lambda: combine(hidden_nvsh=rows),
            "hidden_nvsh to have shape": lambda: combine(plan, rows[1:]),
            "contiguous": lambda: combine(plan, rows.T.contiguous().T),
            "hidden_nvsh to alias": lambda: combine(plan, rows, zero_copy=True),
            "route_weights_nvs to alias": lambda: combine(
                plan, rows, row_weights, router_weights_zero_copy=True
            ),
            "route_weights_nvs to be given": lambda: combine(plan, rows, apply_weights=True),
            "prefetch_weight: plan is required": lambda: buffer.prefetch_weight(**three),
            "full_gate_weight to be given together": lambda: buffer.prefetch_weight(plan),
            "full_gate_scale to be given together": lambda: buffer.prefetch_weight(
                plan, **three, full_up_scale=zeros(8)
            ),
            r"tensors\[0\] to have shape \[E\+B=8": lambda: buffer.prefetch(plan, [zeros(6, 4)]),
            "densely": lambda: buffer.prefetch(plan, [zeros(8, 4)[:, ::2]]),
            "reduce_grad: plan is required": lambda: buffer.reduce_grad(),
            "full_up_grad to be given together": lambda: buffer.reduce_grad(plan, False, whole),
            "slots to hold 1 tensors": lambda: buffer.reduce_gradients(plan, [whole], []),
            r"shape \[R=3, B=2": lambda: buffer.reduce_gradients(plan, [whole], [whole]),
            r"parameters\[0\] to have shape \[m=2": lambda: buffer.reserve([whole]),
            "weights .call reserve first": lambda: buffer.push_replicas(plan, [zeros(2, 4)]),
            "gradients .call reserve first": lambda: buffer.replica_gradients([zeros(2, 4)]),
            "experts: expected gate_up to hold this rank's m=2": lambda: evenmoe.experts(
                **moved(problem(4, 8, 8, experts=3), rank.device), buffer=buffer
            ),
        }
        type_errors = {
            "hidden_sh to be bfloat16, got float32": lambda: dispatch(x.float(), None, ids),
            "hidden_sh to be of type Tensor, got list": lambda: dispatch([], None, ids),
            r"hidden_sh\[0\] to be float8_e4m3fn": lambda: dispatch((x, weights), None, ids),
            "topk_experts_sk to be int32 or int64": lambda: dispatch(x, None, weights),
            "route_weights_sk to be float32": lambda: dispatch(x, ids, ids),
            "tokens_per_expert to be int32": lambda: dispatch(x, None, ids, zeros(6)),
            "plan to be a MoonEPCommPlan": lambda: combine(rows),
            "hidden_nvsh to be of type Tensor": lambda: combine(plan),
            "route_weights_nvs to be float32": lambda: combine(plan, rows, row_weights.half()),
            "tensors to be a list of tensors": lambda: buffer.prefetch(plan, whole),
            "be float32, got bfloat16": lambda: buffer.reduce_gradients(plan, [x], [x]),
            "buffer to be of type Buffer, got int": lambda: evenmoe.experts(**layer, buffer=1),
        }
        # The last exchange shows that no refused call got half-way.
        for error, calls in ((ValueError, value_errors), (TypeError, type_errors)):
            for message, call in calls.items():
                with pytest.raises(error, match=message):
                    call()
        rows, _, _, plan = dispatch(x, None, ids)
        assert (combine(plan, rows)[0] == 2).all()


@three_ranks
def test_bad_calls_change_nothing(world):
    world.run(call_badly)


def use_after_destroy(rank):
    buffer = new_buffer(rank, Setup())
    view = buffer.hidden_nvsh_buffer_view.fill_(3)
    assert buffer.memory_bytes > view.nbytes
    assert not buffer.destroyed
    buffer.destroy()
    if rank.index == 0:
        buffer.destroy()
    assert buffer.destroyed
    assert buffer.memory_bytes == 0
    for call in (buffer.barrier, buffer.combine, lambda: buffer.hidden_nvsh_buffer_view):
        with pytest.raises(ValueError, match="destroyed"):
            call()
    assert (view == 3).all()


@each_kind
def test_destroy_ends_the_buffer_but_not_its_views(world):
    world.run(use_after_destroy)


def collect_alone(rank):
    quiet, strict = (new_buffer(rank, Setup(), explicitly_destroy=flag) for flag in (False, True))
    with opened(rank, Setup()) as last:
        if rank.index == 0:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                del quiet, strict
                gc.collect()
            assert [warning.category for warning in caught] == [ResourceWarning]
        else:
            strict._explicitly_destroy = False
        last.barrier()  # Rank 0 would never get here if collection waited for the others.


@worlds((2,), gpu_processes=(2,))
def test_collection_waits_for_no_peer(world):
    world.run(collect_alone)
