"""Sharded tensors on disk through torch.distributed.checkpoint, in bounded memory and safely."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.utils.serialization import config as serialization_config

from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError

_FILE_ELEMENTS = 1 << 26
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32", "int8", "uint8"},
}


def save_tensors(tensors: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> None:
    with _plain_errors(), without_checksums():
        dcp.save(dict(tensors), storage_writer=_Writer(folder), **_team(ranks))


def without_checksums() -> AbstractContextManager[None]:
    """torch.save spends much of its time on checksums that nothing reads. Manifests have ours."""
    return serialization_config.patch("save.compute_crc32", False)  # type: ignore[attr-defined]


def load_tensors(tensors: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> None:
    """Into the given tensors, which may be sharded otherwise than the saved ones were."""
    reader = _Reader(folder)
    for key, tensor in tensors.items():
        if reader.entry(key).size != tensor.shape:
            raise InputError(
                f"{key} is {list(reader.entry(key).size)} in {folder}, and {list(tensor.shape)} "
                "in the model. Has the model changed since?"
            )
    with _plain_errors():
        dcp.load(dict(tensors), storage_reader=reader, **_team(ranks))


class StoredTensors:
    """Reads whole tensors one at a time, in a single process."""

    def __init__(self, folder: Path) -> None:
        self._reader = _Reader(folder)

    def __contains__(self, key: str) -> bool:
        return key in self._reader.read_metadata().state_dict_metadata

    def read(self, key: str) -> Tensor:
        stored = self._reader.entry(key)
        tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
        with _plain_errors():
            dcp.load({key: tensor}, storage_reader=self._reader, no_dist=True)
        return tensor


def _team(ranks: Ranks) -> dict[str, Any]:
    return {"process_group": ranks.control, "no_dist": ranks.control is None}


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise what went wrong, such as a full disk, and not the library's wrapper around it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*single process")
            yield
    except CheckpointException as wrapper:
        cause, _ = next(iter(wrapper.failures.values()))
        if isinstance(cause, pickle.UnpicklingError):
            raise InputError(
                "A checkpoint cannot be read safely: it holds more than tensors."
            ) from None
        raise cause from None


class _Writer(dcp.FileSystemWriter):
    """Many files a rank, since the stock writer keeps all of a file's tensors on the host."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)

    def storage_meta(self) -> None:
        """The stock one pickles this machine's path."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        files: list[list[Any]] = []
        size = _FILE_ELEMENTS
        for item in plan.items:
            if size >= _FILE_ELEMENTS:
                files.append([])
                size = 0
            files[-1].append(item)
            size += item.tensor_data.chunk.sizes.numel()
        results = []
        for number, items in enumerate(files):
            prefix = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number}_")
            part = replace(plan, items=items, storage_data=prefix)
            try:
                results += super().write_data(part, planner).wait()
            except RuntimeError as error:  # how torch.save reports a failed write
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(results)
        return done


class _Reader(dcp.FileSystemReader):
    """The stock reader unpickles the index without restriction."""

    _metadata: dcp.Metadata | None = None

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        if self._metadata is None:
            with Path(self.path, ".metadata").open("rb") as file:
                try:
                    self._metadata = _IndexUnpickler(file).load()
                except pickle.UnpicklingError as error:
                    raise InputError(f"{self.path} cannot be read safely: {error}.") from error
        return self._metadata

    def entry(self, key: str) -> Any:
        entries = self.read_metadata().state_dict_metadata
        if key not in entries:
            raise InputError(f"{self.path} lacks {key}. Has the model changed since?")
        return entries[key]


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint's index")
        return super().find_class(module, name)
