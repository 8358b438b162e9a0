"""Attention over a row through FlexAttention, which skips the tiles that nothing sees."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from snugfit.models.attention import Scoring
from snugfit.models.compiling import compiled, varying
from snugfit.models.rows import Row
from snugfit.planner.storage import TUNED_TILE_TOKENS as TILE_TOKENS

_KERNEL_OPTIONS: Any = {"IS_DIVISIBLE": True, "BACKEND": "TRITON"}


def classify_tiles(row: Row, window: int | None) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which tiles, [query tile, key tile], need the mask, and which are visible throughout."""
    reach, positions = row.reach.reshape(-1, TILE_TOKENS), row.positions.reshape(-1, TILE_TOKENS)
    key_start = np.arange(len(reach)) * TILE_TOKENS
    query_start = key_start[:, None]
    touched = (key_start <= query_start) & (query_start < reach.max(1))
    full = (key_start < query_start) & (query_start + TILE_TOKENS <= reach.min(1))
    if window is not None:
        touched &= positions.min(1)[:, None] - positions.max(1) < window
        full &= positions.max(1)[:, None] - positions.min(1) < window
    return touched & ~full, full


def _tile_lists(row: Row, window: int | None, device: torch.device) -> tuple[Tensor, ...]:
    """The counts and indices that a BlockMask is made of, in the order of its arguments."""
    partial, full = classify_tiles(row, window)
    lists = []
    for tiles in (partial, full, partial.T, full.T):
        for array in (tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")):
            tensor = torch.from_numpy(np.ascontiguousarray(array[None, None], np.int32))
            lists.append(varying(tensor.to(device, non_blocking=True), *range(2, tensor.ndim)))
    return tuple(lists)


@dataclass(frozen=True)
class TunedLayout:
    """Plain tensors only, so that a compiled block takes a new row without compiling again."""

    reach: Tensor
    positions: Tensor
    tiles: tuple[Tensor, ...]
    window_tiles: tuple[Tensor, ...]

    @classmethod
    def of(cls, row: Row, window: int | None, device: torch.device) -> Self:
        reach, positions = (
            varying(torch.from_numpy(array.astype(np.int32)).to(device, non_blocking=True), 0)
            for array in (row.reach, row.positions)
        )
        window_tiles = () if window is None else _tile_lists(row, window, device)
        return cls(reach, positions, _tile_lists(row, None, device), window_tiles)

    def at_block(self, index: int) -> Self:
        return self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if torch.compiler.is_compiling():
            return _flex(self, query, key, value, scoring)
        # FlexAttention is quadratic in memory unless compiled, even where the block is not.
        return compiled(_flex)(self, *(varying(x, 2) for x in (query, key, value)), scoring)


def _flex(
    layout: TunedLayout, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
) -> Tensor:
    reach, positions = layout.reach, layout.positions
    scale, window, softcap = scoring

    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        seen = (k <= q) & (q < reach[k])
        return seen if window is None else seen & (positions[q] - positions[k] < window)

    def capped(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    length = query.shape[2]
    tiles = layout.tiles if window is None else layout.window_tiles
    mask = BlockMask((length, length), *tiles, (TILE_TOKENS, TILE_TOKENS), visible)  # type: ignore[arg-type, call-arg]
    output = flex_attention(
        query,
        key,
        value,
        score_mod=capped,
        block_mask=mask,
        scale=scale,
        enable_gqa=True,
        kernel_options=_KERNEL_OPTIONS,
    )
    assert isinstance(output, Tensor)
    return output
