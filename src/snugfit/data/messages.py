"""Conversations in any of their spellings, as the messages that chat templates take."""

import json
import re
from typing import Any

from snugfit.data.columns import checked_string, is_given, string, structured, wrong
from snugfit.data.examples import Message, Text, Tools
from snugfit.data.rows import Row
from snugfit.errors import InputError

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_OWN_KEYS = ("role", "from", "content", "value", "tool_calls", "function_call")
_HH_SPEAKER = re.compile(r"(?:^\n*|\n\n)(Human|Assistant): ?")


def text(row: Row, column: str) -> Text:
    if isinstance(row[column], list | dict):
        return conversation(row, column)
    if isinstance(row[column], str):
        return string(row, column)
    raise wrong(f"'{column}'", "a string or a list of messages", row[column])


def conversation(row: Row, column: str) -> list[Message]:
    turns = structured(row[column], f"'{column}'")
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns:
        raise wrong(f"'{column}'", "a list of one or more messages", turns)
    return [_message(turn, f"message {n} of '{column}'") for n, turn in enumerate(turns, start=1)]


def with_system(row: Row, messages: list[Message]) -> list[Message]:
    if not is_given(row, "system"):
        return messages
    system = {"role": "system", "content": string(row, "system")}
    if messages[0]["role"] != "system":
        return [system, *messages]
    if messages[0]["content"].strip() != system["content"].strip():
        raise InputError("the 'system' column and the system message differ. Keep one of them.")
    return messages


def alpaca_prompt(row: Row) -> list[Message]:
    history = structured(row["history"], "'history'") if is_given(row, "history") else []
    if not isinstance(history, list) or any(
        not isinstance(exchange, list | tuple) or len(exchange) != 2 for exchange in history
    ):
        raise wrong("'history'", "a list of [instruction, output] pairs", history)
    messages = [
        {"role": role, "content": checked_string(words, "a turn of 'history'")}
        for exchange in history
        for role, words in zip(("user", "assistant"), exchange, strict=True)
    ]
    extras = [string(row, column) for column in ("input", "context") if is_given(row, column)]
    request = "\n\n".join(filter(None, [string(row, "instruction"), *extras]))
    return with_system(row, [*messages, {"role": "user", "content": request}])


def is_hh_transcript(value: Any) -> bool:
    return (
        isinstance(value, str)
        and value.lstrip("\n").startswith("Human:")
        and "\n\nAssistant:" in value
    )


def hh_messages(transcript: str) -> list[Message]:
    _, *parts = _HH_SPEAKER.split(transcript)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLES[speaker.lower()], "content": words} for speaker, words in turns]


def tools(row: Row) -> Tools:
    if not is_given(row, "tools"):
        return ()
    given = structured(row["tools"], "'tools'")
    schemas = []
    for schema in given if isinstance(given, list) else [given]:
        schema = structured(schema, "'tools'")
        _function(schema, "each of 'tools'")
        schemas.append(schema if "function" in schema else {"type": "function", "function": schema})
    return tuple(schemas)


def _message(turn: Any, name: str) -> Message:
    turn = structured(turn, name)
    if not isinstance(turn, dict):
        raise wrong(name, "an object with 'role' and 'content'", turn)
    speaker = turn.get("role") or turn.get("from")
    content = turn["content"] if turn.get("content") is not None else turn.get("value")
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker is None or not (calls or "content" in turn or "value" in turn):
        raise wrong(name, "an object with 'role' and 'content', or 'from' and 'value'", turn)
    spelling = str(speaker).strip().lower()
    if spelling not in _ROLES:
        raise wrong(f"the role of {name}", "one of system, user, assistant, tool", speaker)
    role = _ROLES[spelling]
    if spelling == "function_call":
        calls, content = calls or content, None
    if calls and role != "assistant":
        raise InputError(f"{name} has tool calls, but is not the assistant's.")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    words = "" if calls and content is None else _content(content, f"the content of {name}")
    message: Message = {"role": role, "content": words}
    if calls:
        calls = structured(calls, name)
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, f"a tool call in {name}") for call in listed]
    return message | {k: v for k, v in turn.items() if k not in _OWN_KEYS and v is not None}


def _content(content: Any, name: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        for part in content:
            if part.get("type") != "text":
                raise InputError(
                    f"{name} has a part of type {part.get('type')}. Only text is read."
                )
        return "".join(checked_string(part.get("text"), name) for part in content)
    return checked_string(content, name)


def _call(call: Any, name: str) -> dict[str, Any]:
    """Templates write the arguments as JSON themselves, so text would be escaped twice."""
    call = structured(call, name)
    function = _function(call, name)
    arguments = structured(function.get("arguments") or function.get("parameters") or {}, name)
    if not isinstance(arguments, dict):
        raise wrong(f"the arguments of {name}", "an object, or its JSON text", arguments)
    identifier = {"id": call["id"]} if call.get("id") else {}
    body = {"name": function["name"], "arguments": arguments}
    return identifier | {"type": "function", "function": body}


def _function(entry: Any, name: str) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise wrong(name, "an object with a function's 'name'", entry)
    checked_string(json.dumps(function, ensure_ascii=False, default=repr), name)
    return function
