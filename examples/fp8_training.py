"""Trains one small MoE in bf16 and in fp8, from several seeds, and compares the losses.

    python examples/fp8_training.py    # writes fp8_training.png

The two runs of a seed start from the same fp32 weights, and see the same batches. The text is the
Python language reference that ships in the standard library, and a token is a byte.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import torch
import transformers
from finetune import language_reference
from matplotlib.figure import Figure
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn

import evenmoe

WINDOW, HELD_OUT_EVERY = 64, 20
PRECISIONS = {"bf16": None, "fp8": "fp8"}
Run = dict[str, list[float]]


def new_model(options: argparse.Namespace, precision: str | None) -> nn.Module:
    """A Llama whose MLPs are MoE layers."""
    width = options.width
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=1,
        num_hidden_layers=options.layers,
        num_attention_heads=width // 32,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp = evenmoe.MoE(width, width, num_experts=8, top_k=2, precision=precision)
    return model.to(options.device)


def windows() -> tuple[Tensor, Tensor]:
    """For training, and held out."""
    text = torch.tensor(list(language_reference().encode()))
    rows = text.unfold(0, WINDOW, WINDOW)
    is_held_out = torch.arange(len(rows)) % HELD_OUT_EVERY == 0
    return rows[~is_held_out], rows[is_held_out]


def train(options: argparse.Namespace, name: str, seed: int, progress: Progress) -> Run:
    """Each step's loss, and that on the held-out text at the end."""
    torch.manual_seed(seed)
    model, (text, held_out) = new_model(options, PRECISIONS[name]), windows()
    optimizer = torch.optim.AdamW(model.parameters(), options.rate, weight_decay=0.1)
    warm_up = options.steps // 20
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, warm_up, options.steps)

    def loss_on(tokens: Tensor) -> Tensor:
        tokens = tokens.to(options.device)
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return model(tokens, labels=tokens).loss

    losses, task = [], progress.add_task(name, total=options.steps)
    for rows in torch.randint(len(text), (options.steps, options.batch)):
        (loss := loss_on(text[rows])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        progress.update(task, advance=1, description=f"{name}, seed {seed}, loss {losses[-1]:.3f}")
    with torch.no_grad():
        return {"training": losses, "held_out": [loss_on(held_out).item()]}


def plot(runs: dict[str, list[Run]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for color, (name, by_seed) in enumerate(runs.items()):
        label = f"{name}: held out {fmean(run['held_out'][0] for run in by_seed):.3f}"
        for seed, run in enumerate(by_seed):
            losses = torch.tensor(run["training"])
            span = -(-len(losses) // 50)
            means = losses.unfold(0, span, span).mean(1)
            steps = span * torch.arange(1, len(means) + 1)
            axes.plot(steps, means, f"C{color}", alpha=0.7, label=None if seed else label)
    axes.set(xlabel="Step", ylabel="Training loss", title="A line for each seed")
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--width", type=int, default=128, help="H and I; a multiple of 32")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("fp8_training.png"))
    parser.add_argument("--json", type=Path, help="also write the losses there")
    options = parser.parse_args()

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        runs = {
            name: [train(options, name, seed, progress) for seed in range(options.seeds)]
            for name in PRECISIONS
        }
    for name, by_seed in runs.items():
        losses = [run["held_out"][0] for run in by_seed]
        listed = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"{name}: the held-out loss is {fmean(losses):.4f}; by seed, {listed}")
    plot(runs, options.plot)
    if options.json:
        options.json.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
