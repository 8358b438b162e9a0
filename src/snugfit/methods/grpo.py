"""GRPO (Shao et al. 2024): PPO's surrogate, with a prompt's own completions as the baseline."""

from collections.abc import Sequence

from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.config.methods import GrpoOptions
from snugfit.methods.advantages import group_relative
from snugfit.methods.base import Method
from snugfit.methods.losses import clipped_loss, kl_estimate, probability_ratios, token_weights


class Grpo(Method[GrpoOptions]):
    Options = GrpoOptions

    def step(self, examples: Sequence[Example]) -> None:
        options = self.options
        batch = self.sample(examples)
        rewards = batch.by_prompt(self.score(batch))
        if rewards.isnan().all():
            return
        advantages = group_relative(rewards, options.scale_rewards).view(-1, 1)

        old = self.policy.logprobs(batch) if options.scores_policy else None
        reference = self.reference.logprobs(batch) if options.beta else None
        for part, rows in self.updates(batch, old=old, reference=reference, advantages=advantages):
            weights = token_weights(part.mask, options.loss_type, self.context.response_limit)
            tokens = int(part.lengths.sum())
            self.policy.backward(
                part, grpo_loss, **rows, weights=weights, tokens=tokens, options=options
            )
            self.policy.step()


def grpo_loss(
    logprobs: Tensor,
    old: Tensor | None,
    reference: Tensor | None,
    advantages: Tensor,
    weights: Tensor,
    tokens: int,
    options: GrpoOptions,
) -> dict[str, Tensor]:
    """The KL term is weighted by ρ, which makes its gradient that of KL(π ‖ π_ref)."""
    figures = clipped_loss(logprobs, old, advantages, weights, options.ratio_bounds)
    if reference is None:
        return figures
    kl = kl_estimate(logprobs - reference, "k3")
    penalty = (probability_ratios(logprobs, old) * kl * weights).sum()
    return figures | {"loss": figures["loss"] + options.beta * penalty, "kl": kl.sum() / tokens}
