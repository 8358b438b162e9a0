"""Rotary embeddings that stretch a model past the length that it was first trained at.

LongRoPE has two sets of frequencies, and transformers picks one by the longest sequence of a
forward pass. Here each pass says which it wants, so that a sequence's neighbours have no say.
Dynamic RoPE changes only past the config's positions, which no row may exceed.
"""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from snugfit.models.linear import ForwardContext

_LENGTHS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_ORIGINAL = "original_max_position_embeddings"


def most_positions(config: Any) -> int | None:
    """The longest sequence that the model was made for."""
    positions = next(filter(None, (getattr(config, key, None) for key in _LENGTHS)), None)
    if positions is None or positions < 0:
        return None
    if re.search("roberta|camembert|data2vec|xmod|longformer|mpnet", config.model_type):
        return positions - (config.pad_token_id or 0) - 1  # they count on from that id
    # Model cards have people turn YaRN on, and leave the config's own length as it was.
    for rope in _ropes(config, "yarn"):
        positions = max(positions, int((rope.get("factor") or 1) * rope.get(_ORIGINAL, positions)))
    return positions


def short_positions(config: Any) -> int | None:
    """With LongRoPE, the longest sequence that takes the short frequencies."""
    return next((rope[_ORIGINAL] for rope in _ropes(config, "longrope")), None)


def is_static(config: Any) -> bool:
    """Whether the frequencies are chosen without a look at the positions."""
    return not (_ropes(config, "dynamic") or _ropes(config, "longrope"))


def switch_frequencies(stock: nn.Module, short: int, context: ForwardContext) -> None:
    """Make the rotary embeddings obey `context.long_rope`."""

    def rotate(own: Any, hidden: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not context.long_rope:
            # Only a last token, whose output no one reads, can lie past the short positions.
            return own(hidden, torch.clamp(position_ids, max=short - 1), *args, **kwargs)
        with_a_far_one = pad(position_ids, (0, 1), value=short)
        return tuple(part[:, :-1] for part in own(hidden, with_a_far_one, *args, **kwargs))

    for module in stock.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.forward = partial(rotate, module.forward)


def _ropes(config: Any, kind: str) -> list[dict[str, Any]]:
    """A config has one set of parameters, or one for each kind of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    ropes = [given, *(value for value in given.values() if isinstance(value, dict))]
    return [rope for rope in ropes if rope.get("rope_type") == kind]
