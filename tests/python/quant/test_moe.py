"""MoE with frozen, quantised matrices."""

import copy
import io
import pickle

import pytest
import torch
from torch.distributed import checkpoint
from torch.nn.parallel import DistributedDataParallel

import evenmoe
from evenmoe import MoE, QuantizedTensor
from evenmoe._checkpoint import families
from support import assert_close, assert_identical
from support.backward import assert_gradients_close
from support.ep import on_cpu, timeout_on, worlds
from support.ep_backward import own_sum
from support.quantized_models import held_bytes

HIDDEN = 256
OPTIONS = {"bias": True, "shared_intermediate_size": 128}

each_format = pytest.mark.parametrize(
    "format",
    [
        "mxfp4",
        "mxfp8",
        "mxfp8_e5m2",
        "fp8",
        "fp8_block",
        "fp8_channel",
        "int8_channel",
        "int4_g32",
        "nvfp4",
    ],
)
served_formats = pytest.mark.parametrize(
    "format", ["mxfp4", "fp8_block", "int8_channel", "int4", "nvfp4"]
)


def new_layer(**options):
    return MoE(HIDDEN, 128, 4, 2, **OPTIONS | options)


def dequantized(layer):
    twin = copy.deepcopy(layer).cpu()
    for name in families.MATRICES:
        values = getattr(twin, name).dequantize(torch.float32).squeeze(0)
        setattr(twin, name, torch.nn.Parameter(values, requires_grad=False))
    return twin


def step(layer, x):
    x = x.detach().clone().requires_grad_()
    y = layer(x)
    y.square().sum().backward()
    trained = {name: p.grad for name, p in layer.named_parameters() if p.requires_grad}
    return y.detach(), trained | {"x": x.grad}


def assert_same_state(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_identical(got[name], tensor)


def frozen_state(layer):
    return {name: t for name, t in layer.state_dict().items() if name.endswith(("data", "scales"))}


@each_format
def test_gradients_pass_through_the_frozen_matrices(device, format):
    layer, x = new_layer(device=device).quantize(format), torch.randn(21, HIDDEN)
    assert set(dict(layer.named_parameters())) == {"router.weight", "gate_up_bias", "down_bias"}
    expected, wanted = step(dequantized(layer), x)
    y, got = step(layer, x.to(device))
    assert_close(y, expected)
    assert_gradients_close(got, wanted, torch.float32)


@each_format
def test_casts_and_moves_change_no_byte(device, format):
    layer = new_layer().quantize(format)
    before = copy.deepcopy(frozen_state(layer))
    for change in (MoE.half, lambda m: m.to(device), MoE.float, lambda m: m.type(torch.float16)):
        assert_same_state(frozen_state(change(layer)), before)
    layer.to(device, torch.bfloat16).requires_grad_()
    assert (
        layer.down.layout == evenmoe.quantize(torch.ones(4, HIDDEN, 128).to(device), format).layout
    )
    assert layer(torch.randn(3, HIDDEN).to(device, torch.bfloat16)).dtype == torch.bfloat16
    assert held_bytes(layer) <= 1.03 * sum(t.nbytes for t in layer.state_dict().values())
    assert_same_state(frozen_state(layer.cpu()), before)
    assert layer.down.layout == "standard"


@served_formats
def test_only_the_standard_layout_leaves_a_layer(device, format):
    floats, x = new_layer(), torch.randn(9, HIDDEN, device=device)
    standard = evenmoe.quantize(floats.down.detach(), format)
    layer = floats.quantize(format).to(device)
    state = layer.state_dict()
    assert_identical(state["down_data"], standard.data)
    assert_identical(state["down_scales"], standard.scales)
    assert standard.data.view(torch.uint8).numpy().tobytes() in pickle.dumps(layer)

    file = io.BytesIO()
    torch.save(layer, file)
    pickled = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert pickled.down.layout == "standard"
    loaded = new_layer(device=device).quantize(format)
    addresses = [buffer.data_ptr() for buffer in loaded.buffers()]
    loaded.load_state_dict(state)
    assert addresses == [buffer.data_ptr() for buffer in loaded.buffers()]
    empty, assigned = (new_layer(device="meta").quantize(format) for _ in range(2))
    empty.to_empty(device=device).load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    for other in (
        pickled.to(device),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer),
        loaded,
        empty,
        assigned,
    ):
        assert other.down.layout == layer.down.layout
        assert_identical(other(x), layer(x))


