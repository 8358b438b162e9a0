"""The flags of an old command, as text, with typed ways to read them."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from snugfit.config.values import convert
from snugfit.errors import InputError

_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True)
class Flags:
    values: dict[str, list[str]]
    prefix: str = "--"

    @classmethod
    def parse(cls, words: Iterable[str]) -> "Flags":
        """`--name A B`, `--name=A` or a bare `--name`. The last of a repeated flag counts."""
        values: dict[str, list[str]] = {}
        current: list[str] | None = None
        for word in words:
            if _FLAG.match(word):
                name, equals, value = word.lstrip("-").partition("=")
                current = values[name.replace("-", "_")] = [value] if equals else []
            elif current is None:
                raise InputError(f"{word!r} belongs to no flag of the old command.")
            else:
                current.append(word)
        return cls(values)

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def spelt(self, name: str) -> str:
        return self.prefix + name

    def first_given(self, *names: str) -> str:
        """For a flag that has had several names."""
        return next((name for name in names if name in self), names[0])

    def words(self, name: str) -> list[str]:
        return self.values.get(name, [])

    def get(self, name: str, default: Any = None, kind: type | None = None) -> Any:
        """As a value of the default's type, or as text if there is none."""
        if name not in self:
            return default
        kind = kind or (str if default is None else type(default))
        words = self.words(name)
        if kind is bool and not words:
            return True
        if len(words) != 1:
            raise InputError(f"{self.spelt(name)} takes one value, but has {len(words)}.")
        if default is None and words[0] in ("None", "null"):
            return None
        try:
            return convert(words[0], kind, self.spelt(name))
        except InputError as error:
            if variable := re.search(r"\$\{?([A-Za-z_]\w*)", words[0]):
                advice = f"${variable[1]} is not set. Put {variable[1]}=... before the command."
                raise InputError(f"{error} {advice}") from None
            raise

    def structure(self, name: str) -> dict[str, Any]:
        """A mapping, which a command line holds as JSON."""
        try:
            value = json.loads(self.get(name) or "{}")
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise InputError(f"""{self.spelt(name)} must be JSON such as '{{"name": 1.0}}'.""")
        return value

    def weights(self, name: str, count: int, of_what: str) -> list[float]:
        words = self.words(name) or ["1"] * count
        if len(words) != count:
            raise InputError(f"{self.spelt(name)} does not have one weight for each {of_what}.")
        return [convert(word, float, self.spelt(name)) for word in words]

    def count(self, name: str, default: int) -> int:
        """A size that others are divided or multiplied by."""
        value = self.get(name, default)
        if value < 1:
            raise InputError(f"{self.spelt(name)} must be at least 1, not {value}.")
        return value
