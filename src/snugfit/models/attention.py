"""The attention function that snugfit registers with transformers, and its two back ends.

The function computes nothing itself. A forward pass carries `attn_metadata`, which the stock blocks
hand down untouched, and which knows what each token may see: in a pack, a prefill or a decode step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from snugfit.kernels.attention import (
    CAUSAL_LINES,
    PORTABLE_TILE_TOKENS,
    TUNED_TILE_TOKENS,
    masked_attention,
)
from snugfit.kernels.segments import segment_table
from snugfit.models.compiling import varying
from snugfit.models.rows import PackedSequence

IMPLEMENTATION = "snugfit"

# Arguments that may be left aside: dropout is off, and the rest are meant for other modules.
_IDLE_ARGUMENTS = {
    *("dropout", "position_ids", "position_embeddings", "cache_position", "use_cache"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


class AttentionParams(NamedTuple):
    """How one attention layer turns a query and a key into a score."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None
    """[heads]: scores that take a share of each softmax, and have no value."""


class Recurrence(NamedTuple):
    """Which tokens of a pass follow which, for a mixer that carries a state along them."""

    table: Tensor
    """A `segment_table`. In a decode step, [2, rows]: the slot that each reads, and writes."""
    slots: Tensor | None = None
    """The block's cached states, if the pass has any."""
    is_step: bool = False


class AttentionMetadata(Protocol):
    """Which tokens each token of a forward pass may see, and the kernel that attends so."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Arguments and result are [1, heads, tokens, dim], with fewer heads for key and value."""

    def recurrence(self) -> Recurrence:
        """What a recurrent mixer asks for in place of `attend`."""
        raise ValueError("this pass carries no state from token to token")

    def at_block(self, index: int) -> "AttentionMetadata":
        """What one block needs. Chosen outside it, so that all blocks share one compiled graph."""
        return self


class CacheAccess(AttentionMetadata):
    """The metadata of a pass that stores its tokens' keys and values."""

    def prefill(self, *states: Tensor) -> AttentionMetadata | None:
        """If the pass reads no cache: store these, and return how it attends without storing."""
        return None


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attn_metadata: AttentionMetadata | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attn_metadata is None:
        raise ValueError("its blocks do not pass extra arguments on to attention")
    if is_causal is False:
        raise ValueError("its attention sets is_causal=False, which is not implemented")
    for name, argument in {"attention_mask": attention_mask, **others}.items():
        if argument is not None and name not in _IDLE_ARGUMENTS:
            raise ValueError(f"its attention takes {name}, which is not implemented")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    params = AttentionParams(scale, sliding_window, softcap, s_aux)
    # Latent attention gets here with its latents, and expands them only if the pass wants that.
    latents = getattr(module, "attend_latents", None)
    attend = attn_metadata.attend if latents is None else partial(latents, module, attn_metadata)
    return attend(query, key, value, params).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)


class TorchAttention(AttentionMetadata):
    """Packed attention on any device, a tile of queries at a time, so memory stays linear."""

    def __init__(self, row: PackedSequence, device: torch.device) -> None:
        self._row = row
        self._visible_until = torch.from_numpy(row.visible_until).to(device)
        self._depths = torch.from_numpy(row.depths).to(device)
        self._segments = varying(segment_table(row.segments), 0)
        if row.two_way:
            self._ends = torch.from_numpy(row.two_way.ends).to(device)

    def recurrence(self) -> Recurrence:
        return Recurrence(self._segments)

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        outputs = []
        for number, tile in enumerate(query.split(PORTABLE_TILE_TOKENS, dim=2)):
            arguments = (tile, key, value, number * PORTABLE_TILE_TOKENS, params)
            outputs.append(checkpoint(self._attend_tile, *arguments, use_reentrant=False))
        return torch.cat(outputs, dim=2)

    def _attend_tile(
        self, query: Tensor, key: Tensor, value: Tensor, start: int, params: AttentionParams
    ) -> Tensor:
        stop = start + query.shape[2]
        keys = self._keys_seen(start, stop, params.window)
        queries = torch.arange(start, stop, device=query.device)[:, None]
        ends = queries + 1 if self._is_causal(params.window) else self._ends[queries]
        visible = (keys < ends) & (queries < self._visible_until[keys])
        if params.window is not None:
            visible &= self._depths[queries] - self._depths[keys] < params.window
        key, value = key.index_select(2, keys), value.index_select(2, keys)
        scoring = params.scale, params.softcap, params.sinks
        return masked_attention(query, key, value, visible[None], *scoring)

    def _keys_seen(self, start: int, stop: int, window: int | None) -> Tensor:
        """The indices of the keys that any query of a tile may see."""
        row = self._row
        end = row.two_way.ends[stop - 1] if row.two_way else stop
        seen = row.visible_until[:end] > start
        if window is not None:
            seen &= row.depths[:end] > row.depths[start:stop].min() - window
        return torch.from_numpy(np.flatnonzero(seen)).to(self._visible_until.device)

    def _is_causal(self, window: int | None) -> bool:
        two_way = self._row.two_way
        return two_way is None or (two_way.only_in_windows and window is None)


@dataclass(frozen=True)
class TritonAttention(AttentionMetadata):
    """Packed attention through the Triton kernel, which skips the tiles that nothing sees.

    The mask is one plain tensor, so a compiled block takes a new one without compiling again.
    """

    kernel: Callable[..., Tensor]
    mask_info: Tensor
    segments: Tensor
    only_in_windows: bool = False
    """Whether layers without a sliding window leave out the mask's lines for two-way attention."""

    @classmethod
    def of(cls, kernel: Callable[..., Tensor], row: PackedSequence, device: torch.device) -> Self:
        # A prefix's keys are seen by many queries, and would finish last unless they began first.
        ahead = row.visible_until - np.arange(len(row.visible_until))
        order = np.argsort(-ahead.reshape(-1, TUNED_TILE_TOKENS).max(1), kind="stable")
        lines = (row.visible_until, row.depths, row.starts, row.roots, np.resize(order, len(ahead)))
        *more, only_in_windows = row.two_way or (False,)
        mask_info = torch.from_numpy(np.stack((*lines, *more), dtype=np.int32))
        mask_info = varying(mask_info.to(device, non_blocking=True), 1)
        return cls(kernel, mask_info, varying(segment_table(row.segments), 0), only_in_windows)

    def recurrence(self) -> Recurrence:
        return Recurrence(self.segments)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        states = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        mask_info = self.mask_info
        if self.only_in_windows and params.window is None:
            mask_info = mask_info[:CAUSAL_LINES]
        return self.kernel(*states, mask_info, *params).transpose(0, 1)[None]
