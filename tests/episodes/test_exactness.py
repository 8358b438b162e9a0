"""Episodes, held to stock transformers on each whole episode."""

import random
import threading
from unittest.mock import patch

import pytest
import torch

from snugfit.training.dry_run import WorstCase

from support.agents import agent_trainer, chat_tokenizer, echo, episode_options
from support.groups import on_ranks
from support.jobs import PLAIN_STEP, masters, relative_error, train
from support.moe import MOE_FAMILIES
from support.qwen3_5 import TEXT_MODELS
from support.stock import gradients_of, of_role, sample_logprobs
from support.subwords import write_with
from support.tiny import stock_model

FAMILIES = {"dense": {}, "windowed": {"family": "gemma2"}, "recurrent": TEXT_MODELS["dense"]}
FAMILIES["experts"] = {"family": "qwen3_moe", **MOE_FAMILIES["qwen3_moe"]}
TURNS = {"reply": echo, "max_turn_tokens": 7, "max_turns": 4, "max_response_tokens": 130}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_with(tmp_path_factory.mktemp("model"), chat_tokenizer())


def first_step(ranks, model, folder, in_fixed_order=True, **changes):
    trainer = agent_trainer(model, folder, ranks=ranks, **TURNS | changes)
    trainer.sampler.in_fixed_order = in_fixed_order
    return trainer.step(1)


