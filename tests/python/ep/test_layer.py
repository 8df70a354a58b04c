"""experts(buffer=): the layer on R ranks against one device, and against float64."""

import random
import time

import pytest
import torch

import evenmoe
from evenmoe import Activation
from evenmoe._checkpoint import families
from support import GPT_OSS, Guarded, assert_close, assert_identical, each_layout, moved
from support.ep import (
    HostBarrier,
    captured,
    each,
    each_balance,
    each_device,
    each_kind,
    each_world_and_gpu_processes,
    layer_reference,
    on_cpu,
    opened,
    own_share,
    problems,
    replay,
    routing,
    shared_range,
    uneven,
    worlds,
)
from support.ep_reference import Setup
from support.ranks import ACROSS_GPUS, World


def guarded_layer(buffer, arguments, kernel="auto"):
    x = arguments["x"]
    plan = evenmoe.plan_experts(**arguments, buffer=buffer, kernel=kernel)
    assert kernel in ("auto", plan.gate_up)
    out = Guarded(x.shape, x.dtype, x.device)
    workspace = Guarded([plan.workspace_bytes], torch.uint8, x.device, shift=3)
    buffer.hidden_nvsh_buffer_view.fill_(float("nan"))
    evenmoe.experts(
        **arguments, buffer=buffer, out=out.tensor, workspace=workspace.tensor, kernel=kernel
    )
    assert out.intact(), "wrote outside the output"
    assert workspace.intact(), "wrote outside the workspace"
    assert_identical(evenmoe.experts(**arguments, buffer=buffer, kernel=kernel), out.tensor)
    return on_cpu([out.tensor, buffer.plan(arguments["ids"])])


def run_layers(rank, setup, rounds, kernel):
    with opened(rank, setup) as buffer:
        return [guarded_layer(buffer, own_share(rank, by_rank), kernel) for by_rank in rounds]


def check_results(device, rounds, results):
    for by_rank, outcomes in zip(rounds, zip(*results, strict=True), strict=True):
        for arguments, (y, plan) in zip(by_rank, outcomes, strict=True):
            assert_close(y, layer_reference(arguments, plan))
            assert_close(y, layer_reference(moved(arguments, device), plan, evenmoe.experts))


def check_layers(world, setup, *rounds, kernel="auto"):
    results = world.run(run_layers, setup, rounds, kernel)
    check_results(world.device, rounds, results)
    return results


@each_world_and_gpu_processes
@each_balance
def test_ranks_equal_one_device(world, balance):
    setup, ranks = Setup(S=45, K=3, m=3, balance=balance, copy_cost=2), world.size
    routings = [
        routing(setup, ranks, 2.0),
        routing(setup, ranks, 1.0, uneven(setup, ranks), skipped=0.2),
        routing(setup, ranks, "rank-0", [1] + [0] * (ranks - 1)),
        routing(setup, ranks, "rank-0"),
        routing(setup, ranks, tokens=[0] * ranks),
    ]
    check_layers(world, setup, *(problems(setup, ids, bias=torch.float32) for ids in routings))


@each_device
@each_balance
def test_float32_equals_the_layer_on_one_device_directly(world, balance):
    setup = Setup(S=50, H=100, K=4, m=4, balance=balance, dtype=torch.float32, copy_cost=2)
    by_rank = problems(setup, routing(setup, world.size, 2.0), inner=33, bias=torch.float32)
    for arguments, [(y, _)] in zip(by_rank, check_layers(world, setup, by_rank), strict=True):
        assert_close(y, evenmoe.experts(**moved(arguments, world.device)))


@each_layout
@pytest.mark.parametrize("padding", [1, 128])
def test_every_kernel(target, transposed, padding):
    setup = Setup(S=150, H=136, K=2, m=3, P=padding, dtype=torch.float16)
    routings = routing(setup, 4, 1.5), routing(setup, 4, "rank-0", [3, 0, 150, 1])
    options = {"activation": GPT_OSS, "bias": torch.float16, "transposed": transposed}
    rounds = [problems(setup, ids, inner=72, **options) for ids in routings]
    check_layers(World("threads", target.device, 4), setup, *rounds, kernel=target.kernel)


@each_device
@each(
    "case",
    {
        "odd-widths": (Setup(H=257, K=3), {"inner": 33, "bias": torch.bfloat16}),
        "no-gate": (Setup(K=1), {"activation": Activation("relu2", gated=False)}),
        "many-experts": (Setup(S=40, H=16, K=8, m=130, P=2), {"inner": 8}),
        "spare-slots": (Setup(B=5, dtype=torch.float16), {"transposed": True}),
        "no-slots-needed": (Setup(m=4, B=1, balance="off"), {}),
    },
)
def test_other_shapes(world, case):
    setup, options = case
    check_layers(world, setup, problems(setup, routing(setup, world.size, 2.0), **options))


def run_in_range(rank, setup, by_rank):
    arguments = own_share(rank, by_rank)
    with opened(rank, setup) as buffer:
        with pytest.raises(ValueError, match=r"experts: .*B >= m = 6 slots .* got B = 1"):
            evenmoe.experts(**arguments, buffer=buffer)
        ranges = {name: shared_range(rank, setup, by_rank[0][name]) for name in families.PER_EXPERT}
        before = buffer.memory_bytes
        outcome = guarded_layer(buffer, arguments | ranges)
        assert buffer.memory_bytes == before
        tracked = {"x": arguments["x"].detach().requires_grad_()}
        with pytest.raises(ValueError, match=r"got an \[E \+ B\] range, which has no backward"):
            evenmoe.experts(**arguments | ranges | tracked, buffer=buffer)
        return [outcome]


