"""Tiny random transformers models of each family."""

import pytest
import torch

COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    "granitemoe": {"num_local_experts": 4},
    "granitemoeshared": {"num_local_experts": 4, "shared_intermediate_size": 48},
    "deepseek_v3": {
        "n_routed_experts": 16,
        "moe_intermediate_size": 24,
        "num_experts_per_tok": 4,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}

each_family = pytest.mark.parametrize("family", FAMILIES)


def tiny_model(family, **overrides):
    """In fp32, with weights large enough that the experts matter to the logits."""
    import transformers  # Slow, and most tests do without.

    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="eager", attn_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if "bias" in name or tensor.dim() > 1:
            tensor.normal_(std=0.15)
        if family == "gpt_oss" and name.endswith("gate_up_proj_bias"):
            tensor[:, :6] += 7  # Reaches the clamps.
    return model.eval().requires_grad_(False)


def moe_block(model, layer=1):
    decoder = model.model.layers[layer]
    return getattr(decoder, "block_sparse_moe", None) or decoder.mlp


def block_output(model, x, layer=1):
    y = moe_block(model, layer)(x)
    y = y[0] if isinstance(y, tuple) else y
    shared = getattr(model.model.layers[layer], "shared_mlp", None)
    return y if shared is None else y + shared(x)


def rms(tensor):
    return torch.linalg.vector_norm(tensor.double()).item() / tensor.numel() ** 0.5
