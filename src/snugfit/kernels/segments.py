"""A row of tokens as the segments that a recurrence reads one by one, and their order.

A segment's state can be a thousand times a token's size. So a kernel takes a wave of only a few
segments at a time, and a pack of many short rows needs no more memory than one of a few long ones.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHUNK_TOKENS = 64
MOST_STATES = 16
"""Segments in a wave that is given states, or that returns them."""
MOST_SEGMENTS = 64
"""In any other wave."""
NO_STATE = -1


class Segment(NamedTuple):
    """The tokens `start:stop` of a row, which follow one another in one sequence."""

    start: int
    stop: int
    source: int = NO_STATE
    """The state that it starts from: with a cache a slot, and without one its prefix's place."""
    target: int = NO_STATE
    """The slot that takes its final state."""


def segment_table(segments: Sequence[Segment]) -> Tensor:
    """[segments, 4], on the host, where the waves are formed without waiting for the device."""
    # Two at least: the compiler treats a size of one as a case of its own.
    return torch.tensor([*segments, Segment(0, 0), Segment(0, 0)])


class Wave(NamedTuple):
    """Segments that do not depend on one another. Its tensors are on the device."""

    spans: list[list[int]]
    """Each one's start and stop."""
    tokens: slice | Tensor
    """All their tokens' places in the row."""
    starts: Tensor
    offsets: Tensor
    """[segments + 1]: where each begins among `tokens`."""
    chunks: Tensor
    """[chunks, 2]: each one's segment, and its number in that."""
    sources: Tensor
    targets: Tensor

    @classmethod
    def of(cls, table: NDArray[np.int64], device: torch.device) -> "Wave":
        starts, stops, sources, targets = table.T
        lengths = stops - starts
        offsets = np.concatenate(([0], lengths.cumsum()))
        counts = -(-lengths // CHUNK_TOKENS)
        chunks = [(place, number) for place, count in enumerate(counts) for number in range(count)]

        def upload(values: object) -> Tensor:
            return torch.from_numpy(np.array(values)).to(device, non_blocking=True)

        tokens: slice | Tensor = slice(starts[0], stops[-1])
        if (starts[1:] != stops[:-1]).any():
            tokens = upload(np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths))
        tensors = map(upload, (starts, offsets, chunks, sources, targets))
        return cls(table[:, :2].tolist(), tokens, *tensors)

    def chunk_slices(self) -> list[list[slice]]:
        """For each segment, its chunks' tokens."""
        return [
            [slice(at, min(at + CHUNK_TOKENS, stop)) for at in range(start, stop, CHUNK_TOKENS)]
            for start, stop in self.spans
        ]

    def last_tokens(self, count: int) -> Tensor:
        """[segments, count]: the places of each one's last tokens, from its own start."""
        return self.offsets.diff()[:, None] + torch.arange(-count, 0, device=self.starts.device)


class Family(NamedTuple):
    """Segments that start from nothing, and the branches that continue some of them."""

    stems: Wave
    branches: list[Wave]
    """Their `sources` are places in `stems`."""


def families(table: Tensor, device: torch.device) -> list[Family]:
    """For a pass without a cache."""
    return _families(table.numpy().tobytes(), device)


def waves(table: Tensor, device: torch.device) -> list[Wave]:
    """For a pass whose states come from a cache and go to it."""
    return _waves(table.numpy().tobytes(), device)


@lru_cache(maxsize=2)  # every layer of a pass asks
def _families(content: bytes, device: torch.device) -> list[Family]:
    table, found = _read(content), []
    sources = table[:, 2]
    stems = np.flatnonzero(sources == NO_STATE)
    for some in _parts(stems, MOST_SEGMENTS if len(stems) == len(table) else MOST_STATES):
        branches = table[np.isin(sources, some)]
        branches[:, 2] = some.searchsorted(branches[:, 2])
        following = [Wave.of(part, device) for part in _parts(branches, MOST_STATES)]
        found.append(Family(Wave.of(table[some], device), following))
    return found


@lru_cache(maxsize=2)
def _waves(content: bytes, device: torch.device) -> list[Wave]:
    return [Wave.of(part, device) for part in _parts(_read(content), MOST_STATES)]


def _read(content: bytes) -> NDArray[np.int64]:
    return np.frombuffer(content, np.int64).reshape(-1, len(Segment._fields))[:-2]


def _parts(items: NDArray[np.int64], most: int) -> list[NDArray[np.int64]]:
    return np.array_split(items, -(-len(items) // most)) if len(items) else []
