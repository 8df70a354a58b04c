"""Gives Llama 4's MoE blocks the experts interface that they lack, so that they can be sharded."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from evenmoe._torch import error_message
from evenmoe.hf import _interface


class Experts(nn.Module):
    """It shares the parameters of a block's own experts, which take every token in every expert."""

    has_gate = is_concatenated = is_transposed = True
    has_bias = False

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.config = SimpleNamespace(num_experts_per_tok=1, _experts_implementation="evenmoe")
        self.num_experts = own.num_experts
        self.gate_up_proj, self.down_proj, self.act_fn = own.gate_up_proj, own.down_proj, own.act_fn

    def _apply_gate(self, channels: Tensor) -> Any:
        gate, up = channels.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _interface.forward(self, hidden_states, top_k_index, top_k_weights)

    @classmethod
    def _run_block(cls, block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """A method, so that a pickle finds it by this class's public name."""
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = block.router(rows)
        ids = logits.topk(1, dim=1).indices
        weights = scores.gather(1, ids)  # They scale the expert's input.
        routed = block.experts(rows * weights, ids, torch.ones_like(weights))
        return block.shared_expert(rows) + routed, logits


def stand_ins(operation: str, model: nn.Module) -> dict[str, Experts]:
    """By the names of the modules that they would replace. The model stays as it is."""
    found = {}
    for name, module in model.named_modules():
        if type(module).__name__ == "Llama4TextExperts":
            if (top_k := _block_of(model, name).top_k) != 1:
                argument = f"num_experts_per_tok of {name}"
                raise ValueError(error_message(operation, argument, "be 1 in Llama 4", top_k))
            found[name] = Experts(module)
    return found


def install(model: nn.Module, experts: dict[str, Experts]) -> None:
    for name, module in experts.items():
        block = _block_of(model, name)
        model.set_submodule(name, module.train(block.training))
        vars(block)["forward"] = partial(Experts._run_block, block)


def _block_of(model: nn.Module, name: str) -> Any:
    """peft may have wrapped its experts."""
    return model.get_submodule(name.rpartition("experts")[0].removesuffix("."))
