"""The gradients of experts(buffer=) on R ranks, against one device and against float64."""

import pytest
import torch

import evenmoe
from evenmoe import Activation
from support import GPT_OSS, each_layout, moved
from support.backward import (
    DIFFERENTIABLE,
    PARAMETERS,
    assert_gradients_close,
    assert_gradients_identical,
    expected_gradients,
    random_gradient,
)
from support.ep import (
    all_tokens,
    each,
    each_balance,
    each_device,
    on_cpu,
    opened,
    own_share,
    problems,
    routing,
    uneven,
    worlds,
)
from support.ep_backward import check_gradients, gathered, step
from support.ep_reference import Setup
from support.ranks import ACROSS_GPUS, World


def run_steps(rank, setup, rounds, kernel):
    results = []
    with opened(rank, setup) as buffer:
        for by_rank, grads in rounds:
            arguments, grad = own_share(rank, by_rank), grads[rank.index].to(rank.device)
            buffer.hidden_nvsh_buffer_view.fill_(float("nan"))
            got = step(buffer, arguments, grad, kernel=kernel)
            assert_gradients_identical(step(buffer, arguments, grad, kernel=kernel), got)
            for name in ("gate_up", "down"):
                assert got[name].stride() == arguments[name].stride()
            results.append((moved(got, "cpu"), on_cpu(buffer.plan(arguments["ids"]))))
    return results


def with_gradients(by_rank):
    return by_rank, [random_gradient(arguments) for arguments in by_rank]


def check_steps(world, setup, *rounds, kernel="auto"):
    """Returns each round's plan on rank 0."""
    rounds = [with_gradients(by_rank) for by_rank in rounds]
    results = world.run(run_steps, setup, rounds, kernel)
    for (by_rank, grads), outcomes in zip(rounds, zip(*results, strict=True), strict=True):
        check_gradients(by_rank, grads, *zip(*outcomes, strict=True))
    return [plan for _, plan in results[0]]


def check_hard_routings(world, balance, dtype):
    setup, ranks = Setup(S=45, K=3, m=3, balance=balance, dtype=dtype, copy_cost=2), world.size
    routings = [
        routing(setup, ranks, "rank-0"),
        routing(setup, ranks, 2.0),
        routing(setup, ranks, 1.0, uneven(setup, ranks), skipped=0.2),
        routing(setup, ranks, "rank-0", [1] + [0] * (ranks - 1)),
        routing(setup, ranks, tokens=[0] * ranks),
    ]
    rounds = (problems(setup, ids, bias=torch.float32) for ids in routings)
    copies = check_steps(world, setup, *rounds)[0]["experts_to_copy"]
    assert (copies >= 0).any() == (balance != "off" and ranks > 1)


@worlds((2, 3), (1, 4), ACROSS_GPUS, (1, 4), collective=[("processes", 3), ("nccl", 3)])
@each_balance
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_ranks_equal_one_device(world, balance, dtype):
    check_hard_routings(world, balance, dtype)


@worlds(gpu_processes=(2,))
def test_processes_on_a_gpu(world):
    setup = Setup(S=45, K=3, m=3)
    routings = routing(setup, 2, "rank-0"), routing(setup, 2, 1.0, [30, 0], skipped=0.2)
    check_steps(world, setup, *(problems(setup, ids, bias=torch.float32) for ids in routings))


@each_layout
@pytest.mark.parametrize("padding", [1, 128])
def test_every_kernel_on_threads(target, transposed, padding):
    setup = Setup(S=150, H=136, K=2, m=3, P=padding, dtype=torch.float16)
    routings = routing(setup, 4, 1.5), routing(setup, 4, "rank-0", [3, 0, 150, 1])
    options = {"bias": torch.float16, "transposed": transposed}
    rounds = [problems(setup, ids, inner=72, **options) for ids in routings]
    check_steps(World("threads", target.device, 4), setup, *rounds, kernel=target.kernel)


@each_device
@each(
    "case",
    {
        "odd-widths": (Setup(H=257, K=3), {"inner": 33, "bias": torch.bfloat16}),
        "no-gate": (Setup(K=1), {"activation": Activation("relu2", gated=False)}),
        "clamped": (Setup(dtype=torch.float32), {"activation": GPT_OSS, "bias": torch.float32}),
        "spare-slots": (Setup(B=5, dtype=torch.float16), {"transposed": True}),
        "no-slots-needed": (Setup(m=4, B=1, balance="off"), {}),
    },
)
def test_other_shapes(world, case):
    setup, options = case
    check_steps(world, setup, problems(setup, routing(setup, world.size, 2.0), **options))


def skewed(world, **options):
    setup = Setup(S=30, K=2, m=2, dtype=torch.float32)
    ids = routing(setup, world.size, "rank-0", uneven(setup, world.size))
    return setup, *with_gradients(problems(setup, ids, bias=torch.float32, **options))


def run_frozen(rank, setup, by_rank, grads):
    arguments, grad = own_share(rank, by_rank), grads[rank.index].to(rank.device)
    with opened(rank, setup) as buffer:
        evenmoe.experts(**arguments, buffer=buffer)
        inference = buffer.memory_bytes
        partial = [step(buffer, arguments, grad, ["x"]), step(buffer, arguments, grad, ["weights"])]
        assert buffer.memory_bytes == inference
        whole = step(buffer, arguments, grad)
        partial += [step(buffer, arguments, grad, [name]) for name in PARAMETERS]
        partial.append(step(buffer, arguments, grad, ["down", "x"][: 1 + rank.index % 2]))
        for got in partial:
            assert_gradients_close(got, {name: whole[name] for name in got}, setup.dtype)


@each_device
def test_frozen_inputs(world):
    world.run(run_frozen, *skewed(world))


def run_accumulated(rank, setup, by_rank, grads):
    arguments, grad = own_share(rank, by_rank), grads[rank.index].to(rank.device)
    sums = {name: torch.ones_like(arguments[name]) for name in ("gate_up", "down_bias")}
    with opened(rank, setup) as buffer:
        for _ in range(2):
            got = step(buffer, arguments, grad, grad_buffers=[*map(sums.get, PARAMETERS)])
            assert not got.keys() & sums.keys()
    return moved(got | {name: (total - 1) / 2 for name, total in sums.items()}, "cpu")


@each_device
@each_layout
def test_gradients_are_added_to_buffers(world, transposed):
    setup, by_rank, grads = skewed(world, transposed=transposed)
    got = gathered(world.run(run_accumulated, setup, by_rank, grads))
    tokens = all_tokens(by_rank)
    expected = expected_gradients(torch.cat(grads), by_rank[0] | tokens)
    assert_gradients_close(got, expected, setup.dtype)


def run_offloaded(rank, setup, by_rank, grads):
    arguments, grad = own_share(rank, by_rank), grads[rank.index].to(rank.device)
    shapes = []

    def pack(tensor):
        shapes.append(tensor.shape)
        return tensor.to("cpu", copy=True)

    with opened(rank, setup) as buffer:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t.to(rank.device)):
            got = step(buffer, arguments, grad)
        assert_gradients_identical(got, step(buffer, arguments, grad))
    inputs = [arguments[name].shape for name in ("ids", *DIFFERENTIABLE)]
    assert sorted(shapes) == sorted([*inputs, (setup.capacity(rank.size), 80), (1,)])  # A stamp.


@each_device
def test_only_the_inputs_and_the_pre_activation_are_saved(world):
    world.run(run_offloaded, *skewed(world))
