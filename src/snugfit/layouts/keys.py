"""Columns and message keys that other trainers give a meaning. Each is honoured or refused."""

import re
from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from typing import Any

from snugfit.chat.conversation import REASONING_KEYS, as_messages, given_reasoning, is_assistant
from snugfit.chat.examples import Message, Text
from snugfit.chat.images import IMAGES
from snugfit.chat.turns import holds
from snugfit.config.values import with_switches
from snugfit.errors import InputError
from snugfit.layouts import records
from snugfit.layouts.records import Record, UnusableRowError, boolean, is_empty, is_given, truth
from snugfit.readers.rows import Row, folded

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

_FLAGS = {
    "weight": True,  # OpenAI, Mistral
    **dict.fromkeys(("train", "training"), True),  # Axolotl
    **dict.fromkeys(("loss", "loss_scale"), True),  # ms-swift
    "loss_weight": True,  # LLaMA-Factory
    **dict.fromkeys(("loss_mask", "step_loss_mask"), True),  # verl, slime
    "masked": False,  # torchtune
}
"""For each, the value that means that the turn is trained."""

_READ = {"role", "content", "tool_calls", "name", "tool_call_id", IMAGES, *REASONING_KEYS}
_IDLE = {
    *("id", "message_id", "parent_id", "turn_identifier", "turn", "index", "type", "call_id"),
    *("timestamp", "time", "date", "created", "created_at", "create_time", "model", "author"),
    *("metadata", "meta", "source", "lang", "language", "country", "state", "status", "header"),
    *("hashed_ip", "toxic", "redacted", "annotations", "cache_control", "usage", "logprobs"),
    *("finish_reason", "num_tokens", "openai_id", "token_counter", "system_fingerprint"),
    *("temperature", "top_p", "tool_name", "tool_call_ids", "is_error"),
    *("markdown", "provider_specific_fields", "agent", "message_type", "rank", "score"),
}
_USUAL_VALUES = {"prefix": False, "eot": True, "ipython": False}


def refusal(key: str, cause: str) -> InputError:
    return records.RefusedKeyError(f"the column {key!r} {cause}", key)


def with_request_opened(values: Row) -> Row:
    """OpenAI's pairs hold their prompt and tools in one object, the `input`."""
    request = values.get("input")
    if isinstance(request, str) and re.match(r'\s*\{\s*"(messages|tools)"\s*:', request):
        request = records.structured(request, "'input'")
    if not isinstance(request, dict) or "messages" not in request:
        return values
    for key in request.keys() - _REQUEST_KEYS:
        if not is_empty(request[key]):
            raise InputError(f"'input' has the key {key!r}, which is not read.")
    tools = {"tools": request["tools"]} if is_given(request, "tools") else {}
    return values | {"input": request["messages"]} | tools


def template_variables(values: Mapping[str, Any]) -> dict[str, Any]:
    """TRL's `chat_template_kwargs`, verl's `enable_thinking`, and transformers' `documents`."""
    row = dict(values)
    variables: dict[str, Any] = {}
    documents = row.get("documents")
    if documents and isinstance(documents, list) and all(isinstance(d, dict) for d in documents):
        variables["documents"] = documents
    if is_given(row, "enable_thinking"):
        variables["enable_thinking"] = boolean(row, "enable_thinking")
    if is_given(row, "chat_template_kwargs"):
        given = records.structured(row["chat_template_kwargs"], "'chat_template_kwargs'")
        if not isinstance(given, dict):
            raise records.wrong("'chat_template_kwargs'", "an object", given)
        variables |= {name: value for name, value in given.items() if value is not None}
    return with_switches(variables)


def with_others_read(record: Record, row: Row, others: Mapping[str, str]) -> Record:
    """For a response that is to be trained. `others` are the keys that no layout has read."""
    for name, key in others.items():
        value = row[key]
        if is_empty(value):
            continue
        if name in _UNSUPPORTED or (name == "labels" and "input_ids" in others):
            raise refusal(key, _UNSUPPORTED.get(name, _UNSUPPORTED["loss_mask"]))
        if name == "history":
            raise refusal(key, "is read only beside 'instruction' or 'query'")
        if name == "mask" and str(value).strip().lower() != "user":  # NeMo's usual value
            raise refusal(key, _UNSUPPORTED["roles_to_train"])
        if name in _WEIGHTS and truth(value) is None:
            raise refusal(key, f"is {value!r:.40}, but a row is either trained (1) or not (0)")
        if name in _WEIGHTS and not truth(value):
            raise UnusableRowError(f"its {key} is 0")
        if name == "only_last" and boolean(row, key):
            record = replace(record, completions=tuple(map(_only_last, record.completions)))
    return record


