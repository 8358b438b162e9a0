"""Reward functions that were written for TRL run unchanged."""

import sys
import uuid

import numpy as np
import pytest

from snugfit.config.plugins import load_function
from snugfit.errors import InputError

from support.jobs import ONLINE, build_trainer, train
from support.runs import read_lines
from support.scoring import completions_of, wrapped
from support.tiny import write_rows


def test_trainer_state_follows_the_run_through_evaluation_and_a_resume(tiny, tmp_path):
    seen = []

    def reward(completions, **others):
        state = others["trainer_state"]
        history = [line["step"] for line in state.log_history]
        seen.append((state.global_step, state.max_steps, state.epoch, history))
        return list(range(len(completions)))

    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"w{n}"} for n in range(3, 11)])
    held_out = write_rows(tmp_path / "held-out.jsonl", [{"prompt": "w20"}])
    for steps in (2, 3):
        options = {"data": rows, "eval_data": held_out, "steps": steps, "max_response_tokens": 2}
        result = train("rloo", tiny(), tmp_path, reward=reward, **options)
    assert seen == [
        *[(0, 2, 0, [])] * 2,  # the evaluation before training, and step 1
        (1, 2, 0.5, [1]),
        (2, 2, 1, [1]),
        (2, 3, 1, [1, 2]),
        (3, 3, 1.5, [1, 2]),
    ]
    assert result.metrics[-1]["eval_reward_failures"] == 0


def test_what_a_function_logs_reaches_the_metrics_and_its_own_samples(tiny, tmp_path):
    bad = []

    def reward(completion_ids, log_metric, log_extra):
        bad[:] = bad or [completion_ids[1]]
        log_metric("count", len(completion_ids))
        log_extra("first", np.array([ids[0] for ids in completion_ids]))
        log_extra("reward", [{1}] * len(completion_ids))
        return [1 / (ids != bad[0]) for ids in completion_ids]

    (line,) = train("ppo", tiny(), tmp_path, reward=reward, steps=1).metrics
    samples = read_lines(tmp_path / "run/samples.jsonl")
    assert line["count"] == 3, "only the call whose values were used"
    assert [s["first"] for s in samples] == [
        None if s["completion_ids"] == bad[0] else s["completion_ids"][0] for s in samples
    ]
    assert (samples[0]["reward"], samples[0]["reward/reward"]) == (1, "{1}")


@pytest.mark.parametrize("method", ONLINE)
def test_a_function_cannot_overwrite_a_metric_or_a_key_of_the_samples(tiny, tmp_path, method):
    metrics, columns = [], []

    def noisy(completions, log_metric, log_extra):
        for name in metrics:
            log_metric(name, 1e30)
        for name in columns:
            log_extra(name, ["theirs"] * len(completions))
        return list(range(len(completions)))

    trainer = build_trainer(method, tiny(), tmp_path, reward=noisy, max_response_tokens=2)
    figures, samples = trainer.step(1)
    metrics += figures
    columns += samples[0]
    figures, samples = trainer.step(2)
    assert all(figures[f"noisy/{name}"] == 1e30 and (figures[name] or 0) < 1e20 for name in metrics)
    assert all(samples[0][f"noisy/{name}"] == "theirs" != samples[0][name] for name in columns)


def test_trls_own_functions_by_their_dotted_names():
    pytest.importorskip("trl")
    chat = {"prompt": [{"role": "user", "content": "?"}]}
    groups = [completions_of(1, "<think>a</think>b", "b", **chat)]
    assert wrapped("trl.rewards.think_format_reward").score(groups) == [1, 0]


@pytest.fixture
def package(tmp_path, monkeypatch):
    name = f"scoring_{uuid.uuid4().hex}"
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    write_package(tmp_path / name, 1)
    return name


def write_package(folder, size):
    (folder / "inner").mkdir(parents=True)
    (folder / "__init__.py").write_text("")
    (folder / "helpers.py").write_text(f"SIZE = {size}")
    (folder / "inner/__init__.py").write_text("from .rules import size as exported")
    (folder / "inner/rules.py").write_text("from ..helpers import SIZE\ndef size(): return SIZE")


@pytest.mark.parametrize(
    "name",
    [
        "{}.inner.rules.size",
        "{}.inner.rules:size",
        "{}.inner.exported",
        "{}/inner/rules.py:size",
        "{}/inner/__init__.py:exported",
    ],
)
def test_a_function_inside_a_package_imports_its_relatives(package, name):
    assert load_function(name.format(package))() == 1
    assert load_function(name.format(package)) is load_function(name.format(package))


def test_packages_and_files_of_one_name_stay_apart_and_an_edit_is_seen(package, tmp_path):
    write_package(tmp_path / "other" / package, 2)
    assert [load_function(f"{at}/{package}/inner/rules.py:size")() for at in (".", "other")] == [
        1,
        2,
    ]
    for file in ("json.py", "my-rules.v2.py", f"{package}_alone.py"):
        for value in (1, 22):
            (tmp_path / file).write_text(f"def size(): return {value}")
            assert load_function(f"{file}:size")() == value
    assert hasattr(sys.modules["json"], "dumps")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{}.inner.rules.sise", "defines no sise.*size"),
        ("{}.outer.size", "fails to import. ModuleNotFoundError"),
        ("{}/inner/rules.size", "there is no file"),
        ("rules.py", "takes FILE.py:FUNCTION"),
    ],
)
def test_a_name_that_leads_nowhere_says_where_it_ends(package, name, message):
    with pytest.raises(InputError, match=message):
        wrapped(name.format(package))
