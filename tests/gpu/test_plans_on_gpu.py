"""Plans against the allocator, each in a process of its own."""

import json

import pytest

from support.examples import ROOT
from support.jobs import as_flags, job_options, run_command
from support.runs import read_lines

pytestmark = pytest.mark.gpu


def test_a_rehearsal_measures_every_phase_within_the_plan():
    sizes = {"batch_size": 4, "max_prompt_tokens": 64, "max_response_tokens": 64, "lora_rank": 8}
    options = {"model": ROOT / "benchmarks/models/qwen2.5-0.5b", "hardware": "2xT4-6GB"} | sizes
    done = run_command("rehearse", "rloo", *as_flags(options), "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["choices"]["precision"] == "fp16"
    assert report["measured_phases"].keys() == report["phases"].keys()
    assert 0.8 * report["peak_bytes"] < report["measured_peak_bytes"] <= report["peak_bytes"]


def test_three_rounds_pass_under_a_cap_at_the_planned_peak(tiny, tmp_path):
    model = tiny(hidden_size=1024, intermediate_size=4096, num_hidden_layers=4, eos_token_id=None)
    options = job_options("ppo", model, tmp_path, steps=3, save_every=0, pin=["attention=portable"])
    peak = json.loads(run_command("plan", "ppo", *as_flags(options), "--json").stdout)["peak_bytes"]
    done = run_command("train", "ppo", *as_flags(options), "--memory-limit", f"{peak}B")
    assert done.returncode == 0 and "Out of memory" not in done.stderr, done.stderr
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert len(lines) == 3
    assert all(line["peak_bytes"] <= line["planned_bytes"] <= peak for line in lines)
