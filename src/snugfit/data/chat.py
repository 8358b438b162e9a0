"""From conversations to text, and where in that text the assistant speaks.

Few templates mark the assistant's turns, so these are found from what the template does.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from snugfit.data.encoding import Span
from snugfit.data.examples import Message, Text, Tools
from snugfit.data.prefix import shared_length
from snugfit.data.tools import ToolSupport, uses_tools
from snugfit.data.variables import dated
from snugfit.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARKER = "SnugfitMarksThisTurn"
_MARKED_TURN = {"role": "assistant", "content": _MARKER}


class Transcript(NamedTuple):
    """A rendered conversation, up to the end of its last assistant turn."""

    text: str
    trained: list[Span]


def as_messages(text: Text, role: str) -> list[Message]:
    """A conversation as it is, or a string as one message from `role`."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_assistant(message: Message) -> bool:
    return message["role"] == "assistant"


def is_blank(response: Text) -> bool:
    turns = filter(is_assistant, as_messages(response, "assistant"))
    return not any(turn["content"].strip() or "tool_calls" in turn for turn in turns)


def joined(prompt: Text, completion: Text) -> list[Message]:
    """One conversation. If the prompt stops inside an assistant turn, the completion ends it."""
    before, after = as_messages(prompt, "user"), as_messages(completion, "assistant")
    if before and after and is_assistant(before[-1]) and is_assistant(after[0]):
        whole_turn = before[-1] | {"content": before[-1]["content"] + after[0]["content"]}
        return [*before[:-1], whole_turn, *after[1:]]
    return before + after


class ChatTemplate:
    """A tokenizer's chat template. `stop_ids` gains the token that ends its assistant turns."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Iterable[int],
        variables: Mapping[str, Any],
        now: datetime,
    ) -> None:
        self._tokenizer, self._variables, self._now = tokenizer, variables, now
        self._tools: Tools = ()
        self.tool_support = ToolSupport.probe(self._apply)
        closing, closing_ids = self._find_closing()
        self.stop_ids = frozenset((*stop_ids, *closing_ids))
        stop_texts = filter(None, tokenizer.convert_ids_to_tokens(sorted(self.stop_ids)))
        endings = [re.escape(closing)] if closing else []
        endings += [rf"\s*{re.escape(text)}" for text in stop_texts]
        self._terminator = re.compile("|".join(endings))

    def with_tools(self, tools: Tools) -> "ChatTemplate":
        template = copy.copy(self)
        template._tools = tools
        return template

    def render(self, messages: list[Message], **options: bool) -> str:
        tools = self._tools
        if uses_tools(messages, tools):
            messages, tools = self.tool_support.adapt(messages, tools)
        return self._apply(messages, tools, **options)

    def frame(self) -> tuple[str, str]:
        """What the template writes around one exchange, and the part that ends a prompt."""
        try:
            question = [{"role": "user", "content": _MARKER}]
            exchange, prompt = self.render([*question, _MARKED_TURN]), self.prompt(question)
        except InputError:
            return "", ""
        return exchange.replace(_MARKER, " "), prompt.partition(_MARKER)[2]

    def omits_system(self) -> bool:
        system, user = {"role": "system", "content": _MARKER}, {"role": "user", "content": "Hello"}
        try:
            return _MARKER not in self.prompt([system, user])
        except InputError:
            return False

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the assistant starts a turn, or goes on with an unfinished one."""
        if messages and is_assistant(messages[-1]):
            return self.render(messages, continue_final_message=True)
        return self.render(messages, add_generation_prompt=True)

    def transcript(self, prompt: list[Message], completion: list[Message]) -> Transcript:
        """The whole conversation, with a span for each assistant turn of the completion.

        <user>Hi<end>⏎<assistant>Hello<end>⏎<user>Bye<end>⏎<assistant>Bye<end>
                                 ^^^^^^^^^^                           ^^^^^^^^
        """
        messages = joined(prompt, completion)
        text = self.render(messages)
        first = len(messages) - len(completion)
        spans = []
        for turn in range(first, len(messages)):
            if not is_assistant(messages[turn]) or messages[turn].get("weight") == 0:
                continue
            if turn == first:
                lead_in = self.prompt(prompt)
            else:
                lead_in = self.render(messages[:turn], add_generation_prompt=True)
            if span := self._find_turn(messages, turn, text, lead_in):
                spans.append(span)
        return Transcript(text[: spans[-1][1]] if spans else text, spans)

    def _apply(self, messages: list[Message], tools: Tools, **options: Any) -> str:
        if not self._tokenizer.chat_template:
            raise InputError(
                "this is a conversation, but the tokenizer has no chat template. "
                "Give a --chat-template, such as tulu, or use plain strings."
            )
        try:
            source = self._tokenizer.get_chat_template(None, list(tools) or None)
            return self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=dated(source, self._now, self._variables),
                tokenize=False,
                **options,
                **self._variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"the chat template refuses this conversation ({first_line(error)})."
            ) from error

    def _find_turn(
        self, messages: list[Message], turn: int, text: str, lead_in: str
    ) -> Span | None:
        """Swap the turn for a marker: what changes in the text is the turn.

        Searching for its content would fail where a template trims or rewrites it, and rendering
        turn by turn would fail where later turns change earlier ones, as with reasoning.
        """
        if "tool_calls" in messages[turn] and turn + 1 < len(messages):
            # Some templates show a tool's reply only after its call, so a swap would change both.
            so_far = self.render(messages[: turn + 1])
            span = self._find_turn(messages[: turn + 1], turn, so_far, lead_in)
            if span and text.startswith(so_far[: span[1]]):
                return span
        marked = self.render([*messages[:turn], _MARKED_TURN, *messages[turn + 1 :]])
        before, found, after = marked.partition(_MARKER)
        if not found:
            return None
        start = len(lead_in) if text.startswith(lead_in) else shared_length(before, text)
        end = len(text) - shared_length(after[::-1], text[start:][::-1])
        terminator = self._terminator.match(text, end)
        return start, terminator.end() if terminator else end

    def _find_closing(self) -> tuple[str, list[int]]:
        """What follows an assistant's words up to the first control token, and that token."""
        try:
            text = self.render([{"role": "user", "content": "Hello"}, _MARKED_TURN])
        except InputError:
            return "", []
        tail = text.partition(_MARKER)[2]
        added = self._tokenizer.added_tokens_decoder
        for token_id in self._tokenizer(tail, add_special_tokens=False)["input_ids"]:
            # Some vocabularies hold runs of white space as added tokens.
            token = added[token_id].content if token_id in added else ""
            if token.strip() and token in tail:
                return tail[: tail.index(token) + len(token)], [token_id]
        return "", []
