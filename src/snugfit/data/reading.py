"""From a file to its rows."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snugfit.errors import InputError

Row = dict[str, Any]

_BYTE_ORDER_MARK = "\ufeff"
_FORMAT = "The file must be JSONL: one JSON object on each line."


def row_error(path: str, number: int, cause: object) -> InputError:
    return InputError(f"{path}, row {number}: {cause}")


def read_rows(path: str) -> Iterator[tuple[int, Row]]:
    """The objects of a JSONL file. A row's number is that of its line, as an editor shows it."""
    for number, line in enumerate(_lines(path), start=1):
        # Files that were joined end to end have byte-order marks in the middle.
        line = line.lstrip(_BYTE_ORDER_MARK)
        if not line.strip():
            continue
        try:
            yield number, _parse(line)
        except InputError as error:
            raise row_error(path, number, error) from error


def _lines(path: str) -> Iterator[str]:
    try:
        with Path(path).expanduser().open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            # Bad bytes are let through so that the error can name their row.
            with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                yield from text
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {path}: it is not valid {error.encoding} text.") from error


def _parse(line: str) -> Row:
    try:
        line.encode()
        row = json.loads(line.rstrip())
    except UnicodeEncodeError as error:
        raise InputError(
            f"character {error.start + 1} is not UTF-8. Save the file as UTF-8 text."
        ) from error
    except json.JSONDecodeError as error:
        raise InputError(
            f"broken JSON at character {error.colno} ({error.msg}). {_FORMAT}"
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"the JSON cannot be read ({error}).") from error
    if not isinstance(row, dict):
        raise InputError(f"this is not a JSON object. {_FORMAT}")
    return row
