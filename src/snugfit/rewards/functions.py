"""Calling a user's reward function, and finding the completion at fault when it fails."""

import asyncio
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import CancelledError
from copy import deepcopy
from functools import cache
from threading import Thread
from typing import Any

from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError, RewardError, first_line
from snugfit.options import callable_name
from snugfit.plugins import is_plugin, load_plugin
from snugfit.rewards.answers import built_in
from snugfit.rewards.completions import Completion, Group
from snugfit.rewards.deadline import DeadlinePassed, deadline

log = logging.getLogger(__name__)

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_MOST_HANGS = 3
_FAILURES_SHOWN = 3


class _Failure(str):
    """Takes the place of a reward, and says what went wrong."""


_HANG = _Failure("ran past --reward-timeout")
_Outcome = float | None | _Failure


class RewardFunction:
    """Has TRL's signature. An async one runs on a single event loop for the whole run."""

    def __init__(self, given: str | Callable[..., Any], timeout: float, ranks: Ranks) -> None:
        function: Any = given
        if isinstance(given, str):
            function = load_plugin(given) if is_plugin(given) else built_in(given)
        if not callable(function):
            raise InputError(f"The reward {given} is not a function.")
        self.name = callable_name(function)
        self._function, self._timeout, self._ranks = function, timeout, ranks
        self._parameters = inspect.signature(function).parameters

    def check_columns(self, columns: Collection[str]) -> None:
        for name, parameter in self._parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            needed = parameter.default is parameter.empty and not variadic
            if needed and (name == "prompt" or name not in (*_ALWAYS_GIVEN, *columns)):
                offered = ", ".join([*_ALWAYS_GIVEN, *(c for c in columns if c != "prompt")])
                raise InputError(f"The reward {self.name} takes {name}, but is given {offered}.")

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        """One reward for each completion: None where the function gave none, NaN where it failed."""
        ranks = self._ranks
        own = [completion for group in ranks.share(groups) for completion in group]
        shares = [iter(share) for share in ranks.gather(self._outcomes(own) if own else [])]
        outcomes = [
            (completion, next(shares[index % ranks.size]))
            for index, group in enumerate(groups)
            for completion in group
        ]
        failures = [
            f"The reward {self.name} {outcome} on a completion of row {completion.example.row}."
            for completion, outcome in outcomes
            if isinstance(outcome, _Failure)
        ]
        if 2 * len(failures) > len(outcomes):
            raise RewardError(f"{failures[0]} It failed on {len(failures)} of {len(outcomes)}.")
        for failure in failures[:_FAILURES_SHOWN]:
            log.warning("%s That sample is left out.", failure)
        if len(failures) > _FAILURES_SHOWN:
            log.warning("So are %d more.", len(failures) - _FAILURES_SHOWN)
        return [math.nan if isinstance(outcome, _Failure) else outcome for _, outcome in outcomes]

    def _outcomes(self, completions: Sequence[Completion]) -> list[_Outcome]:
        together = self._attempt(completions)
        if not isinstance(together, _Failure):
            return together
        if len(completions) == 1:
            return [together]
        outcomes: list[_Outcome] = []
        for completion in completions:
            given_up = outcomes.count(_HANG) >= _MOST_HANGS
            alone = _HANG if given_up else self._attempt([completion])
            outcomes += [alone] if isinstance(alone, _Failure) else alone
        if not any(isinstance(outcome, _Failure) for outcome in outcomes):
            # No completion is at fault. Once is bad luck, but twice is the function's doing.
            together = self._attempt(completions)
            return [together] * len(completions) if isinstance(together, _Failure) else together
        return outcomes

    def _attempt(self, completions: Sequence[Completion]) -> list[_Outcome] | _Failure:
        try:
            with deadline(self._timeout):
                result = self._function(**self._arguments(completions))
                if inspect.isawaitable(result):
                    result = _wait_for(result)
        except DeadlinePassed:
            return _HANG
        except (Exception, CancelledError) as error:
            return _Failure(f"raised {first_line(error)}")
        try:
            values = list(result)
        except TypeError:
            return _Failure(f"returned a {type(result).__name__} and not a list")
        if len(values) != len(completions):
            return _Failure(f"returned {len(values)} values in place of {len(completions)}")
        return [_checked(value) for value in values]

    def _arguments(self, completions: Sequence[Completion]) -> dict[str, Any]:
        columns = {name for c in completions for name in c.example.columns} - {"prompt"}
        arguments = {name: [c.example.columns.get(name) for c in completions] for name in columns}
        arguments |= {
            "prompts": [c.prompt for c in completions],
            "completions": [c.content for c in completions],
            "completion_ids": [list(c.ids) for c in completions],
        }
        takes_all = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        # Copies, one for each completion: a function that edits them must not edit the data.
        return {
            name: [deepcopy(value) for value in values] if name != "completion_ids" else values
            for name, values in arguments.items()
            if takes_all or name in self._parameters
        }


def _checked(value: Any) -> _Outcome:
    if value is None:
        return None
    try:
        if not isinstance(value, str) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    return _Failure(f"returned {value!r:.40}")


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await awaitable

    future = asyncio.run_coroutine_threadsafe(wait(), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """In a thread of its own, since a notebook's main thread already runs one."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop
