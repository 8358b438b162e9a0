"""The memory model: bytes by phase and part on the fullest rank, on its host and on disk."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from snugfit.planner.activations import Pass
from snugfit.planner.job import Role, TrunkSpec
from snugfit.planner.plan import Parts
from snugfit.planner.sizes import FP32, Sizes
from snugfit.planner.units import GIB, MIB

CUDA_CONTEXT = 832 * MIB
"""The context with its loaded kernels, which PyTorch's allocator does not see."""
CUBLAS_WORKSPACES = 128 * MIB
NCCL_BUFFERS = 768 * MIB
FRAGMENTATION = 0.04
"""Of the tensors that come and go, with the allocator's expandable segments."""
ALLOCATOR_SLACK = 128 * MIB
CPU_FRAGMENTATION = 0.5
CPU_WORKSPACES = 384 * MIB
HOST_PROCESS = {"gpu": 5 * GIB, "cpu": 640 * MIB}
"""Python with its libraries, and on a GPU the compiler."""

OPTIMIZER_STATE = {"adamw": 8.0, "adamw8bit": 2.125, "rmsprop": 4.0, "sgd": 0.0}
OPTIMIZER_PIECE = 1 << 24
"""Numbers that the optimizer converts or moves at a time."""

_Bytes = Mapping[str, float]


def _added(*parts: _Bytes) -> dict[str, float]:
    total: Counter[str] = Counter()
    for some in parts:
        total.update(some)
    return dict(total)


def _fullest(candidates: Iterable[_Bytes]) -> _Bytes:
    return max(candidates, key=lambda parts: sum(parts.values()))


