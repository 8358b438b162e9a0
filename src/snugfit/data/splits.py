"""Dividing rows by a hash of their prompt, so that all rows of a prompt fall on one side.

No seed, file order or tokenizer enters the hash, so separate runs agree on the division.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snugfit.config import RowKind
from snugfit.errors import InputError

_STAGES = {"responses": 0, "pairs": 1, "labelled": 1, "prompts": 2}


def prompt_hashes(request: str) -> tuple[float, int]:
    """Two independent draws: a place in [0, 1) among the stages, and a key for holding out."""
    digest = hashlib.blake2b(request.encode(), digest_size=12).digest()
    return int.from_bytes(digest[:4]) / 2**32, int.from_bytes(digest[4:], signed=True)


def stage_range(shares: Sequence[float], kind: RowKind) -> tuple[float, float]:
    if not shares:
        return 0.0, 1.0
    stage = _STAGES[kind]
    return sum(shares[:stage]) / sum(shares), sum(shares[: stage + 1]) / sum(shares)


def held_out_mask(keys: NDArray[np.int64], fraction: float) -> NDArray[np.bool_]:
    """Whole prompts, lowest key first, until they come nearest to `fraction` of the rows."""
    distinct, counts = np.unique(keys, return_counts=True)
    if len(distinct) < 2:
        raise InputError("--eval-fraction needs at least two different prompts in the data.")
    last = np.abs(counts.cumsum()[:-1] - fraction * len(keys)).argmin()
    return keys <= distinct[last]
