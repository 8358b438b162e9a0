"""A conversation's trained turns, each as the text that the model would write after its prompt.

The template's own text is used wherever it follows the prompt and holds the whole turn. Where it
does not, the turn is put together from what the template writes around a short one.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from snugfit.chat.controls import Controls, new_mark
from snugfit.chat.conversation import REASONING_KEYS, given_reasoning, is_assistant, shared_length
from snugfit.chat.examples import Message, Tokenizer
from snugfit.chat.template import ANSWER, MARK, QUESTION, ChatTemplate, template_sources
from snugfit.chat.tools import EXCHANGE, tagged_calls
from snugfit.errors import InputError

_THOUGHT = new_mark()
"""Marks a turn's reasoning, as MARK does its answer."""
OPEN, CLOSE = "<think>", "</think>"
_TAGS = f"{OPEN}\n", f"\n{CLOSE}\n\n"
_squeezed = partial(re.compile(r"\s+").sub, "")

_SHORT = 32
"""Up to this many messages, each prompt is simply rendered."""
MAX_MESSAGES_IN_FULL = 500


class Reply(NamedTuple):
    """The words of an assistant's turn. If `is_inline`, its content held both."""

    reasoning: str
    answer: str
    is_inline: bool = False


class TurnWriter:
    """`stop_ids` gains the token that ends the template's assistant turns."""

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, stop_ids: Iterable[int]
    ) -> None:
        self.template = template
        source = "\n".join(template_sources(tokenizer))
        self._knows_tags = CLOSE in source
        plain = template.attempt([QUESTION, with_reply(ANSWER, "", MARK)])
        reasoned = template.attempt([QUESTION, with_reply(ANSWER, _THOUGHT, MARK)])
        opening, found, closing = reasoned.partition(MARK)[0].partition(_THOUGHT)
        self._delimiters = (opening[shared_length(opening, plain) :], closing) if found else _TAGS

        self._ending = plain.partition(MARK)[2]
        self.trailer, terminator_ids = _terminator(self._ending, closing, tokenizer)
        """What the template writes after a turn's terminator, which the model never does."""
        self.stop_ids = frozenset((*stop_ids, *terminator_ids))
        stops = set(filter(None, tokenizer.convert_ids_to_tokens(sorted(self.stop_ids))))
        self.stop = re.compile("|".join(rf"\s*{re.escape(stop)}" for stop in stops) or "(?!)")

        system = {"role": "system", "content": "Hello"}
        turns = [QUESTION, ANSWER, QUESTION]
        frames = map(template.attempt_prompt, (turns, [system, *turns]))
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        called = template.attempt([{"role": "user", "content": MARK}, EXCHANGE[1]])
        inside = "".join([*self._delimiters, called.partition(MARK)[2]])
        self.controls = Controls(added, stops, "".join(frames) + plain, inside, source)

    def using(self, template: ChatTemplate) -> "TurnWriter":
        writer = copy.copy(self)
        writer.template = template
        return writer

    def reply(self, turn: Message, prompt: str = "") -> Reply:
        content = turn["content"]
        if (reasoning := given_reasoning(turn)).strip():
            return Reply(reasoning, content)
        before, closed, answer = content.partition(CLOSE)
        # If the prompt may have opened the reasoning, the content needs only the closing tag.
        is_opened = self._knows_tags or self._closing_for(prompt) is not None
        if closed and (before.lstrip().startswith(OPEN) or (is_opened and OPEN not in before)):
            return Reply(before.split(OPEN, 1)[-1].strip("\n"), answer.lstrip("\n"), True)
        return Reply("", content)

    def text(self, history: list[Message], prompt: str, turn: Message) -> str:
        """`prompt` is the rendering of `history`."""
        reply = self.reply(turn, prompt)
        text = self._from_template(history, prompt, turn, reply)
        if text is None and history != [QUESTION]:
            # The template may have rewritten the history, and a short one has nothing to rewrite.
            short = self.template.attempt_prompt([QUESTION])
            if short and self._closing_for(short) == self._closing_for(prompt):
                text = self._from_template([QUESTION], short, turn, reply)
        text = self._assembled(prompt, turn, reply) if text is None else text
        return text.removesuffix(self.trailer)

    def rest(self, history: list[Message], begun: Message, prompt: str, turn: Message) -> str:
        """As `text`, where `prompt` stops within the turn, after the words of `begun`."""
        reply = Reply(given_reasoning(turn), turn["content"])
        whole = begun | turn | {"content": begun["content"] + _marked(reply.answer, MARK)}
        text = self._following(history, prompt, whole, reply)
        text = self._assembled(prompt, turn, reply, is_begun=True) if text is None else text
        return text.removesuffix(self.trailer)

    def _from_template(
        self, history: list[Message], prompt: str, turn: Message, reply: Reply
    ) -> str | None:
        reasoning, answer = _marked(reply.reasoning, _THOUGHT), _marked(reply.answer, MARK)
        text = self._following(history, prompt, with_reply(turn, reasoning, answer), reply)
        if text is None and "tool_calls" in turn and answer.strip():
            # Some templates show no words beside a call, but do show reasoning.
            both = "\n\n".join(filter(None, [reasoning, answer]))
            text = self._following(history, prompt, with_reply(turn, both, ""), reply)
        if not reply.is_inline:
            return text
        before, closing, answer = turn["content"].partition(CLOSE)
        head, _, tail = before.rpartition(reply.reasoning.strip() or before or CLOSE)
        marked = head + _marked(reply.reasoning.strip(), _THOUGHT) + tail
        content = (marked if reply.reasoning.strip() else before) + closing + _marked(answer, MARK)
        inline = self._following(history, prompt, turn | {"content": content}, reply)
        if text is None or inline is None:
            return inline if text is None else text
        # The row's own spacing is kept, unless the template has another place for reasoning.
        if CLOSE in text or reply.reasoning.strip():
            return inline if inline.count(CLOSE) == text.count(CLOSE) else text
        return inline if self._delimiters == _TAGS and not self._knows_tags else text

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
        short = template.attempt_prompt([QUESTION])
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


