"""Calling reward functions, and what becomes of their failures."""

import asyncio
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from snugfit.errors import InputError, RewardError

from support.jobs import ONLINE, build_trainer, masters, train
from support.rewards import low_words
from support.scoring import completions_of as group
from support.scoring import wrapped
from support.tiny import word_tokenizer, write_model, write_rows

GROUPS = [group(1, "a", "bb"), group(7, "bad", "cccc")]


def lengths(completions):
    return [len(text) for text in completions]


@pytest.mark.parametrize("chat", [False, True])
def test_a_function_is_given_trls_arguments(tmp_path, chat):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}w40 {{ m.content }} w41{% endfor %}"
    model = write_model(tmp_path / "model", tokenizer=tokenizer)
    prompt = [{"role": "user", "content": "w3"}] if chat else "w3"
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "tags": ["x"]}])
    calls = []

    def reward(trainer_state, log_metric, log_extra, **arguments):
        calls.append(json.loads(json.dumps(arguments)))
        arguments["tags"][0].append("edited")
        return [0.0, 1.0]

    options = {"data": data, "reward": reward, "samples_per_prompt": 2, "max_response_tokens": 3}
    trainer = build_trainer("grpo", model, tmp_path, **options)
    trainer.step(1)
    ids = [sample["completion_ids"] for sample in trainer.step(2)[1]]
    texts = ["".join(f" w{token}" for token in each if token > 2) for each in ids]
    assert calls[1] == {
        "prompts": [prompt] * 2,
        "completions": [[{"role": "assistant", "content": t}] if chat else t for t in texts],
        "completion_ids": ids,
        "tags": [["x"]] * 2,
    }


def test_a_column_that_the_data_lacks_is_named_before_training(tiny, tmp_path):
    with pytest.raises(InputError, match="The reward answer takes answer, but is given prompts"):
        train("grpo", tiny(), tmp_path, reward="answer")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (None, "grpo needs a --reward"),
        ("accuracy", "--reward takes FILE.py:FUNCTION, answer or math"),
        (f"{__file__}:GROUPS", "GROUPS is not a function"),
    ],
    ids=["none", "unknown", "not a function"],
)
def test_a_reward_that_is_no_function_is_refused(tiny, tmp_path, reward, message):
    with pytest.raises(InputError, match=message):
        train("grpo", tiny(), tmp_path, reward=reward)


@pytest.mark.parametrize("form", [list, tuple, iter, np.array, torch.tensor])
def test_any_sequence_of_numbers_will_do(form):
    assert wrapped(lambda completions: form(lengths(completions))).score(GROUPS) == [1, 2, 3, 4]


@pytest.mark.parametrize("in_a_notebook", [False, True])
def test_an_async_function_keeps_one_event_loop(in_a_notebook):
    loops = set()

    async def reward(completions):
        loops.add(asyncio.get_running_loop())
        return await asyncio.gather(*(asyncio.sleep(0.001, len(text)) for text in completions))

    def score_twice():
        return [wrapped(reward).score(GROUPS) for _ in range(2)]

    async def cell():
        return score_twice()

    assert (asyncio.run(cell()) if in_a_notebook else score_twice()) == [[1, 2, 3, 4]] * 2
    assert len(loops) == 1


def test_outside_the_main_thread_the_missing_time_limit_is_reported(caplog):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(wrapped(lengths).score, GROUPS).result() == [1, 2, 3, 4]
    assert "--reward-timeout is not enforced" in caplog.text


@pytest.mark.parametrize(
    ("misbehave", "message"),
    [
        (lambda: [1 / 0], "raised ZeroDivisionError"),
        (sys.exit, "raised SystemExit"),
        (lambda: [math.nan], "returned nan"),
        (lambda: [-math.inf], "returned -inf"),
        (lambda: ["1"], "returned '1'"),
        (lambda: [torch.ones(2)], "returned tensor"),
        (lambda: [], "returned 0 values in place of 1"),
    ],
    ids=["raises", "exits", "nan", "infinity", "text", "two numbers", "too few"],
)
def test_an_isolated_failure_is_left_out_and_its_row_named(misbehave, message, caplog):
    def fragile(completions):
        return [x for text in completions for x in (misbehave() if text == "bad" else [len(text)])]

    np.testing.assert_equal(wrapped(fragile).score(GROUPS), [1, 2, math.nan, 4])
    (warning,) = caplog.messages
    assert f"The reward fragile {message}" in warning and "row 7" in warning


