"""This machine: what its container or Slurm job leaves free, and the rate of its host link."""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from snugfit.planner.hardware import CARDS, CPU_CORE, UNKNOWN_CARD, Card, Hardware
from snugfit.planner.toolchain import check_gpus, why_untunable
from snugfit.planner.units import MIB

BARE_CUDA_CONTEXT = 512 * MIB
"""Already taken when a process first asks what is free."""
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_COPIED_BYTES = 32 * MIB
_COPIES = 4
_TRIALS = 3


def local_hardware(device: torch.device, ranks: int, per_machine: int, started: int) -> Hardware:
    """`started` says how many of this machine's ranks already hold memory, this one included."""
    check_gpus()
    resident = psutil.Process().memory_info().rss
    host = free_host_memory(started * resident)
    if device.type == "cpu":
        return Hardware(_processor(), host // per_machine, host, ranks, per_machine, resident)
    free, _ = torch.cuda.mem_get_info(device)
    sharing = -(-per_machine // torch.cuda.device_count())
    capacity = free // sharing + torch.cuda.memory_reserved(device) + BARE_CUDA_CONTEXT
    card = _card(device)
    return Hardware(card, capacity, host, ranks, per_machine, resident, untunable=why_untunable())


def free_host_memory(held: int) -> int:
    """What a job that holds this much already may grow to."""
    rooms = [psutil.virtual_memory().available + held, *_container_rooms(held)]
    if per_node := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        rooms.append(per_node * MIB)
    elif per_core := int(os.environ.get("SLURM_MEM_PER_CPU", 0)):
        rooms.append(per_core * MIB * int(os.environ.get("SLURM_CPUS_ON_NODE", 1)))
    return min(rooms)


def _container_rooms(held: int) -> Iterator[int]:
    """Each enclosing control group's limit, less what others in it hold and cannot give back."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers not in ("", "memory"):
            continue
        names = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for group in (Path(path), *Path(path).parents):
            folder = CGROUPS / controllers / group.relative_to("/")
            try:
                limit = int((folder / names[0]).read_text())
            except (OSError, ValueError):  # not visible from here, or "max"
                continue
            stat = folder / "memory.stat"
            used = dict(map(str.split, stat.read_text().splitlines())) if stat.exists() else {}
            yield limit - max(0, int(used.get(names[1], 0)) - held)


def _card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    name = re.sub(r"(?<=[A-Z]) ", "", properties.name.upper())
    # An RTX A4000 is no A40.
    known = max((key for key in CARDS if re.search(rf"{key}(?!\d)", name)), key=len, default="")
    card, major = CARDS.get(known, UNKNOWN_CARD), properties.major
    has_fp8 = (major, properties.minor) >= (8, 9)
    return replace(card, bf16=major >= 8, grouped_mm=major in (9, 10), fp8=has_fp8)


def _processor() -> Card:
    cores = torch.get_num_threads()
    return replace(
        CPU_CORE,
        teraflops=CPU_CORE.teraflops * cores,
        memory_rate=CPU_CORE.memory_rate * cores**0.5,
        bf16=torch.cpu._is_avx512_bf16_supported(),
    )


def with_measured_link(hardware: Hardware, device: torch.device) -> Hardware:
    """Slots, risers and switches often leave far less than a card's rate. Takes about 50 ms."""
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
