"""Runs the jobs of a file in vLLM, one engine after another, as one of the ranks."""

import json
import logging
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import serving
import torch
import vllm
from safetensors.torch import load_file
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import destroy_model_parallel
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers import activation, quantization
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.models.glm4_moe import Glm4MoeForCausalLM
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.model_executor.models.transformers import TransformersMoEForCausalLM
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from evenmoe._serving import layer as served
from evenmoe.vllm._config import _activation_of

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
QUANTIZATIONS = ["fp8", "mxfp8", "gpt_oss_mxfp4", "auto_awq", "auto_gptq", "moe_wna16"]
QUANTIZATIONS += ["modelopt", "modelopt_fp4", "modelopt_mxfp8"]
OPTIONS = {"dtype": "float32", "skip_tokenizer_init": True, "enforce_eager": True, "seed": 0}
OPTIONS |= {"max_model_len": 512, "max_num_batched_tokens": 512, "max_num_seqs": 4}
OPTIONS |= {"kv_cache_memory_bytes": 2**24, "enable_prefix_caching": False}
OPTIONS |= {"kernel_config": {"enable_jit_warmup": False}}


def allow_float32():
    """So that the comparison can be tight. Only vLLM's own kernels need 16 bits."""
    for name in QUANTIZATIONS:
        for config in quantization.get_quantization_config(name).__mro__:
            if "get_supported_act_dtypes" in vars(config):
                config.get_supported_act_dtypes = staticmethod(lambda: [torch.float32])


def answers(llm, prompts, new_tokens):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=0)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = [each.outputs[0] for each in llm.generate(requests, sampling, use_tqdm=False)]
    return [
        [list(each.token_ids), [next(iter(step.values())).logprob for step in each.logprobs]]
        for each in outputs
    ]


def memory(model):
    """The bytes at each address, behind the experts' parameters and behind what evenmoe reads."""
    tensors = []
    for layer in model.modules():
        if isinstance(layer, RoutedExperts):
            tensors += [each for name, each in layer.named_parameters() if name.startswith("w")]
            for weights in layer.quant_method._served._weights:
                tensors += getattr(weights, "_stored", [weights])
    storages = (tensor.untyped_storage() for tensor in tensors if tensor is not None)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def activation_error(name, settings, module, arguments):
    keys = "swiglu_limit", "swiglu_alpha", "swiglu_beta"
    moe = SimpleNamespace(activation=MoEActivation(name), **dict.fromkeys(keys) | settings)
    with set_current_vllm_config(VllmConfig()):
        theirs = getattr(activation, module)(*arguments).forward_native
    return serving.activation_error(_activation_of("layer", moe), theirs)


def topk_softmax(weights, ids, _places, logits, renormalize, *_):
    weights[:], ids[:] = logits.float().softmax(1).topk(ids.shape[1])
    weights /= weights.sum(1, keepdim=True) if renormalize else 1


def run_with_gpu_router(job, result):
    """vLLM gives the CPU a router of its own."""
    torch.ops._moe_C.topk_softmax = topk_softmax
    with (
        mock.patch.object(router_factory, "current_platform", SimpleNamespace(is_cpu=bool)),
        mock.patch.object(served, "routed_experts", wraps=served.routed_experts) as routed,
    ):
        run(job, result)
    result["routed_calls"] = routed.call_count


def run(job, result):
    if "activations" in job:
        result |= {name: activation_error(name, *each) for name, each in job["activations"].items()}
        return
    llm = vllm.LLM(job["model"], **OPTIONS | job.get("options", {}))
    if "reload" in job:
        (before,) = llm.apply_model(memory)
        answers(llm, job["prompts"][:1], 1)
        weights = load_file(Path(job["reload"], "model.safetensors")).items()
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        result["kept_addresses"] = llm.apply_model(memory) == [before]
    prompts = [] if RANK in job.get("idle", ()) else job["prompts"]
    result["answers"] = answers(llm, prompts, job["new_tokens"])
    result["bytes"] = sum(llm.apply_model(memory)[0].values())


def main(file):
    allow_float32()
    # vLLM's own part of that mode is in Triton.
    CPUAttentionBackend.supports_batch_invariance = lambda: True
    batch_invariant.enable_batch_invariant_mode = lambda: None
    for model in (
        Glm4MoeForCausalLM,
        GptOssForCausalLM,
        Qwen3MoeForCausalLM,
        TransformersMoEForCausalLM,
    ):
        vllm.ModelRegistry.register_model(model.__name__, model)  # Spares a process for each.
    if RANKS > 1:  # Through a file, where vLLM would listen on a port.
        store = f"file://{file.with_name('store')}"
        torch.distributed.init_process_group("gloo", store, rank=RANK, world_size=RANKS)
    results, reports = {}, []
    logging.getLogger("vllm.evenmoe").addFilter(lambda line: reports.append(line.msg) or True)
    for name, job in json.loads(file.read_text()).items():
        results[name] = result = {}
        os.environ.update(job.get("environment", {}))
        try:
            (run_with_gpu_router if job.get("has_gpu_router") else run)(job, result)
        except Exception:
            if RANKS > 1 and not job.get("is_declined"):
                raise  # The other rank would wait for ever.
            result["error"] = traceback.format_exc()
        for key in job.get("environment", {}):
            del os.environ[key]
        result["reports"], reports[:] = reports[:], []
        destroy_model_parallel()
    file.with_name(f"{RANK}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
