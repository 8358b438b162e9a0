"""What to tell the user beside a plan: its slowdowns, or the changes that would make it fit."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from snugfit.errors import InputError
from snugfit.kernels import ceil_div
from snugfit.planner.hardware import GPUS_PER_MACHINE, Hardware, ranks_per_machine
from snugfit.planner.job import Job
from snugfit.planner.pins import Pins, can_tune
from snugfit.planner.placements import why_not_fp8
from snugfit.planner.plan import Plan, Suggestion
from snugfit.planner.search import leanest_plans, search
from snugfit.planner.sizes import Sizes
from snugfit.planner.timing import Timing
from snugfit.planner.units import GIB, UNLIMITED, format_seconds, format_size

_SUGGESTED_LORA_RANK = 16
_MOST_GPUS = 256
_WORTH_FP8 = 0.85
"""It is suggested if a step would take at most this share of its time."""

Change = tuple[Suggestion, "Attempt"]

_DECODING = {
    "together": "Only one prompt's samples decode together",
    "apart": "Its stock cache decodes one sample at a time",
    None: "Its stock cache cannot be used, so each sampled token takes a whole pass",
}


def make_plan(job: Job, hardware: Hardware, pins: Pins) -> Plan:
    plan = search(job, hardware, pins)
    if plan.fits:
        notes = *_general(job, plan), *_untuned(job, plan), *_slow_generation(job, plan)
        return replace(plan, notes=(*notes, *_faster_in_fp8(job, plan)))
    suggestions = tuple(Attempt(job, hardware, pins).suggestions())
    hopeless = "" if suggestions else " The planner found no change that would make it fit."
    note = " ".join([_shortage(plan), *_general(job, plan), *_untuned(job, plan)]) + hopeless
    return replace(plan, notes=(note,), suggestions=suggestions)


def _shortage(plan: Plan) -> str:
    where, parts, offered = "host memory", plan.host_parts, plan.hardware.host_capacity
    if plan.peak_bytes > plan.capacity_bytes:
        phase = plan.fullest_phase
        where, parts, offered = f"the {phase} phase", plan.phases[phase], plan.capacity_bytes
    part = max(parts, key=parts.__getitem__)
    return (
        f"The job does not fit: {where} needs {format_size(sum(parts.values()))} and the limit is "
        f"{format_size(offered)}. Its largest part is {part}, at {format_size(parts[part])}."
    )


def _general(job: Job, plan: Plan) -> Iterator[str]:
    for role in (role for role in job.roles if role.name in plan.general):
        note = (
            f"The {role.name} takes the general path, because {role.shape.general}. Its stock "
            f"layers run uncompiled, in {job.batch_size * job.responses} passes of one sequence "
            "for a step's batch, with no prompt shared."
        )
        if job.online and role is job.policy:
            seconds = format_seconds(plan.phase_seconds["generate"])
            note += f" {_DECODING[role.shape.caches]}, and generating should take {seconds}."
        yield note


def _untuned(job: Job, plan: Plan) -> Iterator[str]:
    reason = plan.hardware.untunable
    if reason and can_tune(job, replace(plan.hardware, untunable=None)):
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


def _faster_in_fp8(job: Job, plan: Plan) -> Iterator[str]:
    """By the plan's own choices, since a search would first have to trace the model again."""
    hardware, choices = plan.hardware, plan.choices
    if not (choices.compile and choices.precision == "bf16" and job.policy.trained):
        return
    options = {"--precision": (replace(job, precision="fp8"), replace(choices, fp8=True))}
    if job.online:
        rounded = replace(job, rollout_precision="fp8"), replace(choices, fp8_rollouts=True)
        options["--rollout-precision"] = rounded
    faster = []
    for option, (changed, its_choices) in options.items():
        if why_not_fp8(changed, hardware):
            continue
        now, then = Sizes(job, hardware, choices), Sizes(changed.usual, hardware, its_choices)
        seconds = sum(Timing(then).phases().values())
        if seconds <= _WORTH_FP8 * plan.step_seconds and _has_room_to_generate(plan, now, then):
            faster.append(f"{format_seconds(seconds)} with {option} fp8")
    if faster:
        yield f"Rounded more coarsely, a step should take {', or '.join(faster)}."


def _has_room_to_generate(plan: Plan, now: Sizes, then: Sizes) -> bool:
    if not now.job.online or then.sampled is then.trunks[0]:
        return True
    choices = plan.choices
    room = choices.cache_tokens, choices.window_tokens, choices.decode_rows
    more = then.all_blocks_bytes(then.sampled, then.decoding_team)
    more += then.cache_bytes(*room) - now.cache_bytes(*room)
    fits = sum(plan.phases["generate"].values()) + more <= plan.capacity_bytes
    return fits and not choices.generate_streamed_blocks


