"""Gemma-4's attention, whose last layers may borrow the keys and values of an earlier one.

The stock model hands its blocks a dictionary. The last layer of each type that has keys of its own
puts them there, and the later ones of that type take them.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from snugfit.kernels import KernelPlan
from snugfit.models.layers.attention import Attention


@dataclass(frozen=True)
class SharedKeyAttention(Attention):
    precedence = 1
    layer_type: str = ""
    lends: bool = False

    @classmethod
    def describe(cls, block: nn.Module, config: Any) -> Self | None:  # type: ignore[override]
        stock: Any = getattr(block, "self_attn", None)
        if not (hasattr(stock, "store_full_length_kv") and hasattr(config, "num_kv_shared_layers")):
            return None
        types, own = config.layer_types, stock.layer_type
        first_borrower = len(types) - config.num_kv_shared_layers
        lender = max(index for index in range(first_borrower) if types[index] == own)
        return replace(
            super().describe(block, config),
            layer_type=own,
            lends=stock.layer_idx == lender and own in types[first_borrower:],
            cache_of=lender if stock.layer_idx >= first_borrower else None,
        )

    def install(self, block: Any, kernels: KernelPlan) -> None:
        # Stock layers also leave keys that no one takes, which would stay for the whole pass.
        block.self_attn.store_full_length_kv = self.lends

    def skip(self, hidden: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
        shared = kwargs["shared_kv_states"]
        if self.lends:
            shape = 2, 1, self.kv_heads, hidden.shape[1], self.head_dim
            shared[self.layer_type] = tuple(hidden.new_empty(shape))
        return kwargs | {"shared_kv_states": {} if self.cache_of is None else dict(shared)}
