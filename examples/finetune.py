"""Fine-tunes a released model with transformers' Trainer, with its experts split over the ranks.

    torchrun --standalone --nproc-per-node 4 examples/finetune.py --output run
    torchrun --standalone --nproc-per-node 4 examples/finetune.py --resume run/checkpoint-10
    python examples/finetune.py --plain    # transformers alone, on one process

A dense Llama model, as the default is, is first cut into experts. The ranks split one global batch,
so the loss is the same on any number of them. The text is the Python language reference that ships
in the standard library.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor

import evenmoe.hf

BATCH, WINDOW, EXPERTS = 8, 64, 4


def cut_into_experts(dense: transformers.LlamaForCausalLM, count: int) -> torch.nn.Module:
    """The same function as a Mixtral, whose tokens pick every expert with equal weights."""
    settings = dense.config.to_dict()
    settings.pop("model_type")
    settings["intermediate_size"] //= count
    config = transformers.MixtralConfig(
        **settings | {"num_local_experts": count, "num_experts_per_tok": count}
    )
    state = {name: tensor for name, tensor in dense.state_dict().items() if ".mlp." not in name}
    for index, layer in enumerate(dense.model.layers):
        mlp, prefix = layer.mlp, f"model.layers.{index}.mlp."
        gate, up = (each.weight.unflatten(0, (count, -1)) for each in (mlp.gate_proj, mlp.up_proj))
        down = mlp.down_proj.weight.unflatten(1, (count, -1)).transpose(0, 1)
        state[prefix + "experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
        state[prefix + "experts.down_proj"] = count * down
        state[prefix + "gate.weight"] = torch.zeros(count, config.hidden_size)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.load_state_dict(state)
    return model


def language_reference() -> str:
    """Without its repeated paragraphs."""
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    return " ".join(" ".join(paragraphs).split())


def windows(tokenizer: transformers.PreTrainedTokenizerBase) -> list[dict[str, Tensor]]:
    tokens = torch.tensor(tokenizer(language_reference(), verbose=False).input_ids)
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, WINDOW, WINDOW)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--output", default="evenmoe-finetuned")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--resume", help="a checkpoint that an earlier run has left")
    parser.add_argument("--plain", action="store_true", help="eager experts, on one process")
    options = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if BATCH % ranks or options.plain == (ranks > 1):
        parser.error(f"expected --plain, or torchrun with a divisor of {BATCH} ranks, got {ranks}")

    arguments = transformers.TrainingArguments(  # This joins the ranks.
        options.output,
        per_device_train_batch_size=BATCH // ranks,
        max_steps=options.steps,
        save_steps=max(options.steps // 2, 1),
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if isinstance(model, transformers.LlamaForCausalLM):
        model = cut_into_experts(model, EXPERTS)
    if not options.plain:
        evenmoe.hf.parallelize(model)
    data = windows(transformers.AutoTokenizer.from_pretrained(options.model))
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