@dataclass(frozen=True)
class Memory:
    sizes: Sizes

    def phases(self) -> dict[str, Parts]:
        """In the order in which a run meets them."""
        sizes, job = self.sizes, self.sizes.job
        phases = {"load": self._with_overheads(self._weights, self._loading())}
        if sizes.choices.reference == "cached":
            phases["reference"] = self._with_overheads(
                self._weights, self._scoring(*sizes.roles[0])
            )

        steady: dict[str, _Bytes] = {}
        if job.online:
            steady["generate"] = self._generating()
        if sizes.scored:
            steady["score"] = _fullest(self._scoring(*pair) for pair in sizes.scored)
        steady["update"] = _fullest(self._updating(*pair) for pair in sizes.trained)
        steady["optimizer"] = _fullest(self._stepping(*pair) for pair in sizes.trained)
        if job.evaluates:
            passes = [self._scoring(*pair) for pair in sizes.roles]
            steady["evaluate"] = _fullest([*passes, steady.get("generate", {})])
        steady["save"] = self._saving()
        at_rest = _added(self._weights, self._training_state, self._between_rollouts)
        return phases | {name: self._with_overheads(at_rest, more) for name, more in steady.items()}

    def host(self, peak: int) -> Parts:
        """Per machine. Without a GPU, the ranks' own peak is in here too."""
        sizes, choices, hardware = self.sizes, self.sizes.choices, self.sizes.hardware
        parts: Counter[str] = Counter()
        if hardware.is_gpu:
            parts["processes"] = max(hardware.resident, HOST_PROCESS["gpu"])
            parts["loading"] = max(self._largest(trunk) for trunk in sizes.trunks) * FP32
        else:
            parts["ranks"] = peak
        gradients = 0.0
        for role, trunk in sizes.trained:
            weights = sizes.trained_weights(role, trunk)
            if role.name in choices.host_optimizer:
                parts["optimizer"] += int(weights * (FP32 + OPTIMIZER_STATE[sizes.job.optimizer]))
                gradients = max(gradients, weights * FP32)
            if choices.offload_activations:
                state = sizes.pack_tokens(role) * role.shape.hidden * sizes.element
                parts["activations"] += sizes.recomputed(role) * state
        parts["gradients"] = int(gradients)
        if sizes.job.averages_weights:
            parts["averaged weights"] = int(sizes.trained_weights(*sizes.trained[0]) * FP32)
        for trunk in sizes.trunks:
            if trunk.name in choices.parked + choices.streamed:
                parts["weights"] += int(sizes.resting_bytes(trunk))
        return {name: size * hardware.per_machine for name, size in parts.items() if size}

    def disk(self) -> int:
        """The checkpoints and the exported model."""
        sizes, job = self.sizes, self.sizes.job
        weights = [sizes.trained_weights(role, trunk, shards=1) for role, trunk in sizes.trained]
        copies = 1 + job.averages_weights
        checkpoint = sum(weights) * OPTIMIZER_STATE[job.optimizer] + sum(weights) * FP32
        checkpoint += weights[0] * FP32 * job.averages_weights
        return int(job.checkpoints * checkpoint + copies * weights[0] * sizes.element)

    def _with_overheads(self, at_rest: _Bytes, passing: _Bytes) -> Parts:
        hardware = self.sizes.hardware
        if hardware.is_gpu:
            runtime = CUDA_CONTEXT + CUBLAS_WORKSPACES
            wasted = FRAGMENTATION * sum(passing.values()) + ALLOCATOR_SLACK
        else:
            runtime = (hardware.resident or HOST_PROCESS["cpu"]) + CPU_WORKSPACES
            wasted = CPU_FRAGMENTATION * sum(passing.values())
        communication = NCCL_BUFFERS if hardware.is_gpu and hardware.ranks > 1 else 0
        overheads = {"runtime": runtime, "communication": communication, "fragmentation": wasted}
        return {
            name: int(size) for name, size in _added(at_rest, passing, overheads).items() if size
        }

    @cached_property
    def _weights(self) -> _Bytes:
        sizes = self.sizes
        weights = sum(sizes.resting_bytes(trunk) - self._away(trunk) for trunk in sizes.trunks)
        adapters = sum(
            role.shape.adapter_weights(sizes.job.adapter_rank(role)) for role, _ in sizes.roles
        )
        return {"weights": weights, "adapters": adapters * sizes.element}

    def _away(self, trunk: TrunkSpec) -> float:
        """How much of a trunk is on the host while it is idle."""
        sizes, choices = self.sizes, self.sizes.choices
        if trunk.name in choices.parked:
            return sizes.sharded_bytes(trunk) / choices.shards
        if trunk.name in choices.streamed:
            return trunk.shape.layers * sizes.block_bytes(trunk) / choices.shards
        return 0.0

    def _fetched(self, trunk: TrunkSpec) -> _Bytes:
        """How much of that comes back while it is in use."""
        sizes, choices = self.sizes, self.sizes.choices
        if trunk.name in choices.streamed:
            return {
                "weights": min(2, trunk.shape.layers) * sizes.block_bytes(trunk) / choices.shards
            }
        return {"weights": self._away(trunk)}

    @cached_property
    def _training_state(self) -> _Bytes:
        sizes = self.sizes
        parts: Counter[str] = Counter()
        for role, trunk in sizes.trained:
            if role.name not in sizes.choices.host_optimizer:
                weights = sizes.trained_weights(role, trunk)
                own_masters = sizes.element == FP32 and trunk.name not in sizes.choices.parked
                parts["masters"] += 0 if own_masters else int(weights * FP32)
                parts["optimizer"] += int(weights * OPTIMIZER_STATE[sizes.job.optimizer])
        return parts

    @cached_property
    def _cache(self) -> _Bytes:
        return {"cache": self.sizes.choices.cache_tokens * self.sizes.cache_token_bytes}

    @cached_property
    def _between_rollouts(self) -> _Bytes:
        choices = self.sizes.choices
        # Graphs of all sizes share a pool, in which the smaller fit only in part.
        graphs = {"graphs": 2 * self._decode_step + ALLOCATOR_SLACK} if choices.graphs else {}
        return _added(graphs, self._cache if choices.keep_cache else {})

    @cached_property
    def _decode_step(self) -> float:
        sizes, job, choices = self.sizes, self.sizes.job, self.sizes.choices
        shape, rows = job.policy.shape, choices.decode_rows
        logit = sizes.element * (3 if sizes.decoding_team > 1 else 1)
        if job.truncates_sampling or not choices.tuned:
            logit += 6 * FP32  # sorted values with their indices, or the cumulative sum
        step = (
            Pass(sizes, *sizes.roles[0], rows).block_inference() + rows * shape.vocabulary * logit
        )
        if not choices.tuned:
            gathered_pages = job.longest(job.policy) * sizes.cache_token_bytes / shape.layers
            step += rows * (2 * gathered_pages + job.longest(job.policy) * shape.heads * 4 * FP32)
        return step

    def _loading(self) -> _Bytes:
        sizes = self.sizes
        return _fullest(
            _added(self._fetched(trunk), {"transfer": self._largest(trunk) * sizes.element})
            for trunk in sizes.trunks
        )

    def _saving(self) -> _Bytes:
        """Export makes one tensor whole at a time."""
        sizes = self.sizes
        policy = sizes.trunks[0]
        if not policy.trained or (sizes.hardware.is_gpu and sizes.choices.shards == 1):
            return {}
        return {"transfer": 2 * self._largest(policy) * sizes.element}

    def _generating(self) -> _Bytes:
        sizes, job, choices = self.sizes, self.sizes.job, self.sizes.choices
        role, trunk = sizes.roles[0]
        prompts = min(job.batch_size, sizes.completions) * job.prompt_tokens
        tokens = sizes.pack_tokens(role)
        tokens = tokens if sizes.prefills_whole_packs else min(tokens, prompts)
        prefill = Pass(sizes, role, trunk, tokens)
        parts = {"activations": max(prefill.block_inference(), self._decode_step)}
        if choices.shards > 1 and choices.generate == "replica":
            parts["replica"] = sizes.sharded_bytes(trunk) + self._largest(trunk) * sizes.element
        return _added(parts, self._fetched(trunk), {} if choices.keep_cache else self._cache)

    def _scoring(self, role: Role, trunk: TrunkSpec) -> _Bytes:
        tokens = self.sizes.pack_tokens(role)
        activations = Pass(self.sizes, role, trunk, tokens).inference()
        return _added(activations, self._fetched(trunk), self._gathered(trunk))

    def _updating(self, role: Role, trunk: TrunkSpec) -> _Bytes:
        sizes = self.sizes
        activations = Pass(sizes, role, trunk, sizes.pack_tokens(role)).training()
        parts = _added(activations, self._gradients(role, trunk), self._gathered(trunk))
        if trunk.trained and sizes.choices.shards > 1:
            # FSDP2 copies a unit's gradients into fp32 and holds them until the next unit's.
            unit = max(trunk.end_weights, trunk.shape.block_weights)
            parts["communication"] += unit * FP32 * (1 + 1 / sizes.choices.shards)
        if trunk.quantize and sizes.hardware.is_gpu:
            # Saved activations settle in the gaps that the MLP's unpacked matrices leave.
            parts["fragmentation"] = 2 * trunk.shape.largest_linear * sizes.element
        return _added(parts, self._fetched(trunk))

    def _stepping(self, role: Role, trunk: TrunkSpec) -> _Bytes:
        sizes = self.sizes
        largest = self._largest(trunk) / sizes.choices.shards
        largest = min(largest, sizes.trained_weights(role, trunk))
        temporaries = 0.0
        if role.name in sizes.choices.host_optimizer or sizes.job.optimizer == "adamw8bit":
            temporaries = 6 * FP32 * min(OPTIMIZER_PIECE, largest)
        elif sizes.job.optimizer != "adamw":
            temporaries = 2 * FP32 * largest
        return _added(self._gradients(role, trunk), {"transfer": temporaries}, self._fetched(trunk))

    def _gradients(self, role: Role, trunk: TrunkSpec) -> _Bytes:
        if role.name in self.sizes.choices.host_optimizer:
            return {}
        return {"gradients": self.sizes.trained_weights(role, trunk) * FP32}

    def _gathered(self, trunk: TrunkSpec) -> _Bytes:
        """The embedding, the head and two blocks, and the gathering stream's own buffers."""
        sizes = self.sizes
        if sizes.choices.shards == 1:
            return {}
        ends, blocks = trunk.end_weights * sizes.element, 2 * sizes.block_bytes(trunk)
        return {"communication": ends + blocks + max(ends, blocks)}

    @staticmethod
    def _largest(trunk: TrunkSpec) -> int:
        """The elements of a trunk's largest tensor."""
        shape = trunk.shape
        linear = [outputs * inputs for outputs, inputs in shape.linears]
        return max(shape.embedding, *linear, shape.block_weights - sum(linear))
