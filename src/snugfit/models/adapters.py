"""LoRA adapters: new ones, and those in PEFT's format."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugfit.errors import InputError
from snugfit.models.backbone import Backbone
from snugfit.models.projection import Projection
from snugfit.models.source import ADAPTER_CONFIG, Location, ModelSource
from snugfit.models.weights import SCORE_HEAD, TensorFiles, adapter_path, named_generator

PEFT_PREFIX = "base_model.model."

_Layer = tuple[str, Projection, Tensor, Tensor]
"""A layer with its two matrices. They come one layer at a time, so the host never holds all."""

# Settings under which an adapter computes something other than plain LoRA.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
)


@dataclass(frozen=True)
class Adapter:
    """PEFT's settings for an adapter, and the folder that it starts from if it is not new."""

    settings: dict[str, Any]
    location: Location | None = None

    @classmethod
    def new(cls, source: ModelSource, rank: int, alpha: float) -> "Adapter":
        base = source.base
        return cls(
            {
                "peft_type": "LORA",
                "base_model_name_or_path": base.name,
                "revision": base.revision,
                "r": rank,
                "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            }
        )

    @classmethod
    def stored(cls, location: Location) -> "Adapter":
        settings = location.read_json(ADAPTER_CONFIG) or {}
        if settings.get("peft_type") != "LORA":
            raise InputError(f"{location.name} is a {settings.get('peft_type')} adapter, not LoRA.")
        for variant in _VARIANTS:
            if settings.get(variant):
                raise InputError(f"{location.name} sets {variant}; only plain LoRA is supported.")
        return cls(settings, location)

    @property
    def rank(self) -> int:
        """The highest rank of any layer."""
        return max([self.settings.get("r", 8), *(self.settings.get("rank_pattern") or {}).values()])

    def files(self) -> list[Path]:
        """Its weights and its config, if it is a stored one."""
        if self.location is None:
            return []
        return [adapter_path(self.location), *filter(None, [self.location.file(ADAPTER_CONFIG)])]

    def attach(self, backbone: Backbone, name: str, seed: int, device: torch.device) -> None:
        layers = self._read(backbone) if self.location else self._draw(backbone, seed)
        for layer, projection, *matrices in layers:
            down, up = (m.to(device, backbone.dtype, copy=True) for m in matrices)
            projection.add_adapter(name, down, up, self.scale(layer, len(down)))

    def scale(self, layer: str, rank: int) -> float:
        alpha = self.settings.get("lora_alpha", 8)
        for pattern, value in (self.settings.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                alpha = value
                break
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def score_head(self) -> Tensor | None:
        if self.location is None:
            return None
        files, name = TensorFiles(self.files()[:1]), PEFT_PREFIX + SCORE_HEAD
        return files.read(name) if name in files.shapes else None

    def _draw(self, backbone: Backbone, seed: int) -> Iterator[_Layer]:
        for layer, projection in backbone.projections():
            bound = projection.in_features**-0.5
            down = torch.empty(self.rank, projection.in_features)
            down.uniform_(-bound, bound, generator=named_generator(seed, layer))
            yield layer, projection, down, torch.zeros(projection.out_features, self.rank)

    def _read(self, backbone: Backbone) -> Iterator[_Layer]:
        assert self.location is not None
        files = TensorFiles(self.files()[:1])
        unused = set(files.shapes) - {PEFT_PREFIX + SCORE_HEAD}
        for layer, projection in backbone.projections():
            names = [f"{PEFT_PREFIX}{layer}.lora_{side}.weight" for side in "AB"]
            if unused.issuperset(names):
                unused.difference_update(names)
                down, up = files.read(names[0]), files.read(names[1])
                if (len(up), down.shape[1]) != (projection.out_features, projection.in_features):
                    raise InputError(f"{layer} of {self.location.name} does not fit its base.")
                yield layer, projection, down, up
        if unused:
            raise InputError(
                f"The adapter {self.location.name} holds {min(unused)}, but only LoRA on the "
                "blocks' linear layers is supported. Merge it into its base model first."
            )
