"""What a row's columns mean: which part is the prompt, and which the completions."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from snugfit.chat.conversation import as_messages, is_assistant, shared_length
from snugfit.chat.examples import Message, Text
from snugfit.config import RowKind
from snugfit.errors import InputError
from snugfit.layouts import messages
from snugfit.layouts.records import Record, UnusableRowError, boolean, is_given, number, string
from snugfit.readers.rows import Row

Read = Callable[[Row, bool], Record]
"""Takes a row, and whether the tokenizer has a chat template."""

_ALPACA_EXTRAS = ("input", "context", "history", "system")
_PAIR_EXTRAS = ("margin", "chosen_wins", "rejected_wins")
_ASSISTANT = "\n\nAssistant:"


@dataclass(frozen=True)
class Layout:
    columns: tuple[str, ...]
    read: Read
    extras: tuple[str, ...] = ()
    """Columns that it reads if they are there."""
    known_as: str = ""
    has_own_prompt: bool = True
    """If not, the split is ours, and only the whole row is held to a limit."""
    applies: Callable[[Row], bool] = lambda row: True

    @property
    def name(self) -> str:
        listed = " + ".join(self.columns)
        return f"{self.known_as} ({listed})" if self.known_as else listed


def _turns(row: Row, column: str) -> list[Message]:
    return messages.with_system(row, messages.conversation(row, column))


def _question(row: Row, chat: bool) -> Text:
    question = messages.text(row, "question")
    if chat or not isinstance(question, str):
        return messages.with_system(row, as_messages(question, "user"))
    system = string(row, "system") + "\n\n" if is_given(row, "system") else ""
    return system + question + "\n"


def _prompt(row: Row, chat: bool) -> Text:
    return messages.text(row, "prompt")


def _instruction(row: Row, chat: bool) -> Text:
    return messages.alpaca_prompt(row)


def _query(row: Row, chat: bool) -> Text:
    return messages.alpaca_prompt(row, "query")


def _input(row: Row, chat: bool) -> Text:
    return messages.text(row, "input")


def _no_prompt(row: Row, chat: bool) -> None:
    return None


def _answered(ask: Callable[[Row, bool], Text], column: str) -> Read:
    def read(row: Row, chat: bool) -> Record:
        prompt, answer = ask(row, chat), messages.text(row, column)
        if isinstance(answer, list) and not is_assistant(answer[0]):
            # It may be the whole conversation, as the sides of a pair often are.
            asked = as_messages(prompt, "user")
            if answer[: len(asked)] == asked:
                answer = answer[len(asked) :]
        return Record(prompt, (answer,))

    return read


def _unanswered(ask: Callable[[Row, bool], Text]) -> Read:
    return lambda row, chat: Record(ask(row, chat))


def _document(row: Row, chat: bool) -> Record:
    return Record(None, (string(row, "text"),))


def _from_first_reply(column: str) -> Read:
    def read(row: Row, chat: bool) -> Record:
        turns = _turns(row, column)
        for turn in range(1, len(turns)):
            if is_assistant(turns[turn]) and not is_assistant(turns[turn - 1]):
                return Record(turns[:turn], (turns[turn:],))
        raise UnusableRowError("no assistant reply to train on")

    return read


def _before_last_reply(column: str) -> Read:
    def read(row: Row, chat: bool) -> Record:
        turns = _turns(row, column)
        cut = len(turns)
        while cut and is_assistant(turns[cut - 1]):
            cut -= 1
        if not cut:
            raise UnusableRowError("no message before the assistant's")
        return Record(turns[:cut], (turns[cut:],))

    return read


def _pair(
    ask: Callable[[Row, bool], Text | None], chosen: str = "chosen", rejected: str = "rejected"
) -> Read:
    def read(row: Row, chat: bool) -> Record:
        sides = messages.text(row, chosen), messages.text(row, rejected)
        return split_pair(row, ask(row, chat), *sides)

    return read


def _shared_turns(column: str) -> Callable[[Row, bool], Text | None]:
    def ask(row: Row, chat: bool) -> Text | None:
        chosen = as_messages(messages.text(row, "chosen"), "assistant")
        # Beside two whole conversations, this column is only a copy of one of them.
        if not is_assistant(chosen[0]):
            return None
        turns = _turns(row, column)
        for side in (chosen, as_messages(messages.text(row, "rejected"), "assistant")):
            if len(turns) > len(side) and turns[-len(side) :] == side:
                return turns[: -len(side)]
        return turns

    return ask


def _is_unanswered(row: Row) -> bool:
    column = "conversations" if row.get("conversations") is not None else "messages"
    return row.get(column) is not None and not is_assistant(messages.conversation(row, column)[-1])


def _is_hh(row: Row) -> bool:
    return messages.is_hh_transcript(row["chosen"]) and messages.is_hh_transcript(row["rejected"])


def _hh(row: Row, chat: bool) -> Record:
    chosen, rejected = string(row, "chosen"), string(row, "rejected")
    if chat:
        return split_pair(row, None, messages.hh_messages(chosen), messages.hh_messages(rejected))
    cut = chosen.rfind(_ASSISTANT)
    while cut >= 0 and not rejected.startswith(chosen[: cut + len(_ASSISTANT)]):
        cut = chosen.rfind(_ASSISTANT, 0, cut)
    return split_pair(row, chosen[: cut + len(_ASSISTANT)] if cut >= 0 else None, chosen, rejected)


def _shp(row: Row, chat: bool) -> Record:
    first, second = string(row, "human_ref_a"), string(row, "human_ref_b")
    sides = (first, second) if boolean(row, "labels") else (second, first)
    return split_pair(row, _question({"question": string(row, "history")}, chat), *sides)


def _plain_prompt(row: Row, chat: bool) -> Text:
    return string(row, "text")


def _named_pair(
    ask: Callable[[Row, bool], Text | None], *names: str, extras: tuple[str, ...] = (), by: str = ""
) -> Layout:
    """The last two names are those of the chosen and the rejected side."""
    return Layout(names, _pair(ask, *names[-2:]), (*extras, *_PAIR_EXTRAS), by)


_SIDES = ("chosen", "rejected")
_PAIRS = (
    _named_pair(_prompt, "prompt", *_SIDES),
    _named_pair(
        _shared_turns("conversations"), "conversations", *_SIDES, extras=("system",), by="ShareGPT"
    ),
    _named_pair(_shared_turns("messages"), "messages", *_SIDES, extras=("system",)),
    _named_pair(_instruction, "instruction", *_SIDES, extras=_ALPACA_EXTRAS, by="Alpaca"),
    _named_pair(_question, "question", *_SIDES, extras=("system",)),
    _named_pair(_input, "input", *_SIDES),
    _named_pair(_query, "query", *_SIDES, extras=_ALPACA_EXTRAS),
    Layout(_SIDES, _hh, _PAIR_EXTRAS, "Anthropic HH", applies=_is_hh),
    _named_pair(_no_prompt, *_SIDES),
    Layout(("history", "human_ref_a", "human_ref_b", "labels"), _shp, ("margin",), "SHP"),
    _named_pair(_input, "input", "preferred_output", "non_preferred_output", by="OpenAI"),
)
_RESPONSE_PAIRS = tuple(
    _named_pair(ask, column, chosen, "rejected_response", extras=extras)
    for ask, column, extras in (
        (_prompt, "prompt", ()),
        (_instruction, "instruction", _ALPACA_EXTRAS),
        (_question, "question", ("system",)),
        (_query, "query", _ALPACA_EXTRAS),
    )
    for chosen in ("chosen_response", "response")
)
_SWIFT_PAIRS = tuple(
    _named_pair(_no_prompt, chosen, rejected, extras=("system",), by="ms-swift")
    for chosen in ("messages", "conversations")
    for rejected in ("rejected_response", "rejected_messages")
)


def _conversations(split: Callable[[str], Read], *, has_own_prompt: bool) -> tuple[Layout, ...]:
    return (
        Layout(("messages",), split("messages"), ("system",), "", has_own_prompt),
        Layout(("conversations",), split("conversations"), ("system",), "ShareGPT", has_own_prompt),
    )


_COMPLETION = Layout(("prompt", "completion"), _answered(_prompt, "completion"))
_OTHER_ANSWERS = (
    Layout(("instruction", "output"), _answered(_instruction, "output"), _ALPACA_EXTRAS, "Alpaca"),
    Layout(("instruction", "response"), _answered(_instruction, "response"), _ALPACA_EXTRAS),
    Layout(("question", "answer"), _answered(_question, "answer"), ("system",)),
    Layout(("prompt", "response"), _answered(_prompt, "response")),
    Layout(("query", "response"), _answered(_query, "response"), _ALPACA_EXTRAS, "ms-swift"),
)
_LAST_REPLIES = _conversations(_before_last_reply, has_own_prompt=True)
_LABELLED = tuple(
    replace(layout, columns=(*layout.columns, "label"))
    for layout in (_COMPLETION, *_LAST_REPLIES, *_OTHER_ANSWERS)
)

LAYOUTS: Mapping[RowKind, tuple[Layout, ...]] = {
    "responses": (
        _COMPLETION,
        *(replace(layout, applies=_is_unanswered) for layout in _PAIRS[1:3]),
        *_conversations(_from_first_reply, has_own_prompt=False),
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
        Layout(("prompt",), _unanswered(_prompt)),
        Layout(("question",), _unanswered(_question), ("system",)),
        *_LAST_REPLIES,
        Layout(("instruction",), _unanswered(_instruction), _ALPACA_EXTRAS, "Alpaca"),
        Layout(("text",), _unanswered(_plain_prompt)),
        Layout(("query",), _unanswered(_query), _ALPACA_EXTRAS, "ms-swift"),
    ),
}
"""For each kind of method, in order of preference."""


def split_pair(row: Row, prompt: Text | None, chosen: Text, rejected: Text) -> Record:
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
        chosen, rejected = _whole(given, chosen), _whole(given, rejected)
    elif is_assistant(chosen[0]) != is_assistant(rejected[0]):
        # One side is the whole conversation, and the other another answer to its last question.
        whole = rejected if is_assistant(chosen[0]) else chosen
        cut = max((p + 1 for p, turn in enumerate(whole) if turn["role"] == "user"), default=1)
        chosen, rejected = (s[cut:] if s is whole else s for s in (chosen, rejected))
        if not (chosen and rejected):
            raise InputError("one side of the pair is a conversation that lacks its last reply.")
        return whole[:cut], (chosen, rejected)
    cut = shared_length(chosen[:-1], rejected[:-1])
    # A prompt that ends with the assistant would be continued instead of answered.
    while cut and is_assistant(chosen[cut - 1]):
        cut -= 1
    if not cut and all(map(is_assistant, [*chosen, *rejected])):
        raise InputError("the pair has no prompt. Name its column with --columns prompt=COLUMN.")
    if not cut:
        raise InputError("the two sides of a pair must begin with the same prompt messages.")
    return chosen[:cut], (chosen[cut:], rejected[cut:])


def _whole(prompt: list[Message], side: list[Message]) -> list[Message]:
    if not _repeats(prompt, side):
        return prompt + side
    lacks_system = prompt[0]["role"] == "system" and side[0]["role"] != "system"
    return [prompt[0], *side] if lacks_system else side


def _repeats(prompt: list[Message], side: list[Message]) -> bool:
    """Whether a side of a pair is a whole conversation, and not only what follows the prompt."""
    if side[: len(prompt)] == prompt:
        return True
    # A prompt column that ends with the user is answered by the assistant. If someone else speaks
    # first, the column is a summary of the side's own opening, perhaps with other spacing.
    return prompt[-1]["role"] == "user" and not is_assistant(side[0])
