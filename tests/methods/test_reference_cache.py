"""Reference scores that are computed ahead, and kept between runs."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from pytest import approx

from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.engine.reference_cache import CachedReference
from snugfit.errors import InputError

from support.jobs import build_trainer, train
from support.tiny import (
    random_rows,
    stock_logprobs,
    stock_model,
    word_tokenizer,
    words,
    write_model,
    write_rows,
)


def losses(trainer):
    return [trainer.step(step)[0]["loss"] for step in range(1, 6)]


@pytest.mark.parametrize(("method", "rows"), [("dpo", "pairs"), ("kto", "labelled")])
def test_losses_are_the_same_with_and_without_the_cache(tiny, tmp_path, method, rows):
    held_out = write_rows(tmp_path / "held-out.jsonl", random_rows(5, seed=1)[rows])
    options = {"steps": 5, "batch_size": 5, "eval_data": held_out, "lr": 3e-3}
    live, filled, reused = (
        build_trainer(method, tiny(), tmp_path, pin=f"reference={kind}", **options)
        for kind in ("live", "cached", "cached")
    )
    assert "reference" in live.models and "reference" not in filled.models
    assert filled.method.reference.computed > 0 and reused.method.reference.computed == 0
    expected = losses(live)
    assert len(set(expected)) == 5
    for cached in (filled, reused):
        assert losses(cached) == approx(expected, abs=1e-5)
        assert cached.evaluate() == approx(live.evaluate(), abs=1e-4)


def test_a_change_of_model_template_or_limit_finds_no_stale_score(tmp_path):
    def write(seed, opening):
        tokenizer = word_tokenizer()
        tokenizer.chat_template = opening + "{% for m in messages %} {{ m.content }}{% endfor %}"
        if seed is None:
            tokenizer.save_pretrained(tmp_path / "model")
        else:
            write_model(tmp_path / "model", seed=seed, tokenizer=tokenizer)

    rows = [
        {"prompt": [{"role": "user", "content": "w5"}], "chosen": "w6 " * length, "rejected": "w7"}
        for length in (1, 2, 9)
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)

    def scores_computed(limit=5, **more):
        options = {"data": data, "max_response_tokens": limit, "pin": "reference=cached"}
        trainer = build_trainer("dpo", tmp_path / "model", tmp_path, **options, **more)
        # With a stale score, the policy would differ from its reference at the start.
        assert trainer.step(1)[0]["margin"] == approx(0, abs=1e-5 if not more else 1e-2)
        return trainer.method.reference.computed

    write(0, "w40")
    assert [scores_computed(), scores_computed()] == [3, 0]
    write(1, "w40")
    assert scores_computed() == 3
    write(None, "w41")
    assert scores_computed() == 3
    assert scores_computed(limit=12) == 1  # rows are never cut, so only the long one is new
    assert scores_computed(precision="bf16") == 3


@pytest.mark.parametrize("method", ["dpo", "kto"])
@pytest.mark.parametrize("rank", [0, 4])
def test_a_row_is_scored_once_however_many_steps_follow(tiny, tmp_path, method, rank):
    options = {"steps": None, "epochs": 10**9, "batch_size": 5, "lora_rank": rank}
    trainer = build_trainer(method, tiny(), tmp_path, **options)
    assert trainer.step(10**9)[0]["loss"] == approx({"dpo": 0.693147, "kto": 0.5}[method], abs=1e-5)
    assert trainer.method.reference.computed == 2 * 12


@pytest.mark.parametrize(
    ("length", "kind"),
    [({"steps": 3}, "live"), ({"steps": 4}, "cached"), ({"steps": None, "epochs": 1.5}, "cached")],
)
def test_an_adapters_reference_is_cached_only_if_rows_come_again(tiny, tmp_path, length, kind):
    train("dpo", tiny(), tmp_path, batch_size=5, lora_rank=4, **length)
    assert json.loads((tmp_path / "run/plan.json").read_text())["choices"]["reference"] == kind


def test_scores_follow_a_models_content_and_not_its_place_size_or_time(tmp_path):
    def scores_computed(model):
        trainer = build_trainer("dpo", model, tmp_path, steps=3, pin="reference=cached")
        assert trainer.step(1)[0]["margin"] == approx(0, abs=1e-5)
        return trainer.method.reference.computed

    model, other = (Path(write_model(tmp_path / f"model-{seed}", seed=seed)) for seed in (0, 1))
    assert scores_computed(model) == 24
    moved = shutil.copytree(model, tmp_path / "moved", copy_function=shutil.copy)
    assert scores_computed(moved) == 0

    weights = model / "model.safetensors"
    before = weights.stat()
    shutil.copyfile(other / weights.name, weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.stat().st_size == before.st_size
    assert scores_computed(model) == 24


def test_responses_that_differ_only_in_their_forks_have_their_own_scores(tiny, tmp_path):
    ids, stock = [5, 6, 7, 8, 9], stock_model(tiny())
    batch = Batch([Example([3], tuple(Response(ids, None, ((3, kept),)) for kept in (0, 1, 2)))])
    expected = [
        stock_logprobs(stock, [3], ids[:3]).sum()
        + stock_logprobs(stock, [3, *ids[:k]], ids[3:]).sum()
        for k in (0, 1, 2)
    ]
    policy, reference = build_trainer("sft", tiny(), tmp_path).method.policy, CachedReference("it")
    for row in range(3):
        reference.fill(batch.select(torch.tensor([row])), policy)
    torch.testing.assert_close(reference.sequence_logprobs(batch), torch.stack(expected).detach())
    with pytest.raises(InputError, match="--pin reference=live"):
        reference.sequence_logprobs(Batch([Example([3], (Response(ids),))]))


@pytest.mark.parametrize("kind", ["cached", "live"])
def test_kto_cuts_a_borrowed_response_at_the_models_last_position(tiny, tmp_path, kind):
    long, short = list(range(10, 22)), [4, 5]
    rows = [
        {"prompt": words(prompt), "completion": " " + words(response), "label": label}
        for prompt, response, label in ((long, short, True), (short, long, True))
    ]
    model = tiny("opt", max_position_embeddings=16)
    options = {"data": write_rows(tmp_path / "rows.jsonl", rows), "pin": f"reference={kind}"}
    options |= {"max_prompt_tokens": None, "max_response_tokens": None}
    trainer = build_trainer("kto", model, tmp_path, **options)
    trainer.step(1)
    pairs = [(long, long[:4]), (short, [*short, 1])]
    now = trainer.method.policy.sequence_logprobs(
        Batch([Example(p, (Response(r),)) for p, r in pairs])
    )
    then = torch.stack([stock_logprobs(stock_model(model), *pair).sum() for pair in pairs]).detach()
    kl = float((now - then).mean())
    assert kl > 0 and trainer.step(2)[0]["kl"] == approx(kl, abs=1e-5)


def test_a_damaged_cache_costs_only_time(tiny, tmp_path, caplog):
    expected = losses(build_trainer("dpo", tiny(), tmp_path, steps=5, pin="reference=cached"))
    (file,) = (tmp_path / "cache").glob("reference-*")
    file.write_bytes(b"not a database" * 100)
    trainer = build_trainer("dpo", tiny(), tmp_path, steps=5, pin="reference=cached")
    assert losses(trainer) == expected
    assert "Reference scores are not kept" in caplog.text
