"""Variables as `NAME=VALUE`, the form that `--chat-template-kwargs` takes and is stored in."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from snugfit.errors import InputError

_WORDS = {"true": True, "false": False, "null": None}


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
