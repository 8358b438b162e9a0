"""Turning what a user wrote, as a flag, in YAML or in Python, into a value of a declared type."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from snugfit.errors import InputError

BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_WORDS = {"true": True, "false": False, "null": None}
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "off", "0"), False)
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True, eq=False, repr=False)
class RowsInMemory:
    """A list of rows or a `datasets.Dataset`, given in Python where a file's name could stand."""

    rows: Any
    __pydantic_config__ = {"strict": True}  # noqa: RUF012 (a mapping is not taken for one)

    def __repr__(self) -> str:
        return f"<{len(self.rows)} rows in memory>"


def convert(value: Any, declared: Any, name: str, **bounds: float) -> Any:
    """The value as its declared type, checked by pydantic. `bounds` are keys of `BOUNDS`."""
    try:
        return _validator(declared, **bounds)(_normalised(value, declared))
    except (TypeError, ValueError, OverflowError) as error:
        broken = error.errors()[0].get("ctx", {}) if hasattr(error, "errors") else {}
        for key in broken.keys() & bounds:
            raise InputError(f"{name} must be {BOUNDS[key]} {bounds[key]}, not {value}.") from None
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


@cache
def _validator(declared: Any, **bounds: Any) -> Callable[[Any], Any]:
    from pydantic import ConfigDict, Field, TypeAdapter  # here, so that --help does not wait

    checked = Annotated[declared, Field(**bounds)]
    return TypeAdapter(checked, config=ConfigDict(allow_inf_nan=False)).validate_python


def _normalised(value: Any, declared: Any) -> Any:
    """The forms that people write and pydantic does not take, such as one item for a list."""
    origin, members = get_origin(declared), get_args(declared)
    if origin is tuple:
        is_list = isinstance(value, list | tuple)
        is_list = is_list and not (RowsInMemory in get_args(members[0]) and _is_rows(value))
        items = value if is_list else [] if value is None else [value]
        return [_normalised(item, members[0]) for item in items]
    if origin is Literal and value not in members:
        return {str(member).lower(): member for member in members}.get(str(value).lower(), value)
    if origin in (Union, UnionType) and value is not None:
        is_rows = RowsInMemory in members and _is_rows(value)
        return RowsInMemory(value) if is_rows else _normalised(value, members[0])
    if isinstance(value, bool) and declared in (int, float, str):
        raise TypeError
    if declared is str and isinstance(value, int | os.PathLike):
        return str(value) if isinstance(value, int) else os.fspath(value)
    return float(value) if declared is int and isinstance(value, str) else value  # such as 1e3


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
    return with_switches(variables)


def with_switches(variables: Mapping[str, Any]) -> dict[str, Any]:
    """To a template, "no" is true, and 0 is not false."""

    def read(name: str, value: Any) -> Any:
        word = str(value).strip().lower()
        if name.endswith("thinking") and word in _SWITCHES:
            return _SWITCHES[word]
        if name == "enable_thinking" and value is not None:
            raise InputError(f"enable_thinking takes true or false, not {value!r:.200}.")
        return value

    return {name: read(name, value) for name, value in variables.items()}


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
