"""Sequence packing: dividing a batch into packs of at most a token budget."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snugfit.engine.batch import Batch
from snugfit.engine.trajectories import Indices, Ragged, Trajectories
from snugfit.models.routers import FREE
from snugfit.models.rows import PackedSequence, Tree


@dataclass(frozen=True)
class Pack:
    """What one forward pass runs: some of a batch's responses, as trees.

    A tree is an example's `prefix`, with branches that are the prompt's last token and then a
    response. So state i of a branch predicts token i, and the last state has seen all of them.
    """

    batch: Batch
    rows: Indices
    """Each once, though a response that forks has several branches."""
    trajectories: Trajectories
    """Of `rows`."""
    branches: Indices
    """[branches, 3]: its tree, its response's index in `rows`, and which of that one's it is."""
    is_long: bool
    """Whether its sequences take LongRoPE's long frequencies."""

    def trees(self) -> list[Tree]:
        examples = [self.batch.prompts[owner] for owner in self.batch.owners[self.rows].tolist()]
        pairs = zip(examples, self.trajectories.responses(), strict=True)
        sequences = [list(response.sequences(one.prompt[-1:])) for one, response in pairs]
        trees = (list(own) for _, own in groupby(self.branches.tolist(), lambda each: each[0]))
        owned = ((examples[own[0][1]], own) for own in trees)
        return [
            Tree(one.prefix, [sequences[row][which] for _, row, which in own], one.images)
            for one, own in owned
        ]

    def experts(self, row: PackedSequence) -> NDArray[np.int16] | None:
        """[tokens, experts in all layers]: the sampler's choices, for the row of `trees`."""
        if self.trajectories.experts is None:
            return None
        sequences = self.trajectories.experts.tokens
        chosen = sequences.values["chosen"]
        forced = np.full((len(row.tokens), chosen.shape[1]), FREE, np.int16)
        for start, index in zip(row.branch_starts, self.branches[:, 1], strict=True):
            root, stem = row.roots[start], row.depths[start]
            # The sampler never ran a sequence's last token, unless it ran on past its stop.
            places = np.r_[root : root + stem, start : row.visible_until[start]]
            own = chosen[sequences.offsets[index] :][: min(len(places), sequences.sizes[index])]
            forced[places[: len(own)]] = own
        return forced

    def states(self, branch_starts: Indices | int = 0) -> Indices:
        """[rows, width]: the state that predicts each trained token, or -1 if it has none here."""
        _, rows, which = self.branches.T
        branches = self.trajectories.branches
        start, stop, kept = branches.values[branches.offsets[rows] + which].T
        tokens = Ragged(np.arange(self.batch.width), start, stop - start)
        branch, token = tokens.owners(), tokens.flat()
        states = np.full((len(self.rows), self.batch.width), -1)
        states[rows[branch], token] = (branch_starts + kept - start)[branch] + token
        return np.where(self.trajectories.mask(self.batch.width), states, -1)


class _Forest(NamedTuple):
    """The tree of each branch of a batch, and each tree's size and kind."""

    trees: Indices
    sizes: Indices
    is_long: NDArray[np.bool_]
    budget: int


def pack_batch(batch: Batch, budget: int, ranks: int, short: int | None = None) -> list[Pack]:
    """Packs of about equal size, as many as a multiple of `ranks`; some may be empty.

    Sequences of more than `short` tokens share no pack with the others. It reads only sizes.
    """
    forest, branches, packs = _forest(batch, budget, short), batch.trajectories.branches, []
    owners, firsts = branches.owners(), branches.sizes.cumsum() - branches.sizes
    members = Ragged.of(forest.trees.argsort(kind="stable"), np.bincount(forest.trees))
    for is_long in (False, True):
        alike = np.flatnonzero(forest.is_long == is_long)
        for trees in balance(forest.sizes[alike], forest.budget, ranks):
            own = members.take(alike[trees]).flat()
            _, first, inverse = np.unique(owners[own], return_index=True, return_inverse=True)
            rows, places = owners[own[np.sort(first)]], first.argsort().argsort()[inverse]
            table = np.stack((forest.trees[own], places, own - firsts[owners[own]]), 1)
            packs.append(Pack(batch, rows, batch.trajectories.take(rows), table, is_long))
    return packs


