"""Codebooks, such as int8 and NF4: a code picks a level from a table, and its group scales it."""

import math
from abc import abstractmethod
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from snugfit.kernels import LARGEST_GROUP
from snugfit.kernels.formats import QuantisedFormat

_ROWS_AT_ONCE = 512  # bounds the temporaries
_NF4_TAIL = 0.9677083


class Codebook(QuantisedFormat):
    """Codes have 8 or 4 bits. Of two in a byte, the first has the low bits."""

    most_direct_rows = 256
    block = LARGEST_GROUP
    """The size of a group, where it divides a row."""
    arithmetic: ClassVar[str] = ""
    """How a kernel computes the level of an 8-bit code, if it need not look it up."""

    @staticmethod
    @abstractmethod
    def levels(device: torch.device) -> Tensor:
        """What each code stands for, in fp32."""

    def group_size(self, columns: int) -> int:
        return math.gcd(columns, self.block)

    def encode_scales(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """fp32 scales as they are stored, beside weights that are computed in `dtype`."""
        return scales.to(dtype)

    def decode_scales(self, scales: Tensor) -> Tensor:
        return scales.float()

    def nearest(self, shares: Tensor) -> Tensor:
        """The code of the level that is closest to each."""
        levels, codes = self.levels(shares.device).sort()
        places = torch.bucketize(shares, (levels[1:] + levels[:-1]) / 2, out_int32=True)
        return codes.to(torch.uint8)[places]

    def quantise(self, weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
        codes = weight.new_empty(
            len(weight), weight.shape[1] // self.codes_per_byte, dtype=torch.uint8
        )
        scales = self.encode_scales(torch.ones_like(weight[:, ::group]).float(), weight.dtype)
        highest = self.levels(weight.device).max()
        for start in range(0, len(weight), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            groups = weight[part].float().unflatten(1, (-1, group))
            scales[part] = self.encode_scales(groups.abs().amax(2) / highest, weight.dtype)
            shares = groups / self.decode_scales(scales[part, :, None])
            nearest = self.nearest(shares.nan_to_num().flatten(1))
            paired = self.codes_per_byte == 2
            codes[part] = nearest[:, ::2] | nearest[:, 1::2] << 4 if paired else nearest
        return codes, scales

    def dequantise(self, codes: Tensor, scales: Tensor, out: Tensor, triton: bool) -> None:
        levels = self.levels(codes.device)
        if triton:
            from snugfit.kernels.formats.codebook_triton import dequantise

            return dequantise(codes, scales, levels, out)
        for start in range(0, len(codes), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            some = codes[part]
            if self.codes_per_byte == 2:
                some = torch.stack((some & 15, some >> 4), 2).flatten(1)
            groups = levels[some.int()].unflatten(1, (scales.shape[1], -1))
            out[part] = (groups * self.decode_scales(scales[part, :, None])).flatten(1)


class Int8(Codebook):
    name, codes_per_byte, arithmetic = "int8", 1, "evenly spaced"

    @staticmethod
    @cache
    def levels(device: torch.device) -> Tensor:
        return torch.arange(-127, 128, device=device) / 127


class NF4(Codebook):
    """Quantiles of a normal distribution, with an exact zero (Dettmers et al. 2023)."""

    name, codes_per_byte = "nf4", 2

    @staticmethod
    @cache
    def levels(device: torch.device) -> Tensor:
        positive, negative = (
            torch.special.ndtri(torch.linspace(0.5, _NF4_TAIL, n)) for n in (9, 8)
        )
        quantiles = torch.cat((-negative[1:].flip(0), positive))
        return (quantiles / quantiles[-1]).to(device)
