"""Choosing how much of what a placement puts on the host comes back to the device."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from snugfit.planner.hardware import Hardware
from snugfit.planner.job import Job
from snugfit.planner.memory import Memory
from snugfit.planner.pins import Pins
from snugfit.planner.placements import streams_every_block
from snugfit.planner.plan import SHARE_LEVERS, Choices
from snugfit.planner.sizes import Sizes

# By what a byte on the host costs: a trip for each token, for each pack, and for each update.
_COSTLIEST_FIRST = (
    "generate_streamed_blocks",
    "host_gradients",
    "streamed_blocks",
    "host_masters",
    "host_moments",
)
_SHARE_STEPS = 100


@dataclass(frozen=True)
class Shares:
    job: Job
    hardware: Hardware
    pins: Pins

    def has_room(self, choices: Choices) -> bool:
        """On the device; the host is a separate question."""
        hardware, peak = self.hardware, self._memory(choices).peak()
        shared_host = hardware.host_capacity // hardware.per_machine
        return peak <= (
            hardware.capacity if hardware.is_gpu else min(hardware.capacity, shared_host)
        )

    def filling_the_device(self, choices: Choices) -> Choices:
        """Bring back all that there is room for. `choices` must have room."""
        for lever, values in self._free_levers(choices):
            choices = self._lowest_with_room(choices, lever, values)
        return choices

    def _lowest_with_room(self, choices: Choices, lever: str, values: Sequence[Any]) -> Choices:
        value = last_true(values, lambda each: self.has_room(replace(choices, **{lever: each})))
        return replace(choices, **{lever: value})

    def within_the_host(self, choices: Choices, share: float = 1.0) -> Choices:
        """Bring back only what this share of the host cannot hold."""

        def fits(choices: Choices) -> bool:
            return sum(self._memory(choices).host().values()) <= share * self.hardware.host_capacity

        for lever, values in self._free_levers(choices):
            if fits(choices):
                break
            lowered = [self._lowered(choices, lever, value) for value in values]
            choices = lowered[bisect_left(lowered, True, hi=len(lowered) - 1, key=fits)]
        return choices

    def streaming_fewer(self, choices: Choices) -> Iterator[Choices]:
        """With a half and a quarter of the blocks, which leaves activations less of the room."""
        if "streamed_blocks" in dict(self._free_levers(choices)):
            for part in (2, 4):
                yield replace(choices, streamed_blocks=choices.streamed_blocks // part)

    def _lowered(self, choices: Choices, lever: str, value: Any) -> Choices:
        changes = {lever: min(value, getattr(choices, lever))}
        # The host holds the blocks that either phase streams, so one count alone frees nothing.
        if lever == "generate_streamed_blocks" and "streamed_blocks" not in self.pins:
            changes["streamed_blocks"] = min(value, choices.streamed_blocks)
        return replace(choices, **changes)

    def all_back(self, choices: Choices) -> Choices:
        return replace(choices, **{lever: each[-1] for lever, each in self._free_levers(choices)})

    def _free_levers(self, choices: Choices) -> Iterator[tuple[str, Sequence[Any]]]:
        """Each with its values, from the present one down to zero."""
        for lever in _COSTLIEST_FIRST:
            value = getattr(choices, lever)
            if not value or lever in self.pins:
                continue
            if lever in SHARE_LEVERS:
                yield lever, [n / _SHARE_STEPS for n in range(round(value * _SHARE_STEPS), -1, -1)]
            elif not streams_every_block(self.pins):
                yield lever, range(value, -1, -1)

    def _memory(self, choices: Choices) -> Memory:
        return Memory(Sizes(self.job, self.hardware, choices))


def last_true(values: Sequence[Any], holds: Callable[[Any], bool]) -> Any:
    """The last value that passes the test, given that the first does."""
    if len(values) == 1 or holds(values[-1]):
        return values[-1]
    if not holds(values[1]):
        return values[0]
    return values[bisect_left(values, True, 2, len(values) - 1, key=lambda v: not holds(v)) - 1]
