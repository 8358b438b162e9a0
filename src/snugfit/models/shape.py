"""Measuring a model's skeleton for the planner."""

from typing import Any

import torch
from torch import nn

from snugfit.models.backbone import Backbone, block_matrices
from snugfit.models.layers.attention import attention_sizes
from snugfit.models.linear import LoRALinear
from snugfit.models.rope import most_positions
from snugfit.planner.job import ModelShape

# Tensors that an activation keeps besides its input. Some are written out as a formula, and
# ReLU keeps its output instead.
_KEPT = {"NewGELUActivation": 3, "FastGELUActivation": 7, "QuickGELUActivation": 1, "ReLU": -1}
# Families, by how their model types start, whose released weights are known to give infinities.
_OVERFLOW_FP16 = (
    *("gemma2", "gemma3", "gemma4", "vaultgemma", "glm"),  # the first GLM-4 is plain "glm"
    *("gpt_oss", "qwen3_5", "qwen3_moe"),
)


def measure_shape(config: Any) -> ModelShape:
    backbone = Backbone(config, torch.bfloat16)
    block = max(backbone.blocks, key=lambda block: sum(map(torch.numel, block_matrices(block))))
    heads, kv_heads, head_dim = attention_sizes(config)
    hidden = config.hidden_size
    linears = [
        (m.out_features, m.in_features) for m in block.modules() if isinstance(m, LoRALinear)
    ]
    experts = [matrix for matrix in block_matrices(block) if matrix.ndim > 2]
    if experts:
        routed = getattr(config, "num_experts_per_tok", 1)
        opening = routed * sum(sum(matrix.shape[1:]) for matrix in experts)
        mlp_width = routed * hidden
    else:
        attention_outputs = (heads + 2 * kv_heads) * head_dim + hidden
        opening = sum(outputs for outputs, _ in linears) - attention_outputs - hidden
        mlp_width = linears[-1][1]

    large = backbone.large_matrices()
    rope = str(getattr(config, "rope_parameters", ""))
    gated = opening > mlp_width
    return ModelShape(
        layers=len(backbone.blocks),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=backbone.language_head.weight.shape[0],
        head_width=backbone.head_width,
        positions=most_positions(config),
        tied=backbone.is_tied,
        linears=tuple(linears),
        block_weights=sum(map(torch.numel, block_matrices(block))),
        small_weights=sum(p.numel() for p in backbone.parameters() if p not in large),
        mlp_opening_width=opening,
        mlp_width=mlp_width,
        norm_width=_norm_width(block, heads, kv_heads, head_dim),
        activation_temporaries=gated + sum(_KEPT.get(type(m).__name__, 0) for m in block.modules()),
        fused_norms=any(type(module) is nn.LayerNorm for module in block.modules()),
        softcap=getattr(config, "attn_logit_softcapping", None) is not None,
        static=not experts and "'dynamic'" not in rope and "'longrope'" not in rope,
        separate_mlp=hasattr(block, "mlp") and not experts,
        plain_gate=all(
            getattr(layer.feed_forward, "activation", None) for layer in backbone.layers
        ),
        overflows_fp16=config.model_type.startswith(_OVERFLOW_FP16),
    )


def _norm_width(block: nn.Module, heads: int, kv_heads: int, head_dim: int) -> int:
    """A norm of the queries or keys is as wide as one head, and runs on each."""
    width = 0
    for name, weight in block.named_parameters():
        if weight.ndim == 1 and name.endswith("weight"):
            per_head = {"q_norm": heads, "k_norm": kv_heads}.get(name.split(".")[-2], 1)
            width += len(weight) * (per_head if len(weight) == head_dim else 1)
    return width
