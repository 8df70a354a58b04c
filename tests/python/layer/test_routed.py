"""route() and experts() in one call, where the token kernel picks the experts for itself."""

import pytest
import torch

import evenmoe
from evenmoe._experts.routed import Router, routed_experts
from layer.test_few_tokens import case, each_operands, each_target
from support import assert_identical, embedded, moved

OPTIONS = {"gate_up_bias": None, "down_bias": None, "activation": evenmoe.Activation()}
OPTIONS |= {"scale_format": "float32", "bitwise_invariance": False}


def check(target, logits, router, storage="plain", rounded=False, **options):
    tokens, experts = logits.shape
    arguments = case(storage, rounded, tokens, 128, 128, experts, router.top_k, **options)
    arguments = OPTIONS | moved(arguments, target.device) | {"kernel": target.kernel}
    x, logits = arguments.pop("x"), moved({"logits": logits}, target.device)["logits"]
    del arguments["ids"], arguments["weights"]
    weights, ids = evenmoe.route(logits, **router._asdict())
    y = routed_experts(x, logits, router, **arguments)
    assert_identical(y, evenmoe.experts(x, ids, weights, **arguments))
    return y


def random_logits(tokens, experts, dtype=torch.bfloat16):
    return torch.randn(tokens, experts, generator=torch.Generator().manual_seed(0)).to(dtype)


@each_target
@pytest.mark.parametrize(("experts", "top_k"), [(5, 5), (128, 8), (200, 1), (512, 16), (513, 3)])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_routers(decoder, experts, top_k, scoring, renormalize):
    assert check(decoder, random_logits(2, experts), Router(top_k, scoring, renormalize)).any()


@each_target
@each_operands
def test_weights_of_every_kind(decoder, storage, rounded):
    logits = embedded(random_logits(1, 6, torch.float32), step=3)
    assert check(decoder, logits, Router(3, "softmax", True), storage, rounded).any()


@each_target
def test_fp16(decoder):
    logits = random_logits(3, 9, torch.float16)
    assert check(decoder, logits, Router(2, "softmax", True), dtype=torch.float16).any()


@each_target
def test_ties_and_padding(decoder):
    logits = random_logits(3, 70).round()
    logits[1, 40] = torch.nan
    y = check(decoder, logits, Router(4, "softmax", True))
    assert y.any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("tokens", [0, 9, 300])
def test_batches_for_the_tiles(target, tokens):
    check(target, random_logits(tokens, 12), Router(2, "softmax", True))


def test_logits_of_other_tokens_are_refused():
    arguments = OPTIONS | case("plain", False, 2, 128, 128, 4, 2)
    del arguments["ids"], arguments["weights"]
    with pytest.raises(ValueError, match="ids"):
        routed_experts(logits=random_logits(3, 4), router=Router(2, "softmax", True), **arguments)
