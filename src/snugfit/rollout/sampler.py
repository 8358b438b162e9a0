"""From prompts to a batch of sampled completions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from snugfit.data.examples import Example, Response
from snugfit.engine.batch import Batch, Sampled
from snugfit.engine.metrics import Metrics
from snugfit.engine.model import LanguageModel
from snugfit.engine.packs import Pack
from snugfit.engine.sharding import span
from snugfit.rollout.runner import ModelRunner
from snugfit.rollout.sampling import SamplingParams
from snugfit.rollout.scheduler import Prefix, Request, Scheduler
from snugfit.rollout.view import ReplicaView, ShardView, WeightView

# With graphs the host reads tokens back only this often. A completion that stops sooner decodes
# on until then, and the surplus is dropped.
_STEPS_BETWEEN_READS = 16


class Sampler:
    def __init__(
        self, policy: LanguageModel, prompt_limit: int, limit: int, metrics: Metrics
    ) -> None:
        trunk = policy.trunk
        self._policy, self._limit, self._metrics = policy, limit, metrics
        policy.forward_hooks.append(self._log_gap)
        if trunk.ranks.shards == 1:
            self.view = WeightView(trunk)
        else:
            self.view = (ShardView if trunk.choices.generate == "shards" else ReplicaView)(trunk)
        self.runner = ModelRunner(self.view, policy.adapter, prompt_limit + limit)
        self.on_progress: Callable[[float], None] = lambda share: None

    def sample(
        self,
        prompts: Sequence[Example],
        per_prompt: int,
        params: SamplingParams,
        rng: np.random.Generator,
    ) -> Batch:
        """The result depends on `rng` and the weights alone, not on the plan or the ranks."""
        uniforms = rng.random((len(prompts), per_prompt, self._limit), np.float32)
        completions = []
        for prompt, numbers in zip(prompts, uniforms, strict=True):
            prefix = Prefix(prompt.prompt[:-1])
            completions += [Request(prefix, prompt.prompt[-1], row) for row in numbers]

        ranks, team_size = self._policy.trunk.ranks, self.view.team_size
        teams = ranks.size // team_size
        shares = [completions[span(len(completions), team, teams)] for team in range(teams)]
        own = shares[ranks.rank // team_size]
        self.complete(own, params)
        results = (
            None if ranks.rank % team_size else [(c.tokens, c.logprobs, c.finished) for c in own]
        )
        for share, reported in zip(shares, ranks.gather(results)[::team_size], strict=True):
            for index, completion in enumerate(share):
                completion.tokens, completion.logprobs, completion.finished = reported[index]  # type: ignore[index]
        return self._as_batch(prompts, completions, params)

    def complete(self, completions: Sequence[Request], params: SamplingParams) -> None:
        """Run these completions to their ends, on this rank or with its team."""
        runner, choices = self.runner, self._policy.trunk.choices
        steps = _STEPS_BETWEEN_READS if choices.graphs else 1
        total = left = sum(completion.remaining for completion in completions)
        with runner.opened():
            for waiting in self._stages(completions):
                scheduler = Scheduler(waiting, runner.pages, choices.decode_rows, steps)
                later = left - sum(completion.remaining for completion in waiting)
                while work := scheduler.next_round():
                    runner.prefill(work.new_prefixes, work.resumed)
                    scheduler.record(
                        *runner.decode(work.running, work.steps, params), params.stop_ids
                    )
                    left = later + sum(completion.remaining for completion in waiting)
                    self.on_progress(1 - left / total)

    def _stages(self, completions: Sequence[Request]) -> Iterator[Sequence[Request]]:
        """With LongRoPE, those that outgrow the short frequencies fill their cache anew."""
        backbone = self.view.backbone
        if backbone.short_positions is None:
            yield completions
            return
        whole = [completion.uniforms for completion in completions]
        for completion in completions:
            room = max(0, backbone.short_positions - len(completion.prefix.tokens))
            completion.uniforms = completion.uniforms[:room]
        backbone.context.long_rope = False
        yield [completion for completion in completions if completion.remaining > 0]
        for completion, uniforms in zip(completions, whole, strict=True):
            completion.uniforms = uniforms
        backbone.context.long_rope = True
        yield [completion for completion in completions if completion.remaining]

    def _log_gap(self, batch: Batch, outputs: list[tuple[Pack, Tensor]]) -> None:
        sampled = batch.sampled
        if sampled is None or sampled.policy_updates != self._policy.updates:
            return
        own = 0.0
        for pack, output in outputs:
            present = pack.states(np.zeros(len(pack.origins), np.int64), batch.width) >= 0
            own += float(
                (output.cpu() - sampled.logprobs[pack.rows])[torch.from_numpy(present)].abs().sum()
            )
        gap = sum(self._policy.trunk.ranks.gather(own))
        if tokens := int(batch.lengths.sum()):
            self._metrics.mean("logprob_gap", gap / tokens, tokens)

    def _as_batch(
        self, prompts: Sequence[Example], completions: Sequence[Request], params: SamplingParams
    ) -> Batch:
        width = max((len(completion.tokens) for completion in completions), default=0)
        logprobs = np.zeros((len(completions), width), np.float32)
        for row, completion in zip(logprobs, completions, strict=True):
            row[: len(completion.tokens)] = completion.logprobs
        finished = torch.tensor([completion.finished for completion in completions])

        responses = [Response(list(completion.tokens)) for completion in completions]
        size = len(responses) // max(1, len(prompts))
        examples = [
            replace(prompt, responses=tuple(responses[index * size : (index + 1) * size]))
            for index, prompt in enumerate(prompts)
        ]
        sampled = Sampled(
            torch.from_numpy(logprobs), finished, params.temperature, self._policy.updates
        )
        return Batch(examples, sampled)
