"""The figures by which an online run is judged, against stock models and the logged samples."""

import json
from itertools import chain
from statistics import mean, stdev
from unittest.mock import patch

import pytest
import torch
from pytest import approx

import snugfit
from snugfit.api import plan_job
from snugfit.cli.main import main
from snugfit.config.evaluation import evaluation_config
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.launch.rank import run_rank
from snugfit.reporting.observer import Observer

from support.groups import on_ranks
from support.jobs import (
    PLAIN_STEP,
    as_flags,
    build_trainer,
    job_options,
    relative_error,
    step_gradients,
    train,
)
from support.rewards import LOW_WORDS
from support.runs import read_lines, trainer_on
from support.stock import gradients_of, sample_logprobs
from support.tiny import (
    VOCABULARY,
    random_rows,
    stock_model,
    word_tokenizer,
    write_model,
    write_rows,
)

STOPS = ["w20", "w21", "w22"]


@torch.no_grad()
def stock_logits(model, sample):
    """Those from which each token of the completion was drawn."""
    ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
    return model(ids).logits[0, len(sample["prompt_ids"]) - 1 : -1]


def stock_entropy(model, samples, temperature=1.0):
    logits = torch.cat([stock_logits(model, sample) for sample in samples]) / temperature
    return float(torch.distributions.Categorical(logits=logits).entropy().mean())


def first_step(ranks, options):
    return trainer_on(ranks, "grpo", options).step(1)


@pytest.mark.parametrize(("size", "pins"), [(1, []), (2, ["shards=2", "generate=shards"])])
def test_a_step_has_the_entropy_and_spread_of_all_its_samples(tiny, tmp_path, size, pins):
    changes = {"temperature": 0.7, "log_samples": -1, "stop_token": STOPS, "pin": pins}
    (line, samples), *_ = on_ranks(
        size, first_step, job_options("grpo", tiny(), tmp_path, **changes)
    )
    assert line["entropy"] == approx(stock_entropy(stock_model(tiny()), samples, 0.7), rel=1e-5)
    assert line["reward_std"] == approx(stdev(sample["reward"] for sample in samples), rel=1e-5)


def held_out(folder, kind="prompts", count=5):
    return write_rows(folder / "held-out.jsonl", random_rows(count, seed=1)[kind])


def figures(line, prefix="eval_"):
    return {"eval_" + k.removeprefix(prefix): v for k, v in line.items() if k.startswith(prefix)}


def begins_low(completion_ids, **_):
    return [float(ids[0] < 9) for ids in completion_ids]


def test_pass_at_k_is_the_share_of_prompts_with_a_passing_sample(tiny, tmp_path):
    options = {"eval_data": held_out(tmp_path, count=9), "eval_samples": 5, "reward": begins_low}
    result = train("rloo", tiny(), tmp_path, max_response_tokens=2, eval_temperature=2, **options)
    samples = read_lines(result.output / "eval_samples.jsonl")
    assert [sample["step"] for sample in samples] == [0] * 45 + [2] * 45
    first, rewards = result.metrics[0], [sample["reward"] for sample in samples[:45]]
    passed = mean(max(rewards[start : start + 5]) for start in range(0, 45, 5))
    assert 0 < first["initial_eval_pass@5"] == approx(passed) and passed < 1
    assert first["initial_eval_reward_std"] == approx(stdev(rewards))
    entropy = stock_entropy(stock_model(tiny()), samples[:45], temperature=2)
    assert first["initial_eval_entropy"] == approx(entropy, rel=1e-5)
    assert samples[0].keys() == read_lines(result.output / "samples.jsonl")[0].keys()


def test_an_evaluation_at_temperature_zero_is_greedy(tiny, tmp_path):
    options = {"reward": LOW_WORDS, "max_response_tokens": 6, "output": tmp_path / "out"}
    snugfit.evaluate("grpo", model=tiny(), data=held_out(tmp_path), eval_temperature=0, **options)
    model, samples = stock_model(tiny()), read_lines(tmp_path / "out/eval_samples.jsonl")
    likeliest = [stock_logits(model, sample).argmax(1).tolist() for sample in samples]
    assert len(samples) == 5 and likeliest == [sample["completion_ids"] for sample in samples]
    with pytest.raises(snugfit.InputError, match="is not empty"):
        snugfit.evaluate("grpo", model=tiny(), data=held_out(tmp_path), **options)


@pytest.mark.parametrize(
    ("method", "kind", "changes"),
    [
        ("sft", "responses", {"lora_rank": 2}),
        ("reward", "pairs", {}),
        ("dpo", "pairs", {}),
        ("kto", "labelled", {}),
        ("ppo", "prompts", {}),
    ],
)
def test_an_evaluation_alone_is_the_runs_own(tiny, tmp_path, method, kind, changes):
    model = tiny(scalar=method == "reward")
    result = train(method, model, tmp_path, eval_data=held_out(tmp_path, kind), lr=0.01, **changes)
    options = {"config": result.output / "config.yaml"}
    options |= {"reference": model} if method in ("dpo", "kto") else {}
    with patch.object(Optimizer, "__init__", side_effect=AssertionError("no training state")):
        before = snugfit.evaluate(method, **options)
        after = snugfit.evaluate(method, model=result.model, **options)
    assert before == approx(figures(result.metrics[0], "initial_eval_"), abs=1e-5)
    assert before != after == approx(figures(result.metrics[-1]), abs=1e-5)


