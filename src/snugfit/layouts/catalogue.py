"""What a row's columns mean: which part is the prompt, and which the completions."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from snugfit.chat.conversation import as_messages, is_assistant, shared_length
from snugfit.chat.examples import Message, Text
from snugfit.chat.images import image_files
from snugfit.config import RowKind
from snugfit.errors import InputError
from snugfit.layouts import messages
from snugfit.layouts.records import Record, UnusableRowError, boolean, is_given, number, string
from snugfit.readers.rows import Row

Columns = tuple[str, ...]

_SIDES = ("chosen", "rejected")
_CONVERSATIONS = ("messages", "conversations")
_ALPACA = ("instruction", "query")
_EXTRAS: dict[str, Columns] = {
    **dict.fromkeys(_ALPACA, ("input", "context", "history", "system")),
    **dict.fromkeys(("question", *_CONVERSATIONS), ("system",)),
    "history": ("margin",),
}
"""By a layout's first column."""
_PAIR_EXTRAS = ("margin", "chosen_wins", "rejected_wins")
_ASSISTANT = "\n\nAssistant:"
_WORD = re.compile(r"\w+", re.ASCII)
_HH_TRANSCRIPT = re.compile(rf"\n*+Human:.*?{_ASSISTANT}", re.DOTALL)


@dataclass(frozen=True)
class Layout:
    """A set of columns, with the prompt's first, and how they are read."""

    columns: Columns
    read: Callable[[Row, Columns, bool], Record]
    """Takes a row, these columns, and whether the tokenizer has a chat template."""
    known_as: str = ""
    has_own_prompt: bool = True
    """If not, the split is ours, and only the whole row is held to a limit."""
    applies: Callable[[Row], bool] = lambda row: True

    @cached_property
    def reads(self) -> Columns:
        """Its columns, and those that it also reads if they are there."""
        of_pair = _PAIR_EXTRAS if self.read in (_pair, _hh) else ()
        has_response = self.read in (_answered, _from_first_reply) or "label" in self.columns
        of_response = ("reasoning_content",) * has_response
        return *self.columns, *_EXTRAS.get(self.columns[0], ()), *of_pair, *of_response

    @property
    def name(self) -> str:
        listed = " + ".join(self.columns)
        return f"{self.known_as} ({listed})" if self.known_as else listed


def _turns(row: Row, column: str) -> list[Message]:
    return messages.with_system(row, messages.conversation(row, column))


def _prompt(row: Row, column: str, chat: bool) -> Text:
    if column in _ALPACA:
        return messages.alpaca_prompt(row, column)
    text = string(row, column) if column == "text" else messages.text(row, column)
    if column != "question":
        return text
    if chat or not isinstance(text, str):
        return messages.with_system(row, as_messages(text, "user"))
    system = string(row, "system") + "\n\n" if is_given(row, "system") else ""
    return system + text + "\n"


def _answered(row: Row, columns: Columns, chat: bool) -> Record:
    prompt, answer = _prompt(row, columns[0], chat), messages.text(row, columns[1])
    if isinstance(answer, list) and not is_assistant(answer[0]):
        # It may be the whole conversation, as the sides of a pair often are.
        asked = as_messages(prompt, "user")
        if answer[: len(asked)] == asked:
            answer = answer[len(asked) :]
    return Record(prompt, (answer,))


def _unanswered(row: Row, columns: Columns, chat: bool) -> Record:
    return Record(_prompt(row, columns[0], chat))


def _document(row: Row, columns: Columns, chat: bool) -> Record:
    return Record(None, (string(row, "text"),))


def _from_first_reply(row: Row, columns: Columns, chat: bool) -> Record:
    turns = _turns(row, columns[0])
    for turn in range(1, len(turns)):
        if is_assistant(turns[turn]) and not is_assistant(turns[turn - 1]):
            return Record(turns[:turn], (turns[turn:],))
    raise UnusableRowError("no assistant reply to train on")


def _before_last_reply(row: Row, columns: Columns, chat: bool) -> Record:
    turns = _turns(row, columns[0])
    if not (cut := _before_assistant(turns, len(turns))):
        raise UnusableRowError("no message before the assistant's")
    return Record(turns[:cut], (turns[cut:],))


def _before_assistant(turns: list[Message], cut: int) -> int:
    """A prompt that ends with the assistant would be continued instead of answered."""
    while cut and is_assistant(turns[cut - 1]):
        cut -= 1
    return cut


