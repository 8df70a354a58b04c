"""Runs the jobs of a file in SGLang's model runner, as one of the ranks.

An engine takes three processes and sets up each only once, so every job gets a fork of this one.
"""

import inspect
import json
import logging
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import serving
import torch
from safetensors.torch import load_file
from sglang.benchmark import model_batch
from sglang.srt import batch_invariant_ops
from sglang.srt.arg_groups.choices import DETERMINISTIC_ATTENTION_BACKEND_CHOICES
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import PortArgs, ServerArgs

from evenmoe.sglang._config import _activation_of

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
OPTIONS = {"device": "cpu", "dtype": "float32", "attention_backend": "intel_amx"}
OPTIONS |= {"skip_tokenizer_init": True, "max_total_tokens": 1024, "context_length": 512}
OPTIONS |= {"host": "127.0.0.1", "tp_size": RANKS, "chunked_prefill_size": 256}


def answers(runner, prompts, new_tokens):
    runner.clear()
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(0, 0, prompts, new_tokens)
    tokens, logits, batch = runner.extend(requests)
    steps = [logits.float().log_softmax(1).max(1)]
    while len(steps) < new_tokens:
        tokens, logits = runner.decode(tokens, batch)
        steps.append(logits.float().log_softmax(1).max(1))
    logprobs, tokens = (torch.stack(each, 1).tolist() for each in zip(*steps, strict=True))
    return list(zip(tokens, logprobs, strict=True))


def memory(model):
    """The bytes at each address, behind the experts' parameters and behind what evenmoe reads."""
    tensors = []
    for layer in model.modules():
        if isinstance(layer, FusedMoE):
            tensors += [each for name, each in layer.named_parameters() if "g_idx" not in name]
            for weights in layer.quant_method.served._weights:
                tensors += getattr(weights, "_stored", [weights])
    storages = (tensor.untyped_storage() for tensor in tensors if tensor is not None)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def activation_error(settings, function, arguments):
    ours = _activation_of("layer", MoeRunnerConfig(**settings))
    theirs = inspect.unwrap(getattr(fused_moe, function))  # Without torch.compile.
    return serving.activation_error(ours, lambda x: theirs(x, *arguments))


def run(job, result):
    if "activations" in job:
        result |= {name: activation_error(*each) for name, each in job["activations"].items()}
        return
    arguments = ServerArgs(job["model"], **OPTIONS | job.get("options", {}))
    arguments.resolve_once()
    arguments.check_server_args()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=RANK, gpu_id=0))
    model_batch._init_process_global_configs()
    runner, _ = model_batch.load_model(arguments, PortArgs.init_new(arguments), 0, RANK)
    model, updater = runner.torch_runner.model, runner.torch_runner.weight_updater
    before = memory(model)
    for layer in model.modules() if job.get("compile") else ():
        if isinstance(layer, FusedMoE):
            layer.run_moe_core = torch.compile(layer.run_moe_core, backend="eager", fullgraph=True)
    if "reload" in job and job.get("in_parts"):
        weights = list(load_file(Path(job["reload"], "model.safetensors")).items())
        for part in (weights[::2], weights[1::2]):
            updater.begin_weight_update()
            assert updater.update_weights_from_tensor(part)[0]
            assert updater.end_weight_update(run_post_load=True) is None
    elif "reload" in job:
        succeeded, message = updater.update_weights_from_disk(job["reload"], "auto")
        assert succeeded, message
    result["kept_addresses"], result["bytes"] = memory(model) == before, sum(before.values())
    result["answers"] = answers(runner, job["prompts"], job["new_tokens"])


def in_fork(job, file):
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{file.with_suffix('.store')}"
    result = {"reports": []}
    logger = logging.getLogger("evenmoe.sglang")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda line: result["reports"].append(line.msg))
    try:
        run(job, result)
    except Exception:
        if RANKS > 1 and not job.get("is_declined"):
            raise  # The other rank would wait for ever.
        result["error"] = traceback.format_exc()
    file.with_suffix(f".{RANK}").write_text(json.dumps(result))


def main(file):
    load_plugins()
    # SGLang's own part of that mode is in Triton.
    DETERMINISTIC_ATTENTION_BACKEND_CHOICES.append("intel_amx")
    batch_invariant_ops.enable_batch_invariant_mode = lambda: None
    model_batch.get_tokenizer = lambda *_, **__: None
    ModelRegistry.resolve_model_cls(["Qwen3MoeForCausalLM"])  # Imports the models, once.
    results = {}
    for index, (name, job) in enumerate(json.loads(file.read_text()).items()):
        stem = file.with_name(f"job-{index}")
        process = multiprocessing.get_context("fork").Process(target=in_fork, args=(job, stem))
        process.start()
        process.join()
        results[name] = json.loads(stem.with_suffix(f".{RANK}").read_text())
    file.with_name(f"{RANK}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