def assert_as_stock(samples, folder):
    with torch.no_grad():
        for sample, stock in zip(
            samples, sample_logprobs(stock_model(folder), samples), strict=True
        ):
            expected = stock * torch.tensor(sample["trained"])
            torch.testing.assert_close(
                torch.tensor(sample["logprobs"]), expected, atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_sampled_token_has_stocks_logprob_on_one_rank_and_from_the_shards(family, tmp_path):
    folder = write_with(tmp_path / "model", chat_tokenizer(), **FAMILIES[family])
    ((line, samples),) = on_ranks(1, first_step, folder, tmp_path)
    assert line["turns"] > 2 and line["logprob_gap"] < 1e-4 and not line["preemptions"]
    assert_as_stock(samples, folder)

    pins = ["shards=2", "generate=shards"]
    (sharded, theirs), _ = on_ranks(2, first_step, folder, tmp_path, pin=pins)
    assert [one["messages"] for one in theirs] == [one["messages"] for one in samples]
    assert sharded["turns"] == line["turns"] and sharded["logprob_gap"] < 1e-4
    assert_as_stock(theirs, folder)


def test_neither_the_order_of_replies_nor_the_cache_nor_the_ranks_change_a_sample(model, tmp_path):
    def ids(size, **changes):
        (line, samples), *_ = on_ranks(size, first_step, model, tmp_path, **changes)
        return [sample["completion_ids"] for sample in samples], line["preemptions"]

    expected, _ = ids(1)
    cramped, preemptions = ids(1, pin=["cache_tokens=208", "decode_rows=4"])
    assert cramped == expected and preemptions
    for generate in ("shards", "replica"):
        pins = ["shards=2", f"generate={generate}"]
        assert ids(2, in_fixed_order=False, pin=pins) == (expected, 0)


def test_no_token_runs_through_the_model_twice(model, tmp_path):
    trainer = agent_trainer(model, tmp_path, **TURNS)
    view = trainer.sampler.view
    with patch.object(view, "hidden", wraps=view.hidden) as hidden:
        _, samples = trainer.step(1)
    prefix = len(samples[0]["prompt_ids"]) - 1
    once = prefix + sum(len(sample["completion_ids"]) for sample in samples)
    assert sum(len(call.args[0]) for call in hidden.call_args_list) == once


@pytest.mark.parametrize("in_fixed_order", [True, False])
def test_rows_decode_on_while_another_waits(in_fixed_order, model, tmp_path):
    """The first reply comes only once the other rows have sampled one turn, or two."""
    calls, others_went_on = [], threading.Event()

    def reply(messages):
        calls.append(messages)
        if len(calls) == (4 if in_fixed_order else 7):
            others_went_on.set()
        assert messages is not calls[0] or others_went_on.wait(30)
        return "more"

    changes = {"reply": reply, "max_turns": 3, "pin": "decode_rows=1"}
    ((line, _),) = on_ranks(1, first_step, model, tmp_path, in_fixed_order, **changes)
    assert (line["turns"], line["tool_failures"]) == (3, 0)


def samples_and_gradients(trainer):
    before = masters(trainer)
    _, samples = trainer.step(1)
    return samples, {name: before[name] - after for name, after in masters(trainer).items()}


def test_grpo_learns_from_sampled_tokens_alone(model, tmp_path):
    trainer = agent_trainer(model, tmp_path, scale_rewards="none", beta=0.1, **TURNS | PLAIN_STEP)
    samples, gradients = samples_and_gradients(trainer)

    stock, rewards = stock_model(model), torch.tensor([one["reward"] for one in samples]).view(2, 2)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    sums = [
        logprobs[torch.tensor(sample["trained"])].sum()
        for sample, logprobs in zip(samples, sample_logprobs(stock, samples), strict=True)
    ]
    loss = -(torch.stack(sums) * advantages).sum() / sum(sum(one["trained"]) for one in samples)
    assert relative_error(gradients, gradients_of(loss, stock)) < 1e-3


def test_ppo_discounts_over_sampled_tokens_alone(model, tmp_path):
    options = {"gamma": 0.9, "gae_lambda": 0.8, "whiten_advantages": False, "beta": 0}
    trainer = agent_trainer(model, tmp_path, "ppo", **options | TURNS | PLAIN_STEP)
    # A value for each place, so that reading one at the wrong place shows.
    trainer.method.critic.values = lambda batch: torch.arange(batch.width).cos() * batch.mask
    samples, gradients = samples_and_gradients(trainer)

    stock, loss = stock_model(model), 0
    for sample, logprobs in zip(samples, sample_logprobs(stock, samples), strict=True):
        reward, following, advantage = sample["reward"], 0.0, 0.0
        for place in reversed(torch.tensor(sample["trained"]).nonzero()[:, 0]):
            advantage = reward + 0.9 * following - place.cos() + 0.9 * 0.8 * advantage
            reward, following = 0.0, place.cos()
            loss -= advantage * logprobs[place]
    loss /= sum(sum(sample["trained"]) for sample in samples)
    assert relative_error(of_role(gradients, "policy"), gradients_of(loss, stock)) < 1e-3


def test_the_proof_of_a_plan_gives_the_longest_reply(model, tmp_path):
    trainer = agent_trainer(model, tmp_path, **TURNS)
    runner, given = trainer.sampler.runner, []
    runner.extend = lambda requests, extend=runner.extend: (
        given.extend(len(request.tokens) - request.cached for request in requests),
        extend(requests),
    )
    WorstCase(trainer.spec, trainer.plan, trainer.models, trainer.sampler).generate()
    assert set(given) == {TURNS["max_response_tokens"] - 2}


class Dice:
    def __init__(self):
        self.reset()

    def reset(self, **_):
        return f" {random.random():.3f}"


@pytest.mark.parametrize("method", ["ppo", "online-dpo"])
def test_a_resumed_run_is_bit_identical(method, model, tmp_path):
    options = episode_options(**TURNS, lr_schedule="constant", environment=Dice)
    options["max_prompt_tokens"] = 40
    whole = train(method, model, tmp_path / "whole", **options)
    train(method, model, tmp_path / "parts", **options, steps=1)
    parts = train(method, model, tmp_path / "parts", **options)
    for name in ("model/model.safetensors", "samples.jsonl"):
        assert (whole.output / name).read_bytes() == (parts.output / name).read_bytes()
    assert all(line["grad_norm"] for line in parts.metrics)
