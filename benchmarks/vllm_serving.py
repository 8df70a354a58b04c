"""Times vLLM with its own MoE kernels and with evenmoe's on one GPU, and prints a Markdown table.

    python benchmarks/vllm_serving.py                        # all three models
    python benchmarks/vllm_serving.py gpt-oss-20b --profile  # also lists the busiest kernels

The weights are vLLM's dummy ones, so nothing is downloaded. Where both engines fit in memory they
start together and take turns. Each figure is the median of the rounds.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

QWEN = {
    **{"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936},
    **{"num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768},
    **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8 |= {"modules_to_not_convert": [f"model.layers.{index}.mlp.gate" for index in range(48)]}
GPT_OSS = {
    **{"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_hidden_layers": 24},
    **{"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
}
# Each one's config, and its weights in GB.
MODELS: dict[str, tuple[dict[str, Any], int]] = {
    "Qwen3-30B-A3B": (QWEN, 61),
    "Qwen3-30B-A3B-FP8": (QWEN | {"quantization_config": FP8}, 31),
    "gpt-oss-20b": (GPT_OSS, 15),
}
SEQUENCES, PROMPT, STEPS = (1, 16, 256), 64, 64  # For decoding.
BATCH, LONG_PROMPT = 8192, 1024  # For prefill, which is of two batches.
CACHE_BYTES, OTHER_BYTES = 3.8e9, 3e9


@torch.no_grad()
def spread_routing(model: torch.nn.Module) -> None:
    """Dummy weights are so small that all tokens would pick the same experts."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.fill_(1)
        elif name.endswith(("embed_tokens.weight", "embedding.weight")):
            parameter.normal_()
        elif name.endswith(("gate.weight", "router.weight")):
            parameter.normal_(std=parameter.shape[1] ** -0.5)
        elif name.endswith("scale_inv"):
            parameter.fill_(1e-5)


def kernels_of(model: torch.nn.Module) -> str:
    method = next(each for name, each in model.named_modules() if name.endswith("routed_experts"))
    kernel = getattr(method.quant_method, "moe_kernel", None)
    return "evenmoe" if kernel is None else type(kernel.fused_experts).__name__


class Engine:
    def __init__(self, config: dict[str, Any]) -> None:
        import vllm

        self._folder = tempfile.TemporaryDirectory()
        Path(self._folder.name, "config.json").write_text(json.dumps(config))
        self._llm = vllm.LLM(
            self._folder.name,
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            max_model_len=2 * LONG_PROMPT,
            max_num_seqs=max(SEQUENCES),
            max_num_batched_tokens=BATCH,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=int(CACHE_BYTES),
            gpu_memory_utilization=0.05,  # Only checked, as the cache's size is given.
            kernel_config={"enable_jit_warmup": False},  # The first round does that.
            compilation_config={
                "decode_cudagraph_capture_request_sizes": list(SEQUENCES),
                "prefill_cudagraph_capture_token_sizes": [PROMPT],
            },
        )
        self._llm.apply_model(spread_routing)
        self.kernels: str = self._llm.apply_model(kernels_of)[0]

    def seconds(self, sequences: int, prompt: int, new_tokens: int) -> float:
        import vllm

        ids = torch.randint(10**5, (sequences, prompt), generator=torch.manual_seed(0))
        prompts = [{"prompt_token_ids": each} for each in ids.tolist()]
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        start = time.perf_counter()
        self._llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start

    def rates(self) -> dict[str, float]:
        """Tokens a second. Decoding's are those that a longer answer adds."""
        rates = {}
        for count in SEQUENCES:
            short, long = (self.seconds(count, PROMPT, 4 + steps) for steps in (0, STEPS))
            rates[f"decode, {count}"] = count * STEPS / (long - short)
        count = 2 * BATCH // LONG_PROMPT
        return rates | {"prefill": 2 * BATCH / self.seconds(count, LONG_PROMPT, 1)}

    def profile(self) -> str:
        lines = []
        for case in ((1, 1, 32), (BATCH // LONG_PROMPT, LONG_PROMPT, 1)):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                self.seconds(*case)
            events = sorted(trace.key_averages(), key=lambda each: -each.device_time_total)
            lines.append("{} sequences, {} tokens in, {} out".format(*case))
            lines += [
                f"{e.device_time_total:9.0f} us {e.count:6} x {e.key[:90]}" for e in events[:20]
            ]
        return "\n".join(lines)


def serve(config: dict[str, Any], switch: str, parent: Connection) -> None:
    os.environ |= {"EVENMOE_VLLM": switch, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    engine = Engine(config)
    engine.rates()  # Compiles what start-up has not.
    parent.send(engine.kernels)
    while True:
        parent.send(getattr(engine, parent.recv())())


def measure(
    config: dict[str, Any], switches: Sequence[str], arguments: argparse.Namespace
) -> list[tuple[str, list[dict[str, float]]]]:
    """For each engine, its kernels and its rounds."""
    context, engines, processes = multiprocessing.get_context("spawn"), [], []
    for switch in switches:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(config, switch, theirs)))
        processes[-1].start()
        theirs.close()
        engines.append(ours)

    def ask(engine: Connection, request: str) -> Any:
        engine.send(request)
        return engine.recv()

    try:
        kernels = [engine.recv() for engine in engines]
        rounds = [[ask(engine, "rates") for engine in engines] for _ in range(arguments.rounds)]
        for name, engine in zip(kernels, engines, strict=True):
            if arguments.profile:
                print(name, ask(engine, "profile"), sep="\n", flush=True)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return list(zip(kernels, map(list, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    gpu = torch.cuda.get_device_properties(0)
    print(f"| Tokens a second on {gpu.name} | vLLM's kernels | vLLM | evenmoe | Ratio | Spread |")
    print("|---|---|--:|--:|--:|--:|", flush=True)
    for name in arguments.models or MODELS:
        config, gigabytes = MODELS[name]
        layers = arguments.layers or config["num_hidden_layers"]
        size = 1e9 * gigabytes * layers / config["num_hidden_layers"] + CACHE_BYTES + OTHER_BYTES
        config = config | {"num_hidden_layers": layers}
        groups = ["01"] if 2 * size < gpu.total_memory else ["0", "1"]
        (kernels, theirs), (_, ours) = (e for g in groups for e in measure(config, g, arguments))
        for case in ours[0]:
            rates = [[each[case] for each in rounds] for rounds in (theirs, ours)]
            before, after = map(statistics.median, rates)
            spread = max(max(each) / min(each) - 1 for each in rates)
            figures = f"{before:,.0f} | {after:,.0f} | {after / before:.2f} | {spread:.1%}"
            print(f"| {name}, {case} | {kernels} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
