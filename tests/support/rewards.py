"""Toy rewards, for use as functions or as `FILE.py:NAME`."""

LOW_WORDS = f"{__file__}:low_words"


def low_words(completion_ids, **_):
    """The share of tokens among w3 to w12: about 0.2 for a tiny model that knows nothing."""
    return [sum(3 <= token < 13 for token in ids) / len(ids) for ids in completion_ids]