def with_reply(message: Message, reasoning: str, content: str) -> Message:
    """Templates differ in the key that they read, so the reasoning stands under each."""
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    keys = REASONING_KEYS if reasoning.strip() else ()
    return rest | {"content": content} | dict.fromkeys(keys, reasoning)


def holds(text: str, parts: Iterable[str]) -> bool:
    """Whether each part is in the text, however a template has spaced it."""
    return all(part.strip() in text or _squeezed(part) in _squeezed(text) for part in parts)


def _marked(text: str, mark: str) -> str:
    """A short text might be found among the template's own words, but not after a mark."""
    return text and re.sub(r"(?=\S)", mark, text, count=1)


def _shows_calls(text: str, turn: Message) -> bool:
    return all(call["function"]["name"] in text for call in turn.get("tool_calls", ()))


def _terminator(ending: str, between: str, tokenizer: Tokenizer) -> tuple[str, list[int]]:
    """The rest of a turn's `ending` after its first control token, and that token.

    A token that also stands `between` the reasoning and the answer does not end the turn.
    """
    added = tokenizer.added_tokens_decoder
    for token_id in tokenizer(ending, add_special_tokens=False)["input_ids"]:
        # Some vocabularies hold runs of white space as added tokens.
        token = added[token_id].content if token_id in added else ""
        if token.strip() and token in ending and token not in between:
            return ending.partition(token)[2], [token_id]
    return ending, []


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
    rendered = partial(writer.template.render, add_generation_prompt=True)
    previous, is_local = None, True
    for run in _doubling(places):
        if previous is not None and is_local and run[-1] > _SHORT:
            turns, expected = _abridged(writer, messages, [previous, *run], prompt)
            is_local = expected == rendered(messages[: run[-1]])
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
            history = messages[:previous]
            earlier, prompt = prompt, rendered(history)
            kept = shared_length(earlier, prompt)
            yield Turn(kept, prompt[kept:], writer.text(history, prompt, messages[previous]))


def _doubling(places: list[int]) -> Iterator[list[int]]:
    run: list[int] = []
    for place in places:
        if run and (place <= _SHORT or run[0] <= _SHORT or place > 2 * run[0] or run == places[:1]):
            yield run
            run = []
        run.append(place)
    if run:
        yield run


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
        before = writer.template.attempt_prompt(history[: len(history) - (place - previous)])
        after = writer.template.attempt_prompt(history)
        same = shared_length(before, after)
        if not (before and after and prompt.endswith(before[same:])):
            return [], ""
        kept = len(prompt) - len(before) + same
        prompt = prompt[:kept] + after[same:]
        turns.append(Turn(kept, after[same:], writer.text(history, after, messages[place])))
    return turns, prompt


def _last(messages: list[Message], role: str, stop: int) -> int:
    return next((p for p in range(stop - 1, 0, -1) if messages[p]["role"] == role), 0)
