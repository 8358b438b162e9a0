"""Helpers for conversations: their messages, an assistant's reasoning, and common prefixes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from snugfit.chat.examples import Message, Text

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
OPEN, CLOSE = "<think>", "</think>"

_OPENING = re.compile(rf"\s*{OPEN}")


def as_messages(text: Text, role: str) -> list[Message]:
    """A conversation as it is, or a string as one message from `role`."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_assistant(message: Message) -> bool:
    return message["role"] == "assistant"


def is_blank(response: Text) -> bool:
    if isinstance(response, str):
        return not response.strip()
    turns = filter(is_assistant, response)
    said = ("content", "tool_calls", "function_calls", *REASONING_KEYS)
    return not any(str(turn.get(key) or "").strip() for turn in turns for key in said)


def joined(prompt: Text, completion: Text) -> list[Message]:
    """One conversation. If the prompt stops inside an assistant turn, the completion ends it."""
    before, after = as_messages(prompt, "user"), as_messages(completion, "assistant")
    if before and after and is_assistant(before[-1]) and is_assistant(after[0]):
        content = before[-1]["content"] + after[0]["content"]
        return [*before[:-1], before[-1] | after[0] | {"content": content}, *after[1:]]
    return before + after


def in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


class Reply(NamedTuple):
    """The words of an assistant's turn. If `is_inline`, its content held both."""

    reasoning: str
    answer: str
    is_inline: bool = False


def given_reasoning(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def reply_of(message: Message, *, opened: bool) -> Reply:
    """If the prompt may have `opened` the reasoning, the content needs only the closing tag."""
    content = message["content"]
    if (reasoning := given_reasoning(message)).strip():
        return Reply(reasoning, content)
    before, closed, answer = content.partition(CLOSE)
    opening = _OPENING.match(before)
    if closed and (opening or (opened and OPEN not in before)):
        return Reply(
            before[opening.end() if opening else 0 :].strip("\n"), answer.lstrip("\n"), True
        )
    return Reply("", content)


def with_reply(message: Message, reasoning: str, content: str) -> Message:
    """Templates differ in the key that they read, so the reasoning stands under each."""
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    keys = REASONING_KEYS if reasoning.strip() else ()
    return rest | {"content": content} | dict.fromkeys(keys, reasoning)


def shared_length(first: Sequence[object], *others: Sequence[object]) -> int:
    """How many leading items all the sequences have in common."""
    length = len(first)
    for other in others:
        length = min(length, len(other))
        if first[:length] != other[:length]:
            length = _first_difference(first, other, length)
    return length


def _first_difference(first: Sequence[object], other: Sequence[object], stop: int) -> int:
    """Halves the range, since slices compare far faster than their items do one by one."""
    start = 0
    while stop - start > 16:
        middle = (start + stop) // 2
        if first[start:middle] == other[start:middle]:
            start = middle
        else:
            stop = middle
    return next((i for i in range(start, stop) if first[i] != other[i]), stop)
