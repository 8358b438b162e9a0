"""Responses in flat arrays. Their tokens stay on one rank until another asks for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snugfit.chat.examples import Response
from snugfit.distributed.ranks import Ranks

Indices = NDArray[np.int64]
TOKEN = np.dtype([("id", np.int32), ("logprob", np.float32)])
"""With the sampler's log-probability, which is 0 for a token that was not sampled."""
SEGMENT = np.dtype([("size", np.int32), ("trained", bool)])
"""Consecutive tokens that are all sampled, and so trained, or all given."""


@dataclass(frozen=True)
class Ragged:
    """Rows of different sizes in one array. Taking rows copies no value."""

    values: NDArray[Any]
    offsets: Indices
    sizes: Indices

    @classmethod
    def of(cls, values: NDArray[Any], sizes: ArrayLike) -> "Ragged":
        counts = np.asarray(sizes, np.int64)
        return cls(values, counts.cumsum() - counts, counts)

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        sizes = np.concatenate([part.sizes for part in parts])
        return cls.of(np.concatenate([part.flat() for part in parts]), sizes)

    def take(self, rows: Indices | slice) -> "Ragged":
        return Ragged(self.values, self.offsets[rows], self.sizes[rows])

    def owners(self) -> Indices:
        """The row of each of `flat`."""
        return np.arange(len(self.sizes)).repeat(self.sizes)

    def flat(self) -> NDArray[Any]:
        """The rows, end to end."""
        index = (self.offsets - self.sizes.cumsum() + self.sizes).repeat(self.sizes)
        index += np.arange(len(index))
        return self.values[index]

    def lists(self, field: str | None = None) -> list[list[Any]]:
        values = (self.flat()[field] if field else self.flat()).tolist()
        return [values[a:b] for a, b in pairwise(accumulate(self.sizes.tolist(), initial=0))]


def padded(values: NDArray[Any], sizes: Indices, width: int) -> NDArray[Any]:
    """[rows, width], from rows end to end."""
    rows = np.zeros((len(sizes), width), values.dtype)
    rows[np.arange(width) < sizes[:, None]] = values
    return rows


