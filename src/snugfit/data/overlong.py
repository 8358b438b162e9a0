"""Holding a tokenised row to the limits, by dropping it or by cutting it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.chat.conversation import shared_length
from snugfit.chat.examples import Response
from snugfit.config import Overlong
from snugfit.layouts.records import UnusableRowError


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

    def excess(self, row: TokenisedRow, *, has_own_prompt: bool) -> str | None:
        """Why the row is too long, if it is."""
        longest = max([0] + [response.length for response in row.responses])
        if has_own_prompt and self.prompt and len(row.prompt) > self.prompt:
            return f"prompt longer than {self.prompt} tokens; raise --max-prompt-tokens"
        if has_own_prompt and self.response and longest > self.response:
            return f"response longer than {self.response} tokens; raise --max-response-tokens"
        if len(row.prompt) + longest > self.total:
            return (
                f"longer than {self.total} tokens in all; "
                "raise --max-prompt-tokens or --max-response-tokens"
            )
        return None

    def cut_document(self, row: TokenisedRow, start_id: int | None) -> TokenisedRow:
        ids = self._kept([*row.prompt, *row.responses[0].ids], self.total, start_id, ())
        return TokenisedRow(
            ids[:1], (Response(ids[1:]),), (f"text cut to its {self._side(self.total)}",)
        )

    def cut(
        self,
        row: TokenisedRow,
        start_id: int | None,
        ending: Sequence[int],
        *,
        has_own_prompt: bool,
    ) -> TokenisedRow:
        """The policy picks the prompt's side. A response keeps its start, and gains no stop token:
        that would teach the model to break off."""
        prompt, responses, cuts = row.prompt, row.responses, []
        longest = max((response.length for response in responses), default=0)
        wanted = min(longest, self.response) if has_own_prompt and self.response else longest
        room = max(self.prompt or self.total // 2, self.total - wanted)
        room = self.prompt if has_own_prompt and self.prompt else room
        if len(prompt) > room:
            prompt = self._kept(prompt, room, start_id, ending)
            is_fixed = has_own_prompt and self.prompt
            side = self._side(room) if is_fixed else self.overlong.removeprefix("keep_")
            cuts.append(f"prompt cut to its {side}")
        fixed = self.response if has_own_prompt else None
        room = fixed or self.total - len(prompt)
        if longest > room:
            responses = tuple(_start_of(response, room) for response in responses)
            if len(responses) == 2 and responses[0] == responses[1]:
                raise UnusableRowError(
                    f"chosen and rejected differ only after {room} tokens; "
                    "raise --max-response-tokens"
                )
            cuts.append(f"response cut to its {f'first {room} tokens' if fixed else 'start'}")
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


def _start_of(response: Response, room: int) -> Response:
    if not (cut := response.cut(room)).ids:
        raise UnusableRowError("nothing to train on within the limit; raise --max-response-tokens")
    return cut
