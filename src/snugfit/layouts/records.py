"""A row's content, whichever layout it came in, and the checks on the types of its values."""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from snugfit.chat.examples import Message, Text, Tools
from snugfit.errors import InputError
from snugfit.readers.json_rows import parse_json
from snugfit.readers.rows import Row

_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True}
_TRUTH |= {"false": False, "no": False, "0": False, "0.0": False}
# With three digits after it, a comma might as well separate thousands.
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+|\d+,(?!\d{3}$)\d+|0,\d+)(e[-+]?\d+)?", re.IGNORECASE)


class UnusableRowError(Exception):
    """A well-formed row that cannot be trained on. Rows are counted by this message."""


class RefusedKeyError(InputError):
    """A column, or a key of a message, that may bear on learning and cannot be honoured."""

    def __init__(self, cause: str, key: str) -> None:
        super().__init__(f"{cause}. If it should change nothing, add --columns ignore={key}.")
        self.key = key


@dataclass(slots=True)
class Record:
    """A row's prompt and completions, as text or messages. A document has no prompt."""

    prompt: Text | None
    completions: tuple[Text, ...] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    tools: Tools = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""
    is_chat: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.is_chat = list in map(type, filter(None, (self.prompt, *self.completions)))

    def messages(self) -> Iterator[Message]:
        for part in (self.prompt, *self.completions):
            if isinstance(part, list):
                yield from part

    def strings(self) -> list[str]:
        return [part for part in (self.prompt, *self.completions) if isinstance(part, str)]

    def request(self) -> str:
        """What was asked, in a form that is the same for every method and tokenizer."""
        if self.prompt is None:
            asked = str(self.completions[0])
        elif isinstance(self.prompt, str):
            asked = self.prompt
        else:
            follow_ups = [turn for c in self.completions[:1] if isinstance(c, list) for turn in c]
            turns = [turn for turn in (*self.prompt, *follow_ups) if turn["role"] == "user"]
            asked = " ".join(turn["content"] for turn in turns or self.prompt)
        return " ".join(asked.split())


def is_given(row: Row, column: str) -> bool:
    """An optional column is empty as null in JSON, as nothing in a table, and as NaN in pandas."""
    value = row.get(column)
    if isinstance(value, float) and column != "margin":  # a computed NaN is a fault
        return not math.isnan(value)
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [])


def is_empty(value: Any) -> bool:
    return not is_given({"": value}, "") or value in ({}, ())


def string(row: Row, column: str) -> str:
    return checked_string(row[column], f"'{column}'")


def truth(value: Any) -> bool | None:
    return _TRUTH.get(str(value).strip().lower())


def boolean(row: Row, column: str) -> bool:
    if (value := truth(row[column])) is None:
        raise wrong(f"'{column}'", "true, false, 1 or 0", row[column])
    return value


def number(row: Row, column: str) -> float:
    value = row[column]
    if isinstance(value, str) and _DECIMAL.fullmatch(value.strip()):
        value = float(value.replace(",", "."))
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
        raise wrong(f"'{column}'", "a finite number such as 1234.5", row[column])
    return float(value)


def structured(value: Any, name: str) -> Any:
    """Lists and objects are often stored as JSON text, to keep a column to one type."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parse_json(value)
    except InputError as error:
        raise InputError(f"in {name}, {error}") from error


def checked_string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise wrong(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise InputError(f"{name} holds {half}, which is half of a character.") from error
    return value


def quoted(value: Any, most: int) -> str:
    text = json.dumps(value, default=repr, skipkeys=True)
    return text if len(text) <= most else text[:most] + "…"


def wrong(name: str, expected: str, value: Any) -> InputError:
    return InputError(f"{name} must be {expected}, but is {quoted(value, 60)}.")
