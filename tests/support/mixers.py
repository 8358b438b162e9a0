"""Tiny models of the families whose attention is not the plain one."""

import torch

from support.multimodal import add_tensors, stored_tensors, write_whole_model
from support.tiny import tiny_config, write_model

_GEMMA_4 = {
    "family": "gemma4_text",
    "sliding_window": 5,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 50,
    "final_logit_softcapping": 3.0,
}
_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
MIXERS = {
    "gemma-4 with borrowed keys": {
        **_GEMMA_4,
        "num_hidden_layers": 4,
        "layer_types": _SLIDING_THEN_FULL * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
        "use_double_wide_mlp": True,
    },
    "gemma-4 with experts": {
        **_GEMMA_4,
        "layer_types": _SLIDING_THEN_FULL,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gpt-oss": {
        "family": "gpt_oss",
        "sliding_window": 5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "max_position_embeddings": 131072,
    },
    "deepseek-v3": {
        **_LATENT,
        "family": "deepseek_v3",
        "q_lora_rank": None,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "glm-4.7-flash": {
        **_LATENT,
        "family": "glm4_moe_lite",
        "q_lora_rank": 32,
        "qk_nope_head_dim": 8,
        "v_head_dim": 24,
    },
}


def write_family(folder, name, **changes):
    """As the hub has them. Gemma-4 is multimodal, stores a scale for each layer's output, and
    scales its scores in the keys' norm."""
    settings = MIXERS[name] | changes
    if not name.startswith("gemma-4"):
        return write_model(folder, **settings)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}
    write_whole_model(folder, "gemma4", tiny_config(**settings), vision_config=tower)
    stored = stored_tensors(folder)
    scales = {name: torch.tensor([0.7]) for name in stored if name.endswith("layer_scalar")}
    norms = {name: weight / 4 for name, weight in stored.items() if ".k_norm." in name}
    add_tensors(folder, scales | norms)
    return str(folder)
