"""The options whose effect takes more than one update to show, and those that are refused."""

import pytest
import torch
from pytest import approx

import snugfit
from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch

from support.jobs import PLAIN_STEP, build_trainer, masters, relative_error, step_gradients, train
from support.stock import of_role
from support.tiny import random_rows, stock_logprobs, stock_model, write_rows

CLIPPED = ("rloo", "grpo", "ppo")


@pytest.mark.parametrize("method", CLIPPED)
def test_each_epoch_visits_every_completion_once_in_mini_batches(tiny, tmp_path, method):
    options = {"samples_per_prompt": 2, "update_epochs": 2, "mini_batches": 3, "log_samples": -1}
    trainer = build_trainer(method, tiny(), tmp_path, **options)
    policy, parts = trainer.method.policy, []
    backward = policy.backward

    def watched(batch, loss, **arguments):
        parts.append([list(response.ids) for response in batch.responses])
        if len(parts) == 1:  # each row's old scores are its own
            torch.testing.assert_close(arguments["old"], policy.logprobs(batch))
        backward(batch, loss, **arguments)

    policy.backward = watched
    _, samples = trainer.step(1)
    assert policy.updates == 6 and [len(part) for part in parts] == [3, 3, 2] * 2
    for epoch in (parts[:3], parts[3:]):
        visited = [ids for part in epoch for ids in part]
        assert sorted(visited) == sorted(sample["completion_ids"] for sample in samples)
    assert parts[:3] != parts[3:]


@pytest.mark.parametrize("method", CLIPPED)
def test_each_clip_bound_holds_back_a_second_epoch(tiny, tmp_path, method):
    def clipped(low, high):
        options = {"clip_low": low, "clip_high": high, "update_epochs": 2, "samples_per_prompt": 2}
        return build_trainer(method, tiny(), tmp_path, **options).step(1)[0]["clipped"]

    below, above = clipped(0.05, 1e9), clipped(1, 0.05)
    assert below > 0 and above > 0
    assert clipped(0.05, None) == approx(below + above)


def test_value_clipping_raises_the_loss_of_a_second_epoch(tiny, tmp_path):
    def critic_loss(clip):
        options = {"value_clip": clip, "update_epochs": 2, "critic_lr": 1e-4}
        trainer = build_trainer("ppo", tiny(), tmp_path, critic=tiny(scalar=True), **options)
        return trainer.step(1)[0]["critic_loss"]

    assert critic_loss(1e-3) > critic_loss(0) == approx(critic_loss(100))


def test_critic_warmup_leaves_the_policy_alone(tiny, tmp_path):
    trainer = build_trainer("ppo", tiny(), tmp_path, steps=3, critic_warmup_steps=2)
    moved = []
    for step in (1, 2, 3):
        _, changes = step_gradients(trainer, step)
        moved.append({name.partition("/")[0] for name, change in changes.items() if change.any()})
    assert moved == [{"critic"}, {"critic"}, {"critic", "policy"}]


def test_the_critic_has_its_own_rate_and_decay(tiny, tmp_path):
    def change(**options):
        options = PLAIN_STEP | {"critic": tiny(scalar=True, seed=1)} | options
        trainer = build_trainer("ppo", tiny(), tmp_path, **options)
        return masters(trainer), step_gradients(trainer)[1]

    (start, plain), (_, changed) = change(), change(critic_lr=0.5, critic_weight_decay=0.1)
    decay = {name: 0.1 * weight * (weight.ndim > 1) for name, weight in start.items()}
    expected = {name: 0.5 * (plain[name] + decay[name]) for name in of_role(plain, "critic")}
    assert relative_error(of_role(changed, "critic"), expected) < 1e-5
    assert relative_error(of_role(changed, "policy"), of_role(plain, "policy")) == 0


