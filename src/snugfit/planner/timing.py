"""The time model: seconds a step by phase, from arithmetic, bytes moved and launches."""

import math
from dataclasses import dataclass
from functools import cached_property

from snugfit.kernels import ceil_div
from snugfit.kernels.segments import CHUNK_TOKENS
from snugfit.planner.job import Role, TrunkSpec
from snugfit.planner.sizes import FP32, Sizes
from snugfit.planner.vision import TowerCosts

# Shares of the card's best rate that whole passes reach.
COMPILED_EFFICIENCY = 0.72
UNCOMPILED_EFFICIENCY = 0.5
ATTENTION_EFFICIENCY = {"tuned": 0.4, "portable": 0.1}
DECODE_EFFICIENCY = 0.92
DIRECT_BYTES, DIRECT_BYTES_A_ROW = 1.0, 0.014
"""Unpacking a weight in registers and multiplying by it takes as long as reading this much."""
ROUTING_EVENNESS = 0.5
"""A step's rows favour the same experts. This is the shape of that skew, fitted to `grpo-moe`."""
FP8_SAVING = 0.54
"""Of a matmul's time at the best rate. bf16 reaches 0.86 of that rate, and FP8 1.6 times it."""
FP8_ROUNDING_BYTES = {"compiled": 1.5, "uncompiled": 12}
"""Moved to round a matmul's factors, for each of its inputs and outputs."""
FP8_COPY_BYTES = 18
"""Moved for each weight of a rollout's copy."""
FP32_SLOWDOWN = {"gpu": 12, "cpu": 2}
RECURRENCE_PASSES = {"tuned": 16, "portable": 160}
"""A recurrent layer takes as long for a chunk of tokens as moving its state this many times."""

# Seconds that a block takes however few its tokens are.
BLOCK_LAUNCH = 4e-4
GRAPHED_BLOCK = 2.5e-5
GRAPHED_ADAPTERS = 6e-5
GRAPHED_ROUTING = 5e-5
EXCHANGE_LATENCY = 2e-5
ADAPTED_BLOCK_LAUNCH = 2.5e-3
"""For one training pass with LoRA's many small products, on the slowest host measured."""
PIECE_LAUNCH = 6e-5
"""For one piece of an optimizer's step."""

NETWORK_RATE = 25e9
"""Bytes a second from one GPU to another machine."""
PORTABLE_STEP_PASSES = {"adamw": 2, "adamw8bit": 10, "rmsprop": 3, "sgd": 2}
"""How many times as many bytes as the fused kernel plain PyTorch moves."""


