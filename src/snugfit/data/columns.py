"""A row's values, each checked to be what its column is for."""

import json
import sys
from typing import Any

from snugfit.data.examples import Message, Text
from snugfit.data.reading import Row
from snugfit.errors import InputError

_ROLES = ("system", "user", "assistant")
_QUOTED_CHARACTERS = 60


def string(row: Row, column: str) -> str:
    return _string(row[column], f"'{column}'")


def conversation(row: Row, column: str) -> list[Message]:
    messages = row[column]
    if not isinstance(messages, list) or not messages:
        raise _wrong(f"'{column}'", "a list of one or more messages", messages)
    for number, message in enumerate(messages, start=1):
        _check_message(message, f"message {number} of '{column}'")
    return messages


def text(row: Row, column: str) -> Text:
    if isinstance(row[column], list):
        return conversation(row, column)
    if isinstance(row[column], str):
        return string(row, column)
    raise _wrong(f"'{column}'", "a string or a list of messages", row[column])


def boolean(row: Row, column: str) -> bool:
    if row[column] not in (0, 1):
        raise _wrong(f"'{column}'", "true, false, 1 or 0", row[column])
    return bool(row[column])


def number(row: Row, column: str) -> float:
    value = row[column]
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
        raise _wrong(f"'{column}'", "a finite number", value)
    return float(value)


def _check_message(message: Any, name: str) -> None:
    if not isinstance(message, dict) or not {"role", "content"} <= message.keys():
        raise _wrong(name, "an object with 'role' and 'content'", message)
    if message["role"] not in _ROLES:
        raise _wrong(f"the role of {name}", f"one of {', '.join(_ROLES)}", message["role"])
    if message.get("tool_calls"):
        raise InputError(f"{name} has tool calls, which are not supported.")
    _string(message["content"], f"the content of {name}")


def _string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise _wrong(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise InputError(f"{name} holds {half}, which is half of a character.") from error
    return value


def _wrong(name: str, expected: str, value: Any) -> InputError:
    quoted = json.dumps(value)
    if len(quoted) > _QUOTED_CHARACTERS:
        quoted = quoted[:_QUOTED_CHARACTERS] + "…"
    return InputError(f"{name} must be {expected}, but is {quoted}.")
