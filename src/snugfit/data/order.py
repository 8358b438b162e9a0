"""Which rows each step trains on."""

import math
import random
from functools import cached_property, lru_cache

import numpy as np

from snugfit.data.dataset import Examples
from snugfit.data.examples import Example


class BatchOrder:
    """A fresh shuffle each epoch. It follows from the arguments, so a resume needs no state."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self.steps_per_epoch = math.ceil(rows / batch_size)
        self._row_count = rows
        self._batch_size = batch_size
        self._seed = seed

    def rows(self, step: int) -> list[int]:
        """Indices of the rows of `step`, which counts from 1. An epoch's last may be short."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        first = batch * self._batch_size
        return _shuffled(self._row_count, self._seed, epoch)[first : first + self._batch_size]


class DataLoader(BatchOrder):
    """The examples of each step."""

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        super().__init__(len(examples), batch_size, seed)
        self.examples = examples

    def of_step(self, step: int) -> list[Example]:
        return [self.examples[index] for index in self.rows(step)]

    def neighbours(self, step: int) -> list[Example | None]:
        """For each row of a step, the one before it in its batch of the first epoch, if any."""
        pairs = ((row, int(self._before[row])) for row in self.rows(step))
        return [None if other == row else self.examples[other] for row, other in pairs]

    @cached_property
    def _before(self) -> np.ndarray:
        indices = np.empty(len(self.examples), np.int64)
        for rows in map(self.rows, range(1, self.steps_per_epoch + 1)):
            indices[rows] = np.roll(rows, 1)
        return indices


@lru_cache(maxsize=4)
def _shuffled(row_count: int, seed: int, epoch: int) -> list[int]:
    # Seeding with the sum would give one run's second epoch to the next seed as its first.
    return random.Random(f"{seed}/{epoch}").sample(range(row_count), row_count)
