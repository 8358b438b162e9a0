"""A conversation as its trained turns, each with the prompt that sampling would be given for it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from snugfit.data.chat import is_assistant
from snugfit.data.examples import Message
from snugfit.data.prefix import shared_length
from snugfit.data.turns import TurnWriter
from snugfit.errors import InputError

_SHORT = 32
"""Up to this many messages, each prompt is simply rendered."""
MAX_MESSAGES_IN_FULL = 500


class Turn(NamedTuple):
    """Its prompt is the first `kept` characters of the prompt before, and then `added`."""

    kept: int
    added: str
    text: str


def transcript(
    writer: TurnWriter, messages: list[Message], places: list[int], prompt: str = ""
) -> Iterator[Turn]:
    """The turns at `places`, after an earlier `prompt`.

    Rendering every prompt takes time in the square of the length. So in a long conversation, each
    prompt is the one before, changed as a copy with only the first and the latest messages
    changes. Whenever the length has doubled, and at the end, the true prompt must agree.
    """
    previous, is_local = None, True
    for run in _doubling(places):
        if previous is not None and is_local and run[-1] > _SHORT:
            turns, expected = _abridged(writer, messages, [previous, *run], prompt)
            is_local = expected == _prompt(writer, messages[: run[-1]])
            if is_local:
                yield from turns
                previous, prompt = run[-1], expected
                continue
            if len(messages) > MAX_MESSAGES_IN_FULL:
                raise InputError(
                    f"the conversation has {len(messages):,} messages. Under a chat template whose "
                    f"turns depend on all those before, the most is {MAX_MESSAGES_IN_FULL}."
                )
        for previous in run:
            turn, prompt = _in_full(writer, messages, previous, prompt)
            yield turn


def _doubling(places: list[int]) -> Iterator[list[int]]:
    run: list[int] = []
    for place in places:
        if run and (place <= _SHORT or run[0] <= _SHORT or place > 2 * run[0] or run == places[:1]):
            yield run
            run = []
        run.append(place)
    if run:
        yield run


def _prompt(writer: TurnWriter, history: list[Message]) -> str:
    return writer.template.render(history, add_generation_prompt=True)


def _in_full(
    writer: TurnWriter, messages: list[Message], place: int, earlier: str
) -> tuple[Turn, str]:
    history = messages[:place]
    prompt = _prompt(writer, history)
    kept = shared_length(earlier, prompt)
    return Turn(kept, prompt[kept:], writer.text(history, prompt, messages[place])), prompt


def _abridged(
    writer: TurnWriter, messages: list[Message], places: list[int], prompt: str
) -> tuple[list[Turn], str]:
    """The turns at all places but the first, whose prompt is given, and the last one's prompt."""
    turns = []
    head = next(p for p, message in enumerate(messages) if p and is_assistant(message))
    for previous, place in pairwise(places):
        start = previous
        # A new question may change how everything since the last one is shown.
        if any(message["role"] == "user" for message in messages[previous:place]):
            start = _last(messages, "user", start)
        start = max(head, _last(messages, "assistant", start))
        history = messages[:head] + messages[start:place]
        before, after = (
            writer.template.attempt(some, add_generation_prompt=True)
            for some in (history[: len(history) - (place - previous)], history)
        )
        same = shared_length(before, after)
        if not (before and after and prompt.endswith(before[same:])):
            return [], ""
        kept = len(prompt) - len(before) + same
        prompt = prompt[:kept] + after[same:]
        turns.append(Turn(kept, after[same:], writer.text(history, after, messages[place])))
    return turns, prompt


def _last(messages: list[Message], role: str, stop: int) -> int:
    return next((p for p in range(stop - 1, 0, -1) if messages[p]["role"] == role), 0)
