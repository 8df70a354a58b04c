"""Times a step of peft's LoRA on the experts of a random model of gpt-oss-20b's shape.

    python examples/lora_cost.py grouped_mm   # transformers and peft alone; or eager
    python examples/lora_cost.py evenmoe      # the same bf16 weights
    python examples/lora_cost.py mxfp4        # packed, as the model was released

Each needs a process of its own, since it reports that process's peak memory.
"""

import argparse
import re
import statistics
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file

import evenmoe.hf


def packed_model(config: transformers.GptOssConfig) -> transformers.PreTrainedModel:
    """Loads it from a checkpoint, so that the experts never exist in bf16."""
    with torch.device("meta"):
        state = transformers.GptOssForCausalLM(config).state_dict()
    tensors = {}
    for name, like in state.items():
        if name.endswith("_proj"):
            shape = like.shape[0], like.shape[2], like.shape[1] // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8).cpu()
            tensors[f"{name}_scales"] = torch.full(shape, 120, dtype=torch.uint8, device="cpu")
        else:
            values = torch.empty(like.shape, dtype=torch.bfloat16)
            tensors[name] = values.normal_(mean=float("norm" in name), std=0.02).cpu()
    config.quantization_config = {"quant_method": "mxfp4"}
    with tempfile.TemporaryDirectory() as folder, torch.device("cpu"):
        config.save_pretrained(folder)
        save_file(tensors, Path(folder) / "model.safetensors")
        return evenmoe.hf.from_pretrained(folder)


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experts", choices=["eager", "grouped_mm", "evenmoe", "mxfp4"])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=2880, help="H and I")
    parser.add_argument("--vocabulary", type=int, default=201088)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=5, help="after one that is not timed")
    parser.add_argument("--attention", choices=["eager", "flex_attention"], default="eager")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device = torch.device(options.device)

    torch.manual_seed(0)
    sizes = {"hidden_size": options.width, "intermediate_size": options.width}
    sizes |= {"num_hidden_layers": options.layers, "vocab_size": options.vocabulary}
    config = transformers.GptOssConfig(**sizes, num_local_experts=32, dtype="bfloat16")
    with device:
        if options.experts == "mxfp4":
            model = packed_model(config).to(device)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config)
            model.set_experts_implementation(options.experts)
    model.set_attn_implementation(options.attention)
    if options.checkpointing:
        model.gradient_checkpointing_enable()
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=16, target_modules=[], target_parameters=targets)
    model = peft.get_peft_model(model, lora).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    tokens = torch.randint(options.vocabulary, (1, options.tokens), device=device)

    reset_peak(device)
    seconds = []
    for _ in range(options.steps + 1):
        start = time.perf_counter()
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for the device.
        seconds.append(time.perf_counter() - start)
    median, peak = statistics.median(seconds[1:]), peak_bytes(device) / 1e9
    print(f"{options.experts}: {median:.3f} s a step, {peak:.2f} GB at the peak")


if __name__ == "__main__":
    main()
