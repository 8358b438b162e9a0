"""Checkpoints that are stored quantised: what their config says, and how their files hold a weight.

MXFP4          NAME_blocks [experts, out, in / 32, 16]   NAME_scales [experts, out, in / 32]
FP8            NAME [out, in]                            NAME_scale_inv, one for each block
bitsandbytes   NAME [out * in / 2, 1]                    NAME.absmax, NAME.quant_state.*
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from snugfit.errors import InputError, first_line
from snugfit.kernels.formats import weight_format
from snugfit.models.conversions import swapped
from snugfit.models.tensor_files import Region, TensorFiles

Codes = tuple[Tensor, Tensor]
"""A weight's codes and scales, as its weight format holds them."""

_BNB_BLOCK = 64
_FP8_BLOCK = (128, 128)


class StoredFormat(ABC):
    """One way of storing weights, with the settings of one checkpoint."""

    marker: ClassVar[str]
    """A weight is quantised if a tensor has its name with this ending."""
    endings: ClassVar[tuple[str, ...]]
    """Of all the tensors that only describe another."""
    ranks: ClassVar[tuple[int, ...]] = (2, 3)
    """What it usually holds: matrices, stacks of experts, or both."""
    either_way: ClassVar[bool] = False
    """Whether its codes lie as the weight did, and can be transposed. Others are [out, in]."""
    always_transposed: ClassVar[bool] = False
    name: str
    """Of the weight format that holds the same codes in memory."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        keys = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
        self.skipped: list[str] = [name for key in keys for name in settings.get(key) or ()]
        """Patterns for the modules that are not quantised."""

    def marked(self, names: Iterable[str]) -> set[str]:
        """The quantised weights of files whose tensors have these names."""
        return {name.removesuffix(self.marker) for name in names if name.endswith(self.marker)}

    @abstractmethod
    def shape(self, files: TensorFiles, name: str) -> tuple[int, ...]:
        """Of the weight that the codes stand for."""

    @abstractmethod
    def codes(self, files: TensorFiles, name: str, swap: bool) -> Codes:
        """With `swap`, which needs `either_way`, those of the transpose."""


class _MXFP4(StoredFormat):
    marker, endings, ranks = "_blocks", ("_blocks", "_scales"), (3,)
    name, always_transposed = "mxfp4", True  # only gpt-oss has it, whose stacks are [in, out]

    def shape(self, files: TensorFiles, name: str) -> tuple[int, ...]:
        *rows, blocks, block_bytes = files.shapes[f"{name}_blocks"]
        return (*rows, blocks * block_bytes * 2)

    def codes(self, files: TensorFiles, name: str, swap: bool) -> Codes:
        blocks, scales = files.read(f"{name}_blocks"), files.read(f"{name}_scales")
        if scales.shape != blocks.shape[:-1] or scales.dtype != torch.uint8:
            raise ValueError("its scales are not one byte for each block")
        return blocks.flatten(-2), scales


class _FP8(StoredFormat):
    """Activations stay in the compute type, so any scales for them are left aside."""

    marker, endings = "_scale_inv", ("_scale_inv", "activation_scale", ".input_scale")
    either_way = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._block = tuple(settings.get("weight_block_size") or _FP8_BLOCK)
        self.name = f"fp8-{self._block[1]}"

    def shape(self, files: TensorFiles, name: str) -> tuple[int, ...]:
        if files.dtypes[name] != torch.float8_e4m3fn:
            raise ValueError(f"it is {files.dtypes[name]}, not E4M3")
        return files.shapes[name]

    def codes(self, files: TensorFiles, name: str, swap: bool) -> Codes:
        weight, scales = files.read(name), files.read(name + self.marker)
        *experts, rows, columns = weight.shape
        height, width = self._block
        grid = (*experts, -(-rows // height), -(-columns // width))
        scales = torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
        if scales.numel() == weight[..., 0, 0].numel():  # one for a whole matrix
            scales = scales.reshape(*experts, 1, 1).expand(grid)
        if scales.shape != grid:
            raise ValueError(f"its scales are {list(scales.shape)}, not {list(grid)}")
        if swap and height != width:
            raise ValueError("it is stored transposed, in blocks that are not square")
        weight, scales = (weight.mT, scales.mT) if swap else (weight, scales)
        return weight_format(self.name).from_blocks(weight, scales, height)


class _Bitsandbytes(StoredFormat):
    marker, ranks = ".absmax", (2,)
    endings = (
        *(".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"),
        *(".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"),
    )

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._kind = settings.get("bnb_4bit_quant_type", "fp4")
        self.name = f"bnb-{self._kind}-{_BNB_BLOCK}"

    def shape(self, files: TensorFiles, name: str) -> tuple[int, ...]:
        state = self._state(files, name)
        if state["blocksize"] % _BNB_BLOCK or state["shape"][-1] % 2:
            raise ValueError(f"it is {state['shape']} in blocks of {state['blocksize']}")
        return tuple(state["shape"])

    def codes(self, files: TensorFiles, name: str, swap: bool) -> Codes:
        state, absmax = self._state(files, name), files.read(f"{name}.absmax")
        if block := state.get("nested_blocksize"):  # the scales are quantised in their turn
            levels = files.read(f"{name}.nested_quant_map")[absmax.int()]
            scales = files.read(f"{name}.nested_absmax").repeat_interleave(block)
            absmax = levels * scales[: len(levels)] + state["nested_offset"]
        absmax = absmax.repeat_interleave(state["blocksize"] // _BNB_BLOCK)
        return weight_format(self.name).from_flat(files.read(name), absmax, state["shape"])

    def _state(self, files: TensorFiles, name: str) -> dict[str, Any]:
        stored = files.read(f"{name}.quant_state.bitsandbytes__{self._kind}")
        return json.loads(stored.numpy().tobytes())


def stored_format(settings: Mapping[str, Any], model: str) -> StoredFormat:
    """The format that a config's `quantization_config` names."""
    method = settings.get("quant_method", "bitsandbytes")
    match method:
        case "mxfp4":
            return _MXFP4(settings)
        case "fp8" if not _is_block(block := settings.get("weight_block_size") or _FP8_BLOCK):
            method = f"fp8 with blocks of {block}"
        case "fp8" if settings.get("expert_dtype", "fp8") == "fp8":
            return _FP8(settings)
        case "fp8":
            method = f"fp8 with experts in {settings['expert_dtype']}"
        case "bitsandbytes" if settings.get("load_in_4bit") or settings.get("_load_in_4bit"):
            return _Bitsandbytes(settings)
        case "bitsandbytes":
            method = "bitsandbytes' 8 bits"
    raise InputError(
        f"{model} is stored in {method}, which is not implemented. Use the model that it was made "
        "from, with --quantize nf4 or int8 for a small base, or a copy in MXFP4, block-scaled FP8 "
        "or bitsandbytes' 4 bits."
    )


