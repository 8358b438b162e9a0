"""Limits that were not given come from the data, and every row is checked against the models."""

import json
from pathlib import Path

import pytest
import yaml

import snugfit
from snugfit import DoesNotFitError, InputError
from snugfit.cli.main import main
from snugfit.distributed.ranks import Ranks
from snugfit.job.prepare import resolve_for_plan
from snugfit.reporting.observer import Observer
from snugfit.training.planning import local_device
from snugfit.training.trainer import Trainer

from support.jobs import job_options, train
from support.runs import config_of, run_on
from support.tiny import word_tokenizer, words, write_model, write_rows

UNLIMITED = {"max_prompt_tokens": None, "max_response_tokens": None}
TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}"


def text(tokens, word=5):
    return " " + words([word] * tokens)


def row(prompt, response, method="sft"):
    """With its stop token, the response takes `response` tokens."""
    answers = {
        "sft": {"completion": text(response - 1)},
        "kto": {"completion": text(response - 1), "label": True},
        "dpo": {"chosen": text(response - 1), "rejected": text(1, 6)},
    }
    return {"prompt": text(prompt)} | answers.get(method, {})


def chat(prompt, response):
    turns = (("user", text(prompt)), ("assistant", text(response - 1)))
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.fixture
def read(tiny, tmp_path):
    def read(method, rows, positions=2048, **changes):
        model = changes.pop("model", None) or tiny(max_position_embeddings=positions)
        options = job_options(method, model, tmp_path, data=rows, **UNLIMITED | changes)
        return Trainer(config_of(method, options), Ranks(local_device()), Observer())

    return read


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Trainer, "load", lambda *_: pytest.fail("weights were loaded"))


def limits(trainer):
    return trainer.job.prompt_tokens, trainer.job.response_tokens


@pytest.mark.parametrize("method", ["sft", "dpo", "kto"])
def test_the_longest_training_and_held_out_rows_set_the_limits(method, read):
    rows = [row(600, 3, method), row(2, 5, method)]
    trainer = read(method, rows, eval_data=[row(4, 700, method)])
    assert (len(trainer.data.training.examples), len(trainer.data.held_out)) == (2, 1)
    assert limits(trainer) == (600, 700)


def test_whole_texts_and_conversations_are_kept(read):
    trainer = read("sft", [{"text": text(1500)}, chat(30, 1200)], chat_template=TEMPLATE)
    assert len(trainer.data.training.examples) == 2
    assert sum(limits(trainer)) >= 1501


@pytest.mark.parametrize(
    ("positions", "changes", "expected"),
    [
        (2048, {}, (600, 512)),
        (1024, {}, (600, 424)),
        (2048, {"max_response_tokens": 8}, (600, 8)),
        (2048, {"max_prompt_tokens": 8}, (8, 512)),
    ],
)
def test_sampled_responses_get_512_tokens_or_the_room_that_is_left(
    positions, changes, expected, read
):
    assert limits(read("rloo", [row(600, 0, ""), row(2, 0, "")], positions, **changes)) == expected


def test_pretraining_rows_are_kept_too(read, tmp_path):
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": text(1400)}, {"text": text(3)}])
    trainer = read("ppo", [row(2, 0, "")], pretrain_data=texts, max_response_tokens=4)
    assert len(trainer.data.pretraining.examples) == 2
    assert limits(trainer) == (1397, 4)


def test_one_given_limit_drops_rows_and_the_other_loses_none(read):
    trainer = read("sft", [row(900, 5), row(3, 20), row(1000, 11)], max_response_tokens=10)
    assert ([example.row for example in trainer.data.training.examples], limits(trainer)) == (
        [1],
        (900, 10),
    )
    documents = [{"text": text(tokens)} for tokens in (521, 522)]
    trainer = read("sft", documents, max_response_tokens=10)
    assert ([example.row for example in trainer.data.training.examples], limits(trainer)) == (
        [1],
        (512, 10),
    )


