"""What to tell the user beside a plan: its slowdowns, or the changes that would make it fit."""

from collections.abc import Iterator
from dataclasses import replace

from snugfit.planner.hardware import Hardware
from snugfit.planner.job import Job
from snugfit.planner.pins import Pins, can_tune
from snugfit.planner.plan import Plan
from snugfit.planner.search import search
from snugfit.planner.suggestions import Attempt
from snugfit.planner.units import UNLIMITED, format_seconds, format_size


def make_plan(job: Job, hardware: Hardware, pins: Pins) -> Plan:
    plan = search(job, hardware, pins)
    if plan.fits:
        return replace(plan, notes=(*_untuned(job, plan), *_slow_generation(job, plan)))
    suggestions = tuple(Attempt(job, hardware, pins).suggestions())
    hopeless = "" if suggestions else " The planner found no change that would make it fit."
    return replace(
        plan,
        notes=(" ".join([_shortage(plan), *_untuned(job, plan)]) + hopeless,),
        suggestions=suggestions,
    )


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


def _untuned(job: Job, plan: Plan) -> Iterator[str]:
    if (reason := plan.hardware.untunable) and can_tune(
        job, replace(plan.hardware, untunable=None)
    ):
        yield f"The slower portable path runs in place of the tuned one, because {reason}."


def _slow_generation(job: Job, plan: Plan) -> Iterator[str]:
    choices = plan.choices
    if not job.online or (choices.generate != "shards" and not choices.generate_streamed_blocks):
        return
    roomy = replace(plan.hardware, capacity=UNLIMITED, host_capacity=UNLIMITED)
    whole = search(job, roomy, {"generate": "replica"}).phase_seconds["generate"]
    seconds = plan.phase_seconds["generate"]
    source = "the shards" if choices.generate == "shards" else "streamed weights"
    note = f"Generating from {source} should take {format_seconds(seconds)} a step"
    if seconds > whole:
        note += f", {seconds / whole:.1f} times as long as with a whole copy on each rank"
    yield f"{note}."
