"""The worst case of each phase, run on made-up tokens. Weights and state are left as they were."""

import io
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.data.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.planner.job import Role
from snugfit.rollout.scheduler import Completion, Stem
from snugfit.rollout.truncation import Drawing
from snugfit.run.assembly import Assembly
from snugfit.run.tensor_store import without_checksums

Phase = tuple[str, Callable[[], None]]


class WorstCase:
    """Running it also compiles every block and captures the largest graph."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly, self._sizes, self._job = assembly, assembly.sizes, assembly.sizes.job
        self._rng = np.random.default_rng(0)

    def phases(self, *, save_all: bool = False) -> Iterator[Phase]:
        """The first allocates the training state, so that the others meet it as step 2 would."""
        job = self._job
        yield "optimizer", self._assembly.allocate_training_state
        if job.online:
            yield "generate", self.generate
        if self._sizes.scored:
            yield "score", self.score
        yield "update", self.update
        if job.evaluates and not job.online:
            yield "evaluate", self.score_policy
        yield "save", partial(self.save, everything=save_all)

    def score_policy(self) -> None:
        self._score(self._job.policy)

    def generate(self) -> None:
        """The widest prefill and decode step, and where it costs more, the longest."""
        job, sizes, sampler = self._job, self._sizes, self._assembly.sampler
        sampling = self._assembly.casting.config.sampling
        assert sampler is not None and sampling is not None
        drawing = Drawing(sampling.temperature, sampling.top_k, sampling.top_p)
        rows = min(sizes.completions, sizes.choices.decode_rows)
        # A few long ones fill a pack. The rest only widen the decode step, and so cost no time.
        said = job.response_tokens - 1 if sizes.prefills_whole_packs else 0
        long = sizes.unpadded_pack_tokens(job.policy) // (job.prompt_tokens + said)
        if not said:
            long = min(long, job.batch_size)
        completions = [Completion(Stem([]), 0, [0.5]) for _ in range(rows)]
        for completion in completions[:long]:
            completion.stem = Stem(self._tokens(job.policy, job.prompt_tokens - 1))
            completion.tokens = self._tokens(job.policy, said)
            completion.uniforms = [0.5] * (said + 1)
        sampler.complete(completions, drawing)

    def score(self) -> None:
        for role, _ in self._sizes.scored:
            self._score(role)

    def update(self) -> None:
        sizes = self._sizes
        # Two packs where a step has several: the second meets what the first has left.
        count = 1 + (sizes.step_tokens > sizes.choices.pack_tokens * sizes.hardware.ranks)
        for role, _ in sizes.trained:
            model = self._assembly.models[role.name]
            model.backward(self._full_packs(role, count=count), _any_loss)
            model.abandon_update()

    def save(self, *, everything: bool) -> None:
        """Moves what a checkpoint and an export move, and throws it away.

        Tensors go one at a time, so the largest are enough to reach the peak.
        """
        chosen = list if everything else _largest
        optimizers = self._assembly.optimizers
        for entries in (optimizer.entries() for optimizer in optimizers.values()):
            for key in chosen({key: entry.blank for key, entry in entries.items()}):
                with without_checksums():
                    torch.save(entries[key].read(), _Sink())  # type: ignore[arg-type]
        policy = optimizers["policy"]
        for name in chosen(policy.parameters):
            policy.whole_weight(name, "master").cpu()

    def _score(self, role: Role) -> None:
        self._assembly.models[role.name].outputs(self._full_packs(role, count=1))

    def _full_packs(self, role: Role, count: int) -> Batch:
        """The longest sequences, nearly all trained, that fill `count` packs on each rank."""
        ranks, longest = self._assembly.ranks.size, self._job.longest(role)
        room = self._sizes.unpadded_pack_tokens(role)
        sizes = [longest] * (room // longest) + [room % longest] * (room % longest > 1)
        return Batch([self._example(role, size) for size in sizes] * (count * ranks))

    def _example(self, role: Role, tokens: int) -> Example:
        return Example(self._tokens(role, 1), (Response(self._tokens(role, tokens - 1)),))

    def _tokens(self, role: Role, count: int) -> list[int]:
        return self._rng.integers(role.shape.vocabulary, size=count).tolist()


class _Sink(io.RawIOBase):
    def write(self, data: Any) -> int:
        return len(data)


def _largest(tensors: Mapping[str, Tensor]) -> list[str]:
    return [max(tensors, key=lambda name: tensors[name].numel())]


def _any_loss(outputs: Tensor) -> dict[str, Tensor]:
    return {"loss": torch.mean(outputs)}
