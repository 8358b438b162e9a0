"""Writing files so that an interruption leaves the old one or the new one, never a part."""

import json
import logging
import os
from functools import cache
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_record(path: Path, *keys: str) -> dict[str, Any] | None:
    """A JSON object with these keys. None if the file is missing, or a crash has damaged it."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        record = None
    if isinstance(record, dict) and all(key in record for key in keys):
        return record
    _warn_once(path, path.stat().st_mtime_ns)
    return None


@cache
def _warn_once(path: Path, version: int) -> None:
    log.warning("%s is empty or damaged, so it is not used.", path)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
