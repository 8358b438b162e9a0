"""Advantages, pairing and the KL controller, against values worked out by hand."""

from math import nan, sqrt

import pytest
import torch
from pytest import approx
from torch import tensor

from snugfit.methods.advantages import generalised_advantages, group_relative, leave_one_out, whiten
from snugfit.methods.online_dpo import best_and_worst
from snugfit.methods.ppo import adapted_beta

REWARDS = tensor([[1.0, 2, 6], [0, 0, 3]])


def flat(values):
    return values.flatten().tolist()


def test_leave_one_out():
    assert flat(leave_one_out(REWARDS)) == approx([1 - 4, 2 - 3.5, 6 - 1.5, -1.5, -1.5, 3])


@pytest.mark.parametrize(
    ("scale", "first", "second"),
    [
        ("none", 1, 1),
        ("group", sqrt(7) + 1e-4, sqrt(3) + 1e-4),
        ("batch", sqrt(26 / 5) + 1e-4, sqrt(26 / 5) + 1e-4),
    ],
)
def test_group_relative(scale, first, second):
    expected = [-2 / first, -1 / first, 3 / first, -1 / second, -1 / second, 2 / second]
    assert flat(group_relative(REWARDS, scale)) == approx(expected)


def test_missing_rewards_do_not_poison_a_group():
    rewards = tensor([[1, nan, 3], [nan, nan, 2], [5, 5, 5], [nan, nan, nan]])
    rest, by_group, by_batch = [0] * 9, 1 / (sqrt(2) + 1e-4), 1 / (sqrt(3.1) + 1e-4)
    assert flat(group_relative(rewards, "none")) == [-1, 0, 1, *rest]
    assert flat(group_relative(rewards, "group")) == approx([-by_group, 0, by_group, *rest])
    assert flat(group_relative(rewards, "batch")) == approx([-by_batch, 0, by_batch, *rest])
    assert flat(leave_one_out(rewards)) == [-2, 0, 2, *rest]
    assert flat(best_and_worst(rewards)) == [2, 0]


def test_equal_rewards_give_exactly_no_advantage():
    assert not group_relative(torch.full((1, 7), 1000.1), "group").any()


def test_best_and_worst_of_each_prompt():
    assert flat(best_and_worst(tensor([[2.0, -1, 7], [4, 4, 0], [0, 1, 0]]))) == [2, 1, 3, 5, 7, 8]


def test_rewards_that_differ_only_by_rounding_are_tied():
    summed = tensor(0.1) + tensor(0.6)
    assert summed != tensor(0.7)
    assert flat(best_and_worst(tensor([[summed, 0.7], [-summed, -0.7], [0, 1e-9]]))) == [5, 4]


def test_gae_steps_over_given_tokens():
    mask = tensor([[False, True, False, False, True, False]])
    rewards, values = tensor([[9.0, 1, 9, 9, 2, 9]]), tensor([[9.0, 2, 9, 9, 0.5, 9]])
    first = 1 + 0.9 * 0.5 - 2 + 0.45 * 1.5
    advantages = generalised_advantages(rewards, values, mask, 0.9, 0.5)
    assert flat(advantages) == approx([0, first, 0, 0, 1.5, 0])


def test_gae():
    rewards, values = tensor([[0.0, 1, 2], [3, 0, 0]]), tensor([[1.0, 2, 0.5], [1, 0, 0]])
    errors = [0 + 0.9 * 2 - 1, 1 + 0.9 * 0.5 - 2, 2 - 0.5]
    second = errors[1] + 0.45 * errors[2]
    assert flat(generalised_advantages(rewards, values, values > 0, 0.9, 0.5)) == approx(
        [errors[0] + 0.45 * second, second, errors[2], 2, 0, 0], abs=1e-6
    )


def test_whitening_counts_only_masked_values():
    values, mask = tensor([[1.0, 3], [5, 99]]), tensor([[True, True], [True, False]])
    assert flat(whiten(values, mask)) == approx([-1, 0, 1, 0])
    assert flat(whiten(values, mask, keep_mean=True)) == approx([2, 3, 4, 0])
    assert flat(whiten(tensor([[7.0]]), tensor([[True]]))) == [0]


@pytest.mark.parametrize(("kl", "error"), [(6.6, 0.1), (60, 0.2), (0, -0.2)])
def test_adaptive_beta(kl, error):
    beta = adapted_beta(0.2, torch.full((50,), float(kl)), target=6, horizon=100)
    assert beta == approx(0.2 * (1 + error / 2))
