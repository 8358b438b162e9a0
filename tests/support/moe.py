"""Tiny mixtures of experts, which `save_pretrained` writes under the hub's names."""

_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MOE_FAMILIES = {
    "qwen3_moe": _ROUTED | {"num_experts": 5, "norm_topk_prob": False},
    # Three ranks get two, two and none of these.
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    # A dense first layer, a shared expert, and a router that first chooses among groups.
    "glm4_moe": _ROUTED | {"n_routed_experts": 8, "n_group": 2, "first_k_dense_replace": 1},
}
ON_THE_GENERAL_PATH = {"minimax": MOE_FAMILIES["mixtral"] | {"block_size": 4}}


def tiny_moe(tiny, family="qwen3_moe", **changes):
    return tiny(family, **(MOE_FAMILIES | ON_THE_GENERAL_PATH)[family] | changes)