def test_completions_that_a_failure_spared_are_still_scored_together():
    def share_of_the_longest(completions):
        assert "bad" not in completions
        return [length / max(lengths(completions)) for length in lengths(completions)]

    np.testing.assert_equal(wrapped(share_of_the_longest).score(GROUPS), [0.25, 0.5, math.nan, 1])


def test_a_failure_that_does_not_recur_costs_no_sample():
    failures = [ConnectionError]

    def flaky(completions):
        if failures:
            raise failures.pop()
        return lengths(completions)

    assert wrapped(flaky).score(GROUPS) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0], "returned 1 values in place of 4"),
        (1.0, "returned a float and not a list"),
        (None, "returned a NoneType and not a list"),
        ({0: 1.0}, "returned a dict and not a list"),
    ],
    ids=["one value", "number", "nothing", "dictionary"],
)
def test_a_function_that_never_gives_the_right_count_is_an_error(result, message):
    with pytest.raises(RewardError, match=f"{message} on a completion of row 1.* 4 of 4"):
        wrapped(lambda **_: result).score(GROUPS)


def test_one_bad_row_does_not_stop_a_run_of_one_row_steps_but_two_running_do():
    function = wrapped(lambda completions: [1 / len(text) for text in completions])
    for _ in range(2):
        assert function.score([group(1, "a", "bb")]) == [1, 0.5]
        assert np.isnan(function.score([group(2, "", "")])).all()
    with pytest.raises(RewardError, match="row 3"):
        function.score([group(3, "", "")])


def test_a_persistent_failure_saves_and_stops_and_the_mended_run_carries_on(tiny, tmp_path):
    def job(folder, sound_calls):
        calls = iter(range(sound_calls))

        def reward(completion_ids):
            if next(calls, None) is None:
                raise ConnectionError("the judge is down")
            return low_words(completion_ids)

        return train("ppo", tiny(), folder, reward=reward, steps=3)

    with pytest.raises(RewardError, match=r"the judge is down on a completion of row \d+"):
        job(tmp_path, 2)
    resumed, whole = job(tmp_path, 1), job(tmp_path / "whole", 3)
    assert [m["critic_loss"] for m in resumed.metrics] == [m["critic_loss"] for m in whole.metrics]


@pytest.mark.parametrize("method", ONLINE)
def test_a_step_with_missing_rewards_stays_finite(tiny, tmp_path, method):
    rewards = [1, None, 3, None, None, 2, 5, 5, 5]
    options = {"batch_size": 3, "samples_per_prompt": 3, "log_samples": -1}
    trainer = build_trainer(method, tiny(), tmp_path, reward=lambda **_: rewards, **options)
    figures, samples = trainer.step(1)
    assert [sample["reward"] for sample in samples] == rewards
    assert figures["reward"] == 3.5 and figures["loss"] is not None and figures["grad_norm"] > 0
    assert all(weight.isfinite().all() for weight in masters(trainer).values())


@pytest.mark.parametrize("method", ONLINE)
def test_steps_with_no_reward_change_nothing_and_get_a_warning(tiny, tmp_path, method, caplog):
    def abstain(completions):
        return [None] * len(completions)

    options = {"reward": abstain, "weight_decay": 0.1, "max_response_tokens": 2}
    trainer = build_trainer(method, tiny(), tmp_path, steps=3, **options)
    before = masters(trainer)
    assert [trainer.step(step)[0]["reward"] for step in (1, 2, 3)] == [None] * 3
    assert all(torch.equal(weight, before[name]) for name, weight in masters(trainer).items())
    assert "no completion got a reward" in caplog.text
