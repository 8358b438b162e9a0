"""One call of a reward function under a time limit, and what came of it."""

import asyncio
import inspect
import json
import math
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from snugfit.errors import first_line
from snugfit.rewards.awaiting import wait_for
from snugfit.rewards.deadline import DeadlinePassed, interrupted_after

# Cancelling is gentler than a signal, so it gets a head start.
_SECONDS_TO_CANCEL = 0.2


class Failure(str):
    """Takes the place of a reward, and says what went wrong."""


LATE = Failure("ran past --reward-timeout")
Outcome = float | None | Failure


@dataclass
class Logged:
    """What a function gave to TRL's two logging callbacks."""

    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        text = json.dumps(list(values), default=_as_json, skipkeys=True)
        self.columns.setdefault(str(column), []).extend(json.loads(text, parse_constant=str))


class Call:
    """Making one calls the function. If that is async, `finish` has yet to await it."""

    def __init__(
        self, function: Callable[[], Any], logged: Logged, count: int, limit: float
    ) -> None:
        self.count, self.limit = count, limit
        self.logged, self.seconds = logged, 0.0
        self.result: list[Outcome] | Failure = LATE
        self.pending: Awaitable[Any] | None = None
        with self._watched():
            interrupted_after(limit, lambda: self._take(function()))

    async def wait(self) -> None:
        assert self.pending is not None
        with self._watched():
            async with asyncio.timeout(self.limit - self.seconds):
                self._take(await self.pending)

    def _take(self, returned: Any) -> None:
        if inspect.isawaitable(returned):
            self.pending = returned
        else:
            self.result = _outcomes(returned, self.count)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except DeadlinePassed:
            self.result = LATE
        # Generated code may call exit().
        except (Exception, asyncio.CancelledError, SystemExit) as error:
            self.result = Failure(f"raised {first_line(error)}")
        self.seconds += time.monotonic() - start
        if self.seconds >= self.limit:  # it may have caught the interruption, and made values up
            self.result = LATE
            _restart_trls_grader()


def finish(calls: Sequence[Call | None]) -> None:
    """Await those that are async, all at once."""
    waiting = [call for call in calls if call and call.pending is not None]

    async def together() -> None:
        await asyncio.gather(*(call.wait() for call in waiting))

    if waiting:
        limit = max(call.limit for call in waiting) + _SECONDS_TO_CANCEL
        with suppress(DeadlinePassed):
            interrupted_after(limit, lambda: wait_for(together()))


def _restart_trls_grader() -> None:
    """Left in mid-answer, its process would give each later completion the grade of the last."""
    grader = getattr(sys.modules.get("trl.rewards.accuracy_rewards"), "_grader", None)
    if process := getattr(grader, "_process", None):
        process.kill()
        process.wait()


def _outcomes(returned: Any, count: int) -> list[Outcome] | Failure:
    if isinstance(returned, str | Mapping | set) or not np.iterable(returned):
        return Failure(f"returned a {type(returned).__name__} and not a list")
    values = list(returned)
    if len(values) != count:
        return Failure(f"returned {len(values)} values in place of {count}")
    return [_checked(value) for value in values]


def _checked(value: Any) -> Outcome:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str) and math.isfinite(number := float(value)):
            return number
    return Failure(f"returned {value!r:.40}")


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
