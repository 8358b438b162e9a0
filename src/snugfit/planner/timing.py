"""The time model: seconds a step by phase, from arithmetic, bytes moved and launches."""

from dataclasses import dataclass
from functools import cached_property

from snugfit.planner.job import Role, TrunkSpec
from snugfit.planner.memory import OPTIMIZER_STATE
from snugfit.planner.sizes import FP32, Sizes
from snugfit.planner.storage import HIGHEST_FUSED_RANK, ceil_div

# Shares of the card's best rate that whole passes reach.
COMPILED_EFFICIENCY = 0.72
UNCOMPILED_EFFICIENCY = 0.5
ATTENTION_EFFICIENCY = {"tuned": 0.4, "portable": 0.1}
DECODE_EFFICIENCY = 0.8
FP32_SLOWDOWN = {"gpu": 12, "cpu": 2}

# Seconds that a block takes however few its tokens are.
BLOCK_LAUNCH = 4e-4
GRAPHED_BLOCK = 4e-5
GRAPHED_ADAPTERS = 6e-5
EXCHANGE_LATENCY = 2e-5
ADAPTED_BLOCK_LAUNCH = 2.5e-3
"""For one training pass with LoRA's many small products, on the slowest host measured."""

HOST_MEMORY_RATE = 60e9
NETWORK_RATE = 25e9
"""Bytes a second from one GPU to another machine."""
EIGHT_BIT_SLOWDOWN = 6
"""How many times as long as AdamW's the 8-bit step takes, for its conversions."""


