"""JSONL, and JSON files that hold a list of rows. Neither is read into memory whole."""

import json
import re
from collections import Counter
from itertools import count
from typing import Any

from snugfit.errors import InputError
from snugfit.readers import rows
from snugfit.readers.rows import MAX_ROW_BYTES, TOO_LARGE, NumberedRows, as_row, row_error
from snugfit.readers.text import InputFile

_PIECE = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")
_WRAPPED_LIST = re.compile(r'\s*\{\s*"(data|rows|records|examples|items|train)"\s*:\s*\[')
_LONGEST_LITERAL = len("-Infinity")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {repeated!r} stands twice in one object.")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def parse_json(text: str) -> Any:
    try:
        value, end = _value_at(text, _skip_space(text, 0))
        if text[end:].strip():
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise InputError(f"broken JSON at character {error.pos + 1} ({error.msg}).") from error
    return value


def read_json(file: InputFile, *, by_line: bool) -> NumberedRows:
    """`by_line` is what the file's name promises. The content has the last word."""
    head = file.head().lstrip()
    if head.startswith("[") and not _opens_with_turn(head):
        return _read_values(file, "[", "]")
    if not by_line and (wrapper := _WRAPPED_LIST.match(head)):
        return _read_values(file, wrapper[0], "]}")
    if by_line and head.partition("\n")[0].strip() not in ("{", "["):
        return _read_lines(file)
    return _read_values(file, "", "")


def _opens_with_turn(head: str) -> bool:
    """Whether the outer list is itself one conversation, and not a list of rows."""
    try:
        first, _ = _value_at(head, _skip_space(head, 1))
    except (json.JSONDecodeError, InputError):
        return bool(re.match(r'\[\s*\{\s*"(from|role)"', head))
    return isinstance(first, dict) and rows.are_message_keys(first.keys())


def _read_lines(file: InputFile) -> NumberedRows:
    for number, line in enumerate(file.lines(), start=1):
        if line.strip():
            try:
                yield number, as_row(parse_json(line.rstrip()))
            except InputError as error:
                raise row_error(file.name, number, error) from error


def _read_values(file: InputFile, opening: str, closing: str) -> NumberedRows:
    """Values between two brackets with commas, or with no brackets one after the other."""
    stream = _Stream(file)
    stream.take(opening)
    for number in count(1):
        if stream.peek() == closing[:1]:
            break
        try:
            yield number, as_row(stream.value())
            if closing and not stream.take(",") and stream.peek() != "]":
                raise InputError(f"',' or ']' must follow it, on line {stream.line}.")
        except InputError as error:
            if str(error).startswith(file.name):
                raise
            raise row_error(file.name, number, error) from error
    if not all(map(stream.take, closing)) or stream.peek():
        raise InputError(f"{file.name}, line {stream.line}: more follows the list of rows.")


class _Stream:
    """A window on a file that grows until it holds the next value."""

    def __init__(self, file: InputFile) -> None:
        self._pieces = file.pieces("line", _PIECE)
        self._text, self._at, self._lines_passed = "", 0, 0

    @property
    def line(self) -> int:
        return self._lines_passed + self._text.count("\n", 0, self._at) + 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._at = _skip_space(self._text, self._at)
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def take(self, expected: str) -> bool:
        self.peek()
        if found := self._text.startswith(expected, self._at):
            self._at += len(expected)
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _value_at(self._text, self._at)
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._text) - _LONGEST_LITERAL
                if near_end or error.msg.startswith("Unterminated"):
                    if len(self._text) - self._at > MAX_ROW_BYTES:
                        raise InputError(TOO_LARGE) from None
                    if self._grow():
                        continue
                line = self._lines_passed + error.lineno
                raise InputError(f"broken JSON on line {line} ({error.msg}).") from error
            if rows.byte_length(self._text[self._at : end]) > MAX_ROW_BYTES:
                raise InputError(TOO_LARGE)
            self._at = end
            return value

    def _grow(self) -> bool:
        """Doubling keeps the repeated attempts at a long value linear in all."""
        wanted, more = max(_PIECE, len(self._text) - self._at), []
        while wanted > 0 and (piece := next(self._pieces, "")):
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._lines_passed = self.line - 1
            self._text, self._at = self._text[self._at :] + "".join(more), 0
        return bool(more)


def _skip_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _value_at(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise InputError(rows.TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError as error:
        raise InputError(f"the JSON cannot be read ({error}).") from error
    if text.count("[", start, end) + text.count("{", start, end) > rows.MAX_DEPTH:
        rows.check_bounds(value)
    return value, end
