"""Tiny Qwen3.5 models: a gated delta net layer, and one of gated attention."""

import torch

from support.multimodal import add_tensors, write_whole_model
from support.tiny import tiny_config

_SHARED = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TEXT_MODELS = {
    "dense": {"family": "qwen3_5_text", **_SHARED},
    "experts": {"family": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32}
    | _SHARED
    | _EXPERTS,
}
"""As `write_model` takes them."""


def write_qwen3_5(folder, kind="dense", **changes):
    """In the hub's form. Its states decay slowly, so that a wrong one would show."""
    config = tiny_config(**TEXT_MODELS[kind] | changes)
    write_whole_model(folder, config.model_type.removesuffix("_text"), config)
    rates = torch.linspace(-5, -1, config.linear_num_value_heads)
    add_tensors(folder, {"model.language_model.layers.0.linear_attn.A_log": rates})
    return str(folder)
