"""Running rank 0's share of a job's worst case on this machine, to measure what was planned."""

import gc
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from snugfit.engine.meter import host_peak_bytes
from snugfit.engine.phantom import phantom_ranks
from snugfit.engine.ranks import Ranks
from snugfit.errors import InputError
from snugfit.planner.local import BARE_CUDA_CONTEXT
from snugfit.planner.memory import NCCL_BUFFERS
from snugfit.planner.plan import Plan
from snugfit.planner.units import format_size
from snugfit.run.assembly import Assembly
from snugfit.run.casting import Casting
from snugfit.run.observer import Observer
from snugfit.run.planning import hold_allocator_to, local_device, use_expandable_segments
from snugfit.run.proof import Phase, WorstCase


@dataclass
class Rehearsal:
    plan: Plan
    phases: dict[str, int] = field(default_factory=dict)
    """Reserved bytes and the context, with the plan's own figure for NCCL, which is not there."""
    tensors: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    context_bytes: int = 0
    host_bytes: int = 0
    """This rank's peak, times the ranks on a machine."""
    overflowed: str | None = None

    @property
    def peak_bytes(self) -> int:
        return max(self.phases.values())

    def as_json(self) -> dict[str, Any]:
        return self.plan.as_json() | {
            "passed": self.overflowed is None,
            "overflowed": self.overflowed,
            "measured_peak_bytes": self.peak_bytes,
            "measured_host_bytes": self.host_bytes,
            "measured_context_bytes": self.context_bytes,
            "measured_phases": self.phases,
            "measured_tensors": self.tensors,
            "measured_seconds": self.seconds,
        }


def rehearse(casting: Casting, plan: Plan, observer: Observer) -> Rehearsal:
    """Weights are random, and the allocator is held to the planned card's size."""
    if not torch.cuda.is_available():
        raise InputError("A rehearsal needs a GPU, and this machine has none.")
    use_expandable_segments()
    device, hardware = local_device(), plan.hardware
    free_at_start, _ = torch.cuda.mem_get_info(device)
    if plan.peak_bytes > free_at_start + BARE_CUDA_CONTEXT:
        raise InputError(
            f"The plan needs {format_size(plan.peak_bytes)}, and this GPU has "
            f"{format_size(free_at_start)} free. Rehearse on a larger one."
        )
    hold_allocator_to(hardware, device)
    sources = {role: replace(source, random_seed=0) for role, source in casting.sources.items()}
    result = Rehearsal(plan)
    with phantom_ranks(device, hardware.ranks, hardware.per_machine) as ranks:
        for phase, run in worst_case_phases(replace(casting, sources=sources), plan, ranks):
            observer.doing(f"Rehearsing: {phase}")
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
            start = time.perf_counter()
            try:
                run()
            except torch.OutOfMemoryError:
                result.overflowed = phase
            torch.cuda.synchronize(device)
            result.seconds[phase] = time.perf_counter() - start
            # In a container the driver may not know this process, and then the whole card counts.
            taken = BARE_CUDA_CONTEXT + free_at_start - torch.cuda.mem_get_info(device)[0]
            context = (_process_gpu_bytes() or taken) - torch.cuda.memory_reserved(device)
            outside = context + NCCL_BUFFERS * (hardware.ranks > 1)
            result.context_bytes = context
            result.phases[phase] = torch.cuda.max_memory_reserved(device) + outside
            result.tensors[phase] = torch.cuda.max_memory_allocated(device)
            if result.overflowed:
                break
    result.host_bytes = host_peak_bytes() * hardware.per_machine
    return result


def worst_case_phases(casting: Casting, plan: Plan, ranks: Ranks) -> Iterator[Phase]:
    """From loading to saving. Each must have run before the next is asked for."""
    loaded: list[Assembly] = []
    yield "load", lambda: loaded.append(Assembly(casting, plan.hardware, plan.choices, ranks, {}))
    (assembly,) = loaded
    worst_case = WorstCase(assembly)
    if "reference" in plan.phases:
        yield "reference", worst_case.score_policy
    yield from worst_case.phases(save_all=True)


def _process_gpu_bytes() -> int | None:
    """All that this process holds on its GPU now, by the driver's count, if the driver tells."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError):
        for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines():
            process, mebibytes = map(int, line.split(","))
            if process == os.getpid():
                return mebibytes << 20
    return None
