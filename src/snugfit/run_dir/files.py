"""Writing files so that an interruption leaves the old one or the new one, never a part."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from snugfit.errors import SnugfitError

log = logging.getLogger(__name__)


@contextmanager
def writing(place: object, advice: str = "") -> Iterator[None]:
    """A write that fails within this ends in a plain message."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise SnugfitError(f"{place} could not be written: {cause}.{advice}") from error


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_record(path: Path, *keys: str, nullable: str = "") -> dict[str, Any] | None:
    """A JSON object with these keys. None if the file is missing, or a crash has damaged it."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        record = None
    if isinstance(record, dict) and all(
        record.get(key) is not None for key in {*keys, *record} - {nullable}
    ):
        return record
    _warn_once(path, path.stat().st_mtime_ns)
    return None


@cache
def _warn_once(path: Path, version: int) -> None:
    log.warning("%s is empty or damaged, so it is not used.", path)


def spaced_pieces(path: Path, count: int, piece_bytes: int) -> Iterator[bytes]:
    """All of a small file, and about `count` evenly spaced pieces of a large one."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for offset in range(0, size, max(piece_bytes, size // count)):
            yield os.pread(file.fileno(), piece_bytes, offset)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