def with_reasoning(
    record: Record, row: Row, keys: Mapping[str, str], others: Mapping[str, str]
) -> Record:
    """For one response. Under any name but `reasoning_content`, a column might be a judge's."""
    own, (response,) = keys.get("reasoning_content"), record.completions
    turns = [turn for turn in as_messages(response, "assistant") if is_assistant(turn)]
    said = "\n".join(text for turn in turns for text in (given_reasoning(turn), turn["content"]))
    for key in [own] if own else (others[name] for name in REASONING_KEYS if name in others):
        if not isinstance(row[key], str) or holds(said, [row[key]]):
            continue
        if key != own:
            hint = f"To train on it, add --columns reasoning_content={key}"
            raise refusal(key, f"may be the response's reasoning. {hint}")
        if len(turns) != 1 or given_reasoning(turns[0]) or "</think>" in said:
            raise refusal(key, "needs one turn of the assistant, without reasoning of its own")
        tagged = f"<think>\n{row[key].strip()}\n</think>\n\n"
        if isinstance(response, str):
            return replace(record, completions=(tagged + response.lstrip(),))
        reasoned = [t | {"content": tagged + t["content"]} if t in turns else t for t in response]
        return replace(record, completions=(reasoned,))
    return record


def with_winner_first(
    record: Record, row: Row, keys: Mapping[str, str], others: Mapping[str, str]
) -> Record:
    """A pair's columns may only be its two sides, with another column to say which won."""
    swapped = replace(record, completions=record.completions[::-1])
    if "winner_tie" in others and truth(row[others["winner_tie"]]):  # Chatbot Arena
        raise UnusableRowError("it is a tie")
    if "chosen_wins" in keys:
        return record if boolean(row, keys["chosen_wins"]) else swapped
    if "rejected_wins" in keys:
        return swapped if boolean(row, keys["rejected_wins"]) else record
    sides = [folded(keys.get(name, name)) for name in ("chosen", "rejected")]
    is_ranked = bool(re.search("chosen|preferred", sides[0]))
    columns = (others[name] for name in _VERDICTS if name in others)
    for key in (column for column in columns if not is_empty(row[column])):
        verdict = folded(str(row[key]))
        named = [_names(verdict, side) for side in sides]
        if named.count(True) == 1:
            return record if named[0] else swapped
        if _TIE.fullmatch(verdict):
            raise UnusableRowError(f"its {key} is a tie")
        if not is_ranked or truth(verdict) is False:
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


def _only_last(turns: Text) -> Text:
    if isinstance(turns, str):
        return turns
    last = max((place for place, turn in enumerate(turns) if is_assistant(turn)), default=0)
    return [turn | {"weight": 0} for turn in turns[:last]] + turns[last:]


def without_keys(record: Record, ignored: Set[str]) -> Record:
    if not (unread := ignored - {"role", "content"}):
        return record
    return _changed(record, lambda m: {k: v for k, v in m.items() if folded(str(k)) not in unread})


def check_no_image_is_missed(prompt: Text | None) -> None:
    for message in prompt if isinstance(prompt, list) else ():
        if not is_empty(message.get("image")):
            raise _refusal(message, "image", f"but its images belong in a list, {IMAGES!r}")


def with_flags_read(record: Record, template_reads: Set[str]) -> Record:
    """The record, in which each of the assistant's turns that is not to be trained has weight 0."""

    def one(message: Message) -> Message:
        if len(message) == 2:
            return message
        kept = dict(message)
        flags = {key: kept.pop(key) for key in message if folded(str(key)) in _FLAGS}
        for key, value in kept.items():
            is_usual = key in _USUAL_VALUES and truth(value) == _USUAL_VALUES[key]
            is_known = key in _READ or key in _IDLE or is_usual or is_empty(value)
            if not is_known and key not in template_reads:
                raise _refusal(message, key, "which neither snugfit nor the chat template reads")
        return kept if _is_trained(message, flags) else kept | {"weight": 0}

    prompt = record.prompt
    if isinstance(prompt, list) and is_assistant(prompt[-1]):  # which is continued in any case
        prompt = [*prompt[:-1], {k: v for k, v in prompt[-1].items() if k != "prefix"}]
    return _changed(replace(record, prompt=prompt), one)


def _changed(record: Record, change: Callable[[Message], Message]) -> Record:
    def changed(part: Text) -> Text:
        return part if isinstance(part, str) else [change(message) for message in part]

    prompt = record.prompt and changed(record.prompt)
    return replace(record, prompt=prompt, completions=tuple(map(changed, record.completions)))


def _is_trained(message: Message, flags: dict[str, Any]) -> bool:
    meanings = set()
    for key, value in flags.items():
        if is_empty(value):
            continue
        if (meaning := truth(value)) is None:
            raise _refusal(message, key, "but a turn is either trained (1) or not (0)")
        meanings.add(is_on := meaning == _FLAGS[folded(key)])
        if is_on and not is_assistant(message):
            raise _refusal(message, key, "but only the assistant's turns are trained")
        if len(meanings) > 1:
            raise _refusal(message, key, f"which contradicts its {next(iter(flags))!r}")
    return not is_assistant(message) or False not in meanings


def _refusal(message: Message, key: str, cause: str) -> InputError:
    found = f"a message from the {message['role']} has {key!r}: {records.quoted(message[key], 40)}"
    return records.RefusedKeyError(f"{found}, {cause}", key)
