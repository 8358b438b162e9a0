"""Rounding keys and values to FP8, and reading them back, inside an attention kernel."""

import triton
import triton.language as tl

from snugfit.kernels import fp8_codes
from snugfit.kernels.common_triton import dot
from snugfit.kernels.paged_triton import load_channels

_PER_LARGEST = tl.constexpr(1 / fp8_codes.LARGEST)
_LEAST_SCALE = tl.constexpr(fp8_codes.LEAST_SCALE)
_MANTISSA = tl.constexpr(fp8_codes.MANTISSA)


@triton.jit
def widened(cached, dtype: tl.constexpr):
    """What a cache holds as numbers. Codes still lack their scales."""
    if cached.dtype == tl.uint8:
        cached = cached.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)
    return cached


@triton.jit
def weighted_codes(weights, vectors, real, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """`weights` · the codes at `vectors`, with the even channels before the odd ones.

    They are read in pairs, since the card transposes nothing smaller on its way to a product.
    """
    pairs = load_channels(vectors.to(tl.pointer_type(tl.int16)), real, 0, DIM // 2, BLOCK // 2)
    even = dot(weights, widened(pairs.to(tl.uint8), weights.dtype))
    odd = dot(weights, widened((pairs >> 8).to(tl.uint8), weights.dtype))
    return tl.join(even, odd).permute(0, 2, 1).reshape(weights.shape[0], BLOCK)


@triton.jit
def scale_for(largest):
    """As `fp8_codes.quantise` finds it."""
    least = tl.maximum(largest.to(tl.float32) * _PER_LARGEST, _LEAST_SCALE)
    bits = least.to(tl.int32, bitcast=True)
    return ((bits + _MANTISSA) & ~_MANTISSA).to(tl.float32, bitcast=True)


@triton.jit
def quantised(vector, scale):
    """Its codes, and what they stand for."""
    codes = (vector.to(tl.float32) * (1 / scale)).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return codes, widened(codes, tl.float32) * scale
