"""Checks evenmoe inside a trained transformers MoE on real text; exits with 1 on a mismatch.

    python benchmarks/trained_model.py --model FOLDER_OR_HUB_ID
    python benchmarks/trained_model.py --save FOLDER     # trains a small byte-level model first

The text is the Python language reference that ships in the standard library.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import evenmoe
import evenmoe.hf
from evenmoe._tools import reference
from evenmoe._tools.cli.options import add_device
from evenmoe._torch import devices
from evenmoe.hf import _interface

WINDOW = 128
BYTE_VOCABULARY = 256
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 4, 48, 64
FP32_PERPLEXITY_GAP = 1e-5
# Two bf16 runs differ by chance, so ours may exceed transformers' own gap by this factor.
NOISE_MARGIN = 2.0


@dataclass
class Codec:
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


BYTES = Codec(lambda text: list(text.encode()), lambda ids: bytes(ids).decode(errors="replace"))


def split_text() -> tuple[str, str]:
    """Training and held-out text. Topics repeat each other, so paragraphs are deduplicated."""
    paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    prose = [
        part for part in dict.fromkeys(paragraphs) if sum(map(str.isalpha, part)) > len(part) / 2
    ]
    training = [part for index, part in enumerate(prose) if index % 10]
    return "\n".join(training), "\n".join(prose[::10])


def train(text: str, steps: int, device: torch.device) -> Any:
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(
        vocab_size=BYTE_VOCABULARY,
        hidden_size=128,
        intermediate_size=72,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=8,
        num_experts_per_tok=2,
        max_position_embeddings=WINDOW,
        attention_multiplier=32**-0.5,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=0,
    )
    model = transformers.GraniteMoeForCausalLM(config).to(device)
    model.set_experts_implementation("eager")
    data = torch.tensor(BYTES.encode(text), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 4e-3, total_steps=steps, pct_start=0.1
    )
    for step in range(steps):
        starts = torch.randint(len(data) - WINDOW, (12, 1))
        batch = data[(starts + torch.arange(WINDOW)).to(device)]
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step == steps - 1:
            print(f"step {step:5}  loss {loss.item():.3f}", flush=True)
    return model.eval()


def load(source: str, device: torch.device) -> tuple[Any, Codec]:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if model.config.vocab_size == BYTE_VOCABULARY:
        return model.to(device).eval(), BYTES
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return model.to(device).eval(), Codec(tokenizer.encode, tokenizer.decode)


def report(passed: bool, text: str) -> bool:
    print(f"{'ok      ' if passed else 'MISMATCH'}  {text}", flush=True)
    return passed


def token_losses(model: Any, implementation: str, windows: Tensor) -> Tensor:
    model.set_experts_implementation(implementation)
    losses = [
        torch.nn.functional.cross_entropy(
            model(batch).logits[:, :-1].float().mT, batch[:, 1:], reduction="none"
        )
        for batch in windows.split(8)
    ]
    return torch.cat(losses).flatten().double()


def compare_perplexity(model: Any, half: Any, windows: Tensor) -> bool:
    def perplexity(losses: Tensor) -> float:
        return math.exp(losses.mean().item())

    def spread(first: Tensor, second: Tensor) -> float:
        return (first - second).square().mean().sqrt().item()

    exact, ours = (token_losses(model, name, windows) for name in ("eager", "evenmoe"))
    fp32 = report(
        abs(perplexity(ours) / perplexity(exact) - 1) <= FP32_PERPLEXITY_GAP,
        f"fp32 perplexity on {len(exact)} tokens: eager {perplexity(exact):.6f},"
        f" evenmoe {perplexity(ours):.6f}",
    )

    eager, grouped, ours = (
        token_losses(half, name, windows) for name in ("eager", "grouped_mm", "evenmoe")
    )
    # On some devices transformers' two agree to the bit; their gap to fp32 is bf16 noise too.
    others = (grouped, exact)
    noise = max(spread(eager, other) for other in others)
    gap = max(abs((eager - other).mean().item()) for other in others)
    allowed = max(NOISE_MARGIN * gap, 3 * noise / math.sqrt(len(eager)))
    bf16 = report(
        abs((ours - eager).mean().item()) <= allowed
        and spread(ours, eager) <= NOISE_MARGIN * noise,
        f"bf16 perplexity: eager {perplexity(eager):.4f}, grouped_mm {perplexity(grouped):.4f},"
        f" evenmoe {perplexity(ours):.4f}; rms gap to eager in a token's loss: grouped_mm"
        f" {spread(grouped, eager):.4f}, fp32 {spread(exact, eager):.4f},"
        f" evenmoe {spread(ours, eager):.4f}",
    )
    return fp32 and bf16


def compare_greedy_text(model: Any, codec: Codec, windows: Tensor) -> bool:
    prompts = windows[:PROMPTS, :PROMPT_TOKENS]
    texts = []
    for implementation in ("eager", "evenmoe"):
        model.set_experts_implementation(implementation)
        mask = torch.ones_like(prompts)
        texts.append(
            model.generate(prompts, attention_mask=mask, do_sample=False, max_new_tokens=NEW_TOKENS)
        )
    sample = codec.decode(texts[1][0].tolist())
    return report(torch.equal(*texts), f"fp32 greedy text, {len(prompts)} prompts: {sample!r}")


def compare_layer(model: Any, windows: Tensor) -> bool:
    """The last MoE layer, on the activations and routing that the text gives it."""
    module = [module for module in model.modules() if hasattr(module, "_apply_gate")][-1]
    calls: list[Any] = []
    with module.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        model(windows[:32])
    tensors = (*calls[0], *_interface.matrices(module))
    gate_up_bias, down_bias = _interface.biases(module)
    options: dict[str, Any] = {
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
        "activation": evenmoe.hf.fused_activation(module),
    }
    expected = reference.experts(*tensors, **options)
    rows = tensors[1].flatten().bincount(minlength=module.num_experts)
    dtype = tensors[0].dtype
    print(f"{dtype}: {len(expected)} tokens, {int(rows.min())} to {int(rows.max())} rows an expert")
    results = []
    for kernel in ("auto", *devices.info(windows.device).kernels):
        try:
            y = evenmoe.experts(*tensors, **options, kernel=kernel)
        except evenmoe.InapplicableError:
            continue
        deviation = reference.deviation(y, expected)
        results.append(
            report(deviation.within(reference.TOLERANCE[dtype]), f"{kernel}: {deviation}")
        )
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", help="a folder or hub id (default: train a small model)")
    parser.add_argument("--steps", type=int, default=1200, help="training steps")
    parser.add_argument("--save", metavar="FOLDER", help="where to keep the trained model")
    parser.add_argument(
        "--windows", type=int, default=128, help=f"runs of {WINDOW} held-out tokens"
    )
    add_device(parser)
    arguments = parser.parse_args()

    training, held_out = split_text()
    if arguments.model:
        model, codec = load(arguments.model, arguments.device)
    else:
        model, codec = train(training, arguments.steps, arguments.device), BYTES
        if arguments.save:
            model.save_pretrained(arguments.save)

    tokens = torch.tensor(codec.encode(held_out), device=arguments.device)
    windows = tokens.unfold(0, WINDOW, WINDOW)[: arguments.windows]
    half = copy.deepcopy(model).bfloat16()
    print(f"{model.config.model_type} on {devices.info(arguments.device).name}")
    with torch.no_grad():
        results = [
            compare_perplexity(model, half, windows),
            compare_greedy_text(model, codec, windows),
            compare_layer(model, windows),
            compare_layer(half, windows),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
