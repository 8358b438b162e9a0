"""Reading weights one tensor, or one slice of a tensor, at a time."""

import zlib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM

from snugfit.errors import InputError, first_line
from snugfit.models.backbone import Backbone
from snugfit.models.source import ADAPTER_WEIGHTS, Location, ModelSource

Region = tuple[slice, ...]
SCORE_HEAD = "score.weight"

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# DeepSpeed-Chat's reward models; its early releases misspelt the backbone's name.
_OTHER_PREFIXES = ("rwtransformer.", "rwtranrsformer.")
_SCORE_HEADS = (SCORE_HEAD, "v_head.weight")


class Weights(Protocol):
    def read(self, name: str, shape: torch.Size, region: Region = ()) -> Tensor:
        """A region of the tensor that a stock checkpoint holds under `name` with this shape."""


class TensorFiles:
    """The tensors of safetensors or PyTorch files. Nothing is read until it is asked for."""

    def __init__(self, paths: list[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[Region], Tensor]] = {}
        for path in paths:
            try:
                if path.suffix == ".safetensors":
                    self._index_safetensors(path)
                else:
                    self.add(torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path)))
            except Exception as error:
                raise InputError(f"{path} cannot be read safely. {first_line(error)}") from error

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.shapes[name] = tuple(tensor.shape)
            self._readers[name] = tensor.__getitem__

    def read(self, name: str, region: Region = ()) -> Tensor:
        return self._readers[name](region)

    def _index_safetensors(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (the file is not a mapping)
                self.shapes[name] = tuple(file.get_slice(name).get_shape())
                self._readers[name] = partial(_read_safetensor, path, name)


def _read_safetensor(path: Path, name: str, region: Region) -> Tensor:
    # Opened anew each time, so that pages already read do not stay mapped.
    with safe_open(path, "pt") as file:
        return file.get_slice(name)[region] if region else file.get_tensor(name)


def weight_paths(location: Location) -> list[Path]:
    for name in _WEIGHT_FILES:
        if path := location.file(name):
            return [path]
        if index := location.read_json(f"{name}.index.json"):
            parts = {part: location.file(part) for part in set(index["weight_map"].values())}
            if missing := sorted(part for part, path in parts.items() if path is None):
                raise InputError(f"{location.name} lacks the weight file {missing[0]}.")
            return sorted(path for path in parts.values() if path)
    access = "" if Path(location.name).is_dir() else "Check your access to it. "
    raise InputError(
        f"{location.name} has no weights: neither {' nor '.join(_WEIGHT_FILES)}. {access}"
        "To run from its config alone, pass --random-weights."
    )


def adapter_path(location: Location) -> Path:
    path = location.file(ADAPTER_WEIGHTS) or location.file("adapter_model.bin")
    if path is None:
        raise InputError(f"The adapter {location.name} has no {ADAPTER_WEIGHTS}.")
    return path


def stored_score_head(location: Location) -> Tensor | None:
    files = TensorFiles(weight_paths(location))
    return next((files.read(name) for name in _SCORE_HEADS if name in files.shapes), None)


class Checkpoint:
    """A model's stored weights, whichever head it was saved with."""

    def __init__(self, source: ModelSource, backbone: Backbone, only: Collection[str] = ()) -> None:
        """`only` names the tensors that will be read, if not all will."""
        self._name, self._only = source.base.name, only
        self._prefixes = (*_OTHER_PREFIXES, f"{backbone.stock.base_model_prefix}.")
        self._files = TensorFiles(weight_paths(source.base))
        self._ends = source.saved_ends
        self._adapter = TensorFiles([adapter_path(source.location)] if self._ends else [])
        self._index(backbone)
        scores = any(name in self._files.shapes for name in _SCORE_HEADS)
        # Converting loads the whole model, and would not give a reward model a language head.
        if any(not scores or self._bare(name) != name for name in self._missing(backbone)):
            self._convert(source, backbone.dtype)
            self._index(backbone)
        if missing := self._missing(backbone):
            hint = " Is it a reward model?" if scores else ""
            raise InputError(f"{self._name} lacks the weight {missing[0]}.{hint}")

    def read(self, name: str, shape: torch.Size, region: Region = ()) -> Tensor:
        files, stored = self._files, self._stored[self._bare(name)]
        if name in self._ends:
            files, stored = self._adapter, self._ends[name]
        if files.shapes[stored] != shape:
            raise InputError(
                f"{stored} of {self._name} has the shape {list(files.shapes[stored])}, "
                f"but its config asks for {list(shape)}."
            )
        return files.read(stored, region)

    def _index(self, backbone: Backbone) -> None:
        self._stored = {self._bare(name): name for name in self._files.shapes}
        # A tied weight may have been saved under either of its names.
        names: dict[Tensor, str] = {}
        for name, tensor in backbone.stock.state_dict(keep_vars=True).items():
            first = names.setdefault(tensor, self._bare(name))
            if first not in self._stored and self._bare(name) in self._stored:
                self._stored[first] = self._stored[self._bare(name)]

    def _bare(self, name: str) -> str:
        for prefix in self._prefixes:
            name = name.removeprefix(prefix)
        return name

    def _missing(self, backbone: Backbone) -> list[str]:
        wanted = [name for name in backbone.base_tensors() if not name.endswith(".scales")]
        wanted = [name for name in wanted if name in self._only] or wanted
        return [name for name in wanted if self._bare(name) not in self._stored]

    def _convert(self, source: ModelSource, dtype: torch.dtype) -> None:
        """Some families are stored under other names, which only transformers' loader knows."""
        model, report = AutoModelForCausalLM.from_pretrained(
            source.base.name,
            revision=source.base.revision,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
        )
        made_up = set(report["missing_keys"])
        self._files.add({k: v for k, v in model.state_dict().items() if k not in made_up})


class RandomWeights:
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
