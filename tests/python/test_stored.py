"""What users have stored stays readable. Never write a sample again."""

import json
import pickle
import re
from pathlib import Path

import pytest
import torch

import evenmoe
from evenmoe._tools.cli import main
from support import assert_close, assert_identical

SAMPLES = Path(__file__).with_name("stored")
PRIVATE = rb"evenmoe[\w.]*\._"
GRID = "--device cpu --shapes 64,32,8,2 --tokens 4 --seconds 0.003"
COMMANDS = {
    "plan": "plan --shape 64,32,8,2 --skew 1 --ranks 2 --tokens 8 --steps 1",
    "bench": f"bench {GRID} --suite host",
    "bench_ep": f"bench {GRID} --suite ep --ranks 2 --parts plan --maxvio 1 --balance exact",
}


def test_quantized_tensors_load_as_weights(device):
    samples = torch.load(SAMPLES / "quantized.pt", map_location=device, weights_only=True)
    assert len(samples) == 6
    for format, (quantized, values) in samples.items():
        assert quantized.format == format
        assert_identical(quantized.dequantize(), values)


def test_zero_points_global_scales_and_input_scales_load_too(device):
    samples = torch.load(SAMPLES / "quantized_extras.pt", map_location=device, weights_only=True)
    kinds = [(q.format, q.group_size, q.zeros is not None) for q, _ in samples]
    assert kinds == [
        ("int4", 128, False),
        ("int4", 32, True),
        ("nvfp4", 16, False),
        ("fp8_block", 32, False),
    ]
    for quantized, values in samples:
        assert_identical(quantized.dequantize(), values)
    assert samples[-1][0].input_scales.tolist() == [0.25]


def test_a_later_releases_quantized_tensor_is_refused():
    quantized = evenmoe.quantize(torch.ones(32), "mxfp4")
    with pytest.raises(ValueError, match=r"a pickle to have version 1 .*, got 2"):
        quantized.__setstate__(quantized.__getstate__() | {"version": 2})


def test_a_layer_loads_from_its_state_and_from_its_pickle(device):
    sample = torch.load(SAMPLES / "layer_state.pt", weights_only=True)
    layer = evenmoe.MoE(32, 2, 2, 2, **sample["keywords"]).quantize("mxfp4", shared=False)
    layer.load_state_dict(sample["state"])
    for each in (layer, torch.load(SAMPLES / "layer.pt", weights_only=False)):
        assert_close(each.to(device)(sample["x"].to(device)).cpu(), sample["y"])


def test_no_pickle_names_a_private_module():
    import evenmoe.hf as hf  # transformers is slow to import.

    modules = (
        evenmoe,
        evenmoe.ops,
        evenmoe.ep,
        evenmoe.ep.buffer,
        evenmoe.ep.prefetch,
        evenmoe.comm,
        hf,
    )
    public = [getattr(module, name) for module in modules for name in module.__all__]
    layer = evenmoe.MoE(32, 32, 2, 1).quantize("mxfp4")
    result = layer(torch.ones(1, 32), return_load=True)
    for value in (layer, result, *filter(callable, public)):
        stored = pickle.dumps(value, 0)
        assert not re.search(PRIVATE, stored), value
        assert type(pickle.loads(stored)) is type(value)
    for sample in SAMPLES.glob("*.pt"):
        assert not re.search(PRIVATE, sample.read_bytes()), sample


def test_a_recorded_trace_is_planned_on_the_cpu(tmp_path):
    path = tmp_path / "plan.json"
    trace = str(SAMPLES / "trace.safetensors")
    assert main(["plan", trace, "--ranks", "2", "--json", str(path)]) == 0
    (cluster,) = json.loads(path.read_text())["clusters"]
    assert len(cluster["layers"]) == 2


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys_of(item, f"{path}/{name}")}
    return {path}


@pytest.mark.parametrize("name", COMMANDS)
def test_json_files_keep_their_keys_on_the_cpu(name, tmp_path):
    path = tmp_path / "new.json"
    assert main([*COMMANDS[name].split(), "--json", str(path)]) == 0
    old, new = (json.loads(file.read_text()) for file in (SAMPLES / f"{name}.json", path))
    assert new["schema"] == old["schema"] == 1
    assert new["setting"]["evenmoe"] == evenmoe.__version__
    assert keys_of(old) <= keys_of(new)
