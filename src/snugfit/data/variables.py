"""What a chat template reads besides the conversation: the user's variables, and the date."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from snugfit.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DATE_FIELD = re.compile(r"(?<!\{)%[-_0^]?[A-Za-z]")
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_CODE = re.compile(rf"\{{[{{%](?:{_STRING.pattern}|[^'\"])*?[%}}]\}}", re.DOTALL)


def template_sources(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """A tokenizer may have a second template, for conversations with tools."""
    given = tokenizer.chat_template or {}
    return [given] if isinstance(given, str) else list(given.values())


def names_read(tokenizer: "PreTrainedTokenizerBase") -> frozenset[str]:
    """The names in the template's code: its variables, and the keys that it looks up."""
    source = _COMMENT.sub("", "\n".join(template_sources(tokenizer)))
    code = _STRING.sub(_if_name, " ".join(_CODE.findall(source)))
    return frozenset(re.findall(r"\w+", code))


def _if_name(string: re.Match[str]) -> str:
    return string[0] if string[0][1:-1].isidentifier() else " "


def check_variable_names(
    names: Iterable[str], tokenizer: "PreTrainedTokenizerBase", origin: str
) -> None:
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
    filters = "".join(
        f" | replace('{field}', {json.dumps(now.strftime(field))})" for field in fields
    )
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
