"""A row as it comes from a source: the bounds on its size, and the names of its columns."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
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

KNOWN_COLUMNS = frozenset(
    {
        *("prompt", "completion", "response", "text", "messages", "conversations"),
        *("question", "answer", "instruction", "input", "context", "output", "history"),
        *("chosen", "rejected", "margin", "label", "system", "tools"),
        *("human_ref_a", "human_ref_b", "labels", "query", "kto_tag"),
        *("preferred_output", "non_preferred_output", "rejected_messages"),
        *("chosen_response", "rejected_response", "functions", "available_tools"),
        *("system_prompt", "chat_template_kwargs", "enable_thinking", "documents"),
        *("system_message", "reasoning_content"),
    }
)

_OTHER_SPELLINGS = {"kto_tag": "label", "system_prompt": "system", "system_message": "system"}
IGNORE = "ignore"
"""The name for any column, or key of a message, that the user wants left unread."""

Renames = tuple[tuple[str, str], ...]
"""Pairs of our name for a column and the data's."""


def row_error(source: str, number: int, cause: object) -> InputError:
    return InputError(f"{source}, row {number}: {cause}")


def looks_like_messages(text: str) -> bool:
    """Whether a text spells one message or a list of them, and not some other JSON."""
    return bool(_FIRST_KEY.match(text)) and are_message_keys(set(_KEY.findall(text)))


def are_message_keys(keys: Set[str]) -> bool:
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def as_row(value: Any) -> Row:
    """An object as it is, or a bare list of turns as a conversation."""
    if isinstance(value, Mapping):
        return dict(value)
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict) and ("role" in first or "from" in first):
        return {"messages": value}
    raise InputError("this is neither an object with named columns nor a list of messages.")


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def check_bounds(row: Any) -> None:
    """Goes level by level, since recursion is what a deep row would break."""
    level, size = [row], 0
    for _ in range(MAX_DEPTH + 1):
        containers: dict[int, Iterable[Any]] = {}
        for value in level:
            if isinstance(value, dict | list | tuple):
                containers[id(value)] = value.values() if isinstance(value, dict) else value
            elif isinstance(value, str):
                size += byte_length(value)
            else:
                size += len(value) if isinstance(value, bytes) else 1
        if size > MAX_ROW_BYTES:
            raise InputError(TOO_LARGE)
        if not containers:
            return
        level = [item for items in containers.values() for item in items]
    raise InputError(TOO_DEEP)


def folded(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").casefold().split())


def parse_renames(entries: Sequence[str]) -> Renames:
    renames: dict[str, str] = {}
    ignored = []
    for entry in entries:
        ours, _, theirs = (part.strip() for part in entry.partition("="))
        if not ours or not theirs:
            raise InputError(f"--columns takes NAME=COLUMN, such as prompt=query, not {entry!r}.")
        if ours == IGNORE:
            ignored.append((ours, theirs))
        elif renames.setdefault(ours, theirs) != theirs:
            raise InputError(f"--columns gives two columns for {ours}.")
    return (*renames.items(), *ignored)


def ignored_names(renames: Renames) -> set[str]:
    return {folded(theirs) for ours, theirs in renames if ours == IGNORE}


def column_keys(keys: tuple[str, ...], renames: Renames) -> dict[str, str]:
    """For each known or mapped name that a row with these keys has, the key that holds it."""
    for key in keys:
        if not isinstance(key, str):
            raise InputError(f"the name of a column must be text, but one is {key!r}.")
    found = {}
    # A column that is given another meaning loses its usual one.
    usual = sorted(KNOWN_COLUMNS - {folded(theirs) for _, theirs in renames})
    for name, spelling in (*((name, name) for name in usual), *renames):
        matches = [key for key in keys if folded(key) == folded(spelling)]
        if spelling in matches:
            found[name] = spelling
        elif len(matches) > 1:
            raise InputError(f"{matches[0]!r} and {matches[1]!r} could both be '{spelling}'.")
        elif matches:
            found[name] = matches[0]
    found.pop(IGNORE, None)
    others = {ours: found[other] for other, ours in _OTHER_SPELLINGS.items() if other in found}
    return others | found
