"""A message's keys besides its role and words. Each is honoured, known to be idle, or refused."""

import json
from collections.abc import Callable, Set
from dataclasses import replace
from typing import Any

from snugfit.data.chat import is_assistant
from snugfit.data.columns import is_empty, truth
from snugfit.data.examples import Message, Text
from snugfit.data.names import folded
from snugfit.data.reasoning import REASONING_KEYS
from snugfit.data.records import Record, RefusedKeyError
from snugfit.errors import InputError

FLAGS = {
    "weight": True,  # OpenAI, Mistral
    **dict.fromkeys(("train", "training"), True),  # Axolotl
    **dict.fromkeys(("loss", "loss_scale"), True),  # ms-swift
    "loss_weight": True,  # LLaMA-Factory
    **dict.fromkeys(("loss_mask", "step_loss_mask"), True),  # verl, slime
    "masked": False,  # torchtune
}
"""For each, the value that means that the turn is trained."""

_READ = {"role", "content", "tool_calls", "name", "tool_call_id", *REASONING_KEYS}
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


def without_keys(record: Record, ignored: Set[str]) -> Record:
    def one(message: Message) -> Message:
        return {key: value for key, value in message.items() if folded(str(key)) not in unread}

    unread = ignored - {"role", "content"}
    return _changed(record, one) if unread else record


def with_flags_read(record: Record, template_reads: Set[str]) -> Record:
    """The record, in which each of the assistant's turns that is not to be trained has weight 0."""

    def one(message: Message) -> Message:
        if len(message) == 2:
            return message
        kept = dict(message)
        flags = {key: kept.pop(key) for key in [*kept] if folded(str(key)) in FLAGS}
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
        meanings.add(is_on := meaning == FLAGS[folded(key)])
        if is_on and not is_assistant(message):
            raise _refusal(message, key, "but only the assistant's turns are trained")
        if len(meanings) > 1:
            raise _refusal(message, key, f"which contradicts its {next(iter(flags))!r}")
    return not is_assistant(message) or False not in meanings


def _refusal(message: Message, key: str, cause: str) -> InputError:
    value = json.dumps(message[key], default=repr)
    shown = value if len(value) <= 40 else value[:40] + "…"
    return RefusedKeyError(
        f"a message from the {message['role']} has {key!r}: {shown}, {cause}", key
    )
