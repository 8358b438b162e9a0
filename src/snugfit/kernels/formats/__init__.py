"""Weight formats: how a matrix [out, in], or a stack of them for experts, is stored and multiplied.

A new format is one more module in this package, with a subclass of `QuantisedFormat`. It is found
by its name without being listed.
"""

import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from snugfit.kernels.ops import WORKSPACES

Shape = Sequence[int]

_FORMATS: dict[str | None, type["WeightFormat"]] = {}


class WeightFormat:
    """Unquantised weights, in the compute type: bf16, fp16 or fp32."""

    name: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if cls.name is not None:
            _FORMATS[cls.name] = cls

    def for_shape(self, shape: Shape) -> "WeightFormat":
        """This format if it can hold such a weight, and otherwise the unquantised one."""
        return self

    def group_size(self, columns: int) -> int:
        """How many numbers along a row are stored together. No shard may split them."""
        return 1

    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        """The tensors that hold a weight, by their names in its module."""
        return {"weight": shape}

    def nbytes(self, shape: Shape, dtype_bytes: int) -> int:
        return math.prod(shape) * dtype_bytes

    def unpacks(self, rows: float) -> bool:
        """Whether a matmul with this many rows of input first unpacks the whole weight."""
        return False

    def pack(self, weight: Tensor, columns: int) -> Sequence[Tensor]:
        """The stored tensors for `weight`, which may be a shard of one with `columns` columns."""
        return (weight,)

    def unpack(self, stored: Sequence[Tensor], dtype: torch.dtype, triton: bool = False) -> Tensor:
        return stored[0]

    def linear(
        self, inputs: Tensor, stored: Sequence[Tensor], bias: Tensor | None, triton: bool
    ) -> Tensor:
        return linear(inputs, stored[0], bias)


class QuantisedFormat(WeightFormat, ABC):
    """Frozen weights as codes, with one scale for each group along a row."""

    codes_per_byte: ClassVar[int]
    scale_bytes: ClassVar[int | None] = None
    """None if scales are in the compute type."""
    most_direct_rows: ClassVar[int] = 0
    """Up to this many rows of input, `direct_matmul` runs in place of unpacking."""
    torch_temporaries: ClassVar[int] = 8
    """The bytes for each weight that `dequantise` holds in passing, unless it is in Triton."""

    @abstractmethod
    def quantise(self, weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
        """Codes [rows, columns / codes per byte] and scales [rows, columns / group]."""

    @abstractmethod
    def dequantise(self, codes: Tensor, scales: Tensor, out: Tensor, triton: bool) -> None:
        """Write the weight into `out` [rows, columns]."""

    def direct_matmul(self, inputs: Tensor, codes: Tensor, scales: Tensor, triton: bool) -> Tensor:
        """`inputs @ weight.T`, read from the codes."""
        raise NotImplementedError

    def for_shape(self, shape: Shape) -> WeightFormat:
        unit = math.lcm(self.codes_per_byte, self.group_size(shape[-1]))
        return weight_format(None) if shape[-1] % unit else self

    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        *rows, columns = shape
        return {
            "weight": (*rows, columns // self.codes_per_byte),
            "scales": (*rows, columns // self.group_size(columns)),
        }

    def nbytes(self, shape: Shape, dtype_bytes: int) -> int:
        codes, scales = map(math.prod, self.stored_shapes(shape).values())
        return codes + scales * (self.scale_bytes or dtype_bytes)

    def unpacks(self, rows: float) -> bool:
        return not 0 < rows <= self.most_direct_rows

    def pack(self, weight: Tensor, columns: int) -> Sequence[Tensor]:
        stored = self.quantise(weight.contiguous().flatten(0, -2), self.group_size(columns))
        return [tensor.unflatten(0, weight.shape[:-1]) for tensor in stored]

    def unpack(self, stored: Sequence[Tensor], dtype: torch.dtype, triton: bool = False) -> Tensor:
        codes, scales = stored
        weight = codes.new_empty(
            (*codes.shape[:-1], codes.shape[-1] * self.codes_per_byte), dtype=dtype
        )
        self.dequantise(codes.flatten(0, -2), scales.flatten(0, -2), weight.flatten(0, -2), triton)
        return weight

    def linear(
        self, inputs: Tensor, stored: Sequence[Tensor], bias: Tensor | None, triton: bool
    ) -> Tensor:
        outputs = _matmul(inputs, *stored, self.name, triton, True)
        return outputs if bias is None else outputs + bias


@cache
def weight_format(name: str | None) -> Any:
    """The format with that name. None is the unquantised one."""
    for module in pkgutil.iter_modules(__path__):
        if not module.name.endswith("_triton"):
            import_module(f"{__name__}.{module.name}")
    return WeightFormat() if name is None else _FORMATS[name]()


# One opaque operator, so that neither autograd nor the compiler keeps the unpacked weight.
@torch.library.custom_op("snugfit::quantised_matmul", mutates_args=[])
def _matmul(
    inputs: Tensor, codes: Tensor, scales: Tensor, name: str, triton: bool, transposed: bool
) -> Tensor:
    stored_as = weight_format(name)
    if transposed and not stored_as.unpacks(math.prod(inputs.shape[:-1])):
        return stored_as.direct_matmul(inputs, codes, scales, triton)
    weight = stored_as.unpack((codes, scales), inputs.dtype, triton)
    return inputs @ (weight.T if transposed else weight)


@_matmul.register_fake
def _(inputs: Tensor, codes: Tensor, _: Tensor, name: str, __: bool, transposed: bool) -> Tensor:
    width = len(codes) if transposed else codes.shape[1] * weight_format(name).codes_per_byte
    return inputs.new_empty((*inputs.shape[:-1], width))


def _workspace(inputs: Tensor, codes: Tensor, _: Any, name: str, triton: bool, *__: Any) -> Any:
    stored_as = weight_format(name)
    each = inputs.element_size() + (0 if triton else stored_as.torch_temporaries)
    return [codes.numel() * stored_as.codes_per_byte * each]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ctx.format, ctx.triton, ctx.transposed = inputs
    ctx.save_for_backward(codes, scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs_grad = _matmul(grad, *ctx.saved_tensors, ctx.format, ctx.triton, not ctx.transposed)
    return inputs_grad, *[None] * 5


_matmul.register_autograd(_backward, setup_context=_save)
WORKSPACES["snugfit::quantised_matmul"] = _workspace
