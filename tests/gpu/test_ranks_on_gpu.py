"""Several ranks on the tuned path. With one card they share it, which says nothing about speed."""

import json
import math
import os
from pathlib import Path
from statistics import mean

import pytest
import torch

from snugfit.config.load import build_config
from snugfit.config.methods import RlooOptions
from snugfit.distributed.fake import phantom_ranks
from snugfit.job.spec import resolve_job
from snugfit.planner.units import GIB
from snugfit.reporting.observer import Observer
from snugfit.training.planning import (
    hold_allocator_to,
    local_device,
    plan_ahead,
    use_expandable_segments,
)
from snugfit.training.trainer import Trainer

from support.compiling import slow
from support.faulty import FAULTY
from support.jobs import train
from support.slow_rank import SLOW_RANK
from support.tiny import random_rows, word_tokenizer, write_rows

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("method", "generate", "more"),
    [
        ("rloo", "shards", {}),
        slow("ppo", "shards", {}),
        slow("rloo", "replica", {"lora_rank": 8, "lr": 1e-2}),
        slow("rloo", "shards", {"beta": 0.002, "lora_rank": 8, "lr": 1e-2}),
    ],
    ids=["rloo", "ppo", "rloo from a replica", "rloo with an adapter and a reference"],
)
def test_two_nccl_ranks_raise_the_reward(method, generate, more, tiny, tmp_path):
    options = {"precision": "bf16", "lr": 3e-3, "steps": 30, "batch_size": 6}
    options |= {"beta": 0, "samples_per_prompt": 8} | more
    pins = ["shards=2", f"generate={generate}"]
    result = train(method, tiny(), tmp_path, **options, ranks=2, pin=pins, memory_limit="2500MiB")
    choices = json.loads((result.output / "plan.json").read_text())["choices"]
    assert choices["attention"] == "tuned" and choices["compile"] and choices["graphs"]
    rewards = [line["reward"] for line in result.metrics]
    print(f"{method} from {generate}: reward {mean(rewards[:3]):.2f} to {mean(rewards[-3:]):.2f}")
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.25
    assert max(line["logprob_gap"] for line in result.metrics) < 0.05


def test_an_nccl_rank_with_room_takes_waiting_rows_and_no_sample_changes(tiny, tmp_path):
    options = {"batch_size": 12, "samples_per_prompt": 4, "ranks": 2, "memory_limit": "3GiB"}
    pins = ["shards=1", "decode_rows=8", "compile=false"]
    result = train(SLOW_RANK, tiny(), tmp_path, **options, pin=pins)
    assert json.loads((result.output / "plan.json").read_text())["choices"]["graphs"]
    for line in result.metrics:
        assert (line["left_to_the_slow_rank"], line["changed"]) == (8, 0)
        assert line["logprob_gap"] < 1e-3 < line["grad_norm"]


@pytest.mark.parametrize("fault", ["memory", slow("nccl")])
def test_two_nccl_ranks_start_again_under_a_lower_cap_after_one_runs_out_of_memory(
    fault, tiny, tmp_path, monkeypatch, caplog
):
    data = write_rows(tmp_path / "rows.jsonl", random_rows()["responses"])
    options = {"data": data, "steps": 6, "save_every": 2, "ranks": 2}
    options |= {"pin": ["shards=2", "compile=false"]}
    options |= {"memory_limit": "3GiB", "mark": str(tmp_path / "mark"), "reward": None}
    undisturbed = train(FAULTY, tiny(), tmp_path / "undisturbed", **options)
    monkeypatch.setenv("FAULT", fault)
    result = train(FAULTY, tiny(), tmp_path, **options)
    assert "The run starts again from step 3" in caplog.text
    losses, expected = ([line["loss"] for line in run.metrics] for run in (result, undisturbed))
    assert losses == pytest.approx(expected, abs=1e-4)
    assert json.loads((result.output / "plan.json").read_text())["capacity_bytes"] < 3 * GIB


@pytest.mark.skipif(not os.environ.get("SNUGFIT_TEST_WHOLE_GPU"), reason="takes a whole 80 GB card")
def test_rank_0_of_8_takes_a_70b_rloo_step_under_80_gb(tmp_path):
    word_tokenizer(128_256).save_pretrained(tmp_path / "tokenizer")
    rows = random_rows(64, prompt=(512, 512), vocabulary=128_000)["prompts"]
    options = {
        "config": ROOT / "examples/configs/70b-rloo.yaml",
        "model": ROOT / "benchmarks/models/llama-3.1-70b",
        "tokenizer": tmp_path / "tokenizer",
        "random_weights": True,
        "data": write_rows(tmp_path / "rows.jsonl", rows),
        "reward": lambda completion_ids: [ids[0] % 7 for ids in completion_ids],
        "memory_limit": "74GiB",
    }
    config = build_config("rloo", RlooOptions, options | {"output": tmp_path / "run"})
    plan = plan_ahead(resolve_job(config), "8xH100-80GB", None)
    assert plan.fits and plan.choices.generate == "shards"
    use_expandable_segments()
    hold_allocator_to(plan.hardware, local_device())
    try:
        with phantom_ranks(local_device(), 8, 8) as ranks:
            trainer = Trainer(config, ranks, Observer())
            trainer.load(plan)
            figures, _ = trainer.step(1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    print(figures)
    adapter = trainer.optimizers["policy"].parameters
    assert all(weight.any() for name, weight in adapter.items() if "lora_B" in name)
    assert 0 < figures["grad_norm"] < math.inf
    assert figures["response_tokens"] > 480
    assert figures["peak_bytes"] < 80e9
