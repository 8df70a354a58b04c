"""The hard inputs that need several ranks, on both transports."""

import random
import time

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import evenmoe
from support import Guarded, Target, assert_identical, embedded, large, moved, problem
from support.backward import (
    PARAMETERS,
    assert_gradients_close,
    assert_gradients_identical,
    leaves_of,
)
from support.ep import each, each_balance, opened, plan_with, routing, worlds
from support.ep_backward import Stack, gathered, gradients_of, is_expert, merged, step
from support.ep_reference import Setup, decode
from support.hard import (
    assert_gradients,
    assert_result,
    each_stored,
    skip_unless_full_size,
    stored_problem,
    trained,
)

TOKENS = ("x", "ids", "weights")
on_two_ranks = worlds((), (2,), (), (2,), collective=[("threads", 2)])
on_one_rank = worlds((), (1,), (), (1,), collective=[("threads", 1)])


def share_of(rank, arguments, counts):
    """This rank's tokens and experts, on its device."""
    share = len(arguments["gate_up_bias"]) // rank.size
    experts = slice(rank.index * share, (rank.index + 1) * share)
    own = {name: arguments[name].split(counts)[rank.index] for name in TOKENS}
    own |= {name: arguments[name][experts] for name in PARAMETERS}
    return moved(arguments | own, rank.device)


def run_both_passes(rank, setup, arguments, counts, loss):
    own = share_of(rank, arguments, counts)
    leaves = leaves_of(own, trained(own))
    with opened(rank, setup) as buffer:
        buffer.hidden_nvsh_buffer_view.fill_(torch.nan)
        buffer.router_weight_buffer_view.fill_(torch.nan)
        y = evenmoe.experts(**own | leaves, buffer=buffer)
        got = torch.autograd.grad(loss(y), list(leaves.values()))
        return moved(dict(zip(leaves, got, strict=True)) | {"y": y.detach()}, "cpu")


def squared_sum(y):
    return y.square().sum()


def check_both_passes(world, setup, arguments, counts):
    """Against one device's reference. Returns the whole batch's and all experts' gradients."""
    got = gathered(world.run(run_both_passes, setup, arguments, counts, squared_sum))
    y = got.pop("y")
    assert_result(y, arguments)
    assert_gradients(got, arguments, 2 * y)
    return got


# Ranks round a token's partial sums, which one device does not: fp16 keeps that small.
def small_problem(world, stored, ids):
    return stored_problem(Target(world.device, "auto"), stored, ids=ids, dtype=torch.float16)


SMALL = Setup(S=4, H=128, K=2, m=2, dtype=torch.float16)


@on_two_ranks
@each_stored
@pytest.mark.parametrize("balance", ["exact", "off"])
@each("counts", {"zero_tokens": [0, 0], "all_for_rank_0": [4, 4], "an_empty_rank": [1, 0]})
def test_ranks_without_tokens_or_rows(world, stored, balance, counts):
    arguments = small_problem(world, stored, torch.randint(2, (sum(counts), 2)))
    got = check_both_passes(world, SMALL._replace(balance=balance), arguments, counts)
    assert not any(got[name][2:].any() for name in got.keys() & PARAMETERS)


@on_two_ranks
@each_balance
@pytest.mark.parametrize("counts", [[1, 0], [0, 1]], ids=["own_expert", "remote_expert"])
def test_a_sentinels_weight_has_no_gradient(world, balance, counts):
    arguments = small_problem(world, "plain", torch.tensor([[1, 4]]))
    arguments["weights"] = torch.tensor([[1.0, 0.0]])
    got = check_both_passes(world, SMALL._replace(balance=balance), arguments, counts)
    assert got["weights"][0, 0] > 0
    assert got["weights"][0, 1] == 0


@on_two_ranks
@each_balance
def test_gradients_do_not_scale_with_the_ranks(world, balance):
    setup = Setup(S=6, H=8, K=2, m=1, balance=balance, dtype=torch.float32)
    arguments = problem(12, 8, 8, 2, dtype=setup.dtype, bias=setup.dtype)
    leaves = leaves_of(arguments)
    evenmoe.experts(**arguments | leaves).square().mean().backward()
    # Each rank takes the mean of its half, so the caller divides by their number.
    results = world.run(run_both_passes, setup, arguments, [6, 6], lambda y: y.square().mean() / 2)
    got = gathered(results)
    expected = {name: leaf.grad for name, leaf in leaves.items()}
    assert_gradients_close({name: got[name] for name in leaves}, expected, setup.dtype)


