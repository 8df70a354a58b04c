"""Plain eager calls go round the dispatcher; whatever could notice that still gets the op."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import evenmoe
from evenmoe import Activation, comm, ep
from evenmoe._experts import forward
from evenmoe._ops import route
from evenmoe._quant.formats import FORMATS
from support import GPT_OSS, assert_identical, embedded, moved, problem

TENSORS = ["x", "ids", "weights", "gate_up", "down", "gate_up_bias", "down_bias"]
OPS = ["route", "experts"]


class Subclass(torch.Tensor):
    pass


class Recorder:
    def __init__(self):
        super().__init__()
        self.seen = []

    def record(self, function, _types, args=(), kwargs=None):
        if str(function).startswith("evenmoe."):
            self.seen.append(str(function).split(".")[1])
        return function(*args, **kwargs or {})


class FunctionRecorder(Recorder, TorchFunctionMode):
    __torch_function__ = Recorder.record


class DispatchRecorder(Recorder, TorchDispatchMode):
    __torch_dispatch__ = Recorder.record


@pytest.fixture
def dispatched(monkeypatch):
    """The names of the ops that were called."""
    names = []

    def spy(name, op):
        return lambda *args: (names.append(name), op(*args))[1]

    monkeypatch.setattr(route, "_op", spy("route", route._op))
    monkeypatch.setattr(forward, "_op", spy("experts", forward._op))
    return names


def through_op(function, *args, **named):
    with FunctionRecorder() as mode:
        result = function(*args, **named)
    assert mode.seen
    return result


def layer(arguments):
    weights, ids = evenmoe.route(arguments["x"][:, :4], 2)
    return evenmoe.experts(**arguments | {"ids": ids, "weights": weights})


def check_direct(arguments, dispatched):
    y = evenmoe.experts(**arguments)
    assert not dispatched
    assert_identical(y, through_op(evenmoe.experts, **arguments))


@pytest.mark.parametrize("tokens", [0, 1, 9])
@pytest.mark.parametrize("activation", [GPT_OSS, Activation("relu2", gated=False)])
def test_experts_agree_with_the_op(device, dispatched, tokens, activation):
    arguments = problem(tokens, activation=activation, bias=torch.float32, transposed=True)
    arguments["x"] = embedded(arguments["x"], offset=8, padding=8)
    check_direct(moved(arguments, device), dispatched)


@pytest.mark.parametrize("quantize_activations", [False, True])
@pytest.mark.parametrize("format", [*FORMATS, "fast"])
def test_quantised_experts_agree_with_the_op(device, dispatched, format, quantize_activations):
    arguments = problem() | {"quantize_activations": quantize_activations}
    for name in ("gate_up", "down"):
        packed = evenmoe.quantize(arguments[name], format.replace("fast", "mxfp4"))
        arguments[name] = packed.with_layout("fast" if format == "fast" else "standard")
    check_direct(moved(arguments, device), dispatched)


def test_a_callers_workspace_needs_no_op(device, dispatched):
    arguments = moved(problem(), device)
    size = evenmoe.plan_experts(**arguments).workspace_bytes
    workspace = torch.zeros(size, dtype=torch.uint8, device=device)
    evenmoe.experts(**arguments, workspace=workspace)
    assert workspace.any()
    check_direct(arguments | {"workspace": workspace}, dispatched)


def test_a_negated_view_is_resolved_where_ranks_go_round_the_op():
    def call(team):
        buffer, arguments = ep.Buffer(4, 128, 2, 4, 1, group=team, device="cpu"), problem()
        expected = evenmoe.experts(**arguments, buffer=buffer)
        arguments["x"] = (-arguments["x"])._neg_view()
        out = torch.empty_like(expected)
        assert_identical(evenmoe.experts(**arguments, buffer=buffer, out=out), expected)
        buffer.destroy()

    comm.run_threads(call, 1)


def test_route_agrees_with_the_op(device, dispatched):
    logits, bias = torch.randn(16, 5, device=device).T, torch.randn(16, device=device)
    settings = {"scoring": "sigmoid", "bias": bias, "groups": 4, "top_groups": 2, "scale": 2}
    got = evenmoe.route(logits, 3, **settings)
    assert not dispatched
    for ours, expected in zip(got, through_op(evenmoe.route, logits, 3, **settings), strict=True):
        assert_identical(ours, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_module_goes_round_the_dispatcher(device, dispatched, mode):
    module, x = evenmoe.MoE(32, 16, 4, 2, device=device), torch.randn(3, 32, device=device)
    with mode(), torch.autocast(device.type, torch.bfloat16):
        y = module(x)
        assert not dispatched
        assert_identical(y, through_op(module, x))


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.zeros(4, 128, dtype=torch.float64)},
        {"ids": torch.zeros(5, 2, dtype=torch.int32)},
        {"down": torch.zeros(4, 128, 128, dtype=torch.uint8)},
        {"down_bias": torch.zeros(4, 128, device="meta")},
        {"down_bias": [0.0]},
        {"activation": Activation("swish")},
        {"kernel": "hopper_wide"},
        {"kernel": 3},
    ],
    ids=lambda change: next(iter(change)),
)
def test_errors_are_those_of_the_op(change):
    arguments = problem() | change
    errors = ValueError, TypeError, RuntimeError
    with pytest.raises(errors) as direct:
        evenmoe.experts(**arguments)
    with pytest.raises(errors) as expected, DispatchRecorder():
        evenmoe.experts(**arguments)
    assert (direct.type, str(direct.value)) == (expected.type, str(expected.value))


@pytest.mark.parametrize("recorder", [FunctionRecorder, DispatchRecorder])
def test_modes_see_the_ops(recorder):
    with recorder() as mode:
        layer(problem())
    assert mode.seen == OPS


def test_the_profiler_sees_the_ops():
    with torch.autograd.profiler.profile() as profile:
        layer(problem())
    assert {f"evenmoe::{name}" for name in OPS} <= {event.name for event in profile.function_events}


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
def test_the_tracer_sees_the_op():
    traced = torch.jit.trace(lambda logits: evenmoe.route(logits, 2), torch.randn(3, 8))
    logits = torch.randn(3, 8)
    assert_identical(traced(logits)[0], evenmoe.route(logits, 2)[0])


def test_functorch_sees_the_op(dispatched):
    logits = torch.randn(3, 8)
    weights, _ = torch.func.functionalize(lambda: evenmoe.route(logits, 2))()
    assert dispatched == ["route"]
    assert_identical(weights, evenmoe.route(logits, 2)[0])


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("kind", ["subclass", "negated"])
def test_one_unusual_tensor_leads_to_the_op(dispatched, name, kind):
    arguments = problem(bias=torch.float32)
    tensor = arguments[name]
    unusual = tensor.as_subclass(Subclass) if kind == "subclass" else (-tensor)._neg_view()
    y = evenmoe.experts(**arguments | {name: unusual})
    assert dispatched == ["experts"]
    assert_identical(y, evenmoe.experts(**arguments))


def test_a_tensor_without_memory_leads_to_the_op(dispatched):
    weights, _ = evenmoe.route(torch._efficientzerotensor(3, 8), 2)
    assert dispatched == ["route"]
    assert_identical(weights, torch.full((3, 2), 0.5))


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values_lead_to_the_ops(dispatched, kind):
    convert = FakeTensorMode().from_tensor if kind == "fake" else lambda tensor: tensor.to("meta")
    y = layer({name: convert(value) for name, value in problem().items() if name in TENSORS})
    assert dispatched == OPS
    assert y.shape == (4, 128)
    assert isinstance(y, FakeTensor) if kind == "fake" else y.is_meta


def test_a_call_frees_its_workspace(gpu):
    arguments = moved(problem(), gpu)
    before = torch.cuda.memory_allocated(gpu)
    torch.cuda.reset_peak_memory_stats(gpu)
    evenmoe.experts(**arguments)
    peak = torch.cuda.max_memory_allocated(gpu)
    assert peak - before >= evenmoe.plan_experts(**arguments).workspace_bytes
    assert torch.cuda.memory_allocated(gpu) <= before
