"""A run's options as the model card, the report and trackers show them: only what is safe."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugfit.config.load import built_in_options, digested, takes_free_text
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.config.values import as_assignments, read_assignments
from snugfit.run.recorded import is_credential

_PLACES = {
    *("method", "model", "tokenizer", "chat_template", "reward", "reward_model"),
    *(name for kind in METHOD_OPTIONS.values() for name in kind.model_options),
    *("data", "eval_data", "pretrain_data", "loss_type", "output"),
}
_WORDS = {"revision", "reward_model_revision", "columns", "stop_token", "pin", "memory_limit"}
_LEVELS = ("low", "medium", "high")
"""Of a template's variables, as in reasoning_effort=low."""
_ON_THE_HUB = re.compile(r"\w[\w.-]*/[\w.-]+(:\w+=[^/]*)?")


def published_options(options: Mapping[str, Any], started_in: Path = Path()) -> dict[str, Any]:
    """Text that is not known to be harmless becomes a digest, and a path its last part."""
    return {k: _safe(k, value, started_in) for k, value in options.items() if not is_credential(k)}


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
