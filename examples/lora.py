"""Fine-tunes a model's experts with peft's LoRA, over bf16 and over 4-bit weights.

    python examples/lora.py                             # writes lora.png
    python examples/lora.py --runs plain bf16 int4_g32  # "plain" is transformers and peft alone

A dense Llama model is first cut into experts, which every token picks. All runs start from the same
adapters, and see the same batches. The text is the Python language reference that ships in the
standard library.
"""

import argparse
import json
from pathlib import Path

import peft
import torch
import transformers
from finetune import cut_into_experts, windows
from matplotlib.figure import Figure
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor

import evenmoe


def as_layer(block: torch.nn.Module, weights: str) -> evenmoe.MoE:
    """A Mixtral's block as an MoE, which can be quantised in place."""
    gate_up, down = block.experts.gate_up_proj, block.experts.down_proj
    count, hidden, inner = down.shape
    layer = evenmoe.MoE(hidden, inner, count, block.top_k, dtype=down.dtype)
    layer.load_state_dict({"router.weight": block.gate.weight, "gate_up": gate_up, "down": down})
    return layer if weights == "bf16" else layer.quantize(weights)


def adapted_model(options: argparse.Namespace, weights: str) -> torch.nn.Module:
    dense = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model = cut_into_experts(dense, options.experts).to(options.device, torch.bfloat16)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    if weights != "plain":
        targets = ["mlp.gate_up", "mlp.down"]
        for layer in model.model.layers:
            layer.mlp = as_layer(layer.mlp, weights).to(options.device)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=options.rank, target_modules=[], target_parameters=targets)
    return peft.get_peft_model(model, config)


def fine_tune(
    model: torch.nn.Module, batches: Tensor, held_out: Tensor, rate: float, name: str
) -> dict[str, list[float]]:
    """Each step's loss, and that on the held-out text before and after."""

    def loss_on(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    @torch.no_grad()
    def evaluate() -> float:
        return torch.stack([loss_on(tokens) for tokens in held_out]).mean().item()

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    before, losses = evaluate(), []
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        task = progress.add_task(name, total=len(batches))
        for tokens in batches:
            (loss := loss_on(tokens)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            progress.update(task, advance=1, description=f"{name}, loss {losses[-1]:.3f}")
    return {"training": losses, "held_out": [before, evaluate()]}


def plot(curves: dict[str, dict[str, list[float]]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        label = "{}: held out {:.3f} to {:.3f}".format(name, *curve["held_out"])
        axes.plot(range(1, len(curve["training"]) + 1), curve["training"], label=label)
    axes.set(xlabel="Step", ylabel="Training loss", title="LoRA on the experts")
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a dense Llama")
    runs = "plain, bf16, or a format of evenmoe.quantize"
    parser.add_argument("--runs", nargs="+", default=["bf16", "nvfp4"], help=runs)
    parser.add_argument("--experts", type=int, default=6)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("lora.png"))
    parser.add_argument("--json", type=Path, help="also write the losses there")
    options = parser.parse_args()

    rows = windows(transformers.AutoTokenizer.from_pretrained(options.model))
    text = torch.stack([row["input_ids"] for row in rows]).to(options.device)
    held_out = text[-8 * options.batch :].unflatten(0, (8, -1))
    rest, seeded = text[: -8 * options.batch], torch.Generator().manual_seed(0)
    batches = rest[torch.randint(len(rest), (options.steps, options.batch), generator=seeded)]
    curves = {}
    for name in options.runs:
        model = adapted_model(options, name)
        curves[name] = fine_tune(model, batches, held_out, options.rate, name)
        print(
            "{}: the held-out loss went from {:.3f} to {:.3f}".format(
                name, *curves[name]["held_out"]
            )
        )
        del model
    plot(curves, options.plot)
    if options.json:
        options.json.write_text(json.dumps(curves))


if __name__ == "__main__":
    main()
