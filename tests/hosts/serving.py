"""What the tests of the serving engines share: tiny checkpoints, and transformers' answers."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file

import evenmoe
from support import packers, quantized_models, schemes
from support.models import FAMILIES, tiny_model
from support.packers import compressed
from support.quantized_models import Saved
from support.schemes import INT4, INT8

TESTS = Path(__file__).parents[1]
TIMEOUT = 600  # Seconds, on a busy machine.
NEW_TOKENS = 6
# The second has enough picks for ranks that share their tokens to use the exchange.
PROMPTS = [[5, 9, 44, 71, 3], [1 + 37 * i * i % 95 for i in range(450)]]
# Nothing looks for an address, reports its use or listens beyond loopback.
ENVIRONMENT = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "MASTER_ADDR": "127.0.0.1"}

_SIZES = {"hidden_size": 128, "head_dim": 32, "num_experts_per_tok": 4}
_QWEN = {"num_experts": 8, "moe_intermediate_size": 256}
_GLM = {"n_routed_experts": 8, "moe_intermediate_size": 64, "first_k_dense_replace": 0}
_GLM |= {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
FAMILIES.setdefault("glm4_moe", {})
_DENSE = ["q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj"]
_DENSE = [f"model.layers.{i}.self_attn.{name}" for i in (0, 1) for name in _DENSE]
_DENSE += ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]


class Model(NamedTuple):
    format: str  # As the log line names it.
    write: object = None
    ignore: str = ""  # The config's key for the modules that are not quantised.
    family: str = "qwen3_moe"
    sizes: dict = _QWEN


def _compressed(format, scheme, **sizes):
    return Model(format, compressed(scheme), "ignore", sizes=_QWEN | sizes)


def _gpt_oss_mxfp4(matrices):
    saved, values = {}, {}
    for name, matrix in matrices.items():
        tensors, values[name] = quantized_models.random_mxfp4(name, matrix.shape)
        saved |= tensors
    return saved, values, {"quantization_config": quantized_models.MXFP4}


def _modelopt_mxfp8(matrices):
    saved, values, _ = packers.minimax_mxfp8()(matrices)
    saved = {name.removesuffix("_inv"): tensor for name, tensor in saved.items()}
    scheme = {"quant_method": "modelopt", "quant_algo": "MXFP8"}
    return saved, values, {"quantization_config": scheme}


def _fp4_experts(suffix, **keys):
    """As DeepSeek-V4's, under the names and keys by which an engine takes them in any model."""

    def write(matrices):
        saved, values, config = packers.deepseek_v4()(matrices)
        saved = {name.replace(".scale", suffix): tensor for name, tensor in saved.items()}
        return saved, values, {"quantization_config": config["quantization_config"] | keys}

    return Model("mxfp4", write, "modules_to_not_convert")


# Only the experts are quantised, since the engines have no other such kernels for the CPU.
MODELS = {
    "plain": Model("float32"),
    "shared-experts": Model("float32", family="glm4_moe", sizes=_GLM),
    "fp8": Model("fp8_block", packers.minimax_fp8(128), "modules_to_not_convert"),
    # Three blocks, so that two tensor-parallel ranks need padding.
    "mxfp4": Model(
        "mxfp4", _gpt_oss_mxfp4, "", "gpt_oss", {"intermediate_size": 96, "num_local_experts": 8}
    ),
    "int4": _compressed("int4_g32", INT4 | {"group_size": 32}),
    "int4-zeros": _compressed("int4", "W4A16_ASYM"),
    "int4-channel": _compressed("int4", INT4 | {"strategy": "channel"}),
    "int8": _compressed("int8_channel", "W8A8"),
    "int8-words": _compressed("int8_channel", INT8 | {"strategy": "channel"}),
    "fp8-channel": _compressed("fp8_channel", "FP8_DYNAMIC"),
    "fp8-static": _compressed("fp8_channel", "FP8"),
    "fp8-compressed": _compressed("fp8_block", "FP8_BLOCK", hidden_size=256),
    "fp8-block-64": Model("fp8_block_g64", packers.minimax_fp8(64), "modules_to_not_convert"),
    "mxfp4-compressed": _compressed("mxfp4", "MXFP4A16"),
    "fp4-vllm": _fp4_experts(".weight_scale", store_dtype="mxfp4"),
    "fp4-sglang": _fp4_experts(".weight_scale_inv", routed_experts_quant_method="mxfp4"),
    "mxfp8": _compressed("mxfp8", "MXFP8"),
    "mxfp8-minimax": Model("mxfp8", packers.minimax_mxfp8(), "ignored_layers"),
    "modelopt-mxfp8": Model("mxfp8", _modelopt_mxfp8, "ignore"),
    "nvfp4": _compressed("nvfp4", "NVFP4"),
    "modelopt-nvfp4": Model("nvfp4", packers.modelopt("NVFP4"), "ignore"),
    "modelopt-fp8": Model("fp8_channel", packers.modelopt("FP8"), "ignore"),
    "awq": Model("int4_g64", packers.awq(64), "modules_to_not_convert"),
    "gptq": Model("int4", packers.gptq(128, symmetric=True)),
    # Two tensor-parallel ranks cut through a block, and get smaller ones.
    "fp8-cut": Model(
        "fp8_block_g64",
        packers.minimax_fp8(128),
        "modules_to_not_convert",
        sizes=_QWEN | {"moe_intermediate_size": 384},
    ),
}


