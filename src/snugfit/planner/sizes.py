"""The sizes that follow from a job and a set of choices, for both the memory and the time model."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from snugfit.planner.hardware import Hardware
from snugfit.planner.job import Job, Role, TrunkSpec
from snugfit.planner.plan import Choices, HostShares
from snugfit.planner.storage import (
    CODES_PER_BYTE,
    HIGHEST_GATE_RANK,
    PAGE_TOKENS,
    ceil_div,
    group_size,
    padded_length,
    piece_size,
    round_up,
    slot_bytes,
)

FP32 = 4
MASTER_BYTES = {"bf16": 2, "fp16": 4, "fp32": 0}
"""What an fp32 master takes beside its weight."""
MOMENT_BYTES = {"adamw": 8.0, "adamw8bit": 2.125, "rmsprop": 4.0, "sgd": 0.0}


class StateLayout(NamedTuple):
    """How one rank holds one model's training state."""

    weights: float
    piece: int
    on_host: HostShares
    backlog_bytes: int
    """Of gradients that may wait for the host link: one block's."""


@dataclass(frozen=True)
class Sizes:
    job: Job
    hardware: Hardware
    choices: Choices

    @cached_property
    def element(self) -> int:
        """Bytes of one number in the compute type."""
        return FP32 if self.choices.precision == "fp32" else 2

    @cached_property
    def trunks(self) -> tuple[TrunkSpec, ...]:
        return self.job.trunks(self.choices.reference)

    @cached_property
    def roles(self) -> list[tuple[Role, TrunkSpec]]:
        return [(role, trunk) for trunk in self.trunks for role in trunk.roles]

    @cached_property
    def trained(self) -> list[tuple[Role, TrunkSpec]]:
        return [(role, trunk) for role, trunk in self.roles if role.trained]

    @cached_property
    def scored(self) -> list[tuple[Role, TrunkSpec]]:
        """Those that make a pass without gradients in a step of the longest rows."""
        job = self.job
        splits_groups = job.whole_groups and self.trees_of_a_group(job.policy) > 1
        return self.roles if job.scores_policy or splits_groups else self.roles[1:]

    def fuses_mlp(self, role: Role) -> bool:
        """Whether a role's MLPs run as a whole with its adapter, and so keep no states."""
        if not (self.choices.compile and role.shape.plain_gate):
            return False
        quantised = any(trunk.quantize and own.name == role.name for own, trunk in self.roles)
        return not quantised and 0 < self.job.adapter_rank(role) <= HIGHEST_GATE_RANK

    def trees_of_a_group(self, role: Role) -> int:
        """Into how many parts a prompt's responses are split, at their limits."""
        room = self.unpadded_pack_tokens(role) - (self.job.prompt_tokens - 1)
        return ceil_div(self.job.responses, max(1, room // (self.job.response_tokens + 1)))

    def block_bytes(self, trunk: TrunkSpec) -> float:
        """One whole block's matrices, as they rest."""
        shape = trunk.shape
        if trunk.quantize is None:
            return shape.block_weights * self.element
        linear = sum(outputs * inputs for outputs, inputs in shape.linears)
        scales = sum(outputs * inputs // group_size(inputs) for outputs, inputs in shape.linears)
        unquantised = scales + shape.block_weights - linear
        return linear / CODES_PER_BYTE[trunk.quantize] + unquantised * self.element

    def sharded_bytes(self, trunk: TrunkSpec) -> float:
        """All that is divided among a team's ranks."""
        return trunk.shape.layers * self.block_bytes(trunk) + trunk.end_weights * self.element

    def resting_bytes(self, trunk: TrunkSpec) -> float:
        small = trunk.shape.small_weights * self.element
        return self.sharded_bytes(trunk) / self.choices.shards + small

    def trained_weights(self, role: Role, trunk: TrunkSpec, shards: int | None = None) -> float:
        """How many of a role's trained numbers one rank holds."""
        shape = role.shape
        if self.job.adapter_rank(role):
            return self.job.adapter_weights(role)
        large = shape.layers * shape.block_weights + trunk.end_weights
        return large / (shards or self.choices.shards) + shape.small_weights

    def state_layout(self, role: Role, trunk: TrunkSpec) -> StateLayout:
        weights = self.trained_weights(role, trunk)
        block = role.shape.block_weights / self.choices.shards
        backlog = block if trunk.trained else weights / role.shape.layers
        piece = piece_size(weights, self.hardware.is_gpu)
        shares = self.choices.host_shares(role.name)
        return StateLayout(weights, piece, shares, int(backlog * self.element))

    @cached_property
    def state_layouts(self) -> list[StateLayout]:
        return [self.state_layout(*pair) for pair in self.trained]

    @cached_property
    def state_bytes(self) -> tuple[float, float]:
        """Of a master and of the moments, for each trained weight."""
        return MASTER_BYTES[self.choices.precision], MOMENT_BYTES[self.job.optimizer]

    @cached_property
    def resident_state(self) -> tuple[float, float]:
        """The bytes of masters and of moments that rest on the device."""
        master, moments = self.state_bytes
        return (
            master * sum(s.weights * (1 - s.on_host.masters) for s in self.state_layouts),
            moments * sum(s.weights * (1 - s.on_host.moments) for s in self.state_layouts),
        )

    @cached_property
    def slot_bytes(self) -> int:
        """Zero where no state passes between the host and the device."""
        layouts = self.state_layouts
        stages = self.job.averages_weights or any(any(layout.on_host) for layout in layouts)
        return slot_bytes(max(layout.piece for layout in layouts)) * stages

    def movable_bytes(self, trunk: TrunkSpec) -> float:
        """Of this rank's weights, those that are on the host while the model is idle."""
        if trunk.name in self.choices.parked:
            return self.sharded_bytes(trunk) / self.choices.shards
        return self._block_shards(trunk, max(self.choices.streamed_counts(trunk.name)))

    def streamed_bytes(self, trunk: TrunkSpec, *, generating: bool = False) -> float:
        """Of those, what is away even while it runs. Two streamed blocks are there at a time."""
        counts = self.choices.streamed_counts(trunk.name)
        count = min(counts.generation if generating else counts.packs, trunk.shape.layers)
        return self._block_shards(trunk, max(0, count - 2))

    def _block_shards(self, trunk: TrunkSpec, count: int) -> float:
        if not count:
            return 0.0
        return min(count, trunk.shape.layers) * self.block_bytes(trunk) / self.choices.shards

    @cached_property
    def step_tokens(self) -> int:
        """Over all ranks, with each prompt counted once."""
        job = self.job
        return job.batch_size * (job.prompt_tokens - 1 + job.responses * (job.response_tokens + 1))

    def unpadded_pack_tokens(self, role: Role) -> int:
        """The longest row that a role can meet: a sequence over the budget is a pack alone."""
        job = self.job
        unit, everything = job.longest(role), self.step_tokens
        if role.retokenises:
            everything = job.batch_size * job.responses * unit
        return max(unit, min(self.choices.pack_tokens, everything))

    def pack_tokens(self, role: Role) -> int:
        tokens = self.unpadded_pack_tokens(role)
        return padded_length(tokens) if self.choices.tuned else tokens

    def recomputed(self, role: Role) -> int:
        return min(self.choices.recompute_blocks, role.shape.layers)

    @cached_property
    def decoding_team(self) -> int:
        """How many ranks decode the same completions together."""
        return self.choices.shards if self.choices.generate == "shards" else 1

    @cached_property
    def completions(self) -> int:
        """How many a decoding team generates in a step."""
        job = self.job
        return ceil_div(job.batch_size * job.responses * self.decoding_team, self.hardware.ranks)

    @cached_property
    def cache_token_bytes(self) -> int:
        shape = self.job.policy.shape
        kv_heads = ceil_div(shape.kv_heads, self.decoding_team)
        return 2 * shape.layers * kv_heads * shape.head_dim * self.element

    @cached_property
    def prefills_whole_packs(self) -> bool:
        """With more than prompts: after a pre-emption or a switch of RoPE's frequencies, or to
        prove a long portable step."""
        is_short = self.choices.cache_tokens < self.cache_tokens_for(self.completions)
        return is_short or not self.choices.tuned or not self.job.policy.shape.static

    def cache_tokens_for(self, completions: int) -> int:
        """Room for this many neighbouring completions at their limits, and the scratch page."""
        job = self.job
        straddles = completions > 1 and self.completions % job.responses > 0
        stems = min(job.batch_size, ceil_div(completions, job.responses) + straddles)
        return (
            stems * round_up(job.prompt_tokens - 1, PAGE_TOKENS)
            + completions * round_up(job.response_tokens, PAGE_TOKENS)
            + PAGE_TOKENS
        )
