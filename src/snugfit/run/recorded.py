"""A run's options as they are written down, and how a later start differs from them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from snugfit.config import Config, ResourceOptions
from snugfit.options import flatten, sections_of
from snugfit.values import user_path

# The data is compared by its content.
_FREE_TO_CHANGE = {
    *(field.name for field in fields(ResourceOptions)),
    *("output", "steps", "epochs", "save_every", "eval_every", "log_samples", "reward_timeout"),
    *("data", "eval_data", "pretrain_data", "track", "format_version"),
}
_SECRET = re.compile(r"(.*_)?(api_?key|secret|password|(hf|hub|api|auth|access)_token)|token")


def recorded_options(config: Config) -> dict[str, Any]:
    """Less any credential among the options of a user's own method."""
    return {name: value for name, value in flatten(config).items() if not _SECRET.fullmatch(name)}


def differences(stored: Mapping[str, Any], stored_in: Path, config: Config) -> Iterator[str]:
    """`stored_in` is the directory that the stored paths are relative to."""
    # An option that is newer than the run had its default then.
    before = _defaults(config) | dict(stored)
    for name, now in recorded_options(config).items():
        then = before.get(name)
        if name in _FREE_TO_CHANGE or then == now:
            continue
        if located(then, stored_in) != located(now, Path()):
            yield f"{name}: {then!r} then, {now!r} now"


def located(value: Any, directory: Path) -> Any:
    """A PATH or PATH:NAME made absolute, if it exists from `directory`. Other values stay."""
    if isinstance(value, list):
        return [located(item, directory) for item in value]
    if not isinstance(value, str) or not value:
        return value
    for file in filter(None, (value, value.rpartition(":")[0])):
        try:
            return f"{(directory / user_path(file)).resolve(True)}{value[len(file) :]}"
        except (OSError, ValueError, RuntimeError):
            continue
    return value


def _defaults(config: Config) -> dict[str, Any]:
    algorithm = type(config.algorithm)
    declared = {f.name: f.default for kind in sections_of(algorithm).values() for f in fields(kind)}
    defaults = declared | dict(algorithm.defaults)
    return {name: list(v) if isinstance(v, tuple) else v for name, v in defaults.items()}
