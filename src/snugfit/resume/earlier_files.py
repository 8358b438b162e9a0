"""How a migrated run read its files: with a guessed encoding, and quotes as they came."""

import json
import zlib
from collections.abc import Sequence
from contextlib import suppress

from snugfit.config.values import RowsInMemory, user_path
from snugfit.errors import InputError
from snugfit.readers.delimited import StrayQuotesError
from snugfit.readers.reading import FileSettings, read_rows, settings_of
from snugfit.readers.rows import KNOWN_COLUMNS
from snugfit.readers.sources import File, find_source
from snugfit.readers.text import open_bytes
from snugfit.text import marked_encoding

Entry = str | RowsInMemory


def as_first_read(entries: Sequence[Entry], *, held_out: bool = False) -> tuple[Entry, ...]:
    """The sources, with the settings under which they give the rows that such a run trained on."""
    return tuple(new for entry in entries for new in _with_settings(entry, held_out))


def _with_settings(entry: Entry, held_out: bool) -> Sequence[Entry]:
    source = find_source(entry, held_out=held_out)
    files = [part for part in source.parts if isinstance(part, File)]
    guessed = {file: _guess(file.name) for file in files if file.settings.encoding is None}
    encodings = set(guessed.values()) - {"ascii"}
    if len(encodings) > 1 and source.rows is None and source.fraction is None:
        return as_first_read([file.name for file in files], held_out=held_out)
    encoding = min(encodings - {"utf-8"}, default=None)
    ending = f":encoding={encoding}" if encoding else ""
    if any(_has_stray_quotes(file, encoding) for file in files):
        ending += ":quoting=true"
    return [f"{entry}{ending}" if ending else entry]


def _guess(name: str) -> str:
    """What the file was taken for, or "ascii" if no setting can change how it is read."""
    if "encoding" not in settings_of(name):
        return "ascii"
    with suppress(OSError, EOFError, zlib.error), open_bytes(user_path(name)) as file:
        if marked_encoding(start := file.read(4)):
            return "ascii"
        if (wide := json.detect_encoding(start)) != "utf-8":
            return wide
        file.seek(0)
        for line in file:
            if not line.isascii():
                return "utf-8" if line.decode(errors="ignore").encode() == line else "cp1252"
    return "ascii"


def _has_stray_quotes(file: File, encoding: str | None) -> bool:
    if file.settings.quoting is not None or "quoting" not in settings_of(file.name):
        return False
    settings = FileSettings(encoding=file.settings.encoding or encoding)
    try:
        for _ in read_rows(file.name, KNOWN_COLUMNS, settings):
            pass
    except InputError as error:  # any other fault is reported when the data is loaded
        return isinstance(error, StrayQuotesError)
    return False
