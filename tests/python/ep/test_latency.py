"""The latency path, which small buffers take for calls that want no gradient."""

import time

import pytest
import torch

import evenmoe
from ep.test_layer import check_results, run_replayed
from ep.test_lora import adapted_problems
from support import GPT_OSS, assert_identical, each_float
from support.ep import HostBarrier, new_buffer, opened, own_share, problems, routing, uneven, worlds
from support.ep_reference import Setup
from support.lora import paired
from support.ranks import ACROSS_GPUS

each_size = worlds((3,), (1, 8), ACROSS_GPUS, (1, 8))
three_threads = worlds((), (3,), (), (3,))


def on_both_paths(buffer, arguments):
    """A gradient keeps a call off the latency path. The rows of the other path show which ran."""
    rows = buffer.hidden_nvsh_buffer_view.fill_(7)
    y = evenmoe.experts(**arguments, buffer=buffer)
    assert rows.eq(7).all()
    x = arguments["x"].detach().requires_grad_()
    assert_identical(evenmoe.experts(**arguments | {"x": x}, buffer=buffer).detach(), y)
    return y.cpu()


def run_rounds(rank, setup, rounds):
    with opened(rank, setup) as buffer:
        for by_rank in rounds:
            on_both_paths(buffer, own_share(rank, by_rank))


@each_size
@each_float
def test_it_gives_the_bits_of_the_other_path(world, dtype):
    setup, ranks = Setup(S=9, H=1100, K=4, m=3, balance="off", dtype=dtype), world.size
    routings = [
        routing(setup, ranks, 1.0),
        routing(setup, ranks, 2.0, uneven(setup, ranks), skipped=0.2),
        routing(setup, ranks, "expert-0"),
        routing(setup, ranks, tokens=[0] * ranks),
    ]
    rounds = [problems(setup, ids, inner=16, bias=dtype, activation=GPT_OSS) for ids in routings]
    world.run(run_rounds, setup, rounds)


def run_adapted(rank, setup, by_rank, rounded):
    arguments = paired(own_share(rank, by_rank)) | {"quantize_activations": rounded}
    with opened(rank, setup) as buffer:
        on_both_paths(buffer, arguments)


@three_threads
@pytest.mark.parametrize(
    ("storage", "rounded"), [("fast", False), ("int4-fast", True), ("fp8_block", True)]
)
def test_packed_weights_and_adapters(world, storage, rounded):
    setup = Setup(S=5, H=256, K=2, m=2, balance="off")
    world.run(run_adapted, setup, adapted_problems(setup, world.size, storage)[0], rounded)


def takes_it(rank, setup, by_rank):
    with opened(rank, setup) as buffer:
        before = buffer.memory_bytes
        evenmoe.experts(**own_share(rank, by_rank), buffer=buffer)
        return buffer.memory_bytes == before  # Without replicas there is no pool.


@three_threads
@pytest.mark.parametrize(
    ("setup", "taken"),
    [
        (Setup(S=128, balance="auto"), True),
        (Setup(S=129, balance="auto"), False),
        (Setup(S=16, balance="auto", copy_cost=48), True),
        (Setup(S=16, balance="auto", copy_cost=47), False),
        (Setup(S=1, balance="exact"), False),
    ],
)
def test_all_ranks_choose_it_where_no_replica_could_pay(world, setup, taken):
    by_rank = problems(setup, routing(setup, 3, tokens=[1, 0, setup.S]))
    assert world.run(takes_it, setup, by_rank) == [taken] * 3


def differ_and_go_on(rank, setup, by_rank):
    arguments = own_share(rank, by_rank)
    x = arguments["x"].detach().requires_grad_(rank.index == 1)

    def differ():
        evenmoe.experts(**arguments | {"x": x}, buffer=buffer)
        buffer.synchronize()

    with opened(rank, setup) as buffer:
        y = evenmoe.experts(**arguments, buffer=buffer)
        with pytest.raises(ValueError, match="all ranks or none to ask for the latency path"):
            differ()
        assert_identical(evenmoe.experts(**arguments, buffer=buffer), y)


@three_threads
def test_a_rank_that_alone_wants_a_gradient_is_named(world):
    setup = Setup(balance="off")
    world.run(differ_and_go_on, setup, problems(setup, routing(setup, 3)))


def wait_for_rank_1(rank, setup, by_rank):
    buffer = new_buffer(rank, setup, timeout=1.0)
    if rank.index == 1:
        return time.sleep(2.5)

    def call():
        evenmoe.experts(**own_share(rank, by_rank), buffer=buffer)
        buffer.synchronize()

    with pytest.raises(evenmoe.PeerTimeoutError, match="rank 1 did not arrive"):
        call()
    return None


@three_threads
def test_a_wait_keeps_its_deadline(world):
    setup = Setup(balance="off")
    world.run(wait_for_rank_1, setup, problems(setup, routing(setup, 3)))


@worlds((), (), (2,), (3, 8))
@pytest.mark.usefixtures("_no_collection")
def test_a_graph_replays_with_new_routing(world):
    setup, ranks = Setup(S=8, K=3, m=3, balance="off"), world.size
    tokens = uneven(setup, ranks)
    routings = [routing(setup, ranks, pattern, tokens, 0.1) for pattern in (0.0, 3.0, "rank-0")]
    rounds = [problems(setup, ids, bias=torch.float32) for ids in routings]
    check_results(world.device, rounds, world.run(run_replayed, setup, rounds, HostBarrier(world)))
