"""Runs on images: what they learn, how often they encode, and what they leave."""

from statistics import mean

import PIL.Image
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification

import snugfit
from snugfit import InputError
from snugfit.engine.batch import Batch
from snugfit.export.results import export_run
from snugfit.models.vision.tower import Tower

from support.groups import on_ranks
from support.images import image_tokenizer
from support.jobs import build_trainer, job_options
from support.multimodal import stored_tensors
from support.runs import assert_same_run, interrupted, run_on, trainer_on
from support.tiny import EOS, stock_model, write_model, write_rows
from support.vision import PROMPTS, RESPONSES, Stock, image_options, user

COLOURS = {"red": "w10", "green": "w11", "blue": "w12"}
slow = pytest.mark.slow


def names_the_colour(completions, word, **_):
    return [
        float(one[0]["content"].strip() == name)
        for one, name in zip(completions, word, strict=True)
    ]


def test_grpo_learns_to_name_a_pictures_colour(seeing, tmp_path):
    """All prompts have the same tokens, so a model that is blind gets a third at most."""
    for colour in COLOURS:
        PIL.Image.new("RGB", (8, 8), colour).save(tmp_path / f"{colour}.png")
    rows = [
        {"prompt": [user(None, "w7")], "image": f"{colour}.png", "word": word}
        for colour, word in COLOURS.items()
    ]
    options = {"data": write_rows(tmp_path / "colours.jsonl", rows), "reward": names_the_colour}
    options |= {"batch_size": 3, "samples_per_prompt": 48, "max_response_tokens": 1, "lr": 1e-3}
    trainer = build_trainer("grpo", seeing("qwen3_vl"), tmp_path, steps=40, **options)
    rewards = [trainer.step(step)[0]["reward"] for step in range(1, 41)]
    assert rewards[0] < 0.2 and mean(rewards[-3:]) > 0.9, rewards


@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("ppo", "qwen3_vl"),
        pytest.param("grpo", "llava", marks=slow),
        pytest.param("distill", "gemma3", marks=slow),
        pytest.param("kto", "qwen3_vl", marks=slow),
        pytest.param("reward", "llava", marks=slow),
    ],
)
def test_a_step_encodes_each_image_once(method, family, seeing, tmp_path, monkeypatch):
    """With packs so small that a prompt's responses are all apart."""
    changes = {"teacher": seeing(family), "reward": []} if method == "distill" else {}
    changes |= {"lora_rank": 2, "pin": ["pack_tokens=16"] * (family != "llava")}
    options = image_options(method, seeing(family), tmp_path, **changes)
    calls, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda *given: calls.append(1) or encode(*given))
    figures, _ = trainer_on(None, method, options).step(1)
    assert len(calls) == sum(len(images) for _, images in PROMPTS)
    assert figures.get("logprob_gap", 0) < 1e-5
    assert figures["grad_norm"] > 0 or method == "distill"  # whose teacher is the policy's twin


def scored_samples(ranks, options):
    trainer = trainer_on(ranks, "ppo", options)
    assert trainer.spec.role("critic").retokenises
    prompts = [list(example.prompt) for example in trainer.data.training.examples]
    return prompts, trainer.step(1)[1]


@slow
def test_a_reward_model_and_a_critic_of_other_families_see_the_images(seeing, tmp_path):
    """On two ranks, each of which renders its own share of the prompts anew."""
    trained = image_options("reward", seeing("gemma3"), tmp_path / "judge", steps=1)
    judge = run_on(1, "reward", trained) / "model"
    changes = {"reward": [], "reward_model": [str(judge)], "max_response_tokens": 3}
    options = image_options("ppo", seeing("qwen3_vl"), tmp_path, **changes)
    all_ids, samples = on_ranks(2, scored_samples, options)[0]
    classifier = stock_model(judge, AutoModelForSequenceClassification)
    stock = Stock(seeing("gemma3"))
    assert len(samples) == len(PROMPTS)
    for sample in samples:
        alike = (p for p, ids in zip(PROMPTS, all_ids, strict=True) if ids == sample["prompt_ids"])
        reply = {"role": "assistant", "content": sample["completion"]}
        inputs = (stock.inputs([*messages, reply], images) for messages, images in alike)
        scores = [classifier(**each).logits.item() for each in inputs]
        assert min(abs(score - sample["reward"]) for score in scores) < 1e-4


