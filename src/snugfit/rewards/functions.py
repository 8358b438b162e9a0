"""Calling a user's reward function, and finding the completion at fault when it fails."""

import inspect
import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from itertools import chain, groupby, zip_longest
from typing import Any

from snugfit.chat.images import image_files, opened
from snugfit.config.load import callable_name
from snugfit.config.plugins import load_function
from snugfit.distributed.ranks import Ranks
from snugfit.errors import InputError, RewardError
from snugfit.images.files import ImageFile
from snugfit.rewards.answers import BUILT_IN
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

_Verdict = tuple[Outcome, dict[str, Any]]
"""With the completion's value in each column that the function logged."""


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

    def score(self, groups: Sequence[Group], first: Call | None = None) -> list[float | None]:
        """For each completion of all ranks: None where it got no reward, NaN where that failed."""
        own = [*chain(*groups)]
        found, metrics = self._verdicts(own, first or self._call(own)) if own else ([], [])
        left = iter(found)
        share = [[(one.example.row, *next(left)) for one in group] for group in groups]
        shares, logs = zip(*self._ranks.gather((share, metrics)), strict=True)
        dealt = [group for turn in zip_longest(*shares) for group in turn if group]
        rows, outcomes, columns = ([one[i] for one in chain(*dealt)] for i in range(3))
        names = dict.fromkeys(chain(*columns))
        logged = {name: [own.get(name) for own in columns] for name in names}
        self.logged = Logged([*chain(*logs)], logged)
        self._report_failures(rows, outcomes, max(map(len, dealt), default=0))
        return [math.nan if isinstance(outcome, Failure) else outcome for outcome in outcomes]

    def _report_failures(self, rows: list[int], outcomes: list[Outcome], group_size: int) -> None:
        failures = [
            f"The reward {self.name} {outcome} on a completion of row {row}."
            for row, outcome in zip(rows, outcomes, strict=True)
            if isinstance(outcome, Failure)
        ]
        sound = 2 * len(failures) <= len(outcomes)
        # One bad row is all of a small step, and stopping there would stop every resume too.
        isolated = self.last_step_was_sound and len(failures) <= group_size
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
        verdicts: list[_Verdict] = [(None, {})] * len(completions)
        passed: Sequence[int] = range(len(completions))
        if isinstance(call.result, Failure) and len(completions) > 1:
            verdicts = [(outcome, {}) for outcome in self._one_by_one(completions)]
            passed = [i for i in passed if not isinstance(verdicts[i][0], Failure)]
            if not passed:
                return verdicts, []
            if call.result is LATE and len(passed) == len(completions):
                log.warning(
                    "The reward %s was stopped after %.3g s on %d completions, though each is "
                    "quick enough alone. It is called again, with more time.",
                    *(self.name, call.seconds, call.count),
                )
            # A reward may compare completions, so those that passed are scored together again.
            call = self._call([completions[i] for i in passed], trusted=True)

        if isinstance(call.result, Failure):
            # No one completion is at fault. Once is bad luck, but twice is the function's doing.
            for index in passed:
                verdicts[index] = call.result, {}
            return verdicts, []
        self._paces.append(call.seconds / call.count)
        columns = call.logged.columns
        for name in [name for name, values in columns.items() if len(values) != call.count]:
            log.warning(
                "The reward %s gave log_extra %d values of %s for %d completions.",
                *(self.name, len(columns.pop(name)), name, call.count),
            )
        for place, index in enumerate(passed):
            verdicts[index] = call.result[place], {name: columns[name][place] for name in columns}
        return verdicts, call.logged.metrics

    def _one_by_one(self, completions: Sequence[Completion]) -> list[Outcome]:
        """Hangs cost time: a few in a row give up on a prompt, and a few such prompts on all."""
        outcomes: list[Outcome] = []
        hopeless_prompts = 0
        for _, group in groupby(completions, lambda completion: completion.example.row):
            own: list[Outcome] = []
            for completion in group:
                given_up = max(own[-_MOST_HANGS:].count(LATE), hopeless_prompts) >= _MOST_HANGS
                alone = LATE if given_up else self._call([completion]).result
                own += [alone] if isinstance(alone, Failure) else alone
            hopeless_prompts = hopeless_prompts + 1 if own.count(LATE) == len(own) else 0
            outcomes += own
        return outcomes

    def _call(self, completions: Sequence[Completion], trusted: bool = False) -> Call:
        call = self.start(completions, trusted)
        finish([call])
        return call

    def start(self, completions: Sequence[Completion], trusted: bool = False) -> Call:
        """A call, which may `finish` beside others. They are `trusted` if each has passed alone."""
        arguments, logged = self._arguments(completions), Logged()
        own = (self.trainer_state, logged.log_metric, logged.log_extra)
        arguments |= {k: v for k, v in zip(_FROM_TRAINER, own, strict=True) if self._takes(k)}
        # One hang must not use up a whole batch's time, so beyond the first completion's timeout
        # the rest get only what the function has been seen to need.
        count, timeout = len(completions), self._timeout
        spare = _SLOWDOWN * max(self._paces) * count if self._paces else _FIRST_CALL_SECONDS
        limit = min(timeout * count, math.inf if trusted else timeout + spare)
        return Call(partial(self._function, **arguments), logged, count, limit)

    def _arguments(self, completions: Sequence[Completion]) -> dict[str, Any]:
        columns = {name for c in completions for name in c.example.columns} - {"prompt"}
        arguments = {name: [c.example.columns.get(name) for c in completions] for name in columns}
        is_checker = self._function in BUILT_IN.values()
        has_images = any(image_files(c.prompt) for c in completions)
        arguments |= {
            "prompts": [c.prompt for c in completions],
            "completions": [c.conclusion if is_checker else c.content for c in completions],
            "completion_ids": [list(c.ids) for c in completions],
        }
        environments = [c.transcript and c.transcript.environment for c in completions]
        if any(environment is not None for environment in environments):
            arguments["environments"] = environments
        decoded: dict[ImageFile, Any] = {}

        def copies(values: list[Any]) -> list[Any]:
            """One for each completion: a function that edits them must not edit the data."""
            own = [*map(deepcopy, values)]
            return opened(own, decoded) if has_images and not is_checker else own

        return {
            name: values if name in ("completion_ids", "environments") else copies(values)
            for name, values in arguments.items()
            if self._takes(name)
        }

    def _takes(self, name: str) -> bool:
        parameters = self._parameters
        return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _find(name: str) -> Callable[..., Any]:
    if name == "math" and find_spec("math_verify") is None:
        raise InputError('--reward math needs an extra: pip install "math-verify>=0.8"')
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name.endswith(".py") or not {".", ":"} & set(name):
        raise InputError(
            f"--reward takes FILE.py:FUNCTION, answer or math, or a dotted name such as "
            f"trl.rewards.accuracy_reward, not {name!r}."
        )
    return load_function(name)
