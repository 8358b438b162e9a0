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
    usual_gib: int
    teraflops: float
    memory_rate: float
    peer_rate: float
    host_rate: float
    bf16: bool = True


# The H100's figures are measured. The rest are data-sheet figures, scaled as the H100's turned out.
CARDS = {
    card.name: card
    for card in (
        Card("T4", 16, 40, 280, 8, 12, bf16=False),
        Card("V100", 32, 100, 810, 100, 12, bf16=False),
        Card("RTX8000", 48, 90, 600, 8, 12, bf16=False),
        Card("RTX3090", 24, 70, 840, 16, 25),
        Card("RTX4090", 24, 160, 900, 16, 25),
        Card("A10", 24, 100, 540, 16, 25),
        Card("L4", 24, 80, 270, 16, 25),
        Card("L40S", 48, 260, 780, 16, 25),
        Card("A6000", 48, 125, 690, 16, 25),
        Card("A100", 80, 260, 1600, 200, 25),
        Card("H100", 80, 798, 3000, 330, 50),
        Card("H200", 141, 790, 4300, 330, 50),
        Card("B200", 180, 1600, 7000, 650, 50),
    )
}
UNKNOWN_CARD = Card("GPU", 24, 100, 700, 16, 25)
CPU_CORE = Card("CPU", 0, 0.15, 10, 1, 10)
_DRIVER_SHARE = 0.011  # of a card's size: an 80 GiB H100 offers 79.1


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

    @property
    def is_gpu(self) -> bool:
        return self.card.name != CPU_CORE.name

    def __str__(self) -> str:
        return f"{self.ranks}x{self.card.name}"


def named_hardware(text: str, host_capacity: int | None = None) -> Hardware:
    """Read a name such as 8xH100-80GB, A100, 2xRTX8000-45GB or 2x24GB."""
    pattern = r"(?:([1-9]\d*)X)?(?:([A-Z][A-Z]*\d+S?)(?:-|$))?(?:(\d+(?:\.\d+)?)GI?B)?"
    match = re.fullmatch(pattern, text.upper().replace(" ", ""))
    if not match or not (match[2] in CARDS or (match[2] is None and match[3])):
        raise InputError(
            f"--hardware takes a name such as 8xH100-80GB, 1xA100 or 2x24GB, not {text!r}. "
            f"The known cards are {', '.join(CARDS)}."
        )
    ranks, card = int(match[1] or 1), CARDS.get(match[2] or "", UNKNOWN_CARD)
    offered = round(float(match[3] or card.usual_gib) * (1 - _DRIVER_SHARE), 1)
    if not offered:
        raise InputError(f"--hardware {text} has no memory.")
    host = host_capacity or ASSUMED_HOST_BYTES
    return Hardware(card, int(offered * GIB), host, ranks, ranks_per_machine(ranks))


def ranks_per_machine(ranks: int) -> int:
    return max(count for count in range(1, GPUS_PER_MACHINE + 1) if ranks % count == 0)
