"""The names under which checkpoints keep an MoE layer's tensors."""

from evenmoe._ops.activation import Activation

# A language model by itself, inside a model of several parts, or saved without its head.
STEMS = (
    "model.layers.",
    "language_model.model.layers.",
    "language_model.model.blocks.",  # As transformers saves Kimi K2.5.
    "model.language_model.layers.",
    "language_model.layers.",
    "backbone.layers.",
    "language_model.backbone.layers.",
    "layers.",
)
# Gemma 4 has no block, so its router stands for one.
BLOCKS = ("mlp.", "block_sparse_moe.", "mixer.", "feed_forward.", "ffn.", "moe.", "router.")
# Where each of MoE's tensors may be, relative to the layer's MoE block ("^": to the layer). An
# alternative is one tensor, or several that are concatenated; "{e}" is repeated for each expert.
PLACES = {
    "router.weight": [["gate.weight"], ["router.weight"], ["router.layer.weight"], ["proj.weight"]],
    "router.bias": [["router.bias"]],
    "score_bias": [
        ["gate.e_score_correction_bias"],
        ["e_score_correction_bias"],
        ["gate.bias"],
        ["gate.expert_bias"],
        ["router_bias"],
    ],
    "hash_table": [["gate.tid2eid"]],
    "expert_scale": [["per_expert_scale"]],
    "router_norm.weight": [["scale"]],
    "input_norm.weight": [["^pre_feedforward_layernorm_2.weight"]],
    "gate_up": [
        ["experts.{e}.gate_proj.weight", "experts.{e}.up_proj.weight"],
        ["experts.{e}.w1.weight", "experts.{e}.w3.weight"],
        ["experts.gate_up_proj"],
        ["input_linear.weight"],
        ["^moe.gate_proj.weight", "^moe.up_proj.weight"],
        ["^experts.gate_up_proj"],
        ["^experts.{e}.gate_proj.weight", "^experts.{e}.up_proj.weight"],
    ],
    "down": [
        ["experts.{e}.down_proj.weight"],
        ["experts.{e}.w2.weight"],
        ["experts.down_proj"],
        ["output_linear.weight"],
        ["^moe.down_proj.weight"],
        ["^experts.down_proj"],
        ["^experts.{e}.down_proj.weight"],
    ],
    "gate_up_bias": [["experts.gate_up_proj_bias"]],
    "down_bias": [["experts.down_proj_bias"]],
    "shared_gate_up": [
        ["shared_experts.gate_proj.weight", "shared_experts.up_proj.weight"],
        ["shared_expert.gate_proj.weight", "shared_expert.up_proj.weight"],
        ["shared_experts.gate_up_proj.weight"],
        ["shared_experts.w1.weight", "shared_experts.w3.weight"],
        ["^shared_mlp.input_linear.weight"],
        ["^share_expert.gate_proj.weight", "^share_expert.up_proj.weight"],
    ],
    "shared_down": [
        ["shared_experts.down_proj.weight"],
        ["shared_expert.down_proj.weight"],
        ["shared_experts.w2.weight"],
        ["^shared_mlp.output_linear.weight"],
        ["^share_expert.down_proj.weight"],
    ],
    "shared_gate.weight": [["shared_expert_gate.weight"]],
    "to_latent.weight": [["fc1_latent_proj.weight"], ["routed_expert_down_proj.weight"]],
    "latent_norm.weight": [["routed_expert_norm.weight"]],
    "from_latent.weight": [["fc2_latent_proj.weight"], ["routed_expert_up_proj.weight"]],
}


def places_for(activation: Activation) -> dict[str, list[list[str]]]:
    """Only those that hold the gate and the up as this activation reads them."""
    if not activation.gated:
        return PLACES | {
            "gate_up": [["experts.{e}.up_proj.weight"], ["experts.up_proj"]],
            "shared_gate_up": [["shared_experts.up_proj.weight"]],
        }
    return PLACES | {"gate_up": [["experts.gate_up_proj"]]} if activation.interleaved else PLACES
