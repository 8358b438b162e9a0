"""GRPO (Shao et al. 2024): PPO's surrogate, with a prompt's own completions as the baseline."""

from collections.abc import Sequence

from torch import Tensor

from snugfit.chat.examples import Example
from snugfit.config.methods import GrpoOptions
from snugfit.engine.batch import SAMPLER_LOGPROBS
from snugfit.methods.advantages import group_relative
from snugfit.methods.base import Method
from snugfit.methods.dynamic_sampling import scored_groups
from snugfit.methods.losses import (
    clipped_loss,
    importance_weights,
    kl_estimate,
    probability_ratios,
    token_weights,
)
from snugfit.methods.skipping import backward_where, logprobs_where


class Grpo(Method[GrpoOptions]):
    Options = GrpoOptions

    def step(self, examples: Sequence[Example]) -> None:
        options = self.options
        batch, rewards = scored_groups(self, examples)
        if rewards.isnan().all():
            return
        advantages = group_relative(batch.by_prompt(rewards), options.scale_rewards).view(-1, 1)

        counted = self.counted(batch)
        needed = counted if options.beta else counted & advantages.any(1)
        old = logprobs_where(needed, self.policy, batch) if options.scores_policy else None
        reference = logprobs_where(needed, self.reference, batch) if options.beta else None
        tensors = {"old": old, "reference": reference, "advantages": advantages}
        for part, rows in self.updates(batch, **tensors, counted=counted, needed=needed):
            mask = part.mask & rows.pop("counted")[:, None]
            backward_where(
                rows.pop("needed"),
                self.policy,
                part,
                grpo_loss,
                **rows,
                sampler=SAMPLER_LOGPROBS,
                weights=token_weights(mask, options.normalisation, self.context.response_limit),
                tokens=int(mask.sum()),
                options=options,
            )
            self.policy.step()


def grpo_loss(
    logprobs: Tensor,
    old: Tensor | None,
    reference: Tensor | None,
    sampler: Tensor,
    advantages: Tensor,
    weights: Tensor,
    tokens: int,
    options: GrpoOptions,
) -> dict[str, Tensor]:
    """The KL term is weighted by ρ, which makes its gradient that of KL(π ‖ π_ref)."""
    ratios, mask = probability_ratios(logprobs, old), weights > 0
    advantages = advantages * importance_weights(logprobs, old, sampler, options.importance_cap)
    if options.loss_type == "cispo":
        figures = cispo_loss(logprobs, ratios, advantages, weights, options.ratio_bounds[1])
    else:
        clipped = sequence_ratios(logprobs, old, mask) if options.loss_type == "gspo" else ratios
        figures = clipped_loss(clipped, advantages, weights, options.ratio_bounds)
    if reference is not None:
        kl = kl_estimate(logprobs - reference, "k3") * mask
        figures["loss"] = figures["loss"] + options.beta * (ratios * kl * weights).sum()
        figures["kl"] = kl.sum() / max(tokens, 1)
    return figures


def sequence_ratios(logprobs: Tensor, old: Tensor | None, mask: Tensor) -> Tensor:
    """[responses, 1]: the geometric mean of a completion's ratios (GSPO; Zheng et al. 2025)."""
    shares = mask / mask.sum(1, keepdim=True).clamp(min=1)
    log_ratios = logprobs - (logprobs.detach() if old is None else old)
    return (log_ratios * shares).sum(1, keepdim=True).exp()


def cispo_loss(
    logprobs: Tensor, ratios: Tensor, advantages: Tensor, weights: Tensor, cap: float
) -> dict[str, Tensor]:
    """-min(ρ, cap)·A·log π, with ρ held constant, so every token learns (MiniMax 2025)."""
    return {
        "loss": -(ratios.detach().clamp(max=cap) * advantages * logprobs * weights).sum(),
        "clipped": (((ratios > cap) & (advantages != 0)) * weights).sum(),
    }
