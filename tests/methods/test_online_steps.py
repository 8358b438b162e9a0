"""Whole steps of the online methods, redone token by token with stock models.

Each test looks at the second step, when the policy has moved away from its reference.
"""

from statistics import mean, stdev
from unittest.mock import patch

import pytest
import torch
from pytest import approx
from torch.nn.functional import logsigmoid

from snugfit.engine.model import Model

from support.jobs import PLAIN_STEP, build_trainer, masters, relative_error, step_gradients
from support.stock import gradients_of, of_role, sample_logprobs, stock_classifier, stock_values
from support.tiny import random_rows, stock_logprobs, stock_model, write_rows

GROUP, RATE, LIMIT = 3, 0.25, 12


class SecondStep:
    def __init__(self, method, tiny, folder, **options):
        self.temperature = options.get("temperature", 1.0)
        options |= PLAIN_STEP | {"lr": RATE, "samples_per_prompt": GROUP, "log_samples": -1}
        options["stop_token"] = ["w20", "w21", "w22"]  # so that lengths differ
        self.trainer = build_trainer(method, tiny(), folder, batch_size=3, **options)
        self.trainer.step(1)
        self._before = masters(self.trainer)
        self.figures, self.samples = self.trainer.step(2)
        self.gradients = {k: (self._before[k] - v) / RATE for k, v in masters(self.trainer).items()}

        self.policy = self.as_before(stock_model(tiny()), "policy")
        self.logprobs = sample_logprobs(self.policy, self.samples, self.temperature)
        with torch.no_grad():
            reference = sample_logprobs(stock_model(tiny()), self.samples, self.temperature)
        self.log_ratios = [a - b for a, b in zip(self.logprobs, reference, strict=True)]
        self.rewards = [sample["reward"] for sample in self.samples]
        self.tokens = sum(map(len, self.logprobs))
        rows = range(len(self.samples))
        self.groups = [rows[start : start + GROUP] for start in rows[::GROUP]]

    def as_before(self, model, role):
        model.load_state_dict(
            {k.partition("/")[2]: v for k, v in of_role(self._before, role).items()}
        )
        return model

    def assert_gradient(self, loss, model=None, role="policy"):
        expected = gradients_of(loss, model or self.policy, role)
        assert relative_error(of_role(self.gradients, role), expected) < 2e-4


@pytest.mark.parametrize(
    ("beta", "pack_tokens", "scoring_passes"),
    [(0, 8, []), (0.3, 200, ["reference"]), (0.3, 8, ["reference", "policy"])],
    ids=["no KL", "whole groups in a pack", "groups over the budget"],
)
def test_rloo(tiny, tmp_path, beta, pack_tokens, scoring_passes):
    with patch.object(Model, "outputs", autospec=True, side_effect=Model.outputs) as outputs:
        step = SecondStep("rloo", tiny, tmp_path, beta=beta, pin=f"pack_tokens={pack_tokens}")
    assert [call.args[0].role for call in outputs.call_args_list] == scoring_passes * 2
    if beta:
        kl = sum((torch.exp(-d) - 1 + d).sum().item() for d in step.log_ratios) / step.tokens
        assert step.figures["kl"] == approx(kl, rel=1e-3)
    rewards = [
        r - beta * d.sum().detach() for r, d in zip(step.rewards, step.log_ratios, strict=True)
    ]
    terms = [
        (rewards[i] - sum(rewards[j] for j in group if j != i) / 2) * step.logprobs[i].sum()
        for group in step.groups
        for i in group
    ]
    step.assert_gradient(-sum(terms) / len(terms))


@pytest.mark.parametrize(
    ("loss_type", "scale", "beta"),
    [("dapo", "group", 0), ("grpo", "batch", 2), ("dr_grpo", "none", 0)],
)
def test_grpo(tiny, tmp_path, loss_type, scale, beta):
    options = {"loss_type": loss_type, "scale_rewards": scale, "beta": beta, "temperature": 0.7}
    step = SecondStep("grpo", tiny, tmp_path, **options)
    loss, count = 0, len(step.samples)
    for group in step.groups:
        rewards = [step.rewards[i] for i in group]
        spread = {"group": stdev(rewards) + 1e-4, "batch": stdev(step.rewards) + 1e-4, "none": 1}
        for i in group:
            advantage = (step.rewards[i] - mean(rewards)) / spread[scale]
            ratio, d = (step.logprobs[i] - step.logprobs[i].detach()).exp(), step.log_ratios[i]
            divisor = {"dapo": step.tokens, "grpo": count * len(d), "dr_grpo": count * LIMIT}
            loss += (ratio * (beta * ((-d).exp() - 1 + d) - advantage)).sum() / divisor[loss_type]
    assert step.figures["loss"] == approx(float(loss.detach()), abs=1e-5)
    step.assert_gradient(loss)


@pytest.mark.parametrize("reference_free", [False, True])
def test_online_dpo(tiny, tmp_path, reference_free):
    step = SecondStep("online-dpo", tiny, tmp_path, beta=0.2, reference_free=reference_free)
    scores = [each.sum() for each in (step.logprobs if reference_free else step.log_ratios)]
    ranked = [sorted(group, key=lambda i: -step.rewards[i]) for group in step.groups]
    loss = -sum(logsigmoid(0.2 * (scores[r[0]] - scores[r[-1]])) for r in ranked) / len(ranked)
    assert step.figures["loss"] == approx(float(loss.detach()), abs=1e-5)
    step.assert_gradient(loss)