def test_averaged_weights_are_exported_beside_the_last(tiny, tmp_path):
    def weights(folder):
        return stock_model(folder).state_dict()

    average = weights(tiny())
    for steps in (1, 2):  # the second call resumes
        result = train("ppo", tiny(), tmp_path, steps=steps, ema_decay=0.75, lr=0.01)
        average = {k: 0.75 * average[k] + 0.25 * v for k, v in weights(result.model).items()}
    assert relative_error(weights(result.output / "model-ema"), average) < 1e-6
    assert relative_error(weights(result.model), average) > 1e-2


def test_an_adaptive_kl_weight_rises_while_the_kl_is_over_its_target(tiny, tmp_path):
    options = {"beta": 0.1, "kl_target": 1e-6, "kl_horizon": 8, "kl_estimator": "k2"}
    trainer = build_trainer("ppo", tiny(), tmp_path, steps=4, **options)
    betas = [trainer.step(step)[0]["beta"] for step in range(1, 5)]
    assert betas == approx([0.1, 0.09, 0.099, 0.1089])


def test_the_reward_margin_adds_to_the_column(tiny, tmp_path):
    def loss(option, column):
        rows = [row | {"margin": column} for row in random_rows()["pairs"]]
        data = write_rows(tmp_path / "rows.jsonl", rows)
        return build_trainer("reward", tiny(), tmp_path, data=data, margin=option).step(1)[0][
            "loss"
        ]

    assert loss(0, 0) < loss(0.5, 1) == approx(loss(0, 1.5))


@pytest.mark.parametrize(
    "options", [{"reference_free": True}, {"loss_type": "simpo"}, {"loss_type": "orpo"}], ids=str
)
def test_a_loss_without_a_reference_loads_none(tiny, tmp_path, options):
    trainer = build_trainer("dpo", tiny(), tmp_path, **options)
    assert [role.name for role in trainer.job.roles] == ["policy"]
    assert trainer.step(1)[0]["loss"] > trainer.step(1)[0]["loss"]


def test_kto_learns_from_a_step_of_one_row(tiny, tmp_path):
    row = {"prompt": "w3", "completion": " w4", "label": True}
    data = write_rows(tmp_path / "rows.jsonl", [row])
    trainer = build_trainer("kto", tiny(), tmp_path, data=data, beta=0.5)
    trainer.step(1)
    now = trainer.method.policy.sequence_logprobs(Batch([Example([3], (Response([4, 1]),))]))
    gain = now - stock_logprobs(stock_model(tiny()), [3], [4, 1]).sum().detach()
    assert gain > 0
    assert trainer.step(2)[0]["loss"] == approx(1 - float(torch.sigmoid(0.5 * gain)), abs=1e-5)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("dpo", {"loss_type": "ipo", "label_smoothing": 0.1}, "--label-smoothing has no meaning"),
        ("dpo", {"loss_type": "orpo", "margin": 1}, "--margin has no meaning"),
        ("dpo", {"loss_type": "sigmod"}, "--loss-type takes one of sigmoid"),
        ("dpo", {"loss_type": "absent.py:loss"}, "there is no file absent.py"),
        ("ppo", {"kl_target": 1, "beta": 0}, "--kl-target adapts --beta"),
        ("ppo", {"kl_estimator": "k3", "beta": 0}, "--kl-estimator shapes the KL penalty"),
        ("ppo", {"kl_horizon": 5}, "--kl-horizon needs a --kl-target"),
        ("ppo", {"pretrain_weight": 5}, "--pretrain-weight needs --pretrain-data"),
        ("ppo", {"batch_size": 4, "mini_batches": 5}, "more than the 4 completions"),
        ("ppo", {"missing_stop_mode": "replace"}, "needs a --missing-stop-penalty"),
        ("ppo", {"reward": "answer", "reward_weights": [1, 2]}, "one weight for each of the 1"),
        ("grpo", {"samples_per_prompt": 1}, "--samples-per-prompt must be at least 2"),
    ],
)
def test_options_that_could_have_no_effect_are_refused(tiny, method, options, message):
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.plan(method, model=tiny(), **options)
