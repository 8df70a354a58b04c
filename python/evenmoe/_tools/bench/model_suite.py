"""A few layers of a transformers Qwen3-MoE model: decoding, prefill and a training step."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe._tools import reference
from evenmoe._tools.bench import timing, workload
from evenmoe._tools.bench.suite import OURS, Cell, Suite, attempt, slack, with_best_peer
from evenmoe._tools.bench.workload import Shape

_LAYERS = {"cuda": 4, "cpu": 1}
# Qwen3-30B-A3B's vocabulary over its 48 layers, so that the head keeps its share of the time.
_WORDS_A_LAYER = 3168
_HEAD_WIDTH = 128
_HEADS_A_GROUP = 8
_HIDDEN_A_GROUP = 512
_DECODE_BATCHES = 1, 16
_CONTEXT = {"cuda": 512, "cpu": 16}
_ATTENTION = "unmasked"
_BUDGET = timing.Budget(0.1, 0.3)
# transformers' default is grouped_mm, which generate() on a GPU trades for batched_mm to decode.
_CONTENDERS = OURS, "hf_grouped_mm", "hf_batched_mm"


class Phase(NamedTuple):
    name: str
    tokens: int
    prepare: Callable[[Any, int], timing.Call]
    graph: bool = False


class ModelSuite(Suite):
    name = "model"

    def __len__(self) -> int:
        return len(self.rows) * len(self._phases())

    def prepare(self) -> dict[str, object]:
        import transformers

        import evenmoe.hf  # noqa: F401

        return super().prepare() | {
            "transformers": transformers.__version__,
            "layers": _LAYERS[self.device.type],
            "context": _CONTEXT[self.device.type],
        }

    def cells_of(self, row: Shape) -> Iterator[Cell]:
        torch.manual_seed(0)
        model = _random_model(row, self.dtype, self.device)
        return (self._cell(model, row, phase) for phase in self._phases())

    def _phases(self) -> list[Phase]:
        phases = [Phase("decode", batch, _decode) for batch in _DECODE_BATCHES]
        phases += [Phase("prefill", tokens, _prefill) for tokens in self.tokens]
        phases += [Phase("training", tokens, _train) for tokens in self.tokens]
        if self.device.type == "cuda":
            phases += [Phase("decode, graph", batch, _decode, True) for batch in _DECODE_BATCHES]
        return phases

    def _cell(self, model: Any, shape: Shape, phase: Phase) -> Cell:
        model.set_experts_implementation(OURS)
        model.train(phase.prepare is _train)
        call = phase.prepare(model, phase.tokens)
        time = timing.measure if phase.graph else timing.eager

        def measure(name: str) -> tuple[bool, float, str]:
            if name == "hf_batched_mm" and phase.prepare is not _decode:
                raise NotImplementedError("it is used for decoding only")
            model.set_experts_implementation(name.removeprefix("hf_"))
            error = _first_layers_deviation(model, call)
            seconds, (output,) = time([call], self.device, self.budget or _BUDGET)
            if not output.isfinite().all():
                return False, seconds, "not finite"
            correct = error.within(reference.TOLERANCE[self.dtype], slack(name))
            return correct, seconds, f"error {error}"

        results = {name: attempt(measure, name) for name in _CONTENDERS}
        rates = {name: phase.tokens / us * 1e6 for name, r in results.items() if (us := r.valid_us)}
        group, label = f"{shape.name} {phase.name}", f"T={phase.tokens}"
        listed = ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items())
        details = shape._asdict() | {"tokens": phase.tokens, "tokens_per_second": rates}
        note = f"{group} {label}, tokens a second: {listed}"
        return Cell(group, label, None, with_best_peer(results), details, note=note)


def _random_model(shape: Shape, dtype: torch.dtype, device: torch.device) -> Any:
    from transformers import AttentionInterface, AutoModelForCausalLM, Qwen3MoeConfig

    # Nothing is padded, so no mask is needed. Under its usual name, transformers would build one
    # while a graph is captured, and so take another attention kernel than in the warm-up.
    AttentionInterface.register(_ATTENTION, AttentionInterface()["sdpa"])
    layers, groups = _LAYERS[device.type], max(1, shape.hidden // _HIDDEN_A_GROUP)
    config = Qwen3MoeConfig(
        vocab_size=layers * _WORDS_A_LAYER,
        num_hidden_layers=layers,
        hidden_size=shape.hidden,
        moe_intermediate_size=shape.inner,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        norm_topk_prob=True,
        head_dim=_HEAD_WIDTH,
        num_attention_heads=groups * _HEADS_A_GROUP,
        num_key_value_heads=groups,
    )
    with device:
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=_ATTENTION
        )
    # With the usual small embeddings, attention makes all tokens alike, and so their routing.
    model.get_input_embeddings().weight.detach().normal_()
    return model


def _words(model: Any, *sizes: int) -> Tensor:
    return torch.randint(model.config.vocab_size, sizes, device=model.device)


def _decode(model: Any, batch: int) -> timing.Call:
    prompts, words = _words(model, batch, _CONTEXT[model.device.type]), _words(model, batch, 1)
    prefilled = model(prompts, use_cache=True, logits_to_keep=1).past_key_values

    def step() -> Tensor:
        # A step replaces the layers' tensors, so a shallow copy keeps the context as it is.
        cache = copy.copy(prefilled)
        cache.layers = [copy.copy(layer) for layer in prefilled.layers]
        logits: Tensor = model(words, past_key_values=cache, use_cache=True).logits
        return logits

    return step


def _prefill(model: Any, tokens: int) -> timing.Call:
    words = _words(model, 1, tokens)
    return lambda: model(words, use_cache=True, logits_to_keep=1).logits


def _train(model: Any, tokens: int) -> timing.Call:
    words, targets = _words(model, 2, 1, tokens)
    parameters = list(model.parameters())

    def step() -> Tensor:
        with torch.enable_grad():
            loss = model(words, labels=targets, shift_labels=targets, use_cache=False).loss
        return torch.autograd.grad(loss, parameters)[0]  # The embedding's, which comes last.

    return step


def _first_layers_deviation(model: Any, call: timing.Call) -> reference.Deviation:
    """Of its experts, from float64. Logits cannot be compared: a last bit can change a pick."""
    module = model.model.layers[0].mlp.experts
    seen: list[Tensor] = []
    with module.register_forward_hook(lambda _, inputs, y: seen.extend((*inputs, y))):
        call()
    sample = workload.sample(len(seen[0]), model.device)
    x, ids, weights, y = (tensor.detach()[sample] for tensor in seen)
    expected = reference.experts(x, ids, weights, module.gate_up_proj, module.down_proj)
    return reference.deviation(y, expected)
