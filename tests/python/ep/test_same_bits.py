"""With bitwise_invariance, ranks give the bits of one device, whatever their plan."""

import pytest
import torch

import evenmoe
from evenmoe import MoE, comm
from support import GPT_OSS, assert_identical, each_float, moved
from support.ep import (
    all_tokens,
    each_balance,
    each_device,
    each_world,
    on_cpu,
    opened,
    own_share,
    problems,
    routing,
    timeout_on,
    uneven,
    worlds,
)
from support.ep_reference import Setup
from support.quantized import SERVED, quantized

ON = {"bitwise_invariance": True}


def output_and_gradient(function, x, grad):
    x = x.clone().requires_grad_()
    y = function(x)
    with torch.no_grad():
        assert_identical(function(x), y.detach())
    return on_cpu([y, *torch.autograd.grad(y, x, grad.to(x.device))])


def of_experts(arguments, grad, **options):
    def layer(x):
        return evenmoe.experts(**arguments | {"x": x}, **options, **ON)

    return output_and_gradient(layer, arguments["x"], grad)


def on_rank(rank, setup, by_rank, grads):
    with opened(rank, setup) as buffer:
        arguments = own_share(rank, by_rank)
        before = evenmoe.experts(**arguments, buffer=buffer)
        results = of_experts(arguments, grads[rank.index], buffer=buffer)
        assert_identical(evenmoe.experts(**arguments, buffer=buffer), before)
        return results


def check(world, setup, change=dict, **options):
    ids = routing(setup, world.size, 2.0, uneven(setup, world.size), skipped=0.1)
    by_rank = problems(setup, ids, **options)
    shared = {n: v for n, v in change(by_rank[0]).items() if n not in ("x", "ids", "weights")}
    by_rank = [own | shared for own in by_rank]
    grads = [torch.randn_like(own["x"]) for own in by_rank]
    results = world.run(on_rank, setup, by_rank, grads)

    tokens = all_tokens(by_rank)
    expected = of_experts(moved(shared | tokens, world.device), torch.cat(grads))
    for parts, whole in zip(zip(*results, strict=True), expected, strict=True):
        assert whole.any()
        assert_identical(torch.cat(parts), whole)


@each_world
@each_balance
def test_any_ranks_and_balance(world, balance):
    check(world, Setup(S=45, K=5, m=5, balance=balance, copy_cost=2))


@each_device
@each_float
def test_every_type(world, dtype):
    setup = Setup(S=45, H=600, K=6, m=3, dtype=dtype)
    check(world, setup, activation=GPT_OSS, bias=torch.float32)


@worlds(cpu_threads=(3,), gpu_threads=(3,))
@pytest.mark.parametrize(("storage", "rounded"), SERVED)
def test_every_format(world, storage, rounded):
    def packed(arguments):
        return quantized(arguments, storage) | {"quantize_activations": rounded}

    check(world, Setup(S=45, H=256, K=3, m=2), packed, inner=128)


@each_device
def test_an_output_that_overflows_fp16_before_its_weight(world):
    setup = Setup(S=9, H=64, K=2, m=2, dtype=torch.float16)
    by_rank = problems(setup, routing(setup, world.size))
    for own in by_rank:
        own.update(weights=own["weights"] / 8, down_bias=torch.full((2 * world.size, 64), 1e5))
    grads = [torch.zeros_like(own["x"]) for own in by_rank]
    for own, (y, _) in zip(by_rank, world.run(on_rank, setup, by_rank, grads), strict=True):
        assert y.isfinite().all()
        assert_identical(y, evenmoe.experts(**moved(own, world.device), **ON).cpu())


def test_a_whole_layer(device):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_experts": 8, "top_k": 4}
    options = sizes | ON | {"shared_intermediate_size": 32, "device": device}
    whole = MoE(**options, dtype=torch.bfloat16)
    x, grad = torch.randn(2, 2, 30, 128, device=device, dtype=torch.bfloat16)

    def rank(team):
        across = {"group": team, "max_tokens": 30, "timeout": timeout_on(device)}
        layer = MoE(**options, **across, balance="exact", dtype=torch.bfloat16)
        layer.load_state_dict(whole.state_dict())
        return output_and_gradient(layer, x[team.rank], grad[team.rank])

    results = comm.run_threads(rank, 2, device=device)
    expected = output_and_gradient(whole, x, grad)
    for parts, together in zip(zip(*results, strict=True), expected, strict=True):
        assert_identical(torch.stack(parts), together)


@each_device
def test_all_ranks_or_none_ask_for_it(world):
    setup = Setup(S=5, K=2, m=2)
    by_rank = problems(setup, routing(setup, world.size))

    def rank_0_alone(rank):
        def call():
            arguments = own_share(rank, by_rank)
            evenmoe.experts(**arguments, buffer=buffer, bitwise_invariance=rank.index == 0)
            buffer.synchronize()

        with opened(rank, setup) as buffer:
            evenmoe.experts(**own_share(rank, by_rank), buffer=buffer)
            with pytest.raises(ValueError, match="all ranks or none to ask for bitwise_invariance"):
                call()

    world.run(rank_0_alone)
