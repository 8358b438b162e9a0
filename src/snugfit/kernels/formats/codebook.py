"""int8 and NF4: a code picks one of a table's levels, and the largest of its group scales it."""

from abc import abstractmethod
from functools import cache

import torch
from torch import Tensor

from snugfit.kernels import group_size
from snugfit.kernels.formats import QuantisedFormat

_ROWS_AT_ONCE = 512  # bounds the temporaries
_NF4_TAIL = 0.9677083


class Codebook(QuantisedFormat):
    @staticmethod
    @abstractmethod
    def levels(device: torch.device) -> Tensor:
        """What each code stands for, ascending from -1 to 1."""

    def group_size(self, columns: int) -> int:
        return group_size(columns)

    def quantise(self, weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
        rows, columns = weight.shape
        levels, paired = self.levels(weight.device), self.codes_per_byte == 2
        midpoints = (levels[1:] + levels[:-1]) / 2
        codes = weight.new_empty(rows, columns // self.codes_per_byte, dtype=torch.uint8)
        scales = weight.new_empty(rows, columns // group)
        for start in range(0, rows, _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            groups = weight[part].float().unflatten(1, (-1, group))
            scales[part] = largest = groups.abs().amax(2)
            shares = (groups / largest[..., None]).nan_to_num().flatten(1)
            nearest = torch.bucketize(shares, midpoints, out_int32=True)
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
            out[part] = (groups * scales[part, :, None]).flatten(1)


class Int8(Codebook):
    name, codes_per_byte = "int8", 1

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
