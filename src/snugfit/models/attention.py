"""The one attention function that snugfit registers with transformers.

It computes nothing itself. A forward pass carries a `layout` argument, which the stock blocks hand
down untouched, and the layout knows which token may see which: a pack, a prefill or a decode step.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "snugfit"

# Arguments that may be left aside: dropout is off, and the rest are meant for other modules.
_IDLE_ARGUMENTS = {
    *("dropout", "position_ids", "position_embeddings", "cache_position", "use_cache"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


class Scoring(NamedTuple):
    """How one attention layer turns a query and a key into a score."""

    scale: float
    window: int | None
    softcap: float | None


class BlockLayout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Arguments and result are [1, heads, tokens, dim], with fewer heads for key and value."""


class Layout(Protocol):
    def at_block(self, index: int) -> BlockLayout:
        """What one block needs. Chosen outside it, so that all blocks share one compiled graph."""


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: BlockLayout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        raise ValueError("its blocks do not pass extra arguments on to attention")
    if is_causal is False:
        raise ValueError("its attention sets is_causal=False, which is not implemented")
    for name, argument in {"attention_mask": attention_mask, **others}.items():
        if argument is not None and name not in _IDLE_ARGUMENTS:
            raise ValueError(f"its attention takes {name}, which is not implemented")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = layout.attend(query, key, value, Scoring(scale, sliding_window, softcap))
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
