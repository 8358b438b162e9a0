"""Prompts and their continuations laid out in one row of tokens, each prompt once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.images.processor import Image
from snugfit.kernels.segments import NO_STATE, Segment


class Tree(NamedTuple):
    """A prefix, and branches that each continue it without seeing one another."""

    prefix: Sequence[int]
    branches: Sequence[Sequence[int]]
    images: Sequence[Image] = ()
    """Those that each of its sequences has, in order."""

    @property
    def size(self) -> int:
        return len(self.prefix) + sum(map(len, self.branches))


class PlacedImage(NamedTuple):
    image: Image
    places: NDArray[np.int64]
    """Of its tokens in the row."""


class TwoWay(NamedTuple):
    """For each token, where its image ends and starts. A token of text is an image of its own."""

    ends: NDArray[np.int64]
    firsts: NDArray[np.int64]
    only_in_windows: bool
    """Whether layers without a sliding window stay causal."""


@dataclass(frozen=True)
class PackedSequence:
    """Trees end to end. A token is seen by itself and the tokens after it, up to `visible_until`.

    index          0 1 2 3 4 5 6 7 8
    tokens         s s a a b b b t c      prefix s with branches a and b; prefix t with branch c
    depths         0 1 2 3 2 3 4 0 1      how many tokens come before it in its own sequence
    visible_until  7 7 4 4 7 7 7 9 9
    starts         0 0 2 2 4 4 4 7 8      of the token's own prefix or branch
    roots          0 0 0 0 0 0 0 7 7      the start of its tree
    """

    tokens: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    """[..., tokens], for the position embeddings alone. For text they equal the depths."""
    depths: NDArray[np.int64]
    visible_until: NDArray[np.int64]
    starts: NDArray[np.int64]
    roots: NDArray[np.int64]
    branch_starts: NDArray[np.int64]
    segments: Sequence[Segment]
    """The same trees, as a recurrence reads them."""
    images: Sequence[PlacedImage] = ()
    two_way: TwoWay | None = None
    """Where an image's tokens also see those after them."""

    @classmethod
    def of(cls, trees: Sequence[Tree], length: int = 0) -> "PackedSequence":
        """Lay the trees out, and fill up to `length` with tokens that see only themselves."""
        length = max(length, sum(tree.size for tree in trees))
        tokens, depths = np.zeros((2, length), np.int64)
        starts, roots = np.arange(length), np.arange(length)
        visible_until = starts + 1
        branch_starts = []
        end = 0

        def append(ids: Sequence[int], first_depth: int, seen_for: int) -> None:
            nonlocal end
            span = slice(end, end + len(ids))
            tokens[span] = ids
            depths[span] = np.arange(first_depth, first_depth + len(ids))
            visible_until[span], starts[span] = end + seen_for, end
            end = span.stop

        for tree in trees:
            roots[end : end + tree.size] = end
            append(tree.prefix, 0, tree.size)
            for branch in tree.branches:
                branch_starts.append(end)
                append(branch, len(tree.prefix), len(branch))
        firsts = np.array(branch_starts, np.int64)
        segments = _segments(trees, length)
        return cls(tokens, depths.copy(), depths, visible_until, starts, roots, firsts, segments)


def _segments(trees: Sequence[Tree], length: int) -> list[Segment]:
    """A tree that does not fork is one segment, and so is all the filler."""
    segments: list[Segment] = []
    end = 0

    def append(size: int, source: int = NO_STATE) -> int:
        nonlocal end
        if not size:
            return NO_STATE
        segments.append(Segment(end, end := end + size, source))
        return len(segments) - 1

    for tree in trees:
        forks = len(tree.branches) > 1
        stem = append(len(tree.prefix) if forks else tree.size)
        for branch in tree.branches if forks else ():
            append(len(branch), stem)
    append(length - end)
    return segments
