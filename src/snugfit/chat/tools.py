"""Tool use under any chat template. What a template would leave out is written as text."""

import json
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from snugfit.chat.examples import Message, Tools

QUESTION: Message = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any"}}}
_FUNCTION = {"name": "probed_schema", "description": "A probe", "parameters": _PARAMETERS}
_CALL = {"name": "probed_call", "arguments": {"x": "probed_argument"}}
EXCHANGE: list[Message] = [
    QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "probe0000", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "content": "probed_reply", "tool_call_id": "probe0000"},
]
_json = partial(json.dumps, ensure_ascii=False, default=str)


def uses_tools(messages: list[Message], tools: Tools) -> bool:
    return bool(tools) or any("tool_calls" in m or m["role"] == "tool" for m in messages)


class ToolSupport(NamedTuple):
    """What a template shows by itself."""

    schemas: bool
    calls: bool
    wants_text_arguments: bool
    hides_later_calls: bool

    @classmethod
    def probe(cls, render: Callable[[list[Message], Tools], str | None]) -> "ToolSupport":
        """`render` gives None for a conversation that the template refuses."""
        offered = ({"type": "function", "function": _FUNCTION},)

        def shows(messages: list[Message], *words: str) -> bool:
            text = render(messages, offered) or ""
            # Python's spelling of the arguments means that the template took them for text.
            return all(word in text for word in words) and "{'x'" not in text

        wanted = "probed_call", "probed_argument", "probed_reply"
        as_objects = shows(EXCHANGE, *wanted)
        as_text = not as_objects and shows([*map(_with_text_arguments, EXCHANGE)], *wanted)
        call = EXCHANGE[1]["tool_calls"][0]
        calls = [call, call | {"id": "probe0001", "function": _CALL | {"name": "probed_next"}}]
        both = EXCHANGE[1] | {"tool_calls": calls}
        twice = [QUESTION, _with_text_arguments(both) if as_text else both]
        hides_later = shows(twice, "probed_call") and not shows(twice, "probed_next")
        return cls(shows([QUESTION], "probed_schema"), as_objects or as_text, as_text, hides_later)

    def singly(self, turn: Message) -> list[Message]:
        """The turn, or one for each of its calls if the template would show only the first."""
        if not (self.calls and self.hides_later_calls and "tool_calls" in turn):
            return [turn]
        first, *rest = turn["tool_calls"]
        later = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in rest]
        return [turn | {"tool_calls": [first]}, *later]

    def adapt(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        if not self.calls:
            messages = as_plain_turns(messages)
        elif self.wants_text_arguments:
            messages = [_with_text_arguments(message) for message in messages]
        if self.schemas or not tools:
            return messages, tools
        # Every template shows the first message, whereas some refuse a system turn.
        listing = _tagged("tools", "\n".join(map(_json, tools)))
        first, *rest = messages
        return [first | {"content": f"{listing}\n\n{first['content']}"}, *rest], ()


def odd_arguments(turn: Message) -> list[Any]:
    """Those of its calls that are not an object, which only some templates can show."""
    given = (call["function"]["arguments"] for call in turn.get("tool_calls", ()))
    return [arguments for arguments in given if not isinstance(arguments, dict)]


def tagged_calls(turn: Message) -> list[str]:
    return [_tagged("tool_call", _json(call["function"])) for call in turn.get("tool_calls", ())]


def as_plain_turns(messages: list[Message]) -> list[Message]:
    """With calls and their results written into the messages, between tags."""
    turns: list[Message] = []
    for are_replies, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_replies:
            replies = (_tagged("tool_response", message["content"]) for message in run)
            turns.append({"role": "user", "content": "\n".join(replies)})
            continue
        for message in run:
            turn = {key: value for key, value in message.items() if key != "tool_calls"}
            parts = filter(None, [turn["content"], *tagged_calls(message)])
            turns.append(turn | {"content": "\n".join(parts)})
    return turns


def _with_text_arguments(message: Message) -> Message:
    message = deepcopy(message)
    for function in (call["function"] for call in message.get("tool_calls", ())):
        if not isinstance(function["arguments"], str):
            function["arguments"] = _json(function["arguments"])
    return message


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
