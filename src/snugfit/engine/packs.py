"""Dividing a batch into packs of at most a token budget, and dealing them to ranks."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from snugfit.engine.batch import Batch
from snugfit.models.rows import Tree


@dataclass(frozen=True)
class Pack:
    """What one forward pass runs: trees, and the batch row of each of their branches.

    A stem is a prompt less its last token, and a branch is that token and then a response. So
    state i of a branch predicts token i of its response, and the last state has seen all of it.
    """

    trees: Sequence[Tree]
    rows: Sequence[int]


def pack_batch(batch: Batch, budget: int, ranks: int) -> list[Pack]:
    """Packs of about equal size, as many as a multiple of `ranks`; some may be empty."""
    groups = list(_groups(batch, budget))
    bins = balance([tree.size for tree, _ in groups], budget, ranks)
    return [
        Pack([groups[i][0] for i in members], [row for i in members for row in groups[i][1]])
        for members in bins
    ]


def splits_a_group(batch: Batch, budget: int) -> bool:
    """Whether some prompt's responses are too long to share a pack."""
    return sum(1 for _ in _groups(batch, budget)) > len(batch.examples)


def balance(sizes: Sequence[int], budget: int, multiple: int = 1) -> list[list[int]]:
    """Indices in bins, fullest first. Only an item that is over the budget alone exceeds it."""
    largest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    count = multiple * -(-sum(min(size, budget) for size in sizes) // (budget * multiple))
    while True:
        bins: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
        for index in largest_first:
            load, members = bins[0]
            if members and load + sizes[index] > budget:
                break
            heapq.heapreplace(bins, (load + sizes[index], [*members, index]))
        else:
            return [sorted(members) for _, members in sorted(bins, reverse=True)]
        count += multiple


def _groups(batch: Batch, budget: int) -> Iterator[tuple[Tree, list[int]]]:
    """Each example as a tree, or as several with the same stem if it is over the budget."""
    first_row = 0
    for example in batch.examples:
        *stem, last = example.prompt
        branches = [[last, *response.ids] for response in example.responses]
        for part in balance([len(branch) for branch in branches], max(1, budget - len(stem))):
            yield Tree(stem, [branches[i] for i in part]), [first_row + i for i in part]
        first_row += len(branches)
