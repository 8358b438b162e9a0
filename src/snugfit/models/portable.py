"""Attention over a row on any device, a tile of queries at a time, so memory stays linear."""

from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from snugfit.kernels.attention import masked_attention
from snugfit.models.attention import Scoring
from snugfit.models.rows import Row
from snugfit.planner.storage import PORTABLE_TILE_TOKENS as TILE_TOKENS


class PortableLayout:
    def __init__(self, row: Row, device: torch.device) -> None:
        self._row = row
        self._reach = torch.from_numpy(row.reach).to(device)
        self._positions = torch.from_numpy(row.positions).to(device)

    def at_block(self, index: int) -> Self:
        return self

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        outputs = []
        for number, tile in enumerate(query.split(TILE_TOKENS, dim=2)):
            arguments = (tile, key, value, number * TILE_TOKENS, scoring)
            if torch.is_grad_enabled():
                outputs.append(checkpoint(self._attend_tile, *arguments, use_reentrant=False))
            else:
                outputs.append(self._attend_tile(*arguments))
        return torch.cat(outputs, dim=2)

    def _attend_tile(
        self, query: Tensor, key: Tensor, value: Tensor, start: int, scoring: Scoring
    ) -> Tensor:
        stop = start + query.shape[2]
        keys = self._keys_seen(start, stop, scoring.window)
        queries = torch.arange(start, stop, device=query.device)[:, None]
        visible = (keys <= queries) & (queries < self._reach[keys])
        if scoring.window is not None:
            visible &= self._positions[queries] - self._positions[keys] < scoring.window
        key, value = key.index_select(2, keys), value.index_select(2, keys)
        return masked_attention(query, key, value, visible[None], scoring.scale, scoring.softcap)

    def _keys_seen(self, start: int, stop: int, window: int | None) -> Tensor:
        """The indices of the keys that any query of a tile may see."""
        seen = self._row.reach[:stop] > start
        if window is not None:
            positions = self._row.positions
            seen &= positions[:stop] > positions[start:stop].min() - window
        return torch.from_numpy(np.flatnonzero(seen)).to(self._reach.device)
