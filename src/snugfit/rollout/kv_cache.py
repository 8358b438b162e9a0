"""The two ways in which a forward pass uses the paged cache: filling it, and decoding from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.kernels.attention import PAGE_TOKENS
from snugfit.models.attention import AttentionMetadata, AttentionParams

Cache = Sequence[Tensor]
"""For each block, what its mixer caches. Attention's is [2, slots, kv_heads, dim]."""


def slots_of(pages: Sequence[int], tokens: int) -> NDArray[np.int64]:
    starts = np.array(pages, np.int64)[:, None] * PAGE_TOKENS
    return (starts + np.arange(PAGE_TOKENS)).ravel()[:tokens]


@dataclass(frozen=True)
class Prefill:
    """Attends as a training row does, and stores each token's key and value in its slot."""

    row: AttentionMetadata
    slots: Tensor
    cache: Cache

    def at_block(self, index: int) -> "Prefill":
        return Prefill(self.row, self.slots, (self.cache[index],))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        (cache,) = self.cache
        cache[:, self.slots] = torch.cat((key, value)).transpose(1, 2)
        return self.row.attend(query, key, value, params)


@dataclass(frozen=True)
class Decode:
    """One new token of each completion, side by side where a training row has its tokens."""

    kernel: Callable[..., Tensor]
    pages: Tensor
    shared: Tensor
    positions: Tensor
    cache: Cache

    def at_block(self, index: int) -> "Decode":
        return Decode(self.kernel, self.pages, self.shared, self.positions, (self.cache[index],))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        (cache,) = self.cache
        rows = [states[0].transpose(0, 1).contiguous() for states in (query, key, value)]
        output = self.kernel(*rows, cache, self.pages, self.shared, self.positions, *params)
        return output.transpose(0, 1)[None]