@dataclass(frozen=True)
class Timing:
    sizes: Sizes

    def phases(self) -> dict[str, float]:
        sizes, job = self.sizes, self.sizes.job
        seconds = {
            "generate": self._generate() if job.online else 0.0,
            "score": sum(self._forward(*pair) + self._unpark(pair[1]) for pair in sizes.scored),
            "update": sum(
                job.update_epochs * self._update(role, trunk)
                + job.updates * (1 + trunk.trained) * self._unpark(trunk)
                for role, trunk in sizes.trained
            ),
            "optimizer": job.updates * sum(self._step(*pair) for pair in sizes.trained),
        }
        for role, trunk in sizes.roles:
            for phase, passes in TowerCosts(sizes, role, trunk).passes().items():
                seconds[phase] += passes * self._encode(role, trunk)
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

    def _link(self, up: float, down: float) -> float:
        """Seconds for these bytes to the device and from it, at the same time."""
        return (min(up, down) / self.sizes.hardware.card.duplex + abs(up - down)) / self._host_rate

    def _peer_rate(self, ranks: int) -> float:
        hardware = self.sizes.hardware
        rate = hardware.card.peer_rate * 1e9
        return rate if ranks <= hardware.per_machine else min(rate, NETWORK_RATE)

    def _packs(self, role: Role) -> tuple[int, float]:
        """How many packs a rank runs in one pass, and their tokens in all."""
        sizes, job = self.sizes, self.sizes.job
        budget = sizes.pack_tokens(role)
        stem, branch = job.prefix_tokens, job.response_tokens + 1
        stems = sizes.trees_of_a_group(role)
        tokens = job.batch_size * (stems * stem + job.responses * branch)
        trees = ceil_div(job.batch_size * stems, sizes.hardware.ranks)
        tree = tokens / (job.batch_size * stems)
        if role.shape.general:
            return trees, trees * tree
        if job.mean_tokens and not job.online:  # rows of many lengths leave few gaps
            return min(trees, math.ceil(trees * tree / budget)), trees * tree
        return ceil_div(trees, max(1, int(budget // tree))), trees * tree

    def _blocks(self, role: Role, tokens: float) -> float:
        """One forward pass through all blocks."""
        shape, choices = role.shape, self.sizes.choices.applied_to(role.shape)
        attention = 2 * shape.query_width * self.sizes.job.longest(self.sizes.job.policy)
        work = shape.flops / (COMPILED_EFFICIENCY if choices.compile else UNCOMPILED_EFFICIENCY)
        work -= shape.flops * FP8_SAVING * (choices.fp8 and choices.tuned)
        attending = 1 - shape.recurrent_layers / shape.layers
        work += attending * attention / ATTENTION_EFFICIENCY[choices.attention]
        traffic = _traffic(role, self.sizes.job.adapter_rank(role) > 0)
        if self.sizes.fuses_mlp(role) and "mlp" in role.lora_targets:
            traffic -= 5 * shape.gate_width * shape.layers  # twice for gate and up, once for down
        recurrence = RECURRENCE_PASSES[choices.attention] * shape.state_elements(1) / CHUNK_TOKENS
        moved = traffic * self.sizes.element + recurrence * FP32
        if choices.fp8:  # weights' gradients take their factors again, by columns
            each = FP8_ROUNDING_BYTES["compiled" if choices.compile else "uncompiled"]
            moved += each * _channels(role) * (1 + self.sizes.job.trains_base(role))
        return tokens * (shape.layers * work / self._flops + moved / self._memory_rate)

    def _encode(self, role: Role, trunk: TrunkSpec) -> float:
        """One forward pass of the tower, over a rank's share of a step's images."""
        sizes = self.sizes
        matmuls, attention, blocks = TowerCosts(sizes, role, trunk).work()
        compiled = sizes.choices.applied_to(role.shape).compile
        work = matmuls / (COMPILED_EFFICIENCY if compiled else UNCOMPILED_EFFICIENCY)
        work += attention / ATTENTION_EFFICIENCY["tuned"]
        return max(work / self._flops, blocks * BLOCK_LAUNCH)

    def _head(self, role: Role, tokens: float) -> float:
        if role.head == "scalar":
            return 0.0
        sizes, job, shape = self.sizes, self.sizes.job, role.shape
        tokens *= job.batch_size * job.responses * job.response_tokens / sizes.step_tokens
        product = 2 * shape.embedding / (self._flops * COMPILED_EFFICIENCY)
        rereading = shape.embedding * sizes.element / sizes.choices.head_tokens
        logits = shape.vocabulary * (2 * sizes.element if sizes.choices.tuned else 12 * FP32)
        return tokens * (product + (rereading + logits) / self._memory_rate)

    def _gathering(self, trunk: TrunkSpec) -> float:
        sizes, shards = self.sizes, self.sizes.choices.shards
        return sizes.sharded_bytes(trunk) * (1 - 1 / shards) / self._peer_rate(shards)

    def _fetching(self, trunk: TrunkSpec) -> float:
        """What one pass over one pack waits for its weights, if nothing hides it."""
        return self._gathering(trunk) + self._streaming(trunk)

    def _streaming(self, trunk: TrunkSpec, *, generating: bool = False) -> float:
        away = self.sizes.streamed_bytes(trunk, generating=generating)
        present = 2 * self.sizes.block_bytes(trunk, self.sizes.choices.shards)
        return (away + present) / self._host_rate if away else 0.0

    def _per_pack(self, trunk: TrunkSpec) -> float:
        """Reading the weights, which a small pack cannot hide, and unpacking quantised ones."""
        sizes, shape = self.sizes, trunk.shape
        touches = (
            1 + (trunk.quantize is not None or sizes.choices.fp8) + 2 * (sizes.choices.shards > 1)
        )
        weights = shape.weights_in_blocks * sizes.element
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
        recomputes_logits = choices.head_tokens < sizes.pack_tokens(role)
        compute += (3 + recomputes_logits if trunk.trained else 2) * self._head(role, tokens)
        transfers = packs * self._fetching(trunk) * (4 if trunk.trained else 2)
        if choices.offload_activations:
            inputs = tokens * sizes.recomputed(role) * role.shape.hidden * sizes.element
            transfers += 2 * inputs / self._host_rate

        layout = sizes.state_layout(role, trunk)
        collect = layout.weights * (sizes.element + 2 * FP32) / self._memory_rate
        seconds = _overlapped(compute, transfers) + packs * (
            passes * self._per_pack(trunk) + collect
        )
        if totals := layout.weights * layout.on_host.gradients * FP32:
            # The first pack's gradients only leave. Only the backward pass hides any of this.
            summing = self._link(0, totals) + (packs - 1) * self._link(totals, totals)
            backward = compute * (1 - 1 / passes)
            seconds += _overlapped(backward, summing) - backward
        # With small packs the GPU outruns the host, and recomputing in larger ones is faster.
        return max(seconds, packs * passes * self._adapted_launch(role))

    def _adapted_launch(self, role: Role) -> float:
        """The host's part of one training pass over one pack, where an adapter makes it matter."""
        matters = self.sizes.hardware.is_gpu and self.sizes.job.adapter_rank(role) > 0
        return role.shape.layers * ADAPTED_BLOCK_LAUNCH * matters

    def _step(self, role: Role, trunk: TrunkSpec) -> float:
        sizes, hardware, job = self.sizes, self.sizes.hardware, self.sizes.job
        weights, piece, on_host, _ = sizes.state_layout(role, trunk)
        master, moments = sizes.state_bytes
        traffic = weights * 2 * (FP32 + sizes.element + master + moments)
        traffic *= 1 if sizes.choices.tuned else PORTABLE_STEP_PASSES[job.optimizer]
        arithmetic = max(traffic / self._memory_rate, weights / piece * PIECE_LAUNCH)
        averages = FP32 * (job.averages_weights and role.name == "policy")
        state = weights * (master * on_host.masters + moments * on_host.moments + averages)
        gradients = weights * FP32 * on_host.gradients
        seconds = _overlapped(arithmetic, self._link(state + gradients, state))

        copies = hardware.ranks // (sizes.choices.shards if trunk.trained else 1)
        summing = 2 * weights * FP32 * (1 - 1 / copies) / self._peer_rate(hardware.ranks)
        return seconds + _overlapped(summing, self._link(gradients, gradients) * (copies > 1))

    def _unpark(self, trunk: TrunkSpec) -> float:
        if trunk.name not in self.sizes.choices.parked:
            return 0.0
        return (
            self.sizes.movable_bytes(trunk) - self.sizes.streamed_bytes(trunk)
        ) / self._host_rate

    def _decoded_bytes(self, role: Role, trunk: TrunkSpec, rows: float) -> float:
        """The traffic of the blocks' weights in a decode step, or what takes as long."""
        sizes, shape, kernels = self.sizes, role.shape, self.sizes.kernels(trunk)
        rank, total = sizes.job.adapter_rank(role), 0.0
        for matrix, count in shape.all_matrices.items():
            # The mean expert meets this share of the rows.
            share = shape.active_experts / matrix.experts if matrix.is_routed else 1
            stored_as = matrix.stored_as(trunk.quantize)
            read: float = stored_as.nbytes(matrix.shape, sizes.element)
            if stored_as.name and (kernels.fused_decode or rows * share <= kernels.direct_rows):
                each = DIRECT_BYTES + DIRECT_BYTES_A_ROW * rows * share
                read = max(read, matrix.weights * each)
            elif stored_as.name:
                read += 2 * matrix.weights * sizes.element
            if matrix.is_routed and matrix.target in role.lora_targets:
                read += rank * matrix.experts * sum(matrix.shape[-2:]) * sizes.element
            total += count * read * _share_read(share, max(1, rows))
        return total

    def _generate(self) -> float:
        sizes, job, choices = self.sizes, self.sizes.job, self.sizes.choices
        role, trunk = sizes.roles[0]
        shape, team = role.shape, sizes.decoding_team
        cached = sizes.cache_tokens_for(sizes.completions)
        waves = max(ceil_div(sizes.completions, choices.decode_rows), cached / choices.cache_tokens)
        if shape.general:  # only a prompt's rows decode together, and only if they start together
            together = job.responses if shape.caches == "together" and waves <= 1 else 1
            waves = ceil_div(sizes.completions, together)
        rows = sizes.completions / waves

        weights = self._decoded_bytes(role, sizes.sampled, rows) + shape.embedding * sizes.element
        past = job.prompt_tokens + job.response_tokens // 2
        history = rows * sizes.cache_bytes(past, min(past, shape.window), 1)
        # The bound is for layers with borrowed keys, which save but have no cache to count.
        history = max(history / job.responses, history - sizes.bundled_bytes(rows))
        history += rows * 2 * sizes.recurrent_bytes  # each state is read and written
        reading = weights / team + history * (1 if choices.tuned else 3)
        step = max(
            reading / (self._memory_rate * DECODE_EFFICIENCY),
            (
                self._blocks(role, rows if shape.caches else past)
                + 2 * rows * shape.embedding / self._flops
            )
            / team,
        )
        unfused = job.adapter_rank(role) > 0 and not sizes.kernels(trunk).fused_decode
        launch = GRAPHED_BLOCK + GRAPHED_ADAPTERS * unfused
        step += shape.layers * (launch if choices.graphs else BLOCK_LAUNCH)
        step += shape.routed_layers * (GRAPHED_ROUTING if choices.graphs else BLOCK_LAUNCH)
        if team > 1:
            exchanged = 2 * rows * shape.hidden * sizes.element / self._peer_rate(team)
            step += 2 * shape.layers * (EXCHANGE_LATENCY + exchanged)
        step = _overlapped(step, self._streaming(trunk, generating=True))

        prompts = ceil_div(sizes.completions, job.responses) * job.prompt_tokens
        sampled = min(job.response_tokens, job.sampled_tokens or job.response_tokens)
        given = sizes.completions * (job.response_tokens - sampled)
        seconds = waves * sampled * step + self._blocks(role, prompts + given) / team
        moved = sizes.movable_bytes(trunk) - sizes.streamed_bytes(trunk, generating=True)
        seconds += (
            moved + 2 * sum(sizes.resident_state) * choices.park_optimizer
        ) / self._host_rate
        gathers = choices.shards > 1 and team == 1
        copies = sizes.sampled is not trunk
        seconds += copies * shape.weights_in_blocks * FP8_COPY_BYTES / team / self._memory_rate
        if choices.graphs and (gathers or copies or moved or not choices.keep_cache):
            seconds += 2 * shape.layers * BLOCK_LAUNCH  # capturing the graphs again
        return seconds + self._gathering(trunk) * gathers


def _traffic(role: Role, is_adapted: bool) -> float:
    """The numbers that a token moves in all blocks, in the parts that are bound by memory."""
    total = 0
    for matrix, count in role.shape.all_matrices.items():
        outputs, inputs = matrix.shape[-2:]
        each = (2 * outputs + inputs) * (is_adapted and matrix.target in role.lora_targets)
        # A token is copied for each of its experts, and the copies are gated and summed.
        total += count * (
            role.shape.active_experts * (each + outputs + inputs) if matrix.is_routed else each
        )
    return total


def _share_read(share: float, rows: float) -> float:
    """Of a layer's experts, those that any row chooses. Each row's are `share` of them."""
    if share == 1:
        return 1.0
    # Their popularity follows a gamma distribution, scaled so that one row reads its own share.
    rate = (1 - share) ** (-1 / ROUTING_EVENNESS) - 1
    return 1 - (1 + rows * rate) ** -ROUTING_EVENNESS


def _channels(role: Role) -> float:
    """The inputs and outputs of all the matrices that a token meets."""
    shape = role.shape
    return sum(
        count * sum(matrix.shape[-2:]) * (shape.active_experts if matrix.is_routed else 1)
        for matrix, count in shape.all_matrices.items()
    )


def _overlapped(compute: float, transfers: float) -> float:
    """Transfers run beside the arithmetic, and never quite for free."""
    return max(compute, transfers) + 0.1 * min(compute, transfers)
