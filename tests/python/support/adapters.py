"""peft's adapters on two models: one that runs evenmoe, and a plain one that it must equal."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.backward import assert_gradients_close

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def config(**options):
    import peft

    defaults = {"r": 3, "lora_alpha": 5, "target_modules": [], "target_parameters": BOTH}
    return peft.LoraConfig(**defaults | {"init_lora_weights": False} | options)


def adapted(model, **options):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def step(model, tokens):
    """The logits, and the gradient of all that is trained."""
    model.zero_grad()
    tokens = tokens.to(model.device)
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    gradients = {n: p.grad.cpu() for n, p in model.named_parameters() if p.requires_grad}
    return {"logits": output.logits.detach().cpu()} | gradients


def assert_same_step(model, plain, tokens):
    with no_updates(plain):
        got = step(model, tokens)
    assert any(".experts." in name for name in got)
    assert_gradients_close(got, step(plain, tokens), torch.float32)


class _Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        for each in () if op.is_view else tree_leaves(results):
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                self.shapes.add(tuple(sorted(each.shape)))
        return results


@contextmanager
def no_updates(plain):
    """Nothing of the size of the plain model's stacks of matrices is made in the block."""
    stacks = {tuple(sorted(p.shape)) for p in plain.parameters() if p.dim() == 3}
    with _Allocations() as made:
        yield
    assert stacks
    assert not stacks & made.shapes
