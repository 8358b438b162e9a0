"""A conversation's trained turns, each as the text that the model would write after its prompt.

The template's own text is used wherever it follows the prompt and holds the whole turn. Where it
does not, the turn is put together from what the template writes around a short one.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from snugfit.chat.controls import Controls, new_mark
from snugfit.chat.conversation import (
    CLOSE,
    OPEN,
    Reply,
    given_reasoning,
    is_assistant,
    reply_of,
    shared_length,
    with_reply,
)
from snugfit.chat.examples import Message
from snugfit.chat.template import ANSWER, MARK, QUESTION, ChatTemplate, template_sources
from snugfit.chat.tools import EXCHANGE, tagged_calls
from snugfit.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_THOUGHT = new_mark()
"""Marks a turn's reasoning, as MARK does its answer."""
_TAGS = f"{OPEN}\n", f"\n{CLOSE}\n\n"

_SHORT = 32
"""Up to this many messages, each prompt is simply rendered."""
MAX_MESSAGES_IN_FULL = 500


class TurnWriter:
    """`stop_ids` gains the token that ends the template's assistant turns."""

    def __init__(
        self, template: ChatTemplate, tokenizer: "PreTrainedTokenizerBase", stop_ids: Iterable[int]
    ) -> None:
        self.template = template
        source = "\n".join(template_sources(tokenizer))
        self._knows_tags = CLOSE in source
        plain = template.attempt([QUESTION, with_reply(ANSWER, "", MARK)])
        reasoned = template.attempt([QUESTION, with_reply(ANSWER, _THOUGHT, MARK)])
        opening, found, closing = reasoned.partition(MARK)[0].partition(_THOUGHT)
        self._delimiters = (opening[shared_length(opening, plain) :], closing) if found else _TAGS

        self._ending = plain.partition(MARK)[2]
        self._terminator, terminator_ids = _terminator(self._ending, closing, tokenizer)
        self.stop_ids = frozenset((*stop_ids, *terminator_ids))
        stops = set(filter(None, tokenizer.convert_ids_to_tokens(sorted(self.stop_ids))))
        self.stop = re.compile("|".join(rf"\s*{re.escape(stop)}" for stop in stops) or "(?!)")

        system = {"role": "system", "content": "Hello"}
        turns = [QUESTION, ANSWER, QUESTION]
        frames = (
            template.attempt(m, add_generation_prompt=True) for m in (turns, [system, *turns])
        )
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        called = template.attempt([{"role": "user", "content": MARK}, EXCHANGE[1]])
        inside = "".join([*self._delimiters, called.partition(MARK)[2]])
        self.controls = Controls(added, stops, "".join(frames) + plain, inside, source)

    def using(self, template: ChatTemplate) -> "TurnWriter":
        writer = copy.copy(self)
        writer.template = template
        return writer

    @property
    def trailer(self) -> str:
        """What the template writes after a turn's terminator, which the model never does."""
        return self._ending[len(self._terminator) :]

    def reply(self, turn: Message, prompt: str = "") -> Reply:
        return reply_of(turn, opened=self._knows_tags or self._closing_for(prompt) is not None)

    def text(self, history: list[Message], prompt: str, turn: Message) -> str:
        """`prompt` is the rendering of `history`."""
        reply = self.reply(turn, prompt)
        text = self._from_template(history, prompt, turn, reply)
        if text is None and history != [QUESTION]:
            # The template may have rewritten the history, and a short one has nothing to rewrite.
            short = self.template.attempt([QUESTION], add_generation_prompt=True)
            if short and self._closing_for(short) == self._closing_for(prompt):
                text = self._from_template([QUESTION], short, turn, reply)
        return self._trimmed(self._assembled(prompt, turn, reply) if text is None else text)

    def rest(self, history: list[Message], begun: Message, prompt: str, turn: Message) -> str:
        """As `text`, where `prompt` stops within the turn, after the words of `begun`."""
        reply = Reply(given_reasoning(turn), turn["content"])
        whole = begun | turn | {"content": begun["content"] + _marked(reply.answer, MARK)}
        text = self._following(history, prompt, whole, reply)
        return self._trimmed(self._assembled(prompt, turn, reply, True) if text is None else text)

    def _from_template(
        self, history: list[Message], prompt: str, turn: Message, reply: Reply
    ) -> str | None:
        texts = (self._following(history, prompt, one, reply) for one in _spellings(turn, reply))
        text = next((text for text in texts if text is not None), None)
        if not reply.is_inline:
            return text
        before, closing, answer = turn["content"].partition(CLOSE)
        head, _, tail = before.rpartition(reply.reasoning.strip() or before or CLOSE)
        marked = head + _marked(reply.reasoning.strip(), _THOUGHT) + tail
        content = (marked if reply.reasoning.strip() else before) + closing + _marked(answer, MARK)
        inline = self._following(history, prompt, turn | {"content": content}, reply)
        # The row's own spacing is kept, unless the template has another place for reasoning.
        if text is None or (inline is not None and self._is_like(inline, text, reply)):
            return inline
        return text

    def _is_like(self, inline: str, text: str, reply: Reply) -> bool:
        if CLOSE in text or reply.reasoning.strip():
            return inline.count(CLOSE) == text.count(CLOSE)
        return self._delimiters == _TAGS and not self._knows_tags

    def _following(
        self, history: list[Message], prompt: str, marked: Message, reply: Reply
    ) -> str | None:
        """What the template adds to the prompt, if that holds all of the turn."""
        whole = self.template.attempt([*history, *self.template.tool_support.singly(marked)])
        if not whole or not whole.startswith(prompt):
            return None
        text = whole[len(prompt) :]
        parts = _marked(reply.reasoning, _THOUGHT), _marked(reply.answer, MARK)
        if not (holds(text, parts) and _shows_calls(text, marked)):
            return None
        return text.replace(MARK, "").replace(_THOUGHT, "")

    def _assembled(self, prompt: str, turn: Message, reply: Reply, is_begun: bool = False) -> str:
        reasoning, closing = reply.reasoning.strip("\n"), self._closing_for(prompt)
        if closing is not None and (reasoning or not is_begun):
            thought = reasoning + closing
        else:
            thought = reasoning.join(_TAGS) if reasoning else ""

        template, answered = self.template, [QUESTION, with_reply(ANSWER, "", MARK)]
        header = template.attempt(answered).partition(MARK)[0]
        short = template.attempt([QUESTION], add_generation_prompt=True)
        is_within = is_begun or closing is not None
        opening = "" if is_within else header[shared_length(header, short) :]
        if "tool_calls" not in turn:
            # The template may write more after the words, from the turn's other keys.
            ending = template.attempt([QUESTION, with_reply(turn, "", MARK)]).partition(MARK)[2]
            return opening + thought + reply.answer + (ending or self._ending)

        for content in (MARK, "") if reply.answer.strip() else ("",):
            calls = template.tool_support.singly(with_reply(turn, "", content))
            whole = template.attempt([QUESTION, *calls])
            start = len(header) if whole.startswith(header) else shared_length(whole, header, short)
            text = whole[start:]
            if content and MARK in text and _shows_calls(text, turn):
                return opening + thought + text.replace(MARK, reply.answer, 1)
        if not _shows_calls(text, turn):
            text = "\n".join(tagged_calls(turn)) + self._ending
        words = reply.answer + "\n" if reply.answer.strip() else ""
        return (opening if whole.startswith(header) else "") + thought + words + text

    def _closing_for(self, prompt: str) -> str | None:
        """What closes the reasoning, if the prompt has opened it."""
        end = prompt[-200:].rstrip()
        opening, closing = self._delimiters
        if end.endswith(CLOSE):
            return None
        if end.endswith(OPEN):
            return closing if CLOSE in closing else _TAGS[1]
        return closing if opening.strip() and end.endswith(opening.strip()) else None

    def _trimmed(self, text: str) -> str:
        return text.removesuffix(self.trailer)


