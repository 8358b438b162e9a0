"""The general path: a model that runs as transformers wrote it, one sequence a pass.

Nothing is assumed of its layers. A config carries its path as it carries any other choice of
attention, so every skeleton that is built from it agrees.
"""

import copy
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
)

_MARK = "general:"


def on_general_path(config: Any, attention: str) -> Any:
    """A copy that takes this path. `attention` is "eager", or "" for the family's default."""
    marked = copy.deepcopy(config)
    marked._attn_implementation = _MARK + attention
    return marked


def is_general(config: Any) -> bool:
    return str(config._attn_implementation).startswith(_MARK)


def stock_attention(config: Any) -> str | None:
    """What transformers is asked for."""
    return config._attn_implementation.removeprefix(_MARK) or None


def is_encoder(config: Any) -> bool:
    """Whether its tokens see those after them, so that it can only score a whole text."""
    kind = type(config)
    if kind not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or config.is_encoder_decoder:
        return False
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return kind in MODEL_FOR_MASKED_LM_MAPPING and not (
        is_decoder and kind in MODEL_FOR_CAUSAL_LM_MAPPING
    )
