"""Command-line flags, made from the options' declarations."""

import argparse
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, Literal, NoReturn, get_args, get_origin

from snugfit.config import MethodOptions
from snugfit.config.load import declared_options, flag, sections_of
from snugfit.errors import InputError


class Parser(argparse.ArgumentParser):
    """Collects a job's flags as text, and only those given. `config` has defaults and checks."""

    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(prog, usage, description, allow_abbrev=False)
        self._job_flags: set[str] = set()

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def add_options(self, algorithm: type[MethodOptions]) -> None:
        self.argument_default = argparse.SUPPRESS
        self.add_argument("--config", metavar="FILE", help="Options as YAML. Flags override it.")
        for section in sections_of(algorithm).values():
            group = self.add_argument_group((section.__doc__ or "Method").splitlines()[0])
            for field, declared in declared_options(section):
                default = algorithm.defaults.get(field.name, field.default)
                meaning = field.metadata.get("help", "")
                if default not in (None, (), "", False) or type(default) in (int, float):
                    meaning += f" Default: {default}."
                added = group.add_argument(
                    flag(field.name), help=meaning.replace("%", "%%"), **_form(declared)
                )
                self._job_flags.update(added.option_strings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses a near miss of the command's own flags. `config` knows more about the job's."""
        known, others = super().parse_known_args(args, namespace)
        for name in _flags_among(others):
            nearest = get_close_matches(name, self._option_string_actions, n=1)
            if nearest and nearest[0] not in self._job_flags:
                raise InputError(f"{self.prog} has no option {name}. Did you mean {nearest[0]}?")
        return known, others

    def values(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Flags that it does not know are passed on too, to be refused with a suggestion."""
        known, others = self.parse_known_args([_with_hyphens(word) for word in arguments])
        unknown = [name[2:] for name in _flags_among(others)]
        if others and not unknown:
            self.error(f"unexpected {others[0]!r}")
        return vars(known) | {name.replace("-", "_"): None for name in unknown}


def _flags_among(words: Sequence[str]) -> list[str]:
    return [word.partition("=")[0] for word in words if word.startswith("--")]


def _form(declared: Any) -> dict[str, Any]:
    if declared is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(declared) is tuple:
        return {"action": "extend", "nargs": "+", "metavar": "X"}
    for candidate in (declared, *get_args(declared)):
        if get_origin(candidate) is Literal:
            return {"metavar": "|".join(get_args(candidate))}
    return {"metavar": "X"}


def _with_hyphens(word: str) -> str:
    """Other trainers' flags have underscores, and fingers remember."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
