"""Which rows each step trains on."""

import math
import random
from functools import lru_cache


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


@lru_cache(maxsize=4)
def _shuffled(row_count: int, seed: int, epoch: int) -> list[int]:
    # Seeding with the sum would give one run's second epoch to the next seed as its first.
    return random.Random(f"{seed}/{epoch}").sample(range(row_count), row_count)