def write(name, root, seed=1):
    model = MODELS[name]
    torch.manual_seed(seed)
    floats = tiny_model(model.family, **_SIZES | model.sizes)
    if model.write is None:
        floats.save_pretrained(root)
        return Saved(root, root)

    def writer(matrices):
        saved, values, config = model.write(matrices)
        saved.pop("model.layers.0.self_attn.k_scale", None)
        for key in filter(lambda key: key.endswith("up_proj.input_scale"), saved):
            saved[key] = saved[key.replace("up_proj", "gate_proj")].clone()  # As calibration gives.
        scheme = config["quantization_config"]
        scheme = (
            scheme | {"activation_scheme": "dynamic"} if scheme["quant_method"] == "fp8" else scheme
        )
        scheme = {key: value for key, value in scheme.items() if key != "kv_cache_quant_algo"}
        scheme |= {"dynamic": {f"-:{name}$": {} for name in _DENSE}} if "dynamic" in scheme else {}
        scheme |= {model.ignore: _DENSE} if model.ignore else {}
        return saved, values, {"quantization_config": scheme, "dtype": "float32"}

    return schemes.write(root, floats, writer, r"experts\.(\d.*weight|\w+_proj)$")


@torch.no_grad()
def expected_answers(saved):
    """For each prompt, the greedy tokens and their log-probabilities."""
    model, answers = saved.reference(), []
    for prompt in PROMPTS:
        output = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs, tokens = torch.cat(output.logits).log_softmax(1).max(1)
        answers.append([tokens.tolist(), logprobs.tolist()])
    return answers


def assert_answers(got, expected, has_fp8_activations):
    """transformers keeps its activations in fp32, and e4m3 rounds them by up to 2^-4."""
    assert [tokens for tokens, _ in got] == [tokens for tokens, _ in expected]
    for (_, logprobs), (_, exact) in zip(got, expected, strict=True):
        assert logprobs == pytest.approx(exact, abs=0.1 if has_fp8_activations else 1e-3)


def activation_error(ours, theirs):
    """Between an Activation and an engine's function, through one expert that changes nothing."""
    x = 4 * torch.randn(16, 64, generator=torch.manual_seed(0))
    expected, picks = theirs(x), torch.zeros(16, 1, dtype=torch.int32)
    matrices = torch.eye(64)[None], torch.eye(64, expected.shape[1])[None]
    y = evenmoe.experts(x, picks, torch.ones(16, 1), *matrices, activation=ours)
    return ((y[:, : expected.shape[1]] - expected).norm() / expected.norm()).item()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def site_with_plug_in(site, group, target):
    """A folder for PYTHONPATH, in which an engine finds one more entry point."""
    (package := site / "cpu_platform-0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: cpu_platform\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[{group}]\ncpu_platform = {target}\n")
    return site