def _pair(row: Row, columns: Columns, chat: bool) -> Record:
    """The last two columns are the chosen and the rejected side."""
    sides = [messages.text(row, column) for column in columns[-2:]]
    if len(columns) == 2:
        return _split_pair(row, None, *sides)
    if columns[0] in _CONVERSATIONS:
        return _split_pair(row, _shared_turns(row, columns[0], sides), *sides)
    return _split_pair(row, _prompt(row, columns[0], chat), *sides)


def _shared_turns(row: Row, column: str, sides: list[Text]) -> Text | None:
    replies = [as_messages(side, "assistant") for side in sides]
    # Beside two whole conversations, this column is only a copy of one of them.
    if not is_assistant(replies[0][0]):
        return None
    turns = _turns(row, column)
    for side in replies:
        if len(turns) > len(side) and turns[-len(side) :] == side:
            return turns[: -len(side)]
    return turns


def _is_unanswered(row: Row) -> bool:
    column = "conversations" if row.get("conversations") is not None else "messages"
    return row.get(column) is not None and not is_assistant(messages.conversation(row, column)[-1])


def _is_hh(row: Row) -> bool:
    return all(isinstance(row[side], str) and _HH_TRANSCRIPT.match(row[side]) for side in _SIDES)


def _hh(row: Row, columns: Columns, chat: bool) -> Record:
    chosen, rejected = string(row, "chosen"), string(row, "rejected")
    if chat:
        return _split_pair(row, None, *map(messages.hh_messages, (chosen, rejected)))
    cut = chosen.rfind(_ASSISTANT)
    while cut >= 0 and not rejected.startswith(chosen[: cut + len(_ASSISTANT)]):
        cut = chosen.rfind(_ASSISTANT, 0, cut)
    return _split_pair(row, chosen[: cut + len(_ASSISTANT)] if cut >= 0 else None, chosen, rejected)


def _shp(row: Row, columns: Columns, chat: bool) -> Record:
    first, second = string(row, "human_ref_a"), string(row, "human_ref_b")
    sides = (first, second) if boolean(row, "labels") else (second, first)
    prompt = _prompt({"question": string(row, "history")}, "question", chat)
    return _split_pair(row, prompt, *sides)


_PAIRS = (
    Layout(("prompt", *_SIDES), _pair),
    Layout(("conversations", *_SIDES), _pair, "ShareGPT"),
    Layout(("messages", *_SIDES), _pair),
    Layout(("instruction", *_SIDES), _pair, "Alpaca"),
    *(Layout((prompt, *_SIDES), _pair) for prompt in ("question", "input", "query")),
    Layout(_SIDES, _hh, "Anthropic HH", applies=_is_hh),
    Layout(_SIDES, _pair),
    Layout(("history", "human_ref_a", "human_ref_b", "labels"), _shp, "SHP"),
    Layout(("input", "preferred_output", "non_preferred_output"), _pair, "OpenAI"),
)
_RESPONSE_PAIRS = tuple(
    Layout((prompt, chosen, "rejected_response"), _pair)
    for prompt in ("prompt", "instruction", "question", "query")
    for chosen in ("chosen_response", "response")
)
_SWIFT_PAIRS = tuple(
    Layout((chosen, rejected), _pair, "ms-swift")
    for chosen in _CONVERSATIONS
    for rejected in ("rejected_response", "rejected_messages")
)
_COMPLETION = Layout(("prompt", "completion"), _answered)
_OTHER_ANSWERS = (
    Layout(("instruction", "output"), _answered, "Alpaca"),
    Layout(("instruction", "response"), _answered),
    Layout(("question", "answer"), _answered),
    Layout(("prompt", "response"), _answered),
    Layout(("query", "response"), _answered, "ms-swift"),
)
_LAST_REPLIES = (
    Layout(("messages",), _before_last_reply),
    Layout(("conversations",), _before_last_reply, "ShareGPT"),
)
_LABELLED = tuple(
    replace(layout, columns=(*layout.columns, "label"))
    for layout in (_COMPLETION, *_LAST_REPLIES, *_OTHER_ANSWERS)
)

