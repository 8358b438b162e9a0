"""Columns that other trainers give a meaning beside a layout's own. Each is honoured or refused."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from snugfit.data import columns
from snugfit.data.chat import is_assistant
from snugfit.data.names import folded
from snugfit.data.records import Record, RefusedKeyError, UnusableRowError
from snugfit.data.rows import Row
from snugfit.errors import InputError

_WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss_scale")
_UNSUPPORTED = {
    **dict.fromkeys(
        ("loss_mask", "completion_mask", "assistant_masks", "response_mask", "train_detail"),
        "masks single tokens, and snugfit makes its own tokens",
    ),
    "rejected_tools": "gives the rejected side another prompt",
    "roles_to_train": "chooses whose turns are trained, and only the assistant's are",
}
_VERDICTS = (
    *("label", "labels", "winner", "preference", "preferred", "choice", "better"),
    *("better_response_id", "overall_preference", "winner_model_a", "winner_model_b"),
)
_TIE = re.compile(r"(tied?|draw|equal(ly)?|both|neither)([\W_]*(both|are|is|good|bad))*\W*")
_REQUEST_KEYS = {"messages", "tools", "parallel_tool_calls", "tool_choice"}


def refusal(key: str, cause: str) -> InputError:
    return RefusedKeyError(f"the column {key!r} {cause}", key)


def with_request_opened(values: Row) -> Row:
    """OpenAI's pairs hold their prompt and tools in one object, the `input`."""
    request = values.get("input")
    if isinstance(request, str) and re.match(r'\s*\{\s*"(messages|tools)"\s*:', request):
        request = columns.structured(request, "'input'")
    if not isinstance(request, dict) or "messages" not in request:
        return values
    for key in request.keys() - _REQUEST_KEYS:
        if not columns.is_empty(request[key]):
            raise InputError(f"'input' has the key {key!r}, which is not read.")
    tools = {"tools": request["tools"]} if columns.is_given(request, "tools") else {}
    return values | {"input": request["messages"]} | tools


def template_variables(values: Mapping[str, Any]) -> dict[str, Any]:
    """TRL's `chat_template_kwargs`, verl's `enable_thinking`, and transformers' `documents`."""
    row = dict(values)
    variables: dict[str, Any] = {}
    documents = row.get("documents")
    if documents and isinstance(documents, list) and all(isinstance(d, dict) for d in documents):
        variables["documents"] = documents
    if columns.is_given(row, "enable_thinking"):
        variables["enable_thinking"] = columns.boolean(row, "enable_thinking")
    if columns.is_given(row, "chat_template_kwargs"):
        given = columns.structured(row["chat_template_kwargs"], "'chat_template_kwargs'")
        if not isinstance(given, dict):
            raise columns.wrong("'chat_template_kwargs'", "an object", given)
        variables |= {name: value for name, value in given.items() if value is not None}
    return variables


def with_others_read(record: Record, row: Row, others: Mapping[str, str]) -> Record:
    """For a response that is to be trained. `others` are the keys that no layout has read."""
    for name, key in others.items():
        value = row[key]
        if columns.is_empty(value):
            continue
        if name in _UNSUPPORTED or (name == "labels" and "input_ids" in others):
            raise refusal(key, _UNSUPPORTED.get(name, _UNSUPPORTED["loss_mask"]))
        if name == "history":
            raise refusal(key, "is read only beside 'instruction' or 'query'")
        if name == "mask" and str(value).strip().lower() != "user":  # NeMo's usual value
            raise refusal(key, _UNSUPPORTED["roles_to_train"])
        if name in _WEIGHTS and columns.truth(value) is None:
            raise refusal(key, f"is {value!r:.40}, but a row is either trained (1) or not (0)")
        if name in _WEIGHTS and not columns.truth(value):
            raise UnusableRowError(f"its {key} is 0")
        if name == "only_last" and columns.boolean(row, key):
            record = _only_last(record)
    return record


def with_winner_first(
    record: Record, row: Row, keys: Mapping[str, str], others: Mapping[str, str]
) -> Record:
    """A pair's columns may only be its two sides, with another column to say which won."""
    swapped = replace(record, completions=record.completions[::-1])
    if "winner_tie" in others and columns.truth(row[others["winner_tie"]]):  # Chatbot Arena
        raise UnusableRowError("it is a tie")
    if "chosen_wins" in keys:
        return record if columns.boolean(row, keys["chosen_wins"]) else swapped
    if "rejected_wins" in keys:
        return swapped if columns.boolean(row, keys["rejected_wins"]) else record
    sides = [folded(keys.get(name, name)) for name in ("chosen", "rejected")]
    is_ranked = bool(re.search("chosen|preferred", sides[0]))
    for key in (others[name] for name in _VERDICTS if name in others):
        if columns.is_empty(row[key]):
            continue
        verdict = folded(str(row[key]))
        named = [_names(verdict, side) for side in sides]
        if named.count(True) == 1:
            return record if named[0] else swapped
        if _TIE.fullmatch(verdict):
            raise UnusableRowError(f"its {key} is a tie")
        if not is_ranked or columns.truth(verdict) is False:
            raise refusal(
                key,
                f"is {row[key]!r:.40}, and may say which side won. If 1 means that {sides[0]!r} "
                f"won, add --columns chosen_wins={key}; if {sides[1]!r}, rejected_wins={key}",
            )
    return record


def _names(verdict: str, side: str) -> bool:
    """As "B" and "model_b" both name `response_b`. A number might count from 0 or from 1."""
    ending = verdict.rpartition("_")[2]
    return verdict == side or (ending.isalpha() and ending == side.rpartition("_")[2])


def _only_last(record: Record) -> Record:
    completions = []
    for turns in record.completions:
        if isinstance(turns, list):
            last = max((p for p, turn in enumerate(turns) if is_assistant(turn)), default=0)
            turns = [turn | {"weight": 0} for turn in turns[:last]] + turns[last:]
        completions.append(turns)
    return replace(record, completions=tuple(completions))
