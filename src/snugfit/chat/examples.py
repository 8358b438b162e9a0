"""What a row becomes once it is tokenised."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from snugfit.images.processor import Image

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"
Message = dict[str, Any]
Text = str | list[Message]
"""A prompt or a completion: a plain string, or the messages of a conversation."""
Tools = tuple[dict[str, Any], ...]
"""The JSON schemas of the functions that the assistant may call."""


class Branch(NamedTuple):
    """A response's `ids[start:stop]`, after the first `kept` tokens of the sequence before it."""

    start: int
    stop: int
    kept: int


@dataclass(frozen=True, slots=True)
class Response:
    """The tokens after a prompt. `trained` marks those that carry loss; None stands for all.

    Where a chat template rewrites earlier turns, a response is a tree of several sequences. Each
    fork is the `start` and `kept` of a further branch. Below, the reasoning r leaves the history:

        ids        h R A a u h R A        capitals are trained; the one fork is (3, 1)
        sequences  h R A
                   h     a u h R A

    A `kept` of -1 drops the prompt's last token too, for sequences that share no first token.
    """

    ids: Sequence[int]
    trained: Sequence[bool] | None = None
    forks: tuple[tuple[int, int], ...] = ()

    @property
    def branches(self) -> list[Branch]:
        starts = [(0, 0), *self.forks]
        stops = [*(start for start, _ in self.forks), len(self.ids)]
        return [Branch(a, stop, kept) for (a, kept), stop in zip(starts, stops, strict=True)]

    @property
    def length(self) -> int:
        """The tokens of the longest sequence, which is what a limit bounds."""
        if not self.forks:
            return len(self.ids)
        return max(kept + stop - start for start, stop, kept in self.branches)

    def sequences(self, prompt: Sequence[int] = ()) -> Iterator[list[int]]:
        """For each branch, all the ids that the model reads, from the start of `prompt`."""
        ids = list(prompt)
        for start, stop, kept in self.branches:
            ids = [*ids[: len(prompt) + kept], *self.ids[start:stop]]
            yield ids

    def unforked(self, prompt: Sequence[int]) -> Iterator[tuple[list[int], "Response"]]:
        """Each sequence as a prompt and a response that trains only its own branch's tokens."""
        flags, size = self.trained or [True] * len(self.ids), len(prompt)
        for (start, stop, kept), ids in zip(self.branches, self.sequences(prompt), strict=True):
            trained = [*[False] * (size + kept), *flags[start:stop]]
            yield ids[:size], Response(ids[size:], trained[size:])

    def cut(self, room: int) -> "Response":
        """The first `room` tokens of each sequence, up to the last that is trained, if any is."""
        flags = self.trained or [True] * len(self.ids)
        ids: list[int] = []
        trained: list[bool] = []
        forks = []
        for start, stop, kept in self.branches:
            if kept < room:
                forks.append((len(ids), kept))
                own = slice(start, min(stop, start + room - kept))
                ids += self.ids[own]
                trained += flags[own]
        end = len(trained) - trained[::-1].index(True) if any(trained) else 0
        left = tuple(fork for fork in forks[1:] if fork[0] < end)
        return Response(ids[:end], None if all(trained[:end]) else trained[:end], left)


@dataclass(frozen=True, slots=True)
class Example:
    """One prompt and its responses: none before sampling, one for SFT, two for a pair.

    A pair is (chosen, rejected). The prompt has at least one token, and so has each response.
    """

    prompt: Sequence[int]
    responses: tuple[Response, ...] = ()
    row: int = 0
    """Where it stands in its file, from 1."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """What methods and rewards read besides tokens, such as `prompt`, `label` or `answer`."""
    images: tuple["Image", ...] = ()
    """In reading order. A conversation's later ones lie in its response."""

    @property
    def prefix(self) -> Sequence[int]:
        """What its responses share in a pack and in the cache: the prompt less its last token.

        Each response reads that token itself, so that all its tokens are predicted in its branch.
        """
        return self.prompt[:-1]