def test_an_evaluation_from_shards_is_that_of_one_rank(tiny, tmp_path):
    options = {"model": tiny(), "data": held_out(tmp_path), "reward": LOW_WORDS, "eval_samples": 3}
    options |= {"max_response_tokens": 4, "precision": "fp32", "pass_reward": 0.5}
    alone = snugfit.evaluate("grpo", **options)
    options |= {"pin": ["shards=2"], "output": str(tmp_path / "out"), "batch_size": 2}
    config = evaluation_config("grpo", METHOD_OPTIONS["grpo"], options)
    on_ranks(2, evaluate_on, config)
    assert json.loads((tmp_path / "out/eval.json").read_text()) == approx(alone)
    assert len(read_lines(tmp_path / "out/eval_samples.jsonl")) == 15


def evaluate_on(ranks, config):
    run_rank(config, ranks, Observer)


def test_the_command_prints_one_object_and_names_what_it_has_no_use_for(
    tiny, tmp_path, capsys, caplog
):
    options = job_options("sft", tiny(), tmp_path, output=None)
    assert main(["eval", "sft", *as_flags(options), "--json"]) == 0
    assert json.loads(capsys.readouterr().out).keys() == {"eval_loss"}
    assert "no use for --steps, --lr" in caplog.text


def test_a_plan_for_an_evaluation_has_no_training_state(tiny, tmp_path):
    options = job_options("dpo", tiny(), tmp_path)
    config = evaluation_config("dpo", METHOD_OPTIONS["dpo"], options)
    _, plan = plan_job(config, "2xH100-80GB", None)
    assert list(plan.phases) == ["load", "score", "evaluate"] and plan.fits
    assert not {"gradients", "optimizer", "masters"} & {*chain(*plan.phases.values())}


def test_distillation_follows_the_teachers_grades(tiny, tmp_path):
    options = {"teacher": tiny("qwen2", seed=1), "reward": None, "stop_token": STOPS}
    trainer = build_trainer("distill", tiny(), tmp_path, **options, **PLAIN_STEP)
    stock, logged = trainer.step, []
    trainer.step = lambda number: logged.append(stock(number)) or logged[0]
    line, gradients = step_gradients(trainer)
    student, samples = stock_model(tiny()), logged[0][1]
    logprobs = torch.cat(sample_logprobs(student, samples))
    gaps = (
        logprobs - torch.cat(sample_logprobs(stock_model(options["teacher"]), samples))
    ).detach()
    assert line["loss"] == approx(float(gaps.mean()), rel=1e-4) and line["reward"] is None
    assert relative_error(gradients, gradients_of((gaps * logprobs).mean(), student)) < 2e-4


def test_a_student_nears_its_quantised_teacher(tiny, tmp_path):
    rows = [row | {"completion": " w5 w5 w5"} for row in random_rows()["responses"]]
    teacher = train("sft", tiny(seed=1), tmp_path / "teacher", data=rows, lr=0.01, steps=5).model
    options = {"teacher": teacher, "quantize": "int8", "reward": None, "save_every": 0}
    options |= {"steps": 14, "lr": 0.01, "samples_per_prompt": 8, "max_response_tokens": 3}
    result = train("distill", tiny(), tmp_path, eval_data=held_out(tmp_path), **options)
    assert result.metrics[-1]["eval_loss"] < 0.7 * result.metrics[0]["initial_eval_loss"]


def test_a_teacher_with_another_vocabulary_is_refused_by_name(tiny, tmp_path):
    reordered = word_tokenizer(order=range(VOCABULARY - 1, 2, -1))
    for teacher in tiny(vocab_size=40), write_model(tmp_path / "other", tokenizer=reordered):
        refusal = f"{teacher} has another vocabulary"
        with pytest.raises(snugfit.InputError, match=refusal):
            build_trainer("distill", tiny(), tmp_path, teacher=teacher)
        with pytest.raises(snugfit.InputError, match=refusal):
            snugfit.plan("distill", model=tiny(), teacher=teacher)
    assert snugfit.plan("distill", model=tiny(), teacher=tiny(seed=1), max_response_tokens=8).fits


def test_a_threshold_for_passing_needs_a_reward(tiny, tmp_path):
    changes = {"eval_fraction": 0.5, "eval_samples": 2, "pass_reward": 3, "reward": None}
    with pytest.raises(snugfit.InputError, match="--pass-reward needs a --reward"):
        build_trainer("distill", tiny(), tmp_path, teacher=tiny(), **changes)


def test_an_evaluation_needs_no_groups_and_no_process_prints_into_its_json(tiny, tmp_path, capfd):
    (file := tmp_path / "noisy.py").write_text(
        "import os\ndef one(prompts):\n    os.system('echo noise')\n    return [1] * len(prompts)"
    )
    changes = {"reward": f"{file}:one", "samples_per_prompt": 1, "mini_batches": 8, "output": None}
    options = job_options("grpo", tiny(), tmp_path, **changes)
    assert main(["eval", "grpo", *as_flags(options), "--json"]) == 0
    printed, errors = capfd.readouterr()
    assert json.loads(printed)["eval_reward"] == 1 and "noise" in errors
