"""Online DPO (Guo et al. 2024): the reward ranks the policy's own completions into pairs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.config.methods import OnlineDpoOptions
from snugfit.methods.base import Method
from snugfit.methods.dynamic_sampling import scored_groups
from snugfit.methods.losses import kl_estimate
from snugfit.methods.preferences import pair_arguments, preference_loss

_ROUNDING = 4 * torch.finfo(torch.float32).eps


class OnlineDpo(Method[OnlineDpoOptions]):
    Options = OnlineDpoOptions

    def step(self, examples: Sequence[Example]) -> None:
        rollout, rewards = scored_groups(self, examples)
        if rewards.isnan().all():
            return
        pairs = rollout.select(best_and_worst(rollout.by_prompt(rewards)))
        if not len(pairs):
            return
        reference = self.reference.logprobs(pairs) if self.options.uses_reference else None
        arguments = pair_arguments(pairs, self.options) | {"tokens": int(pairs.lengths.sum())}
        self.policy.backward(pairs, online_dpo_loss, reference=reference, **arguments)
        self.policy.step()


def best_and_worst(rewards: Tensor) -> Tensor:
    """Rows of the best and the worst completion of each prompt whose rewards differ.

    `rewards` is [prompts, samples]. Of equals, the first is the best and the last the worst.
    """
    prompts, samples = rewards.shape
    best = rewards.nan_to_num(-torch.inf).argmax(1)
    worst = samples - 1 - rewards.nan_to_num(torch.inf).flip(1).argmin(1)
    rows = torch.stack((best, worst), 1) + samples * torch.arange(prompts)[:, None]
    chosen, rejected = rewards.flatten()[rows].T
    # Sums of rewards, and means that stand in for failures, may be tied but for rounding.
    return rows[chosen - rejected > _ROUNDING * chosen.abs()].flatten()


def online_dpo_loss(
    logprobs: Tensor, reference: Tensor | None, tokens: int, **arguments: Any
) -> dict[str, Tensor]:
    if reference is None:
        return preference_loss(logprobs, logprobs.new_zeros(len(logprobs)), **arguments)
    kl = kl_estimate(logprobs - reference, "k3").sum() / tokens
    return preference_loss(logprobs, reference.sum(1), **arguments) | {"kl": kl}
