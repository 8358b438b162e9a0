"""RLOO (Ahmadian et al. 2024): a completion is one action, and its siblings are its baseline."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.config.methods import RlooOptions
from snugfit.engine.batch import Batch
from snugfit.methods.advantages import leave_one_out
from snugfit.methods.base import Method
from snugfit.methods.losses import clipped_loss, kl_estimate


class Rloo(Method[RlooOptions]):
    Options = RlooOptions

    def step(self, examples: Sequence[Example]) -> None:
        options = self.options
        batch = self.sample(examples)
        rewards = self.score(batch)
        if rewards.isnan().all():
            return

        if options.beta and options.updates_per_rollout == 1:  # that update's pass gives the KL
            reference = self.reference.logprobs(batch)
            loss = partial(penalised_rloo_loss, whole=batch, options=options)
            self.policy.backward(batch, loss, reference=reference, rewards=rewards)
            self.policy.step()
            return

        old = self.policy.logprobs(batch) if options.scores_policy else None
        if old is not None and options.beta:
            rewards = rewards - options.beta * self.log_ratios(batch, old).sum(1)
        advantages = leave_one_out(batch.by_prompt(rewards)).flatten()
        for part, rows in self.updates(batch, old=old, advantages=advantages):
            self.policy.backward(part, rloo_loss, **rows, count=len(part), options=options)
            self.policy.step()


def rloo_loss(
    logprobs: Tensor, old: Tensor | None, advantages: Tensor, count: int, options: RlooOptions
) -> dict[str, Tensor]:
    old = None if old is None else old.sum(1)
    weight = logprobs.new_tensor(1 / count)
    return clipped_loss(logprobs.sum(1), old, advantages, weight, options.ratio_bounds)


def penalised_rloo_loss(
    logprobs: Tensor, reference: Tensor, rewards: Tensor, whole: Batch, options: RlooOptions
) -> dict[str, Tensor]:
    """Rows come in whole groups, out of the `whole` step's batch."""
    log_ratios = logprobs.detach() - reference
    penalised = rewards - options.beta * log_ratios.sum(1)
    advantages = leave_one_out(penalised.view(-1, len(whole) // len(whole.prompts))).flatten()
    kl = kl_estimate(log_ratios, "k3").sum() / int(whole.lengths.sum())
    return rloo_loss(logprobs, None, advantages, len(whole), options) | {"kl": kl}
