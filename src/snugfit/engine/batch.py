"""The batch: one step's prompts and responses, as methods see them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, islice

import numpy as np
import torch
from torch import Tensor

from snugfit.chat.examples import Example, Response
from snugfit.distributed.ranks import Ranks
from snugfit.engine.trajectories import Indices, Trajectories
from snugfit.engine.transcripts import Transcripts
from snugfit.images.processor import Image

SAMPLER_LOGPROBS = object()
"""As an argument of a loss, `Batch.sampler_logprobs`, with no token sent to a rank for it."""


@dataclass(frozen=True)
class Sampled:
    """What the sampler knows about a rollout."""

    finished: Tensor
    """[responses]: whether it ended on a stop token, and not at the limit."""
    width: int
    """Of the whole rollout, so that its tensors fit any part of it."""
    temperature: float
    policy_updates: int
    """How often the policy had been updated when it sampled."""
    transcripts: Transcripts | None = None
    """Of episodes."""

    def take(self, rows: Indices, ranks: Ranks | None) -> "Sampled":
        transcripts = self.transcripts and self.transcripts.take(rows, ranks)
        return replace(self, finished=self.finished[rows], transcripts=transcripts)


class Batch:
    """A whole step's prompts and responses, on the host.

    Tensors that go with a batch have one row per response, in the order of the examples. Those
    with a value per token are [responses, width], and zero where `mask` is false.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        trajectories: Trajectories | None = None,
        owners: Indices | None = None,
        sampled: Sampled | None = None,
    ) -> None:
        """`trajectories` take the place of the examples' responses. `owners` say whose each is."""
        if trajectories is None or owners is None:
            trajectories = Trajectories.of([r for example in examples for r in example.responses])
            counts = np.array([len(example.responses) for example in examples], np.int64)
            owners = np.arange(len(examples)).repeat(counts)
        self.prompts, self.trajectories = examples, trajectories
        self.owners, self.sampled = owners, sampled
        self.sizes = trajectories.tokens.sizes
        """[responses]: the tokens of each, given ones too."""
        self.width = sampled.width if sampled else int(self.sizes.max(initial=0))

    @classmethod
    def joined(cls, parts: Sequence["Batch"]) -> "Batch":
        """Rollouts of one policy, or selections from them, as one. All ranks call this together."""
        each = [part.sampled for part in parts if part.sampled]
        finished = torch.cat([sampled.finished for sampled in each])
        sampled = replace(each[0], finished=finished, width=max(part.width for part in parts))
        if transcripts := [one.transcripts for one in each if one.transcripts]:
            sampled = replace(sampled, transcripts=Transcripts.joined(transcripts))
        firsts = accumulate((len(part.prompts) for part in parts), initial=0)
        owners = np.concatenate([part.owners + n for part, n in zip(parts, firsts, strict=False)])
        prompts = [prompt for part in parts for prompt in part.prompts]
        return cls(prompts, Trajectories.joined([p.trajectories for p in parts]), owners, sampled)

    def __len__(self) -> int:
        return len(self.owners)

    @cached_property
    def mask(self) -> Tensor:
        """[responses, width]: the trained tokens."""
        return torch.from_numpy(self.trajectories.mask(self.width))

    @cached_property
    def lengths(self) -> Tensor:
        """[responses]: how many tokens of each are trained."""
        return torch.from_numpy(np.count_nonzero(self.mask.numpy(), 1))

    @property
    def openings(self) -> Indices:
        """[responses]: how many of its first tokens are the end of an episode's own prompt."""
        transcripts = self.sampled and self.sampled.transcripts
        return transcripts.openings if transcripts else np.zeros_like(self.sizes)

    @property
    def token_count(self) -> int:
        """With each prompt counted once."""
        return sum(len(example.prompt) for example in self.prompts) + int(self.sizes.sum())

    @property
    def temperature(self) -> float:
        return 1.0 if self.sampled is None else self.sampled.temperature

    @cached_property
    def responses(self) -> list[Response]:
        """As Python objects. This brings all of a rollout's tokens to every rank."""
        return self.trajectories.fetch(np.arange(len(self))).responses()

    @cached_property
    def examples(self) -> list[Example]:
        """The prompts with their `responses`."""
        responses, counts = iter(self.responses), np.bincount(self.owners, None, len(self.prompts))
        pairs = zip(self.prompts, counts.tolist(), strict=True)
        return [replace(one, responses=tuple(islice(responses, count))) for one, count in pairs]

    @cached_property
    def sampler_logprobs(self) -> Tensor:
        """[responses, width]. Like `responses`, it needs all the tokens."""
        return torch.from_numpy(self.trajectories.fetch(np.arange(len(self))).logprobs(self.width))

    def column(self, name: str, default: float = 0.0) -> Tensor:
        """[responses]: a numeric column of the data."""
        values = (example.columns.get(name) for example in self.prompts)
        return torch.tensor([default if v is None else float(v) for v in values])[self.owners]

    def by_prompt(self, values: Tensor) -> Tensor:
        """[responses] as [prompts, responses per prompt]."""
        return values.view(len(self.prompts), -1)

    def select(self, rows: Tensor | Indices, *, fetch: bool = False) -> "Batch":
        """These responses in this order. Neighbours with one prompt go on sharing it.

        To `fetch` their tokens, all ranks call this together, each with its own rows.
        """
        rows = np.asarray(rows, np.int64)
        opens = np.diff(self.owners[rows], prepend=-1) != 0
        prompts = [self.prompts[owner] for owner in self.owners[rows[opens]].tolist()]
        trajectories = self.trajectories.fetch(rows) if fetch else self.trajectories.take(rows)
        sampled = self.sampled and self.sampled.take(
            rows, self.trajectories.ranks if fetch else None
        )
        return Batch(prompts, trajectories, opens.cumsum() - 1, sampled)

    def within(self, limit: int) -> "Batch":
        """With each response cut to end within `limit` tokens, and without any left untrained."""
        examples = []
        for example in self.examples:
            room = limit - len(example.prompt)
            responses = (r if r.length <= room else r.cut(room) for r in example.responses)
            if kept := tuple(response for response in responses if response.ids):
                examples.append(replace(example, responses=kept))
        return Batch(examples)

    def mini_batches(
        self, count: int, epochs: int, rng: np.random.Generator
    ) -> Iterator[tuple["Batch", Tensor]]:
        """Shuffled parts of the batch, each with the rows that it holds."""
        size = len(self.prompts)
        for _ in range(epochs):
            # A whole batch keeps its order: packed as when it was scored, it rounds the same way.
            turns = rng.permutation(size) if count > 1 else np.arange(size)
            order = torch.from_numpy(turns[self.owners].argsort(kind="stable"))
            for rows in order.tensor_split(count):
                if len(rows):
                    yield self.select(rows), rows

    def own_share(self) -> "Batch":
        """This rank's share, for work on text. A rollout's prompts are dealt out like cards."""
        return self.select(self._own_rows, fetch=True)

    def own_examples(self) -> list[Example]:
        return self.own_share().examples

    def gathered(self, values: Tensor) -> Tensor:
        """A row for each response, from a row for each of those of `own_examples`."""
        if (ranks := self.trajectories.ranks) is None:
            return values
        rows, parts = zip(*ranks.gather((self._own_rows, values.numpy())), strict=True)
        return torch.from_numpy(np.concatenate(parts)[np.concatenate(rows).argsort()])

    def retokenised(
        self,
        examples: Sequence[Example],
        kept: Tensor | None = None,
        images_in: Callable[[Example], tuple[Image, ...]] = lambda _: (),
    ) -> "Batch":
        """The `kept` responses in other tokens. Each rank gives those of its `own_examples`.

        An example's images are the last of those that `images_in` gives for its prompt here.
        """
        own, rows, ranks = Batch(examples), self._own_rows, self.trajectories.ranks
        if ranks is None:
            return own
        if kept is not None:
            rows = rows[kept.numpy()[rows]]
        firsts = rows[own.owners.searchsorted(np.arange(len(examples)))].tolist()
        # An image is tied to its own rank's files and threads, so only their number is sent.
        sent = [(row, e.prompt, len(e.images)) for row, e in zip(firsts, examples, strict=True)]
        prompts = {}
        for row, ids, count in sorted(chain(*ranks.gather(sent))):
            images = images_in(self.prompts[self.owners[row]])[-count:] if count else ()
            prompts[row] = Example(ids, images=images)
        rows = np.concatenate(ranks.gather(rows))
        pool = own.trajectories.pooled(ranks).take(rows.argsort())
        owners = np.searchsorted([*prompts], np.sort(rows), "right") - 1
        return Batch([*prompts.values()], pool, owners)

    @property
    def _own_rows(self) -> Indices:
        if (ranks := self.trajectories.ranks) is None:
            return np.arange(len(self))
        return np.flatnonzero(self.owners % ranks.size == ranks.rank)
