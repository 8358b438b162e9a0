"""GRPO's variants: their losses by hand and in TRL, and which completions they learn from."""

from math import log, sqrt
from statistics import mean, stdev
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from pytest import approx
from torch import tensor

from snugfit import InputError
from snugfit.config.methods import PpoOptions, RlooOptions
from snugfit.engine.model import Model
from snugfit.engine.trajectories import Trajectories
from snugfit.methods.grpo import grpo_loss
from snugfit.methods.losses import policy_loss, token_weights
from snugfit.methods.rloo import rloo_loss

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, build_trainer, job_options, relative_error, step_gradients
from support.rewards import low_words
from support.runs import assert_same_run, config_of, interrupted, run_on, trainer_on
from support.stock import gradients_of, sample_logprobs
from support.tiny import stock_model

MASK = tensor([[True, True], [True, False]])
OLD = tensor([[-1.0, -2], [-3, 0]])
ADVANTAGES = tensor([[2.0], [-1]])
STOPS = ["w20", "w21", "w22"]


def options_of(**given):
    return config_of("grpo", {"model": "any"} | given).algorithm


def loss_and_slopes(ratios, sampler=OLD, **given):
    options = options_of(**given)
    logprobs = (OLD + tensor(ratios).log()).requires_grad_()
    weights = token_weights(MASK, options.normalisation)
    loss = grpo_loss(logprobs, OLD, None, sampler, ADVANTAGES, weights, 3, options)["loss"]
    return float(loss.detach()), torch.autograd.grad(loss, logprobs)[0][MASK].tolist()


def test_gspo_clips_the_geometric_mean_of_a_completions_ratios():
    loss, slopes = loss_and_slopes([[1.5, 0.8], [0.7, 1]], loss_type="gspo", clip_low=0.2)
    assert loss == approx(-(2 * sqrt(1.2) - 0.8) / 2)
    assert slopes == approx([-sqrt(1.2) / 2, -sqrt(1.2) / 2, 0])


def test_cispo_caps_the_weight_and_keeps_every_tokens_gradient():
    loss, slopes = loss_and_slopes([[0.5, 6], [0.1, 1]], loss_type="cispo")
    assert loss == approx(-(1 * (log(0.5) - 1) + 10 * (log(6) - 2) - 0.1 * (log(0.1) - 3)) / 3)
    assert slopes == approx([-1 / 3, -10 / 3, 0.1 / 3])


def test_each_loss_has_its_papers_clip_range_by_default():
    bounds = [options_of(loss_type=name).ratio_bounds for name in ("dapo", "gspo", "cispo")]
    assert bounds == [approx((0.8, 1.2)), approx((0.9997, 1.0004)), approx((0.8, 5))]
    assert options_of(loss_type="cispo", clip_high=None).ratio_bounds[1] == 5  # as a run records it


@pytest.mark.parametrize(("cap", "weights"), [(2, [2, 0.5, 1.5]), (0, [1, 1, 1])])
def test_a_token_is_weighed_by_its_capped_ratio_to_the_sampler(cap, weights):
    sampler = OLD - tensor([[3, 0.5], [1.5, 1]]).log()
    expected = [-weight * a for weight, a in zip(weights, (2, 2, -1), strict=True)]
    loss, slopes = loss_and_slopes([[1.0, 1], [1, 1]], sampler, importance_cap=cap)
    assert [loss, *slopes] == approx([sum(expected) / 3, *(each / 3 for each in expected)])

    logprobs = OLD.clone().requires_grad_()
    ppo, rloo = PpoOptions(importance_cap=cap), RlooOptions(importance_cap=cap)
    for figures in (
        policy_loss(logprobs, None, sampler, ADVANTAGES, MASK.float(), ppo),
        rloo_loss(logprobs, None, sampler, ADVANTAGES[:, 0], 1, rloo),
    ):
        assert torch.autograd.grad(figures["loss"], logprobs)[0][MASK].tolist() == approx(expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_type": "cispo", "clip_high": 0.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
        (
            {"loss_type": "gspo", "clip_low": 0.05},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
        ),
    ],
    ids=["dapo", "cispo", "gspo"],
)
def test_the_losses_and_their_gradients_are_trls(tiny, tmp_path, ours, theirs):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    correction = {"vllm_importance_sampling_mode": "token_truncate"}
    correction["vllm_importance_sampling_clip_max"] = 1.3
    settings = trl.GRPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, report_to=[], beta=0.1, **correction, **theirs
    )
    rows = datasets.Dataset.from_list([{"prompt": "w3"}])
    trainer = trl.GRPOTrainer(str(tiny()), low_words, settings, rows)
    trainer.model.eval()
    trainer.use_vllm = True  # only its correction is wanted

    torch.manual_seed(0)
    mask = torch.arange(6) < tensor([6, 1, 4, 0, 5, 3])[:, None]  # the fourth was cut off
    old, advantages = -3 * torch.rand(6, 6) * mask, torch.randn(6, 1)
    logprobs, reference, sampler = ((old + 0.3 * torch.randn(6, 6)) * mask for _ in range(3))
    logprobs.requires_grad_()
    ids = torch.ones(6, 6, dtype=torch.int64)
    inputs = {"prompt_ids": ids, "prompt_mask": ids, "completion_ids": ids}
    inputs |= {"completion_mask": mask.long(), "num_items_in_batch": mask.sum()}
    inputs |= {"advantages": advantages[:, 0], "old_per_token_logps": old}
    inputs |= {"ref_per_token_logps": reference, "sampling_per_token_logps": sampler}
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, old, None)
    expected = trainer._compute_loss(trainer.model, inputs)

    options = options_of(beta=0.1, importance_cap=1.3, **ours)
    weights = token_weights(mask, options.normalisation)
    loss = grpo_loss(logprobs, old, reference, sampler, advantages, weights, 19, options)["loss"]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logprobs) for each in (loss, expected)))


