"""Holding a tokenised row to the limits, by dropping it or by cutting it."""

import sys
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.chat.conversation import shared_length
from snugfit.chat.examples import Response
from snugfit.config import Overlong
from snugfit.layouts.records import UnusableRowError

_RAISE = "raise --max-response-tokens"


class TokenisedRow(NamedTuple):
    """A row's tokens."""

    prompt: list[int]
    responses: tuple[Response, ...]
    cuts: tuple[str, ...] = ()
    """What was cut off, in words."""


@dataclass(frozen=True)
class Limits:
    """The token limits, and how a row is held to them. A limit that is None holds no row back."""

    prompt: int | None
    response: int | None
    overlong: Overlong = "drop"
    positions: int | None = None
    """What the models can take. A longer row is cut if rows are to be cut, but never dropped."""

    @property
    def total(self) -> int:
        if self.prompt and self.response:
            return self.prompt + self.response
        return self.positions if self.positions and self.overlong != "drop" else sys.maxsize

    def excess(self, row: TokenisedRow, has_own_prompt: bool) -> str | None:
        """Why the row is too long, if it is."""
        longest = max([0] + [response.length for response in row.responses])
        if has_own_prompt and self.prompt and len(row.prompt) > self.prompt:
            return f"prompt longer than {self.prompt} tokens; raise --max-prompt-tokens"
        if has_own_prompt and self.response and longest > self.response:
            return f"response longer than {self.response} tokens; {_RAISE}"
        if len(row.prompt) + longest > self.total:
            flags = "--max-prompt-tokens or --max-response-tokens"
            return f"longer than {self.total} tokens in all; raise {flags}"
        return None

    def cut_document(self, row: TokenisedRow, start_id: int | None) -> TokenisedRow:
        ids = self._kept([*row.prompt, *row.responses[0].ids], self.total, start_id, ())
        cuts = (f"text cut to its {self._side(self.total)}",)
        return TokenisedRow(ids[:1], (Response(ids[1:]),), cuts)

    def cut(
        self,
        row: TokenisedRow,
        start_id: int | None,
        ending: Sequence[int],
        has_own_prompt: bool,
        of_images: Set[int] = frozenset(),
    ) -> TokenisedRow:
        """The policy picks the prompt's side. A response keeps its start, and gains no stop token:
        that would teach the model to break off. The prompt's tokens at `of_images` all stay."""
        prompt, responses, cuts = row.prompt, row.responses, []
        longest = max((response.length for response in responses), default=0)
        own_prompt, own_response = (self.prompt, self.response) if has_own_prompt else (None, None)
        wanted = min(longest, own_response or longest)
        room = own_prompt or max(self.prompt or self.total // 2, self.total - wanted)
        if len(prompt) > room:
            side = self._side(room) if own_prompt else self.overlong.removeprefix("keep_")
            if of_images:
                prompt = self._kept_with_images(prompt, room, start_id, ending, of_images)
                side = f"images and the {self.overlong.removeprefix('keep_')} of its text"
            else:
                prompt = self._kept(prompt, room, start_id, ending)
            cuts.append(f"prompt cut to its {side}")
        room = own_response or self.total - len(prompt)
        if longest > room:
            responses = tuple(response.cut(room) for response in responses)
            if not all(response.ids for response in responses):
                raise UnusableRowError(f"nothing to train on within the limit; {_RAISE}")
            if len(responses) == 2 and responses[0] == responses[1]:
                cause = f"chosen and rejected differ only after {room} tokens"
                raise UnusableRowError(f"{cause}; {_RAISE}")
            side = f"first {room} tokens" if own_response else "start"
            cuts.append(f"response cut to its {side}")
        return TokenisedRow(prompt, responses, tuple(cuts))

    def _side(self, tokens: int) -> str:
        return f"{'first' if self.overlong == 'keep_start' else 'last'} {tokens} tokens"

    def _kept(
        self, ids: list[int], room: int, start_id: int | None, ending: Sequence[int]
    ) -> list[int]:
        """The start token stays, and so does the template's call on the assistant."""
        if self.overlong == "keep_end":
            head = int(ids[0] == start_id)
        else:
            head = room - min(shared_length(ending[::-1], ids[::-1]), room - 1)
        return ids[:head] + ids[len(ids) - (room - head) :]

    def _kept_with_images(
        self, ids: list[int], room: int, start_id: int | None, ending: Sequence[int], stay: Set[int]
    ) -> list[int]:
        """Only text is cut, since an answer about an image that is gone would teach guessing."""
        first, stop = int(ids[0] == start_id), len(ids) - shared_length(ending[::-1], ids[::-1])
        text, excess = [place for place in range(first, stop) if place not in stay], len(ids) - room
        if excess > len(text):
            cause = f"its images do not fit in {room} tokens"
            raise UnusableRowError(
                f"{cause}; raise --max-prompt-tokens or lower --max-image-tokens"
            )
        gone = set(text[:excess] if self.overlong == "keep_end" else text[-excess:])
        return [token for place, token in enumerate(ids) if place not in gone]
