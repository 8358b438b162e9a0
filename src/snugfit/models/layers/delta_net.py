"""Gated delta net, Qwen3.5's recurrent mixer. It keeps one state a sequence, however long.

The stock module reads a pack as one sequence, so it is always swapped for ours.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from snugfit.kernels import KernelPlan, delta_rule_ops
from snugfit.kernels.attention import PAGE_TOKENS
from snugfit.kernels.delta_rule import DeltaSizes
from snugfit.models.attention import AttentionMetadata
from snugfit.models.layers import GroupSize, Mixer, TensorParallel
from snugfit.models.linear import LoRALinear

# FSDP2 cuts in_proj_qkv between queries and values, and not between heads, so ranks gather it.
_PARALLEL = ("in_proj_z", "in_proj_b", "in_proj_a", "linear_attn.out_proj")
_PARTS = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "conv1d", "norm", "out_proj"}
_WIDEST_GROUP = 128


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    recurrent = True
    sizes: DeltaSizes

    @classmethod
    def describe(cls, block: Any, config: Any) -> Self | None:
        stock: Any = getattr(block, "linear_attn", None)
        if stock is None or dict(stock.named_children()).keys() != _PARTS:
            return None
        heads = stock.num_k_heads, stock.head_k_dim, stock.num_v_heads, stock.head_v_dim
        sizes = DeltaSizes(*heads, stock.conv_kernel_size)
        return cls(sizes, parallel=TensorParallel.find(block, _PARALLEL))

    def siblings(self) -> tuple[str, ...]:
        return "linear_attn.in_proj_qkv", *super().siblings()

    def install(self, block: Any, kernels: KernelPlan) -> None:
        block.linear_attn = PackedDeltaNet(block.linear_attn, self.sizes, kernels.triton)

    def splits(self, shards: int, group_size: GroupSize) -> bool:
        return self._own_sizes(shards) != self.sizes and super().splits(shards, group_size)

    def cache_shape(
        self, tokens: int, rows: int, shards: int = 1, rank: int = -1
    ) -> tuple[int, ...]:
        return 1, tokens // PAGE_TOKENS, self._own_sizes(shards).state_elements

    def narrow(self, block: Any, shards: int, rank: int) -> None:
        module = block.linear_attn
        module.sizes, module.shard = self._own_sizes(shards), (shards, rank)
        for vector in (module.A_log, module.dt_bias):
            vector.data = vector.data.chunk(shards)[rank]

    def _own_sizes(self, shards: int) -> DeltaSizes:
        """Where the heads do not divide, in every weight format, each rank keeps them all."""
        sizes, width = self.sizes, self.sizes.widths[2]
        if sizes.key_heads % shards or width % (shards * math.gcd(width, _WIDEST_GROUP)):
            return sizes
        keys, values = sizes.key_heads // shards, sizes.value_heads // shards
        return sizes._replace(key_heads=keys, value_heads=values)


class PackedDeltaNet(nn.Module):
    """Takes the stock module's place, with its parts under their names."""

    in_proj_qkv: LoRALinear
    in_proj_z: LoRALinear
    in_proj_b: LoRALinear
    in_proj_a: LoRALinear
    conv1d: nn.Conv1d
    norm: nn.Module
    out_proj: LoRALinear

    def __init__(self, stock: Any, sizes: DeltaSizes, triton: bool) -> None:
        super().__init__()
        self.dt_bias, self.A_log = stock.dt_bias, stock.A_log
        for name, part in stock.named_children():
            self.add_module(name, part)
        self.sizes, self._triton = sizes, triton
        self.shard: tuple[int, int] | None = None
        """While ranks decode together: how many they are, and which this is."""

    def forward(self, hidden_states: Tensor, attn_metadata: AttentionMetadata, **_: Any) -> Tensor:
        tokens = hidden_states.squeeze(0)  # an index's gradient would be a copy
        channels = self._own(self.in_proj_qkv(tokens), axis=1)
        gate = self.in_proj_z(tokens).unflatten(-1, (-1, self.sizes.value_dim))
        beta = self.in_proj_b(tokens).sigmoid()
        rate = softplus(self.in_proj_a(tokens).float() + self.dt_bias)
        decay = -self.A_log.float().exp() * rate
        inputs = [channels, decay, beta, self._own(self.conv1d.weight[:, 0], axis=0)]

        table, slots, is_step = attn_metadata.recurrence()
        # fla would multiply fp32 as TF32, which has 13 bits fewer.
        triton = self._triton and (is_step or channels.dtype != torch.float32)
        arguments = inputs, table, list(self.sizes), triton
        if slots is None:
            output = delta_rule_ops.over_trees(*arguments)
        else:
            output = (delta_rule_ops.step if is_step else delta_rule_ops.extend)(*arguments, slots)
        return self.out_proj(self.norm(output, gate).flatten(1)[None])

    def _own(self, channels: Tensor, axis: int) -> Tensor:
        """Those of this rank's queries, keys and values."""
        if self.shard is None:
            return channels
        shards, rank = self.shard
        parts = channels.split([width * shards for width in self.sizes.widths], axis)
        return torch.cat([part.chunk(shards, axis)[rank] for part in parts], axis)
