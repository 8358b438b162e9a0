"""The examples of several files as one sequence. They stay on disk until they are asked for."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import overload

import numpy as np
from numpy.typing import NDArray

from snugfit.data.examples import Example
from snugfit.data.report import Report
from snugfit.data.splits import held_out_mask
from snugfit.data.store import Store


class Examples(Sequence[Example]):
    def __init__(
        self, stores: Sequence[tuple[str, Store]], chosen: NDArray[np.intp] | None = None
    ) -> None:
        self._stores, self._chosen = stores, chosen
        self._starts = [0, *accumulate(len(store) for _, store in stores)]
        # Reward functions take columns by keyword, so every batch must have the same ones.
        self._blank = dict.fromkeys(name for _, store in stores for name in store.report.passed_on)

    def __len__(self) -> int:
        return self._starts[-1] if self._chosen is None else len(self._chosen)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        place, within = self._locate(index)
        example = self._stores[place][1][within]
        return replace(example, columns={**self._blank, **example.columns})

    @property
    def reports(self) -> list[tuple[str, Report]]:
        return [(name, store.report) for name, store in self._stores]

    def source(self, index: int) -> str:
        return self._stores[self._locate(index)[0]][0]

    def place(self, index: int) -> str:
        """Where an example stands, for a message."""
        return f"{self.source(index)}, row {self[index].row}"

    def lengths(self) -> NDArray[np.int64]:
        """For each example, the tokens of its prompt and its longest response."""
        return self.numbers("prompt_tokens") + self.numbers("response_tokens")

    def numbers(self, name: str) -> NDArray[np.int64]:
        """For each example, its `prompt_tokens`, its longest `response_tokens`, or a hash."""
        pieces = [piece for _, store in self._stores for piece in store.numbers(name)]
        whole = np.concatenate(pieces) if pieces else np.zeros(0, np.int64)
        return whole if self._chosen is None else whole[self._chosen]

    def holds(self, tokens: Sequence[int]) -> set[int]:
        """Those of `tokens` that some row of the files has."""
        return {token for _, store in self._stores for token in store.holds(tokens)}

    def fingerprint(self) -> str:
        """Changes with the tokens, masks, columns and order, and not with the files' names."""
        return hashlib.blake2b(self.numbers("digest").data, digest_size=16).hexdigest()

    def split(self, fraction: float) -> tuple["Examples", "Examples"]:
        """Those to train on, and about `fraction` of them with other prompts."""
        held_out = held_out_mask(self.numbers("rank"), fraction)
        indices = np.arange(len(self)) if self._chosen is None else self._chosen
        return Examples(self._stores, indices[~held_out]), Examples(self._stores, indices[held_out])

    def _locate(self, index: int) -> tuple[int, int]:
        index = range(len(self))[index]
        index = index if self._chosen is None else int(self._chosen[index])
        place = bisect_right(self._starts, index) - 1
        return place, index - self._starts[place]
