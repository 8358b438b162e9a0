"""Calling a user's reward function, and finding the completion at fault when it fails."""

import inspect
import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from itertools import chain, groupby
from typing import Any, NamedTuple

from snugfit.config.load import callable_name
from snugfit.config.plugins import load_function
from snugfit.distributed.ranks import Ranks
from snugfit.errors import InputError, RewardError
from snugfit.rewards.answers import BUILT_IN, built_in
from snugfit.rewards.calls import LATE, Call, Failure, Logged, Outcome, finish
from snugfit.rewards.completions import Completion, Group

log = logging.getLogger(__name__)

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_FROM_TRAINER = ("trainer_state", "log_metric", "log_extra")
_MOST_HANGS = 3
_FAILURES_SHOWN = 3
_FIRST_CALL_SECONDS = 600
_SLOWDOWN = 4
_PACES_KEPT = 10


class _Verdict(NamedTuple):
    outcome: Outcome
    columns: dict[str, Any]


class RewardFunction:
    """A function with TRL's signature, plain or async."""

    def __init__(self, given: str | Callable[..., Any], timeout: float, ranks: Ranks) -> None:
        function = _find(given) if isinstance(given, str) else given
        self.name = callable_name(function)
        self._function, self._timeout, self._ranks = function, timeout, ranks
        self._parameters = inspect.signature(function).parameters
        self._paces: deque[float] = deque(maxlen=_PACES_KEPT)
        """The seconds for each completion in the last sound calls."""
        self.last_step_was_sound = False
        self.trainer_state: Any = None
        self.logged = Logged()
        """By the calls whose values the last `score` gave, with a column entry for each value."""

    def check_columns(self, columns: Collection[str]) -> None:
        given = {*_ALWAYS_GIVEN, *_FROM_TRAINER, *columns} - {"prompt"}
        for name, parameter in self._parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not variadic and name not in given:
                offered = ", ".join([*_ALWAYS_GIVEN, *(c for c in columns if c != "prompt")])
                raise InputError(f"The reward {self.name} takes {name}, but is given {offered}.")

    def start(self, groups: Sequence[Group]) -> Call | None:
        """The first call, on this rank's share. Several may `finish` together before `score`."""
        own = [*chain(*groups)]
        return self._start(own) if own else None

    def score(self, groups: Sequence[Group], first: Call | None = None) -> list[float | None]:
        """For each completion of all ranks: None where it got no reward, NaN where that failed."""
        own, sizes = [*chain(*groups)], [(group[0].example.row, len(group)) for group in groups]
        found = self._verdicts(own, first or self._call(own)) if own else ([], [])
        gathered, ranks = self._ranks.gather((sizes, *found)), self._ranks.size
        shares = [iter(share) for _, share, _ in gathered]
        sizes = [
            gathered[i % ranks][0][i // ranks] for i in range(sum(len(g[0]) for g in gathered))
        ]
        verdicts = [next(shares[i % ranks]) for i, (_, n) in enumerate(sizes) for _ in range(n)]
        names = dict.fromkeys(name for verdict in verdicts for name in verdict.columns)
        self.logged = Logged(
            [metric for *_, metrics in gathered for metric in metrics],
            {name: [verdict.columns.get(name) for verdict in verdicts] for name in names},
        )
        outcomes = [verdict.outcome for verdict in verdicts]
        self._report_failures(sizes, outcomes)
        return [math.nan if isinstance(outcome, Failure) else outcome for outcome in outcomes]

    def _report_failures(self, groups: list[tuple[int, int]], outcomes: list[Outcome]) -> None:
        """Each group is its row in the file, and its size."""
        rows = (row for row, size in groups for _ in range(size))
        failures = [
            f"The reward {self.name} {outcome} on a completion of row {row}."
            for row, outcome in zip(rows, outcomes, strict=True)
            if isinstance(outcome, Failure)
        ]
        sound = 2 * len(failures) <= len(outcomes)
        # One bad row is all of a small step, and stopping there would stop every resume too.
        isolated = self.last_step_was_sound and len(failures) <= max(
            (n for _, n in groups), default=0
        )
        self.last_step_was_sound = sound
        if not sound and not isolated:
            if outcomes.count(LATE) == len(failures):
                raise RewardError(
                    f"The reward {self.name} is too slow or hangs: it {LATE}, which is "
                    f"{self._timeout:g} s for a completion, on {len(failures)} of {len(outcomes)}."
                )
            raise RewardError(f"{failures[0]} It failed on {len(failures)} of {len(outcomes)}.")
        for failure in failures[:_FAILURES_SHOWN]:
            log.warning("%s That value is left out.", failure)
        if len(failures) > _FAILURES_SHOWN:
            log.warning("So are %d more.", len(failures) - _FAILURES_SHOWN)

    def _verdicts(
        self, completions: Sequence[Completion], call: Call
    ) -> tuple[list[_Verdict], list[tuple[str, float]]]:
        """With the metrics that the function logged."""
        outcomes: list[Outcome] = [None] * len(completions)
        passed: Sequence[int] = range(len(completions))
        if isinstance(call.result, Failure) and len(completions) > 1:
            outcomes = self._one_by_one(completions)
            passed = [i for i in passed if not isinstance(outcomes[i], Failure)]
            if not passed:
                return [_Verdict(outcome, {}) for outcome in outcomes], []
            if call.result is LATE and len(passed) == len(completions):
                log.warning(
                    "The reward %s was stopped after %.3g s on %d completions, though each is "
                    "quick enough alone. It is called again, with more time.",
                    *(self.name, call.seconds, call.count),
                )
            # A reward may compare completions, so those that passed are scored together again.
            call = self._call([completions[i] for i in passed], trusted=True)

        verdicts = [_Verdict(outcome, {}) for outcome in outcomes]
        if isinstance(call.result, Failure):
            # No one completion is at fault. Once is bad luck, but twice is the function's doing.
            for index in passed:
                verdicts[index] = _Verdict(call.result, {})
            return verdicts, []
        self._paces.append(call.seconds / call.count)
        columns = self._whole_columns(call)
        for place, index in enumerate(passed):
            own = {name: values[place] for name, values in columns.items()}
            verdicts[index] = _Verdict(call.result[place], own)
        return verdicts, call.logged.metrics

    def _one_by_one(self, completions: Sequence[Completion]) -> list[Outcome]:
        """Hangs cost time: a few in a row give up on a prompt, and a few such prompts on all."""
        outcomes: list[Outcome] = []
        hopeless_prompts = 0
        for _, group in groupby(completions, lambda completion: id(completion.example)):
            own: list[Outcome] = []
            for completion in group:
                given_up = max(own[-_MOST_HANGS:].count(LATE), hopeless_prompts) >= _MOST_HANGS
                alone = LATE if given_up else self._call([completion]).result
                own += [alone] if isinstance(alone, Failure) else alone
            hopeless_prompts = hopeless_prompts + 1 if own.count(LATE) == len(own) else 0
            outcomes += own
        return outcomes

    def _whole_columns(self, call: Call) -> dict[str, list[Any]]:
        columns = call.logged.columns
        for name in [name for name, values in columns.items() if len(values) != call.count]:
            log.warning(
                "The reward %s gave log_extra %d values of %s for %d completions.",
                *(self.name, len(columns.pop(name)), name, call.count),
            )
        return columns

    def _limit(self, count: int, trusted: bool) -> float:
        """The timeout for each completion. One hang must not use up a whole batch's time, so
        beyond the first they get only what the function has been seen to need."""
        if trusted:
            return self._timeout * count
        spare = _SLOWDOWN * max(self._paces) * count if self._paces else _FIRST_CALL_SECONDS
        return min(self._timeout * count, self._timeout + spare)

    def _call(self, completions: Sequence[Completion], trusted: bool = False) -> Call:
        """They are `trusted` if each has passed alone."""
        call = self._start(completions, trusted)
        finish([call])
        return call

    def _start(self, completions: Sequence[Completion], trusted: bool = False) -> Call:
        arguments = self._arguments(completions)

        def run(logged: Logged) -> Any:
            own = (self.trainer_state, logged.log_metric, logged.log_extra)
            from_trainer = {k: v for k, v in zip(_FROM_TRAINER, own, strict=True) if self._takes(k)}
            return self._function(**arguments | from_trainer)

        return Call(run, len(completions), self._limit(len(completions), trusted))

    def _arguments(self, completions: Sequence[Completion]) -> dict[str, Any]:
        columns = {name for c in completions for name in c.example.columns} - {"prompt"}
        arguments = {name: [c.example.columns.get(name) for c in completions] for name in columns}
        is_checker = self._function in BUILT_IN.values()
        arguments |= {
            "prompts": [c.prompt for c in completions],
            "completions": [c.conclusion if is_checker else c.content for c in completions],
            "completion_ids": [list(c.ids) for c in completions],
        }
        # Copies, one for each completion: a function that edits them must not edit the data.
        return {
            name: [deepcopy(value) for value in values] if name != "completion_ids" else values
            for name, values in arguments.items()
            if self._takes(name)
        }

    def _takes(self, name: str) -> bool:
        parameters = self._parameters
        return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _find(name: str) -> Callable[..., Any]:
    if name in BUILT_IN:
        return built_in(name)
    if name.endswith(".py") or not {".", ":"} & set(name):
        raise InputError(
            f"--reward takes FILE.py:FUNCTION, answer or math, or a dotted name such as "
            f"trl.rewards.accuracy_reward, not {name!r}."
        )
    return load_function(name)
