"""Reference scores computed once, before any training state exists, and kept between runs."""

import hashlib
import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.cache import cache_folder
from snugfit.engine.batch import Batch
from snugfit.engine.model import LanguageModel
from snugfit.errors import InputError

log = logging.getLogger(__name__)


class CachedReference:
    """Stands in for the reference model.

    A score's key covers the exact tokens, their mask and pixels, and `identity` covers the model.
    So a change of template, length limit or data can never find a stale score.
    """

    def __init__(self, identity: str) -> None:
        digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._path: Path | None = cache_folder() / f"reference-{digest}.db"
        self._scores: dict[bytes, float] = {}
        self.computed = 0

    def fill(self, batch: Batch, model: LanguageModel) -> None:
        """Make sure of the batch's scores, asking `model` for those that no run has stored."""
        ranks, keys = model.trunk.ranks, list(_keys(batch))
        unknown = [key for key in keys if key not in self._scores]
        if not unknown:
            return
        lookup = "SELECT key, score FROM scores WHERE key = ? AND score IS NOT NULL"
        self._scores |= ranks.on_leader(lambda: self._query(lookup, zip(unknown)))
        rows = [row for row, key in enumerate(keys) if key not in self._scores]
        if rows:
            scores = model.sequence_logprobs(batch.select(torch.tensor(rows))).tolist()
            fresh = {keys[row]: score for row, score in zip(rows, scores, strict=True)}
            self._scores |= fresh
            self.computed += len(fresh)
            if ranks.leads:
                self._query("REPLACE INTO scores VALUES (?, ?)", fresh.items())

    def sequence_logprobs(self, batch: Batch) -> Tensor:
        try:
            return torch.tensor([self._scores[key] for key in _keys(batch)])
        except KeyError:
            raise InputError(
                "The method asks the reference about a response that is not among the first "
                "epoch's reference_batches. Add --pin reference=live."
            ) from None

    def _query(self, statement: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """The file only saves time, so a run goes on without it."""
        if self._path is None:
            return []
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=60)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS scores (key PRIMARY KEY, score)")
                return [row for some in arguments for row in database.execute(statement, some)]
        except (OSError, sqlite3.Error) as error:
            log.warning("Reference scores are not kept in %s: %s", self._path, error)
            self._path = None
            return []


def _keys(batch: Batch) -> Iterator[bytes]:
    for owner, response, trained in zip(batch.owners, batch.responses, batch.mask, strict=True):
        example, ids = batch.prompts[owner], response.ids
        prompt, pixels = example.prompt, b"".join(image.digest for image in example.images)
        numbers = np.concatenate(
            ([len(prompt), len(ids)], prompt, ids, trained[: len(ids)], *response.forks)
        )
        yield hashlib.blake2b(numbers.astype(np.int64).tobytes() + pixels, digest_size=16).digest()
