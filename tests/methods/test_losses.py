"""Every loss, against values worked out by hand."""

from math import exp, log

import pytest
import torch
from pytest import approx
from torch import tensor

from snugfit.config.methods import PREFERENCE_LOSSES, DpoOptions, GrpoOptions, RlooOptions
from snugfit.methods.grpo import grpo_loss
from snugfit.methods.kto import kto_loss
from snugfit.methods.losses import (
    clipped_loss,
    kl_estimate,
    likelihood_loss,
    probability_ratios,
    token_weights,
    value_loss,
)
from snugfit.methods.online_dpo import online_dpo_loss
from snugfit.methods.ppo import pretraining_loss
from snugfit.methods.preferences import LOSSES, preference_loss
from snugfit.methods.reward import pairwise_loss
from snugfit.methods.rloo import rloo_loss

MASK = tensor([[True, True, True], [True, False, False]])


def sigmoid(x):
    return 1 / (1 + exp(-x))


def logistic(x):
    return -log(sigmoid(x))


def floats(figures):
    return {name: float(value.detach()) for name, value in figures.items()}


@pytest.mark.parametrize(
    ("normalisation", "long", "short"),
    [("dapo", 1 / 4, 1 / 4), ("grpo", 1 / 6, 1 / 2), ("dr_grpo", 1 / 10, 1 / 10)],
)
def test_token_weights(normalisation, long, short):
    weights = token_weights(MASK, normalisation, limit=5)
    assert weights.flatten().tolist() == approx([long, long, long, short, 0, 0])


def test_likelihood_is_the_mean_over_tokens():
    logprobs, weights = tensor([[-1.0, -2, -3], [-6, 0, 0]]), token_weights(MASK)
    assert floats(likelihood_loss(logprobs, weights)) == {"loss": 3}
    assert floats(pretraining_loss(logprobs, weights, 2)) == {"loss": 6, "pretrain_loss": 3}


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("k1", [0.5, -1, 0]), ("k2", [0.125, 0.5, 0]), ("k3", [exp(-0.5) - 0.5, exp(1) - 2, 0])],
)
def test_kl_estimators(estimator, expected):
    assert kl_estimate(tensor([0.5, -1, 0]), estimator).tolist() == approx(expected)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.1, 2, -2.2, -2.2),
        (1.5, 2, -2.6, 0),
        (0.5, 2, -1.0, -1.0),
        (0.5, -2, 1.6, 0),
        (1.5, -2, 3.0, 3.0),
    ],
)
def test_the_surrogate_is_clipped_only_where_that_is_worse(ratio, advantage, loss, slope):
    logprobs = tensor([-1 + log(ratio)], requires_grad=True)
    figures = clipped_loss((logprobs + 1).exp(), tensor([advantage]), tensor(1.0), (0.8, 1.3))
    figures["loss"].backward()
    assert floats(figures) == approx({"loss": loss, "clipped": float(slope == 0)})
    assert float(logprobs.grad) == approx(slope)


def test_without_old_scores_the_surrogate_has_the_policy_gradient():
    logprobs = tensor([-1.0, -3], requires_grad=True)
    ratios = probability_ratios(logprobs, None)
    clipped_loss(ratios, tensor([2.0, -4]), tensor(0.5), (0.8, 1.2))["loss"].backward()
    assert logprobs.grad.tolist() == [-1, 2]


@pytest.mark.parametrize(("clip", "errors"), [(0.2, 0.8**2 + 2**2), (0, 0.5**2 + 2**2)])
def test_value_loss_takes_the_larger_error(clip, errors):
    values, old, returns = tensor([0.5, -1]), tensor([0.0, 0]), tensor([1.0, 1])
    assert floats(value_loss(values, old, returns, tensor(0.5), clip)) == approx(
        {"loss": errors / 4}
    )


def test_rloo_clips_the_ratio_of_a_whole_completion():
    old = tensor([[-1.0, -1], [-2, 0]])
    logprobs = old + tensor([[log(1.15), log(1.15)], [log(0.9), 0]])
    figures = rloo_loss(logprobs, old, old, tensor([1.0, -2]), 2, RlooOptions())
    assert floats(figures) == approx({"loss": -(1.2 - 1.8) / 2, "clipped": 0.5})


def test_grpo_adds_a_kl_term_weighted_by_the_ratio():
    old = tensor([[-1.0, -2]])
    logprobs = old + tensor([[log(1.1), log(1.5)]])
    reference = logprobs - tensor([[0.5, -1]])
    kl = [exp(-0.5) - 0.5, exp(1) - 2]
    options = GrpoOptions(beta=0.1)
    figures = grpo_loss(
        logprobs, old, reference, old, tensor([[2.0]]), torch.ones(1, 2) / 2, 2, options
    )
    loss = -(1.1 + 1.2) + 0.1 * (1.1 * kl[0] + 1.5 * kl[1]) / 2
    assert floats(figures) == approx({"loss": loss, "clipped": 0.5, "kl": sum(kl) / 2})