@pytest.mark.parametrize(("format", "fp8_rows"), [("mxfp4", False), ("fp8_block", True)])
def test_compiles_with_gradients_on(device, format, fp8_rows):
    torch.compiler.reset()
    layer = new_layer(device=device, dtype=torch.bfloat16, quantize_activations=fp8_rows)
    compiled = torch.compile(layer.quantize(format), fullgraph=True, backend="aot_eager")
    x = torch.randn(12, HIDDEN, device=device, dtype=torch.bfloat16, requires_grad=True)
    assert_identical(compiled(x), layer(x))
    got, expected = (torch.autograd.grad(f(x).sum(), layer.gate_up_bias) for f in (compiled, layer))
    assert_identical(*got, *expected)


def test_autocast(device):
    layer, x = (
        MoE(HIDDEN, 128, 4, 2).quantize("mxfp4").to(device),
        torch.randn(9, HIDDEN).to(device),
    )
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert_identical(y, layer.bfloat16()(x.bfloat16()))


def test_each_matrix_may_be_assigned_its_own_format(device):
    layer, x = new_layer(device=device), torch.randn(9, HIDDEN)
    formats = "fp8_block", "mxfp4", "fp8", "mxfp8"
    for name, format in zip(families.MATRICES, formats, strict=True):
        setattr(layer, name, evenmoe.quantize(getattr(layer, name).detach(), format))
    assert "gate_up=fp8_block, down=mxfp4" in repr(layer)
    assert_close(layer(x.to(device)), dequantized(layer)(x))


def test_a_shared_expert_may_stay_trainable(device):
    layer = new_layer(device=device, quantize_activations=True).quantize("fp8_block", shared=False)
    _, gradients = step(layer, torch.randn(9, HIDDEN, device=device))
    assert isinstance(layer.down, QuantizedTensor)
    assert gradients["shared_down"].any()


def test_resetting_draws_the_quantised_matrices_anew(device):
    layer = new_layer(device="meta").quantize("fp8_block").to_empty(device=device)
    layer.reset_parameters()
    values = layer.down.dequantize(torch.float32)
    assert values.std().item() == pytest.approx((3 * 128) ** -0.5, rel=0.02)


def test_a_layer_holds_only_the_parts_that_its_matrices_have(device):
    def with_parts():
        layer = new_layer().quantize("int4", group_size=64, symmetric=False)
        values = torch.randn(4, HIDDEN, 128) / 11
        layer.down = evenmoe.quantize(values, "nvfp4", input_scales=torch.rand(4) / 50 + 0.01)
        layer.quantize_activations = True
        return layer.to(device)

    layer, other, x = with_parts(), with_parts(), torch.randn(9, HIDDEN, device=device)
    parts = {"gate_up_zeros", "down_global_scales", "down_input_scales"}
    assert parts <= layer.state_dict().keys()
    other.load_state_dict(layer.state_dict())
    assert_identical(other(x), layer(x))
    assert_identical(pickle.loads(pickle.dumps(layer))(x), layer(x))
    for name in ("gate_up", "down"):
        setattr(other, name, evenmoe.quantize(getattr(other, name).dequantize(), "int4_g64"))
    assert not parts & other.state_dict().keys()


