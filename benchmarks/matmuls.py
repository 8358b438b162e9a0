"""Times the kernels for quantised weights and experts over candidate tiles, beside their rivals.

    python benchmarks/matmuls.py [--only TEXT] [--seconds 100]

A line gives microseconds a call, the rate at which weights are read, and the distance from the
first way's result. "ours" has the tile that snugfit picks. Without a GPU, tiny shapes run in
Triton's interpreter, and the times mean nothing.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

from snugfit.kernels import KernelPlan, direct, direct_triton, grouped_triton  # noqa: E402
from snugfit.kernels.formats import weight_format  # noqa: E402
from snugfit.kernels.formats.codebook_triton import coding_of  # noqa: E402
from snugfit.kernels.grouped import grouped_matmul  # noqa: E402
from snugfit.kernels.matmul import LoRAWeights  # noqa: E402
from snugfit.kernels.tile_triton import Tile  # noqa: E402

DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)
RANK = 16
COLD_BYTES = 200 << 20
"""Calls go through copies of the weights that are this large in all, so that no cache has them."""
UNPACKING = KernelPlan(triton=True)
DECODING = KernelPlan(triton=True, fused_decode=True)


class Case(NamedTuple):
    layer: str
    format: str | None
    rows: int
    depth: int
    widths: tuple[int, ...]
    experts: int = 0

    def __str__(self) -> str:
        return f"{self.layer} {self.format or 'bf16'} {self.rows} rows"


Way = Callable[[list[Any]], Tensor]
"""From each layer's stored tensors to the outputs."""

LLAMA = {
    "gate,up": (4096, (14336, 14336)),
    "down": (14336, (4096,)),
    "q,k,v": (4096, (4096, 1024, 1024)),
    "o": (4096, (4096,)),
}
CASES = [
    *(Case(layer, "nf4", 64, *shape) for layer, shape in LLAMA.items()),
    *(Case("qwen3-moe gate,up", name, 512, 2048, (1536,), 128) for name in (None, "nf4")),
    *(Case("qwen3-moe down", name, 512, 768, (2048,), 128) for name in (None, "nf4")),
    Case("qwen3-moe gate,up", None, 65536, 2048, (1536,), 128),
    Case("gpt-oss down", "mxfp4", 256, 2880, (2880,), 32),
    *(
        Case(layer, "nf4", rows, *LLAMA[layer])
        for layer in ("gate,up", "down")
        for rows in (16, 128)
    ),
    *(Case("down", name, 64, *LLAMA["down"]) for name in ("int8", "mxfp4", "fp8-128")),
    Case("down", "nf4", 256, *LLAMA["down"]),
]
DRY_CASES = [Case("linear", "nf4", 3, 64, (16, 8)), Case("experts", None, 6, 32, (16,), 2)]


def candidates(tile: Tile) -> list[Tile]:
    others = [
        tile._replace(stages=tile.stages + 1),
        tile._replace(outputs=64, warps=4),
        tile._replace(outputs=128, warps=12 - tile.warps),
        tile._replace(outputs=256, warps=8),
        tile._replace(inputs=64 if tile.inputs > 64 else 128, stages=5),
    ]
    return [other for other in dict.fromkeys(others) if other != tile][: None if ON_GPU else 1]


def drawn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE) / shape[-1] ** 0.5


def with_tile(module: Any, tile: Tile, way: Way, stored: list[Any]) -> Tensor:
    with patch.object(module, "tile_for", lambda *_: tile):
        return way(stored)


