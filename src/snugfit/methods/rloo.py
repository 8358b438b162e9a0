"""RLOO (Ahmadian et al. 2024): a completion is one action, and its siblings are its baseline."""

from collections.abc import Sequence

from torch import Tensor

from snugfit.config import RlooOptions
from snugfit.data.examples import Example
from snugfit.methods.advantages import leave_one_out
from snugfit.methods.base import Method
from snugfit.methods.losses import clipped_loss


class Rloo(Method[RlooOptions]):
    Options = RlooOptions

    def step(self, examples: Sequence[Example]) -> None:
        options = self.options
        batch = self.sample(examples)
        rewards = self.score(batch)
        if rewards.isnan().all():
            return

        old = self.policy.logprobs(batch) if options.scores_policy else None
        if old is not None and options.beta:
            rewards = rewards - options.beta * self.log_ratios(batch, old).sum(1)
        advantages = leave_one_out(batch.by_prompt(rewards)).flatten()

        old = old if options.updates_per_rollout > 1 else None
        for part, rows in self.updates(batch, old=old, advantages=advantages):
            self.policy.backward(part, rloo_loss, **rows, count=len(part), options=options)
            self.policy.step()


def rloo_loss(
    logprobs: Tensor, old: Tensor | None, advantages: Tensor, count: int, options: RlooOptions
) -> dict[str, Tensor]:
    old = None if old is None else old.sum(1)
    weight = logprobs.new_tensor(1 / count)
    return clipped_loss(logprobs.sum(1), old, advantages, weight, options.ratio_bounds)
