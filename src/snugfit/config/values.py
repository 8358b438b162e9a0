"""Turning what a user wrote, as a flag, in YAML or in Python, into a value of a declared type."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from snugfit.errors import InputError

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_WORDS = {"true": True, "false": False, "null": None}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True, eq=False, repr=False)
class RowsInMemory:
    """A list of rows or a `datasets.Dataset`, given in Python where a file's name could stand."""

    rows: Any

    def __repr__(self) -> str:
        return f"<{len(self.rows)} rows in memory>"


def convert(value: Any, declared: Any, name: str) -> Any:
    try:
        return _convert(value, declared)
    except (TypeError, ValueError, KeyError, OverflowError):
        raise InputError(f"{name} takes {describe(declared)}, not {value!r:.200}.") from None


def describe(declared: Any) -> str:
    origin, members = get_origin(declared), get_args(declared)
    if origin is Literal:
        return "one of " + ", ".join(members)
    if RowsInMemory in members:
        return "a name, a list of rows or a datasets.Dataset"
    if origin in (tuple, Union, UnionType):
        return describe(members[0])
    return _EXPECTED[declared]


def user_path(name: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a name such as `~draft.csv`."""
    if sys.getfilesystemencoding() == "ascii":  # the locale says nothing, and such names are UTF-8
        name = os.fsdecode(str(name).encode(errors="surrogateescape"))
    return Path(os.path.expanduser(name))  # noqa: PTH111


def closest(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """A sentence that suggests the nearest known word, or nothing."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {spell(matches[0])}?" if matches else ""


def _is_rows(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return hasattr(value, "features") and hasattr(value, "__len__")


def _convert(value: Any, declared: Any) -> Any:
    origin, members = get_origin(declared), get_args(declared)
    if origin in (Union, UnionType):
        if value is None and NoneType in members:
            return None
        if callable(value) and any(get_origin(member) is Callable for member in members):
            return value
        if RowsInMemory in members and _is_rows(value):
            return RowsInMemory(value)
        return _convert(value, members[0])
    if origin is tuple:
        if RowsInMemory in get_args(members[0]) and _is_rows(value):
            value = [value]
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(_convert(item, members[0]) for item in items)
    if origin is Literal:
        return value if value in members else {m.lower(): m for m in members}[str(value).lower()]
    if declared is bool:
        return _TRUTH[str(value).lower()]
    if isinstance(value, bool):
        raise TypeError
    if declared is str:
        return str(value) if isinstance(value, int) else os.fspath(value)
    number = float(value)  # YAML reads 1e-4 as text
    if not math.isfinite(number) or (declared is int and not number.is_integer()):
        raise ValueError
    return value if isinstance(value, int) and declared is int else declared(number)


def read_assignments(entries: Iterable[str], flag: str) -> dict[str, Any]:
    """A value is JSON, or else text. An entry may also be a whole JSON object, as TRL takes it."""
    variables: dict[str, Any] = {}
    for entry in entries:
        name, equals, text = entry.partition("=")
        if isinstance(whole := _value(entry), dict):
            variables |= whole
        elif equals and name.strip().isidentifier():
            variables[name.strip()] = _value(text)
        else:
            raise InputError(f"{flag} takes NAME=VALUE, not {entry!r:.200}.")
    return variables


def as_assignments(variables: Mapping[str, Any], flag: str) -> tuple[str, ...]:
    """One spelling for equal variables, which `read_assignments` takes back."""
    entries = []
    for name, value in variables.items():
        try:
            is_bare = isinstance(value, str) and _value(value) == value
            entries.append(f"{name}={value if is_bare else json.dumps(value, ensure_ascii=False)}")
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{flag}: {name} must be text, a number, true, false, a list or a mapping. "
                "In YAML, put a date in quotes."
            ) from error
    return tuple(sorted(entries))


def _value(text: str) -> Any:
    # As text, Python's False and None would be true to a template.
    word = "null" if text.strip() == "None" else text.strip().lower()
    try:
        return _WORDS[word] if word in _WORDS else json.loads(text)
    except (ValueError, RecursionError):
        return text
