"""Responses in flat arrays: given tokens, and tokens that stay on the rank that sampled them."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from pytest import approx

from snugfit.chat.examples import Example, Response
from snugfit.distributed.ranks import Ranks
from snugfit.engine.batch import Batch, Sampled
from snugfit.engine.trajectories import TOKEN, Trajectories

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, build_trainer, relative_error, step_gradients
from support.stock import gradients_of, of_role
from support.tiny import stock_logprobs, stock_model


def random_responses(seed, count):
    rng, responses = random.Random(seed), []
    for size in (rng.randrange(9) for _ in range(count)):
        trained = [rng.random() < 0.7 for _ in range(size)]
        forks = ((size // 2, 1),) if size > 5 else ()
        ids = [rng.randrange(200_000) for _ in range(size)]
        responses.append(Response(ids, None if all(trained) else trained, forks))
    return responses


@pytest.mark.parametrize("seed", range(5))
def test_responses_come_back_as_they_went_in(seed):
    responses = random_responses(seed, 12)
    batch = Batch([Example([1], tuple(responses[:5])), Example([2], tuple(responses[5:]))])
    rows = [7, 6, 0, 0, 11]
    part = batch.select(torch.tensor(rows))
    assert part.responses == [responses[row] for row in rows]
    assert [(e.prompt, len(e.responses)) for e in part.examples] == [([2], 2), ([1], 2), ([2], 1)]
    for mask, response in zip(batch.mask.tolist(), responses, strict=True):
        flags = response.trained or [True] * len(response.ids)
        assert mask == flags + [False] * (batch.width - len(flags))


def fetch_at_random(ranks):
    for seed in range(20):
        responses, rng = random_responses(seed, seed), np.random.default_rng(seed)
        own = np.flatnonzero(np.sort(rng.integers(ranks.size, size=seed)) == ranks.rank)
        pool = Trajectories.of([responses[row] for row in own]).pooled(ranks)
        assert len(pool.tokens.values) == sum(len(responses[row].ids) for row in own)
        wanted = [
            rng.integers(max(1, seed), size=rng.integers(seed + 1)) for _ in range(ranks.size)
        ]
        rows = wanted[ranks.rank]
        assert pool.fetch(rows).responses() == [responses[row] for row in rows]


def test_a_rank_gets_the_rows_that_it_asks_for_whoever_holds_them():
    on_ranks(3, fetch_at_random)


def retokenise_some(ranks):
    responses, kept = random_responses(0, 15), torch.arange(15) % 4 > 0
    pool = Trajectories.of(responses[5 * ranks.rank :][:5]).pooled(ranks)
    batch = Batch([Example([p], row=p) for p in range(5)], pool, np.arange(15) // 3)
    own = [(3 * e.row + i, one) for e in batch.own_examples() for i, one in enumerate(e.responses)]
    assert batch.gathered(torch.tensor([row for row, _ in own])).tolist() == [*range(15)]
    examples = [Example([row], (Response(one.ids[::-1]),)) for row, one in own if kept[row]]
    assert batch.retokenised(examples, kept).examples == [
        Example([row], (Response(responses[row].ids[::-1]),)) for row in range(15) if kept[row]
    ]


def test_ranks_retokenise_their_shares_and_may_leave_some_out():
    on_ranks(3, retokenise_some)


def tokens_held(ranks, model, folder):
    options = {"batch_size": 6, "log_samples": 0, "pin": ["shards=1", "pack_tokens=200"]}
    trainer = build_trainer("grpo", model, folder / str(ranks.rank), ranks, beta=0.1, **options)
    with patch.object(Ranks, "all_to_all", autospec=True, side_effect=Ranks.all_to_all) as exchange:
        metrics, _ = trainer.step(1)
    batch = trainer.method.sample(trainer.data.training.of_step(1))
    received = max(sum(call.args[2]) for call in exchange.call_args_list) / TOKEN.itemsize
    kept = len(batch.trajectories.tokens.values)
    return received / (metrics["response_tokens"] * 48), kept / int(batch.lengths.sum())


def test_no_rank_holds_a_whole_rollouts_tokens(tiny, tmp_path):
    received, kept = zip(*on_ranks(3, tokens_held, tiny(), tmp_path), strict=True)
    assert max(*received, *kept) < 0.5 and sum(kept) == approx(1)


PROMPT = [3, 4]
EPISODES = (
    Response([5, 6, 30, 31, 32, 7, 1], [True, True, False, False, False, True, True]),
    Response([8, 33, 9, 34], [True, False, True, False]),
)
SCORES = torch.tensor([1.0, -2.0])


@pytest.mark.parametrize("method", ["ppo", "grpo", "rloo"])
def test_given_tokens_count_toward_no_loss_kl_or_discount(tiny, tmp_path, method):
    options = PLAIN_STEP | {"beta": 0.5, "samples_per_prompt": 2, "batch_size": 1}
    options["importance_cap"] = 0  # no sampler drew these
    if method == "ppo":
        options |= {"gamma": 0.5, "gae_lambda": 1, "whiten_advantages": False}
    trainer = build_trainer(method, tiny(), tmp_path, **options)
    policy, reference = stock_model(tiny(seed=1)), stock_model(tiny())
    for name, weight in policy.state_dict().items():
        trainer.method.policy.optimizer.state.write("master", name, weight)
    batch = Batch([Example(PROMPT, EPISODES)])
    batch.sampled = Sampled(torch.ones(2) > 0, batch.width, temperature=1.0, policy_updates=-1)
    trainer.method.sample, trainer.method.score = lambda _: batch, lambda _: SCORES
    metrics, gradients = step_gradients(trainer)

    logprobs, anchors = (
        [stock_logprobs(model, PROMPT, one.ids)[one.trained] for one in EPISODES]
        for model in (policy, reference)
    )
    ratios = [ours - theirs.detach() for ours, theirs in zip(logprobs, anchors, strict=True)]
    kl = torch.cat([torch.exp(-d) - 1 + d for d in ratios])
    if method == "ppo":  # a new critic's values are zero
        rewards = [-0.5 * d.detach() for d in ratios]
        for own, score in zip(rewards, SCORES, strict=True):
            own[-1] += score
        returns = [r[t:] @ 0.5 ** torch.arange(len(r) - t) for r in rewards for t in range(len(r))]
        loss = -(torch.stack(returns) * torch.cat(logprobs)).mean()
        assert metrics["critic_loss"] == approx(sum(float(g) ** 2 for g in returns) / 12, rel=1e-4)
    elif method == "grpo":
        advantages = (SCORES - SCORES.mean()) / (SCORES.std() + 1e-4)
        rho = (torch.cat(logprobs) - torch.cat(logprobs).detach()).exp()
        loss = (rho * (0.5 * kl - advantages.repeat_interleave(torch.tensor([4, 2])))).mean()
    else:
        rewards = SCORES - 0.5 * torch.stack([d.sum().detach() for d in ratios])
        loss = -((rewards - rewards.flip(0)) * torch.stack([p.sum() for p in logprobs])).mean()
    assert metrics["kl"] == approx(kl.mean().item(), rel=1e-4)
    assert relative_error(of_role(gradients, "policy"), gradients_of(loss, policy)) < 2e-4
