"""Takes gradients across ranks, and compares them with those of one device."""

import torch

import evenmoe
from evenmoe import MoE
from support import ep_reference
from support.backward import (
    DIFFERENTIABLE,
    PARAMETERS,
    assert_gradients_close,
    expected_gradients,
    leaves_of,
)
from support.ep import places_of, timeout_on


def step(buffer, arguments, grad, names=DIFFERENTIABLE, function=evenmoe.experts, **options):
    """The named inputs' gradients, but for those that go to a buffer."""
    leaves = leaves_of(arguments, names)
    y = function(**arguments | leaves, buffer=buffer, **options)
    unused = "grad_buffers" in options
    results = torch.autograd.grad(y, list(leaves.values()), grad, allow_unused=unused)
    return {name: t for name, t in zip(leaves, results, strict=True) if t is not None}


def gathered(by_rank):
    """Tokens and experts are both split along the first axis."""
    return {name: torch.cat([own[name] for own in by_rank]) for name in by_rank[0]}


def check_gradients(by_rank, grads, results, plans):
    """Against all ranks' tokens on one device, rounding x's gradient where the ranks round it."""
    tokens = gathered([{name: own[name] for name in ("x", "ids", "weights")} for own in by_rank])
    x, ids, got = tokens["x"], tokens["ids"], gathered(results)
    assert {n: t.dtype for n, t in got.items()} == {n: by_rank[0][n].dtype for n in got}
    live = (ids >= 0) & (ids < len(by_rank[0]["down"]))
    idle = torch.bincount(ids[live], minlength=len(by_rank[0]["down"])) == 0
    assert not got["weights"][~live].any()
    assert not got["x"][~live.any(1)].any()
    assert not any(got[name][idle].any() for name in PARAMETERS if name in got)
    if not live.any():
        return

    alone = {
        "x": x.repeat_interleave(ids.shape[1], dim=0),
        "ids": ids.reshape(-1, 1),
        "weights": tokens["weights"].reshape(-1, 1),
    }
    grad = torch.cat(grads).repeat_interleave(ids.shape[1], dim=0)
    expected = expected_gradients(grad, by_rank[0] | alone)
    ranks = torch.cat([places_of(plan)[0] for plan in plans])
    expected["x"] = ep_reference.combine(ranks, expected["x"].view(*ids.shape, -1), x.dtype)
    expected["weights"] = expected["weights"].view(ids.shape)
    assert_gradients_close(got, expected, x.dtype)


class Stack(torch.nn.Sequential):
    """Three residual layers of different widths, whose routers favour the first experts."""

    def __init__(self, experts=6, **options):
        shared = {"bias": True, "router_bias": True, "shared_intermediate_size": 8}
        super().__init__(*(MoE(32, i, experts, 2, **shared, **options) for i in (16, 72, 24)))
        for layer in self:
            layer.router.bias.detach()[:2] = 1

    def forward(self, x, call=lambda layer, x: layer(x)):
        for layer in self:
            x = x + call(layer, x)
        return x


def is_expert(name):
    return name.rpartition(".")[2] in PARAMETERS


def split_stack(rank, state=None, **options):
    """This rank's part of the stack whose state this is."""
    options = {"balance": "exact", "timeout": timeout_on(rank.device)} | options
    model = Stack(group=rank.group, max_tokens=20, **options)
    if state is not None:
        model.load_state_dict(state)
    return model.to(rank.device)


def own_sum(gradient):
    """This rank's part, summed over the ranks' tokens: a DTensor holds the mean."""
    if hasattr(gradient, "device_mesh"):
        gradient = gradient.to_local() * gradient.device_mesh.size()
    return gradient.cpu()


def gradients_of(model):
    return {name: own_sum(parameter.grad) for name, parameter in model.named_parameters()}


def merged(by_rank):
    """A split model's gradients as one device would have them, with nothing averaged."""
    parts = {name: [own[name] for own in by_rank] for name in by_rank[0]}
    return {name: torch.cat(own) if is_expert(name) else sum(own) for name, own in parts.items()}
