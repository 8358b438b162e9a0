"""A run's tools, environments and reply function, with TRL's contract for the first two."""

import inspect
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from snugfit.chat.examples import Tools
from snugfit.chat.images import opened
from snugfit.config import EpisodeOptions
from snugfit.config.load import callable_name
from snugfit.config.plugins import load_function
from snugfit.episodes.workers import Worker
from snugfit.errors import InputError, first_line

Function = Callable[..., Any]
Columns = Mapping[str, Any]


class Environment:
    """An instance of the user's class. It is made, and always called, in a thread of its own."""

    def __init__(self, factory: Function) -> None:
        self.worker = Worker()
        try:
            self.instance = self.worker.call(factory, None)
        except Exception as error:
            name = callable_name(factory)
            raise InputError(f"The environment {name}() raised {first_line(error)}.") from error
        self.name = type(self.instance).__name__
        # From the class, since listing the instance's members would run its properties.
        names = [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction)]
        if "reset" not in names:
            raise InputError(f"The environment {self.name} has no method reset(**row).")
        self.has_reward = "get_reward" in names
        public = (n for n in names if not n.startswith("_") and n not in ("reset", "get_reward"))
        self.tools = {name: getattr(self.instance, name) for name in public}


class Toolkit:
    """Loads the user's code when it is first needed. Environments are pooled, and reused."""

    def __init__(self, options: EpisodeOptions) -> None:
        self.options = options

    @cached_property
    def tools(self) -> dict[str, Function]:
        functions = [*map(_loaded, self.options.tools)]
        for name, count in Counter(map(callable_name, functions)).items():
            if count > 1:
                raise InputError(f"--tools has {count} functions named {name}.")
        return {callable_name(function): function for function in functions}

    @cached_property
    def reply(self) -> Function | None:
        return None if self.options.reply is None else _loaded(self.options.reply)

    @cached_property
    def schemas(self) -> dict[str | None, Tools]:
        """What each environment's prompts offer, by its name. A single one has none."""
        methods = {name: pool[0].tools for name, pool in self._pools.items()} or {None: {}}
        return {
            name: tuple(map(_schema, (self.tools | own).values())) for name, own in methods.items()
        }

    @cached_property
    def all_schemas(self) -> Tools:
        """Rows are measured with these, so that a limit holds in any environment."""
        return tuple({repr(one): one for some in self.schemas.values() for one in some}.values())

    def rewards(self, timeout: float) -> list[Function]:
        """A reward function for each class of environment that has `get_reward`."""
        firsts = (pool[0] for pool in self._pools.values())
        kinds = dict.fromkeys(type(one.instance) for one in firsts if one.has_reward)
        return [self._reward_of(kind, timeout) for kind in kinds]

    def name_in(self, columns: Columns) -> str | None:
        """Of a row's environment."""
        if None in self.schemas:
            return None
        if not isinstance(name := columns.get("environment"), str) or name not in self.schemas:
            raise InputError(f"its environment is {name!r}, and not one of {[*self.schemas]}.")
        return name

    def check(self, columns: Columns) -> None:
        """Refuse a row that no episode could begin from."""
        if isinstance(columns["prompt"], str):
            raise InputError(
                "its prompt is a plain string, and an episode is a conversation. "
                "Give a list of messages, or read it as a question with --columns question=COLUMN."
            )
        if pool := self._pools.get(self.name_in(columns)):
            with_columns(pool[0].instance.reset, dict.fromkeys(columns))
        if self.reply is not None:
            with_columns(self.reply, dict.fromkeys((*columns, "messages")))

    def lend(self, names: Sequence[str | None]) -> list[Environment | None]:
        """An environment for each of a rollout's episodes. The next rollout gets the same again."""
        with _keeping_random_state():
            for name, pool in self._pools.items():
                pool[:] = [one for one in pool if not one.worker.has_hung]
                missing = names.count(name) - len(pool)
                pool += [Environment(self._factories[name]) for _ in range(missing)]
        idle = {name: iter(pool) for name, pool in self._pools.items()}
        return [next(idle[name]) if idle else None for name in names]

    @cached_property
    def _factories(self) -> dict[str | None, Function]:
        return {name: _loaded(given) for name, given in self.options.factories.items()}

    @cached_property
    def _pools(self) -> dict[str | None, list[Environment]]:
        return {name: [Environment(factory)] for name, factory in self._factories.items()}

    def _reward_of(self, kind: Any, timeout: float) -> Function:
        def reward(environments: Sequence[Any]) -> list[Any]:
            workers = {
                id(one.instance): one.worker for pool in self._pools.values() for one in pool
            }
            return [
                workers[id(one)].call(one.get_reward, timeout) if type(one) is kind else None
                for one in environments
            ]

        reward.__name__ = kind.__name__
        return reward


def with_columns(function: Function, columns: Columns) -> Callable[[], Any]:
    """The function, bound to copies of the columns that it takes."""
    signature = inspect.signature(function)
    takes_all = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
    taken = {k: v for k, v in columns.items() if takes_all or k in signature.parameters}
    try:
        signature.bind(**taken)
    except TypeError as error:
        given = ", ".join(columns)
        raise InputError(f"{callable_name(function)} is given {given}, and is {error}.") from None
    return partial(function, **opened(deepcopy(taken), {}))


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """A resumed run makes its environments at another step, which must not change later draws."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python)
    np.random.set_state(numpy)


def _loaded(given: str | Function) -> Function:
    return load_function(given) if isinstance(given, str) else given


def _schema(tool: Function) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # a slow import

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise InputError(
            f"The tool {callable_name(tool)} needs type hints, and a docstring that describes each "
            f"argument under `Args:`. {first_line(error)}"
        ) from error
