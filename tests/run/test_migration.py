"""Runs from before checkpoints held a date and identities go on with the same command."""

import json
import os
import runpy
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import yaml

from snugfit import InputError
from snugfit.export.results import export_run

from support.runs import contents, failing_at, metrics, run_on, saved_steps
from support.tiny import stock_model

STORED = Path(__file__).parent / "before_identities"
COMMANDS = runpy.run_path(str(STORED / "make.py"))["COMMANDS"]
TOKEN_ROWS = "trainable_token_indices"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    made = datetime(2026, 12, 29, 12).timestamp()  # git keeps no times
    os.utime("dated/config.yaml", (made, made))


def resume(name, size=1, **changes):
    method, options = COMMANDS[name]
    return run_on(size, method, options | {"output": name} | changes, failing_at(2))


def edit(name, old, new):
    Path(name).write_bytes(Path(name).read_bytes().replace(old, new))


def stored(name, key):
    return yaml.safe_load(Path(name, "config.yaml").read_text())[key]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("long", "keeps --max-prompt-tokens 80 and --max-response-tokens 80"),
        ("sampled", "keeps --max-prompt-tokens 80 and --max-response-tokens 80"),
        ("western", "goes on reading western.csv:encoding=cp1252"),
        ("dated", "keeps"),
        ("chats", "keeps"),
    ],
)
def test_it_goes_on_with_the_very_same_rows_and_says_what_it_keeps(name, said, caplog):
    def data():
        manifest = max(Path(name).glob("checkpoints/step-*/manifest.json"))
        return json.loads(manifest.read_text())["state"]["data"]

    lines, before = metrics(name), data()
    assert metrics(resume(name))[:2] == lines
    assert said in caplog.text
    assert "render differently" not in caplog.text
    assert saved_steps(resume(name, steps=4)) == [3, 4]
    assert data() == before


def test_rows_that_now_render_longer_are_all_kept(caplog):
    run = resume("reasoning")
    assert "now render differently" in caplog.text
    assert "dropped" not in caplog.text
    assert stored(run, "max_response_tokens") > 80
    assert "kept 6 of 6 rows" in (run / "model/README.md").read_text()
    edit("reasoning.jsonl", b"Add it", b"Sum it")
    with pytest.raises(InputError, match="The data is not what"):
        resume("reasoning", steps=4)


def test_a_key_that_is_now_refused_stays_unread_and_no_token_gains_trained_rows(caplog):
    method, options = COMMANDS["weighted"]
    with pytest.raises(InputError, match="ignore=loss_weight"):
        run_on(1, method, options | {"output": "new"})
    run = resume("weighted")
    assert "as with --columns ignore=loss_weight" in caplog.text
    assert "leaves the template's control tokens" in caplog.text
    assert len(metrics(run)) == 4
    assert not json.loads((run / "model/adapter_config.json").read_text()).get(TOKEN_ROWS)
    assert len(metrics(resume("weighted", epochs=1.5))) == 6
    run_on(1, method, options | {"output": "new", "columns": "ignore=loss_weight", "steps": 1})
    assert json.loads(Path("new/model/adapter_config.json").read_text())[TOKEN_ROWS]


def test_an_answer_that_now_stops_a_run_does_not_strand_it(caplog):
    method, options = COMMANDS["answers"]
    with pytest.raises(InputError, match="cannot read the answer"):
        run_on(1, method, options | {"output": "new"})
    assert len(metrics(resume("answers"))) == 3
    assert "a new one would stop: --reward answer cannot read" in caplog.text
    assert "now reads answers as values" in caplog.text
    assert len(metrics(resume("answers", steps=4))) == 4


def test_a_kill_before_its_next_checkpoint_does_not_strand_it():
    method, options = COMMANDS["reasoning"]
    with pytest.raises(Exception, match="interrupted"):
        run_on(1, method, options | {"output": "reasoning"}, failing_at(3))
    assert len(metrics(resume("reasoning"))) == 3


