"""Finding the fastest choices that fit. A pure function of the job, the hardware and the pins."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, takewhile
from typing import Any

from snugfit.errors import InputError
from snugfit.planner.hardware import Hardware
from snugfit.planner.job import Job
from snugfit.planner.memory import Memory
from snugfit.planner.pins import Pins, can_tune, check_pins, conflict
from snugfit.planner.plan import Choices, Plan
from snugfit.planner.sizes import Sizes
from snugfit.planner.storage import PAGE_TOKENS, ceil_div
from snugfit.planner.timing import Timing

# Larger packs and decode batches than these gain nothing measurable.
_PACK_TOKENS = {"gpu": (16384, 12288, 8192, 4096, 2048, 1024, 256), "cpu": (2048, 512, 128)}
_MOST_DECODE_ROWS = {"gpu": 512, "cpu": 64}
_HEAD_TOKENS = {"tuned": (2048, 256), "portable": (128, 32)}
_MLP_CHUNKS = (1, 4, 16)
# Completions seldom all reach the limit, so this many times as many start as surely fit.
_OVERBOOKING = 2


def search(job: Job, hardware: Hardware, pins: Pins) -> Plan:
    """The fastest plan that fits or, if none does, the one that comes closest."""
    check_pins(pins, job, hardware)
    return _Search(job, hardware, pins).run()


def leanest_plans(job: Job, hardware: Hardware, pins: Pins) -> Iterator[Plan]:
    """Slow plans that fit the device, if not the host. `search` succeeds if one fits both."""
    check_pins(pins, job, hardware)
    return _Search(job, hardware, pins).plans_with_room()


def evaluate(job: Job, hardware: Hardware, choices: Choices) -> Plan:
    sizes = Sizes(job, hardware, choices)
    memory = Memory(sizes)
    phases = memory.phases()
    peak = max(sum(parts.values()) for parts in phases.values())
    return Plan(hardware, choices, phases, memory.host(peak), memory.disk(), Timing(sizes).phases())


@dataclass(frozen=True)
class _Search:
    job: Job
    hardware: Hardware
    pins: Pins

    def run(self) -> Plan:
        placements = [self._with_cache(each, completions=1) for each in self._placements()]
        fitting = [
            plan
            for placement in placements
            if any(lean.fits for lean in self._leanest_with_room(placement))
            for plan in self._fitting(placement)
        ]
        if any(map(self._has_room_to_spare, fitting)):
            fitting = [plan for plan in fitting if plan.choices.generate == "replica"]
        if fitting:
            return min(fitting, key=lambda plan: plan.step_seconds)
        leanest = [choices for placement in placements for choices in self._leanest(placement)]
        if valid := [choices for choices in leanest if self._conflict(choices) is None]:
            return min(map(self._evaluate, valid), key=_excess)
        raise InputError(f"The pinned levers do not go together: {self._conflict(leanest[0])}.")

    def plans_with_room(self) -> Iterator[Plan]:
        for placement in self._placements():
            yield from self._leanest_with_room(self._with_cache(placement, completions=1))

    @property
    def _kind(self) -> str:
        return "gpu" if self.hardware.is_gpu else "cpu"

    def _either(self, lever: str, candidates: Sequence[Any]) -> Sequence[Any]:
        return [self.pins[lever]] if lever in self.pins else list(dict.fromkeys(candidates))

    def _conflict(self, choices: Choices) -> str | None:
        return conflict(self.job, self.hardware, choices)

    def _evaluate(self, choices: Choices) -> Plan:
        return evaluate(self.job, self.hardware, choices)

    def _has_room(self, choices: Choices) -> bool:
        """On the device; the host is a separate question."""
        phases = Memory(Sizes(self.job, self.hardware, choices)).phases()
        peak = max(sum(parts.values()) for parts in phases.values())
        hardware = self.hardware
        shared_host = hardware.host_capacity // hardware.per_machine
        return peak <= (
            hardware.capacity if hardware.is_gpu else min(hardware.capacity, shared_host)
        )

    def _has_room_to_spare(self, plan: Plan) -> bool:
        """For a whole policy and all the cache it can use. Decoding from the shards waits on the
        network twice a block, so it is then never worth the risk."""
        sizes = Sizes(self.job, self.hardware, plan.choices)
        wanted = sizes.cache_tokens_for(min(sizes.completions, _MOST_DECODE_ROWS[self._kind]))
        choices = plan.choices
        whole = choices.generate == "replica" and "policy" not in choices.streamed
        return whole and choices.cache_tokens >= wanted

    def _base(self) -> Choices:
        job, hardware = self.job, self.hardware
        precision: Any = job.precision
        if precision == "auto":
            precision = "bf16" if hardware.card.bf16 else "fp16" if hardware.is_gpu else "fp32"
        elif precision == "bf16" and hardware.is_gpu and not hardware.card.bf16:
            raise InputError(f"The {hardware.card.name} has no bf16. Use --precision fp16 or fp32.")
        attention = self.pins.get("attention", "tuned" if can_tune(job, hardware) else "portable")
        tuned = attention == "tuned"
        # Scoring ahead delays the first step, so it is chosen only where it saves a model.
        caches = job.reference_is_cacheable and (job.trains_base(job.policy) or job.repeats_rows)
        return Choices(
            precision=precision,
            attention=attention,
            compile=self.pins.get("compile", tuned and all(r.shape.static for r in job.roles)),
            reference=self.pins.get("reference", "cached" if caches else "live"),
        )

    def _placements(self) -> Iterator[Choices]:
        """Where weights and optimizer state live, and what generation reads."""
        job, hardware, base = self.job, self.hardware, self._base()
        trunks = job.trunks(base.reference)
        trained = tuple(role.name for role in job.roles if role.trained)
        idle = tuple(trunk.name for trunk in trunks[1:])
        frozen = tuple(trunk.name for trunk in trunks if not trunk.trained)
        idle_frozen = tuple(name for name in idle if name in frozen)
        offloads = hardware.is_gpu
        for shards, generate, host_optimizer, parked, streamed in product(
            self._either("shards", (1, hardware.per_machine, hardware.ranks)),
            self._either("generate", ("replica", "shards") if job.online else ("replica",)),
            self._either(
                "host_optimizer", [(), trained[1:], trained[:1], trained] if offloads else [()]
            ),
            self._either("parked", [(), idle_frozen, idle] if offloads else [()]),
            self._either("streamed", [(), idle_frozen, frozen] if offloads else [()]),
        ):
            # Generating from the shards means having shards, wherever there can be any.
            if (
                generate == "shards"
                and shards == 1
                and (hardware.ranks > 1 or "generate" not in self.pins)
            ):
                continue
            graphs = (
                job.online and base.tuned and job.policy.shape.static and "policy" not in streamed
            )
            yield replace(
                base,
                shards=shards,
                generate=generate,
                host_optimizer=host_optimizer,
                parked=parked,
                streamed=streamed,
                graphs=self.pins.get("graphs", graphs),
            )

    @cached_property
    def _savings(self) -> list[dict[str, Any]]:
        """Ways to keep activations, from the fastest on: first recomputation, then the rest."""
        roles = self.job.roles
        layers = max(role.shape.layers for role in roles if role.trained)
        counts = [min(n, layers) for n in self._either("recompute_blocks", range(layers + 1))]
        chunks = _MLP_CHUNKS if all(role.shape.separate_mlp for role in roles) else (1,)
        rest = [
            {"mlp_chunks": mlp, "offload_activations": offload, "head_tokens": head}
            for mlp, offload, head in product(
                self._either("mlp_chunks", chunks),
                self._either("offload_activations", (False, self.hardware.is_gpu)),
                self._either("head_tokens", _HEAD_TOKENS[self._base().attention]),
            )
        ]
        ways = [rest[0] | {"recompute_blocks": count} for count in counts]
        return ways + [way | {"recompute_blocks": counts[-1]} for way in rest[1:]]

    def _leanest(self, placement: Choices) -> list[Choices]:
        """The least of the device that a placement needs: with the host's help, and without."""
        lean = replace(placement, pack_tokens=self._pack_sizes[-1], **self._savings[-1])
        offloads = self._either("offload_activations", (self.hardware.is_gpu, False))
        return [replace(lean, offload_activations=offload) for offload in offloads]

    def _leanest_with_room(self, placement: Choices) -> Iterator[Plan]:
        valid = (choices for choices in self._leanest(placement) if not self._conflict(choices))
        return map(self._evaluate, takewhile(self._has_room, valid))

    @cached_property
    def _pack_sizes(self) -> Sequence[int]:
        job = self.job
        group = Sizes(job, self.hardware, Choices()).step_tokens // job.batch_size
        share = ceil_div(job.batch_size, self.hardware.ranks) * group
        sizes = _PACK_TOKENS[self._kind]
        if job.whole_groups:  # splitting it costs one more pass
            sizes = tuple(sorted([*sizes, group], reverse=True))
        least = job.longest(job.policy)
        return self._either("pack_tokens", [max(least, min(size, share)) for size in sizes])

    def _fitting(self, placement: Choices) -> Iterator[Plan]:
        """For each pack size, the first way to keep activations that fits, with the most cache."""
        ways = (replace(placement, **way) for way in self._savings)
        ladder = [choices for choices in ways if not self._conflict(choices)]
        most = ladder[-1].recompute_blocks
        partial = [choices for choices in ladder if choices.recompute_blocks < most]
        for pack_tokens in self._pack_sizes:

            def has_room(choices: Choices, pack_tokens: int = pack_tokens) -> bool:
                return self._has_room(replace(choices, pack_tokens=pack_tokens))

            for choices in filter(has_room, ladder[bisect_left(partial, True, key=has_room) :]):
                plan = self._evaluate(self._grow_cache(replace(choices, pack_tokens=pack_tokens)))
                if plan.fits:
                    yield plan
                    if self._crowds_out_rows(plan.choices):
                        continue
                # Only a way that uses less of the host could still help.
                if plan.fits or not choices.offload_activations:
                    break

    def _crowds_out_rows(self, choices: Choices) -> bool:
        """The graphs' pool stays through the update, which may leave it no room for more rows."""
        if not choices.graphs:
            return False
        wider = replace(choices, decode_rows=choices.decode_rows + _OVERBOOKING)
        update = Memory(Sizes(self.job, self.hardware, wider)).phases()["update"]
        return sum(update.values()) > self.hardware.capacity

    def _with_cache(self, choices: Choices, completions: int) -> Choices:
        if not self.job.online:
            return choices
        sizes = Sizes(self.job, self.hardware, choices)
        rows = min(_OVERBOOKING * completions, sizes.completions, _MOST_DECODE_ROWS[self._kind])
        tokens = self.pins.get("cache_tokens", sizes.cache_tokens_for(completions))
        if tokens < (least := sizes.cache_tokens_for(1)):
            raise InputError(
                f"--pin cache_tokens must be at least {least}, to hold one completion."
            )
        return replace(
            choices,
            cache_tokens=tokens - tokens % PAGE_TOKENS,
            decode_rows=self.pins.get("decode_rows", rows),
            keep_cache=self.pins.get("keep_cache", False),
        )

    def _grow_cache(self, choices: Choices) -> Choices:
        if not self.job.online:
            return choices
        wanted = Sizes(self.job, self.hardware, choices).completions
        counts = range(1, min(wanted, _MOST_DECODE_ROWS[self._kind]) + 1)
        count = _last_true(counts, lambda n: self._has_room(self._with_cache(choices, n)))
        choices = self._with_cache(choices, count)
        kept = replace(choices, keep_cache=self.pins.get("keep_cache", choices.graphs))
        return kept if self._has_room(kept) else choices


def _last_true(values: Sequence[int], holds: Callable[[int], bool]) -> int:
    """The last value that passes the test, given that the first does."""
    if holds(values[-1]):
        return values[-1]
    found = values[max(0, bisect_left(values, True, key=lambda value: not holds(value)) - 1)]
    return found if holds(found) else values[0]


def _excess(plan: Plan) -> float:
    hardware = plan.hardware
    shares = (plan.peak_bytes / hardware.capacity, plan.host_bytes / hardware.host_capacity)
    return sum(max(0.0, share - 1) for share in shares)
