"""The examples of one step, as methods see them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from snugfit.data.examples import Example, Response


@dataclass(frozen=True)
class Sampled:
    """What the sampler knows about a rollout."""

    logprobs: Tensor
    """[responses, width]"""
    finished: Tensor
    """[responses]: whether it ended on a stop token, and not at the limit."""
    temperature: float
    policy_updates: int
    """How often the policy had been updated when it sampled."""


@dataclass(frozen=True)
class Batch:
    """A whole step's prompts and responses. Every rank holds all of it, on the host.

    Tensors that go with a batch have one row per response, in the order of the examples. Those
    with a value per token are [responses, width], and zero where `mask` is false.
    """

    examples: Sequence[Example]
    sampled: Sampled | None = None

    def __len__(self) -> int:
        return len(self.responses)

    @cached_property
    def responses(self) -> list[Response]:
        return [response for example in self.examples for response in example.responses]

    @cached_property
    def owners(self) -> list[int]:
        """For each response, the index of its example."""
        return [index for index, example in enumerate(self.examples) for _ in example.responses]

    @cached_property
    def width(self) -> int:
        if self.sampled is not None:
            return self.sampled.logprobs.shape[1]
        return max((len(response.ids) for response in self.responses), default=0)

    @cached_property
    def mask(self) -> Tensor:
        """[responses, width]: the trained tokens."""
        mask = np.zeros((len(self), self.width), bool)
        for row, response in zip(mask, self.responses, strict=True):
            row[: len(response.ids)] = True if response.trained is None else response.trained
        return torch.from_numpy(mask)

    @cached_property
    def lengths(self) -> Tensor:
        """[responses]: how many tokens of each are trained."""
        return self.mask.sum(1)

    @property
    def temperature(self) -> float:
        return 1.0 if self.sampled is None else self.sampled.temperature

    def column(self, name: str, default: float = 0.0) -> Tensor:
        """[responses]: a numeric column of the data."""
        values = (self.examples[owner].columns.get(name) for owner in self.owners)
        return torch.tensor([default if value is None else float(value) for value in values])

    def by_prompt(self, values: Tensor) -> Tensor:
        """[responses] as [prompts, responses per prompt]."""
        return values.view(len(self.examples), -1)

    def select(self, rows: Tensor) -> "Batch":
        """These responses in this order. Neighbours with one prompt go on sharing it."""
        examples = [
            replace(self.examples[owner], responses=tuple(self.responses[row] for row in group))
            for owner, group in groupby(rows.tolist(), self.owners.__getitem__)
        ]
        sampled = self.sampled and replace(
            self.sampled, logprobs=self.sampled.logprobs[rows], finished=self.sampled.finished[rows]
        )
        return Batch(examples, sampled)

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
        size = len(self.examples)
        for _ in range(epochs):
            # A whole batch keeps its order: packed as when it was scored, it rounds the same way.
            turns = torch.from_numpy(rng.permutation(size) if count > 1 else np.arange(size))
            order = turns[self.owners].argsort(stable=True)
            for rows in order.tensor_split(count):
                if len(rows):
                    yield self.select(rows), rows