@dataclass(frozen=True)
class Timing:
    sizes: Sizes

    def phases(self) -> dict[str, float]:
        sizes, job = self.sizes, self.sizes.job
        seconds = {
            "generate": self._generate() if job.online else 0.0,
            "score": sum(self._forward(*pair) + self._unpark(pair[1]) for pair in sizes.scored),
            "update": job.update_epochs * sum(self._update(*pair) for pair in sizes.trained),
            "optimizer": job.updates * sum(self._step(*pair) for pair in sizes.trained),
        }
        return {phase: value for phase, value in seconds.items() if value}

    @cached_property
    def _flops(self) -> float:
        hardware = self.sizes.hardware
        slowdown = FP32_SLOWDOWN["gpu" if hardware.is_gpu else "cpu"]
        return hardware.card.teraflops * 1e12 / (slowdown if self.sizes.element == FP32 else 1)

    @cached_property
    def _memory_rate(self) -> float:
        return self.sizes.hardware.card.memory_rate * 1e9

    @cached_property
    def _host_rate(self) -> float:
        return self.sizes.hardware.card.host_rate * 1e9

    def _peer_rate(self, ranks: int) -> float:
        hardware = self.sizes.hardware
        rate = hardware.card.peer_rate * 1e9
        return rate if ranks <= hardware.per_machine else min(rate, NETWORK_RATE)

    def _packs(self, role: Role) -> tuple[int, float]:
        """How many packs a rank runs in one pass, and their tokens in all."""
        sizes, job = self.sizes, self.sizes.job
        budget = sizes.pack_tokens(role)
        stem, branch = job.prompt_tokens - 1, job.response_tokens + 1
        stems = sizes.trees_of_a_group(role)
        tokens = job.batch_size * (stems * stem + job.responses * branch)
        trees = ceil_div(job.batch_size * stems, sizes.hardware.ranks)
        tree = tokens / (job.batch_size * stems)
        return ceil_div(trees, max(1, int(budget // tree))), trees * tree

    def _blocks(self, role: Role, tokens: float) -> float:
        """One forward pass through all blocks."""
        shape, choices = role.shape, self.sizes.choices
        linear = 2 * sum(outputs * inputs for outputs, inputs in shape.linears)
        attention = 2 * shape.query_width * self.sizes.job.longest(self.sizes.job.policy)
        work = linear / (COMPILED_EFFICIENCY if choices.compile else UNCOMPILED_EFFICIENCY)
        work += attention / ATTENTION_EFFICIENCY[choices.attention]
        seconds = work / self._flops
        if self.sizes.job.adapter_rank(role):  # its products are bound by memory
            traffic = sum(2 * outputs + inputs for outputs, inputs in shape.linears)
            if self.sizes.fuses_mlp(role):
                traffic -= 2 * shape.mlp_opening_width + shape.mlp_width
            seconds += traffic * self.sizes.element / self._memory_rate
        return shape.layers * tokens * seconds

    def _head(self, role: Role, tokens: float) -> float:
        if role.head == "scalar":
            return 0.0
        sizes, job, shape = self.sizes, self.sizes.job, role.shape
        tokens *= job.batch_size * job.responses * job.response_tokens / sizes.step_tokens
        product = 2 * shape.embedding / (self._flops * COMPILED_EFFICIENCY)
        rereading = shape.embedding * sizes.element / sizes.choices.head_tokens
        logits = shape.vocabulary * (2 * sizes.element if sizes.choices.tuned else 12 * FP32)
        return tokens * (product + (rereading + logits) / self._memory_rate)

    def _fetching(self, trunk: TrunkSpec) -> float:
        """What one pass over one pack waits for its weights, if nothing hides it."""
        sizes, shards = self.sizes, self.sizes.choices.shards
        seconds = sizes.sharded_bytes(trunk) * (1 - 1 / shards) / self._peer_rate(shards)
        if trunk.name in sizes.choices.streamed:
            seconds += sizes.sharded_bytes(trunk) / shards / self._host_rate
        return seconds

    def _per_pack(self, trunk: TrunkSpec) -> float:
        """Reading the weights, which a small pack cannot hide, and unpacking quantised ones."""
        sizes, shape = self.sizes, trunk.shape
        touches = 1 + (trunk.quantize is not None) + 2 * (sizes.choices.shards > 1)
        weights = shape.layers * shape.block_weights * sizes.element
        return touches * weights / self._memory_rate + shape.layers * BLOCK_LAUNCH / 4

    def _forward(self, role: Role, trunk: TrunkSpec) -> float:
        packs, tokens = self._packs(role)
        compute = self._blocks(role, tokens) + self._head(role, tokens)
        return _overlapped(compute, packs * self._fetching(trunk)) + packs * self._per_pack(trunk)

    def _update(self, role: Role, trunk: TrunkSpec) -> float:
        sizes, choices = self.sizes, self.sizes.choices
        packs, tokens = self._packs(role)
        recomputed = sizes.recomputed(role) / role.shape.layers
        passes = (3 if trunk.trained else 2) + recomputed + 0.7 * (choices.mlp_chunks > 1)
        compute = passes * self._blocks(role, tokens)
        compute += (4 if trunk.trained else 2) * self._head(role, tokens)
        transfers = packs * self._fetching(trunk) * (4 if trunk.trained else 2)
        if choices.offload_activations:
            inputs = tokens * sizes.recomputed(role) * role.shape.hidden * sizes.element
            transfers += 2 * inputs / self._host_rate

        weights = sizes.trained_weights(role, trunk)
        accumulated = weights * (sizes.element + 2 * FP32)
        collect = accumulated / self._memory_rate
        launch = self._adapted_launch(role)
        if role.name in choices.host_optimizer:
            collect = weights * sizes.element / self._host_rate + accumulated / self._host_share
            collect += launch  # the GPU waits while each small gradient is copied
        overhead = packs * (passes * self._per_pack(trunk) + collect)
        # With small packs the GPU outruns the host, and recomputing in larger ones is faster.
        seconds = max(_overlapped(compute, transfers) + overhead, packs * passes * launch)
        return seconds + self._unpark(trunk)

    def _adapted_launch(self, role: Role) -> float:
        """The host's part of one training pass over one pack, where an adapter makes it matter."""
        matters = self.sizes.hardware.is_gpu and self.sizes.job.adapter_rank(role) > 0
        return role.shape.layers * ADAPTED_BLOCK_LAUNCH * matters

    @cached_property
    def _host_share(self) -> float:
        return HOST_MEMORY_RATE / self.sizes.hardware.per_machine

    def _step(self, role: Role, trunk: TrunkSpec) -> float:
        sizes, hardware = self.sizes, self.sizes.hardware
        weights = sizes.trained_weights(role, trunk)
        traffic = weights * (7 * FP32 + 2 * OPTIMIZER_STATE[sizes.job.optimizer] + sizes.element)
        if sizes.job.optimizer == "adamw8bit":
            traffic *= EIGHT_BIT_SLOWDOWN
        if role.name in sizes.choices.host_optimizer:
            seconds = traffic / self._host_share + weights * sizes.element / self._host_rate
        else:
            seconds = traffic / self._memory_rate
        copies = hardware.ranks // (sizes.choices.shards if trunk.trained else 1)
        return seconds + 2 * weights * FP32 * (1 - 1 / copies) / self._peer_rate(hardware.ranks)

    def _unpark(self, trunk: TrunkSpec) -> float:
        if trunk.name not in self.sizes.choices.parked:
            return 0.0
        return (1 + trunk.trained) * self.sizes.resting_bytes(trunk) / self._host_rate

    def _generate(self) -> float:
        sizes, job, choices = self.sizes, self.sizes.job, self.sizes.choices
        role, trunk = sizes.roles[0]
        shape, team = role.shape, sizes.decoding_team
        cached = sizes.cache_tokens_for(sizes.completions)
        waves = max(ceil_div(sizes.completions, choices.decode_rows), cached / choices.cache_tokens)
        rows = sizes.completions / waves

        weights = shape.layers * sizes.block_bytes(trunk) + shape.embedding * sizes.element
        if trunk.quantize is not None:
            weights += 2 * shape.layers * shape.block_weights * sizes.element
        history = rows * (job.prompt_tokens + job.response_tokens / 2) * sizes.cache_token_bytes
        reading = weights / team + history * (1 if choices.tuned else 3)
        step = max(
            reading / (self._memory_rate * DECODE_EFFICIENCY),
            (self._blocks(role, rows) + 2 * rows * shape.embedding / self._flops) / team,
        )
        fused_rank = HIGHEST_FUSED_RANK if choices.compile and trunk.quantize is None else 0
        launch = GRAPHED_BLOCK + GRAPHED_ADAPTERS * (job.adapter_rank(role) > fused_rank)
        step += shape.layers * (launch if choices.graphs else BLOCK_LAUNCH)
        if team > 1:
            exchanged = 2 * rows * shape.hidden * sizes.element / self._peer_rate(team)
            step += 2 * shape.layers * (EXCHANGE_LATENCY + exchanged)
        if trunk.name in choices.streamed:
            step += sizes.sharded_bytes(trunk) / self._host_rate

        prompts = ceil_div(sizes.completions, job.responses) * job.prompt_tokens
        seconds = waves * job.response_tokens * step + self._blocks(role, prompts) / team
        gathers = choices.shards > 1 and team == 1
        if choices.graphs and (gathers or not choices.keep_cache):
            seconds += 2 * shape.layers * BLOCK_LAUNCH  # capturing the graphs again
        return seconds + (self._fetching(trunk) if gathers else 0.0)


def _overlapped(compute: float, transfers: float) -> float:
    """Transfers run beside the arithmetic, and never quite for free."""
    return max(compute, transfers) + 0.1 * min(compute, transfers)
