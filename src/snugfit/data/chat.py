"""From conversations to text. Templates declare nothing, so what one can show is found by trial."""

import copy
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from snugfit.data.controls import ESCAPE, new_mark
from snugfit.data.examples import Message, Text, Tools
from snugfit.data.reasoning import REASONING_KEYS, given_reasoning
from snugfit.data.tools import EXCHANGE, ToolSupport, uses_tools
from snugfit.data.variables import dated
from snugfit.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARK = new_mark()
QUESTION: Message = {"role": "user", "content": "Hello"}
ANSWER: Message = {"role": "assistant", "content": "Hello"}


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


class ChatTemplate:
    """A tokenizer's chat template. What it has no place for is written into the messages."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", variables: Mapping[str, Any], now: datetime
    ) -> None:
        self._tokenizer, self._variables, self._now = tokenizer, variables, now
        self._tools: Tools = ()
        # The templates of some models that also read images show only a list of parts.
        question, self._wants_parts = {"role": "user", "content": MARK}, False
        self._wants_parts = not self._shows([question]) and self._shows([in_parts(question)])
        system = {"role": "system", "content": MARK}
        self._hides_first_system = self._hides([system, QUESTION])
        self._hides_later_system = self._hides([QUESTION, ANSWER, system, QUESTION])
        self._has_one_system = self._hides([system, system | {"content": "Hello"}, QUESTION])
        self.tool_support = ToolSupport.probe(self._apply)

    def for_row(self, tools: Tools, variables: Mapping[str, Any]) -> "ChatTemplate":
        template = copy.copy(self)
        template._tools, template._variables = tools, {**self._variables, **variables}
        return template

    def render(self, messages: list[Message], **options: bool) -> str:
        tools = self._tools
        if uses_tools(messages, tools):
            messages, tools = self.tool_support.adapt(messages, tools)
        if self.moves_system(messages):
            messages = self._with_system_moved(messages)
        return self._apply(messages, tools, **options)

    def attempt(self, messages: list[Message], **options: bool) -> str:
        """As `render`, for messages of our own making: a refusal gives no text."""
        try:
            return self.render(messages, **options)
        except InputError:
            return ""

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the assistant starts a turn, or goes on with an unfinished one."""
        if messages and is_assistant(messages[-1]):
            return self.render(messages, continue_final_message=True)
        return self.render(messages, add_generation_prompt=True)

    def prompt_ending(self) -> str:
        """What follows the user's last words, and calls on the assistant."""
        question = {"role": "user", "content": MARK}
        return self.attempt([question], add_generation_prompt=True).partition(MARK)[2]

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
        try:
            return MARK in self._apply(messages, ())
        except InputError:
            return False

    def _hides(self, messages: list[Message]) -> bool:
        try:
            return MARK not in self._apply(messages, (), add_generation_prompt=True)
        except InputError:
            return False

    def _apply(self, messages: list[Message], tools: Tools, **options: Any) -> str:
        if not self._tokenizer.chat_template:
            raise InputError(
                "this is a conversation, but the tokenizer has no chat template. "
                "Give a --chat-template, such as tulu, or use plain strings."
            )
        messages = [_with_aliases(message) for message in messages]
        try:
            source = self._tokenizer.get_chat_template(None, list(tools) or None)
            return self._tokenizer.apply_chat_template(
                [*map(in_parts, messages)] if self._wants_parts else messages,
                tools=list(tools) or None,
                chat_template=dated(source, self._now, self._variables),
                tokenize=False,
                **options,
                **self._variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            cause = first_line(error).replace(ESCAPE, "")
            raise InputError(f"the chat template refuses this conversation ({cause}).") from error


def _with_aliases(message: Message) -> Message:
    """Later versions of transformers do this themselves."""
    reasoning = given_reasoning(message)
    return (
        message | {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else message
    )
