"""Reading weights one tensor, or one slice of a tensor, at a time."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from snugfit.errors import InputError
from snugfit.models.backbone import Backbone
from snugfit.models.conversions import Conversion, NameMapping, swapped
from snugfit.models.quantised_files import QuantisedFiles
from snugfit.models.source import (
    ADAPTER_WEIGHTS,
    WEIGHT_FILES,
    Location,
    ModelSource,
    adapter_files,
)
from snugfit.models.tensor_files import Region, TensorFiles

SCORE_HEAD = "score.weight"

# DeepSpeed-Chat's reward models; its early releases misspelt the backbone's name.
_OTHER_PREFIX = re.compile(r"^rwtranr?sformer\.")
_SCORE_HEADS = (SCORE_HEAD, "v_head.weight")
_COMPARED_ROWS = 1024


class Weights(ABC):
    """Where a model's weights come from."""

    stored_format: str | None = None
    """The weight format whose codes it has, if any."""

    @abstractmethod
    def read(self, name: str, shape: torch.Size, region: Region = ()) -> Tensor:
        """A region of the tensor that a stock checkpoint holds under `name` with this shape."""

    def read_codes(
        self, name: str, shape: torch.Size, regions: Sequence[Region], transposed: bool
    ) -> list[Tensor]:
        """Regions of a weight's codes and scales in the `stored_format`.

        `shape` is [.., out, in], which is the stock weight's unless that is `transposed`.
        """
        raise NotImplementedError


def weight_paths(location: Location) -> list[Path]:
    for name in WEIGHT_FILES:
        if path := location.file(name):
            return [path]
        if files := location.weight_map(name):
            parts = {part: location.file(part) for part in set(files.values())}
            if missing := sorted(part for part, path in parts.items() if path is None):
                raise InputError(f"{location.name} lacks the weight file {missing[0]}.")
            return sorted(path for path in parts.values() if path)
    access = "" if Path(location.name).is_dir() else "Check your access to it. "
    raise InputError(
        f"{location.name} has no weights: neither {' nor '.join(WEIGHT_FILES)}. {access}"
        "To run from its config alone, pass --random-weights."
    )


def has_weights(location: Location) -> bool:
    try:
        return bool(weight_paths(location))
    except InputError:
        return False


def adapter_path(location: Location) -> Path:
    path = location.file(ADAPTER_WEIGHTS) or location.file("adapter_model.bin")
    if path is None:
        raise InputError(f"The adapter {location.name} has no {ADAPTER_WEIGHTS}.")
    return path


def stored_score_head(location: Location) -> Tensor | None:
    files = TensorFiles(weight_paths(location))
    return next((files.read(name) for name in _SCORE_HEADS if name in files.shapes), None)


