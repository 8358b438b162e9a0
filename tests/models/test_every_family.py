"""The check of `scripts/families.py`, on the named families and a seeded sample of the rest."""

import json
import random
import re
import runpy
import sys

import pytest

from snugfit.engine.model import LanguageModel

from support.examples import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts/families.py"))
PAGE = (ROOT / "docs/families.md").read_text()
NAMED = ("deepseek_v3", "gemma3", "gemma4_text", "glm4_moe_lite", "gpt_oss", "qwen3_5")


def listed(heading):
    """Those under a heading of the manual's page that the installed transformers has."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [name for name in re.findall("`(.+?)`", section) if name in SCRIPT["FAMILIES"]]


def sampled(heading):
    return random.Random(0).sample(sorted(set(listed(heading)) - set(NAMED)), 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "path"),
    [
        *((family, "packed") for family in (*NAMED, *sampled("On packed rows"))),
        *((family, "general") for family in sampled("On the general path")),
    ],
)
def test_a_family_is_right_on_the_path_that_the_manual_gives(family, path, tmp_path):
    outcome, remark = SCRIPT["check"](family, tmp_path)
    assert outcome == path, remark


def test_the_check_finds_a_wrong_gradient(tmp_path, monkeypatch):
    read = LanguageModel._read
    monkeypatch.setattr(LanguageModel, "_read", lambda *args: 1.01 * read(*args))
    assert SCRIPT["check"]("llama", tmp_path) == (
        "wrong",
        "the whole export's step differs by 1.00%",
    )


def test_the_sweep_resumes_and_outlives_a_family_that_hangs(tmp_path, monkeypatch):
    script = SCRIPT["main"].__globals__
    (tmp_path / "gpt2.json").write_text(json.dumps(["packed", ""]))
    monkeypatch.setitem(script, "FAMILIES", ["gpt2", "opt"])
    monkeypatch.setitem(script, "TABLE", tmp_path / "table.md")
    monkeypatch.setitem(script, "warm_up", lambda: None)
    monkeypatch.setitem(script, "check", lambda *_: script["time"].sleep(60))
    monkeypatch.setattr(sys, "argv", ["", "--results", str(tmp_path), "--timeout", "0.1"])
    assert script["main"]() == 0
    table = (tmp_path / "table.md").read_text()
    assert "## On packed rows\n\n`gpt2`\n" in table and "| `opt` | Failed | it crashed" in table
