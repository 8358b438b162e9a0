"""`Codebook.dequantise` in one pass."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(2048)


@triton.jit
def _dequantise(codes, scales, levels, weights, size, PAIRED: tl.constexpr, GROUP: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    place = start + tl.arange(0, BLOCK)
    inside = place < size
    code = tl.load(codes + place, mask=inside, other=0).to(tl.int32)
    scale = tl.load(scales + place // GROUP, mask=inside, other=0.0).to(tl.float32)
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
