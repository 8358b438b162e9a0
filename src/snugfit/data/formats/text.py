"""From bytes to lines of text, whichever way the file was saved."""

import gzip
import io
import json
import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from snugfit.data.names import folded
from snugfit.data.rows import MAX_ROW_BYTES, TOO_LARGE, NumberedRows, byte_length
from snugfit.errors import InputError

BYTE_ORDER_MARK = "\ufeff"

_GZIP_MAGIC = b"\x1f\x8b"
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has an accent here and there. Runs of them are Cyrillic, Greek or East Asian.
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}|[\udc81\udc8d\udc8f\udc90\udc9d]")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    return cast(IO[bytes], gzip.open(path)) if is_compressed else path.open("rb")


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str
    warn: Callable[[str], None]

    def head(self, characters: int = 1 << 16) -> str:
        """Enough to tell the format by. Bad bytes are left for `pieces` to report."""
        with self._open() as text:
            return text.read(characters).lstrip(BYTE_ORDER_MARK)

    def lines(self, unit: str = "row") -> Iterator[str]:
        """`unit` is what errors call a line."""
        for number, line in enumerate(self.pieces(unit, MAX_ROW_BYTES + 1), start=1):
            if byte_length(line) - line.endswith("\n") > MAX_ROW_BYTES:
                raise InputError(f"{self.name}, {unit} {number}: {TOO_LARGE}")
            # Files that were joined end to end have byte-order marks in the middle.
            yield line.lstrip(BYTE_ORDER_MARK)

    def pieces(self, unit: str, longest: int) -> Iterator[str]:
        """The text, broken after each line and wherever a line grows too long to hold."""
        number, is_unicode, is_windows = 1, False, False
        with self._open() as text:
            while piece := text.readline(longest):
                if "\0" in piece:
                    raise InputError(f"{self.name}, {unit} {number}: this is not text.")
                if not piece.isascii():
                    stray = _UNDECODED.search(piece)
                    is_unicode = is_unicode or bool(_DECODED.search(piece))
                    if (is_unicode and (stray or is_windows)) or _NOT_WESTERN.search(piece):
                        cause = "an earlier line is not UTF-8, but this one is"
                        if stray:
                            cause = f"character {stray.start() + 1} is not UTF-8"
                        raise InputError(
                            f"{self.name}, {unit} {number}: {cause}. Save the file as UTF-8 text."
                        )
                    if stray:
                        if not is_windows:
                            self.warn("it is not UTF-8, so it was read as Windows-1252")
                        is_windows = True
                        piece = piece.encode(errors="surrogateescape").decode("cp1252")
                yield piece
                number += piece.endswith("\n")

    def _open(self) -> io.TextIOWrapper:
        with open_bytes(self.path) as file:
            encoding = json.detect_encoding(file.read(4))
        # Bad bytes are let through so that the error can name their line.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        return io.TextIOWrapper(open_bytes(self.path), encoding, errors)


def read_plain_text(file: TextFile, known: Set[str]) -> NumberedRows:
    """A row for each line. A first line that is only a column's name is a header."""
    column = "text"
    for number, line in enumerate(file.lines(), start=1):
        if number == 1 and folded(line) in known:
            column = line.strip()
        elif line.strip():
            yield number, {column: line.rstrip()}
