"""RLOO (Ahmadian et al. 2024): a completion is one action, and its siblings are its baseline."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.config.methods import RlooOptions
from snugfit.engine.batch import SAMPLER_LOGPROBS, Batch
from snugfit.methods.advantages import leave_one_out
from snugfit.methods.base import Method
from snugfit.methods.dynamic_sampling import scored_groups
from snugfit.methods.losses import clipped_loss, importance_weights, kl_estimate, probability_ratios
from snugfit.methods.skipping import backward_where


class Rloo(Method[RlooOptions]):
    Options = RlooOptions

    def step(self, examples: Sequence[Example]) -> None:
        options = self.options
        batch, rewards = scored_groups(self, examples)
        if rewards.isnan().all():
            return
        counted = self.counted(batch)

        if options.beta and options.updates_per_rollout == 1:  # that update's pass gives the KL
            tensors = {"reference": self.reference.logprobs(batch), "sampler": SAMPLER_LOGPROBS}
            loss = partial(penalised_rloo_loss, whole=batch, options=options)
            self.policy.backward(batch, loss, **tensors, rewards=rewards, counted=counted)
            self.policy.step()
            return

        old = self.policy.logprobs(batch) if options.scores_policy else None
        if old is not None and options.beta:
            rewards = rewards - options.beta * self.log_ratios(batch, old).sum(1)
        advantages = leave_one_out(batch.by_prompt(rewards)).flatten() * counted
        for part, rows in self.updates(batch, old=old, advantages=advantages):
            needed = rows["advantages"] != 0
            loss = partial(rloo_loss, count=len(part), options=options)
            backward_where(needed, self.policy, part, loss, **rows, sampler=SAMPLER_LOGPROBS)
            self.policy.step()


def rloo_loss(
    logprobs: Tensor,
    old: Tensor | None,
    sampler: Tensor,
    advantages: Tensor,
    count: int,
    options: RlooOptions,
) -> dict[str, Tensor]:
    """The ratio is a whole completion's, so a token's importance weight scales its gradient."""
    importance = importance_weights(logprobs, old, sampler, options.importance_cap)
    logprobs = logprobs.detach() + importance * (logprobs - logprobs.detach())
    ratios = probability_ratios(logprobs.sum(1), None if old is None else old.sum(1))
    return clipped_loss(ratios, advantages, logprobs.new_tensor(1 / count), options.ratio_bounds)


def penalised_rloo_loss(
    logprobs: Tensor,
    reference: Tensor,
    sampler: Tensor,
    rewards: Tensor,
    counted: Tensor,
    whole: Batch,
    options: RlooOptions,
) -> dict[str, Tensor]:
    """Rows come in whole groups, out of the `whole` step's batch."""
    log_ratios = logprobs.detach() - reference
    penalised = rewards - options.beta * log_ratios.sum(1)
    advantages = leave_one_out(penalised.view(-1, len(whole) // len(whole.prompts))).flatten()
    kl = kl_estimate(log_ratios, "k3").sum() / int(whole.lengths.sum())
    figures = rloo_loss(logprobs, None, sampler, advantages * counted, len(whole), options)
    return figures | {"kl": kl}