def whole(folder):
    return stock_model(folder, AutoModelForImageTextToText)


@torch.no_grad()
def logprobs(folder, model):
    return Stock(folder, model).logprobs(*PROMPTS[2], [*RESPONSES[2][0], EOS])


def our_logprobs(model, folder):
    trainer = trainer_on(None, "sft", image_options("sft", str(model), folder))
    return trainer.models["policy"].logprobs(Batch([trainer.data.training.examples[2]]))[0]


def test_a_run_that_trained_its_tower_is_evaluated_again_on_text(seeing, tmp_path):
    rows = [{"prompt": "w6", "completion": "w7"}]
    changes = {
        "train_vision": True,
        "steps": 1,
        "eval_data": write_rows(tmp_path / "text.jsonl", rows),
    }
    result = snugfit.train("sft", **image_options("sft", seeing("qwen3_vl"), tmp_path, **changes))
    figures = snugfit.evaluate("sft", config=result.output / "config.yaml", model=result.model)
    assert figures["eval_loss"] == pytest.approx(result.metrics[-1]["eval_loss"], abs=1e-5)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_an_adapter_with_the_tower_loads_in_peft_and_here_and_merges(family, seeing, tmp_path):
    base, changes = seeing(family), {"lora_rank": 2, "train_vision": True, "lr": 0.03}
    run = run_on(1, "sft", image_options("sft", base, tmp_path, **changes))
    adapted = PeftModel.from_pretrained(whole(base), run / "model")
    expected = logprobs(base, adapted)
    found = our_logprobs(run / "model", tmp_path / "again")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    export_run(run, tmp_path / "merged", merge=True)
    merged = logprobs(base, whole(tmp_path / "merged"))
    torch.testing.assert_close(merged, expected, atol=1e-4, rtol=0)
    for name, weight in adapted.named_parameters():
        weight.data *= "lora_" not in name or "language_model" in name
    assert (logprobs(base, adapted) - expected).abs().max() > 0.01


@pytest.mark.parametrize(("size", "train_vision"), [(1, False), pytest.param(2, True, marks=slow)])
def test_a_tower_is_saved_only_if_it_trains(size, train_vision, seeing, tmp_path):
    base, changes = seeing("gemma3"), {"train_vision": train_vision, "pin": [f"shards={size}"]}
    run = run_on(size, "sft", image_options("sft", base, tmp_path, save_every=1, **changes))
    before, after = stored_tensors(base), stored_tensors(run / "model")
    assert before.keys() == after.keys()
    seeing_parts = [name for name in before if "fc1.weight" in name or "projector" in name]
    assert {not torch.equal(before[name], after[name]) for name in seeing_parts} == {train_vision}
    if train_vision:
        options = image_options("sft", base, tmp_path / "again", save_every=1, **changes)
        interrupted(size, "sft", options, 2)
        assert_same_run(run_on(size, "sft", options), run)


def test_train_vision_is_refused_where_there_is_nothing_to_see(seeing, tiny, tmp_path):
    with pytest.raises(InputError, match="no row of --data has one"):
        trainer_on(None, "sft", job_options("sft", seeing("gemma3"), tmp_path, train_vision=True))
    with pytest.raises(InputError, match="has no vision tower"):
        trainer_on(None, "sft", job_options("sft", tiny(), tmp_path, train_vision=True))


def test_a_teacher_that_cannot_see_is_refused(seeing, tmp_path):
    teacher = write_model(tmp_path / "teacher", tokenizer=image_tokenizer("qwen3_vl"))
    changes = {"teacher": teacher, "reward": []}
    options = image_options("distill", seeing("qwen3_vl"), tmp_path, **changes)
    with pytest.raises(InputError, match="does not take images as the policy does"):
        trainer_on(None, "distill", options)
