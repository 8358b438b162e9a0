"""Measuring the link to the host. Slots, risers and switches often leave far less than a card's."""

import time
from dataclasses import replace

import torch

from snugfit.planner.hardware import Hardware
from snugfit.planner.units import MIB

_COPIED_BYTES = 32 * MIB
_COPIES = 4
_TRIALS = 3


def with_measured_link(hardware: Hardware, device: torch.device) -> Hardware:
    """Takes about 50 ms."""
    if device.type != "cuda" or hardware.capacity < 1024 * MIB:
        return hardware
    one_way, both_ways = _rates(device)
    torch.cuda.empty_cache()
    # Rounded, so that the same machine seldom gets another plan for the same job.
    rate, duplex = float(f"{one_way / 1e9:.2g}"), min(1.0, round(both_ways / one_way, 1))
    return replace(hardware, card=replace(hardware.card, host_rate=rate, duplex=max(0.1, duplex)))


def _rates(device: torch.device) -> tuple[float, float]:
    """Bytes a second in each direction: alone, and with the other in use."""
    host = torch.empty(2, _COPIED_BYTES, dtype=torch.uint8, pin_memory=True)
    card = torch.empty_like(host, device=device)
    up, down = ((card[0], host[0], torch.cuda.Stream()), (host[1], card[1], torch.cuda.Stream()))

    def rate(*directions: tuple[torch.Tensor, torch.Tensor, torch.cuda.Stream]) -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for target, source, stream in directions * _COPIES:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize(device)
        return _COPIES * _COPIED_BYTES / (time.perf_counter() - start)

    return max(rate(up) for _ in range(_TRIALS)), max(rate(up, down) for _ in range(_TRIALS))