class Checkpoint(Weights):
    """A model's stored weights by a backbone's names, whichever head they were saved with."""

    def __init__(
        self,
        source: ModelSource,
        backbone: Backbone,
        only: Collection[str] = (),
        files: TensorFiles | None = None,
    ) -> None:
        """`only` names the tensors that will be read, if not all will."""
        self._source, self.nesting = source, source.nesting
        files = files or TensorFiles(weight_paths(source.base), partial(_OTHER_PREFIX.sub, ""))
        self.files: TensorFiles | QuantisedFiles = files
        if source.stored is not None:
            self.stored_format = source.stored.name
            has_conv1d = any(name.endswith(".weight") for name in backbone.stored_transposed)
            self.files = QuantisedFiles(files, source.stored, backbone.dtype, has_conv1d)
        with_ends = [adapter_path(source.location)] if source.saved_ends else []
        self._adapter = adapter_files(with_ends, self.nesting)
        self._mapping = NameMapping(_whole_model(source, backbone))
        self._head = self.nesting.outer(backbone.end_names[1])
        firsts: dict[Tensor, str] = {}
        tensors = backbone.stock.state_dict(keep_vars=True)
        names = {self.nesting.outer(name): tensor for name, tensor in tensors.items()}
        self.tied = {k: firsts[v] for k, v in names.items() if firsts.setdefault(v, k) != k}
        """The first name of a tensor, by each of its others. These are the whole model's names."""
        try:
            found = [*self._mapping.conversions(self.files.shapes, names)]
        except ValueError as error:
            raise InputError(f"In {source.base.name}, {error}.") from error
        self.conversions = {name: conversion for conversion in found for name in conversion.shapes}
        # A tied weight may have been saved under any of its names.
        self._saved_as = {self.tied.get(name, name): name for name in reversed(self.conversions)}
        wanted = [name for name in backbone.base_tensors() if not name.endswith(".scales")]
        for name in [name for name in wanted if name in only] or wanted:
            if self.nesting.outer(name) not in self._saved_as:
                scores = any(head in self.files.shapes for head in _SCORE_HEADS)
                hint = " Is it a reward model?" if scores else ""
                name = self.nesting.outer(name)
                raise InputError(f"{source.base.name} lacks the weight {name}.{hint}")

    @classmethod
    def blank(cls, source: ModelSource, backbone: Backbone) -> "Checkpoint":
        """With the names and shapes that transformers would save, for a model without files."""
        tensors = {
            source.nesting.outer(name): (v.mT if name in backbone.stored_transposed else v)
            for name, v in backbone.base_tensors().items()
        }
        blanks = {name: tensor.detach().to("meta") for name, tensor in tensors.items()}
        files = TensorFiles([])
        files.add(revert_weight_conversion(_whole_model(source, backbone), blanks))
        return cls(source, backbone, files=files)

    @property
    def others(self) -> list[str]:
        """The stored tensors that the backbone lacks, such as other towers'. Heads are left out."""
        used = {stored for each in set(self.conversions.values()) for stored in each.stored}
        unused = (name for name in self.files.shapes if name not in used)
        return [
            name
            for name in unused
            if name not in _SCORE_HEADS
            and not self._mapping.target(name)[0].startswith(f"{self._head}.")
        ]

    def read(self, name: str, shape: torch.Size, region: Region = ()) -> Tensor:
        if stored := self._source.saved_ends.get(name):
            self._check_shape(stored, self._adapter.shapes[stored], shape)
            return self._adapter.read(stored, region)
        name = self._saved_as[self.nesting.outer(name)]
        conversion = self.conversions[name]
        self._check_shape(name, conversion.shapes[name], shape)
        region += (slice(None),) * (len(shape) - len(region))
        return conversion.read(name, region, self._read_stored)

    def read_codes(
        self, name: str, shape: torch.Size, regions: Sequence[Region], transposed: bool
    ) -> list[Tensor]:
        files = self.files
        assert isinstance(files, QuantisedFiles)
        name = self.nesting.outer(name)
        conversion = self.conversions[name]
        self._check_shape(name, conversion.shapes[name], swapped(shape) if transposed else shape)
        if type(conversion) is Conversion:
            codes = files.codes(conversion.stored[0], transposed != conversion.transposed)
            return [tensor[region] for tensor, region in zip(codes, regions, strict=True)]

        # Each row of codes has its own scales, so both are fused as the weights would be.
        def read(index: int, stored: str, region: Region) -> Tensor:
            return files.codes(stored, transposed)[index][region]

        return [conversion.read(name, r, partial(read, index)) for index, r in enumerate(regions)]

    def check_tied(self) -> None:
        """Refuse files with two values for a tied weight. transformers would untie them."""
        for other, first in self.tied.items():
            if {other, first} <= self.conversions.keys() and not self._are_equal(other, first):
                raise InputError(
                    f"{self._source.base.name} sets tie_word_embeddings, but its {other} differs "
                    f"from its {first}. Set that to false in its config.json."
                )

    def _are_equal(self, *names: str) -> bool:
        shape, other = (self.conversions[name].shapes[name] for name in names)
        for start in range(0, shape[0], _COMPARED_ROWS) if shape == other else ():
            region = (slice(start, start + _COMPARED_ROWS), *[slice(None)] * (len(shape) - 1))
            rows = (self.conversions[n].read(n, region, self._read_stored).float() for n in names)
            if not torch.equal(*rows):
                return False
        return shape == other

    def _read_stored(self, stored: str, region: Region) -> Tensor:
        tensor = self.files.read(stored, region)
        if self._source.stored and tensor.element_size() == 1 and tensor.dtype != torch.bool:
            raise InputError(
                f"{stored} of {self._source.base.name} is {tensor.dtype}, and has no scales "
                f"that are known ({stored}{self._source.stored.marker})."
            )
        if tensor.element_size() == 1 and tensor.dtype.is_signed:  # codes, without their scales
            raise InputError(
                f"{stored} of {self._source.base.name} is {tensor.dtype}, but its config.json has "
                "no quantization_config. Use the model that it was made from."
            )
        return tensor

    def _check_shape(self, name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
        if found != shape:
            raise InputError(
                f"{name} of {self._source.base.name} has the shape {list(found)}, "
                f"but its config asks for {list(shape)}."
            )


def _whole_model(source: ModelSource, backbone: Backbone) -> Any:
    return source.multimodal.skeleton if source.multimodal else backbone.stock


class RandomWeights(Weights):
    """The same weights for a seed on any number of ranks, and no file read."""

    def __init__(self, config: Any, backbone: Backbone, seed: int, device: torch.device) -> None:
        self._deviation = getattr(config, "initializer_range", None) or 0.02
        self._built = {k: v.clone() for k, v in backbone.base_tensors().items() if not v.is_meta}
        self._seed, self._device, self._dtype = seed, device, backbone.dtype

    def read(self, name: str, shape: torch.Size, region: Region = ()) -> Tensor:
        if name in self._built:
            return self._built[name][region]
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        generator = named_generator(self._seed, name, self._device)
        return tensor.normal_(std=self._deviation, generator=generator)[region]


def named_generator(seed: int, name: str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