def linear_ways(case: Case) -> Iterator[tuple[str, Way]]:
    inputs, stored_as = drawn(case.rows, case.depth), weight_format(case.format)
    updates = [LoRAWeights(drawn(RANK, case.depth), drawn(w, RANK), 2.0) for w in case.widths]

    def unpacked(stored: list[Any]) -> Tensor:
        products = (stored_as.linear(inputs, parts, None, UNPACKING) for parts in stored)
        return torch.cat([p + u.apply(inputs) for p, u in zip(products, updates, strict=True)], 1)

    def ours(splits: int, stored: list[Any]) -> Tensor:
        dtype = torch.float32 if splits > 1 else DTYPE
        partials = inputs.new_empty(splits, case.rows, sum(case.widths), dtype=dtype)
        direct_triton.multiply(inputs, str(case.format), stored, updates, partials)
        return partials.sum(0) if splits > 1 else partials[0]

    splits = direct.split_count(str(case.format), sum(case.widths), case.depth)
    yield "unpack, then multiply", unpacked
    yield f"ours, {splits} splits", partial(ours, splits)
    for other in sorted({max(1, splits // 2), min(2 * splits, case.depth // 256 or 1)} - {splits}):
        yield f"{other} splits", partial(ours, other)
    _, coding = coding_of(case.format, stored_as.pack(inputs, case.depth), inputs)
    for tile in candidates(direct_triton.tile_for(case.rows, coding, crowded=True)):
        yield str(tile), partial(with_tile, direct_triton, tile, partial(ours, splits))


def expert_ways(case: Case) -> Iterator[tuple[str, Way]]:
    inputs, experts, mean_rows = (
        drawn(case.rows, case.depth),
        case.experts,
        case.rows // case.experts,
    )
    chosen = torch.randint(experts, (case.rows,), device=DEVICE)
    ends = chosen.bincount(minlength=experts).cumsum(0, dtype=torch.int32)
    update = LoRAWeights(drawn(experts, RANK, case.depth), drawn(experts, *case.widths, RANK), 2.0)

    def run(kernels: KernelPlan, stored: list[Any]) -> Tensor:
        return weight_format(case.format).grouped(inputs, stored[0], ends, kernels, update, True)

    def by_pytorch(stored: list[Any]) -> Tensor:
        multiply = partial(grouped_matmul, ends=ends, kernels=UNPACKING._replace(grouped_mm=True))
        lora_hidden = multiply(inputs, update.lora_A) * update.scale
        return multiply(inputs, stored[0][0]) + multiply(lora_hidden, update.lora_B)

    if case.format:
        yield "unpack, then multiply", partial(run, UNPACKING)
    elif ON_GPU:
        yield "grouped_mm", by_pytorch
    ours = partial(run, DECODING if mean_rows < 128 else UNPACKING)
    yield "ours", ours
    for tile in candidates(grouped_triton.tile_for(mean_rows, case.format is not None)):
        yield str(tile), partial(with_tile, grouped_triton, tile, ours)


def prepared(case: Case) -> tuple[list[Any], list[tuple[str, Way]]]:
    stack = (case.experts,) if case.experts else ()
    pack = partial(weight_format(case.format).pack, columns=case.depth)
    stored = [pack(drawn(*stack, width, case.depth)) for width in case.widths]
    return stored, list(expert_ways(case) if case.experts else linear_ways(case))


def build(case: Case) -> None:
    """Fills Triton's cache on disk."""
    stored, ways = prepared(case)
    for _, way in ways:
        way(stored)


def microseconds(way: Way, copies: list[list[Any]]) -> float:
    way(copies[0])
    if not ON_GPU:
        return float("nan")
    from triton.testing import do_bench_cudagraph

    return 1e3 * do_bench_cudagraph(lambda: [way(c) for c in copies], rep=3) / len(copies)


def cold_copies(stored: list[Any]) -> list[list[Any]]:
    size = sum(part.nbytes for parts in stored for part in parts)
    count = COLD_BYTES // size + 1 if ON_GPU else 1
    return [[[part.clone() for part in parts] for parts in stored] for _ in range(count)]


def measure(case: Case) -> None:
    stored, ways = prepared(case)
    size, copies = sum(part.nbytes for parts in stored for part in parts), cold_copies(stored)
    expected = ways[0][1](stored).float()
    print(case)
    for name, way in ways:
        error = (way(stored) - expected).norm() / expected.norm()
        took = microseconds(way, copies)
        print(f"  {took:8.1f} µs {size / took / 1e6:5.2f} TB/s  {error:.0e}  {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="the cases whose name has this text")
    parser.add_argument("--seconds", type=float, default=100, help="start no case after this")
    given, start = parser.parse_args(), time.monotonic()
    cases = [case for case in (CASES if ON_GPU else DRY_CASES) if given.only in str(case)]
    if ON_GPU:  # compiling takes far longer than timing, so all cores do it first
        with multiprocessing.get_context("spawn").Pool(min(len(cases), 16)) as pool:
            pool.map_async(build, cases, 1).wait(0.65 * given.seconds)
    for case in cases:
        if time.monotonic() - start < given.seconds:
            measure(case)
        else:
            print(f"{case}: out of time")


if __name__ == "__main__":
    main()
