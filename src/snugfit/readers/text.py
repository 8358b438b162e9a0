"""From bytes to lines of text, in the encoding that the file or the user names."""

import gzip
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from snugfit.errors import InputError
from snugfit.readers.rows import MAX_ROW_BYTES, TOO_LARGE, NumberedRows, byte_length, folded
from snugfit.text import decoded, undecoded

Warn = Callable[[str], None]

_BYTE_ORDER_MARK = "\ufeff"
_GZIP_MAGIC = b"\x1f\x8b"


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    return cast(IO[bytes], gzip.open(path)) if is_compressed else path.open("rb")


@dataclass(frozen=True)
class InputFile:
    """A file that is being read. `known` are the column names by which a header is found."""

    path: Path
    name: str
    known: Set[str]
    warn: Warn
    encoding: str | None

    def head(self) -> str:
        """Enough to tell the format by. Bad bytes are left for `pieces` to report."""
        with decoded(open_bytes(self.path), self.encoding) as text:
            return text.read(1 << 16).lstrip(_BYTE_ORDER_MARK)

    def lines(self, unit: str = "row") -> Iterator[str]:
        """`unit` is what errors call a line."""
        for number, line in enumerate(self.pieces(unit, MAX_ROW_BYTES + 1), start=1):
            if byte_length(line) - line.endswith("\n") > MAX_ROW_BYTES:
                raise InputError(f"{self.name}, {unit} {number}: {TOO_LARGE}")
            # Files that were joined end to end have byte-order marks in the middle.
            yield line.lstrip(_BYTE_ORDER_MARK)

    def pieces(self, unit: str, longest: int) -> Iterator[str]:
        """The text, broken after each line and wherever a line grows too long to hold."""
        number = 1
        with decoded(open_bytes(self.path), self.encoding) as text:
            while piece := text.readline(longest):
                if (place := undecoded(piece)) is not None:
                    cause = self._cause(piece[place], place + 1, text.encoding)
                    raise InputError(f"{self.name}, {unit} {number}: {cause}")
                yield piece
                number += piece.endswith("\n")

    def _cause(self, character: str, place: int, encoding: str) -> str:
        if character == "\0":
            return (
                f"character {place} is a NUL, which is not text. Remove it, or if the file is "
                f"UTF-16, say so: {self.name}:encoding=utf-16-le."
            )
        return (
            f"character {place} is not {encoding.removesuffix('-sig').upper()}. Save the file as "
            f"UTF-8, or name its encoding, as in {self.name}:encoding=cp1252. On Windows, that is "
            "the one for Western Europe; others are cp1250, cp1251, gbk and cp932."
        )


def read_plain_text(file: InputFile) -> NumberedRows:
    """A row for each line. A first line that is only a column's name is a header."""
    column = "text"
    for number, line in enumerate(file.lines(), start=1):
        if number == 1 and folded(line) in file.known:
            column = line.strip()
        elif line.strip():
            yield number, {column: line.rstrip()}
