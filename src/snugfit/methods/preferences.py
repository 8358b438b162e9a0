"""Losses on preference pairs. Each is one function that gives a value for every pair."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from snugfit.config.methods import PreferenceOptions
from snugfit.engine.batch import Batch
from snugfit.errors import InputError


class Pairs(NamedTuple):
    """Each is [pairs, 2], the chosen response first. Log-probabilities are sums over tokens."""

    policy: Tensor
    reference: Tensor
    lengths: Tensor

    def gap(self, *, per_token: bool = False) -> Tensor:
        """h: how much further the policy has moved towards the chosen response."""
        ratios = (self.policy - self.reference) / (self.lengths if per_token else 1)
        return ratios[:, 0] - ratios[:, 1]


def sigmoid(pairs: Pairs, options: PreferenceOptions) -> Tensor:
    """DPO (Rafailov et al. 2023), with conservative label smoothing."""
    return _logistic(pairs.gap(), options)


def sigmoid_norm(pairs: Pairs, options: PreferenceOptions) -> Tensor:
    """On means per token. Without a reference, this is SimPO (Meng et al. 2024)."""
    return _logistic(pairs.gap(per_token=True), options)


def ipo(pairs: Pairs, options: PreferenceOptions) -> Tensor:
    """IPO (Azar et al. 2023) on means per token, as in TRL."""
    return (pairs.gap(per_token=True) - 1 / (2 * options.beta)).square()


def ipo_sum(pairs: Pairs, options: PreferenceOptions) -> Tensor:
    """IPO on sums, as in the DPO reference code."""
    return (pairs.gap() - 1 / (2 * options.beta)).square()


def hinge(pairs: Pairs, options: PreferenceOptions) -> Tensor:
    """SLiC's loss (Zhao et al. 2023)."""
    return torch.relu(1 + options.margin - options.beta * pairs.gap())


def orpo(pairs: Pairs, options: PreferenceOptions) -> Tensor:
    """ORPO (Hong et al. 2024): likelihood of the chosen, plus β times a loss on the odds ratio."""
    means = pairs.policy / pairs.lengths
    log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
    return -means[:, 0] - options.beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])


LOSSES: Mapping[str, Callable[[Pairs, PreferenceOptions], Tensor]] = {
    "sigmoid": sigmoid,
    "sigmoid_norm": sigmoid_norm,
    "simpo": sigmoid_norm,
    "ipo": ipo,
    "ipo_sum": ipo_sum,
    "hinge": hinge,
    "orpo": orpo,
}


def preference_loss(
    logprobs: Tensor,
    reference: Tensor,
    lengths: Tensor,
    pair_count: int,
    chosen_tokens: int,
    options: PreferenceOptions,
) -> dict[str, Tensor]:
    """Rows alternate between chosen and rejected. The two counts are those of the whole step."""
    pairs = Pairs(*(rows.view(-1, 2) for rows in (logprobs.sum(1), reference, lengths)))
    losses = (LOSSES.get(options.loss_type) or options.own_loss)(pairs, options)
    if getattr(losses, "shape", None) != (len(pairs.policy),):
        raise InputError(f"{options.loss_type} must return a tensor with one loss for each pair.")
    loss = losses.sum() / pair_count
    gap = pairs.gap(per_token=options.loss_type in ("simpo", "orpo")).detach()
    return {
        "loss": loss - options.sft_weight * pairs.policy[:, 0].sum() / chosen_tokens,
        "accuracy": (gap > 0).sum() / pair_count,
        "margin": options.beta * gap.sum() / pair_count,
    }


def pair_arguments(pairs: Batch, options: PreferenceOptions) -> dict[str, Any]:
    """Those of `preference_loss` that follow from a step's pairs."""
    counts = {"pair_count": len(pairs) // 2, "chosen_tokens": int(pairs.lengths[::2].sum())}
    return counts | {"lengths": pairs.lengths, "options": options}


def _logistic(gap: Tensor, options: PreferenceOptions) -> Tensor:
    logit, flipped = options.beta * gap - options.margin, options.label_smoothing
    return -(1 - flipped) * logsigmoid(logit) - flipped * logsigmoid(-logit)