@each_kind
def test_few_slots_need_the_shared_range(world):
    setup = Setup(S=48, K=4, m=6, B=1)
    by_rank = problems(setup, routing(setup, world.size, "rank-0"), bias=torch.float32)
    results = world.run(run_in_range, setup, by_rank)
    assert any(plan["remote_stats"][0] > 1 for [(_, plan)] in results)  # Some are read remotely.
    check_results(world.device, [by_rank], results)


def run_slowed(rank, setup, rounds):
    draw, shares = random.Random(0), [own_share(rank, by_rank) for by_rank in rounds]
    with opened(rank, setup) as buffer:
        results = []
        for arguments in shares * 4:
            if draw.randrange(rank.size) == rank.index:
                if rank.device.type == "cuda":
                    torch.cuda._sleep(5_000_000)
                else:
                    time.sleep(0.005)
            results.append(evenmoe.experts(**arguments, buffer=buffer))
        for index, y in enumerate(results):
            assert_identical(y, results[index % len(shares)])
        plans = [buffer.plan(arguments["ids"]) for arguments in shares]
        return on_cpu(list(zip(results, plans, strict=False)))


@worlds((3, 8), (3,), (2, *ACROSS_GPUS), (8,), collective=[("processes", 3), ("nccl", 3)])
def test_layers_share_a_buffer_while_a_rank_is_slow(world):
    setup = Setup(S=40, K=2, m=2)
    rounds = [problems(setup, routing(setup, world.size, 2.0), inner) for inner in (16, 264, 40)]
    check_results(world.device, rounds, world.run(run_slowed, setup, rounds))


def run_with_gradients_on(rank, setup, by_rank):
    arguments = own_share(rank, by_rank)
    with opened(rank, setup) as buffer:
        expected = evenmoe.experts(**arguments, buffer=buffer)
        x = arguments["x"].clone()
        assert evenmoe.experts(**arguments | {"x": x}, buffer=buffer, out=x) is x
        assert_identical(x, expected)
        arguments["down"].requires_grad_()
        with pytest.raises(ValueError, match="out to be left out when a gradient is wanted"):
            evenmoe.experts(**arguments, buffer=buffer, out=x)
        y = evenmoe.experts(**arguments, buffer=buffer)
        assert_identical(y, expected)
    with pytest.raises(ValueError, match="destroyed"):
        y.sum().backward()


@each_device
def test_in_place_and_with_gradients_on(world):
    setup = Setup()
    ids = routing(setup, world.size, tokens=uneven(setup, world.size))
    world.run(run_with_gradients_on, setup, problems(setup, ids))


def run_compiled(rank, setup, rounds, backend):
    def model(buffer, arguments):
        evenmoe.experts(**arguments, buffer=buffer)  # Unused, but the peers expect it.
        y = evenmoe.experts(**arguments, buffer=buffer)
        return evenmoe.experts(**arguments | {"x": y}, buffer=buffer)

    torch.compiler.reset()
    # One rank stays eager, so a dropped, merged or moved call would put the ranks out of step.
    compiled = torch.compile(model, fullgraph=True, backend=backend) if rank.index == 0 else model
    with opened(rank, setup, timeout=100) as buffer:  # Compiling takes its time.
        for by_rank in rounds:
            arguments = own_share(rank, by_rank)
            arguments["down"].requires_grad_(backend != "inductor")
            assert_identical(compiled(buffer, arguments), model(buffer, arguments))


@worlds((2,))
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_calls_all_run_and_in_order(world, backend):
    setup = Setup(K=3)
    counts = [16, 16], [9, 0], [5, 16], [0, 7]
    rounds = [problems(setup, routing(setup, 2, 2.0, tokens)) for tokens in counts]
    world.run(run_compiled, setup, rounds, backend)


def run_replayed(rank, setup, rounds, host_barrier):
    arguments = own_share(rank, rounds[0])
    with opened(rank, setup) as buffer:

        def layer():
            return evenmoe.experts(**arguments, buffer=buffer)

        def too_early():
            torch.zeros(1, device=rank.device)  # An empty graph draws a warning.
            with pytest.raises(ValueError, match="reserved before graph capture"):
                layer()

        torch.zeros(1, device=rank.device)
        if setup.balance != "off":
            captured(rank, host_barrier, too_early)
        layer()
        graph, y = captured(rank, host_barrier, layer)
        results = []
        for by_rank in rounds:
            for name, value in own_share(rank, by_rank).items():
                if isinstance(value, torch.Tensor):
                    arguments[name].copy_(value)
            replay(rank, host_barrier, graph)
            buffer.synchronize()
            assert_identical(y, layer())
            results.append(on_cpu([y, buffer.plan(arguments["ids"])]))
        return results


@worlds(gpu_processes=(2, *ACROSS_GPUS), gpu_threads=(1, 4))
@each_balance
@pytest.mark.usefixtures("_no_collection")
def test_a_graph_replays_with_new_routing(world, balance):
    setup, ranks = Setup(S=48, K=3, m=3, balance=balance, copy_cost=2), world.size
    tokens = uneven(setup, ranks)
    routings = [routing(setup, ranks, pattern, tokens, 0.1) for pattern in (0.0, 3.0, "rank-0")]
    rounds = [problems(setup, ids, bias=torch.float32) for ids in routings]
    check_results(world.device, rounds, world.run(run_replayed, setup, rounds, HostBarrier(world)))
