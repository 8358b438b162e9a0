"""LoRA adapters: new ones, and those in PEFT's format."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from snugfit.config import LORA_TARGETS
from snugfit.errors import InputError
from snugfit.models.adapter_parts import MERGE_FIRST, read_parts, rows_part
from snugfit.models.backbone import Backbone
from snugfit.models.expert_adapters import Factors, factor_names, read_stack, with_joined_ranks
from snugfit.models.experts import ExpertLinear
from snugfit.models.layers import lora_target
from snugfit.models.linear import Adaptable
from snugfit.models.multimodal import TOWER, Nesting
from snugfit.models.replacements import ROWS, Part, Replacement
from snugfit.models.source import (
    ADAPTER_CONFIG,
    PEFT_PREFIX,
    SAVED_END,
    Location,
    ModelSource,
    adapter_files,
)
from snugfit.models.weights import SCORE_HEAD, TensorFiles, Weights, adapter_path, named_generator

# PEFT's settings. An adapter that sets any other is refused.
_IMPLEMENTED = {
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "target_parameters",
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("peft_type", "task_type", "base_model_name_or_path", "revision"),
}
_IDLE = {
    # Notes, and dropout, which is always off.
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout"),
    # PEFT reads these only along with a setting that is checked.
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config"),
    *("astra_config", "lora_ga_config"),
}
_CHOICES: dict[str, tuple[object, ...]] = {
    # The others take something out of the base's weights, or freeze half of the adapter.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
    # Any bias that was trained is among the tensors, and is refused there.
    "bias": ("none", "all", "lora_only"),
}

_Layer = tuple[str, Adaptable, Tensor, Tensor]
"""A layer with its two matrices. They come one layer at a time, so the host never holds all."""


@dataclass(frozen=True)
class Adapter:
    """PEFT's settings for an adapter, and the folder that it starts from if it is not new."""

    settings: dict[str, Any]
    location: Location | None = None
    parts: tuple[Part, ...] = ()
    """What it has besides LoRA's matrices."""
    unused: tuple[str, ...] = ()
    """Modules whose stored weights its role has no use for."""
    saves_ends: bool = False
    """Whether its file also has its base's embedding and head."""
    base: dict[str, Any] | None = None
    """The record of its base's identity, for an export."""
    nesting: Nesting = field(default_factory=Nesting)
    """Its file and its settings have the names of the whole model, which may be multimodal."""
    targets: tuple[str, ...] = LORA_TARGETS
    """The kinds of layer that it adapts: those of `--lora-targets`, and "vision"."""

    @classmethod
    def new(
        cls, source: ModelSource, rank: int, alpha: float, targets: tuple[str, ...]
    ) -> "Adapter":
        base = {"base_model_name_or_path": source.base.name, "revision": source.base.revision}
        alpha = int(alpha) if alpha == int(alpha) else alpha
        return cls({"peft_type": "LORA", **base, "r": rank, "lora_alpha": alpha}, targets=targets)

    @classmethod
    def stored(cls, source: ModelSource, *, language_head: bool = True) -> "Adapter":
        location = source.location
        settings = location.read_json(ADAPTER_CONFIG) or {}
        check_settings(settings, location.name)
        adapter = cls(
            settings, location, saves_ends=bool(source.saved_ends), nesting=source.nesting
        )
        shapes = adapter.tensors().shapes
        names = [name for name in shapes if ".lora_" in name]
        found = {lora_target(name.removeprefix(PEFT_PREFIX)) for name in names}
        targets = tuple(target for target in (*LORA_TARGETS, TOWER) if target in found)
        adapter = replace(adapter, settings=with_joined_ranks(settings, names), targets=targets)
        if not (settings.get("modules_to_save") or settings.get("trainable_token_indices")):
            return adapter
        skeleton = Backbone(source.config, torch.float32)
        modules = {key.removeprefix(PEFT_PREFIX).rpartition(".")[0] for key in shapes}
        parts = read_parts(settings, modules, skeleton, location.name, source.nesting)
        head = skeleton.end_names[1]
        # A tied head's weights are stored twice.
        unused = (head,) if not language_head or any(p.modules[1:] for p in parts) else ()
        if not language_head:
            parts = [replace(p, modules=p.modules[:1]) for p in parts if p.modules != (head,)]
        return replace(adapter, parts=tuple(parts), unused=unused)

    def with_tokens(self, ids: Sequence[int], skeleton: Backbone, base: Weights | None) -> Self:
        """Trains these tokens' rows too. Without `base`, a checkpoint has to give their values."""
        parts, ends = list(self.parts), skeleton.end_names
        for modules in [ends] if skeleton.is_tied else [ends[:1], ends[1:]]:
            old = next((part for part in parts if set(part.modules) & set(modules)), None)
            if old is not None and (old.ids is None or old.modules != modules):
                continue
            had = old.ids if old and old.ids else ()
            if not (new := [token for token in ids if token not in had]):
                continue
            name = f"{modules[0]}.weight"
            shape = skeleton.stock.get_parameter(name).shape
            rows = torch.zeros(len(new), shape[1])
            if base is not None:
                rows = torch.cat([base.read(name, shape, (slice(t, t + 1),)) for t in new]).float()
            parts = [part for part in parts if part is not old]
            parts.append(rows_part(skeleton, modules, [*had, *new], rows))
        return replace(self, parts=tuple(parts))

    @property
    def replaced_weights(self) -> int:
        return sum(math.prod(shape) for part in self.parts for shape in part.shapes.values())

    @property
    def rank(self) -> int:
        """The highest rank of any layer."""
        return max([self.settings.get("r", 8), *(self.settings.get("rank_pattern") or {}).values()])

    def files(self) -> list[Path]:
        """The file of its weights, if it is a stored one."""
        return [adapter_path(self.location)] if self.location else []

    def tensors(self) -> TensorFiles:
        return adapter_files(self.files(), self.nesting)

    def attach(self, backbone: Backbone, name: str, seed: int, device: torch.device) -> None:
        def placed(tensor: Tensor) -> Tensor:
            return tensor.to(device, backbone.dtype, copy=True)

        layers = self._read(backbone) if self.location else self._draw(backbone, seed)
        for layer, linear, lora_A, lora_B in layers:
            scale = self.scale(layer, lora_A.shape[-2])
            linear.add_adapter(name, placed(lora_A), placed(lora_B), scale)
        for part in self.parts:
            weights = {key: nn.Parameter(placed(value), False) for key, value in self._values(part)}
            for module in part.modules:
                stock = backbone.stock.get_submodule(module)
                backbone.replace(module, name, Replacement(stock, part, weights))

    def scale(self, layer: str, rank: int) -> float:
        layer = self.nesting.outer(layer)
        parameters = tuple(f".{name}" for name in self.settings.get("target_parameters") or ())
        if f".{layer}.weight".endswith(parameters):  # patterns then go by the parameter's name
            layer += ".weight"
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        matches = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
        alpha = next(matches, self.settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def score_head(self) -> Tensor | None:
        files, name = self.tensors(), PEFT_PREFIX + SCORE_HEAD
        return files.read(name) if name in files.shapes else None

    def _draw(self, backbone: Backbone, seed: int) -> Iterator[_Layer]:
        for layer, linear in backbone.linears(with_tower=True):
            if lora_target(layer) in self.targets:
                stack, bound = linear.weight.shape[:-2], linear.in_features**-0.5
                lora_A = torch.empty(*stack, self.rank, linear.in_features)
                lora_A.uniform_(-bound, bound, generator=named_generator(seed, layer))
                yield layer, linear, lora_A, torch.zeros(*stack, linear.out_features, self.rank)

    def _values(self, part: Part) -> Iterator[tuple[str, Tensor]]:
        new = [] if part.new_rows is None else [part.new_rows]
        for key, (rows, *rest) in part.shapes.items():
            shape = (rows - sum(map(len, new)), *rest)
            stored = [self._tensor(part.stored_name(key), shape)] if shape[0] else []
            values = torch.cat([*stored, *new])
            yield key, values if part.ids is None else values / part.gains

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        assert self.location is not None
        files = self.tensors()
        if (found := files.shapes.get(PEFT_PREFIX + name)) != shape:
            has = "lacks it" if found is None else f"has {list(found)}"
            raise InputError(
                f"Its settings and its base call for {name} of the shape {list(shape)}, but the "
                f"adapter {self.location.name} {has}."
            )
        return files.read(PEFT_PREFIX + name)

    def _read(self, backbone: Backbone) -> Iterator[_Layer]:
        assert self.location is not None
        files = self.tensors()
        known = [SCORE_HEAD, *(part.stored_name(k) for part in self.parts for k in part.shapes)]
        known += [f"{module}.{key}" for module in self.unused for key in (ROWS, "weight", "bias")]
        unused = set(files.shapes) - {PEFT_PREFIX + name for name in known}
        if self.saves_ends:
            unused = {name for name in unused if not SAVED_END.fullmatch(name)}
        for layer, linear in backbone.adaptable():
            if factors := _read_factors(files, layer, linear):
                lora_A, lora_B, names = factors
                unused.difference_update(names)
                sizes = lora_B.shape[-2], lora_A.shape[-1]
                if sizes != (linear.out_features, linear.in_features):
                    raise InputError(f"{layer} of {self.location.name} does not fit its base.")
                yield layer, linear, lora_A, lora_B
        if unused:
            raise InputError(
                f"The adapter {self.location.name} holds {min(unused)}, which is neither LoRA on "
                "the blocks' matrices, nor among its modules_to_save or trainable tokens. "
                f"{MERGE_FIRST}"
            )


def _read_factors(files: TensorFiles, layer: str, linear: Adaptable) -> Factors | None:
    if isinstance(linear, ExpertLinear):
        return read_stack(files, layer, linear)
    first, second = names = factor_names(layer)
    is_stored = first in files.shapes and second in files.shapes
    return Factors(files.read(first), files.read(second), names) if is_stored else None


def check_settings(settings: Mapping[str, Any], adapter: str) -> None:
    if settings.get("peft_type") != "LORA":
        raise InputError(f"{adapter} is a {settings.get('peft_type')} adapter, not LoRA.")
    for name, value in settings.items():
        is_off = value is None or value is False or value == []
        if not (is_off or name in _IMPLEMENTED | _IDLE or value in _CHOICES.get(name, ())):
            raise InputError(
                f"The adapter {adapter} sets {name} to {json.dumps(value)}, which is not "
                f"implemented. {MERGE_FIRST}"
            )
