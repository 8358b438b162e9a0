"""Attention over a row through the Triton kernel, which skips the tiles that nothing sees."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from snugfit.models.attention import Scoring
from snugfit.models.compiling import varying
from snugfit.models.rows import Row
from snugfit.planner.storage import TUNED_TILE_TOKENS as TILE_TOKENS


@dataclass(frozen=True)
class TunedLayout:
    """The row is one plain tensor, so a compiled block takes a new one without compiling again."""

    kernel: Callable[..., Tensor]
    sight: Tensor

    @classmethod
    def of(cls, kernel: Callable[..., Tensor], row: Row, device: torch.device) -> Self:
        # A stem's keys are seen by many queries, and would finish last unless they began first.
        ahead = row.reach - np.arange(len(row.reach))
        order = np.argsort(-ahead.reshape(-1, TILE_TOKENS).max(1), kind="stable")
        lines = (row.reach, row.positions, row.starts, row.roots, np.resize(order, len(ahead)))
        sight = torch.from_numpy(np.stack(lines, dtype=np.int32))
        return cls(kernel, varying(sight.to(device, non_blocking=True), 1))

    def at_block(self, index: int) -> Self:
        return self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        states = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return self.kernel(*states, self.sight, *scoring).transpose(0, 1)[None]
