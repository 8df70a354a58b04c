"""experts() with low-rank adapters."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import evenmoe
from evenmoe import Activation
from evenmoe._nn import activate
from evenmoe._tools import reference
from support import (
    GATES,
    GPT_OSS,
    KINDS,
    Target,
    assert_close,
    assert_identical,
    each_float,
    embedded,
    ids_with_counts,
    moved,
    problem,
    run,
)
from support.backward import PARAMETERS, assert_gradients_close, assert_gradients_identical
from support.lora import (
    FACTORS,
    LEARNED,
    adapted,
    check_adapters,
    expected_results,
    paired,
    results,
    results_on,
)
from support.quantized import SERVED, quantized

FP32 = {"dtype": torch.float32}


@pytest.fixture
def auto(device):
    return Target(device, "auto")


def check_beside_fp8_rows(target, arguments):
    arguments = arguments | {"quantize_activations": True}
    grad = torch.randn_like(arguments["x"])
    got, expected = results_on(target, arguments, grad), expected_results(arguments, grad)
    for name, tensor in got.items():
        deviation = reference.deviation(tensor, expected[name])
        assert deviation.within(reference.REQUANTIZED_TOLERANCE), (name, deviation)


@each_float
def test_every_kernel(target, dtype):
    if dtype == torch.float32 and target.kernel.startswith("hopper"):
        pytest.skip("not a case for the Hopper kernels")
    arguments = adapted(problem(150, 192, 136, 5, 3, dtype=dtype, bias=dtype))
    got = check_adapters(target, arguments, (*LEARNED, *PARAMETERS))
    assert_identical(run(target, paired(arguments)), got["y"])


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_activation(auto, kind, gate):
    activation = Activation(kind, limit=2.5, **GATES[gate])
    check_adapters(auto, adapted(problem(21, 40, 600, **FP32, activation=activation)))


@pytest.mark.parametrize("ranks", [(16, 0), (0, 16), (1, 3), (200, 130)], ids=str)
@pytest.mark.parametrize("sizes", [(67, 29), (128, 64)], ids=str)
def test_any_ranks_and_widths(auto, sizes, ranks):
    check_adapters(auto, adapted(problem(33, *sizes, **FP32, activation=GPT_OSS), ranks))


@pytest.mark.parametrize(("storage", "rounded"), SERVED)
def test_every_format(auto, storage, rounded):
    arguments = adapted(quantized(problem(70, 256, 128, bias=torch.float32), storage))
    (check_beside_fp8_rows if rounded else check_adapters)(auto, arguments)


@pytest.mark.parametrize("counts", [[3, 0, 1], [50, 90, 7], [333, 0, 150, 129]], ids=str)
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(
    "storage", ["plain", "transposed", "nvfp4-fast", "int4-fast", "fp8_channel"]
)
def test_every_tile_adds_the_update(gpu_target, storage, gate, counts):
    """Each has its own order of channels. The ranks take several steps, of which one is half."""
    options = {"activation": Activation(**GATES[gate]), "transposed": storage == "transposed"}
    arguments = problem(0, 320, 192, len(counts), ids=ids_with_counts(counts), **options)
    if storage not in ("plain", "transposed"):
        arguments = quantized(arguments, storage)
    check_adapters(gpu_target, adapted(arguments, (24, 64)))


@pytest.mark.parametrize("counts", [[3, 0, 1], [333, 0, 150, 50]], ids=str)
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(
    ("storage", "options"),
    [
        ("fp8_block", {}),
        ("fp8_channel", {"bias": torch.float32}),
        ("fp8_channel", {"dtype": torch.float16}),
        ("nvfp4-fast", {}),
    ],
)
def test_every_tile_adds_the_update_beside_fp8_rows(gpu_target, storage, options, gate, counts):
    options = options | {"activation": Activation(**GATES[gate]), "ids": ids_with_counts(counts)}
    arguments = problem(0, 320, 192, len(counts), **options)
    check_beside_fp8_rows(gpu_target, adapted(quantized(arguments, storage), (24, 64)))
    # Weights of zeros leave nothing to the rows' rounding, and so allow the usual tolerance.
    zeros = {name: torch.zeros_like(arguments[name]) for name in ("gate_up", "down")}
    bare = quantized(arguments | zeros, storage) | {"quantize_activations": True}
    plan = evenmoe.plan_experts(**moved(bare, gpu_target.device), kernel=gpu_target.kernel)
    fused = plan.down.startswith("hopper") or "fp8" not in storage
    check_adapters(gpu_target, adapted(bare, (24, 64)), fused=fused)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("ranks", [(8, 72), (12, 16), (16, 0), (0, 16)], ids=str)
def test_any_ranks_in_16_bits(auto, ranks, dtype):
    check_adapters(auto, adapted(problem(99, 136, 72, 40, dtype=dtype), ranks))


def test_an_adapter_reads_its_input_before_that_is_quantised(auto):
    """At ranks that no kernel fuses, so that both calls round alike."""
    arguments = adapted(problem(30, 256, 128), (12, 4))
    for name in ("gate_up", "down"):
        arguments[name] = evenmoe.quantize(torch.zeros_like(arguments[name]), "fp8_block")
    grad = torch.randn_like(arguments["x"])
    rounded = results_on(auto, arguments | {"quantize_activations": True}, grad)
    assert rounded["y"].any()
    assert_gradients_identical(rounded, results_on(auto, arguments, grad))


@pytest.mark.parametrize("name", LEARNED)
def test_each_gradient_by_itself(auto, name):
    arguments = adapted(problem(19))
    grad = torch.randn_like(arguments["x"])
    alone = results_on(auto, arguments, grad, [name])[name]
    assert_identical(alone, results_on(auto, arguments, grad)[name])


def test_factors_of_any_type_and_strides(auto):
    arguments = adapted(problem(19), dtype=torch.float32)
    arguments["gate_up_a"] = embedded(arguments["gate_up_a"], offset=1, step=2)
    arguments["down_b"] = arguments["down_b"].mT.contiguous().mT
    check_adapters(auto, arguments)


def test_autocast_chooses_the_factors_type(device):
    arguments = moved(paired(adapted(problem(9, **FP32))), device)
    with torch.autocast(device.type, torch.bfloat16):
        y = evenmoe.experts(**arguments)
    cast = {name: arguments[name].bfloat16() for name in ("x", "gate_up", "down")}
    assert_identical(y, evenmoe.experts(**arguments | cast))


@pytest.mark.parametrize("tokens", [0, 6])
def test_experts_without_rows_get_zeros(auto, tokens):
    arguments = adapted(problem(ids=torch.tensor([[1, -1], [7, 1], [-1, -1]] * 2)[:tokens]))
    got = results_on(auto, arguments, torch.randn_like(arguments["x"]))
    for name in FACTORS:
        assert got[name].flatten(1).any(1).tolist() == [False, tokens > 0, False, False]
    assert not got["y"][2::3].any()


def test_padding_adds_nothing(auto):
    arguments = adapted(problem(24))
    grad = torch.randn_like(arguments["x"])
    grad[:4] = 0
    arguments["weights"][4:8] = 0
    clean = results_on(auto, arguments, grad)
    arguments["x"][:8] = grad[4:8] = torch.nan
    got = results_on(auto, arguments, grad)
    for name in ("x", *FACTORS):
        assert torch.equal(got[name], clean[name]), name


def test_an_output_that_overflows_fp16_before_its_weight(auto):
    arguments = adapted(problem(9, dtype=torch.float16, bias=torch.float32))
    arguments["down_bias"] += 1e5
    arguments["weights"] /= 8
    exact = {n: v.float() if n in ("x", "gate_up", "down") else v for n, v in arguments.items()}
    expected = expected_results(exact, exact["x"], ["x"])["y"]
    assert_close(run(auto, paired(arguments)), expected)


def test_a_gradient_that_overflows_fp16_is_not_repaired_without_the_adapter(auto):
    arguments = adapted(problem(4, dtype=torch.float16))
    arguments["down_b"] *= 100
    got = results_on(auto, arguments, torch.full_like(arguments["x"], 3e4))
    assert not got["x"].isfinite().any()


@pytest.mark.parametrize("unfused", ["activation", "output_norm"])
def test_beside_what_is_not_fused(auto, unfused):
    arguments = adapted(problem(21, **FP32, bias=torch.float32))
    arguments["ids"][3] = -1
    grad = torch.randn_like(arguments["x"])
    functions = {
        "activation": lambda channels: activate(channels, Activation()),
        "output_norm": lambda rows, _: rows,
    }
    placed = moved(arguments, auto.device) | {unfused: functions[unfused]}
    got = results(evenmoe.experts, placed, grad)
    assert_gradients_close(got, expected_results(arguments, grad), torch.float32)


def test_beside_gradient_buffers(device):
    arguments = moved(adapted(problem(21, **FP32)), device)
    grad = torch.randn_like(arguments["x"])
    expected = results(evenmoe.experts, arguments, grad, (*LEARNED, "down"))
    total = torch.ones_like(arguments["down"])
    leaves = {name: arguments[name].requires_grad_() for name in (*FACTORS, "down")}
    evenmoe.experts(**paired(arguments), grad_buffers=[None, total]).backward(grad)
    assert_close(total.cpu() - 1, expected["down"])
    for name in FACTORS:
        assert_close(leaves[name].grad.cpu(), expected[name])


def test_the_same_bits_in_any_batch(device):
    arguments = moved(paired(adapted(problem(300, 256, 128))), device)
    arguments["bitwise_invariance"] = True
    few = {name: arguments[name][7:9] for name in ("x", "ids", "weights")}
    assert_identical(evenmoe.experts(**arguments | few), evenmoe.experts(**arguments)[7:9])


def test_it_compiles_whole(device):
    arguments = moved(adapted(problem(9), dtype=torch.float32), device)
    grad = torch.randn_like(arguments["x"])
    torch.compiler.reset()
    compiled = torch.compile(evenmoe.experts, fullgraph=True, backend="aot_eager")
    assert_gradients_identical(*(results(f, arguments, grad) for f in (compiled, evenmoe.experts)))


def test_nothing_of_the_weights_size_is_made(device):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            for made in filter(torch.is_tensor, tree_leaves(result)):
                if made.is_floating_point():
                    self.largest = max(self.largest, made.numel())
            return result

    arguments = moved(adapted(quantized(problem(8, 256, 256), "fast")), device)
    with Sizes() as sizes:
        results(evenmoe.experts, arguments, torch.randn_like(arguments["x"]))
    assert sizes.largest == arguments["gate_up_b"].numel()


BAD = {
    "tensor": (lambda a, b: a, TypeError, r"down_lora to be a pair \(a, b\), got Tensor"),
    "three": (lambda a, b: (a, b, b), ValueError, r"down_lora to be a pair \(a, b\), got 3"),
    "none": (lambda a, b: (a, None), TypeError, "b of down_lora to be of type Tensor"),
    "integers": (lambda a, b: (a.int(), b), TypeError, "a of down_lora to be float32.*int32"),
    "swapped": (lambda a, b: (b, a), ValueError, r"a of down_lora to have shape .*64\].*8\]"),
    "ranks": (lambda a, b: (a[:, :3], b), ValueError, r"b of down_lora to have shape .*3\].*8\]"),
    "experts": (lambda a, b: (a[:1], b), ValueError, r"a of down_lora to have shape \[(E=)?4"),
    "matrices": (lambda a, b: (a[0], b[0]), ValueError, "a of down_lora to have shape"),
}


@pytest.mark.parametrize("activation", [Activation(gated=False), torch.relu], ids=["fused", "own"])
@pytest.mark.parametrize("case", BAD)
def test_bad_adapters(case, activation):
    change, error, message = BAD[case]
    arguments = paired(adapted(problem(4, 128, 64, activation=Activation(gated=False))))
    arguments |= {"down_lora": change(*arguments["down_lora"]), "activation": activation}
    with pytest.raises(error, match=f"experts: expected {message}"):
        evenmoe.experts(**arguments)


def test_other_bad_arguments():
    arguments = paired(adapted(problem()))
    with pytest.raises(ValueError, match="lora_scale to be finite, got nan"):
        evenmoe.experts(**arguments | {"lora_scale": torch.nan})
    with pytest.raises(TypeError, match="lora_scale to be of type float, got Tensor"):
        evenmoe.experts(**arguments | {"lora_scale": torch.ones(())})
    with pytest.raises(ValueError, match="gate_up_lora to be left out for a quantised x"):
        evenmoe.experts(**arguments | {"x": evenmoe.quantize(arguments["x"], "fp8_row")})
    a, b = arguments["down_lora"]
    with pytest.raises(ValueError, match=r"the rank of a of down_lora, to be from 1 .*got 0"):
        evenmoe.experts(**arguments | {"down_lora": (a[:, :0], b[..., :0])})