def holds(text: str, parts: Iterable[str]) -> bool:
    """Whether each part is in the text, however a template has spaced it."""
    return all(part.strip() in text or _squeezed(part) in _squeezed(text) for part in parts)


def _squeezed(text: str) -> str:
    return re.sub(r"\s+", "", text)


def _marked(text: str, mark: str) -> str:
    """A short text might be found among the template's own words, but not after a mark."""
    return re.sub(r"(?=\S)", mark, text, count=1)


def _spellings(turn: Message, reply: Reply) -> Iterator[Message]:
    reasoning, answer = _marked(reply.reasoning, _THOUGHT), _marked(reply.answer, MARK)
    yield with_reply(turn, reasoning, answer)
    if "tool_calls" in turn and answer.strip():
        # Some templates show no words beside a call, but do show reasoning.
        yield with_reply(turn, "\n\n".join(filter(None, [reasoning, answer])), "")


def _shows_calls(text: str, turn: Message) -> bool:
    return all(call["function"]["name"] in text for call in turn.get("tool_calls", ()))


def _terminator(
    ending: str, between: str, tokenizer: "PreTrainedTokenizerBase"
) -> tuple[str, list[int]]:
    """What follows an assistant's words up to the first control token, and that token.

    A token that also stands `between` the reasoning and the answer does not end the turn.
    """
    added = tokenizer.added_tokens_decoder
    for token_id in tokenizer(ending, add_special_tokens=False)["input_ids"]:
        # Some vocabularies hold runs of white space as added tokens.
        token = added[token_id].content if token_id in added else ""
        if token.strip() and token in ending and token not in between:
            return ending[: ending.index(token) + len(token)], [token_id]
    return "", []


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
