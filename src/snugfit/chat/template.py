"""Chat templates: finding one, its variables, and rendering conversations with it.

Templates declare nothing, so what one can show is found by trial.
"""

import copy
import inspect
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from snugfit.chat.controls import ESCAPE, new_mark
from snugfit.chat.conversation import (
    REASONING_KEYS,
    NullContent,
    given_reasoning,
    in_parts,
    is_assistant,
)
from snugfit.chat.examples import Message, Tokenizer, Tools
from snugfit.chat.images import marked_sizes, unmarked
from snugfit.chat.tools import EXCHANGE, QUESTION, ToolSupport, uses_tools
from snugfit.config.values import user_path
from snugfit.errors import InputError, first_line
from snugfit.images.files import Size
from snugfit.images.processor import ImageProcessor
from snugfit.text import read_text

MARK = new_mark()
ANSWER: Message = {"role": "assistant", "content": "Hello"}

_DATE_FIELD = re.compile(r"(?<!\{)%[-_0^]?[A-Za-z]")
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_CODE = re.compile(rf"\{{[{{%](?:{_STRING.pattern}|[^'\"])*?[%}}]\}}", re.DOTALL)

NAMED_TEMPLATES = {
    "tulu": (
        "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content }}"
        "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}"
        "{% if m.role != 'assistant' or not loop.last %}{{ '\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
    ),
    "chatml": (
        "{% for m in messages %}"
        "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "hh": (
        "{% for m in messages %}"
        "{{ '\\n\\n' + ('Human' if m.role == 'user' else m.role | capitalize) + ': ' + m.content }}"
        "{% if m.role == 'assistant' and loop.last %}{{ eos_token }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
    ),
}


class ChatTemplate:
    """A tokenizer's chat template. What it has no place for is written into the messages."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        variables: Mapping[str, Any],
        now: datetime,
        images: ImageProcessor | None = None,
    ) -> None:
        self._tokenizer, self._variables, self._now = tokenizer, variables, now
        self._images = images
        self._tools: Tools = ()
        self._skips_null = False
        # The templates of some models that also read images show only a list of parts.
        question, self._wants_parts = {"role": "user", "content": MARK}, False
        self._wants_parts = not self._shows([question]) and self._shows([in_parts(question)])
        system = {"role": "system", "content": MARK}
        self._hides_first_system = self._hides([system, QUESTION])
        self._hides_later_system = self._hides([QUESTION, ANSWER, system, QUESTION])
        self._has_one_system = self._hides([system, system | {"content": "Hello"}, QUESTION])
        self.tool_support = ToolSupport.probe(self._tried)
        # Inkling's writes an empty message for an empty content, and none for a null one.
        empty = self._tried(EXCHANGE) or ""
        null = self._tried([QUESTION, EXCHANGE[1] | {"content": None}, EXCHANGE[2]]) or ""
        self._skips_null = "probed_call" in null and len(null) < len(empty)

    def for_row(self, tools: Tools, variables: Mapping[str, Any]) -> "ChatTemplate":
        template = copy.copy(self)
        template._tools, template._variables = tools, {**self._variables, **variables}
        return template

    def render(self, messages: list[Message], **options: bool) -> str:
        tools = self._tools
        if uses_tools(messages, tools):
            messages, tools = self.tool_support.adapt(messages, tools)
        return self._apply(self._with_system_moved(messages), tools, **options)

    def attempt(self, messages: list[Message], **options: bool) -> str:
        """As `render`, for messages of our own making: a refusal gives no text."""
        try:
            return self.render(messages, **options)
        except InputError:
            return ""

    def attempt_prompt(self, messages: list[Message]) -> str:
        return self.attempt(messages, add_generation_prompt=True)

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the assistant starts a turn, or goes on with an unfinished one."""
        if messages and is_assistant(messages[-1]):
            return self.render(messages, continue_final_message=True)
        return self.render(messages, add_generation_prompt=True)

    def prompt_ending(self) -> str:
        """What follows the user's last words, and calls on the assistant."""
        return self.attempt_prompt([{"role": "user", "content": MARK}]).partition(MARK)[2]

    def shows_role(self, role: str) -> bool:
        return self._shows([QUESTION, {"role": role, "content": MARK}])

    def shows_arguments(self, arguments: Any) -> bool:
        """Of this one's type: text, a list or a number."""
        probe = MARK if isinstance(arguments, str) else int(MARK)
        function = {"name": "f", "arguments": [MARK] if isinstance(arguments, list) else probe}
        calls = [EXCHANGE[1]["tool_calls"][0] | {"function": function}]
        turn = EXCHANGE[1] | {"tool_calls": calls}
        return self.tool_support.calls and MARK in self.attempt([QUESTION, turn])

    def moves_system(self, messages: list[Message]) -> bool:
        return bool(self._hidden(messages))

    def _hidden(self, messages: list[Message]) -> set[int]:
        """The places of system messages that would be left out, or would replace the first."""
        places = [place for place, message in enumerate(messages) if message["role"] == "system"]
        return {
            place
            for place in places
            if (self._hides_later_system if place else self._hides_first_system)
            or (self._has_one_system and place != places[0])
        }

    def _with_system_moved(self, messages: list[Message]) -> list[Message]:
        """System text that the template would leave out opens the user's next message."""
        moved: list[Message] = []
        waiting: list[str] = []
        hidden = self._hidden(messages)
        for place, message in enumerate(messages):
            if place in hidden:
                waiting.append(message["content"])
                continue
            if waiting and message["role"] == "user":
                waiting.append(message["content"])
                moved.append(message | {"content": "\n\n".join(filter(None, waiting))})
            elif waiting:
                moved += [{"role": "user", "content": "\n\n".join(waiting)}, message]
            else:
                moved.append(message)
            waiting = []
        return moved + ([{"role": "user", "content": "\n\n".join(waiting)}] if waiting else [])

    def _shows(self, messages: list[Message]) -> bool:
        return MARK in (self._tried(messages) or "")

    def _hides(self, messages: list[Message]) -> bool:
        text = self._tried(messages, add_generation_prompt=True)
        return text is not None and MARK not in text

    def _tried(self, messages: list[Message], tools: Tools = (), **options: bool) -> str | None:
        with suppress(InputError):
            return self._apply(messages, tools, **options)
        return None

    def _apply(self, messages: list[Message], tools: Tools, **options: Any) -> str:
        if not self._tokenizer.chat_template:
            raise InputError(
                "this is a conversation, but the tokenizer has no chat template. "
                "Give a --chat-template, such as tulu, or use plain strings."
            )
        messages = [_with_aliases(message) for message in messages]
        images = self._images
        if sizes := marked_sizes(messages) if images else []:
            messages = [unmarked(message) for message in messages]
        own = images.chat_template if images and sizes else None
        if self._wants_parts or own:
            messages = [in_parts(message) for message in messages]
        elif self._skips_null:
            messages = [_without_null(message) for message in messages]
        try:
            source = own or self._tokenizer.get_chat_template(None, list(tools) or None)
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=dated(source, self._now, self._variables),
                tokenize=False,
                **options,
                **self._variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            cause = first_line(error).replace(ESCAPE, "")
            what = "this conversation with its images" if sizes else "this conversation"
            raise InputError(f"the chat template refuses {what} ({cause}).") from error
        return _expanded(text, sizes, images) if images and sizes else text


