"""The README that goes with an exported model."""

from pathlib import Path

import yaml

from snugfit.options import flatten
from snugfit.run.casting import Casting

_LOCAL_SETTINGS = ("format_version", "output", "ranks", "memory_limit", "pin")


def model_card(casting: Casting, whole: bool) -> str:
    base = casting.sources["policy"].model.base.name
    header = {"library_name": "transformers" if whole else "peft", "tags": ["snugfit"]}
    if not Path(base).is_dir():  # the hub accepts only its own names here
        header["base_model"] = base
    settings = {
        name: value
        for name, value in flatten(casting.config).items()
        if name not in _LOCAL_SETTINGS and value not in (None, [])
    }
    kind = "A model" if whole else "A LoRA adapter"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"# {Path(base).name}, after {casting.config.method}\n\n"
        f"{kind} trained from `{base}` with snugfit, with these settings:\n\n"
        f"```yaml\n{yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)}```\n"
    )
