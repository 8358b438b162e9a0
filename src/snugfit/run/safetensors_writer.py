"""Writing safetensors a tensor at a time. The library's writer wants them all in memory."""

import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from snugfit.run.files import flush

FILE_BYTES = 5 * 10**9
_TYPE_NAMES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.bool: "BOOL",
}


def write_safetensors(
    path: Path, templates: Mapping[str, Tensor], read: Callable[[str], Tensor], *, split: bool
) -> None:
    """`templates` give each tensor's shape and type, and `read` is asked for each in their order.

    With `split`, a large model goes into numbered files with an index, as on the hub.
    """
    files: list[list[str]] = [[]]
    size = 0
    for name, template in templates.items():
        if split and files[-1] and size + template.nbytes > FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(name)
        size += template.nbytes

    places: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        target = path
        if len(files) > 1:
            target = path.with_stem(f"{path.stem}-{number:05d}-of-{len(files):05d}")
        _write_file(target, {name: templates[name] for name in names}, read)
        places |= dict.fromkeys(names, target.name)
    if len(files) > 1:
        total = sum(template.nbytes for template in templates.values())
        index = {"metadata": {"total_size": total}, "weight_map": places}
        path.with_name(f"{path.name}.index.json").write_text(json.dumps(index, indent=2))


def _write_file(path: Path, templates: Mapping[str, Tensor], read: Callable[[str], Tensor]) -> None:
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
            tensor = read(name).to("cpu", template.dtype, copy=True).contiguous()
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
    flush(path)
