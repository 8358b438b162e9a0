"""Common prefixes, of characters, tokens or messages alike."""

from collections.abc import Sequence


def shared_length(first: Sequence[object], *others: Sequence[object]) -> int:
    """How many leading items all the sequences have in common."""
    length = len(first)
    for other in others:
        length = min(length, len(other))
        if first[:length] != other[:length]:
            length = _first_difference(first, other, length)
    return length


def _first_difference(first: Sequence[object], other: Sequence[object], stop: int) -> int:
    """Halves the range, since slices compare far faster than their items do one by one."""
    start = 0
    while stop - start > 16:
        middle = (start + stop) // 2
        if first[start:middle] == other[start:middle]:
            start = middle
        else:
            stop = middle
    return next((i for i in range(start, stop) if first[i] != other[i]), stop)
