"""Transfers beside the products change no bit, however slow the link and whoever is late."""

import pytest
import torch

import evenmoe
from evenmoe import comm
from support import GPT_OSS, assert_identical
from support.backward import DIFFERENTIABLE, random_gradient
from support.ep import each_balance, on_cpu, opened, own_share, problems, routing, uneven, worlds
from support.ep_backward import step
from support.ep_reference import Setup
from support.lora import adapted, paired
from support.quantized import SERVED, quantized
from support.ranks import ACROSS_GPUS, World

threads = worlds(cpu_threads=(3,), gpu_threads=(4,))
# On a GPU it has several tiles for each expert, and three slabs.
LARGE = {"S": 700, "H": 1280, "K": 4, "m": 3}
SMALL = {"S": 45, "H": 128, "K": 4, "m": 3}


@pytest.fixture(autouse=True)
def _slow_link(monkeypatch):
    """So a tile that started early would find the rows of the step before."""
    monkeypatch.setenv("EVENMOE_LINK_GBPS", "2")


def setup_on(world, **options):
    return Setup(**LARGE if world.device.type == "cuda" else SMALL, copy_cost=2, **options)


def two_steps(rank, setup, steps, names):
    """Those of the second, which follows other rows and replicas in the same buffer."""
    with opened(rank, setup) as buffer:
        for by_rank, grads in steps:
            arguments, grad = paired(own_share(rank, by_rank)), grads[rank.index].to(rank.device)
            y = evenmoe.experts(**arguments, buffer=buffer)
            gradients = step(buffer, arguments, grad, names)
        return on_cpu([y, *gradients.values()])


def check(world, setup, change=dict, names=DIFFERENTIABLE, **options):
    steps = []
    for tokens in (None, uneven(setup, world.size)[::-1]):
        by_rank = problems(setup, routing(setup, world.size, 2.0, tokens, 0.1), 128, **options)
        shared = {n: v for n, v in change(by_rank[0]).items() if n not in ("x", "ids", "weights")}
        steps.append(([own | shared for own in by_rank], list(map(random_gradient, by_rank))))
    # The collective transport takes turns, copies the duplicates, and sums whole rows.
    ways = {"overlap": "always"}, {"overlap": "off"}, {"transport": "collective"}
    first, *others = (world._replace(**way).run(two_steps, setup, steps, names) for way in ways)
    for results in others:
        for own, expected in zip(first, results, strict=True):
            for tensors in zip(own, expected, strict=True):
                assert_identical(*tensors)
    assert all(torch.cat(parts).any() for parts in zip(*first, strict=True))


@worlds(cpu_threads=(1, 3), gpu_threads=(1, 4, 8), gpu_processes=ACROSS_GPUS)
@each_balance
def test_training(world, balance):
    check(world, setup_on(world, balance=balance), activation=GPT_OSS, bias=torch.float32)


@threads
@pytest.mark.parametrize(
    "options",
    [{"bitwise_invariance": True}, {"precision": "fp8"}, {"quantize_activations": True}],
    ids=lambda options: next(iter(options)),
)
def test_options(world, options):
    def change(arguments):
        plain = "quantize_activations" not in options
        return (arguments if plain else quantized(arguments, "fp8_block")) | options

    names = ("x", "weights") if "quantize_activations" in options else DIFFERENTIABLE
    check(world, setup_on(world), change, names)


@threads
@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("copy_cost", [0, 150, 10**6])
def test_none_some_or_all_experts_wait_for_the_replicas_to_leave(world, copy_cost, precision):
    """Those that have none, with their gradients of gate_up."""
    setup = setup_on(world)._replace(m=10, copy_cost=copy_cost)
    check(world, setup, lambda arguments: arguments | {"precision": precision})


@threads
def test_fp16(world):
    check(world, setup_on(world, dtype=torch.float16))


@threads
@pytest.mark.parametrize(("storage", "rounded"), SERVED)
def test_every_format(world, storage, rounded):
    def packed(arguments):
        return quantized(arguments, storage) | {"quantize_activations": rounded}

    check(world, setup_on(world), packed, ("x", "weights"))


@threads
@pytest.mark.parametrize("rounded", [False, True])
def test_adapters(world, rounded):
    def change(arguments):
        packed = quantized(arguments, "fp8_block") | {"quantize_activations": True}
        return adapted(packed if rounded else arguments, ranks=(16, 16))

    check(world, setup_on(world), change, ("x", "weights"))


@worlds(overlapped=[("threads", 3)])
def test_a_16_bit_gradient_rounds_once(world):
    setup = setup_on(world)
    by_rank = problems(setup, routing(setup, world.size, "expert-0", skipped=0.5), 128)
    by_rank[0]["ids"][:, 0] = 3  # An expert without replicas.

    def on_rank(rank):
        arguments, names = own_share(rank, by_rank), ("gate_up", "down")
        sums = [torch.zeros_like(arguments[name], dtype=torch.float32) for name in names]
        with opened(rank, setup) as buffer:
            step(buffer, arguments, arguments["x"], names, grad_buffers=sums)
            gradients = step(buffer, arguments, arguments["x"], names)
        for name, total in zip(names, sums, strict=True):
            assert torch.equal(gradients[name], total.bfloat16())
        return sums[0].flatten(1).any(1).tolist()

    assert world.run(on_rank) == [[True, False, False]] * 2 + [[False] * 3]


def test_it_ends_while_another_stream_holds_sms(gpu, monkeypatch):
    """A matmul's block cannot share an SM with one that sleeps, so some never start in time."""
    monkeypatch.setenv("EVENMOE_OVERLAP", "always")
    setup = Setup(**LARGE)
    by_rank = problems(setup, routing(setup, 1), 128)
    busy = [torch.cuda.Stream(gpu) for _ in range(8)]

    def on_rank(rank):
        arguments = own_share(rank, by_rank)
        with opened(rank, setup) as buffer:
            expected = on_cpu(evenmoe.experts(**arguments, buffer=buffer))
            torch.cuda._sleep(1)  # Loading a kernel would wait for the long ones.
            for stream in busy:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(2_000_000_000)
            assert_identical(on_cpu(evenmoe.experts(**arguments, buffer=buffer)), expected)
            assert not any(stream.query() for stream in busy)

    World("threads", gpu, 1).run(on_rank)


def test_fp8_rows_past_2_gib_are_copied_and_not_gathered(gpu):
    small = Setup(S=300, H=8192, K=8, m=8, balance="off")
    (arguments,) = problems(small, routing(small, 1), 128)
    by_rank = [quantized(arguments, "fp8_block") | {"quantize_activations": True}]

    def on_rank(rank, setup):
        with opened(rank, setup) as buffer:
            return on_cpu(evenmoe.experts(**own_share(rank, by_rank), buffer=buffer))

    large = small._replace(S=2**15)
    assert large.capacity(1) * large.H >= 2**31
    world = World("threads", gpu, 1)
    assert_identical(*(world.run(on_rank, setup)[0] for setup in (large, small)))


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("EVENMOE_OVERLAP", "yes")
    with pytest.raises(ValueError, match="EVENMOE_OVERLAP to be auto, off or always, got 'yes'"):
        comm.run_threads(lambda team: evenmoe.ep.Buffer(4, 8, 1, 2, 2, group=team, device="cpu"), 2)
