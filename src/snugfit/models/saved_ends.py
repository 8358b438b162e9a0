"""The base's embedding and head, where an adapter's file has them in place of the base's own.

PEFT saves them with an adapter whose base was given more tokens before training.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from snugfit.errors import InputError, first_line

PEFT_PREFIX = "base_model.model."
UNDER_ROWS, UNDER_COPY = ".token_adapter.base_layer", ".original_module"
"""Where PEFT keeps a module once it has wrapped it."""

_EMBEDDINGS, _HEADS = ("embed_tokens", "wte", "embed_in"), ("lm_head", "embed_out")
_END = re.compile(
    rf"{PEFT_PREFIX}((?:.*\.)?({'|'.join(_EMBEDDINGS + _HEADS)}))"
    rf"({UNDER_ROWS}|{UNDER_COPY}|\.modules_to_save|)\.(weight|bias)"
)


def is_end(stored_name: str) -> bool:
    return bool(_END.fullmatch(stored_name))


def find_saved_ends(
    path: Path, settings: Mapping[str, Any], config: Any
) -> tuple[dict[str, str], int]:
    """Their names in the file by their names in the base, and the size of their vocabulary."""
    try:
        with safe_open(path, "pt") as file:
            names = filter(is_end, file.keys())
            sizes = {name: file.get_slice(name).get_shape()[0] for name in names}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read safely. {first_line(error)}") from error
    copied = {name.rpartition(".")[2] for name in settings.get("modules_to_save") or ()}
    is_tied = getattr(config, "tie_word_embeddings", False)
    ends: dict[str, str] = {}
    for found in filter(None, map(_END.fullmatch, sizes)):
        module, kind, wrapper, parameter = found.groups()
        if is_tied and kind in _HEADS and parameter == "weight":
            continue
        if wrapper in (UNDER_ROWS, UNDER_COPY):
            ends[f"{module}.{parameter}"] = found[0]
        elif kind not in copied or sizes[found[0]] != config.vocab_size:
            ends.setdefault(f"{module}.{parameter}", found[0])
    return ends, max((sizes[name] for name in ends.values()), default=config.vocab_size)
