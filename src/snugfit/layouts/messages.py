"""Conversations in any of their spellings, as the messages that chat templates take."""

import json
import re
from contextlib import suppress
from typing import Any

from snugfit.chat.conversation import REASONING_KEYS, NullContent, given_reasoning
from snugfit.chat.examples import Message, Text, Tools
from snugfit.chat.images import IMAGES
from snugfit.errors import InputError
from snugfit.layouts.images import listed
from snugfit.layouts.records import checked_string, is_empty, is_given, string, structured, wrong
from snugfit.readers.rows import Row

MAX_MESSAGES = 10_000

_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(_CALLERS, "assistant"),
    **dict.fromkeys(("tool_response", "environment"), "tool"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
TEMPLATES_OWN_ROLES = ("latest_reminder", "document", "documents", "available_tools", "control")
"""DeepSeek's and Granite's, which are never trained. Any other might be the assistant's name."""
_ROLES |= {role: role for role in TEMPLATES_OWN_ROLES}
_OWN_KEYS = ("role", "from", "content", "value", "tool_calls", "function_call")
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("thinking", "reasoning"), "reasoning"),
    "tool_call": "call",
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
}
_IMAGE_VALUES = ("image", "image_url", "url", "path", "base64", "value")
_PART_VALUES = ("text", "value", "content", "thinking", "reasoning")
_IDLE_PART_KEYS = ("type", "index", "annotations", "cache_control", "signature", "closed", "detail")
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
    if len(turns) > MAX_MESSAGES:
        raise InputError(f"'{column}' has {len(turns):,} messages. The most is {MAX_MESSAGES:,}.")
    messages: list[Message] = []
    for number, turn in enumerate(turns, start=1):
        name = f"message {number} of '{column}'"
        turn = structured(turn, name)
        message = _message(turn, name)
        # ms-swift gives each call of a turn a message of its own, after the turn's words.
        if _speaker(turn) == "tool_call" and messages and _is_same_turn(messages[-1], message):
            earlier = messages.pop()
            calls = [*earlier.get("tool_calls", ()), *message["tool_calls"]]
            message = earlier | {"tool_calls": calls}
        messages.append(message)
    return messages


def with_system(row: Row, messages: list[Message]) -> list[Message]:
    if not is_given(row, "system"):
        return messages
    system = {"role": "system", "content": string(row, "system")}
    if messages[0]["role"] != "system":
        return [system, *messages]
    if messages[0]["content"].strip() != system["content"].strip():
        raise InputError("the system column and the system message differ. Keep one of them.")
    return messages


def alpaca_prompt(row: Row, column: str) -> list[Message]:
    history = structured(row["history"], "'history'") if is_given(row, "history") else []
    is_list = isinstance(history, list)
    if not is_list or not all(isinstance(one, list | tuple) and len(one) == 2 for one in history):
        raise wrong("'history'", "a list of [instruction, output] pairs", history)
    messages = [
        {"role": role, "content": checked_string(words, "a turn of 'history'")}
        for exchange in history
        for role, words in zip(("user", "assistant"), exchange, strict=True)
    ]
    request = with_context(row, string(row, column))
    return with_system(row, [*messages, {"role": "user", "content": request}])


def with_context(row: Row, request: str) -> str:
    extras = [string(row, column) for column in ("input", "context") if is_given(row, column)]
    return "\n\n".join(filter(None, [request, *extras]))


def hh_messages(transcript: str) -> list[Message]:
    _, *parts = _HH_SPEAKER.split(transcript)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLES[speaker.lower()], "content": words} for speaker, words in turns]


def tools(row: Row) -> Tools:
    # The older names of OpenAI and Mistral might, beside any other layout, mean something else.
    names = ("tools", "functions", "available_tools") if "messages" in row else ("tools",)
    if not (column := next((name for name in names if is_given(row, name)), None)):
        return ()
    given = structured(row[column], f"'{column}'")
    schemas = []
    for schema in given if isinstance(given, list) else [given]:
        schema = structured(schema, f"'{column}'")
        _function(schema, f"each of '{column}'")
        schemas.append(schema if "function" in schema else {"type": "function", "function": schema})
    return tuple(schemas)