def test_two_ranks_migrate_it_alike(tmp_path):
    method, options = COMMANDS["long"]
    places = {name: str(Path(options[name]).resolve()) for name in ("model", "data")}
    places["output"] = str(Path("long").resolve())
    assert len(metrics(run_on(2, method, options | places, failing_at(2)))) == 3


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("finished", b"Done", b"Gone"),
        ("western", b"Caf\xe9 1", b"Caf\xe8 1"),
        ("chats", b"It is 4", b"It is 5"),
        ("reasoning", b"Double 2", b"Triple 2"),
        ("reasoning", b"Surely 4", b"Maybe 4"),
    ],
)
def test_edited_rows_are_refused_and_nothing_is_touched(name, old, new, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", "cache")
    edit(COMMANDS[name][1]["data"], old, new)
    Path(name, ".lock").touch()
    before = contents(name)
    with pytest.raises(InputError, match="The data is not what"):
        resume(name)
    assert contents(name) == before


@pytest.mark.parametrize("name", ["long", "chats", "sampled"])
def test_an_edit_to_rows_that_render_as_they_did_needs_no_cache_to_be_refused(name):
    edit(COMMANDS[name][1]["data"], b" 1", b" 8")
    with pytest.raises(InputError, match="The data is not what"):
        resume(name)


def test_its_cached_tokens_do_not_make_unchanged_rows_look_edited(monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", "cache")
    assert len(metrics(resume("reasoning"))) == 3


@pytest.mark.parametrize(
    ("kept", "cache"), [([0, 1, 2, 3, 4], "empty"), ([0, 1, 2, 3, 4, 5, 5], "cache")], ids=str
)
def test_another_number_of_rows_is_refused_though_they_render_differently(kept, cache, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", cache)
    lines = Path("reasoning.jsonl").read_text().splitlines(keepends=True)
    Path("reasoning.jsonl").write_text("".join(lines[index] for index in kept))
    with pytest.raises(InputError, match="The data is not what"):
        resume("reasoning")


def test_other_options_and_other_weights_are_refused():
    with pytest.raises(InputError, match="max_prompt_tokens: 80 then, 70 now"):
        resume("long", max_prompt_tokens=70)
    weights = Path("base/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match="have changed since"):
        resume("long")
    with pytest.raises(InputError, match="have changed since"):
        export_run("long", "merged", merge=True)


def test_its_base_may_have_moved():
    Path("base").rename("elsewhere")
    assert len(metrics(resume("long", model="elsewhere"))) == 3


def test_a_finished_one_is_left_alone_or_extended_with_the_users_files():
    Path("finished/.lock").touch()
    Path("finished/report.html").touch()
    Path("finished/model/notes.txt").write_text("mine")
    before = contents("finished")
    assert contents(resume("finished")) == before
    run = resume("finished", steps=3)
    assert (run / "model/notes.txt").read_text() == "mine"
    assert not (run / "model-previous").exists()


def test_it_goes_on_without_the_correction_for_its_sampler(caplog):
    resume(resume("sampled").name, steps=4)
    assert stored("sampled", "importance_cap") == 0 and "keeps --importance-cap 0" in caplog.text
    with pytest.raises(InputError, match=r"importance_cap: 0\.0 then, 3\.0 now"):
        resume("sampled", steps=5, importance_cap=3)


def test_its_experts_stay_unadapted_unquantised_and_unbalanced(caplog):
    line = metrics(resume("experts"))[2]
    # What the snugfit that began it logs for this step.
    assert (line["loss"], line["grad_norm"]) == pytest.approx((6.2629819, 0.3100160), rel=1e-5)
    assert "Its experts still get no adapter" in caplog.text
    assert saved_steps(resume("experts", steps=4)) == [3, 4]
    export_run(Path("experts"), Path("adapter"), merge=False)
    assert "target_parameters" not in Path("adapter/adapter_config.json").read_text()
    assert json.loads(Path("adapter/base_identity.json").read_text())["quantize"] == "nf4/linear"


def test_its_transposed_stacks_of_experts_go_on_training():
    run = resume("stacks")
    line = metrics(run)[2]
    # What the snugfit that began it logs for this step.
    assert (line["loss"], line["grad_norm"]) == pytest.approx((5.6618991, 6.3772392), rel=1e-5)
    export_run(run, Path("again"), merge=False)
    for folder in (run / "model", "again"):
        experts = stock_model(folder).model.layers[0].mlp.experts
        assert experts.down_proj.sum().item() == pytest.approx(-5.0419579, rel=1e-5)
        assert "keeps_stacks" not in Path(folder, "config.json").read_text()
