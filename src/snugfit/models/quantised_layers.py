"""Which layers of a quantised checkpoint can be held with the codes that its files have."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from transformers.quantizers.quantizers_utils import should_convert_module

from snugfit.models.conversions import NameMapping
from snugfit.models.multimodal import Multimodal, causal_lm
from snugfit.models.quantised_files import StoredFormat


def quantised_layers(
    config: Any, whole: Multimodal | None, stored: StoredFormat, names: Collection[str] | None
) -> list[str]:
    """By the `names` of its tensors if those are known, and else by what its config says."""
    with torch.device("meta"):
        text = causal_lm(copy.deepcopy(config))
    mapping = NameMapping(whole.skeleton if whole else text)
    own = {whole.nesting.outer(name) if whole else name: name for name in text.state_dict()}
    weights = _by_names(mapping, stored, names) if names else _by_config(mapping, stored)
    return sorted(own[name].removesuffix(".weight") for name in weights if name in own)


def _by_config(mapping: NameMapping, stored: StoredFormat) -> set[str]:
    # It may name modules as the files do, or as the model does.
    renamed = [
        mapping.target(f"{name}.weight")[0].removesuffix(".weight") for name in stored.skipped
    ]
    return {
        name
        for name, weight in mapping.tensors.items()
        if weight.ndim in stored.ranks
        and should_convert_module(name.rpartition(".")[0], stored.skipped + renamed)
    }


def _by_names(mapping: NameMapping, stored: StoredFormat, names: Collection[str]) -> set[str]:
    """A fused weight is held as codes only if all of its parts are stored so."""
    marked = stored.marked(names)
    plain = (name for name in names if name not in marked and not name.endswith(stored.endings))
    quantised = {made for name in marked for made in mapping.row_targets(name, stored.either_way)}
    return quantised - {mapping.target(name)[0] for name in plain}
