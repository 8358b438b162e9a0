"""Unpacking a `Codebook`'s weights: into memory in one pass, or a tile into registers."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.formats import weight_format

BLOCK = tl.constexpr(2048)
_INTERLEAVE = "0x5140", "0x7362"
"""Selectors that join the low and high bytes of four levels into two pairs."""
_E4M3_TO_FP32 = tl.constexpr(2.0**120)
"""Makes up for the difference of their exponents' biases."""


@triton.jit
def _decode_scales(scales):
    if scales.dtype == tl.uint8:  # a power of two, as its biased exponent
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _dequantise(codes, scales, levels, weights, size, PAIRED: tl.constexpr, GROUP: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    place = start + tl.arange(0, BLOCK)
    inside = place < size
    code = tl.load(codes + place, mask=inside, other=0).to(tl.int32)
    scale = _decode_scales(tl.load(scales + place // GROUP, inside, 0)).to(tl.float32)
    if PAIRED:
        pairs = tl.interleave(
            tl.load(levels + (code & 15)) * scale, tl.load(levels + (code >> 4)) * scale
        )
        target = 2 * start + tl.arange(0, 2 * BLOCK)
        tl.store(weights + target, pairs.to(weights.dtype.element_ty), mask=target < 2 * size)
    else:
        value = tl.load(levels + code) * scale
        tl.store(weights + place, value.to(weights.dtype.element_ty), mask=inside)


def dequantise(codes: Tensor, scales: Tensor, levels: Tensor, out: Tensor) -> None:
    size, paired = codes.numel(), out.shape[1] > codes.shape[1]
    group = codes.shape[1] // scales.shape[1]
    _dequantise[(triton.cdiv(size, BLOCK.value),)](codes, scales, levels, out, size, paired, group)


class Coding(NamedTuple):
    per_byte: int = 1
    group: int = 1
    arithmetic: str = ""
    lookup: str = ""
    """PTX that finds the levels of 4-bit codes. Without it, they are loaded from memory."""


def coding_of(
    name: str | None, stored: Sequence[Tensor], inputs: Tensor
) -> tuple[Tensor | None, Coding]:
    """A format's levels, and what `load_codes` must know of it."""
    if name is None:
        return None, Coding()
    codebook, group = weight_format(name), inputs.shape[1] // stored[1].shape[-1]
    in_registers = (
        codebook.codes_per_byte == inputs.element_size() == 2 and not triton.knobs.runtime.interpret
    )
    lookup = lookup_ptx(name, inputs.dtype) if in_registers else ""
    coding = Coding(codebook.codes_per_byte, group, codebook.arithmetic, lookup)
    return codebook.levels(inputs.device), coding


@cache
def lookup_ptx(name: str, dtype: torch.dtype) -> str:
    """From four bytes of codes in $4 to their four pairs of 16-bit levels in $0 to $3.

    `prmt` picks four of eight bytes by the nibbles of a selector, which makes it a table of eight.
    So each byte of a level is looked up in both halves of the codebook by a code's low three bits,
    and the fourth bit picks between the two. That is 21 instructions for eight weights.
    """
    levels = weight_format(name).levels(torch.device("cpu")).to(dtype)
    by_byte = levels.view(torch.uint8).view(16, 2).T.contiguous().view(torch.uint32).tolist()
    lines = [
        ".reg .b32 place, half, first, second, byte0, byte1",
        "and.b32 place, $4, 0x77777777",
        "shr.b32 half, $4, 1",
        "lop3.b32 half, half, 0x44444444, 0x32103210, 0xea",  # (a & b) | c
    ]
    for pair in (0, 2):
        lines += ["shr.b32 place, place, 16", "shr.b32 half, half, 16"] if pair else []
        for byte, words in enumerate(by_byte):
            lines += [
                f"prmt.b32 first, {words[0]:#x}, {words[1]:#x}, place",
                f"prmt.b32 second, {words[2]:#x}, {words[3]:#x}, place",
                f"prmt.b32 byte{byte}, first, second, half",
            ]
        lines += [f"prmt.b32 ${pair + i}, byte0, byte1, {s}" for i, s in enumerate(_INTERLEAVE)]
    return "{" + "".join(f"{line};\n" for line in lines) + "}"


@triton.jit
def _levels(codes, levels, dtype: tl.constexpr, CODING: tl.constexpr):
    if CODING.lookup != "":
        pairs = tl.inline_asm_elementwise(
            CODING.lookup, "=r,=r,=r,=r,r", [codes], tl.int32, True, 4
        )
        halves = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        return halves.to(dtype, bitcast=True)
    elif CODING.per_byte == 2:
        return tl.load(levels + tl.interleave(codes & 15, codes >> 4))
    elif CODING.arithmetic == "evenly spaced":
        # As the low bits of 2²³, since converting an integer runs at a quarter of the rate.
        shifted = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        return (shifted - (2.0**23 + 127)) * (1 / 127)
    elif CODING.arithmetic == "e4m3":
        # By its bits, since cards before sm_89 have no such type.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x78000000
        return bits.to(tl.float32, bitcast=True) * _E4M3_TO_FP32
    else:
        return tl.load(levels + codes)


@triton.jit
def _load_rows(matrix, line, inside, place, COLUMNS: tl.constexpr):
    return tl.load(
        matrix + line[:, None] * COLUMNS + place[None, :], inside & (place < COLUMNS)[None, :], 0
    )


@triton.jit
def load_codes(
    layer,
    levels,
    expert,
    line,
    step,
    dtype: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    CODING: tl.constexpr,
):
    """The weights [lines, SPAN] at one step along the rows of a layer's matrix."""
    BYTES: tl.constexpr = SPAN // CODING.per_byte
    ROW_BYTES: tl.constexpr = DEPTH // CODING.per_byte
    ROW_GROUPS: tl.constexpr = DEPTH // CODING.group
    SHARED: tl.constexpr = min(SPAN, CODING.group & -CODING.group)  # divides both
    COUNT: tl.constexpr = SPAN // SHARED
    corner, inside = tl.cast(expert, tl.int64) * layer.width, (line < layer.width)[:, None]

    place = step * BYTES + tl.arange(0, BYTES)
    codes = _load_rows(layer.weight + corner * ROW_BYTES, line, inside, place, ROW_BYTES)
    group = (step * COUNT + tl.arange(0, COUNT)) // (CODING.group // SHARED)
    scales = _load_rows(layer.scales + corner * ROW_GROUPS, line, inside, group, ROW_GROUPS)

    values = _levels(codes, levels, dtype, CODING)
    scales = _decode_scales(scales).to(values.dtype)[:, :, None]
    return values * tl.broadcast_to(scales, line.shape[0], COUNT, SHARED).reshape(values.shape)