@dataclass(frozen=True)
class Trajectories:
    """A row for each response. Every rank knows its sizes, and one holds its tokens.

    tokens     s s s g g s s         sampled, a tool's result, sampled again
    segments   (3, trained) (2, given) (2, trained)
    branches   (0, 7, 0)             more than one only where a response forks; see `Branch`
    """

    tokens: Ragged
    """A row's offset is into the values of the rank that holds it."""
    segments: Ragged
    branches: Ragged
    holders: Indices
    ranks: Ranks | None = None
    """Those among which the tokens are divided. None if all are here."""
    experts: "Trajectories | None" = None
    """Its tokens are the experts that the sampler chose, from each prompt's first token on."""

    @classmethod
    def of(cls, responses: Sequence[Response]) -> "Trajectories":
        sizes = [len(response.ids) for response in responses]
        tokens = Ragged.of(np.zeros(sum(sizes), TOKEN), sizes)
        segments = []
        for response, offset, size in zip(responses, tokens.offsets, sizes, strict=True):
            tokens.values["id"][offset : offset + size] = response.ids
            runs = [(len(list(run)), flag) for flag, run in groupby(response.trained or ())]
            segments.append(runs or [(size, True)])

        def ragged(rows: Sequence[Sequence[Any]], dtype: Any) -> Ragged:
            values = np.fromiter((value for row in rows for value in row), dtype)
            return Ragged.of(values, [len(row) for row in rows])

        branches = ragged([response.branches for response in responses], (np.int64, 3))
        return cls(tokens, ragged(segments, SEGMENT), branches, np.zeros(len(sizes), np.int64))

    @classmethod
    def sampled(cls, tokens: Ragged) -> "Trajectories":
        """Each is one sampled segment."""
        sizes, zeros = tokens.sizes, np.zeros_like(tokens.sizes)
        segments = Ragged.of(np.ones(len(sizes), SEGMENT), zeros + 1)
        segments.values["size"] = sizes
        return cls(
            tokens, segments, Ragged.of(np.stack((zeros, sizes, zeros), 1), zeros + 1), zeros
        )

    @classmethod
    def joined(cls, parts: Sequence["Trajectories"]) -> "Trajectories":
        """One part's rows after another's. Each stays with the rank that holds it."""
        ranks, held = parts[0].ranks, [len(part.tokens.values) for part in parts]
        starts = np.cumsum([[0, *own] for own in (ranks.gather(held) if ranks else [held])], 1)
        tokens = Ragged(
            np.concatenate([part.tokens.values for part in parts]),
            np.concatenate([p.tokens.offsets + starts[p.holders, i] for i, p in enumerate(parts)]),
            np.concatenate([part.tokens.sizes for part in parts]),
        )
        segments = Ragged.joined([part.segments for part in parts])
        branches = Ragged.joined([part.branches for part in parts])
        holders, experts = np.concatenate([p.holders for p in parts]), [p.experts for p in parts]
        chosen = cls.joined([*filter(None, experts)]) if all(experts) else None
        return cls(tokens, segments, branches, holders, ranks, chosen)

    def logprobs(self, width: int) -> NDArray[np.float32]:
        """[rows, width]: the sampler's. The tokens must be here."""
        return padded(self.tokens.flat()["logprob"], self.tokens.sizes, width)

    def mask(self, width: int) -> NDArray[np.bool_]:
        """[rows, width]: the trained tokens."""
        segments = self.segments.flat()
        return padded(segments["trained"].repeat(segments["size"]), self.tokens.sizes, width)

    def responses(self) -> list[Response]:
        assert self.ranks is None, "fetch the tokens first"
        responses = []
        for ids, segments, branches in zip(
            self.tokens.lists("id"), self.segments.lists(), self.branches.lists(), strict=True
        ):
            trained = [flag for size, flag in segments for _ in range(size)]
            forks = tuple((start, kept) for start, _, kept in branches[1:])
            responses.append(Response(ids, None if all(trained) else trained, forks))
        return responses

    def take(self, rows: Indices | slice) -> "Trajectories":
        tokens, segments, branches = (
            r.take(rows) for r in (self.tokens, self.segments, self.branches)
        )
        experts = self.experts and self.experts.take(rows)
        return Trajectories(tokens, segments, branches, self.holders[rows], self.ranks, experts)

    def pooled(self, ranks: Ranks) -> "Trajectories":
        """All ranks' trajectories, one rank's after another's. No token is sent."""
        own = [np.full_like(self.holders, ranks.rank), self.tokens.offsets, self.tokens.sizes]
        own += [part for r in (self.segments, self.branches) for part in (r.flat(), r.sizes)]
        holders, offsets, sizes, *rest = map(np.concatenate, zip(*ranks.gather(own), strict=True))
        tokens = Ragged(self.tokens.values, offsets, sizes)
        segments, branches = Ragged.of(*rest[:2]), Ragged.of(*rest[2:])
        experts = self.experts and self.experts.pooled(ranks)
        return Trajectories(tokens, segments, branches, holders, ranks, experts)

    def fetch(self, rows: Indices, *, experts: bool = False) -> "Trajectories":
        """These rows, with their tokens here. All ranks call this together, each with its own."""
        wanted, ranks = self.take(rows), self.ranks
        tokens = wanted.tokens
        if ranks is not None and ranks.size > 1:
            held = (theirs[self.holders[theirs] == ranks.rank] for theirs in ranks.gather(rows))
            sent = [self.tokens.take(some).flat().view(np.uint8) for some in held]
            counts = np.bincount(wanted.holders, tokens.sizes, ranks.size).astype(np.int64)
            arrival = wanted.holders.argsort(kind="stable")
            dtype = tokens.values.dtype
            received = ranks.all_to_all(sent, (counts * dtype.itemsize).tolist()).view(dtype)
            tokens = Ragged.of(received, tokens.sizes[arrival]).take(arrival.argsort())
        chosen = self.experts.fetch(rows) if experts and self.experts else None
        here = np.zeros_like(rows)
        return Trajectories(tokens, wanted.segments, wanted.branches, here, experts=chosen)
