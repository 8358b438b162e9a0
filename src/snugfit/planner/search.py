"""Finding the fastest choices that fit. A pure function of the job, the hardware and the pins."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product, takewhile
from typing import Any

from snugfit.errors import InputError
from snugfit.kernels import ceil_div
from snugfit.kernels.attention import PAGE_TOKENS
from snugfit.planner.hardware import Hardware
from snugfit.planner.job import Job
from snugfit.planner.memory import Memory
from snugfit.planner.pins import Pins, check_pins, conflict, either
from snugfit.planner.placements import base_choices, placements
from snugfit.planner.plan import SHARE_LEVERS, Choices, Plan
from snugfit.planner.shares import Shares, last_true
from snugfit.planner.sizes import Sizes
from snugfit.planner.timing import Timing

# Larger packs and decode batches than these gain nothing measurable.
_PACK_TOKENS = {"gpu": (16384, 12288, 8192, 4096, 2048, 1024, 256), "cpu": (2048, 512, 128)}
# Where all weights train, each byte that a smaller pack frees holds state, so finer steps pay.
_FINER_PACK_TOKENS = (6144, 3072)
_MOST_DECODE_ROWS = {"gpu": 512, "cpu": 64}
_HEAD_TOKENS = {"tuned": (2048, 256), "portable": (128, 32)}
_MLP_CHUNKS = (1, 4, 16)
# Completions seldom all reach the limit, so this many times as many start as surely fit.
_OVERBOOKING = 2
# The host's link and memory are shared with other work, so a plan must gain this much by them.
_HOST_HANDICAP = 1.03
# Locked pages cannot be swapped, so a plan must gain this much to take the host's last twentieth.
_FULL_HOST, _FULL_HOST_HANDICAP = 0.95, 1.1
# Kept logits must gain this much before the search runs again, to find room for them.
_WORTH_MAKING_ROOM = 1.03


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
    memory, seconds = Memory(sizes), _seconds(job, hardware, choices)
    kernels = {trunk.name: sizes.kernels(trunk) for trunk in sizes.trunks}
    general = {trunk.name: trunk.shape.general for trunk in sizes.trunks if trunk.shape.general}
    at: Any = "mean" if job.mean_tokens else "longest"
    at = "expected" if job.expected_response_tokens else at
    return Plan(
        hardware,
        choices,
        kernels,
        memory.phases(),
        memory.host(),
        memory.disk(),
        seconds,
        at,
        general,
    )


def _seconds(job: Job, hardware: Hardware, choices: Choices) -> dict[str, float]:
    return Timing(Sizes(job.usual, hardware, choices)).phases()


@dataclass(frozen=True)
class _Search:
    job: Job
    hardware: Hardware
    pins: Pins

    def run(self) -> Plan:
        best = self._fastest("replica")
        if best is None or not self._has_room_to_spare(best):
            best = self._fastest("shards", best)
        if best is not None:
            return self._keeping_logits(best)
        leanest = [choices for each in self._placements for choices in self._leanest(each)]
        if valid := [choices for choices in leanest if self._conflict(choices) is None]:
            return min(map(self._evaluate, valid), key=_excess)
        raise InputError(f"The pinned levers do not go together: {self._conflict(leanest[0])}.")

    def plans_with_room(self) -> Iterator[Plan]:
        for placement in self._placements:
            yield from self._leanest_with_room(placement)

    def _fastest(self, generate: str, best: Plan | None = None) -> Plan | None:
        """Branch and bound: whatever could not beat the best so far is not fitted at all."""

        def could_win(choices: Choices) -> bool:
            return best is None or self._least_cost(choices) < _cost(best)

        for placement in self._placements:
            if placement.generate != generate or self._conflict(self._leanest(placement)[-1]):
                continue
            sizes = [n for n in self._pack_sizes if could_win(self._wished(placement, n))]
            leanest = self._leanest_with_room(placement) if sizes else ()
            if (lean := next((plan for plan in leanest if plan.fits), None)) is None:
                continue
            starts = product(self._starts(placement), sizes)
            fitted = (self._fitting(start, size, could_win) for start, size in starts)
            for plan in chain(*fitted, [lean]):
                best = min(best or plan, plan, key=_cost)
        return best

    def _starts(self, placement: Choices) -> Iterable[Choices]:
        """How much is on the host when activations are given their room."""
        shares = self._shares
        starts = [shares.within_the_host(placement, part) for part in (_FULL_HOST, 1)]
        return dict.fromkeys([*starts, *shares.streaming_fewer(starts[0])])

    def _wished(self, placement: Choices, pack_tokens: int) -> Choices:
        """With no activation saved the slow way, and room for every completion."""
        choices = replace(placement, pack_tokens=pack_tokens, **self._savings[0])
        return self._with_cache(choices, self._most_completions(choices))

    def _least_cost(self, choices: Choices) -> float:
        """If the device turned out to have room for all that may come back from the host."""
        hoped = replace(self._shares.all_back(choices), keep_cache=True)
        return sum(_seconds(self.job, self.hardware, hoped).values()) * _handicap(choices)

    @cached_property
    def _placements(self) -> list[Choices]:
        return [
            self._with_cache(each, 1) for each in placements(self.job, self.hardware, self.pins)
        ]

    @cached_property
    def _shares(self) -> Shares:
        return Shares(self.job, self.hardware, self.pins)

    @property
    def _kind(self) -> str:
        return "gpu" if self.hardware.is_gpu else "cpu"

    def _conflict(self, choices: Choices) -> str | None:
        return conflict(self.job, self.hardware, choices)

    def _evaluate(self, choices: Choices) -> Plan:
        return evaluate(self.job, self.hardware, choices)

    def _has_room_to_spare(self, plan: Plan) -> bool:
        """For a whole policy and all the cache it can use. Decoding from the shards waits on the
        network twice a block, so it is then never worth the risk."""
        choices = plan.choices
        sizes = Sizes(self.job, self.hardware, choices)
        free = plan.capacity_bytes - sum(plan.phases.get("generate", {}).values())
        if choices.fp8 and free < sizes.all_blocks_bytes(sizes.sampled, 1):
            return False  # It fits only for being rounded, and may be slower than bf16's shards.
        wanted = sizes.cache_tokens_for(self._most_completions(choices))
        return not choices.generate_streamed_blocks and choices.cache_tokens >= wanted

    @cached_property
    def _savings(self) -> list[dict[str, Any]]:
        """Ways to keep activations, from the fastest on: first recomputation, then the rest."""
        roles = self.job.roles
        layers = max((role.shape.layers for role in roles if role.trained), default=0)
        counts = [min(n, layers) for n in either(self.pins, "recompute_blocks", range(layers + 1))]
        chunks = _MLP_CHUNKS if self.job.can_chunk_mlps else (1,)
        heads = _HEAD_TOKENS[base_choices(self.job, self.hardware, self.pins).attention]
        rest = [
            {"mlp_chunks": mlp, "offload_activations": offload, "head_tokens": head}
            for mlp, offload, head in product(
                either(self.pins, "mlp_chunks", chunks),
                either(self.pins, "offload_activations", (False, self.hardware.is_gpu)),
                either(self.pins, "head_tokens", heads),
            )
        ]
        ways = [rest[0] | {"recompute_blocks": count} for count in counts]
        return ways + [way | {"recompute_blocks": counts[-1]} for way in rest[1:]]

    def _leanest(self, placement: Choices) -> list[Choices]:
        """The least of the device that a placement needs: with the host's help, and without."""
        lean = replace(placement, pack_tokens=self._pack_sizes[-1], **self._savings[-1])
        offloads = either(self.pins, "offload_activations", (self.hardware.is_gpu, False))
        return [replace(lean, offload_activations=offload) for offload in offloads]

    def _leanest_with_room(self, placement: Choices) -> Iterator[Plan]:
        valid = (choices for choices in self._leanest(placement) if not self._conflict(choices))
        for choices in takewhile(self._shares.has_room, valid):
            yield self._evaluate(choices)
            if (fuller := self._shares.filling_the_device(choices)) != choices:
                yield self._evaluate(fuller)

    @cached_property
    def _pack_sizes(self) -> Sequence[int]:
        job = self.job
        group = Sizes(job, self.hardware, Choices()).step_tokens // job.batch_size
        share = ceil_div(job.batch_size, self.hardware.ranks) * group
        sizes = list(_PACK_TOKENS[self._kind])
        if self.hardware.is_gpu and job.trains_base(job.policy):
            sizes += _FINER_PACK_TOKENS
        if job.whole_groups:  # splitting it costs one more pass
            sizes.append(group)
        sizes.sort(reverse=True)
        least = job.longest(job.policy)
        if not job.packed:
            return [least]
        return either(self.pins, "pack_tokens", [max(least, min(size, share)) for size in sizes])

    def _fitting(
        self, placement: Choices, pack_tokens: int, could_win: Callable[[Choices], bool]
    ) -> Iterator[Plan]:
        """With the first way to keep activations that fits. The cache takes what room is left,
        and after it the weights and state that were to rest on the host."""
        for way in self._ways_with_room(replace(placement, pack_tokens=pack_tokens)):
            choices = self._grow_cache(way)
            if could_win(choices):
                plan = self._evaluate(self._keep_cache(self._shares.filling_the_device(choices)))
                if plan.fits:
                    yield plan
                elif choices.offload_activations:  # a way that spares the host could still fit
                    continue
            if not self._crowds_out_rows(choices):
                return

    def _ways_with_room(self, placement: Choices) -> Iterator[Choices]:
        shares = self._shares
        ways = [replace(placement, **way) for way in self._savings]
        ways = [way for way in ways if not self._conflict(way)]

        def placed(way: Choices) -> Choices:
            return shares.within_the_host(way) if way.offload_activations else way

        # Memory falls with each recomputed block, so that part of the list can be bisected.
        partial = sum(way.recompute_blocks < ways[-1].recompute_blocks for way in ways)
        first = bisect_left(ways, True, hi=partial, key=lambda way: shares.has_room(placed(way)))
        return filter(shares.has_room, map(placed, ways[first:]))

    def _crowds_out_rows(self, choices: Choices) -> bool:
        """The graphs' pool stays through the update, which may leave it no room for more rows."""
        if not (choices.graphs and self.job.policy.trained):
            return False
        wider = replace(choices, decode_rows=choices.decode_rows + _OVERBOOKING)
        update = Memory(Sizes(self.job, self.hardware, wider)).phases()["update"]
        return sum(update.values()) > self.hardware.capacity

    def _with_cache(self, choices: Choices, completions: int) -> Choices:
        if not self.job.online:
            return choices
        sizes = Sizes(self.job, self.hardware, choices)
        overbooking = max(_OVERBOOKING, self.job.response_tokens // self.job.usual.response_tokens)
        rows = min(overbooking * completions, sizes.completions, _MOST_DECODE_ROWS[self._kind])
        if self.job.policy.shape.general:  # whose rows cannot give up their room
            rows = completions = self.pins.get("decode_rows", completions)
        tokens = self.pins.get("cache_tokens", sizes.cache_tokens_for(completions))
        if tokens < (least := sizes.cache_tokens_for(1)):
            raise InputError(
                f"--pin cache_tokens must be at least {least}, to hold one completion."
            )
        tokens -= tokens % PAGE_TOKENS
        rows, ring = self.pins.get("decode_rows", rows), self.job.policy.shape.ring
        return replace(
            choices,
            cache_tokens=tokens,
            window_tokens=min(tokens, sizes.cache_tokens_for(rows, ring)) if ring else 0,
            decode_rows=rows,
            keep_cache=self.pins.get("keep_cache", False),
        )

    def _most_completions(self, choices: Choices) -> int:
        wanted = Sizes(self.job, self.hardware, choices).completions
        return min(wanted, _MOST_DECODE_ROWS[self._kind])

    def _grow_cache(self, choices: Choices) -> Choices:
        if not self.job.online:
            return choices
        counts = range(1, self._most_completions(choices) + 1)
        count = last_true(counts, lambda n: self._shares.has_room(self._with_cache(choices, n)))
        return self._with_cache(choices, count)

    def _keeping_logits(self, plan: Plan) -> Plan:
        """With room for a whole pack's logits, a trained head does not compute them twice."""
        job, choices = self.job, plan.choices
        if "head_tokens" in self.pins or not (choices.tuned and job.trains_base(job.policy)):
            return plan
        kept = self._with_whole_head(choices)
        if not kept.fits and _cost(kept) * _WORTH_MAKING_ROOM < _cost(plan):
            pins = {**self.pins, "head_tokens": kept.choices.head_tokens}
            other = replace(self, pins=pins)._fastest(choices.generate, plan)
            kept = self._with_whole_head((other or plan).choices)
        return kept if kept.fits and _cost(kept) < _cost(plan) else plan

    def _with_whole_head(self, choices: Choices) -> Plan:
        whole = Sizes(self.job, self.hardware, choices).pack_tokens(self.job.policy)
        return self._evaluate(replace(choices, head_tokens=whole))

    def _keep_cache(self, choices: Choices) -> Choices:
        kept = replace(choices, keep_cache=self.pins.get("keep_cache", choices.graphs))
        return kept if kept != choices and self._shares.has_room(kept) else choices


def _cost(plan: Plan) -> float:
    fills_host = plan.hardware.is_gpu and plan.host_bytes > _FULL_HOST * plan.hardware.host_capacity
    return plan.step_seconds * _handicap(plan.choices) * (_FULL_HOST_HANDICAP if fills_host else 1)


def _handicap(choices: Choices) -> float:
    shares = (getattr(choices, lever) for lever in SHARE_LEVERS)
    return _HOST_HANDICAP if any(shares) or choices.streamed or choices.park_optimizer else 1


def _excess(plan: Plan) -> float:
    hardware = plan.hardware
    shares = (plan.peak_bytes / hardware.capacity, plan.host_bytes / hardware.host_capacity)
    return sum(max(0.0, share - 1) for share in shares)