def test_errors():
    layer, plain = new_layer().quantize("fp8"), MoE(HIDDEN, 128, 4, 2)
    with pytest.raises(TypeError, match=r"MoE\.quantize: expected gate_up to hold floats, got fp8"):
        layer.quantize("mxfp4")
    with pytest.raises(ValueError, match="int3"):
        plain.quantize("int3")
    with pytest.raises(
        ValueError, match=r"down to have shape \[4, 256, 128\], got \[4, 256, 256\]"
    ):
        plain.down = layer.gate_up
    with pytest.raises(ValueError, match="down to be quantised along its last axis"):
        plain.down = evenmoe.quantize(plain.down.detach(), "mxfp4", axis=1)
    with pytest.raises(ValueError, match="shared_down to stay None"):
        plain.shared_down = layer.shared_down
    with pytest.raises(TypeError, match="down to be of type Parameter, got Tensor"):
        layer.down = plain.down.detach()
    with pytest.raises(TypeError, match="quantize_activations to be of type bool"):
        new_layer(quantize_activations="yes")
    state = layer.state_dict()
    with pytest.raises(TypeError, match=r"down_data to be torch.float8_e4m3fn, got torch.float32"):
        layer.load_state_dict(state | {"down_data": state["down_data"].float()})
    assert_same_state(layer.state_dict(), state)


def split_layer(rank, format, state=None, **options):
    options |= {"group": rank.group, "max_tokens": 20, "timeout": timeout_on(rank.device)}
    layer = new_layer(balance="exact", **options).quantize(format)
    if state is not None:
        layer.load_state_dict(state)
    return layer.to(rank.device)


def split_step(rank, format, state, inputs, fp8_rows):
    layer = split_layer(rank, format, state, quantize_activations=fp8_rows)
    y, gradients = step(layer, inputs[rank.index].to(rank.device))
    return on_cpu(y), {name: own_sum(gradient) for name, gradient in gradients.items()}


def joined(gradients):
    return {
        name: (sum if name == "router.weight" else torch.cat)([own[name] for own in gradients])
        for name in gradients[0]
    }


@worlds((), (2,), (), (2,))
@pytest.mark.parametrize(
    ("format", "fp8_rows"),
    [
        ("mxfp4", False),
        ("fp8", False),
        ("fp8_block", True),
        ("fp8_channel", False),
        ("int8_channel", False),
    ],
)
def test_a_split_layer_equals_the_whole(world, format, fp8_rows):
    whole = new_layer(quantize_activations=fp8_rows).quantize(format)
    whole.router.weight.detach()[:2] += (
        0.01  # With the inputs' mean, this makes rank 0 the busiest.
    )
    inputs = torch.randn(world.size, 20, HIDDEN) + 0.5
    results = world.run(split_step, format, whole.state_dict(), inputs, fp8_rows)
    outputs, gradients = zip(*results, strict=True)
    expected, wanted = step(whole.to(world.device), inputs.flatten(0, 1).to(world.device))
    assert_close(torch.cat(outputs), expected)
    assert_gradients_close(joined(gradients), wanted, torch.float32)


def train_and_save(rank, format, state, inputs, folder):
    layer = split_layer(rank, format, state)
    wrapped = DistributedDataParallel(layer, process_group=rank.group)
    wrapped(inputs[rank.index]).square().sum().backward()
    checkpoint.save(layer.state_dict(), checkpoint_id=folder, process_group=rank.group)
    other = split_layer(rank, format)
    restored = other.state_dict()
    checkpoint.load(restored, checkpoint_id=folder, process_group=rank.group)
    other.load_state_dict(restored)
    assert_same_state(dict(other.named_buffers()), dict(layer.named_buffers()))
    return layer.router.weight.grad, layer.gate_up_bias.grad.to_local()


@worlds((2,))
@served_formats
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_data_parallel_training_and_distributed_checkpoints(world, format, tmp_path):
    whole, inputs = new_layer().quantize(format), torch.randn(2, 20, HIDDEN)
    results = world.run(train_and_save, format, whole.state_dict(), inputs, tmp_path)
    routers, biases = zip(*results, strict=True)
    _, wanted = step(whole, inputs)
    got = {"router.weight": 2 * routers[1], "gate_up_bias": 2 * torch.cat(biases)}
    assert_gradients_close(got, {name: wanted[name] for name in got}, torch.float32)
    state = new_layer().quantize(format).state_dict()
    checkpoint.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert_same_state(state, whole.state_dict())
