"""precision="fp8" on one device."""

import copy
import pickle

import pytest
import torch

import evenmoe
from evenmoe import Activation, MoE
from evenmoe._tools import reference
from support import GATES, GPT_OSS, Target, assert_identical, ids_with_counts, lora, moved, problem
from support.backward import DIFFERENTIABLE, leaves_of
from support.fp8 import BLOCK, FP8, assert_follows_recipe, expected_results

BF16, FP32 = torch.bfloat16, torch.float32
MATRICES = "gate_up", "down"


def results_on(device, arguments, grad, names=DIFFERENTIABLE, kernel="auto"):
    return lora.results_on(Target(device, kernel), arguments | FP8, grad, names)


def check(device, arguments, grad=None, **options):
    grad = torch.randn_like(arguments["x"]) if grad is None else grad
    got = results_on(device, arguments, grad, **options)
    assert all(got[name].dtype == arguments[name].dtype for name in got.keys() - {"y"})
    assert_follows_recipe(got, expected_results(arguments, grad), arguments["x"].dtype)
    return got


def with_fp32_masters(arguments):
    return arguments | {n: arguments[n] + torch.randn(arguments[n].shape) / 999 for n in MATRICES}


@pytest.mark.parametrize("transposed", [False, True])
def test_every_kernel_follows_the_recipe(target, transposed):
    ids = ids_with_counts([300, 0, 5, 129]).view(-1, 2)
    arguments = problem(hidden=256, inner=192, ids=ids, transposed=transposed, bias=FP32)
    check(target.device, arguments, kernel=target.kernel)


@pytest.mark.parametrize("transposed", [False, True])
def test_many_tiles_of_a_weight_gradient(gpu, transposed):
    """Each SM takes several, some with more blocks of rows than there are stages."""
    counts = [1, 700, 0, 128, 129, *[30] * 40]
    options = {"ids": ids_with_counts(counts), "transposed": transposed}
    check(gpu, problem(0, 656, 320, len(counts), **options))


@pytest.mark.parametrize("bias", [None, FP32])
@pytest.mark.parametrize("gate", GATES)
def test_the_activation_rounds_its_own_outputs(gpu, gate, bias):
    """Hopper fuses that for whole blocks of bf16."""
    ids = ids_with_counts([300, 0, 5, 129, 128]).view(-1, 2)
    check(gpu, problem(0, 272, 384, 5, ids=ids, activation=Activation(**GATES[gate]), bias=bias))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(("hidden", "inner"), [(256, 128), (136, 72), (7, 131)])
def test_every_rounding_is_there(device, gate, hidden, inner):
    options = {"dtype": FP32, "activation": Activation(**GATES[gate]), "bias": FP32}
    arguments = problem(150, hidden, inner, 3, **options)
    arguments["ids"][::7, 0] = -1
    check(device, arguments)


def test_fp32_masters_beside_bf16_rows(device):
    arguments = with_fp32_masters(problem(90, activation=GPT_OSS))
    got = check(device, arguments, grad := torch.randn_like(arguments["x"]))
    with torch.autocast(device.type, BF16):
        cast = results_on(device, arguments | {"x": arguments["x"].float()}, grad)
    for name in ("y", *MATRICES):
        assert_identical(cast[name], got[name])


