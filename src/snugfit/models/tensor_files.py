"""The tensors of safetensors and PyTorch files, read one at a time."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from zipfile import is_zipfile

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from snugfit.errors import InputError, first_line

Region = tuple[slice, ...]

STORED_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"F8_E8M0": torch.float8_e8m0fnu, "C64": torch.complex64, "BOOL": torch.bool},
}
"""By their names in a safetensors file."""


class TensorFiles:
    """Tensors by name, or by what `rename` makes of it. Nothing is read until it is asked for."""

    def __init__(self, paths: Iterable[Path], rename: Callable[[str], str] = str) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._rename = rename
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
            self._note(name, tensor.shape, tensor.dtype, tensor.detach)

    def read(self, name: str, region: Region = ()) -> Tensor:
        return self._readers[name]()[region]

    def _note(
        self, name: str, shape: Iterable[int], dtype: torch.dtype, reader: Callable[[], Tensor]
    ) -> None:
        name = self._rename(name)
        self.shapes[name], self.dtypes[name], self._readers[name] = tuple(shape), dtype, reader

    def _index_safetensors(self, path: Path) -> None:
        # The library checks the file. To read with it would parse the header again for each of
        # thousands of experts, or else keep every page that was read mapped.
        with safe_open(path, "pt") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in checked.keys():  # noqa: SIM118 (the file is not a mapping)
                shape, dtype = header[name]["shape"], STORED_TYPES[header[name]["dtype"]]
                start, end = (file.tell() + offset for offset in header[name]["data_offsets"])
                self._note(name, shape, dtype, partial(_mapped, path, start, end, shape, dtype))


def _mapped(path: Path, start: int, end: int, shape: list[int], dtype: torch.dtype) -> Tensor:
    if start == end:
        return torch.empty(shape, dtype=dtype)
    stored = np.memmap(path, np.uint8, "c", start, end - start)
    return torch.from_numpy(stored).view(dtype).view(shape)
