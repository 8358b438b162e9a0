"""Common prefixes, of characters, tokens or messages alike."""

from collections.abc import Sequence


def shared_length(first: Sequence[object], *others: Sequence[object]) -> int:
    """How many leading items all the sequences have in common."""
    length = len(first)
    for other in others:
        length = min(length, len(other))
        if first[:length] != other[:length]:
            length = next((i for i in range(length) if first[i] != other[i]), length)
    return length
