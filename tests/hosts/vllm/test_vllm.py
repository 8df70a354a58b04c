"""evenmoe inside real vLLM on the CPU, against transformers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import serving

HERE = Path(__file__).parent
# vLLM takes the first two only where Marlin runs, and the third's names only in MiniMax-M3.
LEFT_OUT = {"int4-channel", "int8-words", "mxfp8-minimax", "fp4-sglang", "fp8-cut"}
MODELS = sorted(set(serving.MODELS) - LEFT_OUT)
MAIN = ["plain", "fp8", "mxfp4", "int4"]
EXPERT_PARALLEL = {"enable_expert_parallel": True}
# With data parallelism the second rank has no requests, and runs dummy batches.
LAYOUTS = {
    "tensor": {"options": {"tensor_parallel_size": 2}},
    "tensor-expert": {"options": {"tensor_parallel_size": 2} | EXPERT_PARALLEL},
    "data-expert": {"options": {"data_parallel_size": 2} | EXPERT_PARALLEL, "idle": [1]},
}
ON_TWO_RANKS = [(name, layout) for name in MAIN for layout in LAYOUTS]
ON_TWO_RANKS += [("shared-experts", "tensor-expert"), ("shared-experts", "data-expert")]
ON_TWO_RANKS += [("nvfp4", "tensor"), ("awq", "tensor"), ("fp8-cut", "tensor")]
RELOADS = [(name, mode) for name in [*MAIN, "modelopt-fp8"] for mode in ("direct", "layerwise")]
# vLLM's name, the layer's settings, and vLLM's own module with its arguments.
ACTIVATIONS = {
    "silu": ({"swiglu_limit": 1.5}, "SiluAndMulWithClamp", [1.5]),
    "gelu": ({}, "GeluAndMul", []),
    "gelu_tanh": ({}, "GeluAndMul", ["tanh"]),
    "relu2_no_mul": ({}, "ReLUSquaredActivation", []),
    "swiglustep": ({"swiglu_limit": 1.5}, "SwigluStepAndMul", [1.5]),
    "swigluoai": ({}, "SwigluOAIAndMul", []),
    "swigluoai_uninterleave": (
        {"swiglu_limit": 1.5, "swiglu_alpha": 1.3, "swiglu_beta": 1.0},
        "SiluAndMulWithClamp",
        [1.5, 1.3, 1.0],
    ),
    "situ": (
        {"activation_situ_beta": 2.0, "activation_situ_linear_beta": 1.5},
        "SituAndMul",
        [2.0, 1.5],
    ),
}
REFUSALS = {
    "LoRA on the experts to be off": {"options": {"enable_lora": True}},
    "--moe-backend triton to be off": {"options": {"moe_backend": "triton"}},
    "weight offloading to be off": {"options": {"cpu_offload_gb": 1}},
    "got Int8OnlineMoEMethod": {"options": {"quantization": "experts_int8", "dtype": "half"}},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return serving.Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """With cpu_platform installed as a plug-in."""
    site = tmp_path_factory.mktemp("site")
    serving.site_with_plug_in(site, "vllm.platform_plugins", "cpu_platform:plug_in")
    return {
        "EVENMOE_VLLM": "1",
        "PYTHONPATH": f"{HERE}:{site}",
        "VLLM_CACHE_ROOT": str(site / "cache"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }


@pytest.fixture(scope="module")
def one_rank(models, environment, tmp_path_factory):
    jobs = {name: models.job(name) for name in MODELS}
    for name, mode in RELOADS:
        jobs[f"{name} {mode}"] = models.reload_job(name, environment={"VLLM_RELOAD_MODE": mode})
    jobs["from dummy"] = models.reload_job("modelopt-fp8", options={"load_format": "dummy"})
    jobs["repacked"] = models.job("gptq", options={"quantization": "moe_wna16"})
    jobs["transformers"] = models.job("plain", options={"model_impl": "transformers"})
    compiled = {"enforce_eager": False, "compilation_config": {"mode": 2, "backend": "eager"}}
    jobs["compiled"] = models.job("int4", options=compiled)
    jobs |= {reason: models.job("plain", **fields) for reason, fields in REFUSALS.items()}
    jobs["invariant"] = models.job("mxfp4", environment={"VLLM_BATCH_INVARIANT": "1"})
    jobs["raw"] = models.job("int4", options={"load_format": "sharded_state"})
    for name in ("plain", "mxfp4"):
        jobs[f"{name} alone"] = models.job(name, options={"max_num_seqs": 1}, has_gpu_router=True)
    jobs["activations"] = {"activations": ACTIVATIONS}
    folder = tmp_path_factory.mktemp("one")
    results = serving.run_jobs(HERE / "engine.py", jobs, folder, environment)
    return {name: result for name, (result,) in results.items()}


@pytest.fixture(scope="module")
def two_ranks(models, environment, tmp_path_factory):
    jobs = {f"{name} {key}": models.job(name, **LAYOUTS[key]) for name, key in ON_TWO_RANKS}
    jobs["reload"] = models.reload_job("int4", **LAYOUTS["tensor-expert"])
    invariant = {"environment": {"VLLM_BATCH_INVARIANT": "1"}}
    jobs["invariant"] = models.job("mxfp4", **LAYOUTS["tensor-expert"], **invariant)
    uneven = LAYOUTS["tensor-expert"]["options"] | {"hf_overrides": {"num_experts": 7}}
    jobs["uneven"] = models.job("plain", options=uneven, is_declined=True)
    for job in jobs.values():
        job["options"] = job["options"] | {"distributed_executor_backend": "external_launcher"}
    folder = tmp_path_factory.mktemp("two")
    return serving.run_jobs(HERE / "engine.py", jobs, folder, environment, ranks=2)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_equal_transformers(models, one_rank, name):
    models.check(name, one_rank[name])


@pytest.mark.parametrize(
    ("name", "job"), [("gptq", "repacked"), ("int4", "compiled"), ("plain", "transformers")]
)
def test_other_ways_to_run_a_model(models, one_rank, name, job):
    models.check(name, one_rank[job])


@pytest.mark.parametrize("name", ["plain", "mxfp4"])
def test_a_single_token_is_routed_with_its_experts(models, one_rank, name):
    models.check(name, result := one_rank[f"{name} alone"])
    assert result["routed_calls"] > 0


@pytest.mark.parametrize("name", ["plain", "fp8", "mxfp4", "nvfp4", "int8"])
def test_weights_are_held_once(models, one_rank, name):
    """The tests' biases and small scales grow to fp32, and nvfp4 has a global scale a row."""
    saved = models.saved(name).bytes_of(r"\.experts\.")
    assert saved <= one_rank[name]["bytes"] < 1.08 * saved


