"""Reference scores that are computed ahead, and kept between runs."""

import pytest
from pytest import approx

from support.jobs import build_trainer
from support.tiny import random_rows, word_tokenizer, write_model, write_rows


def losses(trainer):
    return [trainer.step(step)[0]["loss"] for step in range(1, 6)]


@pytest.mark.parametrize(("method", "rows"), [("dpo", "pairs"), ("kto", "labelled")])
def test_r35_losses_are_the_same_with_and_without_the_cache(tiny, tmp_path, method, rows):
    held_out = write_rows(tmp_path / "held-out.jsonl", random_rows(5, seed=1)[rows])
    options = {"steps": 5, "batch_size": 5, "eval_data": held_out, "lr": 3e-3}
    live, filled, reused = (
        build_trainer(method, tiny(), tmp_path, pin=f"reference={kind}", **options)
        for kind in ("live", "cached", "cached")
    )
    assert "reference" in live.assembly.models and "reference" not in filled.assembly.models
    assert filled.method.reference.computed > 0 and reused.method.reference.computed == 0
    expected = losses(live)
    assert len(set(expected)) == 5
    for cached in (filled, reused):
        assert losses(cached) == approx(expected, abs=1e-5)
        assert cached.evaluate() == approx(live.evaluate(), abs=1e-4)


def test_r35_a_change_of_model_template_or_limit_finds_no_stale_score(tmp_path):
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


def test_a_damaged_cache_costs_only_time(tiny, tmp_path, caplog):
    expected = losses(build_trainer("dpo", tiny(), tmp_path, steps=5, pin="reference=cached"))
    (file,) = (tmp_path / "cache").glob("reference-*")
    file.write_bytes(b"not a database" * 100)
    trainer = build_trainer("dpo", tiny(), tmp_path, steps=5, pin="reference=cached")
    assert losses(trainer) == expected
    assert "Reference scores are not kept" in caplog.text
