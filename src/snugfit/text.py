"""Turning a user's bytes into text, and showing text that came from a model or a file."""

import codecs
import io
import re
from pathlib import Path
from typing import IO

from snugfit.errors import InputError

UNDECODED = "\udcff"
"""Stands for bytes that do not decode, so that a reader can name their line. No text holds it."""
codecs.register_error("snugfit.mark", lambda error: (UNDECODED, error.end))

_BYTE_ORDER_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def marked_encoding(start: bytes) -> str | None:
    """What the byte-order mark says, if these bytes begin with one."""
    named = (name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks))
    return next(named, None)


def decoded(file: IO[bytes], encoding: str | None = None) -> io.TextIOWrapper:
    """The text of a seekable file: by its byte-order mark, else by `encoding`, else as UTF-8."""
    encoding = marked_encoding(file.read(4)) or encoding or "utf-8"
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="snugfit.mark")


def undecoded(text: str) -> int | None:
    """Where the first bytes are that did not decode. A NUL counts, since UTF-16 is full of them."""
    if UNDECODED not in text and "\0" not in text:
        return None
    return min(place for place in map(text.find, (UNDECODED, "\0")) if place >= 0)


def read_text(path: Path, name: str) -> str:
    """A small file, such as a config or a template. `name` is what an error calls it."""
    return as_text(path.read_bytes(), name)


def as_text(content: bytes, name: str) -> str:
    text = decoded(io.BytesIO(content)).read()
    if (place := undecoded(text)) is not None:
        line = text.count("\n", 0, place) + 1
        raise InputError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    return text


def refuse_code_fence(text: str, name: str) -> None:
    if re.match(r"\s*```\w*[ \t]*\n", text):
        raise InputError(f"{name} is inside a Markdown code fence. Remove both lines of ```.")


def printable(text: str) -> str:
    """With control characters spelt out, so that they can neither hide nor drive a terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