@pytest.mark.parametrize(("name", "mode"), RELOADS)
def test_reloaded_weights_take_the_old_ones_place(models, one_rank, name, mode):
    models.check(name, result := one_rank[f"{name} {mode}"])
    assert result["kept_addresses"]


def test_dummy_weights_give_way_to_real_ones(models, one_rank):
    models.check("modelopt-fp8", one_rank["from dummy"])


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_cannot_run_is_declined_with_its_reason(one_rank, reason):
    assert reason in one_rank[reason]["error"]
    assert not one_rank[reason]["reports"]


def test_batch_invariant_mode_turns_ours_on(models, one_rank):
    models.check("mxfp4", one_rank["invariant"])
    assert "bitwise invariance" in one_rank["invariant"]["reports"][0]


def test_another_kernels_layout_is_not_loaded(one_rank):
    assert "--load-format to read checkpoints" in one_rank["raw"]["error"]


@pytest.mark.parametrize(("name", "layout"), ON_TWO_RANKS)
def test_greedy_tokens_on_two_ranks(models, two_ranks, name, layout):
    first, second = two_ranks[f"{name} {layout}"]
    models.check(name, first)
    assert second["answers"] == ([] if "idle" in LAYOUTS[layout] else first["answers"])
    assert ("balanced over 2 ranks" in first["reports"][0]) == ("expert" in layout)
    assert ("the latency path" in first["reports"][0]) == (layout == "data-expert")


def test_batch_invariant_mode_on_two_ranks(models, two_ranks):
    first, _ = two_ranks["invariant"]
    models.check("mxfp4", first)
    assert re.search("bitwise invariance.*balanced over 2 ranks", first["reports"][0])


def test_expert_parallel_ranks_reload(models, two_ranks):
    for result in two_ranks["reload"]:
        models.check("int4", result)


def test_uneven_shares_of_experts_are_declined(two_ranks):
    for result in two_ranks["uneven"]:
        assert "to have a multiple of 2 experts" in result["error"]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_equal_vllms(one_rank, name):
    assert one_rank["activations"][name] < 1e-5


def test_server_answers_with_the_cut_dense_model(environment, tmp_path):
    prompt, sequel = serving.cut_dense_model(tmp_path)
    port, log = serving.free_port(), tmp_path / "log"
    command = ["-m", "vllm.entrypoints.cli.main", "serve", tmp_path, "--host", "127.0.0.1"]
    command += ["--port", port, "--dtype", "float32", "--enforce-eager", "--max-model-len", 128]
    command += ["--kv-cache-memory-bytes", 2**26, "--kernel-config.enable_jit_warmup", "false"]
    with serving.running(command, environment, log) as server:
        assert serving.completion(server, port, log, prompt=prompt) == sequel
    assert log.read_text().count("runs 30 MoE layers: model.layers.{0-29}.") == 1


def test_without_the_switch_nothing_heavy_is_imported():
    script = """
import importlib.metadata, sys
importlib.metadata.entry_points(group="vllm.general_plugins")["evenmoe"].load()()
assert not {"evenmoe", "torch", "vllm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={})


def test_an_untested_release_is_declined(monkeypatch):
    import evenmoe.vllm

    monkeypatch.setattr("vllm.__version__", "0.37.0")
    with pytest.raises(ValueError, match=r"vLLM to be of release 0\.36, got 0\.37\.0"):
        evenmoe.vllm.register()
