"""What several kernels need."""

from typing import Any

import torch
import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
NOTHING = tl.constexpr(-1e30)
"""A finite start for a running maximum, so that no difference is NaN."""


def shared_memory(device: torch.device) -> int:
    """The bytes that one program may have. A CPU, in the interpreter, stands for an H100."""
    if device.type == "cpu":
        return 227 << 10
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def multiprocessors(device: torch.device) -> int:
    if device.type == "cpu":
        return 132
    return torch.cuda.get_device_properties(device).multi_processor_count


def is_hopper(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_properties(device).major == 9


def constants(values: Any) -> Any:
    """A named tuple as a kernel's argument. Triton 3.6 does not wrap the fields itself."""
    return type(values)(*map(tl.constexpr, values))


@triton.jit
def dot(left, right, total=None):
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit
def load_matrix(matrix, strides, expert, line, lines, column, COLUMNS: tl.constexpr):
    """A tile of one matrix [lines, COLUMNS] of a stack, with zeros beyond it."""
    places = line[:, None] * strides[1] + column[None, :] * strides[2]
    inside = (line < lines)[:, None]
    if tl.constexpr(COLUMNS) % column.shape[0]:
        inside &= (column < COLUMNS)[None, :]
    return tl.load(matrix + tl.cast(expert, tl.int64) * strides[0] + places, inside, 0)


@triton.jit
def tanh(x):
    # The closed form cancels near zero, where a large cap puts most values.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def rough_tanh(x):
    """One instruction, with a relative error of 2⁻¹¹. A stock bf16 tanh rounds to 2⁻⁸."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
