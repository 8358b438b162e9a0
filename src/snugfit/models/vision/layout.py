"""Where a row's images lie, and what they do to its positions and its mask.

With an image of two rows of three tokens, between two tokens of text:

    index      0 1 2 3 4 5 6 7
    time       0 1 1 1 1 1 1 4       multimodal RoPE (Wang et al. 2024, Qwen2-VL)
    row        0 1 1 1 2 2 2 4
    column     0 1 2 3 1 2 3 4
    ends       1 7 7 7 7 7 7 8       two-way attention: a token sees the keys before its end
    firsts     0 1 1 1 1 1 1 7       and is seen by the queries from its first
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from snugfit.models.rows import PackedSequence, PlacedImage, Tree, TwoWay
from snugfit.models.vision import Vision


def with_images(
    row: PackedSequence, trees: Sequence[Tree], vision: Vision, *, packed: bool
) -> PackedSequence:
    """A row without images gets tensors of the same shapes, so that it compiles nothing anew."""
    # A prefix's images are found again for each branch.
    images = [*{image.places[-1]: image for image in _find(row, trees, vision)}.values()]
    tokens = row.tokens.copy()
    for image in images:
        tokens[image.places] = vision.pad
    row = replace(row, tokens=tokens, images=images)
    if packed and vision.has_mrope:
        row = replace(row, position_ids=_positions(row, vision))
    if packed and vision.two_way:
        row = replace(row, two_way=_two_way(row, vision))
    return row


def _find(row: PackedSequence, trees: Sequence[Tree], vision: Vision) -> Iterator[PlacedImage]:
    """A sequence may end before its last images. Placeholders beyond those were sampled."""
    is_placeholder, end = row.tokens == vision.placeholder, 0
    for tree in trees:
        root, start = end, end + len(tree.prefix)
        end += tree.size
        in_prefix = root + np.flatnonzero(is_placeholder[root:start])
        for size in (map(len, tree.branches or [()])) if tree.images else ():
            places = np.r_[in_prefix, start + np.flatnonzero(is_placeholder[start : start + size])]
            start += size
            for image in tree.images:
                own, places = places[: image.tokens], places[image.tokens :]
                if len(own) == image.tokens:
                    yield PlacedImage(image, own)


def _positions(row: PackedSequence, vision: Vision) -> NDArray[np.int64]:
    """[4, tokens], as the stock model takes them: the depth, then time, row and column."""
    positions = np.tile(row.depths, (4, 1))
    for image, places in row.images:
        offsets = np.indices((1, *image.grid)).reshape(3, -1)
        positions[1:, places] = positions[1, places[0]] + offsets
        positions[1:, places[-1] + 1 : row.visible_until[places[-1]]] += vision.shift(image)
    return positions


def _two_way(row: PackedSequence, vision: Vision) -> TwoWay:
    firsts = np.arange(len(row.tokens))
    ends = firsts + 1
    for _, places in row.images:
        firsts[places], ends[places] = places[0], places[-1] + 1
    return TwoWay(ends, firsts, vision.only_in_windows)
