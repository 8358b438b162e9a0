"""Cutting a model's trained weights into pieces of one size: the unit that is placed and updated.

A large matrix spans many pieces, and many small ones share one, so that launches are few.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn
from torch.distributed.tensor import DTensor

from snugfit.distributed.sharding import local
from snugfit.kernels import group_size


class Span(NamedTuple):
    """The numbers that one weight and one piece have in common."""

    name: str
    piece: int
    in_weight: slice
    in_piece: slice


@dataclass
class Piece:
    sharded: bool
    decays: bool
    group: int
    """How many neighbours share a scale in 8-bit state. Groups run along a weight's last axis."""
    spans: list[Span] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.spans[-1].in_piece.stop if self.spans else 0


class Pieces(list[Piece]):
    """Ranks that hold the same numbers cut them alike, and so can sum them piece by piece."""

    def __init__(self, weights: Mapping[str, nn.Parameter], size: int, grouped: bool) -> None:
        self.weights = weights
        self.spans: dict[str, list[Span]] = {name: [] for name in weights}
        alike = defaultdict(list)
        for name, weight in weights.items():
            group = group_size(weight.shape[-1]) if grouped else 1
            alike[isinstance(weight, DTensor), weight.ndim > 1, group].append(name)
        for traits, names in alike.items():
            piece = Piece(*traits)
            for name in names:
                count = local(weights[name]).numel()
                for start in range(0, count, size):
                    length = min(size, count - start)
                    part = slice(start, start + length)
                    if piece.size + length > size:
                        piece = Piece(*traits)
                    if not piece.spans:
                        self.append(piece)
                    span = Span(name, len(self) - 1, part, slice(piece.size, piece.size + length))
                    piece.spans.append(span)
                    self.spans[name].append(span)