def _expanded(text: str, sizes: list[Size], images: ImageProcessor) -> str:
    """As text, and not as ids: Gemma-3's line breaks around an image merge with those beside it."""
    first, *rest = text.split(images.token)
    if len(rest) != len(sizes):
        raise InputError(
            f"the chat template writes {images.token} {len(rest)} times for {len(sizes)} "
            f"image{'s' * (len(sizes) > 1)}. It may show only the user's images, or none."
        )
    return first + "".join(
        images.text(size) + after for size, after in zip(sizes, rest, strict=True)
    )


def _with_aliases(message: Message) -> Message:
    """Later versions of transformers do this themselves."""
    reasoning = given_reasoning(message)
    return message | dict.fromkeys(REASONING_KEYS[:2] if reasoning else (), reasoning)


def _without_null(message: Message) -> Message:
    return {key: value for key, value in message.items() if not isinstance(value, NullContent)}


def template_sources(tokenizer: Tokenizer) -> list[str]:
    """A tokenizer may have a second template, for conversations with tools."""
    given = tokenizer.chat_template or {}
    return [given] if isinstance(given, str) else list(given.values())


def names_read(tokenizer: Tokenizer) -> frozenset[str]:
    """The names in the template's code: its variables, and the keys that it looks up."""
    source = _COMMENT.sub("", "\n".join(template_sources(tokenizer)))
    code = " ".join(_CODE.findall(source))
    code = _STRING.sub(lambda text: text[0] if text[0][1:-1].isidentifier() else " ", code)
    return frozenset(re.findall(r"\w+", code))


def check_variable_names(names: Iterable[str], tokenizer: Tokenizer, origin: str) -> None:
    """transformers would take some names for arguments of its own, such as `tokenize`."""
    taken = {"messages", "conversations", "strftime_now"}
    taken |= inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or name in taken:
            raise InputError(f"{origin} cannot set {name!r}: it is not a template's variable.")


def dated(source: str, now: datetime, variables: Mapping[str, Any]) -> str:
    """The template with a `strftime_now` of its own, which always tells the time `now`.

    transformers hands no function to a template, so this one is a macro. It holds only the fields
    that are asked for, so that a template that writes the day stays the same all day.
    """
    if "strftime_now" not in source:
        return source
    fields = sorted(set(_DATE_FIELD.findall(source + repr(variables))))
    filters = "".join(f" | replace('{one}', {json.dumps(now.strftime(one))})" for one in fields)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def find_template(given: str, tokenizer: Any, variables: Mapping[str, Any]) -> str:
    """From a name, a file or the Jinja text itself."""
    if given in NAMED_TEMPLATES:
        # Stock apply_chat_template adds no start token, so the exported template must write it.
        is_started = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        return "{{ bos_token }}" * is_started + NAMED_TEMPLATES[given]
    try:
        template = given if "{{" in given or "{%" in given else read_text(user_path(given), given)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--chat-template takes {', '.join(NAMED_TEMPLATES)}, Jinja text or a UTF-8 file "
            f"of it. {given} is none of these."
        ) from error
    words = "Does the template show this?"
    question = {"role": "user", "content": words}
    render = partial(tokenizer.apply_chat_template, chat_template=template, tokenize=False)
    try:
        is_shown = any(words in render([m], **variables) for m in (question, in_parts(question)))
    except Exception as error:  # A template is a program, and may raise anything.
        raise InputError(f"--chat-template does not render. {first_line(error)}") from error
    if not is_shown:
        raise InputError("--chat-template does not show the content of the messages.")
    return template
