"""Sharded tensors on disk through torch.distributed.checkpoint, in bounded memory and safely."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.utils.serialization import config as serialization_config

from snugfit.distributed.ranks import Ranks
from snugfit.distributed.sharding import like, local
from snugfit.engine.optim.optimizer import Entry
from snugfit.errors import InputError

_LOADED_TOGETHER = 1 << 22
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


def save_tensors(entries: Mapping[str, Entry], folder: Path, ranks: Ranks) -> None:
    blanks = {key: entry.blank for key, entry in entries.items()}
    with _plain_errors(), without_checksums():
        dcp.save(blanks, storage_writer=_Writer(folder), planner=_Planner(entries), **_team(ranks))


def without_checksums() -> AbstractContextManager[None]:
    """torch.save spends much of its time on checksums that nothing reads. Manifests have ours."""
    return serialization_config.patch("save.compute_crc32", False)  # type: ignore[attr-defined]


def load_tensors(entries: Mapping[str, Entry], folder: Path, ranks: Ranks) -> None:
    """Into the given entries, which may be sharded otherwise than the saved ones were."""
    reader = StoredTensors(folder)
    for key, (blank, _, _) in entries.items():
        if reader.entry(key).size != blank.shape:
            raise InputError(
                f"{key} is {list(reader.entry(key).size)} in {folder}, and {list(blank.shape)} "
                "in the model. Has the model changed since?"
            )
    # Small tensors load together. Sizes are the whole ones, so every rank makes the same calls.
    batch: dict[str, Entry] = {}
    held = 0
    for key, entry in entries.items():
        if batch and held + entry.blank.numel() > _LOADED_TOGETHER:
            _load(batch, reader, ranks)
            batch, held = {}, 0
        batch[key], held = entry, held + entry.blank.numel()
    _load(batch, reader, ranks)


def _load(entries: Mapping[str, Entry], reader: "StoredTensors", ranks: Ranks) -> None:
    parts = {k: torch.empty(local(v.blank).shape, dtype=v.blank.dtype) for k, v in entries.items()}
    with _plain_errors():
        targets = {key: like(entries[key].blank, part) for key, part in parts.items()}
        dcp.load(targets, storage_reader=reader, **_team(ranks))
    for key, part in parts.items():
        entries[key].write(part)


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
            cause = InputError("A checkpoint cannot be read safely: it holds more than tensors.")
        raise cause from None


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        super().__init__()
        self._entries, self._written = entries, torch.empty(0)

    def resolve_data(self, write_item: Any) -> Tensor:
        # The stock writer takes one tensor at a time, but holds on to all until its file is closed.
        self._written.untyped_storage().resize_(0)
        self._written = self._entries[write_item.index.fqn].read()
        return self._written


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)

    def storage_meta(self) -> None:
        """The stock one pickles this machine's path."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # how torch.save reports a failed write
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


class StoredTensors(dcp.FileSystemReader):
    """A checkpoint's reader. The stock one unpickles the index without restriction."""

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

    def read(self, key: str) -> Tensor:
        """One whole tensor, in a single process."""
        tensor = torch.empty(self.entry(key).size, dtype=self.entry(key).properties.dtype)
        with _plain_errors():
            dcp.load({key: tensor}, storage_reader=self, no_dist=True)
        return tensor


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint's index")
        return super().find_class(module, name)
