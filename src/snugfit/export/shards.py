"""Writing safetensors files, a tensor at a time."""

import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from snugfit.models.tensor_files import STORED_TYPES
from snugfit.run_dir.files import flush

Read = Callable[[str], Tensor]
"""Gives a tensor, whole, by its name."""

SHARD_BYTES = 5 * 10**9
_TYPE_NAMES = {dtype: name for name, dtype in STORED_TYPES.items()}


def write_shards(folder: Path, templates: dict[str, Tensor], read: Read) -> None:
    split = split_state_dict_into_shards_factory(
        templates,
        get_storage_size=lambda template: template.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_safetensors(folder / file, {name: templates[name] for name in names}, read)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / "model.safetensors.index.json", index)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2))


def write_safetensors(path: Path, templates: Mapping[str, Tensor], read: Read) -> None:
    """One file, a tensor at a time. `save_file` would hold all of it, which no plan counts."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, template in templates.items():
        start, end = end, end + template.nbytes
        kind, shape = _TYPE_NAMES[template.dtype], list(template.shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, template in templates.items():
            tensor = read(name).detach()
            if tensor.shape != template.shape:
                raise ValueError(f"{name} is {list(tensor.shape)}, not {list(template.shape)}")
            tensor = torch.empty(template.shape, dtype=template.dtype).copy_(tensor)
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
            del tensor
    flush(path)