def standardised(values):
    return (values - values.mean()) / values.std()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0, "whiten_advantages": False, "gamma": 0.9, "gae_lambda": 0.5},
        {"beta": 2, "kl_estimator": "k2", "whiten_rewards": True},
        {"beta": 2, "kl_estimator": "k3", "temperature": 1.5},
        {"score_clip": 0.15, "missing_stop_penalty": 0.7},
        {"missing_stop_penalty": 0.7, "missing_stop_mode": "replace"},
        {"beta": 1, "kl_target": 5, "kl_horizon": 18},
    ],
    ids=str,
)
def test_ppo(tiny, tmp_path, options):
    critic_folder = tiny(scalar=True, seed=1)
    step = SecondStep("ppo", tiny, tmp_path, critic=critic_folder, critic_lr=RATE, **options)
    critic = step.as_before(stock_classifier(critic_folder), "critic")
    # The first step's KL is 0, so an adaptive weight falls by 0.2 x 9 responses / its horizon.
    beta = options.get("beta", 0.05) * (0.9 if "kl_target" in options else 1)
    gamma, lam = options.get("gamma", 1), options.get("gae_lambda", 0.95)

    rewards, values = [], []
    for sample, d in zip(step.samples, map(torch.detach, step.log_ratios), strict=True):
        score = min(sample["reward"], options.get("score_clip", 1))
        if not sample["finished"] and "missing_stop_penalty" in options:
            score = -0.7 if "missing_stop_mode" in options else score - 0.7
        kl = {"k1": d, "k2": d * d / 2, "k3": (-d).exp() - 1 + d}[options.get("kl_estimator", "k1")]
        rewards.append(-beta * kl + score * (torch.arange(len(d)) == len(d) - 1))
        ids = sample["prompt_ids"] + sample["completion_ids"]
        values.append(stock_values(critic, ids)[-len(d) - 1 : -1])
    if options.get("whiten_rewards"):
        every = torch.cat(rewards)
        rewards = (standardised(every) + every.mean()).split([len(r) for r in rewards])
    advantages = []
    for reward, value in zip(rewards, values, strict=True):
        v = [*value.tolist(), 0]
        errors = [r + gamma * v[t + 1] - v[t] for t, r in enumerate(reward.tolist())]
        advantages += [
            sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:]))
            for t in range(len(errors))
        ]
    advantages, values = torch.tensor(advantages), torch.cat(values)

    critic_loss = (values - (advantages + values.detach())).square().mean() / 2
    assert step.figures["critic_loss"] == approx(float(critic_loss.detach()), rel=1e-4)
    step.assert_gradient(critic_loss, critic, "critic")
    if options.get("whiten_advantages", True):
        advantages = standardised(advantages)
    step.assert_gradient(-(advantages * torch.cat(step.logprobs)).mean())
    assert step.figures.get("beta", 0) == approx(beta)
    assert {sample["finished"] for sample in step.samples} == {True, False}


def test_ppo_adds_a_weighted_loss_on_pretraining_text(tiny, tmp_path):
    rows = [{"text": row["prompt"]} for row in random_rows(3, prompt=(3, 9))["prompts"]]
    texts = write_rows(tmp_path / "texts.jsonl", rows)
    options = {"beta": 0, "whiten_advantages": False, "pretrain_weight": 3}

    def no_reward(completions):
        return [0.0] * len(completions)

    step = SecondStep("ppo", tiny, tmp_path, reward=no_reward, pretrain_data=texts, **options)
    documents = [[*(int(word[1:]) for word in row["text"].split()), 1] for row in rows]
    loss = -torch.cat([stock_logprobs(step.policy, ids[:1], ids[1:]) for ids in documents]).mean()
    assert step.figures["pretrain_loss"] == approx(float(loss.detach()), rel=1e-5)
    step.assert_gradient(3 * loss)


def test_in_bf16_a_policy_that_equals_its_reference_has_no_kl(tiny, tmp_path):
    options = {"precision": "bf16", "beta": 0.04, "batch_size": 12}
    trainer = build_trainer("grpo", tiny(hidden_size=256, head_dim=64), tmp_path, **options)
    assert trainer.step(1)[0]["kl"] == 0


@pytest.mark.parametrize("tie", [[5, 5, 5], [5, None, 5]])
def test_in_online_dpo_a_tie_teaches_nothing(tiny, tmp_path, tie):
    def gradients(rewards):
        options = {"batch_size": 2, "samples_per_prompt": 3, "sft_weight": 1, **PLAIN_STEP}
        trainer = build_trainer(
            "online-dpo", tiny(), tmp_path, reward=lambda **_: rewards, **options
        )
        return step_gradients(trainer)[1]

    assert not any(gradient.any() for gradient in gradients(tie * 2).values())
    assert relative_error(gradients([1, 0, 2, *tie]), gradients([1, 0, 2, None, None, None])) == 0
