"""Splitting shell text into commands, as it comes out of a script, a terminal or a bug report.

It is more forgiving than a shell, since pasting damages text: a backslash may be lost or followed
by spaces, and prompts, prose and typographic quotes come along.
"""

import ast
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress


def _nested(opening: str, closing: str, levels: int = 4) -> str:
    inner = f"|{_nested(opening, closing, levels - 1)}" if levels > 1 else ""
    return rf"\{opening}(?:[^{opening}{closing}]++{inner})*+\{closing}"


_BLANK = r"[^\S\n]"
_DASHES = r"(?:--|[\u2013\u2014]-?)[A-Za-z]"
EXPANSION = rf"\$(?:{_nested('(', ')')}|{_nested('{', '}')}|[A-Za-z_]\w*|[\d@*])|`[^`\n]*`"
PART = re.compile(
    rf"""(?P<apostrophe>(?<=[^\W\d])'(?=[^\W\d]))
    |(?P<single>'[^']*'|\u2018[^\u2019]*\u2019)
    |(?P<double>"(?:\\[\s\S]|{EXPANSION}|[^"\\])*+"|“[^”]*”)
    |(?P<expansion>{EXPANSION})
    |(?P<array>(?<==)\((?:'[^']*'|"[^"]*"|\#.*|{_nested("(", ")")}|[^()])*+\))
    |(?P<json>(?=\{{"){_nested("{", "}")})
    |(?P<placeholder><[A-Za-z|/][^<>\n]*(?<![\s&])(?<!\s\d)>)
    |\\(?P<escaped>\n(?=\w)|(?!\\*{_BLANK}*(?:\n|\Z|{_DASHES})|{_BLANK}+\#)[^\w\n])
    |(?P<unclosed>["'])
    |[^\s\\;&|<>()]|\\(?=\w)""",
    re.VERBOSE,
)
"""A piece of a word."""

_PROMPT = (
    rf"^{_BLANK}*(?:\([\w./-]+\)\ )*"
    r"(?:(?:\[?[\w.-]+@[^\n$\#%]{1,200}[$\#%]|PS\ [^\n>]+>|In\ \[\d+\]:|[$%\u276f]|\++)\ |!(?=\w))"
)
_GAP = rf"""{_PROMPT}
    |^>\ +(?=-|[!\w./-]+(?:\.py|=)|trl\ |python|accelerate|torchrun|deepspeed)
    |(?:\\+|[`^]){_BLANK}*(?:(?<=\s)\#.*)?\n(?:{_BLANK}*\#.*\\{_BLANK}*\n)*+
    |\n(?:{_BLANK}*(?:\#.*)?\n)*+(?=[>\s]*{_DASHES})
    |\\+(?=\s|\Z|{_DASHES})|`\#[^`]*`|\#.*|{_BLANK}+"""
_TOKEN = re.compile(
    rf"""(?P<gap>{_GAP})
    |(?P<word>(?!\d>)(?:{re.sub(r"[(][?]P<[a-z]+>", "(?:", PART.pattern)})++)
    |(?P<redirection>[\d&]?>+[&|]?|<+&?)
    |\n(?:{_BLANK}*(?:\#.*)?\n)*+|&&|\|\||[\s\S]""",
    re.VERBOSE | re.MULTILINE,
)
_HYDRA_WORD = re.compile(r"\+*[a-z_][\w.]*=")
_OPERATOR = re.compile(r"[;&|<\\#]|&&|\|\||\|&|[\d&]?>>?[^\s<>]*")
_BARE = re.compile(r"(?:[\w$:/.=@,+-]|\$\{[^{}\s]*\})+")

_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*$|```", re.MULTILINE)
_INLINE_CODE = re.compile(r"(?<!\S)`(?=[^`]*(?:\.py|trl) )(?=[^`]*(?: --|=))([^\s`][^`]*+)`")
_HERE_DOCUMENT = re.compile(
    r"(?<!<)<<-? ?['\"]?(\w+)['\"]?(.*)\n(?:.*\n){0,500}?[ \t]*\1$", re.MULTILINE
)
_LOGGED_WORDS = re.compile(r"\['[^'\n]*'(?:, '[^'\n]*')++\]")


def split_commands(text: str) -> Iterator[tuple[str, list[str]]]:
    """Each command's words, still quoted and with no redirections, after its operator."""
    operator, is_target = "", False
    words: list[str] = []
    for token in _TOKEN.finditer(_unwrapped(text) + "\n;"):
        if token.lastgroup == "gap":
            continue
        if token.lastgroup == "word":
            if not is_target:
                words.append(re.sub(r"^[\u2013\u2014]-?(?=[A-Za-z])", "--", token[0]))
        elif token.lastgroup != "redirection" and words and not _goes_on(words, token):
            yield operator, words
            operator, words = token[0], []
        is_target = token.lastgroup == "redirection"


def joined(words: Sequence[str]) -> str:
    """Text for words that a shell has split already, and that may hold what it left alone."""
    return " ".join(_requoted(word) for word in words if word.strip() or not word)


def _requoted(word: str) -> str:
    if re.match(rf"\s+(?:{_DASHES}|\S+\.py$|{_HYDRA_WORD.pattern})", word):
        word = word.lstrip()  # what a shell makes of a backslash that a space follows
    is_syntax = _OPERATOR.fullmatch(word) or _BARE.fullmatch(word) or re.match(_DASHES + "$", word)
    return word if is_syntax else "'" + word.replace("'", "'\"'\"'") + "'"


def _goes_on(words: Sequence[str], end: re.Match[str]) -> bool:
    """Whether a line of Hydra's `key=value` words has only lost its backslash."""
    following = end.string[end.end() : end.end() + 200].lstrip(" \t")
    has_script = end[0][0] == "\n" and any(word.endswith(".py") for word in words)
    is_hydra = _HYDRA_WORD.match(words[-1]) or words[-1].endswith(".py")
    return bool(has_script and is_hydra and _HYDRA_WORD.match(following))


def _unwrapped(text: str) -> str:
    """Without Markdown's marks and here-documents, and with a log's list of words as a command."""
    text = _FENCE.sub("\n", re.sub(r"\r\n?", "\n", text.lstrip("\ufeff")))
    text = _HERE_DOCUMENT.sub(r"\2", _INLINE_CODE.sub(r"\n\1\n", text))
    return _LOGGED_WORDS.sub(_as_command, text)


def _as_command(listed: re.Match[str]) -> str:
    if re.search(r"(\.py|\btrl)', '", listed[0]):
        with suppress(SyntaxError, ValueError):
            return f"\n{shlex.join(ast.literal_eval(listed[0]))}\n"
    return listed[0]
