"""Merging the sequences of a conversation's turns into one response."""

from collections.abc import Sequence

from snugfit.data.examples import Response
from snugfit.data.prefix import shared_length
from snugfit.errors import InputError

MAX_TREE_TOKENS = 1 << 24


class TreeBuilder:
    """A turn whose prompt goes on from the last sequence extends it. Any other one forks."""

    def __init__(self) -> None:
        self.sequence: list[int] = []
        self._ids: list[int] = []
        self._trained: list[bool] = []
        self._forks: list[tuple[int, int]] = []
        self._finished = 0

    def add(self, prompt: list[int], turn: list[int]) -> None:
        kept = shared_length(self.sequence, prompt)
        if kept < len(self.sequence):
            self._forks.append((len(self._ids), kept))
            self._finished += len(self.sequence)
        if self._finished > MAX_TREE_TOKENS:
            raise InputError(
                "the chat template rewrites earlier turns, so each needs a sequence of its own, "
                f"and these hold more than {MAX_TREE_TOKENS:,} tokens. Split the conversation."
            )
        self._ids += prompt[kept:] + turn
        self._trained += [False] * (len(prompt) - kept) + [True] * len(turn)
        self.sequence = prompt + turn

    def shared_with(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's tokens open every sequence, with none of them trained."""
        if not self._ids:
            return len(prompt)
        kept = (kept for _, kept in self._forks)
        return min(shared_length(prompt, self._ids), self._trained.index(True), *kept)

    def response(self, prompt: Sequence[int]) -> Response:
        """All that follows `prompt`, which is one token or opens every sequence."""
        cut = shared_length(prompt, self._ids)
        forks = [(start - cut, kept - len(prompt)) for start, kept in self._forks]
        if self._ids and not cut:
            forks.insert(0, (0, -1))
        trained = self._trained[cut:]
        return Response(self._ids[cut:], None if all(trained) else trained, tuple(forks))
