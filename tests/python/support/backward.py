"""Takes the gradients of experts() in poisoned, guarded memory, and compares them with float64."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import evenmoe
from evenmoe._tools import reference
from support import Guarded, assert_identical, describe, moved

PARAMETERS = ("gate_up", "down", "gate_up_bias", "down_bias")
DIFFERENTIABLE = ("x", "weights", *PARAMETERS)


@contextmanager
def guarded_allocations():
    """Poisons the results, the pre-activation and the workspaces that the ops allocate."""
    made = []

    def new_empty(like, shape, dtype=None):
        shape = [shape] if isinstance(shape, int) else shape
        if like.is_meta:
            return torch.empty(shape, dtype=dtype or like.dtype, device="meta")
        made.append(Guarded(shape, dtype or like.dtype, like.device))
        return made[-1].tensor.detach()

    with (
        mock.patch.object(torch.Tensor, "new_empty", new_empty),
        mock.patch.object(torch, "empty_like", lambda like, **_: new_empty(like, like.shape)),
    ):
        yield
    assert made
    damaged = [(t.tensor.dtype, t.tensor.shape) for t in made if not t.intact()]
    assert not damaged, f"wrote outside {damaged}"


def leaves_of(arguments, names=DIFFERENTIABLE):
    return {name: arguments[name].detach().requires_grad_() for name in names if name in arguments}


def random_gradient(arguments):
    return torch.randn(arguments["x"].shape).to(arguments["x"].dtype)


def gradients(target, arguments, grad, names=DIFFERENTIABLE, **options):
    """The named inputs' gradients on the target, back on the CPU."""
    arguments, grad = moved(arguments, target.device), moved(grad, target.device)
    leaves = leaves_of(arguments, names)
    with guarded_allocations():
        y = evenmoe.experts(**arguments | leaves, kernel=target.kernel, **options)
        results = torch.autograd.grad(y, list(leaves.values()), grad, allow_unused=bool(options))
    return {name: t.cpu() for name, t in zip(leaves, results, strict=True) if t is not None}


def plain_autograd(grad, arguments):
    exact = {name: arguments[name].double() for name in DIFFERENTIABLE if name in arguments}
    leaves = leaves_of(exact)
    y = reference.experts.__wrapped__(**arguments | leaves)  # Without its torch.no_grad().
    return dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad), strict=True))


def expected_gradients(grad, arguments):
    if arguments["x"].dtype == torch.float32:
        return plain_autograd(grad.double(), arguments)
    return reference.experts_gradients(grad, **arguments)


def refused(target, arguments, awkward=False):
    """Whether this is a forced Hopper kernel that cannot run the problem, and then says so."""
    x, down = arguments["x"], arguments["down"]
    awkward = awkward or x.dtype == torch.float32 or any(size % 8 for size in down.shape[1:])
    if not (awkward and target.kernel.startswith("hopper")):
        return False
    with pytest.raises(evenmoe.InapplicableError, match=f"experts: .*{target.kernel}.* needs"):
        gradients(target, arguments, torch.zeros_like(x))
    return True


def check_gradients(target, arguments, grad=None, *, awkward=False):
    """Compares every gradient with the reference, and returns them; None if the kernel refused."""
    if refused(target, arguments, awkward):
        return None
    grad = random_gradient(arguments) if grad is None else grad
    got = gradients(target, arguments, grad)
    assert {name: t.dtype for name, t in got.items()} == {n: arguments[n].dtype for n in got}
    assert_gradients_close(got, expected_gradients(grad, arguments), arguments["x"].dtype)
    return got


def assert_gradients_close(got, expected, dtype):
    """Each within the tolerance of its own type or of x's, `dtype`, whichever is coarser."""
    assert got.keys() == expected.keys()
    problems = []
    for name, tensor in got.items():
        deviation = reference.deviation(tensor, expected[name])
        if not deviation.within(max(reference.TOLERANCE[t] for t in (dtype, tensor.dtype))):
            as_rows = (t.flatten(0, -2) if t.dim() > 2 else t for t in (tensor, expected[name]))
            problems.append(f"{name} {list(tensor.shape)}: {describe(*as_rows, deviation)}")
    assert not problems, "\n".join(problems)


def assert_gradients_identical(got, expected):
    assert got.keys() == expected.keys()
    for name in got:
        assert_identical(got[name], expected[name])