@pytest.mark.parametrize("method", ["sft", "dpo", "kto"])
def test_rows_that_each_fit_are_trained_though_their_longest_parts_would_not(
    method, tiny, tmp_path
):
    rows, model = [row(30, 2, method), row(2, 30, method)], tiny("gpt2", max_position_embeddings=32)
    data = write_rows(tmp_path / "rows.jsonl", rows)
    result = train(method, model, tmp_path, data=data, steps=1, **UNLIMITED)
    assert result.metrics[0]["tokens"] == 64 + 4 * (method == "dpo")
    again = snugfit.train(method, config=result.output / "config.yaml", steps=2)
    assert len(again.metrics) == 2


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("method", "rows", "changes"),
    [
        ("sft", [row(2, 2), row(60, 5)], {}),
        ("sft", [{"text": "w3 w4"}, {"text": text(64)}], {}),
        ("sft", [row(2, 2), row(60, 5)], {"max_response_tokens": 8}),
        ("dpo", [row(2, 3, "dpo"), row(2, 63, "dpo")], {}),
        ("rloo", [row(2, 0, ""), row(63, 0, "")], {}),
        ("rloo", [row(2, 0, ""), row(40, 0, "")], {"max_response_tokens": 25}),
    ],
)
def test_a_row_past_the_positions_stops_with_the_choices(method, rows, changes, tiny, tmp_path):
    model = tiny("gpt2", max_position_embeddings=64)
    with pytest.raises(InputError, match=r"(?s)row 2 .* 64 positions.*--max-prompt.*--overlong"):
        train(method, model, tmp_path, data=rows, **UNLIMITED | changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("overlong", ["keep_start", "keep_end"])
def test_rows_that_may_be_cut_are_cut_to_the_positions(overlong, read):
    rows = [row(100, 4), row(4, 100), row(100, 100), {"text": text(100)}, row(50, 14)]
    examples = read("sft", rows, 64, overlong=overlong).data.training.examples
    sizes = [(len(example.prompt), len(example.responses[0].ids)) for example in examples]
    assert sizes == [(60, 4), (4, 60), (32, 32), (1, 63), (50, 14)]
    assert limits(read("rloo", [row(100, 0, "")], 64, overlong=overlong)) == (32, 32)


def test_a_critic_that_reads_the_policys_ids_bounds_the_rows_too(read, tiny):
    critic = tiny("gpt2", max_position_embeddings=32)
    assert limits(read("ppo", [row(10, 0, "")], critic=critic)) == (10, 22)
    with pytest.raises(InputError, match=f"32 positions of {critic}"):
        read("ppo", [row(40, 0, "")], critic=critic)


def test_a_prompt_past_a_reward_models_positions_is_refused(read, tiny):
    judge = tiny("gpt2", scalar=True, max_position_embeddings=32)
    with pytest.raises(InputError, match=f"row 2: its prompt takes 40 tokens, and {judge} has 32"):
        read("rloo", [row(3, 0, ""), row(40, 0, "")], reward_model=judge)


def test_completions_get_the_room_that_a_reward_model_has(read, tiny, tmp_path):
    judge = tiny("gpt2", scalar=True, max_position_embeddings=32)
    rows = [row(3, 0, ""), row(10, 0, "")]
    assert limits(read("rloo", rows, reward_model=judge)) == (10, 22)
    assert limits(read("rloo", rows, reward_model=judge, max_response_tokens=22)) == (10, 22)
    options = job_options("rloo", tiny(), tmp_path, data=rows, reward_model=judge, **UNLIMITED)
    assert resolve_for_plan(config_of("rloo", options))[0].job.response_tokens == 22
    with pytest.raises(InputError, match=r"row 2: .* 32 positions for it and 23 sampled"):
        read("rloo", rows, reward_model=judge, max_response_tokens=23)


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize("where", ["data", "eval_data", "pretrain_data", "reward_model"])
def test_a_token_without_an_embedding_is_refused_by_its_row(where, tiny, tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    model = write_model(tmp_path / "model", tokenizer=tokenizer, scalar=where == "reward_model")
    rows = write_rows(tmp_path / "odd.jsonl", [{"text": "w3 w4"}, {"text": "w3 <extra> w4"}])
    changes = {where: rows} if where != "reward_model" else {"data": rows, where: model}
    with pytest.raises(InputError, match=r"odd.jsonl, row 2: .*'<extra>' \(id 50\)"):
        train("ppo", tiny() if where == "reward_model" else model, tmp_path, **changes)


def test_ranks_that_share_the_checks_name_the_same_row(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    model = write_model(tmp_path / "model", tokenizer=tokenizer)
    rows = [{"text": "w3 w4"}, {"text": "w3 <extra>"}, {"text": "<extra> w3"}]
    with pytest.raises(InputError, match="row 2: "):
        run_on(2, "sft", job_options("sft", model, tmp_path, data=rows))


def test_a_plan_goes_by_the_data_if_there_is_any(tiny, tmp_path, capsys):
    model, data = tiny(max_position_embeddings=4096), tmp_path / "rows.jsonl"
    write_rows(data, [row(1500, 5), row(3, 900)])

    def phases(**options):
        return snugfit.plan("sft", model=model, hardware="1xA100-40GB", **options).as_json()[
            "phases"
        ]

    expected = phases(max_prompt_tokens=1500, max_response_tokens=900)
    assert phases(data=data) == expected != phases()
    assert phases() == phases(max_prompt_tokens=512, max_response_tokens=512)
    capsys.readouterr()
    command = ["plan", "sft", "--model", model, "--data", str(data), "--hardware", "1xA100-40GB"]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["phases"] == expected


@pytest.mark.usefixtures("no_weights")
def test_a_job_that_its_longest_row_makes_too_large_stops_with_choices_that_fit(tiny, tmp_path):
    rows = [{"text": text(5)}, {"text": text(200_000)}]
    options = {
        "model": tiny(max_position_embeddings=1 << 18),
        "data": rows,
        "memory_limit": "1400MiB",
    }
    plan = snugfit.plan("sft", hardware="1xT4", **options)  # named: what is free here varies
    assert "longest row has 200001 tokens (<2 rows in memory>, row 2)" in plan.refusal
    (shorter,) = [s for s in plan.suggestions if "max_response_tokens" in s.options]
    assert "drops longer rows" in shorter.text
    assert snugfit.plan("sft", hardware="1xT4", **options | dict(shorter.options)).fits
    with pytest.raises(DoesNotFitError, match="longest row has 200001 tokens"):
        snugfit.train("sft", output=tmp_path / "run", **options)


def test_the_report_and_the_card_count_what_a_given_limit_dropped(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [row(2, 2), row(20, 2), row(30, 2), row(2, 40)])
    result = train("sft", tiny(), tmp_path, data=data, eval_data=[row(2, 2), row(2, 13)], steps=1)
    for page in (result.report, result.model / "README.md"):
        assert (
            "kept 1 of 4 rows. Dropped 2: prompt longer than 16 tokens. Dropped 1"
            in page.read_text()
        )
        assert "kept 1 of 2 rows. Dropped 1: response longer than 12 tokens." in page.read_text()


def test_a_key_to_ignore_may_be_in_the_held_out_rows_alone(read):
    held_out = [row(2, 2) | {"loss_weight": 0.5}]
    assert read("sft", [row(2, 2)], eval_data=held_out, columns="ignore=loss_weight").data.held_out
    with pytest.raises(InputError, match="no column 'loss_weight'"):
        read("sft", [row(2, 2)], eval_data=[row(2, 2)], columns="ignore=loss_weight")


def test_a_resumed_run_may_have_longer_held_out_rows(tiny, tmp_path):
    options = {"data": [row(2, 3)], "steps": 1} | UNLIMITED
    train("sft", tiny(), tmp_path, eval_data=[row(2, 3)], **options)
    run = train("sft", tiny(), tmp_path, eval_data=[row(9, 7)], **options | {"steps": 2}).output
    stored = yaml.safe_load(Path(run, "config.yaml").read_text())
    assert (stored["max_prompt_tokens"], stored["max_response_tokens"]) == (9, 7)
