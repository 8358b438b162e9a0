"""Preference pairs: where the prompt ends and the two responses begin."""

import re

from snugfit.data import columns
from snugfit.data.chat import as_messages, is_assistant
from snugfit.data.examples import Message, Text
from snugfit.data.prefix import shared_length
from snugfit.data.records import Record
from snugfit.data.rows import Row
from snugfit.errors import InputError


def split_pair(row: Row, prompt: Text | None, chosen: Text, rejected: Text) -> Record:
    """The sides may be responses alone, or may each repeat the prompt."""
    margin = {"margin": columns.number(row, "margin")} if columns.is_given(row, "margin") else {}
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
