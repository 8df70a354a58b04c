"""evenmoe inside real SGLang on the CPU, against transformers."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import serving

HERE = Path(__file__).parent
# SGLang cannot load the first three, nor the fourth into this model.
LEFT_OUT = {"int4-zeros", "int8", "mxfp8", "mxfp4-compressed", "fp4-vllm", "fp8-cut"}
MODELS = sorted(set(serving.MODELS) - LEFT_OUT)
MAIN = ["plain", "fp8", "mxfp4", "int4"]
LAYOUTS = {"tensor": {}, "expert": {"ep_size": 2}}
ON_TWO_RANKS = [(name, layout) for name in MAIN for layout in LAYOUTS]
ON_TWO_RANKS += [("shared-experts", "expert"), ("fp8-cut", "tensor")]
# gpt-oss's loader takes only whole checkpoints.
RELOADS = [(name, False) for name in MAIN]
RELOADS += [(name, True) for name in ("int4", "int4-channel", "nvfp4", "modelopt-fp8")]
# The layer's settings, and SGLang's own function with its arguments.
ACTIVATIONS = {
    "interleaved": (
        {"gemm1_alpha": 1.3, "gemm1_clamp_limit": 1.5},
        "swiglu_gpt_oss_sigmoid_alpha",
        [1.3, 1.5],
    ),
    "halves": (
        {"gemm1_alpha": 1.3, "gemm1_clamp_limit": 1.5, "gate_up_interleaved": False},
        "swiglu_no_interleaved_with_alpha_and_limit",
        [1.3, 1.5],
    ),
    "clamped": ({"gemm1_clamp_limit": 1.5}, "_swiglu_silu_clamp_mul", [1.5]),
}
REFUSALS = {
    "--moe-runner-backend triton to be off": {"moe_runner_backend": "triton"},
    "weight offloading to be off": {"cpu_offload_gb": 1},
    "LoRA on the experts to be off": {
        "enable_lora": True,
        "max_lora_rank": 8,
        "lora_target_modules": ["gate_up_proj", "down_proj"],
        "lora_backend": "torch_native",
    },
    "weights in a scheme that evenmoe reads": {"quantization": "fp8"},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return serving.Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """With cpu_platform installed as a plug-in."""
    site = tmp_path_factory.mktemp("site")
    serving.site_with_plug_in(site, "sglang.srt.plugins", "cpu_platform:install")
    return {
        "EVENMOE_SGLANG": "1",
        "PYTHONPATH": f"{HERE}:{HERE / 'stand_in'}:{site}",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # Required, though it binds only with AMX.
        "SGLANG_EXTERNAL_MODEL_PACKAGE": "few_models",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_USE_CPU_ENGINE": "1",
    }


@pytest.fixture(scope="module")
def one_rank(models, environment, tmp_path_factory):
    jobs = {name: models.job(name) for name in MODELS}
    jobs["compiled"] = models.job("int4", compile=True)
    jobs["skipped"] = models.job("mxfp4-compressed")
    jobs |= {f"{name} {parts}": models.reload_job(name, in_parts=parts) for name, parts in RELOADS}
    jobs |= {reason: models.job("plain", options=options) for reason, options in REFUSALS.items()}
    jobs["invariant"] = models.job("mxfp4", options={"enable_deterministic_inference": True})
    jobs["activations"] = {"activations": ACTIVATIONS}
    folder = tmp_path_factory.mktemp("one")
    results = serving.run_jobs(HERE / "engine.py", jobs, folder, environment)
    return {name: result for name, (result,) in results.items()}


@pytest.fixture(scope="module")
def two_ranks(models, environment, tmp_path_factory):
    jobs = {f"{name} {key}": models.job(name, options=LAYOUTS[key]) for name, key in ON_TWO_RANKS}
    deterministic = LAYOUTS["expert"] | {"enable_deterministic_inference": True}
    jobs["invariant"] = models.job("mxfp4", options=deterministic)
    folder = tmp_path_factory.mktemp("two")
    return serving.run_jobs(HERE / "engine.py", jobs, folder, environment, ranks=2)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_equal_transformers(models, one_rank, name):
    models.check(name, one_rank[name])


def test_the_layers_compile_without_a_break(models, one_rank):
    models.check("int4", one_rank["compiled"])


@pytest.mark.parametrize("name", ["plain", "fp8", "nvfp4"])
def test_weights_are_held_once(models, one_rank, name):
    """nvfp4 gains a global scale for each row."""
    saved = models.saved(name).bytes_of(r"\.experts\.")
    assert saved <= one_rank[name]["bytes"] < 1.08 * saved


@pytest.mark.parametrize(("name", "in_parts"), RELOADS)
def test_updated_weights_take_the_old_ones_place(models, one_rank, name, in_parts):
    models.check(name, result := one_rank[f"{name} {in_parts}"])
    assert result["kept_addresses"]


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_cannot_run_is_declined_with_its_reason(one_rank, reason):
    assert reason in one_rank[reason]["error"]


def test_deterministic_inference_turns_invariance_on(models, one_rank):
    models.check("mxfp4", one_rank["invariant"])
    assert "bitwise invariance" in one_rank["invariant"]["reports"][0]


def test_experts_that_sglang_skips_are_noticed(one_rank):
    assert "to have been loaded, got only zeros" in one_rank["skipped"]["error"]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_equal_sglangs(one_rank, name):
    assert one_rank["activations"][name] < 1e-5


@pytest.mark.parametrize(("name", "layout"), ON_TWO_RANKS)
def test_greedy_tokens_on_two_ranks(models, two_ranks, name, layout):
    for result in two_ranks[f"{name} {layout}"]:
        models.check(name, result)
        assert ("balanced over 2 ranks" in result["reports"][0]) == (layout == "expert")


def test_deterministic_inference_on_two_ranks(models, two_ranks):
    for result in two_ranks["invariant"]:
        models.check("mxfp4", result)
        assert re.search("bitwise invariance.*balanced over 2 ranks", result["reports"][0])


def test_server_answers_with_the_cut_dense_model(environment, tmp_path):
    """With data-parallel attention, so one of the two ranks is idle."""
    prompt, sequel = serving.cut_dense_model(tmp_path)
    port, log = serving.free_port(), tmp_path / "log"
    command = ["-m", "sglang.launch_server", "--model-path", tmp_path, "--host", "127.0.0.1"]
    command += ["--port", port, "--dtype", "float32", "--device", "cpu", "--skip-server-warmup"]
    command += ["--attention-backend", "torch_native", "--max-total-tokens", 256]
    command += ["--tp-size", 2, "--ep-size", 2, "--attn-dp-size", 2]
    store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path / 'store'}"}
    with serving.running(command, environment | store, log) as server:
        assert serving.completion(server, port, log, model="cut", prompt=prompt) == sequel
    assert log.read_text().count("runs 30 MoE layers: model.layers.{0-29}.") == 2


def test_an_untested_release_stops_the_start(monkeypatch):
    from evenmoe.sglang import StartupError, register

    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(__version__="1.1.0"))
    with pytest.raises(StartupError, match=r"SGLang to be of release 1\.0, got 1\.1\.0"):
        register()


def test_without_the_switch_nothing_heavy_is_imported():
    script = """
import importlib.metadata, sys
importlib.metadata.entry_points(group="sglang.srt.plugins")["evenmoe"].load()()
assert not {"evenmoe", "torch", "sglang"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={})
