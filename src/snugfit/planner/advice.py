"""What to tell the user beside a plan: its slowdowns, or the changes that would make it fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from snugfit.errors import InputError
from snugfit.planner.hardware import GPUS_PER_MACHINE, Hardware, ranks_per_machine
from snugfit.planner.job import Job
from snugfit.planner.pins import Pins
from snugfit.planner.plan import Plan, Suggestion
from snugfit.planner.search import leanest_plans, search
from snugfit.planner.storage import ceil_div
from snugfit.planner.units import GIB, format_seconds, format_size

_SUGGESTED_LORA_RANK = 16
_MOST_GPUS = 256
_UNLIMITED = 1 << 60


def make_plan(job: Job, hardware: Hardware, pins: Pins) -> Plan:
    plan = search(job, hardware, pins)
    if plan.fits:
        return replace(plan, notes=tuple(_slowdowns(job, plan)))
    return replace(plan, notes=(_shortage(plan),), suggestions=tuple(_changes(job, hardware, pins)))


def _shortage(plan: Plan) -> str:
    hardware = plan.hardware
    if plan.peak_bytes > hardware.capacity:
        where, parts, offered = (
            f"the {plan.fullest_phase} phase",
            plan.phases[plan.fullest_phase],
            hardware.capacity,
        )
    else:
        where, parts, offered = "host memory", plan.host_parts, hardware.host_capacity
    part = max(parts, key=parts.__getitem__)
    return (
        f"The job does not fit: {where} needs {format_size(sum(parts.values()))} and the limit is "
        f"{format_size(offered)}. Its largest part is {part}, at {format_size(parts[part])}."
    )


def _slowdowns(job: Job, plan: Plan) -> Iterator[str]:
    choices = plan.choices
    if not job.online or (choices.generate != "shards" and "policy" not in choices.streamed):
        return
    roomy = replace(plan.hardware, capacity=_UNLIMITED, host_capacity=_UNLIMITED)
    whole = search(job, roomy, {"generate": "replica"}).phase_seconds["generate"]
    seconds = plan.phase_seconds["generate"]
    source = "the shards" if choices.generate == "shards" else "streamed weights"
    note = f"Generating from {source} should take {format_seconds(seconds)} a step"
    if seconds > whole:
        note += f", {seconds / whole:.1f} times as long as with a whole copy on each rank"
    yield f"{note}."


def _fewest_gpus(present: int, fits: Callable[[int], bool]) -> int | None:
    """Any number in one machine, and beyond that whole machines."""
    machines = range(2 * GPUS_PER_MACHINE, _MOST_GPUS + 1, GPUS_PER_MACHINE)
    many = [count for count in machines if count > present]
    if count := next(filter(fits, range(present + 1, GPUS_PER_MACHINE + 1)), None):
        return count
    return next(iter(many[bisect_left(many, True, key=fits) :]), None)


def _changes(job: Job, hardware: Hardware, pins: Pins) -> Iterator[Suggestion]:
    def fits(job: Job = job, hardware: Hardware = hardware, pins: Pins = pins) -> bool:
        try:
            return any(plan.fits for plan in leanest_plans(job, hardware, pins))
        except InputError:  # the pins do not suit the changed job
            return False

    if pins and fits(pins={}):
        yield Suggestion("Pin no lever", {"pin": []})
    if hardware.is_gpu:
        count = _fewest_gpus(
            hardware.ranks,
            lambda n: fits(hardware=replace(hardware, ranks=n, per_machine=ranks_per_machine(n))),
        )
        if count is not None:
            yield Suggestion(f"Use {count} of these GPUs", {"ranks": count})
        if hosts := [plan.host_bytes for plan in leanest_plans(job, hardware, pins)]:
            size = ceil_div(min(hosts), GIB)
            yield Suggestion(f"Have {size} GiB of host memory", {"host_memory": f"{size}GiB"})

    lora: dict[str, Any] = {}
    if job.trains_base(job.policy):
        lora["lora_rank"] = _SUGGESTED_LORA_RANK
    lossy = [[lora]] if lora else []
    lossy.append([lora | {"quantize": kind} for kind in ("int8", "nf4")])
    if job.optimizer == "adamw":
        lossy.append([{"optimizer": "adamw8bit"}])
    for mildest_first in lossy:
        options = next((o for o in mildest_first if fits(replace(job, **o))), None)
        if options is not None:
            flags = " ".join(
                f"--{name.replace('_', '-')} {value}" for name, value in options.items()
            )
            yield Suggestion(f"Pass {flags}", options)

    limits = range(job.response_tokens - 1, 0, -1)
    if limits and fits(replace(job, response_tokens=1)):
        limit = limits[
            bisect_left(limits, True, key=lambda n: fits(replace(job, response_tokens=n)))
        ]
        yield Suggestion(f"Pass --max-response-tokens {limit}", {"max_response_tokens": limit})
