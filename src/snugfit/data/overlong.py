"""Holding a tokenised row to the limits, by dropping it or by cutting it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.config import Overlong
from snugfit.data.examples import Response
from snugfit.data.prefix import shared_length
from snugfit.data.records import UnusableRowError


class Fitted(NamedTuple):
    prompt: list[int]
    responses: tuple[Response, ...]
    cuts: tuple[str, ...] = ()
    """What was cut off, in words."""


@dataclass(frozen=True)
class Limits:
    prompt: int
    response: int
    overlong: Overlong = "drop"

    @property
    def total(self) -> int:
        return self.prompt + self.response

    def excess(self, row: Fitted, *, has_own_prompt: bool) -> str | None:
        """Why the row is too long, if it is."""
        longest = max((len(response.ids) for response in row.responses), default=0)
        if not has_own_prompt:
            if len(row.prompt) + longest > self.total:
                return (
                    f"longer than {self.total} tokens in all; "
                    "raise --max-prompt-tokens or --max-response-tokens"
                )
        elif len(row.prompt) > self.prompt:
            return f"prompt longer than {self.prompt} tokens; raise --max-prompt-tokens"
        elif longest > self.response:
            return f"response longer than {self.response} tokens; raise --max-response-tokens"
        return None

    def cut_document(self, row: Fitted, start_id: int | None) -> Fitted:
        ids = self._kept([*row.prompt, *row.responses[0].ids], self.total, start_id, ())
        return Fitted(ids[:1], (Response(ids[1:]),), (f"text cut to its {self._side(self.total)}",))

    def cut(
        self, row: Fitted, start_id: int | None, ending: Sequence[int], *, has_own_prompt: bool
    ) -> Fitted:
        """The policy picks the prompt's side. A response keeps its start, and gains no stop token:
        that would teach the model to break off."""
        prompt, responses, cuts = row.prompt, row.responses, []
        longest = max((len(response.ids) for response in responses), default=0)
        room = self.prompt if has_own_prompt else max(self.prompt, self.total - longest)
        if len(prompt) > room:
            prompt = self._kept(prompt, room, start_id, ending)
            side = self._side(room) if has_own_prompt else self.overlong.removeprefix("keep_")
            cuts.append(f"prompt cut to its {side}")
        room = self.response if has_own_prompt else self.total - len(prompt)
        if longest > room:
            responses = tuple(_start_of(response, room) for response in responses)
            if len(responses) == 2 and responses[0] == responses[1]:
                raise UnusableRowError(
                    f"chosen and rejected differ only after {room} tokens; "
                    "raise --max-response-tokens"
                )
            cuts.append(
                f"response cut to its {f'first {room} tokens' if has_own_prompt else 'start'}"
            )
        return Fitted(prompt, responses, tuple(cuts))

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
    if response.trained is None:
        return Response(response.ids[:room])
    trained = list(response.trained[:room])
    if not any(trained):
        raise UnusableRowError("nothing to train on within the limit; raise --max-response-tokens")
    end = len(trained) - trained[::-1].index(True)
    return Response(response.ids[:end], None if all(trained[:end]) else trained[:end])
