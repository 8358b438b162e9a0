"""From a file to its rows. Its first bytes and its name say which reader it needs."""

import re
import zlib
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from snugfit.config.values import user_path
from snugfit.errors import InputError
from snugfit.readers.arrow import read_arrow
from snugfit.readers.delimited import read_delimited, sniff
from snugfit.readers.json_rows import read_json
from snugfit.readers.rows import KNOWN_COLUMNS, NumberedRows
from snugfit.readers.sheets import read_workbook
from snugfit.readers.text import InputFile, Warn, open_bytes, read_plain_text
from snugfit.text import refuse_code_fence

_JSON_LINES = (".jsonl", ".ndjson")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_COLUMNAR = (".parquet", ".arrow", ".feather")
SUFFIXES = (*_JSON_LINES, ".json", *_DELIMITERS, ".txt", *_COLUMNAR, ".xlsx")

_COLUMNAR_MAGIC = (b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")
_LIKE_JSON = re.compile(r'\s*(\[\s*)*\{\s*"')
_NO_BREAK_BETWEEN_WORDS = re.compile(r"\\xa0(?<=[^\W\d]\\xa0)\w")  # as repr spells it


@dataclass(frozen=True)
class FileSettings:
    """What the user has said about a file that the file does not say itself."""

    sheet: str | None = None
    encoding: str | None = None
    quoting: bool | None = None


def settings_of(name: str) -> tuple[str, ...]:
    """The fields of `FileSettings` that have a meaning for a file of this name."""
    suffix = format_suffix(name)
    if suffix == ".xlsx":
        return ("sheet",)
    if suffix in _COLUMNAR:
        return ()
    return ("encoding",) if suffix in (".json", *_JSON_LINES) else ("encoding", "quoting")


def format_suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def read_rows(
    name: str,
    known: Set[str] = KNOWN_COLUMNS,
    settings: FileSettings = FileSettings(),
    warn: Warn = lambda _: None,
) -> NumberedRows:
    """`known` are the column names by which a table's header is found."""
    file = InputFile(user_path(name), name, known, warn, settings.encoding)
    suffix = format_suffix(name)
    try:
        with open_bytes(file.path) as content:
            magic = content.read(8)
            content.seek(0)
            if suffix == ".xlsx":
                yield from _noting_spaces(read_workbook(file, settings.sheet), warn)
            elif suffix in _COLUMNAR or magic.startswith(_COLUMNAR_MAGIC):
                yield from read_arrow(content, name)
            else:
                yield from _noting_spaces(_read_text(file, suffix, settings.quoting), warn)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {cause}.") from error
    except UnicodeError as error:  # the codec's own, such as that of utf-16 without a byte order
        raise InputError(
            f"Cannot read {name} as {settings.encoding}: {error}. Name another encoding, "
            "with its byte order if it has one, as in :encoding=utf-16-le."
        ) from error


def _noting_spaces(rows: NumberedRows, warn: Warn) -> NumberedRows:
    """Text from a web page may hold spaces that look plain, but give other tokens."""
    found = None
    for number, row in rows:
        if not found and (found := _NO_BREAK_BETWEEN_WORDS.search(repr(list(row.values())))):
            warn(
                f"row {number} is the first with a no-break space between words. Such spaces are "
                "kept, and give other tokens than plain ones"
            )
        yield number, row


def _read_text(file: InputFile, suffix: str, quoting: bool | None) -> NumberedRows:
    head = file.head()
    if suffix != ".txt":
        refuse_code_fence(head, file.name)
    if suffix == ".json" or suffix in _JSON_LINES or _LIKE_JSON.match(head):
        return read_json(file, by_line=suffix != ".json")
    dialect = sniff(head, file.known, _DELIMITERS.get(suffix, "\t"))
    if suffix in _DELIMITERS or dialect.is_convincing:
        return read_delimited(file, dialect, quoting)
    if suffix == ".txt":
        return read_plain_text(file)
    raise InputError(f"{file.name} is in no known format. Those are {', '.join(SUFFIXES)}.")
