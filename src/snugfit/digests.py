"""Free text as a digest, which tells whether the text has changed but not what it is."""

import hashlib
import re
from functools import cache
from typing import Any

_DIGEST = re.compile(r"<digest [0-9a-f]{16}>")
_ROUNDS = 100_000  # so that guessing a password from its digest is slow


def digested(value: Any, name: str) -> Any:
    """An option's value, with every text in it replaced. A digest stays as it is."""
    if isinstance(value, list | tuple):
        return [digested(item, name) for item in value]
    if value is None or isinstance(value, bool | int | float) or value == "" or has_digest(value):
        return value
    return _digest(str(value), name)


def has_digest(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(has_digest, value))
    return isinstance(value, str) and bool(_DIGEST.fullmatch(value))


@cache
def _digest(text: str, name: str) -> str:
    content = text.encode(errors="backslashreplace")
    return f"<digest {hashlib.pbkdf2_hmac('sha256', content, name.encode(), _ROUNDS, 8).hex()}>"
