"""Showing text that came from a model or a file."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With control characters spelt out, so that they can neither hide nor drive a terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
