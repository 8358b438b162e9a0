"""Column names: those that layouts know, however they are spelt, and the user's own mapping."""

from collections.abc import Sequence
from functools import lru_cache

from snugfit.data.rows import Row
from snugfit.errors import InputError

KNOWN_COLUMNS = frozenset(
    {
        *("prompt", "completion", "response", "text", "messages", "conversations"),
        *("question", "answer", "instruction", "input", "context", "output", "history"),
        *("chosen", "rejected", "margin", "label", "system", "tools"),
        *("human_ref_a", "human_ref_b", "labels", "query", "kto_tag"),
        *("preferred_output", "non_preferred_output", "rejected_messages"),
        *("chosen_response", "rejected_response", "functions", "available_tools"),
        *("system_prompt", "chat_template_kwargs", "enable_thinking", "documents"),
    }
)

_OTHER_SPELLINGS = {"kto_tag": "label", "system_prompt": "system"}
IGNORE = "ignore"
"""The name for any column, or key of a message, that the user wants left unread."""

Renames = tuple[tuple[str, str], ...]
"""Pairs of our name for a column and the data's."""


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


@lru_cache(maxsize=256)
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
    return {
        ours: found[other] for other, ours in _OTHER_SPELLINGS.items() if other in found
    } | found


def named_values(row: Row, keys: dict[str, str]) -> Row:
    return {name: row[key] for name, key in keys.items()}