@pytest.mark.parametrize("method", ["grpo", "rloo", "ppo"])
def test_a_step_is_corrected_by_the_samplers_own_log_probabilities(tiny, tmp_path, method):
    def policy_gradient(gap):
        trainer = build_trainer(method, tiny(), tmp_path, **PLAIN_STEP)
        with patch.object(Trajectories, "logprobs", lambda *given: stock(*given) - gap):
            return {k: v for k, v in step_gradients(trainer)[1].items() if "policy" in k}

    stock = Trajectories.logprobs
    doubled = {name: 2 * gradient for name, gradient in policy_gradient(0).items()}
    assert relative_error(policy_gradient(1), doubled) < 1e-4


def ties_odd_prompts(prompts, completion_ids, **_):
    scores = zip(prompts, low_words(completion_ids), completion_ids, strict=True)
    return [0.5 if int(p.split()[0][1:]) % 2 else score + ids[0] / 99 for p, score, ids in scores]


def grpo_by_hand(model, samples, counted=lambda sample: True):
    """The gradient of groups of three, with every completion run."""
    loss, tokens = 0, sum(len(sample["completion_ids"]) for sample in filter(counted, samples))
    for start in range(0, len(samples), 3):
        group = samples[start : start + 3]
        rewards = [sample["reward"] for sample in group]
        for sample, logprobs in zip(group, sample_logprobs(model, group), strict=True):
            advantage = (sample["reward"] - mean(rewards)) / (stdev(rewards) + 1e-4)
            loss -= counted(sample) * advantage * logprobs.sum() / tokens
    return gradients_of(loss, model)


def first_step(ranks, method, options):
    """With the rows that each backward pass was given."""
    trainer = trainer_on(ranks, method, options | PLAIN_STEP)
    with patch.object(Model, "_run_packs", autospec=True, side_effect=Model._run_packs) as passes:
        stock, logged = trainer.step, []
        trainer.step = lambda number: logged.append(stock(number)) or logged[0]
        figures, gradients = step_gradients(trainer)
    rows = [len(call.args[1]) for call in passes.call_args_list]
    return SimpleNamespace(figures=figures, samples=logged[0][1], gradients=gradients, rows=rows)


def grouped(tiny, folder, method="grpo", **changes):
    options = {"samples_per_prompt": 3, "log_samples": -1, "stop_token": STOPS}
    return job_options(method, tiny(), folder, **options | {"reward": ties_odd_prompts} | changes)


def useful(samples):
    return [sample for sample in samples if int(sample["prompt"].split()[0][1:]) % 2 == 0]


@pytest.mark.parametrize(("size", "shards"), [(1, 1), (2, 1), (2, 2)])
def test_zero_advantages_are_not_run_and_the_gradient_is_the_same(tiny, tmp_path, size, shards):
    options = grouped(tiny, tmp_path, batch_size=5, pin=[f"shards={shards}"])
    step, *_ = on_ranks(size, first_step, "grpo", options)
    assert 0 < step.rows[0] == len(useful(step.samples)) < 15
    assert step.figures["equal_groups"] == approx(1 - step.rows[0] / 15)
    assert relative_error(step.gradients, grpo_by_hand(stock_model(tiny()), step.samples)) < 2e-4


def test_a_step_of_equal_rewards_has_its_metrics_and_no_backward_pass(tiny, tmp_path):
    trainer = build_trainer("grpo", tiny(), tmp_path, reward=lambda prompts: [1] * len(prompts))
    with patch.object(trainer.optimizers["policy"], "backward") as backward:
        figures, _ = trainer.step(1)
    assert not backward.called and figures["logprob_gap"] < 1e-5
    assert [figures[name] for name in ("loss", "grad_norm", "equal_groups")] == [0, 0, 1]


