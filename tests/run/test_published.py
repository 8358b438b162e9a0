"""What a run shows to others holds neither a secret nor the folders of a local path."""

import shutil

import pytest
import yaml

import snugfit
from snugfit import InputError
from snugfit.export.results import export_run
from snugfit.reporting import tracking
from snugfit.reporting.report import write_report
from snugfit.run_dir.folder import RunFolder
from snugfit.run_dir.recorded import published_options

from support.jobs import job_options
from support.runs import contents, run_on
from support.tiny import random_rows, write_rows

METHOD = """
from dataclasses import dataclass
from typing import Literal

from snugfit import option
from snugfit.config.methods import SftOptions
from snugfit.methods.sft import Sft


@dataclass(frozen=True)
class Options(SftOptions):
    openai_key: str = option("", "")
    github_token: str | None = option(None, "")
    mirrors: tuple[str, ...] = option((), "")
    endpoint: str = option("https://me:hush-default@judge.invalid", "")
    mode: Literal["soft", "hard"] = option("soft", "")
    weight: float = option(0.25, "")


class Mine(Sft):
    Options = Options
"""
SECRETS = {"openai_key": "hush-1", "github_token": "hush-2", "mirrors": ["a", "ftp://hush-3@b"]}


@pytest.fixture
def job(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(METHOD)
    data = write_rows(tmp_path / "rows.jsonl", random_rows()["responses"])
    options = job_options("sft", tiny(), tmp_path, data=data, eval_data=f"{data}:rows=2", steps=1)
    return f"{tmp_path}/mine.py:Mine", options | SECRETS


def test_an_own_methods_text_and_local_folders_are_not_published(job, tmp_path, monkeypatch):
    sent = []
    monkeypatch.setattr(tracking.Trackers, "open", lambda _, __, options, ___: sent.append(options))
    run = run_on(1, *job)
    assert [file for file, data in contents(run).items() if b"hush" in data] == []
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (stored["mode"], stored["weight"]) == ("soft", 0.25)
    for page in (
        (run / "model/README.md").read_text(),
        (run / "report.html").read_text(),
        str(sent),
    ):
        assert "hush" not in page
        assert str(tmp_path.parent) not in page
        assert "mine.py:Mine" in page
        assert "rows.jsonl:rows=2" in page


def test_a_relative_path_is_not_taken_for_a_hub_name(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny(), "hush/base")
    write_rows(tmp_path / "hush/rows.jsonl", random_rows()["responses"])
    run = snugfit.train("sft", model="hush/base", data="hush/rows.jsonl", steps=1, output="run")
    monkeypatch.chdir("hush/base")
    folder = RunFolder(tmp_path / run.output)
    page = write_report(folder).read_text() + (folder.model / "README.md").read_text()
    assert "hush" not in page
    assert "rows.jsonl" in page


def test_a_digest_tells_a_change_and_never_stands_in_for_the_text(job):
    method, options = job
    config = run_on(1, method, options) / "config.yaml"
    with pytest.raises(InputError, match=r"\(mirrors: another text now\)"):
        run_on(1, method, options | {"mirrors": ["a"]})
    with pytest.raises(InputError, match=r"only a digest of openai_key\. Give --openai-key again"):
        snugfit.train(method, config=config, github_token="hush-2", mirrors=SECRETS["mirrors"])
    assert len(snugfit.train(method, config=config, steps=2, **SECRETS).metrics) == 2


def test_text_that_an_older_config_holds_is_not_published_and_goes_on_resuming(job, tmp_path):
    method, options = job
    folder = RunFolder(run_on(1, method, options))
    folder.config.write_text(yaml.safe_dump(yaml.safe_load(folder.config.read_text()) | SECRETS))
    export_run(folder.path, tmp_path / "out", merge=False)
    assert "hush" not in write_report(folder).read_text() + (tmp_path / "out/README.md").read_text()
    run_on(1, method, options | {"steps": 2})
    assert "hush" not in folder.config.read_text()


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("model", "Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("model", "/home/someone/base/", "base"),
        ("critic", "~/critic", "critic"),
        ("tokenizer", "../tokenizer", "tokenizer"),
        ("data", ["openai/gsm8k:config=main", "a/b/*.csv"], ["openai/gsm8k:config=main", "*.csv"]),
        ("reward", ["/srv/rules.py:exact", "<brief>"], ["rules.py:exact", "<brief>"]),
        ("chat_template", "/srv/turns.jinja", "turns.jinja"),
        ("chat_template_kwargs", ["think=false", "effort=low"], ["think=false", "effort=low"]),
        ("optimizer", "sgd", "sgd"),
    ],
)
def test_hub_names_and_choices_are_shown_and_paths_lose_their_folders(name, value, shown):
    assert published_options({name: value}) == {name: shown}


def test_the_text_of_a_template_and_of_its_variables_is_not_shown():
    options = {
        "chat_template": "hush {{ x }}",
        "chat_template_kwargs": ["x=hush", 'y={"a": "hush"}'],
    }
    assert "hush" not in str(published_options(options))