def test_each_128_rows_of_an_expert_have_scales_of_their_own(device):
    """Neighbouring blocks differ by more than e4m3's range, and add as much to the gradients."""
    counts = [BLOCK + 2, 5, 0, 3 * BLOCK - 1, BLOCK, 1]
    ids, linear = ids_with_counts(counts), Activation("identity", gated=False)
    arguments = problem(experts=len(counts), ids=ids, dtype=FP32, activation=linear)
    sizes = torch.ones(len(ids), 1)
    for expert, count in enumerate(counts):
        sizes[ids[:, 0] == expert, 0] = 2.0 ** (24 * ((torch.arange(count) // BLOCK + expert) % 2))
    grad = torch.randn_like(arguments["x"])
    even = results_on(device, arguments, grad)
    uneven = results_on(device, arguments | {"x": arguments["x"] * sizes}, grad / sizes)
    for name in MATRICES:
        assert_identical(uneven[name], even[name])


@pytest.mark.parametrize("inner", [256, 208])
@pytest.mark.parametrize("spread", [4, 7, 12, 30])
def test_small_columns_keep_their_bits_beside_large_ones(device, spread, inner):
    """Hopper lets columns share a scale up to a spread of 2^7. Here only the first 128 differ."""
    arguments = problem(0, 128, inner, ids=ids_with_counts([200, 0, 129, 40]), bias=FP32)
    sizes = torch.ones(inner)
    sizes[1:BLOCK:2] = 2.0**-spread
    # The ups are their biases, and scale both the activation and the gates' gradients.
    arguments["gate_up"][:, inner:] = 0
    arguments["gate_up_bias"][:, inner:] = sizes
    grad = torch.randn_like(arguments["x"])

    def evened(results):
        gates = results["gate_up"][:, :inner]
        return {"gates": gates / sizes[:, None], "down": results["down"] / sizes}

    got, expected = results_on(device, arguments, grad), expected_results(arguments, grad)
    assert_follows_recipe(evened(got), evened(expected), BF16)


def test_it_is_near_the_exact_gradients(device):
    """e4m3 errs by 2.7% of a value, in the rms. Up to eight roundings lead to a result."""
    arguments = problem(200, 256, 128, dtype=FP32)
    grad = torch.randn_like(arguments["x"])
    exact = lora.results(reference.experts.__wrapped__, arguments, grad, DIFFERENTIABLE)
    for name, values in results_on(device, arguments, grad).items():
        assert 0.02 < (values - exact[name]).norm() / exact[name].norm() < 0.027 * 8**0.5, name


def test_the_output_is_that_of_the_quantised_weights(device):
    arguments = moved(problem(60, 256), device)
    served = arguments | {name: evenmoe.quantize(arguments[name], "fp8_block") for name in MATRICES}
    options = {"quantize_activations": True, "scale_format": "ue8m0"}
    expected = evenmoe.experts(**served, **options)
    assert_identical(evenmoe.experts(**arguments, **FP8), expected)
    assert_identical(evenmoe.experts(**arguments | leaves_of(arguments), **FP8), expected)
    assert evenmoe.plan_experts(**arguments, **FP8) == evenmoe.plan_experts(**served, **options)


@pytest.mark.parametrize("inner", [64, 256])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_gradient_is_the_same_alone(device, name, inner):
    arguments = problem(50, inner=inner, bias=FP32)
    grad = torch.randn_like(arguments["x"])
    assert_identical(
        results_on(device, arguments, grad, [name])[name], results_on(device, arguments, grad)[name]
    )


def test_a_token_has_the_same_bits_in_any_batch(device):
    arguments = problem(150) | {"bitwise_invariance": True}
    grad = torch.randn_like(arguments["x"])
    batch = results_on(device, arguments, grad)
    one = {name: arguments[name][41:42] for name in ("x", "ids", "weights")}
    alone = results_on(device, arguments | one, grad[41:42])
    for name in ("y", "x"):
        assert_identical(alone[name], batch[name][41:42])


@pytest.mark.parametrize("inner", [64, 256])
@pytest.mark.parametrize("garbage", [torch.nan, 1e12])
def test_padding_reaches_no_scale(device, garbage, inner):
    arguments = problem(40, inner=inner)
    grad = torch.randn_like(arguments["x"])
    arguments["weights"][3] = grad[9] = 0
    clean = results_on(device, arguments, grad)
    arguments["x"][[3, 9]] = grad[3] = garbage
    padded = results_on(device, arguments, grad)
    for name in ("x", *MATRICES):
        assert torch.equal(padded[name], clean[name])


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_no_picks(device, tokens, top_k):
    arguments = problem(tokens, top_k=top_k, bias=FP32)
    got = results_on(device, arguments, torch.ones_like(arguments["x"]))
    assert not any(values.any() for values in got.values())


def test_gradients_are_added_to_buffers(device):
    arguments = with_fp32_masters(problem(50))
    grad = torch.randn_like(arguments["x"])
    expected, placed = results_on(device, arguments, grad), moved(arguments, device)
    buffers = [torch.ones_like(placed[name]) for name in MATRICES]
    y = evenmoe.experts(**placed | leaves_of(placed), **FP8, grad_buffers=buffers)
    y.backward(grad.to(device))
    for name, buffer in zip(MATRICES, buffers, strict=True):
        assert_identical(buffer, expected[name] + 1)


def test_it_saves_no_more_than_bf16(device):
    def saved(**options):
        sizes, arguments = [], moved(problem(50), device)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            evenmoe.experts(**arguments | leaves_of(arguments), **options)
        return sum(sizes)

    assert saved(**FP8) == saved(**FP8, quantize_activations=True) == saved() > 0


def new_layer(device, **options):
    return MoE(128, 128, 4, 2, shared_intermediate_size=64, device=device, **FP8, **options)


def test_weights_are_never_stale(device):
    layer, x = new_layer(device), torch.randn(20, 128, device=device)
    for _ in range(2):
        layer(x).sum().backward()
    for parameter in layer.parameters():
        parameter.data.sub_(parameter.grad.sign(), alpha=0.01)  # No version counter sees this.
    assert_identical(layer(x), copy.deepcopy(layer)(x))


def test_a_layer_compiles_pickles_and_is_quantised_for_serving(device):
    layer = new_layer(device, dtype=BF16)
    x = torch.randn(20, 128, device=device, dtype=BF16, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    got, expected = (
        [y := run(x), *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]
        for run in (compiled, layer)
    )
    for pair in zip(got, expected, strict=True):
        assert_identical(*pair)
    served = pickle.loads(pickle.dumps(layer))
    assert "precision=fp8" in repr(served)
    served.quantize("fp8_block")
    served.quantize_activations, served.scale_format = True, "ue8m0"
    assert_identical(served(x), expected[0])


def adapter(arguments):
    return {"down_lora": (arguments["down"][:, :2], arguments["down"][..., :2])}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda _: {"precision": "fp4"}, ValueError, "precision to be 'fp8' or None, got 'fp4'"),
        (lambda _: {"precision": True}, ValueError, "precision to be 'fp8' or None, got True"),
        (lambda _: problem(dtype=torch.float16), TypeError, "x to be bfloat16 or float32"),
        (lambda a: {"down": a["down"].half()}, TypeError, "down to be float32 or of x's type"),
        (lambda a: {"down": a["down"][0]}, ValueError, "down to have three axes"),
        (lambda a: {"down": a["down"][:, :64]}, ValueError, "down to have shape"),
        (lambda a: {"down": evenmoe.quantize(a["down"], "fp8_block")}, TypeError, "hold floats"),
        (lambda a: {"x": evenmoe.quantize(a["x"], "fp8_row")}, ValueError, "x to hold floats"),
        (lambda _: {"activation": torch.relu}, ValueError, "precision to be left out"),
        (adapter, ValueError, "down_lora to be left out for fp8 training"),
    ],
)
def test_what_cannot_go_with_it_is_refused(change, error, message):
    arguments = problem()
    with pytest.raises(error, match=f"experts: .*{message}"):
        evenmoe.experts(**arguments | FP8 | change(arguments))


def test_a_layer_refuses_an_unknown_precision():
    with pytest.raises(ValueError, match="MoE: expected precision to be 'fp8' or None"):
        MoE(8, 8, 2, 1, precision="bf16")
