"""Unpacking a `Codebook`'s weights: into memory in one pass, or a tile into registers."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.common_triton import load_matrix
from snugfit.kernels.formats import weight_format

_HAS_PTX = not triton.knobs.runtime.interpret
BLOCK = tl.constexpr(2048)
_PERMUTE = tl.constexpr("prmt.b32 $0, $1, $2, $3;")
"""Picks four of the eight bytes of two words, by the low four nibbles of a selector."""
_AND_OR = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0xea;")
_SCALE_BF16 = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")
_SCALE_FP16 = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")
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
    group: int = 0
    """0 for unquantised weights."""
    method: str = ""
    """How a code's level is found: by "permutes", by `Codebook.arithmetic`, or else by a load."""


def coding_of(name: str | None, stored: Sequence[Tensor], inputs: Tensor) -> tuple[Tensor, Coding]:
    """A format's table of levels, and what `load_codes` must know of it."""
    if name is None:
        return stored[0], Coding()
    codebook, depth = weight_format(name), inputs.shape[1]
    coding = Coding(codebook.codes_per_byte, depth // stored[1].shape[-1], codebook.arithmetic)
    if _HAS_PTX and coding.per_byte == inputs.element_size() == 2 and depth % 8 == 0:
        return _level_bytes(name, inputs.dtype, inputs.device), coding._replace(method="permutes")
    return codebook.levels(inputs.device), coding


@cache
def _level_bytes(name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Eight words: the low bytes of 16 levels of 16 bits, and then their high bytes.

    Each of four threads has a copy. One that they share would be moved to a register at each use.
    """
    levels = weight_format(name).levels(device).to(dtype)
    return levels.view(torch.uint8).view(16, 2).T.flatten().view(torch.int32).repeat(4)


@triton.jit
def _ptx(instruction: tl.constexpr, first, second, third):
    """One instruction on three words."""
    operands = [first, second, third]
    return tl.inline_asm_elementwise(instruction, "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def _look_up(table, place, half):
    """Four of the 16 bytes at `table`. Each has a nibble of `place` and one of `half`."""
    first = _ptx(_PERMUTE, tl.load(table), tl.load(table + 1), place)
    second = _ptx(_PERMUTE, tl.load(table + 2), tl.load(table + 3), place)
    return _ptx(_PERMUTE, first, second, half)


@triton.jit
def _permuted_weights(words, scales, table):
    """From words of eight 4-bit codes, in under four instructions a weight and with no load.

    Of 16 neighbouring weights, a tensor core wants each of four threads to hold two pairs:

        thread   0 0 1 1 2 2 3 3 | 0 0 1 1 2 2 3 3

    So a thread takes one byte from each of two words, and its four codes then serve as a selector.
    """
    first, second = words.reshape(words.shape[0], words.shape[1] // 2, 2).split()
    thread = tl.arange(0, 4)[None, None, :]
    codes = _ptx(_PERMUTE, first[:, :, None], second[:, :, None], thread * 0x11 + 0x40)
    place, half = codes & 0x7777, _ptx(_AND_OR, codes >> 1, 0x4444, 0x3210)
    table += 8 * thread
    low, high = _look_up(table, place, half), _look_up(table + 4, place, half)
    pairs = tl.join(_ptx(_PERMUTE, low, high, 0x5140), _ptx(_PERMUTE, low, high, 0x7362))
    pairs = pairs.permute(0, 1, 3, 2).reshape(words.shape[0], words.shape[1] * 4)

    # Scaled as pairs, since the compiler would swap each pair's halves before and after.
    twice = scales.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
    if scales.dtype == tl.bfloat16:
        pairs = _ptx(_SCALE_BF16, pairs, _spread(twice, pairs.shape[1]), 0)
    else:
        pairs = _ptx(_SCALE_FP16, pairs, _spread(twice, pairs.shape[1]), 0)
    halves = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.to(scales.dtype, bitcast=True)


@triton.jit
def _spread(scales, COLUMNS: tl.constexpr):
    """Each of [lines, groups] repeated, to make [lines, COLUMNS]."""
    LINES: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    return scales[:, :, None].broadcast_to(LINES, GROUPS, COLUMNS // GROUPS).reshape(LINES, COLUMNS)


@triton.jit
def _levels(codes, table, CODING: tl.constexpr):
    """The codes' levels, less a factor that is cheaper to apply to their scales."""
    if CODING.method == "evenly spaced":
        # As the low bits of 2²³, since converting an integer is several times slower.
        shifted = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        return shifted - (2.0**23 + 127), 1 / 127
    elif CODING.method == "e4m3":
        # Moved into an fp32's bits, since cards before sm_89 have no such type.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x78000000
        return bits.to(tl.float32, bitcast=True), _E4M3_TO_FP32
    elif CODING.per_byte == 2:
        return tl.load(table + tl.interleave(codes & 15, codes >> 4)), 1.0
    else:
        return tl.load(table + codes), 1.0


@triton.jit
def _load_scales(scales, expert, line, lines, group, GROUPS: tl.constexpr):
    """Each with the whole word that it lies in, since nothing smaller is fetched ahead of use."""
    dtype: tl.constexpr = scales.dtype.element_ty
    BITS: tl.constexpr = dtype.primitive_bitwidth
    place = (line + expert * lines)[:, None] * GROUPS + group[None, :]
    place, inside = place.to(tl.uint32), (line < lines)[:, None] & (group < GROUPS)[None, :]
    words = tl.load(scales.to(tl.pointer_type(tl.int32)) + place // (32 // BITS), inside, 0)
    words >>= (place % (32 // BITS) * BITS).to(tl.int32)
    if BITS == 8:
        return _decode_scales(words.to(tl.uint8))
    else:
        return words.to(tl.int16 if BITS == 16 else tl.int32).to(dtype, bitcast=True)


@triton.jit
def row_scales(layer, expert, line, SHAPE: tl.constexpr, CODING: tl.constexpr):
    """[lines, 1], where a row has only one."""
    GROUPS: tl.constexpr = SHAPE.depth // CODING.group
    return _load_scales(layer.scales, expert, line, SHAPE.width, tl.arange(0, 1), GROUPS)


@triton.jit
def load_codes(
    layer,
    table,
    expert,
    line,
    step,
    dtype: tl.constexpr,
    SHAPE: tl.constexpr,
    SPAN: tl.constexpr,
    CODING: tl.constexpr,
):
    """The weights [lines, SPAN] at one step along the rows of a layer's matrix.

    "native" ones still lack their `row_scales`.
    """
    UNIT: tl.constexpr = 8 if CODING.method == "permutes" else CODING.per_byte
    SHARED: tl.constexpr = min(SPAN, CODING.group & -CODING.group)  # divides both
    matrix = layer.weight.to(tl.pointer_type(tl.int32)) if UNIT == 8 else layer.weight
    place = step * (SPAN // UNIT) + tl.arange(0, SPAN // UNIT)
    ROW: tl.constexpr = SHAPE.depth // UNIT
    codes = load_matrix(matrix, (SHAPE.width * ROW, ROW, 1), expert, line, SHAPE.width, place, ROW)
    place = step * (SPAN // SHARED) + tl.arange(0, SPAN // SHARED)
    group = place // (CODING.group // SHARED)
    scales = _load_scales(
        layer.scales, expert, line, SHAPE.width, group, SHAPE.depth // CODING.group
    )

    if CODING.method == "permutes":
        return _permuted_weights(codes, scales.to(dtype), table)
    elif CODING.method == "native":
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        levels, factor = _levels(codes, table, CODING)
        return levels * _spread(scales.to(tl.float32) * factor, SPAN)
