"""Calling a user's reward function, and finding the completion at fault when it fails."""

import inspect
import logging
import math
from asyncio import CancelledError
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError, RewardError, first_line
from snugfit.options import callable_name
from snugfit.plugins import is_plugin, load_function
from snugfit.rewards.answers import built_in
from snugfit.rewards.awaiting import wait_for
from snugfit.rewards.completions import Completion, Group
from snugfit.rewards.deadline import DeadlinePassed, deadline

log = logging.getLogger(__name__)

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_STATE = "trainer_state"
_MOST_HANGS = 3
_FAILURES_SHOWN = 3


class _Failure(str):
    """Takes the place of a reward, and says what went wrong."""


_HANG = _Failure("ran past --reward-timeout")
_Outcome = float | None | _Failure


class RewardFunction:
    """A function with TRL's signature, plain or async."""

    def __init__(self, given: str | Callable[..., Any], timeout: float, ranks: Ranks) -> None:
        function = given
        if isinstance(function, str):
            function = load_function(function) if is_plugin(function) else built_in(function)
        self.name = callable_name(function)
        self._function, self._timeout, self._ranks = function, timeout, ranks
        self._parameters = inspect.signature(function).parameters
        self.last_step_was_sound = False
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=0)
        """As much of TRL's as rewards read, for a function that names it."""

    def check_columns(self, columns: Collection[str]) -> None:
        for name, parameter in self._parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            needed = parameter.default is parameter.empty and not variadic
            if needed and (name == "prompt" or name not in (*_ALWAYS_GIVEN, _STATE, *columns)):
                offered = ", ".join([*_ALWAYS_GIVEN, *(c for c in columns if c != "prompt")])
                raise InputError(f"The reward {self.name} takes {name}, but is given {offered}.")

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        """For each completion: None where the function gave no reward, NaN where it failed."""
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
        sound = 2 * len(failures) <= len(outcomes)
        # One bad row is all of a small step, and stopping there would stop every resume too.
        isolated = self.last_step_was_sound and len(failures) <= max(map(len, groups), default=0)
        self.last_step_was_sound = sound
        if not sound and not isolated:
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
        outcomes = self._one_by_one(completions)

        # A reward may compare completions, so those that passed are scored together again.
        passed = [i for i, outcome in enumerate(outcomes) if not isinstance(outcome, _Failure)]
        again = self._attempt([completions[i] for i in passed]) if passed else []
        if isinstance(again, _Failure):
            # No one completion is at fault. Once is bad luck, but twice is the function's doing.
            again = [again] * len(passed)
        for index, outcome in zip(passed, again, strict=True):
            outcomes[index] = outcome
        return outcomes

    def _one_by_one(self, completions: Sequence[Completion]) -> list[_Outcome]:
        """Hangs cost time: a few in a row give up on a prompt, and a few such prompts on all."""
        outcomes: list[_Outcome] = []
        hopeless_prompts = 0
        for _, group in groupby(completions, lambda completion: id(completion.example)):
            own: list[_Outcome] = []
            for completion in group:
                given_up = max(own[-_MOST_HANGS:].count(_HANG), hopeless_prompts) >= _MOST_HANGS
                alone = _HANG if given_up else self._attempt([completion])
                own += [alone] if isinstance(alone, _Failure) else alone
            hopeless_prompts = hopeless_prompts + 1 if own.count(_HANG) == len(own) else 0
            outcomes += own
        return outcomes

    def _attempt(self, completions: Sequence[Completion]) -> list[_Outcome] | _Failure:
        try:
            with deadline(self._timeout):
                result = self._function(**self._arguments(completions))
                if inspect.isawaitable(result):
                    result = wait_for(result)
                if isinstance(result, Iterator):
                    result = list(result)
        except DeadlinePassed:
            return _HANG
        except (Exception, CancelledError, SystemExit) as error:  # generated code may call exit()
            return _Failure(f"raised {first_line(error)}")
        values = _as_list(result)
        if values is None:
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
        state = {_STATE: self.trainer_state} if _STATE in self._parameters else {}
        # Copies, one for each completion: a function that edits them must not edit the data.
        return state | {
            name: [deepcopy(value) for value in values] if name != "completion_ids" else values
            for name, values in arguments.items()
            if takes_all or name in self._parameters
        }


def _as_list(result: Any) -> list[Any] | None:
    try:
        return None if isinstance(result, str | Mapping | set) else list(result)
    except TypeError:
        return None


def _checked(value: Any) -> _Outcome:
    if value is None:
        return None
    try:
        if not isinstance(value, str) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    return _Failure(f"returned {value!r:.40}")
