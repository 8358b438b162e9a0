"""`snugfit data`, and the data options in a real run."""

import json
import os
from contextlib import redirect_stdout

import pytest
import yaml
from transformers import AutoTokenizer

import snugfit
from snugfit.cli.main import main

from support.tiny import tiny_config


def turns(*contents):
    roles = ("user", "assistant") * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


@pytest.fixture
def run(tmp_path, make_tokenizer, capsys):
    """The model's folder has no weights."""
    tiny_config(eos_token_id=2).save_pretrained(tmp_path / "model")
    make_tokenizer("metaspace", "chatml").save_pretrained(tmp_path / "model")

    def run_command(method, rows, *flags):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        places = ["--model", str(tmp_path / "model"), "--data", str(tmp_path / "rows.json")]
        status = main(["data", method, *places, *flags])
        return status, *capsys.readouterr()

    return run_command


def test_json_has_each_kept_rows_prompt_and_trained_text(run):
    rows = [{"prompt": "a", "completion": " flower"}, {"text": " "}, {"messages": turns(*"QARB")}]
    status, out, _ = run("sft", rows, "--json")
    first, second = map(json.loads, out.splitlines())
    assert (status, first) == (0, {"row": 1, "prompt": "<s> a", "responses": [" flower</s>"]})
    assert second == {
        "row": 3,
        "prompt": "<s><|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n",
        "responses": ["A<|im_end|>B<|im_end|>"],
    }


def test_json_stops_quietly_when_its_reader_does(run):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, redirect_stdout(pipe):
        assert run("sft", [{"text": "a b"}], "--json")[0] == 0


def test_the_view_marks_trained_text_and_counts_lengths_and_drops(run):
    pair = {"prompt": "a\x1b[2J", "chosen": "good", "rejected": "bad"}
    rows = [pair, pair | {"rejected": "good"}, pair | {"chosen": "x" * 20}, pair]
    status, out, _ = run("dpo", rows, "--show", "1", "--max-response-tokens", "9")
    assert status == 0 and "\x1b" not in out and "a\\x1b[2J" in out
    assert out.count("⟦good</s>⟧") == out.count("⟦bad</s>⟧") == 1
    assert "Response tokens: median 5, longest 5" in out and "█" in out
    assert "dropped 1 of 4 rows (row 2): chosen and rejected are the same" in out
    assert "dropped 1 of 4 rows (row 3): response longer than 9 tokens" in out


def test_nothing_left_exits_with_status_2(run):
    status, out, err = run(
        "sft", [{"prompt": "a" * 40, "completion": "b"}], "--max-prompt-tokens", "32"
    )
    assert (status, out) == (2, "") and "No rows are left" in err


def test_a_template_that_cannot_do_its_job_is_warned_of(run, tiny, caplog):
    run("sft", [{"text": "a b"}], "--chat-template", "tulu")
    assert "plain strings, which --chat-template is not applied to" in caplog.text
    run("sft", [{"messages": turns("w3", "w4")}], "--chat-template", "chatml", "--model", tiny())
    assert "The tokenizer has no <|im_end|>" in caplog.text


def test_a_run_takes_rows_from_python_holds_some_out_and_keeps_its_template(tiny, tmp_path):
    rows = [{"messages": turns(f"w{number}", "w3 w4")} for number in range(5, 15)]
    options = {"eval_fraction": 0.2, "eval_every": 1, "chat_template": "tulu", "batch_size": 4}
    result = snugfit.train("sft", model=tiny(), data=rows, output=tmp_path / "run", **options)
    assert ["eval_loss" in line for line in result.metrics] == [True, True]
    stored = yaml.safe_load((result.output / "config.yaml").read_text())
    assert stored["data"] == ["<10 rows in memory>"]
    exported = AutoTokenizer.from_pretrained(result.model)
    assert exported.apply_chat_template(turns("Q"), tokenize=False) == "<|user|>\nQ\n"


def test_each_sequence_of_a_forked_row_is_shown(run):
    messages = turns(*"QARB")
    messages[1]["reasoning_content"] = "So"
    first = "<s><|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    second = first + "A<|im_end|>\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n"
    texts = ["<think>\nSo\n</think>\n\nA<|im_end|>", "B<|im_end|>"]
    assert json.loads(run("sft", [{"messages": messages}], "--json")[1]) == {
        "row": 1,
        "prompt": first,
        "responses": ["".join(texts)],
        "turns": [
            [{"prompt": first, "trained": texts[0]}, {"prompt": second, "trained": texts[1]}]
        ],
    }
    out = run("sft", [{"messages": messages}])[1]
    assert "sequence 2 of 2" in out and all(f"⟦{text}⟧" in out for text in texts)


def test_the_templates_variables_are_given(run):
    template = "{{ mood * 2 }}{% for m in messages %}{{ m.content }}{% endfor %}"
    flags = "--chat-template", template, "--chat-template-kwargs", "mood=ha", "--json"
    assert json.loads(run("grpo", [{"prompt": turns("Q")}], *flags)[1])["prompt"].endswith("hahaQ")


def test_a_row_past_the_models_positions_is_named_as_in_a_run(run):
    status, out, err = run("sft", [{"text": "a b"}, {"text": "a" * 100_000}], "--json")
    assert (status, out) == (2, "") and "row 2 is longer than the" in err
