"""Making a job's plan, for named hardware or for what this machine has free."""

import os
from dataclasses import replace

import torch

from snugfit.distributed.ranks import Ranks
from snugfit.job.spec import JobSpec
from snugfit.planner.advice import make_plan
from snugfit.planner.hardware import Hardware, named_hardware, ranks_per_machine
from snugfit.planner.local import local_hardware, with_measured_link
from snugfit.planner.memory import CUDA_CONTEXT, NCCL_BUFFERS
from snugfit.planner.pins import read_pins
from snugfit.planner.plan import Plan
from snugfit.planner.search import search
from snugfit.planner.units import parse_size

_CACHED_CPU_KERNELS = 32
_AFTER_SHORTAGE = 0.85
"""The share of its last plan that a run may use after it has run out of memory."""


def default_ranks() -> int:
    return max(1, torch.cuda.device_count())


def local_device(index: int = 0) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def plan_ahead(spec: JobSpec, hardware_name: str | None, host_memory: str | None) -> Plan:
    """For a job that is not running."""
    ranks = spec.config.resources.ranks
    host = parse_size(host_memory, "--host-memory") if host_memory else None
    if hardware_name is None:
        ranks = ranks or default_ranks()
        device = local_device()
        hardware = with_measured_link(local_hardware(device, ranks, ranks, started=1), device)
        hardware = replace(hardware, host_capacity=host or hardware.host_capacity)
    else:
        hardware = named_hardware(hardware_name, host)
        if ranks is not None:
            hardware = replace(hardware, ranks=ranks, per_machine=ranks_per_machine(ranks))
    return make_plan(spec.job, _limited(hardware, spec), read_pins(spec.config.resources.pin))


def plan_run(spec: JobSpec, ranks: Ranks, failed_peak: int | None) -> Plan:
    """The same plan on every rank. `failed_peak` is that of a plan that ran out of memory."""
    ranks.wait_for_all()  # so that every context exists before anyone asks what is free
    own = local_hardware(ranks.device, ranks.size, ranks.per_machine, ranks.per_machine)
    ranks.wait_for_all()  # cards may share a link, so all measure at once
    found = ranks.gather(with_measured_link(own, ranks.device))
    hardware = replace(
        found[0],
        card=min((each.card for each in found), key=lambda c: (c.bf16, c.teraflops, c.host_rate)),
        capacity=min(each.capacity for each in found),
        host_capacity=min(each.host_capacity for each in found),
        resident=max(each.resident for each in found),
        untunable=next(filter(None, (each.untunable for each in found)), None),
    )
    hardware, pins = _limited(hardware, spec), read_pins(spec.config.resources.pin)
    if failed_peak is not None:
        tighter = min(hardware.capacity, int(failed_peak * _AFTER_SHORTAGE))
        # If nothing is that small, this gives the leanest plan there is.
        plan = search(spec.job, replace(hardware, capacity=tighter), pins)
        room = hardware.capacity
        if hardware.is_gpu and hardware.ranks > 1:
            # What ran out may have been NCCL, so the allocator gets only half of what is freed.
            room = min(room, (room + plan.peak_bytes) // 2)
        if (plan := replace(plan, hardware=replace(hardware, capacity=room))).fits:
            return plan
    return make_plan(spec.job, hardware, pins)


def hold_allocator_to(hardware: Hardware, device: torch.device) -> None:
    """Make PyTorch give idle memory back, or fail, before it passes the plan's capacity."""
    if device.type == "cuda":
        room = hardware.capacity - CUDA_CONTEXT - NCCL_BUFFERS * (hardware.ranks > 1)
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, room / total), device)


def use_expandable_segments() -> None:
    """The plan's allowance for fragmentation counts on them. Call before the first allocation."""
    chosen = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if torch.cuda.is_available() and not chosen:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def bound_cpu_kernel_caches() -> None:
    """oneDNN and its wrapper keep a kernel for each shape of a bf16 product, and lengths vary.

    Left alone they grow by most of a gigabyte. Each reads its variable at its first product.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_CPU_KERNELS))


def _limited(hardware: Hardware, spec: JobSpec) -> Hardware:
    limit = spec.config.resources.memory_limit
    if limit is None:
        return hardware
    capacity = min(hardware.capacity, parse_size(limit, "--memory-limit"))
    return replace(hardware, capacity=capacity, withheld=hardware.capacity - capacity)
