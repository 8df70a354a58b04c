"""An activation that is called between the projections, and a norm on each expert's output."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import evenmoe
from evenmoe import Activation, comm, ep
from evenmoe._tools import reference
from support import GPT_OSS, assert_close, assert_identical, each_float, moved, problem
from support.backward import (
    DIFFERENTIABLE,
    assert_gradients_close,
    assert_gradients_identical,
    gradients,
    leaves_of,
    plain_autograd,
    random_gradient,
)


def called(arguments):
    """With the same activation as a function."""
    activation = arguments["activation"]
    return arguments | {"activation": lambda rows: reference.activate(rows.float(), activation)}


def skipping(tokens=70, **options):
    """Expert 4 is idle, and some picks are skipped."""
    ids = torch.randint(-1, 4, (tokens, 3), dtype=torch.int32)
    return problem(hidden=72, inner=40, experts=5, ids=ids, bias=torch.float32, **options)


def in_float64(x, ids, weights, gate_up, down, activation, gate_up_bias, down_bias):
    """Unlike the fused layer, it rounds the pre-activation too."""

    def project(rows, matrices, bias):
        products = torch.einsum("tknd,tkd->tkn", matrices[ids].double(), rows.double())
        return (products + bias[ids]).to(x.dtype).double()

    rows = project(x[:, None].expand(*ids.shape, -1), gate_up, gate_up_bias)
    rows = project(reference.activate(rows, activation).to(x.dtype), down, down_bias)
    return (rows * (weights * (ids >= 0))[..., None]).sum(1)


def in_plain_torch(x, ids, weights, gate_up, down, activation, output_norm):
    picks = ids.flatten().long()
    rows = torch.einsum("snh,sh->sn", gate_up[picks], x.repeat_interleave(ids.shape[1], 0))
    rows = output_norm(torch.einsum("shi,si->sh", down[picks], activation(rows)), picks)
    return (rows.unflatten(0, ids.shape) * weights[..., None]).sum(1)


@each_float
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("activation", [GPT_OSS, Activation("gelu", gated=False)])
def test_the_result_and_every_gradient(target, dtype, transposed, activation):
    if dtype == torch.float32 and target.kernel.startswith("hopper"):
        pytest.skip("Hopper's kernels take 16-bit types")
    arguments = skipping(dtype=dtype, transposed=transposed, activation=activation)
    y = evenmoe.experts(**moved(called(arguments), target.device), kernel=target.kernel)
    assert_close(y, in_float64(**arguments))
    grad = random_gradient(arguments)
    got = gradients(target, called(arguments), grad)
    if dtype == torch.float32:
        expected = plain_autograd(grad.double(), arguments)
    else:
        expected = reference.experts_gradients(grad, **arguments)
    assert_gradients_close(got, expected, dtype)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_gradient_alone_has_the_same_bits(target, name):
    arguments = called(skipping())
    grad = random_gradient(arguments)
    expected = {name: gradients(target, arguments, grad)[name]}
    assert_gradients_identical(gradients(target, arguments, grad, [name]), expected)


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)], ids=["no_tokens", "no_picks"])
def test_without_rows_all_gradients_are_zeros(target, shape):
    arguments = called(problem(ids=torch.zeros(shape, dtype=torch.int32), bias=torch.float32))
    got = gradients(target, arguments, random_gradient(arguments))
    assert got.keys() == set(DIFFERENTIABLE)
    assert not any(gradient.any() for gradient in got.values())


def test_training_changes_no_bit_and_uses_no_other_matrices(device):
    shapes = set()

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            if function.namespace == "evenmoe":
                shapes.update(a.shape for a in args if torch.is_tensor(a) and a.dim() == 3)
            return function(*args, **kwargs or {})

    arguments = moved(called(skipping()), device)
    with Shapes():
        y = evenmoe.experts(**arguments | leaves_of(arguments))
        y.sum().backward()
    assert shapes == {arguments["gate_up"].shape, arguments["down"].shape}
    assert_identical(y.detach(), evenmoe.experts(**arguments))


def test_a_token_without_a_gradient_adds_nothing_even_if_it_is_nan(target):
    arguments = problem(9, activation=Activation("identity", gated=False))
    arguments["activation"], grad = torch.relu, random_gradient(arguments)
    grad[4] = 0
    expected = gradients(target, arguments, grad, ["x", "gate_up", "down"])
    arguments["x"][4] = torch.nan
    assert_gradients_close(gradients(target, arguments, grad, expected), expected, torch.bfloat16)


class ExpertNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4, 24) + 0.5)

    def forward(self, rows, experts):
        return nn.functional.rms_norm(rows, [24]) * self.weight[experts]


@pytest.mark.parametrize("compiled", [False, True])
def test_modules_train_their_own_parameters(device, compiled):
    torch.compiler.reset()
    arguments = problem(19, 24, 16, dtype=torch.float32, activation=Activation(gated=False))
    modules = nn.ModuleDict({"activation": nn.PReLU(16), "output_norm": ExpertNorm()}).to(device)
    arguments = moved(arguments, device) | dict(modules)
    leaves = leaves_of(arguments)
    sources = leaves | dict(modules.named_parameters())
    layer = torch.compile(
        evenmoe.experts, fullgraph=True, backend="aot_eager", disable=not compiled
    )
    results = []
    for y in (layer(**arguments | leaves), in_plain_torch(**arguments | leaves)):
        got = torch.autograd.grad(y.square().sum(), list(sources.values()))
        results.append(
            {n: t.cpu() for n, t in zip(["y", *sources], [y.detach(), *got], strict=True)}
        )
    assert_gradients_close(*results, torch.float32)


def test_the_norm_sees_a_fused_activations_outputs_and_skipped_picks_add_nothing(device):
    arguments = skipping(dtype=torch.float32)
    arguments["weights"][arguments["ids"] < 0] = torch.nan
    y = evenmoe.experts(**moved(arguments, device), output_norm=lambda rows, _: 2 * rows + 1)
    kept = arguments["weights"].nan_to_num().sum(1, keepdim=True)
    assert_close(y, 2 * reference.experts(**arguments) + kept)


CALLABLE = {"activation": lambda rows: rows[:, :128]}
NORM = {"output_norm": lambda rows, _: rows}
BYTES = torch.empty(8, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (CALLABLE | {"out": BYTES}, ValueError, "out to be left out with a callable activation"),
        (CALLABLE | {"workspace": BYTES}, ValueError, "workspace to be left out with a callable"),
        (CALLABLE | {"grad_buffers": (None, None)}, ValueError, "grad_buffers to be left out"),
        (CALLABLE | {"quantize_activations": True}, ValueError, "activations to be .*, got True"),
        (CALLABLE | {"scale_format": "e4m3"}, ValueError, "scale_format to be one of"),
        (CALLABLE | {"kernel": "hopper_wide"}, evenmoe.InapplicableError, "kernel to be one that"),
        (
            CALLABLE | {"down": torch.zeros(3, 128, 128)},
            ValueError,
            r"down to .*4, 128.*got \[3, 128",
        ),
        (CALLABLE | {"ids": torch.zeros(5, 2).int()}, ValueError, r"ids to have shape \[T=4, K\]"),
        ({"activation": lambda rows: rows}, ValueError, r"down to have shape \[E, H, I=256\]"),
        ({"activation": lambda rows: rows[1:]}, ValueError, r"activation to have shape \[T\*K=8"),
        ({"activation": lambda rows: None}, TypeError, "result of activation to be of type Tensor"),
        (NORM | {"out": BYTES}, ValueError, "out to be left out with output_norm"),
        (NORM | {"weights": torch.ones(4)}, ValueError, r"weights to have shape \[T=4, K=2\]"),
        ({"output_norm": "rms"}, TypeError, "output_norm to be callable, got str"),
        ({"output_norm": lambda rows, _: rows[0]}, ValueError, r"norm to have shape \[8, 128\]"),
    ],
)
def test_refusals(change, error, words):
    with pytest.raises(error, match=f"^experts: expected .*{words}"):
        evenmoe.experts(**problem() | change)


@pytest.mark.parametrize("change", [CALLABLE, NORM], ids=["activation", "norm"])
def test_neither_runs_across_ranks(change):
    def call(team):
        buffer = ep.Buffer(4, 128, 2, 4, 1, group=team, device="cpu")
        with pytest.raises(ValueError, match="expected buffer to be left out with"):
            evenmoe.experts(**problem() | change, buffer=buffer)
        buffer.destroy()

    comm.run_threads(call, 1)
