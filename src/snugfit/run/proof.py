"""The worst case of each phase, run on made-up tokens. Weights and state are left as they were."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from snugfit.data.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.engine.model import Model
from snugfit.planner.job import Role
from snugfit.planner.sizes import Sizes
from snugfit.rollout.scheduler import Completion, Stem
from snugfit.rollout.truncation import Drawing
from snugfit.run.assembly import Assembly

Phase = tuple[str, Callable[[], None]]


class WorstCase:
    """Running it also compiles every block and captures the largest graph."""

    def __init__(self, assembly: Assembly, sizes: Sizes) -> None:
        self._assembly, self._sizes, self._job = assembly, sizes, sizes.job
        self._rng = np.random.default_rng(0)

    def phases(self) -> Iterator[Phase]:
        """The first allocates the training state, so that the others meet it as step 2 would."""
        job = self._job
        yield "optimizer", self._assembly.allocate_training_state
        if job.online:
            yield "generate", self.generate
        if job.scores_policy or job.evaluates or len(self._assembly.models) > 1:
            yield "score", self.score
        yield "update", self.update

    def score_reference(self) -> None:
        policy = self._assembly.models["policy"]
        policy.outputs(self._full_packs(self._job.policy, backward=False, count=1))

    def generate(self) -> None:
        """The widest prefill and decode step, and where it costs more, the longest."""
        job, sizes, sampler = self._job, self._sizes, self._assembly.sampler
        sampling = self._assembly.casting.config.sampling
        assert sampler is not None and sampling is not None
        drawing = Drawing(sampling.temperature, sampling.top_k, sampling.top_p)
        rows = min(sizes.completions, sizes.choices.decode_rows)
        preempts = sizes.choices.cache_tokens < sizes.cache_tokens_for(rows)
        longest = [job.response_tokens - 1] if preempts or not sizes.choices.tuned else []
        for said in (0, *longest):
            stems = [Stem(self._tokens(job.policy, job.prompt_tokens - 1)) for _ in range(rows)]
            completions = [
                Completion(
                    stems[row // job.responses],
                    0,
                    [0.5] * (said + 1),
                    self._tokens(job.policy, said),
                )
                for row in range(rows)
            ]
            sampler.complete(completions, drawing)

    def score(self) -> None:
        job = self._job
        for role, model in self._roles():
            if role.name != "policy" or job.scores_policy or job.evaluates:
                model.outputs(self._full_packs(role, backward=False, count=1))

    def update(self) -> None:
        for role, model in self._roles():
            if model.optimizer is not None:
                # Two packs where a step has more than one: the second meets what the first left.
                several = (
                    self._sizes.step_tokens
                    > self._sizes.choices.pack_tokens * model.trunk.ranks.size
                )
                model.backward(self._full_packs(role, backward=True, count=1 + several), _any_loss)
                model.abandon_update()

    def _roles(self) -> list[tuple[Role, Model]]:
        return [(role, self._assembly.models[role.name]) for role, _ in self._sizes.roles]

    def _full_packs(self, role: Role, *, backward: bool, count: int) -> Batch:
        """The longest sequences, nearly all trained, that fill `count` packs on each rank."""
        ranks, longest = self._assembly.ranks.size, self._job.longest(role)
        room = self._sizes.unpadded_pack_tokens(role, backward=backward)
        sizes = [longest] * (room // longest) + [room % longest] * (room % longest > 1)
        if room > self._sizes.choices.pack_tokens and room > longest:  # a pair over the budget
            prompt, response = self._job.prompt_tokens, self._job.response_tokens
            return Batch([self._example(role, prompt, response, 2)] * (count * ranks))
        return Batch([self._example(role, 1, size - 1, 1) for size in sizes] * (count * ranks))

    def _example(self, role: Role, prompt: int, response: int, responses: int) -> Example:
        return Example(
            self._tokens(role, prompt), (Response(self._tokens(role, response)),) * responses
        )

    def _tokens(self, role: Role, count: int) -> list[int]:
        return self._rng.integers(role.shape.vocabulary, size=count).tolist()


def _any_loss(outputs: Tensor) -> dict[str, Tensor]:
    return {"loss": torch.mean(outputs)}