LAYOUTS: Mapping[RowKind, tuple[Layout, ...]] = {
    "responses": (
        _COMPLETION,
        *(replace(layout, applies=_is_unanswered) for layout in _PAIRS[1:3]),
        *(replace(one, read=_from_first_reply, has_own_prompt=False) for one in _LAST_REPLIES),
        *_OTHER_ANSWERS,
        _PAIRS[0],
        *_PAIRS[3:],
        *_RESPONSE_PAIRS,
        Layout(("text",), _document, has_own_prompt=False),
    ),
    "pairs": (*_PAIRS, *_SWIFT_PAIRS, *_RESPONSE_PAIRS),
    "labelled": (*_LABELLED, *_PAIRS, *_SWIFT_PAIRS, *_RESPONSE_PAIRS),
    "prompts": (
        *_PAIRS,
        Layout(("prompt",), _unanswered),
        Layout(("question",), _unanswered),
        *_LAST_REPLIES,
        Layout(("instruction",), _unanswered, "Alpaca"),
        Layout(("text",), _unanswered),
        Layout(("query",), _unanswered, "ms-swift"),
    ),
}
"""For each kind of method, in order of preference."""


def _split_pair(row: Row, prompt: Text | None, chosen: Text, rejected: Text) -> Record:
    """The sides may be responses alone, or may each repeat the prompt."""
    margin = {"margin": number(row, "margin")} if is_given(row, "margin") else {}
    if isinstance(chosen, str) and isinstance(rejected, str) and not isinstance(prompt, list):
        return Record(*_split_strings(prompt, chosen, rejected), margin)
    sides = as_messages(chosen, "assistant"), as_messages(rejected, "assistant")
    return Record(*_split_conversations(prompt, *sides), margin)


def _split_strings(prompt: str | None, chosen: str, rejected: str) -> tuple[Text, tuple[Text, ...]]:
    if prompt is None:
        # End between words, so that the responses keep the tokens they have in the whole text.
        words = re.match(r".*\S(?=\s)", chosen[: shared_length(chosen, rejected)], re.DOTALL)
        cut = words.end() if words else 0
        return chosen[:cut], (chosen[cut:], rejected[cut:])
    sides, cut = (chosen, rejected), len(prompt)
    # The answer "10" begins like the one-word prompt "1", but does not repeat it.
    if all(s.startswith(prompt) and not _WORD.fullmatch(s[: cut + 1]) for s in sides):
        return prompt, (chosen[cut:], rejected[cut:])
    return prompt, sides


def _split_conversations(
    prompt: Text | None, chosen: list[Message], rejected: list[Message]
) -> tuple[Text, tuple[Text, ...]]:
    if prompt is not None:
        given = as_messages(prompt, "user")
        if not (_repeats(given, chosen) or _repeats(given, rejected)):
            return given, (chosen, rejected)
        chosen, rejected = _whole(given, chosen), _whole(given, rejected)
    elif is_assistant(chosen[0]) != is_assistant(rejected[0]):
        # One side is the whole conversation, and the other another answer to its last question.
        whole = rejected if is_assistant(chosen[0]) else chosen
        cut = max((p + 1 for p, turn in enumerate(whole) if turn["role"] == "user"), default=1)
        chosen, rejected = (s[cut:] if s is whole else s for s in (chosen, rejected))
        if not (chosen and rejected):
            raise InputError("one side of the pair is a conversation that lacks its last reply.")
        return whole[:cut], (chosen, rejected)
    cut = _before_assistant(chosen, shared_length(chosen[:-1], rejected[:-1]))
    if not cut and all(map(is_assistant, [*chosen, *rejected])):
        raise InputError("the pair has no prompt. Name its column with --columns prompt=COLUMN.")
    if not cut:
        raise InputError("the two sides of a pair must begin with the same prompt messages.")
    return chosen[:cut], (chosen[cut:], rejected[cut:])


def _whole(prompt: list[Message], side: list[Message]) -> list[Message]:
    if not _repeats(prompt, side):
        return prompt + side
    if any(image_files(prompt)) and not image_files(side):
        raise InputError("a side of the pair repeats the prompt, but without its images.")
    lacks_system = prompt[0]["role"] == "system" and side[0]["role"] != "system"
    return [prompt[0], *side] if lacks_system else side


def _repeats(prompt: list[Message], side: list[Message]) -> bool:
    """Whether a side of a pair is a whole conversation, and not only what follows the prompt."""
    if side[: len(prompt)] == prompt:
        return True
    # A prompt column that ends with the user is answered by the assistant. If someone else speaks
    # first, the column is a summary of the side's own opening, perhaps with other spacing.
    return prompt[-1]["role"] == "user" and not is_assistant(side[0])
