"""Lets SGLang run the tests' models on any CPU, with the parameters that it makes on a GPU."""

from functools import partial, partialmethod

import torch
from sglang.srt.configs import model_config
from sglang.srt.distributed.device_communicators import pynccl
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, AWQCPUConfig, fp8, mxfp4
from sglang.srt.model_executor import model_runner


def attention(query, key, value, *, attn_mask, scale, is_causal, sinks, **_):
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = scale * query.float() @ key.float().mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores.masked_fill_(~attn_mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return (scores.softmax(-1)[..., : key.shape[-2]] @ value.float()).to(query.dtype)


class WithSinks(torch_native_backend.TorchNativeAttnBackend):
    """For gpt-oss."""

    def get_cpu_graph_seq_len_fill_value(self):
        return 1  # Idle ranks pad their batches.

    def run(self, step, *arguments, sinks=None, **keywords):
        torch_native_backend.scaled_dot_product_attention = partial(attention, sinks=sinks)
        return getattr(super(), step)(*arguments, **keywords)

    forward_extend = partialmethod(run, "forward_extend")
    forward_decode = partialmethod(run, "forward_decode")


def install():
    for name in ("intel_amx", "torch_native"):  # gpt-oss accepts the first, which needs AMX.
        register_attention_backend(name)(WithSinks)
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_, **__: config
    model_config._get_and_verify_dtype = lambda *_, **__: torch.float32  # Even for gpt-oss.
    pynccl.PyNcclCommunicator = lambda **_: None  # Or it would try NCCL between CPUs.
    fp8._is_cpu = mxfp4._is_cpu = False
    QUANTIZATION_METHODS["awq"] = AWQCPUConfig  # The default has experts only where Marlin runs.
    for config in QUANTIZATION_METHODS.values():  # So that the comparison can be tight.
        config.get_supported_act_dtypes = staticmethod(lambda: [torch.float32, torch.bfloat16])
