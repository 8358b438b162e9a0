"""Rewards that are slow, or that catch their interruption."""

import asyncio
import math
import time

import numpy as np
import pytest

from snugfit.errors import RewardError

from support.jobs import build_trainer
from support.scoring import completions_of, wrapped

GROUPS = [completions_of(1, "a"), completions_of(7, "bad")]


def swallows(completions):
    try:
        time.sleep(1000 * ("bad" in completions))
    except:  # noqa: E722
        return [0.0] * len(completions)
    return [1.0] * len(completions)


async def swallows_its_cancellation(completions):
    try:
        await asyncio.sleep(1000 * ("bad" in completions))
    except:  # noqa: E722
        return [0.0] * len(completions)
    return [1.0] * len(completions)


@pytest.mark.parametrize("function", [swallows, swallows_its_cancellation])
def test_what_a_late_call_returns_is_never_used(function, caplog):
    np.testing.assert_equal(wrapped(function, 0.2).score(GROUPS), [1, math.nan])
    assert "ran past --reward-timeout on a completion of row 7" in caplog.text


@pytest.mark.parametrize("warm_calls", [0, 1], ids=["from the start", "after a quick step"])
def test_a_slow_but_sound_judge_scores_every_completion(warm_calls, caplog):
    calls = []

    def judge(completions):
        calls.append(len(completions))
        time.sleep(0.025 * len(completions) * (len(calls) > warm_calls))
        return [len(text) for text in completions]

    function, groups = wrapped(judge, 0.3), [completions_of(row, *["ab"] * 8) for row in (1, 2)]
    assert [function.score(groups) for _ in range(3)] == [[2] * 16] * 3
    assert calls == ([16, 16, *[1] * 16, 16, 16] if warm_calls else [16] * 3)
    assert "row" not in caplog.text
    assert ("The reward judge was stopped after" in caplog.text) == bool(warm_calls)


def test_a_judge_that_is_too_slow_for_any_completion_is_named_and_no_row_is():
    def judge(completions):
        time.sleep(1000)

    with pytest.raises(RewardError, match=r"judge is too slow.*--reward-timeout.*0.05 s") as error:
        wrapped(judge, 0.05).score(GROUPS)
    assert "row" not in str(error.value)


def test_async_functions_run_at_the_same_time(tiny, tmp_path):
    everyone = asyncio.Barrier(3)

    async def meets(completions):
        await everyone.wait()
        return [1] * len(completions)

    class Judge:
        async def __call__(self, completions):
            return await meets(completions)

    rewards = [meets, lambda **_: [10] * 4, Judge(), lambda completions: meets(completions)]
    figures, _ = build_trainer("ppo", tiny(), tmp_path, reward=rewards, reward_timeout=2).step(1)
    assert (figures["reward"], figures["reward_failures"]) == (13, 0)