def step_after_a_tied_one(ranks, options):
    trainer = trainer_on(ranks, "grpo", options | PLAIN_STEP)
    with patch("snugfit.methods.grpo.group_relative", lambda rewards, _: 0 * rewards):
        assert trainer.step(1)[0]["grad_norm"] == 0
    return step_gradients(trainer, 2)[1]


def test_a_forward_pass_with_no_backward_pass_leaves_nothing_in_the_shards(tiny, tmp_path):
    options = grouped(tiny, tmp_path, reward=low_words, lora_rank=4)
    pins = ["shards=2", "streamed=policy", "recompute_blocks=2", "offload_activations=true"]
    (expected,) = on_ranks(1, step_after_a_tied_one, options)
    gradients, _ = on_ranks(2, step_after_a_tied_one, options | {"pin": pins})
    assert relative_error(gradients, expected) < 2e-4


def test_cut_off_completions_stay_in_the_baseline_and_leave_the_loss(tiny, tmp_path):
    options = grouped(tiny, tmp_path, reward=low_words, mask_truncated=True)
    (step,) = on_ranks(1, first_step, "grpo", options)
    assert 0 < step.rows[0] <= sum(sample["finished"] for sample in step.samples) < 12
    expected = grpo_by_hand(stock_model(tiny()), step.samples, lambda sample: sample["finished"])
    assert relative_error(step.gradients, expected) < 2e-4


@pytest.mark.parametrize("method", ["grpo", "rloo", "ppo"])
def test_if_all_are_cut_off_and_masked_nothing_is_learnt(tiny, tmp_path, method):
    options = {"mask_truncated": True, "max_response_tokens": 1, "batch_size": 1, "beta": 0.1}
    trainer = build_trainer(method, tiny(), tmp_path, seed=1, **options, **PLAIN_STEP)
    figures, gradients = step_gradients(trainer)
    assert figures["finished"] == 0 and not any(each.any() for each in gradients.values())


def test_the_overlong_penalty_rises_across_its_buffer(tiny, tmp_path):
    options = {"overlong_buffer": 8, "stop_token": STOPS, "batch_size": 8}
    trainer = build_trainer("grpo", tiny(), tmp_path, **options)
    trainer.method.rng = np.random.default_rng(0)
    batch = trainer.method.sample(trainer.data.training.of_step(1))
    ids = [response.ids for response in batch.responses]
    penalties = tensor(low_words(ids)) - trainer.method.score(batch)
    assert {3, 6, 12} <= {len(each) for each in ids}
    assert penalties.tolist() == approx([max(0, len(each) - 4) / 8 for each in ids], abs=1e-6)


@pytest.mark.parametrize("size", [1, 2])
def test_dynamic_sampling_fills_the_step_with_groups_that_differ(tiny, tmp_path, size):
    step, *_ = on_ranks(size, first_step, "grpo", grouped(tiny, tmp_path, dynamic_sampling=True))
    assert step.rows == [12] and len(step.samples) > 12
    expected = grpo_by_hand(stock_model(tiny()), useful(step.samples)[:12])
    assert relative_error(step.gradients, expected) < 2e-4


@pytest.mark.parametrize("method", ["grpo", "rloo", "online-dpo"])
def test_dynamic_sampling_gives_up_after_its_rounds(tiny, tmp_path, method):
    options = {"dynamic_sampling": True, "dynamic_sampling_rounds": 3, "max_response_tokens": 2}
    options |= {"reward": lambda prompts: [1] * len(prompts)}
    figures, samples = build_trainer(method, tiny(), tmp_path, **options, log_samples=-1).step(1)
    assert figures["loss"] is None and len({sample["prompt"] for sample in samples}) == 12


def test_dynamic_sampling_resumes_to_the_bit(tiny, tmp_path):
    changes = {"dynamic_sampling": True, "save_every": 1, "mini_batches": 2}
    whole, resumed = (grouped(tiny, tmp_path / name, "rloo", **changes) for name in "ab")
    interrupted(1, "rloo", resumed, 2)
    assert_same_run(run_on(1, "rloo", resumed), run_on(1, "rloo", whole))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss_type": "cispo", "clip_low": 0.1}, "--clip-low has no meaning"),
        ({"dynamic_sampling_rounds": 3}, "needs --dynamic-sampling"),
        ({"overlong_buffer": 9, "max_response_tokens": 8}, "--overlong-buffer is more than"),
    ],
)
def test_options_that_would_do_nothing_or_too_much_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        options_of(**given)
