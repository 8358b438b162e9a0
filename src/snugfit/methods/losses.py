"""Losses on tokens. Per-token arguments are [responses, width], and zero outside the mask.

Each returns a sum that is already weighted by the whole step's denominator, so the results for
any parts of a step add up to the step's own.
"""

import torch
from torch import Tensor

from snugfit.config.methods import ClippedOptions, KlEstimator, Normalisation


def token_weights(mask: Tensor, normalisation: Normalisation = "dapo", limit: int = 0) -> Tensor:
    """What each token counts for in its step.

    dapo: every token alike (Yu et al. 2025). grpo: every response alike (Shao et al. 2024).
    dr_grpo: as if every response had `limit` tokens (Liu et al. 2025).
    """
    if normalisation == "dapo":
        return mask / mask.sum().clamp(min=1)
    lengths = mask.sum(1, keepdim=True).clamp(min=1) if normalisation == "grpo" else limit
    return mask / (lengths * len(mask))


def likelihood_loss(logprobs: Tensor, weights: Tensor) -> dict[str, Tensor]:
    return {"loss": -(logprobs * weights).sum()}


def kl_estimate(log_ratios: Tensor, estimator: KlEstimator) -> Tensor:
    """Schulman's estimators of KL(π ‖ π_ref), from log π - log π_ref at samples of π."""
    if estimator == "k1":
        return log_ratios
    if estimator == "k2":
        return log_ratios.square() / 2
    return torch.expm1(-log_ratios) + log_ratios


def probability_ratios(logprobs: Tensor, old: Tensor | None) -> Tensor:
    """π / π_old. With one update per rollout `old` may be None: the two are the same policy."""
    return (logprobs - (logprobs.detach() if old is None else old)).exp()


def importance_weights(logprobs: Tensor, old: Tensor | None, sampler: Tensor, cap: float) -> Tensor:
    """min(π_old / μ, cap), as the sampler μ is never quite the trainer (Yao et al. 2025).

    A cap of 0 turns the correction off.
    """
    ratios = probability_ratios(logprobs.detach() if old is None else old, sampler)
    return ratios.clamp(max=cap) if cap else torch.ones_like(ratios)


def clipped_loss(
    ratios: Tensor, advantages: Tensor, weights: Tensor, bounds: tuple[float, float]
) -> dict[str, Tensor]:
    """PPO's surrogate: -min(ρA, clip(ρ)A)."""
    plain, clipped = ratios * advantages, ratios.clamp(*bounds) * advantages
    return {
        "loss": -(torch.minimum(plain, clipped) * weights).sum(),
        "clipped": ((clipped < plain) * weights).sum(),
    }


def policy_loss(
    logprobs: Tensor,
    old: Tensor | None,
    sampler: Tensor,
    advantages: Tensor,
    weights: Tensor,
    options: ClippedOptions,
) -> dict[str, Tensor]:
    """The surrogate on each token's own ratio, corrected for the sampler."""
    advantages = advantages * importance_weights(logprobs, old, sampler, options.importance_cap)
    ratios = probability_ratios(logprobs, old)
    return clipped_loss(ratios, advantages, weights, options.ratio_bounds)


def value_loss(
    values: Tensor, old: Tensor, returns: Tensor, weights: Tensor, clip: float
) -> dict[str, Tensor]:
    """½ max((V - R)², (clip(V, V_old ± clip) - R)²). A clip of 0 turns clipping off."""
    errors = (values - returns).square()
    if clip:
        errors = torch.maximum(errors, (values.clamp(old - clip, old + clip) - returns).square())
    return {"loss": (errors * weights).sum() / 2}