def _speaker(turn: dict[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from")).strip().lower()


def _is_same_turn(earlier: Message, call: Message) -> bool:
    """Not if either has a key of its own, such as a flag that the other lacks."""
    words = ("content", "tool_calls", *REASONING_KEYS)
    first, second = ({k: v for k, v in one.items() if k not in words} for one in (earlier, call))
    return first == second and not given_reasoning(call)


def _message(turn: Any, name: str) -> Message:
    if not isinstance(turn, dict):
        raise wrong(name, "an object with 'role' and 'content'", turn)
    speaker = turn.get("role") or turn.get("from")
    content = turn["content"] if turn.get("content") is not None else turn.get("value")
    calls = turn.get("tool_calls") or turn.get("function_call")
    rest = {key: value for key, value in turn.items() if key not in _OWN_KEYS and value is not None}
    has_words = "content" in turn or "value" in turn
    if speaker is None or not (calls or has_words or given_reasoning(rest)):
        raise wrong(name, "an object with 'role' and 'content', or 'from' and 'value'", turn)
    if (role := _ROLES.get(_speaker(turn))) is None:
        raise wrong(f"the role of {name}", "one of system, user, assistant, tool", speaker)
    if _speaker(turn) in _CALLERS and not calls:
        if not content:
            raise wrong(f"the content of {name}", "a tool call", content)
        calls, content = content, None
    if role == "tool" and content is not None and not _is_words(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    is_null = content is None and bool(calls)
    if content is None and (calls or given_reasoning(rest) or rest.get("function_calls")):
        content = ""
    parts = _parts(content, f"the content of {name}")
    message: Message = {
        "role": role,
        "content": NullContent() if is_null else "".join(parts["text"]),
    }
    # Ollama lists a message's images beside its content.
    beside = [(0, image) for image in listed(rest.get(IMAGES), name)]
    if images := beside + parts["image"]:
        rest[IMAGES] = images
    elif rest.get(IMAGES):
        del rest[IMAGES]
    calls = structured(calls or [], name)
    if made := [*(calls if isinstance(calls, list) else [calls]), *parts["call"]]:
        if role != "assistant":
            raise InputError(f"{name} has tool calls, but is not the assistant's.")
        message["tool_calls"] = [_call(call, f"a tool call in {name}") for call in made]
    thoughts = [checked_string(rest[k], f"{k!r} in {name}") for k in REASONING_KEYS if rest.get(k)]
    if parts["reasoning"]:
        thoughts.append("".join(parts["reasoning"]))
        rest[REASONING_KEYS[0]] = thoughts[-1]
    if thoughts and role != "assistant":
        raise InputError(f"{name} has reasoning, but is not the assistant's.")
    if len({thought.strip() for thought in thoughts}) > 1:
        keys = " and ".join(repr(key) for key in REASONING_KEYS if rest.get(key))
        raise InputError(f"{name} has reasoning in two places that differ: see {keys}.")
    return message | rest


def _is_words(content: Any) -> bool:
    """Text or its parts, and not any other value that a tool may return."""
    if isinstance(content, list) and content:
        return all(isinstance(part, dict) and "type" in part for part in content)
    return isinstance(content, str)


def _parts(content: Any, name: str) -> dict[str, list[Any]]:
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": [], "image": []}
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return parts | {"text": [checked_string(content, name)]}
    for part in content:
        kind = _PART_KINDS.get(str(part.get("type")))
        if kind is None:
            cause = f"has a part of type {part.get('type')}"
            raise InputError(f"{name} {cause}. Only text and images are read.")
        keys = _IMAGE_VALUES if kind == "image" else _PART_VALUES
        own = next((key for key in keys if part.get(key) is not None), keys[0])
        for key, value in part.items():
            if key != own and key not in _IDLE_PART_KEYS and not is_empty(value):
                raise InputError(f"a part of {name} has the key {key!r}, which is not read.")
        value = part.get(own)
        if kind == "reasoning" and isinstance(value, list):  # as Mistral nests it
            value = "".join(_parts(value, name)["text"])
        if kind == "image":
            value = sum(map(len, parts["text"])), _image(value, own, name)
        parts[kind].append(value if kind in ("call", "image") else checked_string(value, name))
    return parts


def _image(value: Any, key: str, name: str) -> Any:
    """What an image part names, if anything."""
    if key == "base64":
        return f"data:;base64,{value}"
    given = listed(value["url"] if isinstance(value, dict) and "url" in value else value, name)
    if len(given) > 1:
        raise wrong(f"an image part of {name}", "one image", value)
    return given[0] if given else None


def _call(call: Any, name: str) -> dict[str, Any]:
    """Templates write the arguments as JSON themselves, so text would be escaped twice."""
    call = structured(call, name)
    function = _function(call, name)
    arguments = function.get("arguments") or function.get("parameters") or {}
    with suppress(InputError):  # they are free text, or a model's slip that the row is about
        arguments = structured(arguments, name)
    identifier = {"id": call["id"]} if call.get("id") else {}
    body = {"name": function["name"], "arguments": arguments}
    return identifier | {"type": "function", "function": body}


def _function(entry: Any, name: str) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise wrong(name, "an object with a function's 'name'", entry)
    checked_string(json.dumps(function, ensure_ascii=False, default=repr), name)
    return function
