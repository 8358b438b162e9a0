"""The formats that checkpoints come in, held with the same codes and scales as in their files.

Each row of codes has its own row of scales, so that a weight shards on either dimension.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from snugfit.kernels.formats.codebook import Codebook

_E8M0_BIAS = 127
_MANTISSA_BITS = 23
# As bitsandbytes has them. Computing them again gives other last bits.
_NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _signed(sizes: Sequence[float]) -> Tensor:
    """The levels of a code whose highest bit is the sign."""
    positive = torch.tensor(sizes)
    return torch.cat((positive, -positive))


def exponents(powers: Tensor) -> Tensor:
    """fp32 powers of two in E8M0, which is their biased exponent."""
    return (powers.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8)


def decode_e8m0(scales: Tensor) -> Tensor:
    # The least, 2⁻¹²⁷, is subnormal in fp32.
    return (scales.int() << _MANTISSA_BITS).clamp(min=1 << 22).view(torch.float32)


class MXFP4(Codebook):
    """E2M1 numbers, of which 32 share a power of two (OCP Microscaling Formats 1.0)."""

    name, codes_per_byte, scale_bytes = "mxfp4", 2, 1

    @staticmethod
    @cache
    def levels(device: torch.device) -> Tensor:
        return _signed([0, 0.5, 1, 1.5, 2, 3, 4, 6]).to(device)

    def group_size(self, columns: int) -> int:
        return 32

    def encode_scales(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return (scales.log2().ceil() + _E8M0_BIAS).clamp(0, 254).to(torch.uint8)

    def decode_scales(self, scales: Tensor) -> Tensor:
        return decode_e8m0(scales)


class _Blocked(Codebook):
    """Has fp32 scales, and its block size in its name, as in "fp8-128"."""

    scale_bytes = 4

    def __init__(self, block: int) -> None:
        self.name, self.block = f"{self.name}-{block}", block

    def encode_scales(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return scales

    def _by_group(self, scales: Tensor, columns: int) -> Tensor:
        """Where a row is not whole blocks, groups are smaller, and repeat their block's scale."""
        return scales.float().repeat_interleave(self.block // self.group_size(columns), -1)


class FP8(_Blocked):
    """E4M3 numbers with a scale for each rectangular block, as DeepSeek-V3 has them."""

    name, codes_per_byte, arithmetic = "fp8", 1, "e4m3"

    @staticmethod
    @cache
    def levels(device: torch.device) -> Tensor:
        codes = torch.arange(256, dtype=torch.uint8)
        return codes.view(torch.float8_e4m3fn).float().nan_to_num().to(device)

    def nearest(self, shares: Tensor) -> Tensor:
        return shares.to(torch.float8_e4m3fn).view(torch.uint8)

    def from_blocks(self, weight: Tensor, scales: Tensor, height: int) -> tuple[Tensor, Tensor]:
        """Codes and scales, from a file's E4M3 `weight` and its scale for each block."""
        rows, columns = weight.shape[-2:]
        by_group = self._by_group(scales, columns)[..., : columns // self.group_size(columns)]
        by_row = by_group.repeat_interleave(height, -2)[..., :rows, :]
        return weight.view(torch.uint8), by_row.contiguous()


class _Bitsandbytes(_Blocked):
    codes_per_byte = 2

    def from_flat(
        self, packed: Tensor, absmax: Tensor, shape: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Codes and scales, from a file's. Its blocks run on from one row into the next, and it has
        the first of two codes in the high bits."""
        *rows, columns = shape
        codes = packed.flatten().view(torch.uint8)[: math.prod(shape) // 2].view(*rows, -1)
        groups = math.prod(shape) // self.group_size(columns)
        return codes >> 4 | codes << 4, self._by_group(absmax, columns)[:groups].view(*rows, -1)


class BitsandbytesNF4(_Bitsandbytes):
    name = "bnb-nf4"

    @staticmethod
    @cache
    def levels(device: torch.device) -> Tensor:
        return torch.tensor(_NF4_LEVELS, device=device)


class BitsandbytesFP4(_Bitsandbytes):
    name = "bnb-fp4"

    @staticmethod
    @cache
    def levels(device: torch.device) -> Tensor:
        return (_signed([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12).to(device)
