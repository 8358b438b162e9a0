"""The time that a run has left, from what its steps and evaluations have taken."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from time import monotonic

_STEPS_AVERAGED = 20


class Pace:
    """A step's time is all that passes outside evaluations, so it includes checkpoints."""

    def __init__(self, steps: int, eval_every: int | None) -> None:
        self._steps, self._eval_every = steps, eval_every or steps
        self._step_seconds: deque[float] = deque(maxlen=_STEPS_AVERAGED)
        self._evaluation_seconds, self._counted, self._since = 0.0, 0, monotonic()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        start = monotonic()
        yield
        self._evaluation_seconds = monotonic() - start
        self._since += self._evaluation_seconds

    def seconds_left(self, done: int) -> float:
        """Call after each step."""
        if self._counted == 1:  # the first also filled caches
            self._step_seconds.clear()
        now = monotonic()
        self._step_seconds.append(now - self._since)
        self._counted, self._since = self._counted + 1, now
        left, every = self._steps - done, self._eval_every
        evaluations = math.ceil(self._steps / every) - done // every if left else 0
        return left * fmean(self._step_seconds) + evaluations * self._evaluation_seconds
