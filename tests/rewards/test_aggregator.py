"""Several rewards as one score, and warnings that there is nothing to learn."""

from statistics import mean

import numpy as np
import pytest
from pytest import approx
from tokenizers import normalizers

from support.jobs import build_trainer
from support.rewards import low_words
from support.stock import standalone_scores
from support.tiny import random_rows, word_tokenizer, words, write_model, write_rows


def test_functions_and_models_are_weighted_summed_and_each_logged(tiny, tmp_path):
    async def odd_rows(completions):
        return [index if index % 2 else None for index in range(len(completions))]

    models = [tiny(scalar=True, seed=1), tiny("opt", scalar=True)]
    options = {"reward": [low_words, odd_rows], "reward_model": models}
    trainer = build_trainer("ppo", tiny(), tmp_path, reward_weights=[2, -1, 0.5, 3], **options)
    figures, samples = trainer.step(1)
    texts = [sample["prompt"] + sample["completion"] for sample in samples]
    low = low_words([sample["completion_ids"] for sample in samples])
    first, second = (standalone_scores(model, texts) for model in models)
    totals = [2 * low[i] - i * (i % 2) + 0.5 * first[i] + 3 * second[i] for i in range(4)]
    assert [sample["reward"] for sample in samples] == approx(totals, abs=1e-4)
    assert {
        name: value
        for name, value in figures.items()
        if name.startswith("reward") and name != "reward_std"
    } == approx(
        {
            "reward": mean(totals),
            "reward_failures": 0,
            "reward/low_words": mean(low),
            "reward/odd_rows": 2,
            "reward/model": mean(first),
            "reward/model2": mean(second),
        },
        abs=1e-4,
    )


FAILS = float("nan")


@pytest.mark.parametrize(
    ("fragile", "filled"),
    [
        ([1, FAILS, 3, 7, 7, 7], [1, 2, 3, 7, 7, 7]),
        ([None, FAILS, 3, FAILS, 6, 8], [0, 3, 3, 7, 6, 8]),
        ([None, FAILS, None, 7, 7, 7], [0, 0, 0, 7, 7, 7]),
        ([FAILS, FAILS, FAILS, 4, 6, None], [5, 5, 5, 4, 6, 0]),
    ],
    ids=["one", "beside None", "among None", "a whole prompt"],
)
def test_a_failed_part_takes_its_groups_mean_and_the_others_count(tiny, tmp_path, fragile, filled):
    penalties = [0, -10, 0, 0, 0, -1]
    options = {"reward": [lambda **_: fragile, lambda **_: penalties], "reward_weights": [2, 1]}
    options |= {"batch_size": 2, "samples_per_prompt": 3, "log_samples": -1}
    figures, samples = build_trainer("grpo", tiny(), tmp_path, **options).step(1)
    assert [s["reward"] for s in samples] == [
        2 * a + b for a, b in zip(filled, penalties, strict=True)
    ]
    assert figures["reward_failures"] == fragile.count(FAILS)


def test_a_failure_does_not_spare_a_completion_the_missing_stop_penalty(tiny, tmp_path):
    options = {"batch_size": 1, "samples_per_prompt": 3, "max_response_tokens": 1}
    options |= {"reward": lambda **_: [1, FAILS, 3], "missing_stop_penalty": 5}
    trainer = build_trainer("grpo", tiny(), tmp_path, **options)
    trainer.method.rng = np.random.default_rng(0)  # none of these draws is the stop token
    batch = trainer.method.sample(trainer.data.training.of_step(1))
    assert trainer.method.score(batch).tolist() == [-4, -3, -2]


def test_a_token_that_breaks_one_reward_is_still_unlearnt_through_another(tiny, tmp_path):
    def fragile(completion_ids):
        return [1 / (ids[0] >= 13) for ids in completion_ids]

    def penalty(completion_ids):
        return [-float(ids[0] < 13) for ids in completion_ids]

    options = {"reward": [fragile, penalty], "max_response_tokens": 1, "samples_per_prompt": 16}
    trainer = build_trainer("grpo", tiny(), tmp_path, steps=12, lr=3e-3, **options)
    failures = [trainer.step(step)[0]["reward_failures"] for step in range(1, 13)]
    assert sum(failures[-3:]) < sum(failures[:3]) / 2


def test_functions_of_one_name_are_logged_apart(tiny, tmp_path):
    rewards = [lambda **_: [1] * 4, lambda **_: [2] * 4]
    figures, _ = build_trainer("ppo", tiny(), tmp_path, reward=rewards).step(1)
    assert (figures["reward/<lambda>1"], figures["reward/<lambda>2"]) == (1, 2)


@pytest.mark.parametrize(("mode", "cut_off"), [("subtract", 2 - 0.5), ("replace", -0.5)])
def test_the_score_is_clipped_then_penalised_but_logged_as_given(tiny, tmp_path, mode, cut_off):
    options = {"score_clip": 2, "missing_stop_penalty": 0.5, "missing_stop_mode": mode}
    options |= {"samples_per_prompt": 4, "stop_token": ["w20", "w21"]}
    trainer = build_trainer("rloo", tiny(), tmp_path, reward=lambda **_: [9] * 16, **options)
    batch = trainer.method.sample(trainer.data.training.of_step(1))
    expected = [2 if r.ids[-1] in (1, 20, 21) else cut_off for r in batch.responses]
    assert trainer.method.score(batch).tolist() == expected and len(set(expected)) == 2
    assert trainer.metrics.take()["reward"] == 9


