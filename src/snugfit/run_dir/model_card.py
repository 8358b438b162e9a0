"""The README that goes with an exported model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

CARD = "README.md"
_LOCAL = ("format_version", "output", "track", "ranks", "memory_limit", "pin")
_SIGNATURE = "with snugfit, with these settings:"


def is_our_card(path: Path) -> bool:
    text = path.read_bytes() if path.is_file() else b""
    return _SIGNATURE.encode() in text and text.endswith(b"```\n")


def model_card(base: str, options: Mapping[str, Any], account: Sequence[str], whole: bool) -> str:
    """`options` are the public ones, and `account` has a line for each file of the data."""
    rows = "".join(f"- {line}\n" for line in account)
    header = {"library_name": "transformers" if whole else "peft", "tags": ["snugfit"]}
    if Path(base).is_dir():
        base = Path(base).name  # a card gets shared, and the full path may name its user
    else:  # the hub accepts only its own names here
        header["base_model"] = base
    settings = {k: v for k, v in options.items() if k not in _LOCAL and v not in (None, [])}
    kind = "A model" if whole else "A LoRA adapter"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"# {Path(base).name}, after {options['method']}\n\n"
        f"{kind} trained from `{base}` {_SIGNATURE}\n\n"
        f"```yaml\n{yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)}```\n"
        + (f"\n## Data\n\n{rows}" if rows else "")
    )
