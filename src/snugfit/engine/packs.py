"""Dividing a batch into packs of at most a token budget, and dealing them to ranks."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.data.examples import Branch, Response
from snugfit.engine.batch import Batch
from snugfit.models.rows import Tree

_Origin = tuple[int, Branch]
"""A response's row in the batch, and one of its branches."""


class _Group(NamedTuple):
    tree: Tree
    origins: list[_Origin]
    is_long: bool


@dataclass(frozen=True)
class Pack:
    """What one forward pass runs: trees, and where in the batch each of their branches is from.

    A prefix is a prompt less its last token, and a branch is that token and then a response. So
    state i of a branch predicts token i of its response, and the last state has seen all of it.
    """

    trees: Sequence[Tree]
    origins: Sequence[_Origin]
    is_long: bool = False
    """Whether its sequences take LongRoPE's long frequencies."""

    @cached_property
    def rows(self) -> list[int]:
        """Each once, though a response that forks has several branches."""
        return list(dict.fromkeys(row for row, _ in self.origins))

    def states(self, branch_starts: NDArray[np.int64], width: int) -> NDArray[np.int64]:
        """[rows, width]: the state that predicts each token, or -1 if this pack has none."""
        states = np.full((len(self.rows), width), -1)
        own = dict(zip(self.rows, states, strict=True))
        for (row, (start, stop, kept)), first in zip(self.origins, branch_starts, strict=True):
            own[row][start:stop] = first + kept + np.arange(stop - start)
        return states


def pack_batch(batch: Batch, budget: int, ranks: int, short: int | None = None) -> list[Pack]:
    """Packs of about equal size, as many as a multiple of `ranks`; some may be empty.

    Sequences of more than `short` tokens share no pack with the others.
    """
    budget = _bounded(batch, budget)
    all_groups, packs = list(_groups(batch, budget, short)), []
    for is_long in (False, True):
        groups = [group for group in all_groups if group.is_long == is_long]
        for members in balance([group.tree.size for group in groups], budget, ranks):
            origins = [origin for i in members for origin in groups[i].origins]
            packs.append(Pack([groups[i].tree for i in members], origins, is_long))
    return packs


def forked_after(batch: Batch, tokens: int) -> Batch:
    """A sampled batch in which a sequence's first `tokens` are read apart from those after them."""

    def forked(response: Response, room: int) -> Response:
        return replace(response, forks=((room, room),)) if 0 < room < response.length else response

    examples = [
        replace(one, responses=tuple(forked(r, tokens - len(one.prompt)) for r in one.responses))
        for one in batch.examples
    ]
    return replace(batch, examples=examples)


def splits_a_group(batch: Batch, budget: int, short: int | None = None) -> bool:
    """Whether some prompt's responses are too long to share a pack."""
    return sum(1 for _ in _groups(batch, _bounded(batch, budget), short)) > len(batch.examples)


def splits_a_response(batch: Batch, budget: int, short: int | None = None) -> bool:
    """Whether the sequences of some response that forks do not share a pack."""
    if not any(response.forks for response in batch.responses):
        return False
    groups = _groups(batch, _bounded(batch, budget), short)
    return sum(len({row for row, _ in group.origins}) for group in groups) > len(batch)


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


def _bounded(batch: Batch, budget: int) -> int:
    """The plan allows for no pack larger than a batch with one sequence for each response."""
    if not any(response.forks for response in batch.responses):
        return budget
    prefixes = sum(len(example.prompt) - 1 for example in batch.examples)
    return min(budget, prefixes + sum(response.length + 1 for response in batch.responses))


def _groups(batch: Batch, budget: int, short: int | None) -> Iterator[_Group]:
    """Each example as a tree, or as several with the same prefix if it is over the budget."""
    first_row = 0
    for example in batch.examples:
        *prefix, last = example.prompt
        rows = list(enumerate(example.responses, first_row))
        origins = [(row, branch) for row, response in rows for branch in response.branches]
        branches = [ids for _, response in rows for ids in response.sequences([last])]
        kinds = [short is not None and len(prefix) + len(branch) > short for branch in branches]
        for is_long in sorted(set(kinds)):
            alike = [index for index, kind in enumerate(kinds) if kind == is_long]
            for part in balance([len(branches[i]) for i in alike], max(1, budget - len(prefix))):
                tree = Tree(prefix, [branches[alike[i]] for i in part])
                yield _Group(tree, [origins[alike[i]] for i in part], is_long)
        first_row += len(rows)