@pytest.mark.parametrize(("keep", "kept"), [(0, 0), (3, 3), (-1, 8)])
def test_log_samples(tiny, tmp_path, keep, kept):
    trainer = build_trainer("online-dpo", tiny(), tmp_path, log_samples=keep)
    assert len(trainer.step(1)[1]) == kept


@pytest.mark.parametrize("limit", [8, 30])
def test_rollouts_too_short_to_earn_a_reward_get_a_warning(tiny, tmp_path, limit, caplog):
    def marker_after_token_20(completion_ids):
        return [float(any(token < 13 for token in ids[20:22])) for ids in completion_ids]

    options = {"reward": marker_after_token_20, "max_response_tokens": limit, "steps": 3}
    trainer = build_trainer("grpo", tiny(num_hidden_layers=1), tmp_path, **options)
    for step in (1, 2, 3):
        trainer.step(step)
    for advice in ("cut off at the limit", "--max-response-tokens", "no learning signal"):
        assert (advice in caplog.text) == (limit == 8)


@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_model_with_another_tokenizer_and_template(tmp_path, chat):
    ours, theirs = word_tokenizer(), word_tokenizer(order=range(49, 2, -1))
    ours.chat_template = "{% for m in messages %}w40 {{ m.content }} w41{% endfor %}"
    theirs.chat_template = "{% for m in messages %}w30 w31 {{ m.content }} <eos> {% endfor %}"
    policy = write_model(tmp_path / "policy", tokenizer=ours)
    judge = write_model(tmp_path / "judge", tokenizer=theirs, scalar=True, seed=1)
    prompts = [row["prompt"] for row in random_rows()["prompts"]]
    rows = [{"prompt": [{"role": "user", "content": p}] if chat else p} for p in prompts]
    if not chat:
        rows = [row | {"tools": "only data, beside a plain prompt"} for row in rows]
    options = {"data": write_rows(tmp_path / "rows.jsonl", rows), "samples_per_prompt": 3}
    trainer = build_trainer(
        "ppo", policy, tmp_path, reward=None, reward_model=judge, log_samples=-1, **options
    )
    batch = trainer.method.sample(trainer.data.training.of_step(1))
    values = trainer.method.critic.values(batch)

    def text(prompt, ids):
        said = "".join(f" w{token}" for token in ids if token > 2)
        return [*prompt, {"role": "assistant", "content": said}] if chat else prompt + said

    rollout = [(e.columns["prompt"], r.ids) for e in batch.examples for r in e.responses]
    expected = standalone_scores(judge, [text(*each) for each in rollout])
    assert trainer.method.score(batch).tolist() == approx(expected, abs=1e-4)

    # The critic starts from it, and so needs the same translation.
    prompt, ids = max(rollout, key=lambda each: len(each[1]))
    context = f"w30 w31 {prompt[0]['content']} <eos>" if chat else prompt
    before = [context + "".join(f" w{t}" for t in ids[:i] if t > 2) for i in range(len(ids))]
    row = rollout.index((prompt, ids))
    assert values[row].tolist() == approx(standalone_scores(judge, before), abs=1e-4)


def test_a_reward_model_and_its_critic_are_shown_a_rows_tools(tmp_path):
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
        "{% for m in messages %}w40 {{ m.content }} {% endfor %}"
    )
    ours, theirs = word_tokenizer(), word_tokenizer(order=range(49, 2, -1))
    ours.chat_template = theirs.chat_template = template
    policy = write_model(tmp_path / "policy", tokenizer=ours)
    judge = write_model(tmp_path / "judge", tokenizer=theirs, scalar=True, seed=1)
    tool = {"type": "function", "function": {"name": "w9", "parameters": {}}}
    row = {"prompt": [{"role": "user", "content": "w3"}], "tools": [tool]}
    data = write_rows(tmp_path / "rows.jsonl", [row])
    trainer = build_trainer("ppo", policy, tmp_path, data=data, reward=None, reward_model=judge)
    batch = trainer.method.sample(trainer.data.training.of_step(1))
    said = words(token for token in batch.responses[0].ids if token > 2)
    ours = [trainer.method.critic.values(batch)[0, 0].item(), trainer.method.score(batch).item()]
    assert ours == approx(
        standalone_scores(judge, ["w9 w40 w3", f"w9 w40 w3 w40 {said}"]), abs=1e-4
    )


@pytest.mark.parametrize(("positions", "repeats"), [(64, 8), (16, 20), (2048, 120)])
def test_a_reward_model_scores_a_whole_text_or_not_at_all(positions, repeats, tiny, tmp_path):
    """Its tokenizer takes far more tokens for a word than the policy's, so no check foresees it."""
    spelling = word_tokenizer()
    spelling.backend_tokenizer.normalizer = normalizers.Replace(" w", " w7" * repeats + " w")
    sizes = {"max_position_embeddings": positions}
    judge = write_model(tmp_path / "judge", tokenizer=spelling, scalar=True, **sizes)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"w{n}"} for n in range(3, 7)])
    options = {"reward": None, "reward_model": judge, "max_prompt_tokens": 1}
    figures, samples = build_trainer("ppo", tiny(), tmp_path, data=data, **options).step(1)
    texts = [sample["prompt"] + sample["completion"] for sample in samples]
    fitting = [text for text in texts if len(spelling.encode(text)) <= positions]
    rewards = [sample["reward"] for sample in samples if sample["reward"] is not None]
    assert figures["reward_failures"] == len(texts) - len(fitting)
    assert (len(fitting) < len(texts)) == (positions < 2048)
    assert rewards == approx(standalone_scores(judge, fitting) if fitting else [], abs=1e-4)