# Sums: the chosen -3 over 2 tokens, the rejected -8 over 4. The reference gives -4 and -6.
PAIR = tensor([[-1.0, -2, 0, 0], [-2, -2, -2, -2]])
GAP, GAP_PER_TOKEN = 1 + 2, 1 / 2 + 2 / 4


def log_odds(logprob):
    return log(exp(logprob) / (1 - exp(logprob)))


PAIR_CASES = [
    ({}, logistic(0.2 * GAP)),
    ({"label_smoothing": 0.1}, 0.9 * logistic(0.6) + 0.1 * logistic(-0.6)),
    ({"margin": 1.0}, logistic(0.6 - 1)),
    ({"reference_free": True}, logistic(0.2 * 5)),
    ({"sft_weight": 2.0}, logistic(0.6) + 2 * 1.5),
    ({"loss_type": "sigmoid_norm"}, logistic(0.2 * GAP_PER_TOKEN)),
    ({"loss_type": "simpo", "margin": 0.3}, logistic(0.2 * (2 - 1.5) - 0.3)),
    ({"loss_type": "ipo"}, (GAP_PER_TOKEN - 2.5) ** 2),
    ({"loss_type": "ipo_sum"}, (GAP - 2.5) ** 2),
    ({"loss_type": "hinge"}, 1 - 0.6),
    ({"loss_type": "hinge", "margin": -0.5}, 0),
    ({"loss_type": "orpo"}, 1.5 + 0.2 * logistic(log_odds(-1.5) - log_odds(-2))),
]


@pytest.mark.parametrize(("changes", "expected"), PAIR_CASES, ids=str)
def test_preference_losses(changes, expected):
    options = DpoOptions(beta=0.2, **changes)
    reference = tensor([-4.0, -6]) * options.uses_reference
    figures = preference_loss(PAIR, reference, tensor([2, 4]), 1, 2, options)
    assert float(figures["loss"]) == approx(expected)


def test_every_named_preference_loss_exists_and_has_a_case():
    cases = {changes.get("loss_type", "sigmoid") for changes, _ in PAIR_CASES}
    assert cases == set(LOSSES) == set(PREFERENCE_LOSSES)


def test_a_pair_gives_its_share_of_the_steps_figures():
    options = DpoOptions(beta=0.2, sft_weight=1.0)
    figures = preference_loss(PAIR, tensor([-4.0, -6]), tensor([2, 4]), 4, 10, options)
    assert floats(figures) == approx(
        {"loss": logistic(0.6) / 4 + 3 / 10, "accuracy": 1 / 4, "margin": 0.6 / 4}
    )


def test_orpo_is_finite_for_a_certain_response():
    logprobs = tensor([[0.0], [-1]], requires_grad=True)
    options = DpoOptions(loss_type="orpo")
    loss = preference_loss(logprobs, torch.zeros(2), tensor([1, 1]), 1, 1, options)["loss"]
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


def test_online_dpo_is_dpo_and_reports_the_kl():
    reference = tensor([[-2.0, -2, 0, 0], [-2, -2, -1, -1]])
    counts = {"lengths": tensor([2, 4]), "pair_count": 1, "chosen_tokens": 2}
    figures = floats(online_dpo_loss(PAIR, reference, 6, options=DpoOptions(beta=0.2), **counts))
    assert figures["loss"] == approx(logistic(0.6))
    assert figures["kl"] == approx((exp(-1) + 2 * (exp(1) - 2)) / 6)


def test_kto():
    logprobs, reference = tensor([[-1.0, -2], [-4, 0]]), tensor([-5.0, -3])
    figures = kto_loss(logprobs, reference, tensor(0.5), tensor([True, False]), tensor([1, 2]), 0.1)
    expected = 1 - sigmoid(0.1 * (2 - 0.5)) + 2 * (1 - sigmoid(0.1 * (0.5 + 1)))
    assert floats(figures) == approx({"loss": expected})


def test_reward_loss_with_margins_and_centring():
    outputs = tensor([[9.0, 2], [0.5, 9], [9, -1], [9, 1]])
    places, margins = tensor([[1], [0], [1], [1]]), tensor([0.5, 0.5, 0, 0])
    loss = (logistic(1.5 - 0.5) + 0.1 * 2.5**2 + logistic(-2)) / 2
    assert floats(pairwise_loss(outputs, places, margins, 0.1, 2)) == approx(
        {"loss": loss, "accuracy": 0.5, "margin": -0.25}
    )


def test_reward_loss_is_finite_for_a_pair_that_is_far_wrong():
    figures = pairwise_loss(tensor([[-50.0], [50]]), tensor([[0], [0]]), torch.zeros(2), 0, 1)
    assert float(figures["loss"]) == approx(100)
