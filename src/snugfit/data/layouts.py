"""What a row's columns mean: which part is the prompt, and which the completions."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from snugfit.config import RowKind
from snugfit.data import columns
from snugfit.data.chat import as_messages, is_assistant
from snugfit.data.examples import Message, Text
from snugfit.data.prefix import shared_length
from snugfit.data.reading import Row
from snugfit.errors import InputError


class UnusableRowError(Exception):
    """A well-formed row that cannot be trained on. Rows are counted by this message."""


@dataclass(frozen=True)
class Record:
    """A row's content, whichever layout it came in. A document has no prompt."""

    prompt: Text | None
    completions: tuple[Text, ...] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    """`read` takes a row, and whether the tokenizer has a chat template."""

    columns: tuple[str, ...]
    read: Callable[[Row, bool], Record]
    has_own_prompt: bool = True
    """If not, the split is ours, and only the whole row is held to a limit."""

    @property
    def name(self) -> str:
        return " + ".join(self.columns)


def detect_layout(row: Row, kind: RowKind) -> Layout:
    """The first layout for `kind` whose columns the row has."""
    for layout in LAYOUTS[kind]:
        if all(column in row for column in layout.columns):
            return layout
    found = ", ".join(map(repr, row)) or "none"
    expected = ", or ".join(layout.name for layout in LAYOUTS[kind])
    raise InputError(f"unknown columns. Found {found}; expected {expected}.")


def _document(row: Row, chat: bool) -> Record:
    return Record(None, (_not_blank(columns.string(row, "text")),))


def _conversation(row: Row, chat: bool) -> Record:
    messages = columns.conversation(row, "messages")
    for turn in range(1, len(messages)):
        if is_assistant(messages[turn]) and not is_assistant(messages[turn - 1]):
            return Record(messages[:turn], (_not_blank(messages[turn:]),))
    raise UnusableRowError("no assistant reply to train on")


def _prompt_and_completion(row: Row, chat: bool) -> Record:
    return Record(columns.text(row, "prompt"), (_not_blank(columns.text(row, "completion")),))


def _question_and_answer(row: Row, chat: bool) -> Record:
    return Record(_question_text(row, chat), (_not_blank(columns.text(row, "answer")),))


def _labelled(row: Row, chat: bool) -> Record:
    prompt, completion = columns.text(row, "prompt"), columns.text(row, "completion")
    return Record(prompt, (completion,), {"label": columns.boolean(row, "label")})


def _pair(row: Row, chat: bool) -> Record:
    prompt = None if row.get("prompt") is None else columns.text(row, "prompt")
    chosen, rejected = columns.text(row, "chosen"), columns.text(row, "rejected")
    margin = {} if row.get("margin") is None else {"margin": columns.number(row, "margin")}
    if chosen == rejected:
        raise UnusableRowError("chosen and rejected are the same")
    if isinstance(chosen, str) and isinstance(rejected, str) and not isinstance(prompt, list):
        return Record(*_split_strings(prompt, chosen, rejected), margin)
    sides = as_messages(chosen, "assistant"), as_messages(rejected, "assistant")
    return Record(*_split_conversations(prompt, *sides), margin)


def _prompt(row: Row, chat: bool) -> Record:
    return _to_sample_from(columns.text(row, "prompt"), row)


def _question(row: Row, chat: bool) -> Record:
    return _to_sample_from(_question_text(row, chat), row)


def _unanswered_conversation(row: Row, chat: bool) -> Record:
    messages = columns.conversation(row, "messages")
    prompt = messages[:-1] if is_assistant(messages[-1]) else messages
    if not prompt:
        raise UnusableRowError("no message before the assistant's")
    return _to_sample_from(prompt, row)


LAYOUTS: Mapping[RowKind, tuple[Layout, ...]] = {
    "responses": (
        Layout(("prompt", "completion"), _prompt_and_completion),
        Layout(("messages",), _conversation, has_own_prompt=False),
        Layout(("question", "answer"), _question_and_answer),
        Layout(("text",), _document, has_own_prompt=False),
    ),
    "pairs": (
        Layout(("prompt", "chosen", "rejected"), _pair),
        Layout(("chosen", "rejected"), _pair),
    ),
    "labelled": (Layout(("prompt", "completion", "label"), _labelled),),
    "prompts": (
        Layout(("prompt",), _prompt),
        Layout(("question",), _question),
        Layout(("messages",), _unanswered_conversation),
    ),
}


def _to_sample_from(prompt: Text, row: Row) -> Record:
    return Record(prompt, columns=row | {"prompt": prompt})


def _question_text(row: Row, chat: bool) -> Text:
    question = columns.text(row, "question")
    if chat or not isinstance(question, str):
        return as_messages(question, "user")
    return question + "\n"


def _not_blank(completion: Text) -> Text:
    replies = filter(is_assistant, as_messages(completion, "assistant"))
    if not any(reply["content"].strip() for reply in replies):
        raise UnusableRowError("no response text to train on")
    return completion


def _split_strings(prompt: str | None, chosen: str, rejected: str) -> tuple[Text, tuple[Text, ...]]:
    if prompt is None:
        # End between words, so that the responses keep the tokens they have in the whole text.
        words = re.match(r".*\S(?=\s)", chosen[: shared_length(chosen, rejected)], re.DOTALL)
        cut = words.end() if words else 0
        return chosen[:cut], (chosen[cut:], rejected[cut:])
    if _opens_with(chosen, prompt) and _opens_with(rejected, prompt):
        return prompt, (chosen[len(prompt) :], rejected[len(prompt) :])
    return prompt, (chosen, rejected)


def _opens_with(side: str, prompt: str) -> bool:
    if not side.startswith(prompt):
        return False
    # The answer "10" begins like the one-word prompt "1", but does not repeat it.
    return not re.fullmatch(r"\w+", side[: len(prompt) + 1], re.ASCII)


def _split_conversations(
    prompt: Text | None, chosen: list[Message], rejected: list[Message]
) -> tuple[Text, tuple[Text, ...]]:
    if prompt is not None:
        given = as_messages(prompt, "user")
        if not (_repeats(given, chosen) or _repeats(given, rejected)):
            return given, (chosen, rejected)
        chosen, rejected = (
            side if _repeats(given, side) else given + side for side in (chosen, rejected)
        )
    cut = shared_length(chosen[:-1], rejected[:-1])
    # A prompt that ends with the assistant would be continued instead of answered.
    while cut and is_assistant(chosen[cut - 1]):
        cut -= 1
    if not cut:
        raise InputError("'chosen' and 'rejected' must begin with the same prompt messages.")
    return chosen[:cut], (chosen[cut:], rejected[cut:])


def _repeats(prompt: list[Message], side: list[Message]) -> bool:
    """Whether a side of a pair is a whole conversation, and not only what follows the prompt."""
    if side[: len(prompt)] == prompt:
        return True
    # A prompt column that ends with the user is answered by the assistant. If someone else speaks
    # first, the column is a summary of the side's own opening, perhaps with other spacing.
    return prompt[-1]["role"] == "user" and not is_assistant(side[0])