@dataclass(frozen=True)
class Attempt:
    """A refused job. Each change that it suggests has been checked by planning it."""

    job: Job
    hardware: Hardware
    pins: Pins

    def suggestions(self) -> list[Suggestion]:
        """Those that are enough alone or, if none is, after the mildest lossy option that helps."""
        if found := self._suggestions_alone():
            return found
        for lossy, changed in chain(*self._lossy_options()):
            if found := changed._suggestions_alone():
                return [_both(lossy, each) for each in found]
        return []

    def _suggestions_alone(self) -> list[Suggestion]:
        """Single changes or, if none is enough, those that are once the host is larger too."""
        found = [suggestion for suggestion, _ in self._changes()]
        if not self.hardware.is_gpu:
            return found
        if size := self._least_host_gib():
            return [*found, _host_of(size)]
        return found or [
            _both(suggestion, _host_of(changed._least_host_gib()))
            for suggestion, changed in self._on(host_capacity=UNLIMITED)._changes()
        ]

    def _changes(self) -> Iterator[Change]:
        """Of each kind, the mildest that fits."""
        for mildest_first in (*self._lifted_limits(), self._more_gpus(), *self._lossy_options()):
            if change := next((each for each in mildest_first if each[1]._fits()), None):
                yield change
        for part in ("prompt", "response"):
            yield from self._shorter(f"{part}_tokens")

    def _lifted_limits(self) -> Iterator[list[Change]]:
        if self.pins:
            yield [(Suggestion("Pin no lever", {"pin": []}), replace(self, pins={}))]
        if self.hardware.withheld:
            whole = self._on(capacity=self.hardware.capacity + self.hardware.withheld)
            yield [(Suggestion("Leave out --memory-limit", {"memory_limit": None}), whole)]

    def _more_gpus(self) -> Iterator[Change]:
        """Any number in one machine, and beyond that whole machines."""
        if not self.hardware.is_gpu:
            return

        def using(count: int) -> Change:
            changed = self._on(ranks=count, per_machine=ranks_per_machine(count))
            return Suggestion(f"Use {count} of these GPUs", {"ranks": count}), changed

        present = self.hardware.ranks
        yield from map(using, range(present + 1, GPUS_PER_MACHINE + 1))
        machines = range(2 * GPUS_PER_MACHINE, _MOST_GPUS + 1, GPUS_PER_MACHINE)
        many = [using(count) for count in machines if count > present]
        yield from many[bisect_left(many, True, key=lambda change: change[1]._fits()) :]

    def _lossy_options(self) -> Iterator[list[Change]]:
        def passing(**options: Any) -> Change:
            flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())
            return Suggestion(f"Pass {flags}", options), self._with(**options)

        lora = {"lora_rank": _SUGGESTED_LORA_RANK} if self.job.trains_base(self.job.policy) else {}
        if lora:
            yield [passing(**lora)]
        yield [passing(**lora, quantize=kind) for kind in ("int8", "nf4")]
        if self.job.optimizer == "adamw":
            yield [passing(optimizer="adamw8bit")]

    def _shorter(self, length: str) -> Iterator[Change]:
        def fits(limit: int) -> bool:
            return self._with(**{length: limit})._fits()

        limits = range(getattr(self.job, length) - 1, 0, -1)
        if limits and fits(1):
            limit = limits[bisect_left(limits, True, key=fits)]
            text = f"Pass --max-{length.replace('_', '-')} {limit}"
            yield Suggestion(text, {f"max_{length}": limit}), self._with(**{length: limit})

    def _with(self, **changes: Any) -> "Attempt":
        return replace(self, job=replace(self.job, **changes))

    def _on(self, **changes: Any) -> "Attempt":
        return replace(self, hardware=replace(self.hardware, **changes))

    def _leanest_plans(self) -> Iterator[Plan]:
        try:
            yield from leanest_plans(self.job, self.hardware, self.pins)
        except InputError:  # the pins do not suit the changed job
            return

    def _fits(self) -> bool:
        return any(plan.fits for plan in self._leanest_plans())

    def _least_host_gib(self) -> int:
        """Zero if no host would do."""
        return ceil_div(min((plan.host_bytes for plan in self._leanest_plans()), default=0), GIB)


def _host_of(gib: int) -> Suggestion:
    return Suggestion(f"Have {gib} GiB of host memory", {"host_memory": f"{gib}GiB"})


def _both(first: Suggestion, second: Suggestion) -> Suggestion:
    text = f"{first.text}, and {second.text[0].lower()}{second.text[1:]}"
    return Suggestion(text, {**first.options, **second.options})
