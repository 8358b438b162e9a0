"""A row as it comes from a source, and the bounds on its size."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from snugfit.errors import InputError

Row = dict[str, Any]
NumberedRows = Iterator[tuple[int, Row]]

MAX_ROW_BYTES = 16 << 20
MAX_DEPTH = 64
TOO_LARGE = f"the row is larger than {MAX_ROW_BYTES >> 20} MiB."
TOO_DEEP = f"the row is nested deeper than {MAX_DEPTH} levels."

_FIRST_KEY = re.compile(r"""\s*(\[\s*)?\{\s*(["'])(role|content|from|value)\2\s*:""")
_KEY = re.compile(r"""["'](role|content|from|value)["']\s*:""")


def row_error(source: str, number: int, cause: object) -> InputError:
    return InputError(f"{source}, row {number}: {cause}")


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def looks_like_messages(text: str) -> bool:
    """Whether a text spells one message or a list of them, and not some other JSON."""
    if not _FIRST_KEY.match(text):
        return False
    keys = set(_KEY.findall(text))
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def as_row(value: Any) -> Row:
    """An object as it is, or a bare list of turns as a conversation."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list) and value and is_turn(value[0]):
        return {"messages": value}
    raise InputError("this is neither an object with named columns nor a list of messages.")


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def check_bounds(row: Any) -> None:
    """Goes level by level, since recursion is what a deep row would break."""
    level, size = [row], 0
    for _ in range(MAX_DEPTH + 1):
        containers = {}
        for value in level:
            if isinstance(value, dict | list | tuple):
                containers[id(value)] = value
            elif isinstance(value, str):
                size += byte_length(value)
            else:
                size += len(value) if isinstance(value, bytes) else 1
        if size > MAX_ROW_BYTES:
            raise InputError(TOO_LARGE)
        if not containers:
            return
        level = [
            item
            for container in containers.values()
            for item in (container.values() if isinstance(container, dict) else container)
        ]
    raise InputError(TOO_DEEP)
