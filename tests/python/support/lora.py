"""Low-rank adapters for a problem, and what the layer must make of them."""

import torch

import evenmoe
from evenmoe._nn import activate
from evenmoe._tools import reference
from support import moved
from support.backward import assert_gradients_close, guarded_allocations
from support.quantized import dequantized

FACTORS = ("gate_up_a", "gate_up_b", "down_a", "down_b")
LEARNED = ("x", "weights", *FACTORS)


def adapted(arguments, ranks=(16, 8), scale=0.75, dtype=None):
    """With an entry for each factor. An update is about as large as its weights' product."""
    arguments = arguments | {"lora_scale": scale}
    for name, rank in zip(("gate_up", "down"), ranks, strict=True):
        experts, output, width = arguments[name].shape
        if rank:
            a = torch.randn(experts, rank, width) / width**0.5
            b = torch.randn(experts, output, rank) / rank**0.5
            for letter, factor in (("a", a), ("b", b)):
                arguments[f"{name}_{letter}"] = factor.to(dtype or arguments["x"].dtype)
    return arguments


def paired(arguments):
    """As experts() takes them."""
    arguments = dict(arguments)
    for name in ("gate_up", "down"):
        if f"{name}_a" in arguments:
            arguments[f"{name}_lora"] = arguments.pop(f"{name}_a"), arguments.pop(f"{name}_b")
    return arguments


def results(function, arguments, grad, names=LEARNED, **options):
    """The output, as "y", and the named inputs' gradients."""
    leaves = {n: arguments[n].detach().requires_grad_() for n in names if n in arguments}
    y = function(**paired(arguments | leaves), **options)
    found = torch.autograd.grad(y, list(leaves.values()), grad.to(y))
    return {"y": y.detach().cpu()} | {n: t.cpu() for n, t in zip(leaves, found, strict=True)}


def results_on(target, arguments, grad, names=LEARNED):
    placed = moved(arguments, target.device)
    with guarded_allocations():
        return results(evenmoe.experts, placed, grad, names, kernel=target.kernel)


def merged_layer(**arguments):
    """The definition: the layer with each update added to its weights, and nothing rounded."""
    scale = arguments.pop("lora_scale")
    for name in ("gate_up", "down"):
        if pair := arguments.pop(f"{name}_lora", None):
            arguments[name] = arguments[name] + scale * pair[1] @ pair[0]
    return reference.experts.__wrapped__(**arguments)


class _Projection:
    """One expert's, in float64, rounding the products that the core keeps in x's type."""

    def __init__(self, arguments, name, expert, dtype, fused):
        self.fused = fused and len(arguments.get(name + "_a", [()])[0]) % 8 == 0
        self.arguments, self.name, self.expert, self.dtype = arguments, name, expert, dtype
        self.weights, self.bias, a, b = (
            arguments[key][expert] if (key := name + part) in arguments else None
            for part in ("", "_bias", "_a", "_b")
        )
        self.a = None if a is None else self.rounded(a)
        self.b = None if b is None else self.rounded(b * arguments["lora_scale"])

    def rounded(self, values):
        return values.to(self.dtype).double()

    def plus(self, product, rows, first, second):
        if self.a is None:
            return product
        update = self.rounded(rows @ first) @ second
        return product + update if self.fused else self.rounded(product) + self.rounded(update)

    def forward(self, rows):
        read = self.read = rows
        if self.arguments.get("quantize_activations"):
            whole = self.arguments.get("whole_rows", (False, False))[self.name == "down"]
            read = torch.mul(*reference.fp8_rows(rows, whole=whole))
        product = read @ self.weights.T + (0 if self.bias is None else self.bias)
        return product if self.a is None else self.plus(product, rows, self.a.T, self.b.T)

    def backward(self, grad, rows, sums, weight=1):
        """After forward(). Returns the gradient of the rows, and stores those of the matrices."""
        sums[self.name][self.expert] = grad.T @ rows
        if self.a is not None:
            sums[self.name + "_a"][self.expert] = self.rounded(grad @ self.b).T @ rows
            of_b = self.rounded(grad.T @ self.rounded(weight * self.rounded(self.read @ self.a.T)))
            sums[self.name + "_b"][self.expert] = of_b * self.arguments["lora_scale"]
        return self.rounded(self.plus(grad @ self.weights, grad, self.b, self.a))


def _as_rounded(arguments, grad, dtype, fused):
    """The output and all gradients, in the steps of ``reference.experts_gradients``."""
    x, ids, activation = arguments["x"], arguments["ids"], arguments["activation"]
    sums = {n: torch.zeros_like(t) for n, t in arguments.items() if torch.is_tensor(t)}
    sums["y"] = torch.zeros_like(x)
    for expert in range(len(arguments["down"])):
        gate_up, down = (
            _Projection(arguments, n, expert, dtype, fused) for n in ("gate_up", "down")
        )
        tokens, picks = torch.where(ids == expert)
        rounded, weight = down.rounded, arguments["weights"][tokens, picks, None]
        product = gate_up.forward(x[tokens])
        output = rounded(down.forward(rounded(activate(product, activation))))
        sums["y"].index_add_(0, tokens, weight * output)

        channels = rounded(product).requires_grad_()
        hidden = activate(channels, activation)
        grad_hidden = down.backward(grad[tokens], rounded(weight * hidden.detach()), sums, weight)
        grad_channels = rounded(torch.autograd.grad(hidden, channels, weight * grad_hidden)[0])
        sums["x"].index_add_(0, tokens, gate_up.backward(grad_channels, x[tokens], sums))
        sums["weights"][tokens, picks] = (grad_hidden * hidden.detach()).sum(1)
        if down.bias is not None:
            sums["weights"][tokens, picks] += grad[tokens] @ down.bias
            sums["gate_up_bias"][expert] = grad_channels.sum(0)
            sums["down_bias"][expert] = (weight * grad[tokens]).sum(0)
    return sums


def _in_float64(arguments):
    return {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in dequantized(arguments).items()
    }


def expected_results(arguments, grad, names=LEARNED, fused=False):
    """With ``fused``, the tuned GPU kernels add the updates whose rank is a multiple of 8."""
    dtype, exact = arguments["x"].dtype, _in_float64(arguments)
    if dtype == torch.float32:
        return results(merged_layer, exact, grad, names)
    sums = _as_rounded(exact, grad.double(), dtype, fused)
    return {name: sums[name] for name in ("y", *names) if name in sums}


def assert_adapted(got, arguments, grad, names=LEARNED, *, fused):
    assert all(got[name].dtype == arguments[name].dtype for name in got.keys() - {"y"})
    expected = expected_results(arguments, grad, names, fused=fused)
    if arguments["x"].dtype != torch.float32:
        # A product near a tie may round the other way, and so end nearer to the definition.
        for name, exact in results(merged_layer, _in_float64(arguments), grad, names).items():
            is_nearer = (got[name] - exact).abs() < (got[name] - expected[name]).abs()
            expected[name] = torch.where(is_nearer, exact, expected[name])
    assert_gradients_close(got, expected, arguments["x"].dtype)


def check_adapters(target, arguments, names=LEARNED, fused=True):
    grad = torch.randn_like(arguments["x"])
    got = results_on(target, arguments, grad, names)
    assert_adapted(got, arguments, grad, names, fused=fused and target.device.type == "cuda")
    return got
