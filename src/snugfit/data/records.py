"""A row's content, whichever layout it came in."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from snugfit.data.examples import Message, Text, Tools
from snugfit.errors import InputError


class UnusableRowError(Exception):
    """A well-formed row that cannot be trained on. Rows are counted by this message."""


class RefusedKeyError(InputError):
    """A column, or a key of a message, that may bear on learning and cannot be honoured."""

    def __init__(self, cause: str, key: str) -> None:
        super().__init__(f"{cause}. If it should change nothing, add --columns ignore={key}.")
        self.key = key


@dataclass(slots=True)
class Record:
    """A row's prompt and completions, as text or messages. A document has no prompt."""

    prompt: Text | None
    completions: tuple[Text, ...] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    tools: Tools = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""
    is_chat: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.is_chat = list in map(type, filter(None, (self.prompt, *self.completions)))

    def messages(self) -> Iterator[Message]:
        for part in (self.prompt, *self.completions):
            if isinstance(part, list):
                yield from part

    def strings(self) -> list[str]:
        return [part for part in (self.prompt, *self.completions) if isinstance(part, str)]

    def texts(self) -> list[str]:
        return [*(turn["content"] for turn in self.messages()), *self.strings()]

    def request(self) -> str:
        """What was asked, in a form that is the same for every method and tokenizer."""
        if self.prompt is None:
            asked = str(self.completions[0])
        elif isinstance(self.prompt, str):
            asked = self.prompt
        else:
            follow_ups = [turn for c in self.completions[:1] if isinstance(c, list) for turn in c]
            turns = [turn for turn in (*self.prompt, *follow_ups) if turn["role"] == "user"]
            asked = " ".join(turn["content"] for turn in turns or self.prompt)
        return " ".join(asked.split())
