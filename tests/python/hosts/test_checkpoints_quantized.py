"""MoE.from_pretrained, on MXFP4 and block-fp8 checkpoints."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from evenmoe import MoE, QuantizedTensor
from support import assert_close, assert_identical
from support.backward import assert_gradients_close
from support.ep import on_cpu, timeout_on, worlds
from support.models import block_output, moe_block, rms
from support.quantized_models import (
    checkpoint,
    each_fault,
    each_kind,
    each_method,
    held_bytes,
    padding_bytes,
)

EXACT = {"dtype": torch.float32, "quantize_activations": False}


@pytest.fixture
def saved(kind, tmp_path_factory):
    return checkpoint(kind, tmp_path_factory)


@each_kind
def test_a_layer_and_its_gradients_equal_the_dequantised_block(device, saved):
    model, layer = saved.reference(), MoE.from_pretrained(saved.folder, 1, device=device, **EXACT)
    block = moe_block(model).requires_grad_()
    router = block.router if hasattr(block, "router") else block.gate
    x, grad = torch.randn(2, 2, 19, model.config.hidden_size)
    pairs = {"x": (x.to(device, copy=True).requires_grad_(), x.clone().requires_grad_())}
    pairs["router"] = layer.router.weight, router.weight
    if layer.down_bias is not None:
        pairs["gate_up_bias"] = layer.gate_up_bias, block.experts.gate_up_proj_bias
        pairs["down_bias"] = layer.down_bias, block.experts.down_proj_bias
    y, expected = layer(pairs["x"][0]), block_output(model, pairs["x"][1])
    assert_close(y, expected)
    y.backward(grad.to(device))
    expected.backward(grad)
    got, wanted = ({name: pair[side].grad for name, pair in pairs.items()} for side in (0, 1))
    assert_gradients_close(got, wanted, torch.float32)


@each_kind
def test_a_layer_holds_the_packed_size(device, kind, saved):
    layer = MoE.from_pretrained(saved.folder, 1, device=device)
    assert {parameter.dtype for parameter in layer.parameters()} == {torch.bfloat16}
    assert layer.down.format == ("mxfp4" if "gpt_oss" in kind else "fp8_block")
    if "deepseek" in kind:
        assert isinstance(layer.shared_down, QuantizedTensor) == (kind != "deepseek_e8m0")
    held = held_bytes(layer) - padding_bytes(kind, device)
    assert 1 <= held / saved.bytes_of(r"layers\.1\.mlp\.") <= 1.03


class LargestFloats(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and result.itemsize > 1 and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


@each_method
def test_no_matrix_is_expanded_on_the_way(device, saved):
    with LargestFloats() as largest:
        layer = MoE.from_pretrained(saved.folder, 1, device=device)
    assert 0 < largest.elements <= layer.router.weight.numel()


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek", "qwen_i200"])
def test_activations_are_quantised_if_the_checkpoint_asks(device, kind, saved):
    layer = MoE.from_pretrained(saved.folder, 1, device=device)
    assert layer.quantize_activations == (kind != "gpt_oss")
    x = torch.randn(40, layer.down.shape[1], device=device, dtype=torch.bfloat16)
    off, on = (
        MoE.from_pretrained(saved.folder, 1, device=device, quantize_activations=choice)(x)
        for choice in (False, True)
    )
    assert_identical(layer(x), on if layer.quantize_activations else off)
    # An e4m3 value is off by up to 1/16, and by 1/38 in rms; that enters three times.
    assert 0.01 < rms(on - off) / rms(off) < 1 / 16


def sharded_output(rank, folder, inputs):
    options = {"group": rank.group, "max_tokens": 20, "timeout": timeout_on(rank.device)}
    layer = MoE.from_pretrained(folder, 1, device=rank.device, balance="exact", **options, **EXACT)
    assert layer.down.shape[0] * rank.size == layer.router.out_features
    return on_cpu(layer(inputs[rank.index].to(rank.device)))


@worlds((), (2,), (), (2,))
@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek", "qwen_i200"])
def test_ranks_share_a_quantised_layer(world, saved):
    model = saved.reference()
    inputs = torch.randn(world.size, 1, 20, model.config.hidden_size)
    for x, y in zip(inputs, world.run(sharded_output, saved.folder, inputs), strict=True):
        assert_close(y, block_output(model, x))


@worlds((), (2,))
@pytest.mark.parametrize("kind", ["deepseek"])
def test_a_rank_opens_only_its_own_experts_shards(world, saved, tmp_path):
    tensors = saved.tensors()
    owner = {name: int(name.split(".")[5]) // 4 for name in tensors if ".experts." in name}
    for rank in range(2):
        folder = tmp_path / str(rank)
        folder.mkdir()
        own = {name: t for name, t in tensors.items() if owner.get(name, rank) == rank}
        save_file(own, folder / "here.safetensors")
        files = {name: f"{'here' if name in own else 'absent'}.safetensors" for name in tensors}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        (folder / "config.json").write_text((saved.folder / "config.json").read_text())
    inputs = torch.randn(2, 1, 5, 256)
    got = world.run(lambda rank: sharded_output(rank, tmp_path / str(rank.index), inputs))
    assert_close(torch.cat(got), block_output(saved.reference(), inputs[:, 0]))


@each_fault
def test_a_faulty_checkpoint_is_refused_by_name(saved, fault, error, message, tmp_path):
    with pytest.raises(error, match=f"^MoE.from_pretrained: expected .*{message}"):
        MoE.from_pretrained(saved.altered(tmp_path, **fault), 1)


@pytest.mark.parametrize("kind", ["deepseek"])
def test_fp8_elements_without_any_scales_are_refused(saved, tmp_path):
    lost = dict.fromkeys(name for name in saved.tensors() if name.endswith("_scale_inv"))
    with pytest.raises(TypeError, match=r"or have .*weight_scale_inv beside it, got torch.float8"):
        MoE.from_pretrained(saved.altered(tmp_path, lost), 1)
