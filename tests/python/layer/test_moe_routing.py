"""A layer's hash table, norms and scales. hosts/test_checkpoint_families.py checks their values."""

import pytest
import torch

from evenmoe import Activation, MoE
from support import SCORINGS, assert_close, scores_of


@pytest.mark.parametrize("scoring", SCORINGS)
def test_a_hash_table_picks_and_the_router_weighs(device, scoring):
    layer = MoE(32, 16, 6, 3, hash_vocab_size=11, scoring=scoring, scale=1.5, device=device)
    x, token_ids = torch.randn(2, 7, 32, device=device), torch.randint(11, (2, 7), device=device)
    weights, ids = layer.route(x, token_ids)
    assert torch.equal(ids.sort().values.long(), layer.hash_table[token_ids.flatten()])
    scores = scores_of(layer.router(x.flatten(0, 1)).double(), scoring)
    picked = scores.gather(1, ids.long())
    assert_close(weights, 1.5 * picked / picked.sum(1, keepdim=True))

    y, load = layer(x, token_ids.int(), return_load=True)
    assert torch.equal(load.counts, ids.flatten().bincount(minlength=6))
    shares = (scores / scores.sum(1, keepdim=True)).mean(0)
    assert_close(load.loss, 6 * (load.counts / 14 * shares).sum())
    assert layer(x[:0], token_ids[:0]).shape == (0, 7, 32)
    if scoring == "sqrtsoftplus":
        torch.compiler.reset()
        assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, token_ids), y)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_an_id_outside_a_hash_table_is_padding(device, scoring):
    layer = MoE(32, 16, 6, 3, hash_vocab_size=11, scoring=scoring, device=device)
    x = torch.randn(5, 32, device=device)
    token_ids = torch.tensor([0, 10, -100, 11, 2**40], device=device)
    results = []
    for count in (5, 2):
        y, load = layer(x[:count], token_ids[:count], return_load=True)
        assert not y[2:].any()
        results.append(
            [y[:2], *load, *torch.autograd.grad(y.sum() + load.loss, [*layer.parameters()])]
        )
    for padded, plain in zip(*results, strict=True):
        assert_close(padded.float(), plain.float())


@pytest.mark.parametrize(
    ("token_ids", "error", "rule"),
    [
        (None, TypeError, "be of type Tensor"),
        (torch.zeros(4), TypeError, "be int32 or int64"),
        (torch.zeros(3).long(), ValueError, r"have shape \[4\]"),
        (torch.zeros(4, device="meta").long(), ValueError, "be on cpu"),
    ],
)
def test_bad_token_ids_are_refused(token_ids, error, rule):
    with pytest.raises(error, match=f"MoE: .*token_ids to {rule}"):
        MoE(32, 16, 4, 2, hash_vocab_size=5)(torch.zeros(4, 32), token_ids)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hash_vocab_size": 5, "score_bias": True}, ValueError, "hash_vocab_size to be 0"),
        ({"hash_vocab_size": 5, "groups": 2}, ValueError, "hash_vocab_size to be 0"),
        ({"latent_norm_eps": 1e-5}, ValueError, "latent_norm_eps to be None"),
        ({"input_norm_eps": 0.0}, ValueError, "input_norm_eps to be positive"),
        ({"shared_activation": "silu"}, TypeError, "shared_activation to be of type Activation"),
    ],
)
def test_bad_settings_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        MoE(32, 16, 4, 2, **options)


def test_norms_and_scales_train_under_autocast(device):
    options = {"latent_size": 16, "latent_norm_eps": 1e-5, "input_norm_eps": 1e-6}
    options |= {"shared_intermediate_size": 8, "shared_activation": Activation("relu2", False)}
    layer = MoE(32, 16, 4, 2, expert_scale=True, **options, device=device)
    assert layer.shared_gate_up.shape == (8, 32)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(torch.randn(9, 32, device=device))
    assert y.dtype == torch.bfloat16
    y.float().square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in layer.parameters())
