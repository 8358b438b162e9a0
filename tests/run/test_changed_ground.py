"""What a run stands on may change or give way: frozen weights, its own weights, a reward."""

import json
import shutil
import time
from pathlib import Path

import pytest

from snugfit import InputError, SnugfitError
from snugfit.export.results import export_run

from support.jobs import train
from support.rewards import low_words
from support.tiny import edit_json, stock_logprobs, stock_model, write_model


def test_other_weights_under_the_same_name_are_refused(tmp_path):
    base = write_model(tmp_path / "base")
    run = train("dpo", base, tmp_path, lora_rank=2).output
    write_model(tmp_path / "base", seed=1)
    with pytest.raises(InputError, match="have changed since"):
        train("dpo", base, tmp_path, lora_rank=2, steps=3)
    with pytest.raises(InputError, match="have changed since"):
        export_run(run, tmp_path / "merged", merge=True)
    write_model(tmp_path / "base")
    assert len(train("dpo", base, tmp_path, lora_rank=2, steps=3).metrics) == 3


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("setting", [{"rms_norm_eps": 0.1}, {"hidden_act": "gelu"}])
def test_a_base_whose_config_has_changed_is_refused(setting, lora_rank, tmp_path):
    base = write_model(tmp_path / "base")
    train("sft", base, tmp_path, lora_rank=lora_rank, steps=1)
    config = Path(base, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    with pytest.raises(InputError, match=f"its {next(iter(setting))} has changed"):
        train("sft", base, tmp_path, lora_rank=lora_rank)
    with pytest.raises(InputError, match=f"its {next(iter(setting))} has changed"):
        export_run(tmp_path / "run", tmp_path / "whole", merge=bool(lora_rank))


def test_other_stop_tokens_are_refused_and_other_sampling_defaults_are_not(tmp_path):
    base = write_model(tmp_path / "base")
    generation = Path(base, "generation_config.json")
    run = train("rloo", base, tmp_path, lora_rank=2, steps=1).output
    edit_json(generation, temperature=0.5, do_sample=True)
    assert len(train("rloo", base, tmp_path, lora_rank=2).metrics) == 2
    edit_json(generation, eos_token_id=[9])
    with pytest.raises(InputError, match=r"eos_token_id in generation_config\.json has changed"):
        train("rloo", base, tmp_path, lora_rank=2, steps=3)
    export_run(run, tmp_path / "adapter", merge=False)
    train("sft", str(tmp_path / "adapter"), tmp_path / "next", steps=1)


def test_an_export_says_how_to_follow_a_base_that_has_moved(tmp_path):
    run = train("sft", base := write_model(tmp_path / "base"), tmp_path, steps=1).output
    moved, config = shutil.move(base, f"{base}-moved"), run / "config.yaml"
    with pytest.raises(InputError, match=f"set its new place as `model` in {config}"):
        export_run(run, tmp_path / "whole", merge=False)
    config.write_text(config.read_text().replace(base, moved))
    assert export_run(run, tmp_path / "whole", merge=False) == 1


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_models_are_known_by_their_content_and_not_their_place(lora_rank, tiny, tmp_path):
    base, judge = write_model(tmp_path / "base"), write_model(tmp_path / "judge", scalar=True)
    options = {"lora_rank": lora_rank, "max_response_tokens": 2}
    train("rloo", base, tmp_path, reward_model=judge, steps=1, **options)
    base, judge = (shutil.move(folder, f"{folder}-moved") for folder in (base, judge))
    for model, scorers, cause in (
        (tiny(seed=1), [judge], "is not the policy"),
        (base, [tiny(seed=1, scalar=True)], "is not the reward"),
        (base, [judge, judge], "models were policy, reference, reward, and"),
    ):
        with pytest.raises(InputError, match=cause):
            train("rloo", model, tmp_path, reward_model=scorers, **options)
    assert len(train("rloo", base, tmp_path, reward_model=judge, **options).metrics) == 2


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("sft", {"lr": 1e30}),
        ("sft", {"lr": 1e30, "lora_rank": 2, "optimizer": "sgd"}),
        ("sft", {"lr": 1e6, "precision": "fp16"}),
        ("reward", {"lr": 1e30, "precision": "bf16"}),
        ("ppo", {"critic_lr": 1e30}),
    ],
    ids=str,
)
def test_weights_that_diverge_on_the_last_step_fail_the_run(method, changes, tiny, tmp_path):
    with pytest.raises(SnugfitError, match="has diverged: by step 1"):
        train(method, tiny(), tmp_path, steps=1, **changes)
    assert not (tmp_path / "run/model").exists()
    assert not list(tmp_path.glob("run/checkpoints/step-*"))


def test_weights_are_checked_before_each_checkpoint(tiny, tmp_path):
    with pytest.raises(SnugfitError, match="has diverged: by step 1"):
        train("sft", tiny(), tmp_path, lr=1e30, steps=3, save_every=1)
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_diverged_weights_are_neither_exported_nor_the_newest_checkpoint(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "snugfit.training.trainer.scheduled_rate", lambda _, step, __: 1e30 if step == 3 else 1e-3
    )
    with pytest.raises(SnugfitError, match=r"has diverged.*checkpoint of step 2"):
        train("sft", tiny(), tmp_path, optimizer="sgd", steps=4, save_every=1)
    assert not (tmp_path / "run/model").exists()
    assert export_run(tmp_path / "run", tmp_path / "sound", merge=False) == 2
    assert stock_logprobs(stock_model(tmp_path / "sound"), [3], [4]).isfinite().all()


def test_export_replaces_neither_the_run_nor_someone_elses_model(tiny, tmp_path):
    run = train("sft", tiny(), tmp_path).output
    write_model(tmp_path / "other")
    for target in (run, run / "checkpoints/step-000002", tmp_path / "other"):
        with pytest.raises(InputError, match="holds"):
            export_run(run, target, merge=False)


def test_a_row_that_hangs_its_reward_costs_only_its_own_samples(tiny, tmp_path):
    first = []

    def reward(prompts, completion_ids):
        first.append(prompts[0])
        time.sleep(60 * (first[0] in prompts))
        return low_words(completion_ids)

    options = {"reward": reward, "reward_timeout": 0.3, "samples_per_prompt": 4, "log_samples": -1}
    result = train("grpo", tiny(), tmp_path, steps=1, **options)
    assert (result.output / "samples.jsonl").read_text().count('"reward": null') == 4


def test_a_bad_row_is_tolerated_right_after_a_resume(tiny, tmp_path):
    def reward(completion_ids, trainer_state):
        if trainer_state.global_step == 2:
            raise ValueError("a bad row")
        return low_words(completion_ids)

    train("grpo", tiny(), tmp_path, reward=reward, batch_size=1)
    metrics = train("grpo", tiny(), tmp_path, reward=reward, batch_size=1, steps=4).metrics
    assert [line["reward"] is None for line in metrics] == [False, False, True, False]


def test_a_continued_adapter_has_an_adapters_default_rate(tiny, tmp_path):
    first = train("sft", tiny(), tmp_path / "first", lora_rank=2, lr=None)
    second = train("sft", first.model, tmp_path / "second", lr=None)
    assert first.metrics[0]["lr"] == second.metrics[0]["lr"] == pytest.approx(2e-4)
