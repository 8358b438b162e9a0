"""Reading a sampled turn as a message: its reasoning, its words and its tool calls.

transformers does the parsing, by a response template. Few tokenizers bring one, so the common
formats are described here, and a model's is the one that reads back what its chat template writes.
"""

import json
import re
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from typing import Any

from snugfit.chat.examples import Message, Tokenizer, Tools
from snugfit.chat.template import template_sources
from snugfit.chat.tools import EXCHANGE

_Field = dict[str, Any]

_CALLING_STOPS = ("<|call|>", "<|observation|>", "<|tool_response>", "<|eom_id|>")
"""With these gpt-oss, GLM, Gemma 4 and Llama 3 hand over to a tool."""
_PROMPT_TOKENS = 32
_THINK = {"open": "<think>", "close": "</think>"}


def _calls(opening: str, closing: str | None, content: str = "json", **arguments: Any) -> _Field:
    """If `opening` captures no name, the content holds that too."""
    named = {"name": "{name}", "arguments": "{content}"} if "<name>" in opening else "{content}"
    return {
        "open_pattern": opening,
        **({"close_pattern": closing} if closing else {}),
        "content": content,
        "content_args": arguments,
        "repeats": True,
        "transform": {"type": "function", "function": named},
    }


_QWEN_CODER = _calls(
    r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "</tool_call>",
    "xml-inline",
    tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
)
_GLM = _calls(
    r"<tool_call>(?P<name>[^<{\s]+)(?=[<\s])",
    "</tool_call>",
    "xml-inline",
    tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)
_GEMMA = _calls(
    r"<\|tool_call>call:(?P<name>[^{]+)(?=\{)",
    r"<tool_call\|>",
    unquoted_keys=True,
    string_delims=[['<|"|>', '<|"|>']],
)
# The recipient stands before the channel in the template, and after it in what the model writes.
_HARMONY = _calls(r"to=functions\.(?P<name>[^\s<]+)[^{]*?<\|message\|>", None)
_DEEPSEEK = _calls(
    r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?"
    r"(?P<name>[^<\s]+)(?:<｜tool▁sep｜>|\n```json)",
    r"(?:```)?<｜tool▁call▁end｜>(?:<｜tool▁calls▁end｜>)?",
)
_LLAMA = _calls(r'(?:<\|python_tag\|>)?\{"name": "(?P<name>[^"]+)", "parameters":', r"\}\s*\Z")
_MISTRAL = _calls(
    r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"
)
_FORMATS: tuple[dict[str, _Field], ...] = (
    {"tool_calls": _calls("<tool_call>", "</tool_call>")},
    *({"tool_calls": calls} for calls in (_QWEN_CODER, _GLM, _DEEPSEEK, _LLAMA)),
    {"tool_calls": _MISTRAL, "reasoning_content": {"open": "[THINK]", "close": "[/THINK]"}},
    {
        "tool_calls": _GEMMA,
        "reasoning_content": {"open": "<|channel>thought", "close": "<channel|>"},
    },
    {
        "tool_calls": _HARMONY,
        "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>"}
        | {"close": "<|end|>"},
    },
)


def calling_stop_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokens that end a turn with a call, which a model's config may not list."""
    source, added = "".join(template_sources(tokenizer)), tokenizer.get_added_vocab()
    return [added[token] for token in _CALLING_STOPS if token in source and token in added]


def _response_templates(tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    """Those to try, with the tokenizer's own first."""
    if own := getattr(tokenizer, "response_template", None):
        yield own
    for given in _FORMATS:
        fields = {"reasoning_content": _THINK, "content": {}} | given
        words = {"repeats": True, "content_args": {"strip": False}}
        # Of the prompt, only reasoning that it has opened is part of the turn.
        opened = re.escape(fields["reasoning_content"]["open"])
        yield {
            "start_anchor_pattern": rf"\A[\s\S]*?(?={opened}\s*\Z|\Z)",
            "fields": fields | {"content": fields["content"] | words},
        }


class TurnParser:
    """A turn with a malformed call is read as plain words, as it is in TRL."""

    def __init__(
        self, tokenizer: Tokenizer, stop_ids: Set[int], template: dict[str, Any] | None = None
    ) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._template = template or next(_response_templates(tokenizer))

    @classmethod
    def fitting(
        cls, tokenizer: Tokenizer, stop_ids: Set[int], prompt: Sequence[int], turn: Sequence[int]
    ) -> "TurnParser | None":
        """The first that finds the call of `EXCHANGE` in its tokens, `turn`."""
        wanted = [*map(_checked, EXCHANGE[1]["tool_calls"])]
        parsers = (cls(tokenizer, stop_ids, one) for one in _response_templates(tokenizer))
        fits = (p for p in parsers if p.message(prompt, turn, ({},)).get("tool_calls") == wanted)
        return next(fits, None)

    def message(
        self, before: Sequence[int], ids: Sequence[int], tools: Tools, *, is_cut: bool = False
    ) -> Message:
        """The turn `ids`, which follows the tokens `before`. Without `tools` it has no calls."""
        ids = ids[:-1] if ids and ids[-1] in self._stop_ids else ids
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            message = self._parsed(before[-_PROMPT_TOKENS:], ids, tools, is_cut)
            json.dumps(message, ensure_ascii=False, allow_nan=False).encode()  # it will be logged
            if tools or "tool_calls" not in message:
                return message
        words = self._tokenizer.decode(list(ids), skip_special_tokens=True)
        return {"role": "assistant", "content": words}

    def _parsed(
        self, before: Sequence[int], ids: Sequence[int], tools: Tools, is_cut: bool
    ) -> Message:
        from transformers.utils.chat_parsing import ResponseParser  # slow, and seldom needed

        prompt, text = (
            self._tokenizer.decode(list(part), clean_up_tokenization_spaces=False)
            for part in (before, ids)
        )
        parser = ResponseParser(self._template, prompt, tools=list(tools))
        events = parser.feed(text + "\n" * is_cut)  # a closing tag counts once something follows it
        closed = [event["field"] for event in events if event["type"] == "region_close"]
        parts = parser.finalize()[0]
        calls = parts.pop("tool_calls", [])[: closed.count("tool_calls") if is_cut else None]
        message = {"role": "assistant", **parts}
        message["content"] = "".join(parts.get("content") or "").strip()
        return message | ({"tool_calls": [*map(_checked, calls)]} if calls else {})


def _checked(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = {} if function.get("arguments") is None else function["arguments"]
    if not (isinstance(function["name"], str) and isinstance(arguments, dict)):
        raise TypeError
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
