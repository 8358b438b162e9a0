"""An assistant's reasoning, under any of its keys or between tags in the content."""

import re
from typing import NamedTuple

from snugfit.data.examples import Message

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
OPEN, CLOSE = "<think>", "</think>"

_OPENING = re.compile(rf"\s*{OPEN}")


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