def run_with_views(rank, setup, arguments):
    own = share_of(rank, arguments, [3, 3])
    views = {name: embedded(own[name].cpu(), padding=3, fill=1) for name in ("ids", "weights")}
    views = moved(views, rank.device)
    # The other rank's rows lie together, so that the test stays within 4 GiB.
    stride = 2**30 if rank.index == 0 else setup.H
    views["x"] = own["x"].new_empty_strided((3, setup.H), (stride, 1)).copy_(own["x"])
    ones = own["x"].new_ones(()).expand(3, setup.H)
    with opened(rank, setup) as buffer:
        results = [evenmoe.experts(**inputs, buffer=buffer) for inputs in (own | views, own)]
        assert_identical(*results)
        got = step(buffer, own | views, ones)
        assert_gradients_identical(got, step(buffer, own, ones.contiguous()))


@on_two_ranks
@large
def test_strided_routing_and_tokens_2_to_the_30_apart(world):
    world.run(run_with_views, SMALL, small_problem(world, "plain", torch.randint(4, (6, 2))))


def bytes_touched(rank, setup, arguments):
    own = share_of(rank, arguments, [1, 0])
    with opened(rank, setup) as buffer:
        own["buffer"] = buffer
        size = evenmoe.plan_experts(**own).workspace_bytes
        workspace = Guarded([size], torch.uint8, rank.device).tensor
        rows, before = buffer.hidden_nvsh_buffer_view.fill_(torch.nan), workspace.clone()
        y = evenmoe.experts(**own, workspace=workspace)
        return y.cpu(), int((~rows.isnan()).any(1).sum()), int((workspace != before).sum())


@on_two_ranks
def test_one_token_in_a_large_buffer_makes_no_more_work(world):
    arguments, touched = small_problem(world, "plain", torch.tensor([[0, 3]])), {}
    for capacity in (8, 4096):
        results = world.run(bytes_touched, SMALL._replace(S=capacity, P=1), arguments)
        outputs, rows, sizes = zip(*results, strict=True)
        assert_result(torch.cat(outputs), arguments)
        assert sum(rows) == SMALL.K
        touched[capacity] = max(sizes)
    assert touched[4096] - touched[8] <= 4096 * SMALL.K * 32  # Tables, but no rows of 256 bytes.


def run_large_buffer(rank, setup, ids):
    x = torch.randn(setup.S, setup.H, dtype=setup.dtype, device=rank.device)
    with opened(rank, setup) as buffer:
        rows, _, _, plan = buffer.dispatch(x, None, ids.to(rank.device), zero_copy=True)
        assert rows.nbytes > 2**31
        for picks in decode(plan.dst, setup.S, setup.K, plan.NvS)[1].T:
            assert torch.equal(rows[picks], x)
        assert torch.equal(buffer.combine(plan, rows, zero_copy=True)[0], setup.K * x)


@on_one_rank
@large
def test_a_row_buffer_over_2_gib(world):
    skip_unless_full_size(world.device)
    setup = Setup(S=37_500, H=7168, K=8, m=8)
    world.run(run_large_buffer, setup, *routing(setup, 1, 0.0))


def run_large_prefetch(rank, setup):
    whole = torch.empty(setup.m + 1, 7168, 3072, dtype=torch.bfloat16, device=rank.device)
    whole[98].view(torch.int16).random_()
    whole[-1] = 0
    with opened(rank, setup) as buffer:
        buffer.prefetch(plan_with(buffer, torch.tensor([[98]], dtype=torch.int32)), [whole])
    assert torch.equal(whole[-1].view(torch.int16), whole[98].view(torch.int16))


@on_one_rank
@large
def test_a_prefetch_of_expert_98(world):
    world.run(run_large_prefetch, Setup(m=99, B=1))


def run_shared_layers(rank, state, batches):
    setup, draw = Setup(S=20, H=32, K=2, m=3, dtype=torch.float32), random.Random(0)

    def slowed(layer, x):
        if draw.randrange(rank.size) == rank.index:
            time.sleep(0.005)
        return layer(x)

    def call(layer, x):
        return checkpoint(slowed, layer, x, use_reentrant=False, preserve_rng_state=False)

    with opened(rank, setup) as buffer:
        model = Stack(buffer=buffer)
        own = model[0].local_experts
        model.load_state_dict({n: t[own] if is_expert(n) else t for n, t in state.items()})
        model.to(rank.device)
        losses = [squared_sum(model(batch[rank.index].to(rank.device), call)) for batch in batches]
        for loss in losses:
            loss.backward()
        return gradients_of(model)


@worlds(collective=[("threads", 2)])
def test_layers_share_a_buffer_of_the_collective_transport(world):
    whole = Stack()
    batches = [[torch.randn(count, 32) for count in counts] for counts in ((20, 0), (3, 20))]
    got = merged(world.run(run_shared_layers, whole.state_dict(), batches))
    for batch in batches:
        squared_sum(whole(torch.cat(batch))).backward()
    assert_gradients_close(got, gradients_of(whole), torch.float32)
