"""A run's options as they are recorded, compared with a later start's, and safely published."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from snugfit.config import Config, ResourceOptions
from snugfit.config.load import (
    built_in_options,
    digested,
    flatten,
    has_digest,
    own_text_options,
    sections_of,
    takes_free_text,
)
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.config.values import as_assignments, read_assignments, user_path

# The data is compared by its content.
_FREE_TO_CHANGE = {
    *(field.name for field in fields(ResourceOptions)),
    *("output", "steps", "epochs", "save_every", "eval_every", "log_samples", "reward_timeout"),
    "tool_timeout",
    *("data", "eval_data", "pretrain_data", "track", "format_version"),
    *("keep_checkpoints", "keep_best", "patience", "expected_response_tokens"),
    *("eval_samples", "eval_temperature", "pass_reward"),
}
_MODEL_OPTIONS = ("model", "revision", "tokenizer", "reward_model", "reward_model_revision")
# Such an option is not recorded at all, so it may be renewed in the middle of a run.
_SECRET = re.compile(r"(.*_)?(api_?key|secret|password|(hf|hub|api|auth|access)_token)|token")
_PLACES = {
    *("method", "model", "tokenizer", "chat_template", "reward", "reward_model"),
    *(name for kind in METHOD_OPTIONS.values() for name in kind.model_options),
    *("data", "eval_data", "pretrain_data", "loss_type", "output"),
    *("tools", "environment", "reply"),
}
_WORDS = {"revision", "reward_model_revision", "columns", "stop_token", "pin", "memory_limit"}
_WORDS |= {"keep_best"}
_LEVELS = ("low", "medium", "high")
"""Of a template's variables, as in reasoning_effort=low."""
_ON_THE_HUB = re.compile(r"\w[\w.-]*/[\w.-]+(:\w+=[^/]*)?")


def model_options(config: Config) -> list[str]:
    """The options that name a model."""
    return [*_MODEL_OPTIONS, *config.algorithm.model_options]


def recorded_options(config: Config) -> dict[str, Any]:
    """With the free text of a user's own method as digests."""
    return _concealed(flatten(config), config)


def differences(
    stored: Mapping[str, Any], stored_in: Path, config: Config, excused: Collection[str] = ()
) -> Iterator[str]:
    """`stored_in` is the directory that the stored paths are relative to."""
    # An option that is newer than the run had its default then, or was off.
    algorithm = type(config.algorithm)
    declared = {f.name: f.default for kind in sections_of(algorithm).values() for f in fields(kind)}
    defaults = declared | dict(algorithm.defaults) | {"importance_cap": 0.0}
    defaults = {name: list(v) if isinstance(v, tuple) else v for name, v in defaults.items()}
    before = _concealed(defaults | dict(stored), config)
    for name, now in recorded_options(config).items():
        then = before.get(name)
        if name in _FREE_TO_CHANGE or name in excused or then == now:
            continue
        if has_digest(then) or has_digest(now):
            yield f"{name}: another text now"
        elif located(then, stored_in) != located(now, Path()):
            yield f"{name}: {then!r} then, {now!r} now"


def located(value: Any, directory: Path) -> Any:
    """A PATH or PATH:NAME made absolute, if it exists from `directory`. Other values stay."""
    if isinstance(value, list):
        return [located(item, directory) for item in value]
    if not isinstance(value, str):
        return value
    for file in filter(None, (value, value.rpartition(":")[0])):
        with suppress(OSError, ValueError, RuntimeError):
            return f"{(directory / user_path(file)).resolve(True)}{value[len(file) :]}"
    return value


def _concealed(options: Mapping[str, Any], config: Config) -> dict[str, Any]:
    own = own_text_options(type(config.algorithm))
    kept = {name: value for name, value in options.items() if not _SECRET.fullmatch(name)}
    return {name: digested(value, name) if name in own else value for name, value in kept.items()}


def published_options(options: Mapping[str, Any], started_in: Path = Path()) -> dict[str, Any]:
    """Text that is not known to be harmless becomes a digest, and a path its last part."""
    return {k: _safe(k, v, started_in) for k, v in options.items() if not _SECRET.fullmatch(k)}


def short_name(place: str, started_in: Path = Path()) -> str:
    """A hub name as it is, and a path without the folders, which may name its user."""
    is_on_the_hub = _ON_THE_HUB.fullmatch(place) and not (started_in / place.split("/")[0]).is_dir()
    return place if is_on_the_hub else Path(place).name or place


def _safe(name: str, value: Any, started_in: Path) -> Any:
    if isinstance(value, list):
        return [_safe(name, item, started_in) for item in value]
    if not isinstance(value, str):
        return digested(value, name)
    if name == "chat_template_kwargs":
        variables = read_assignments([value], name).items()
        shown = {key: text if text in _LEVELS else digested(text, key) for key, text in variables}
        return " ".join(as_assignments(shown, name))
    if name in _PLACES:
        is_jinja = "{{" in value or "{%" in value
        return digested(value, name) if is_jinja else short_name(value, started_in)
    declared = built_in_options().get(name)
    is_choice = declared is not None and not takes_free_text(declared)
    return value if name in _WORDS or is_choice else digested(value, name)
