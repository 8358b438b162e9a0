"""The machine that a plan is made for, and the cards that can be named."""

import re
from dataclasses import dataclass

from snugfit.errors import InputError
from snugfit.planner.units import GIB

GPUS_PER_MACHINE = 8
ASSUMED_HOST_BYTES = 128 * GIB


@dataclass(frozen=True)
class Card:
    """Best rates: 16-bit TFLOP/s, and GB/s in memory, to a peer and to the host."""

    name: str
    teraflops: float
    memory_rate: float
    peer_rate: float
    host_rate: float
    bf16: bool = True
    duplex: float = 0.8
    """The share of `host_rate` that each direction keeps while both are in use."""
    grouped_mm: bool = False
    """Whether PyTorch has a kernel for it that does not wait for the host: sm_90 and sm_100."""
    fp8: bool = False
    """From sm_89 on."""


# The H100's figures are measured. The rest are data-sheet figures, scaled as the H100's turned out.
CARDS = {
    card.name: card
    for card in (
        Card("T4", 40, 280, 8, 12, bf16=False),
        Card("V100", 100, 810, 100, 12, bf16=False),
        Card("RTX8000", 90, 600, 8, 12, bf16=False),
        Card("RTX3090", 70, 840, 16, 25),
        Card("RTX4090", 160, 900, 16, 25, fp8=True),
        Card("RTX5090", 205, 1600, 32, 50, fp8=True),
        Card("RTXPRO6000", 380, 1440, 32, 50, fp8=True),
        Card("A10", 100, 540, 16, 25),
        Card("A10G", 60, 540, 16, 25),
        Card("A40", 120, 620, 16, 25),
        Card("L4", 80, 270, 16, 25, fp8=True),
        Card("L40", 145, 780, 16, 25, fp8=True),
        Card("L40S", 260, 780, 16, 25, fp8=True),
        Card("A6000", 125, 690, 16, 25),
        Card("A100", 260, 1600, 200, 25),
        Card("H20", 135, 3600, 330, 50, grouped_mm=True, fp8=True),
        Card("H100", 798, 3000, 330, 50, grouped_mm=True, fp8=True),
        Card("H800", 798, 3000, 150, 50, grouped_mm=True, fp8=True),
        Card("H200", 790, 4300, 330, 50, grouped_mm=True, fp8=True),
        Card("GH200", 790, 3600, 330, 350, grouped_mm=True, fp8=True),
        Card("B200", 1600, 7000, 650, 50, grouped_mm=True, fp8=True),
    )
}
UNKNOWN_CARD = Card("GPU", 100, 700, 16, 25)
CPU_CORE = Card("CPU", 0.15, 10, 1, 10)

# The GB that a card is sold by, the usual size first, and the GiB that CUDA then offers: the least
# total in public logs, rounded down. Where the memory is GDDR, ECC takes a sixteenth of it.
USABLE_GIB = {
    "T4": {16: 14.5},
    "V100": {32: 31.7, 16: 15.7},
    "RTX8000": {48: 47.2},
    "RTX3090": {24: 23.5},
    "RTX4090": {24: 23.5},
    "RTX5090": {32: 31.3},
    "RTXPRO6000": {96: 94.9},
    "A10": {24: 21.9},
    "A10G": {24: 21.9},
    "A40": {48: 44.3},
    "L4": {24: 21.9},
    "L40": {48: 44.3},
    "L40S": {48: 44.3},
    "A6000": {48: 47.4},
    "A100": {80: 79.1, 40: 39.3},
    "H20": {96: 95.0, 141: 139.7},
    "H100": {80: 79.1, 94: 93.0},
    "H800": {80: 79.1},
    "H200": {141: 139.7},
    # "GH200 480GB" is named for its host memory. The figure for 144 is an estimate.
    "GH200": {96: 94.5, 144: 142.4, 480: 94.5},
    "B200": {180: 178.3, 192: 178.3},
}
_DRIVER_SHARE = 0.011  # of any other size, as on an H100


@dataclass(frozen=True)
class Hardware:
    card: Card
    capacity: int
    """Bytes that one rank may use, everything included."""
    host_capacity: int
    """Bytes of host memory on each machine."""
    ranks: int = 1
    per_machine: int = 1
    resident: int = 0
    """Host bytes that a rank holds before any model is loaded, if that is known."""
    withheld: int = 0
    """Bytes beyond `capacity` that only --memory-limit keeps from a rank."""
    untunable: str | None = None
    """Why this machine cannot build the tuned path's kernels, if it cannot."""

    @property
    def is_gpu(self) -> bool:
        return self.card.name != CPU_CORE.name

    def __str__(self) -> str:
        return f"{self.ranks}x{self.card.name}"


def named_hardware(text: str, host_capacity: int | None = None) -> Hardware:
    """Read a name such as 8xH100-80GB, A100, 2xRTX8000-45GB or 2x24GB."""
    pattern = r"(?:([1-9]\d*)X)?(?:([A-Z]+\d+[A-Z]?)(?:-|$))?(?:(\d+(?:\.\d+)?)GI?B)?"
    match = re.fullmatch(pattern, text.upper().replace(" ", ""))
    if not match or not (match[2] in CARDS or (match[2] is None and match[3])):
        raise InputError(
            f"--hardware takes a name such as 8xH100-80GB, 1xA100 or 2x24GB, not {text!r}. "
            f"The known cards are {', '.join(CARDS)}."
        )
    ranks, card = int(match[1] or 1), CARDS.get(match[2] or "", UNKNOWN_CARD)
    offered = _usable_gib(card, float(match[3]) if match[3] else None)
    if not offered:
        raise InputError(f"--hardware {text} has no memory.")
    host = host_capacity or ASSUMED_HOST_BYTES
    return Hardware(card, int(offered * GIB), host, ranks, ranks_per_machine(ranks))


def _usable_gib(card: Card, size: float | None) -> float:
    """A size between a card's real and nominal ones, such as T4-15GB, gets the real one."""
    sizes = USABLE_GIB.get(card.name, {})
    if size is None:
        return next(iter(sizes.values()))
    nominal = min((each for each in sizes if each >= size), default=None)
    if nominal == size:
        return sizes[nominal]
    share = round(size * (1 - _DRIVER_SHARE), 1)
    return share if nominal is None else min(share, sizes[nominal])


def ranks_per_machine(ranks: int) -> int:
    return max(count for count in range(1, GPUS_PER_MACHINE + 1) if ranks % count == 0)
