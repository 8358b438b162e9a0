"""Sizes and times as people write and read them."""

import re

from snugfit.errors import InputError

MIB = 1 << 20
GIB = 1 << 30
UNLIMITED = 1 << 60

_UNITS = {"": 1, "K": 1 << 10, "M": MIB, "G": GIB, "T": 1 << 40}


def parse_size(text: str, option: str) -> int:
    """GB means GiB, as it does on the box of a graphics card."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])I?)?(B?)", text.strip().upper())
    if match is None or not (match[2] or match[3]) or not float(match[1]):
        raise InputError(f"{option} takes a size with its unit, such as 24GiB, not {text!r}.")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def format_size(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"
