"""A run folder of format 1: PPO, stopped after step 2 of 3. Never regenerate it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit.export.results import export_run

from support.runs import checkpoints, metrics, saved_tensors
from support.tiny import stock_model


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "project")


def test_it_resumes_with_its_weights_moments_and_kl_controller(project, monkeypatch):
    monkeypatch.chdir(project)
    lines, before = metrics("run"), saved_tensors("run")
    state = json.loads((checkpoints("run")[-1] / "manifest.json").read_text())["state"]
    snugfit.train("ppo", config="run/config.yaml")

    *kept, third = metrics("run")
    assert (kept, third["step"]) == (lines, 3)
    assert third["beta"] == state["method"]["beta"] != lines[0]["beta"]
    after = saved_tensors("run")
    assert {int(after[key]) for key in after if "/step/" in key} == {3}
    moves = [float((after[key] - before[key]).abs().max()) for key in after if "/master/" in key]
    assert 0 < max(moves) < 1.1 * third["lr"]  # one step of Adam, and not three


def test_it_exports(project):
    assert export_run(project / "run", project / "exported", merge=False) == 2
    stored = saved_tensors(project / "run")
    for name, weight in stock_model(project / "exported").named_parameters():
        assert torch.equal(weight, stored[f"policy/master/{name}"])
