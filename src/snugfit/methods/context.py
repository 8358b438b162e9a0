"""What a method is given: its models, the sampler, the rewards and the data's order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.config import SamplingOptions
from snugfit.data.load import DataLoader
from snugfit.engine.batch import Batch
from snugfit.engine.critic import Critic
from snugfit.engine.metrics import Metrics, PhaseProfiler
from snugfit.engine.model import LanguageModel, ScalarModel
from snugfit.rewards.aggregator import RewardAggregator
from snugfit.rollout.sampler import Sampler
from snugfit.rollout.sampling import SamplingParams


@dataclass(frozen=True)
class MethodContext:
    """A method's view of its run. An offline method has no sampler and no rewards."""

    language_models: Mapping[str, LanguageModel]
    """By role, those with a "tokens" head. The next two have a "scalar" and a "values" head."""
    scalar_models: Mapping[str, ScalarModel]
    critics: Mapping[str, Critic]
    sampler: Sampler | None
    sampling: SamplingOptions | None
    stop_ids: frozenset[int]
    rewards: RewardAggregator | None
    training: DataLoader
    pretraining: DataLoader | None
    response_limit: int
    row_limit: int
    """The most tokens that a prompt and its response may have together."""
    metrics: Metrics
    profiler: PhaseProfiler
    show_progress: Callable[[str, float | None], None]

    def sample(self, prompts: Sequence[Example], rng: np.random.Generator) -> Batch:
        sampler, options = self.sampler, self.sampling
        assert sampler is not None and options is not None, "only an online method can sample"
        params = SamplingParams(options.temperature, options.top_k, options.top_p, self.stop_ids)
        sampler.on_progress = lambda share: self.show_progress("Generating", share)
        with self.profiler.phase("generate"):
            batch = sampler.sample(prompts, options.samples_per_prompt, params, rng)
        self.show_progress("Learning", None)
        self.metrics.count("tokens", batch.token_count)
        return batch

    def score(self, batch: Batch) -> Tensor:
        assert self.rewards is not None, "only an online method can score"
        with self.profiler.phase("reward"):
            return self.rewards.score(batch)
