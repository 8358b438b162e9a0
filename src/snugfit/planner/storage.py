"""The units in which the runtime stores and tiles things. The planner counts in the same."""

import math

KEPT_CHECKPOINTS = 2
PAGE_TOKENS = 16
TUNED_TILE_TOKENS = 128
PORTABLE_TILE_TOKENS = 256
CODES_PER_BYTE = {"int8": 1, "nf4": 2}
HIGHEST_FUSED_RANK = 64
"""Above this, an adapter is too much work to repeat in every tile of the decode kernel."""
HIGHEST_GATE_RANK = 32
"""Above this, a fused MLP's gradient overflows the registers, and separate products are faster."""
GATE_TILE_WIDTH = 64
GATE_SPAN = 1024
STAGING_SLOTS = 4
"""One being filled, one worked on, one being emptied, and one to spare."""
STAGED_BYTES_A_WEIGHT = 20
"""The most that one weight's gradient and state take together."""
_LARGEST_PIECE = {"gpu": 1 << 24, "cpu": 1 << 20}  # on a CPU, small enough for its cache
_FEWEST_PIECES = 16
_LARGEST_SLOT = 64 << 20
_SMALLEST_PADDED_RANK = 16
_LARGEST_GROUP = 64
_FEW_KEY_HEADS = 4


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def padded_length(tokens: int) -> int:
    """Whole tiles, and two at least: the compiler treats a size of one as a case of its own."""
    return max(2 * TUNED_TILE_TOKENS, round_up(tokens, TUNED_TILE_TOKENS))


def padded_rank(rank: int) -> int:
    """A power of two that a tile's product takes."""
    return max(_SMALLEST_PADDED_RANK, 1 << (rank - 1).bit_length())


def key_gradient_copies(heads: int, kv_heads: int) -> int:
    """A few key heads cannot keep a GPU busy, so each query head then makes its own share."""
    return heads // kv_heads if kv_heads < _FEW_KEY_HEADS else 1


def group_size(columns: int) -> int:
    """How many quantised numbers along a row share one scale."""
    return math.gcd(columns, _LARGEST_GROUP)


def piece_size(weights: float, is_gpu: bool) -> int:
    """How many of a model's trained numbers are placed and updated as one."""
    size = round_up(math.ceil(weights / _FEWEST_PIECES), _LARGEST_GROUP)
    return min(size, _LARGEST_PIECE["gpu" if is_gpu else "cpu"])


def slot_bytes(piece: int) -> int:
    """Of one staging slot. It holds a piece's gradients whole, and its state perhaps in parts."""
    return min(_LARGEST_SLOT, 2 * piece * STAGED_BYTES_A_WEIGHT)
