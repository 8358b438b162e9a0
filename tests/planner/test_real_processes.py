"""The resident memory of a real process against its plan, with a vocabulary of 150,000."""

import json
import subprocess
import sys

import pytest
import torch

from snugfit.config.methods import METHOD_OPTIONS
from snugfit.data.load import DataLoader

from support.jobs import OFFLINE, ONLINE, child_environment, job_options
from support.tiny import random_rows, tiny_config, word_tokenizer, write_rows

VOCABULARY = 150_000
WORKER = """
import json, sys, snugfit
results = [snugfit.train(method, **options).metrics for method, options in json.load(sys.stdin)]
open(sys.argv[1], "w").write(json.dumps(results))
"""

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="measures a CPU run")


def run_jobs(jobs, folder):
    command = [sys.executable, "-c", WORKER, folder / "results.json"]
    subprocess.run(command, input=json.dumps(jobs), text=True, env=child_environment(), check=True)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    narrow = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    tiny_config(vocab_size=VOCABULARY, max_position_embeddings=4096, **narrow).save_pretrained(
        folder
    )
    word_tokenizer().save_pretrained(folder)
    return str(folder)


def job_of(method, model, folder, tokens):
    """One step of about this many tokens, a quarter of them in the responses."""
    length = tokens // 32
    options = {
        "random_weights": True,
        "save_every": 0,
        "steps": 1,
        "max_response_tokens": length + 2,
    }
    kind = METHOD_OPTIONS[method].rows
    count = 4 if kind in ("pairs", "prompts") else 8
    prompt = tokens * 3 // 4 // count
    rows = random_rows(count, prompt=(prompt, prompt), response=(length, length))[kind]
    folder.mkdir()
    options |= {"data": write_rows(folder / "rows.jsonl", rows), "batch_size": count}
    options |= {"max_prompt_tokens": prompt}
    if method in ONLINE:
        options |= {"samples_per_prompt": 2}
        options |= {"reference_free": True} if method == "online-dpo" else {"beta": 0}
    return method, job_options(method, model, folder, **options)


@pytest.mark.slow
def test_logits_never_outweigh_the_model(wide_model, tmp_path):
    sizes = (256, 4096)
    jobs = [
        job_of(m, wide_model, tmp_path / f"{m}{n}", n) for m in (*OFFLINE, *ONLINE) for n in sizes
    ]
    lines = [metrics[0] for metrics in run_jobs(jobs, tmp_path)]
    assert all(line["peak_bytes"] <= line["planned_bytes"] for line in lines)
    for short, long in zip(lines[::2], lines[1::2], strict=True):
        more_tokens = long["tokens"] - short["tokens"]
        assert more_tokens > 3500
        assert long["peak_bytes"] - short["peak_bytes"] < more_tokens * VOCABULARY * 4 / 10


@pytest.mark.slow
def test_the_first_plan_covers_later_and_longer_steps(tiny, wide_model, tmp_path):
    model = tiny(hidden_size=128, intermediate_size=1024)
    rows = random_rows(204, response=(1, 4))["responses"]
    longest = random_rows(4, prompt=(16, 16), response=(399, 399))["responses"]
    for index, row in zip(DataLoader(range(204), 4, seed=0).rows(51), longest, strict=True):
        rows[index] = row
    limits = {"max_response_tokens": 400, "steps": None}
    offline = job_options(
        "sft", model, tmp_path / "sft", data=write_rows(tmp_path / "rows.jsonl", rows), **limits
    )
    endless = {"random_weights": True, "steps": 3, "max_response_tokens": 64}
    online = job_options("rloo", wide_model, tmp_path / "rloo", **endless)
    supervised, sampled = run_jobs([("sft", offline), ("rloo", online)], tmp_path)
    assert [line["tokens"] > 1600 for line in supervised] == [False] * 50 + [True]
    assert [line["response_tokens"] for line in sampled] == [64] * 3
    assert all(line["peak_bytes"] <= line["planned_bytes"] for line in supervised + sampled)


@pytest.mark.slow
def test_the_plan_counts_a_steps_own_size(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "w3 w4"}] * 1024)
    options = {"data": data, "steps": 1, "save_every": 0, "samples_per_prompt": 32}
    options |= {"max_prompt_tokens": 2, "max_response_tokens": 1}
    options["pin"] = ["pack_tokens=1024", "decode_rows=512", "cache_tokens=16384"]
    model = tiny(num_hidden_layers=1)
    jobs = [
        ("grpo", job_options("grpo", model, tmp_path / str(size), batch_size=size, **options))
        for size in (32, 1024)
    ]
    (small,), (large,) = run_jobs(jobs, tmp_path)
    assert large["tokens"] == 1024 * (2 + 32) and large["peak_bytes"] <= large["planned_bytes"]
    # The device's passes are alike in both, so this is the completions' own cost.
    growth = large["peak_bytes"] - small["peak_bytes"]
    plans = [json.loads((tmp_path / f"{n}/run/plan.json").read_text()) for n in (32, 1024)]
    few, many = (plan["phases"]["update"]["batch"] for plan in plans)
    assert growth < many - few < 80 << 20


@pytest.mark.slow
def test_bf16_products_of_ever_new_shapes_leave_memory_flat(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(150, response=(1, 400))["responses"])
    changes = {"precision": "bf16", "steps": None, "batch_size": 1, "max_response_tokens": 401}
    options = job_options("sft", tiny(), tmp_path, data=data, **changes)
    (metrics,) = run_jobs([("sft", options)], tmp_path)
    peaks = [line["peak_bytes"] for line in metrics]
    assert max(peaks) < max(peaks[:20]) + (48 << 20)