def _is_block(sizes: Any) -> bool:
    is_pair = isinstance(sizes, list | tuple) and len(sizes) == 2
    return is_pair and all(isinstance(size, int) and size > 0 for size in sizes)


class QuantisedFiles:
    """The tensors that an unquantised checkpoint would have. Quantised ones read as `dtype`."""

    def __init__(
        self, files: TensorFiles, stored: StoredFormat, dtype: torch.dtype, transposed: bool
    ) -> None:
        """`transposed` says whether the model's linear layers hold [in, out], as GPT-2's do."""
        transposed = stored.always_transposed or (transposed and not stored.either_way)
        self._files, self._stored, self._transposed = files, stored, transposed
        self.quantised = stored.marked(files.shapes)
        plain = [name for name in files.shapes if not name.endswith(stored.endings)]
        self.shapes = {name: files.shapes[name] for name in plain}
        self.dtypes = {name: files.dtypes[name] for name in plain}
        for name in sorted(self.quantised):
            shape = self._checked(stored.shape, name)
            self.shapes[name] = swapped(shape) if transposed else shape
            self.dtypes[name] = dtype

    def read(self, name: str, region: Region = ()) -> Tensor:
        if name not in self.quantised:
            return self._files.read(name, region)
        region += (slice(None),) * (len(self.shapes[name]) - len(region))
        *rows, columns = swapped(region) if self._transposed else region
        stored = [tensor[tuple(rows)] for tensor in self.codes(name, self._transposed)]
        weight = weight_format(self._stored.name).unpack(stored, self.dtypes[name])[..., columns]
        return weight.mT if self._transposed else weight

    def codes(self, name: str, transposed: bool) -> Codes:
        """Of the stock weight, or of its transpose."""
        swap = transposed != self._transposed
        if name not in self.quantised or (swap and not self._stored.either_way):
            raise InputError(
                f"The config says that {name} is in {self._stored.name}, but the files hold it "
                "otherwise. List its module among those that the config leaves unquantised."
            )
        return self._checked(self._stored.codes, name, swap)

    def _checked(self, read: Callable[..., Any], name: str, *arguments: Any) -> Any:
        try:
            return read(self._files, name, *arguments)
        except (KeyError, ValueError, RuntimeError) as error:
            cause = f"there is no {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"{name} cannot be read as {self._stored.name}: {cause}.") from error