@contextmanager
def running(arguments, environment, log):
    """A Python process, which ends with the block, as do its children."""
    paths = TESTS.parent / "python", TESTS / "hosts", TESTS / "python", environment["PYTHONPATH"]
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | ENVIRONMENT | environment | {"PYTHONPATH": ":".join(map(str, paths))},
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()


def run_jobs(script, jobs, folder, environment, ranks=1):
    """Each rank runs all jobs, as an engine takes long to import. Gives their results by name."""
    (file := folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    shared = environment | {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        logs = [folder / f"{rank}.log" for rank in range(ranks)]
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        processes = [
            stack.enter_context(running([script, file], shared | place, log))
            for place, log in zip(places, logs, strict=True)
        ]
        deadline = time.monotonic() + TIMEOUT
        while None in (codes := [each.poll() for each in processes]) and not any(codes):
            assert time.monotonic() < deadline, logs[0].read_text()[-5000:]
            time.sleep(0.1)
    assert not any(codes), "\n".join(log.read_text()[-5000:] for log in logs)
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [each[name] for each in results] for name in jobs}


class Models:
    """Writes each checkpoint, and asks transformers, at most once."""

    def __init__(self, root):
        self.saved = cache(lambda name, seed=1: write(name, root / f"{name}-{seed}", seed))
        self.expected = cache(lambda name: expected_answers(self.saved(name)))

    def job(self, name, **fields):
        return {
            "model": self.saved(name).folder,
            "prompts": PROMPTS,
            "new_tokens": NEW_TOKENS,
        } | fields

    def reload_job(self, name, **fields):
        """It starts with other weights."""
        return self.job(
            name, model=self.saved(name, 2).folder, reload=self.saved(name).folder, **fields
        )

    def check(self, name, result):
        assert "error" not in result, result["error"]
        (report,) = result["reports"]
        assert "runs 2 MoE layers" in report
        assert f"with {MODELS[name].format} weights" in report
        assert_answers(result["answers"], self.expected(name), "fp8 activations" in report)


def cut_dense_model(folder):
    """SmolLM2 as a GLM-4 whose tokens pick all six experts alike. Gives a prompt and sequel."""
    import transformers

    name, experts, prompt = "HuggingFaceTB/SmolLM2-135M", 6, "The capital of France is"
    dense = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    sequel = dense.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[0, ids.shape[1] :]
    tensors = {key: t.clone() for key, t in dense.state_dict().items() if ".mlp." not in key}
    for key, matrix in dense.state_dict().items():
        stem, is_mlp, projection = key.partition(".mlp.")
        if is_mlp:
            cuts = matrix.chunk(experts, int("down" in projection))
            layer = {f"experts.{index}.{projection}": cut for index, cut in enumerate(cuts)}
            layer[f"shared_experts.{projection}"] = torch.zeros_like(cuts[0])
            layer["gate.weight"] = torch.zeros(experts, dense.config.hidden_size)
            layer["gate.e_score_correction_bias"] = torch.zeros(experts)
            tensors |= {f"{stem}.mlp.{name}": t.contiguous().clone() for name, t in layer.items()}
    config = dense.config.to_dict() | {"architectures": ["Glm4MoeForCausalLM"]}
    config |= {"model_type": "glm4_moe", "tie_word_embeddings": False, "first_k_dense_replace": 0}
    config |= dict.fromkeys(["n_routed_experts", "num_experts_per_tok"], experts)
    config |= {"moe_intermediate_size": config["intermediate_size"] // experts}
    config |= {"routed_scaling_factor": float(experts), "partial_rotary_factor": 1.0}
    tokenizer.save_pretrained(folder)
    save_file(tensors, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config))
    return prompt, tokenizer.decode(sequel)


def completion(server, port, log, **request):
    """The text from an OpenAI-style server on loopback, once it is up."""
    body = json.dumps(request | {"max_tokens": NEW_TOKENS, "temperature": 0}).encode()
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + TIMEOUT
    while server.poll() is None and time.monotonic() < deadline:
        with (
            suppress(OSError),
            direct.open(urllib.request.Request(url, body, headers), None, 60) as r,
        ):
            return json.load(r)["choices"][0]["text"]
        time.sleep(0.5)
    return pytest.fail(log.read_text()[-5000:])
