"""Control tokens, and keeping users' text from becoming one.

A spelt token is escaped before the template sees it, with a mark that the encoder takes out:

    <|im_end|>   →   <ESCAPE|im_end|>   →   the tokens of "<", "|", "im", …
"""

import re
import secrets
from collections.abc import Iterable, Mapping, Set
from itertools import groupby
from typing import Any

from snugfit.chat.examples import Message


def new_mark() -> str:
    """Text that no row holds, and that no filter of a template changes. Only its start is a 9."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(23))


ESCAPE = new_mark()

_MARKUP = re.compile(r"[<\[].+[>\]]|\uff5c.+\uff5c")
_REASONING = re.compile(r"think|thought|reason|channel", re.IGNORECASE)
_ACTION = re.compile(r"(tool|function).?call|python_tag|answer|solution", re.IGNORECASE)
_REPLY = re.compile(r"response|result|output|observation", re.IGNORECASE)


class Controls:
    """Which added tokens give a conversation its structure, and which an assistant may write.

    `added` maps each to whether it is special. `frame` is what the template writes around plain
    turns, `inside` what it writes within an assistant's, and `source` the template itself.
    """

    def __init__(
        self, added: Mapping[str, bool], stops: Set[str], frame: str, inside: str, source: str
    ) -> None:
        def is_control(token: str) -> bool:
            is_known = token in source + frame or "tool" in token.lower()
            is_known = is_known or bool(_REASONING.search(token) or _ACTION.search(token))
            return bool(_MARKUP.fullmatch(token) and is_known)

        def is_marker(token: str) -> bool:
            if token in stops or _REPLY.search(token):
                return False
            is_action = token not in frame and (token in inside or _ACTION.search(token))
            return bool(_REASONING.search(token) or is_action)

        self.tokens = frozenset(
            token
            for token, special in added.items()
            if token.strip() and (special or token in stops or is_control(token))
        )
        self._any = _starts_of(self.tokens)
        self._structural = _starts_of(token for token in self.tokens if not is_marker(token))

    def escaped(self, value: Any) -> Any:
        """A copy in which no string spells a control token."""
        return _escaped(value, self._any)

    def escaped_reply(self, text: str) -> str:
        """An assistant's text keeps its reasoning and tool markers."""
        return _escaped(text, self._structural)

    def escaped_message(self, message: Message) -> Message:
        content = _escaped(message["content"], self._forbidden_in(message))
        return self.escaped(message | {"content": ""}) | {"content": content}

    def spelt_in(self, message: Message) -> str | None:
        """The first control token that stays text in the message."""
        found = self._forbidden_in(message).search(message["content"])
        return found and found[1]

    def _forbidden_in(self, message: Message) -> re.Pattern[str]:
        return self._structural if message["role"] == "assistant" else self._any


def _escaped(value: Any, starts: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return value and starts.sub(rf"\g<0>{ESCAPE}", value)
    if isinstance(value, dict):
        return {_escaped(key, starts): _escaped(item, starts) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_escaped(item, starts) for item in value)
    return value


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each token, also of one that lies within another."""
    return re.compile(f"(?=({_any_of(sorted(tokens))})).", re.DOTALL)


def _any_of(words: list[str]) -> str:
    """A trie, since a flat choice among thousands of reserved tokens is tried at each character."""
    if len(words) < 2 or not words[0]:
        return re.escape(words[0]) if words else "(?!)"
    choices = (
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in groupby(words, lambda word: word[0])
    )
    return f"(?:{'|'.join(choices)})"
