"""Following a script's variables to the words of its commands. Nothing is ever run."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from pathlib import Path

from snugfit.config.values import user_path
from snugfit.errors import InputError
from snugfit.text import read_text
from snugfit.translate.pasted import EXPANSION, PART, split_commands

MAX_CHARACTERS = 200_000
"""Of scripts and variables' values together. Nested ones multiply at each level."""
_MAX_DEPTH = 16

SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_PARAMETER = re.compile(r"\$\{?(\w+|[@*])(?:\[([@*]|\d+)\])?(?:(:?[-=+?])(.*))?\}?", re.DOTALL)
_IN_DOUBLE_QUOTES = re.compile(rf'\\([$`"\\\n])|({EXPANSION})')
_DECLARATIONS = ("export", "declare", "local", "readonly", "env")
_KEYWORDS = ("then", "else", "do", "{", "time")
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


@dataclass
class Invocation:
    words: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    folder: Path = field(default_factory=Path)
    """Where `cd` has led."""
    assumptions: set[str] = field(default_factory=set)
    """About the variables in the words, as sentences."""
    has_unclosed_quote: bool = False


class Shell:
    """What has no value here, such as `$1` or `$(date)`, stays as it is written."""

    def __init__(self, inherited: Mapping[str, str]) -> None:
        self.unset: set[str] = set()
        self._inherited = inherited
        self._variables: dict[str, list[str]] = {}
        self._exported: set[str] = set()
        self._assumed: dict[str, set[str]] = {}
        self._current = Invocation()
        self._characters = self._depth = 0

    def read(self, text: str, arguments: Sequence[str] | None = None) -> Iterator[Invocation]:
        self._spend(len(text))
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise InputError(f"The old command nests scripts deeper than {_MAX_DEPTH} levels.")
        outer = self._variables.get("@", [])
        self._variables["@"] = outer if arguments is None else list(arguments)
        conditions, first = 0, ""
        for joint, words in split_commands(text):
            follows_test = joint in ("&&", "||") and first in ("[", "[[", "test")
            first = words[0]
            conditions += first == "then" or (first == "case" and words[2:3] == ["in"])
            conditions -= first in ("fi", "elif", "esac") and conditions > 0
            command = list(dropwhile(_KEYWORDS.__contains__, words))
            yield from self._command(command, follows_test or conditions > 0)
        self._variables["@"] = outer
        self._depth -= 1

    def _command(self, words: list[str], is_conditional: bool) -> Iterator[Invocation]:
        self._current = current = Invocation(folder=self._current.folder)
        if words[:1] == ["for"] and words[2:3] == ["in"]:
            self._variables[words[1]] = self._all_fields(words[3:])[:1]
            self._assumed[words[1]] = {f"${words[1]} has the first value of its loop."}
            return
        leading = list(takewhile(lambda w: w in _DECLARATIONS or _ASSIGNMENT.match(w), words))
        is_declaration = any(word in _DECLARATIONS[:-1] for word in leading)
        rest = [] if is_declaration else words[len(leading) :]
        before = dict(self._variables), set(self._exported)
        for found in filter(None, map(_ASSIGNMENT.fullmatch, words if is_declaration else leading)):
            self._assign(found[1], found[3], bool(found[2]), is_conditional and not rest)
            if rest or "export" in leading or found[1] == "CUDA_VISIBLE_DEVICES":
                self._exported.add(found[1])
        if not rest:
            return
        current.words = self._all_fields(rest)
        exported = (name for name in self._variables if name in self._exported)
        current.environment = {name: " ".join(self._variables[name]) for name in exported}
        yield from self._followed(current)
        if leading:  # they were for this command alone
            self._variables, self._exported = before

    def _followed(self, invocation: Invocation) -> Iterator[Invocation]:
        """The commands that this one hands to a shell, or else itself."""
        words = invocation.words
        if words[:1] == ["cd"] and len(words) == 2:
            invocation.folder /= words[1]
            return
        for place, word in enumerate(takewhile(lambda word: not word.endswith(".py"), words)):
            rest, path = words[place + 1 :], user_path(invocation.folder / word)
            if word == "eval" and place == 0:
                inner = self.read(" ".join(rest))
            elif re.search(r"(?:^|/)(?:ba|z)?sh -\w*c$", " ".join([word, *rest[:1]])) and rest[1:]:
                inner = self.read(rest[1])
            elif word.endswith(SCRIPT_SUFFIXES) and path.is_file():
                inner = self.read(read_text(path, word), rest)
            else:
                continue
            for each in inner:
                each.assumptions |= invocation.assumptions
                yield each
            return
        yield invocation

    def _assign(self, name: str, written: str, appends: bool, is_conditional: bool) -> None:
        """Conditions are not evaluated. Most give a default, so they change no earlier value."""
        old, assumed = self._variables.get(name, []), self._assumed.get(name, set())
        if is_conditional and any(old):
            self._assumed[name] = assumed | {f"${name} keeps the value from before its condition."}
            return
        if written.startswith("(") and written.endswith(")"):
            items = [word for _, words in split_commands(written[1:-1]) for word in words]
            value = old * appends + self._all_fields(items)
        else:
            value = [" ".join(old * appends) + " ".join(self._fields(written, splits=False))]
        self._variables[name] = value
        if len(value) == 1 and value[0] in self.unset:
            del self._variables[name]
        self._assumed[name] = self._current.assumptions | (assumed if appends else set())
        if is_conditional:
            self._assumed[name].add(f"${name} has the first value that a condition gives it.")

    def _all_fields(self, words: Sequence[str]) -> list[str]:
        return [each for word in words for each in self._fields(word, splits=True)]

    def _fields(self, word: str, *, splits: bool) -> list[str]:
        """A NUL stands where the word splits, and \\1 where quotes keep an empty one."""
        text = ""
        for part in PART.finditer(word):
            if part["single"]:
                text += "\1" + part[0][1:-1]
            elif part["double"]:
                is_list = re.fullmatch(r'"\$(@|\{(@|\w+\[@\])\})"', part[0])
                text += "\1" * (not is_list) + self._substituted(part[0][1:-1], "\0")
            elif part["expansion"]:
                value = " ".join(self._expanded(part[0]))
                text += re.sub(r"\s+", "\0", value) if splits and value != part[0] else value
            elif part["escaped"]:
                text += part["escaped"].strip("\n")
            else:
                self._current.has_unclosed_quote |= bool(part["unclosed"])
                text += part[0]
        return [each.replace("\1", "") for each in text.split("\0") if each]

    def _substituted(self, text: str, separator: str = " ") -> str:
        def replacement(found: re.Match[str]) -> str:
            return separator.join(self._expanded(found[2])) if found[2] else found[1].strip("\n")

        return _IN_DOUBLE_QUOTES.sub(replacement, text)

    def _expanded(self, written: str) -> list[str]:
        value = None
        if written.startswith("$((") and written.endswith("))"):
            value = self._calculated(written[3:-2])
        elif found := _PARAMETER.fullmatch(written.removesuffix("}")):
            name, index, kind, other = found.groups("")
            value = self._value(name)
            if value is not None and name not in ("@", "*") and index not in ("@", "*"):
                value = value[int(index or 0) :][:1]
            is_set = value is not None and (any(value) or not kind.startswith(":"))
            if kind.endswith("+" if is_set else ("-", "=")):
                value = [self._substituted(other).strip("'\"")]
                if kind.endswith("="):
                    self._variables[name] = value
            elif kind.endswith("+"):
                value = []
        if value is None:
            self.unset.add(written)
            return [written]
        self._spend(sum(map(len, value)) + len(value))
        return value

    def _value(self, name: str) -> list[str] | None:
        if name.isdecimal():
            return self._variables["@"][int(name) - 1 : int(name)] or None
        if (name := name.replace("*", "@")) in self._variables:
            self._current.assumptions |= self._assumed.get(name, set())
            return self._variables[name]
        if name in self._inherited:
            self._current.assumptions.add(f"${name} has its value from this environment.")
            return [self._inherited[name]]
        return None

    def _calculated(self, formula: str) -> list[str] | None:
        def number(node: ast.expr) -> int:
            if isinstance(node, ast.BinOp):
                return _ARITHMETIC[type(node.op)](number(node.left), number(node.right))
            text = ast.unparse(node)
            return int((self._value(text) or [text])[0])

        try:
            return [str(number(ast.parse(self._substituted(formula).strip(), mode="eval").body))]
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
            return None

    def _spend(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise InputError(
                f"With its scripts and variables, the old command has over {MAX_CHARACTERS:,} "
                "characters, which is the limit."
            )