def with_tokens(batch: Batch, packs: Sequence[Pack], *, experts: bool = False) -> list[Pack]:
    """A rank's packs, once it has fetched their tokens. All ranks call this together."""
    rows = np.concatenate([np.arange(0), *(pack.rows for pack in packs)])
    held = batch.trajectories.fetch(rows, experts=experts)
    ends = zip(packs, accumulate(len(pack.rows) for pack in packs), strict=True)
    return [replace(p, trajectories=held.take(slice(end - len(p.rows), end))) for p, end in ends]


def forked_after(batch: Batch, tokens: int) -> Batch:
    """A sampled batch in which a sequence's first `tokens` are read apart from those after them."""
    room = tokens - np.array([len(one.prompt) for one in batch.prompts], np.int64)[batch.owners]
    forks, zeros = (room > 0) & (room < batch.sizes), np.zeros_like(room)
    both = np.stack((zeros, np.where(forks, room, batch.sizes), zeros, room, batch.sizes, room), 1)
    branches = Ragged(both.reshape(-1, 3), 2 * np.arange(len(batch)), 1 + forks)
    trajectories = replace(batch.trajectories, branches=branches)
    return Batch(batch.prompts, trajectories, batch.owners, batch.sampled)


def is_split(batch: Batch, budget: int, short: int | None, *, groups: bool) -> bool:
    """Whether some response, or with `groups` some prompt's responses, take several trees."""
    rows = batch.trajectories.branches.owners()
    units = batch.owners[rows] if groups else rows
    return bool(np.diff(_forest(batch, budget, short).trees)[np.diff(units) == 0].any())


def balance(sizes: ArrayLike, budget: int, multiple: int = 1) -> list[Indices]:
    """Indices in bins, fullest first. Only an item that is over the budget alone exceeds it.

    The largest item left goes to the emptiest bin, of as few bins as allow that.
    """
    items = np.asarray(sizes, np.int64)
    largest_first = (-items).argsort(kind="stable")
    fewest = -(-int(items.clip(max=budget).sum()) // (budget * multiple))

    @cache
    def filled(more: int) -> list[Indices] | None:
        bins: list[tuple[int, list[int]]] = [(0, []) for _ in range((fewest + more) * multiple)]
        for index, size in zip(largest_first.tolist(), items[largest_first].tolist(), strict=True):
            load, members = bins[0]
            if members and load + size > budget:
                return None
            members.append(index)
            heapq.heapreplace(bins, (load + size, members))
        return [np.array(sorted(members), np.int64) for _, members in sorted(bins, reverse=True)]

    # A further bin never makes it fail, so the count is found by doubling and then bisecting.
    enough = 0
    while filled(enough) is None:
        enough = 2 * enough + 1
    more = bisect_left(range(enough), True, enough // 2, key=lambda n: filled(n) is not None)
    return filled(more) or []


def _forest(batch: Batch, budget: int, short: int | None) -> _Forest:
    """Each example as a tree, or as several with the same prefix if it is over the budget."""
    branches = batch.trajectories.branches
    start, stop, kept = branches.flat().T
    rows, sizes = branches.owners(), 1 + kept + stop - start
    prefixes = np.array([len(example.prefix) for example in batch.prompts], np.int64)
    if len(rows) > len(batch):  # the plan allows for no more than one sequence for each response
        longest = np.maximum.reduceat(sizes, rows.searchsorted(np.arange(len(batch))))
        budget = min(budget, int(prefixes.sum() + longest.sum()))

    owners = batch.owners[rows]
    is_long = prefixes[owners] + sizes > (np.inf if short is None else short)
    kinds, parts = 2 * owners + is_long, np.zeros_like(rows)
    members = Ragged.of(kinds.argsort(kind="stable"), np.bincount(kinds, None, 2 * len(prefixes)))
    room = np.maximum(1, budget - prefixes).repeat(2)
    for kind in np.flatnonzero(np.bincount(kinds, sizes, len(room)) > room):
        alike = members.take(slice(kind, kind + 1)).flat()
        for part, some in enumerate(balance(sizes[alike], int(room[kind]))):
            parts[alike[some]] = part
    _, firsts, trees = np.unique(kinds * len(rows) + parts, return_index=True, return_inverse=True)
    totals = prefixes[owners[firsts]] + np.bincount(trees, sizes).astype(np.int64)
    return _Forest(trees, totals, is_long[firsts], budget)
