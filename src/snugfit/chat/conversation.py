"""Helpers for conversations: their messages, an assistant's reasoning, and common prefixes."""

from collections.abc import Sequence

from snugfit.chat.examples import Message, Text

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class NullContent(str):
    """The content of a turn that only calls tools. Some templates tell it from an empty text."""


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
    if isinstance(message["content"], list):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def given_reasoning(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def shared_length(first: Sequence[object], *others: Sequence[object]) -> int:
    """How many leading items all the sequences have in common."""
    stop = min(map(len, (first, *others)))
    for other in others:
        # Halves the range, since slices compare far faster than their items do one by one.
        start, middle = 0, stop
        while start < stop:
            if first[start:middle] == other[start:middle]:
                start = middle
            else:
                stop = middle - 1
            middle = (start + stop + 1) // 2
    return stop
