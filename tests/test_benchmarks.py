"""The arithmetic behind the benchmarks' figures. Their timings are no part of the tests."""

import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoConfig

import snugfit
from snugfit.models.shape import measure_shape
from snugfit.rollout.sampling import SamplingParams

from support.jobs import build_trainer
from support.moe import tiny_moe

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.mark.parametrize(
    ("name", "by_hand"),
    [
        ("sft-8b", 1.0),
        ("dpo-8b", 0.9),
        ("grpo-1.5b", 1.55),
        ("rloo-8b", 3.0),
        ("sft-gemma-8k", 0.13),
    ],
)
def test_a_floor_is_the_one_worked_out_by_hand(name, by_hand):
    from floor import Group, floor_seconds
    from workloads import MODELS, WORKLOADS

    load = WORKLOADS[name]
    responses = 2 if load.method == "dpo" else load.samples_per_prompt
    step = [Group(sum(load.prompt) // 2, [sum(load.response) // 2] * responses)]
    shape = measure_shape(AutoConfig.from_pretrained(MODELS / load.model))
    floor = sum(floor_seconds(load, shape, step * load.rows_per_step).values())
    assert floor == pytest.approx(by_hand, rel=0.06)


@pytest.mark.parametrize(("name", "by_hand"), [("reason-4b", 38.0), ("reason-4b-fp8", 19.6)])
def test_fp8_halves_all_that_decoding_reads_but_the_head(name, by_hand):
    from floor import Group, floor_seconds
    from workloads import MODELS, WORKLOADS

    shape = measure_shape(AutoConfig.from_pretrained(MODELS / "qwen3-4b"))
    floor = floor_seconds(WORKLOADS[name], shape, [Group(256, [4096] * 8)] * 8)
    assert floor["generate"] == pytest.approx(by_hand, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["70b-rloo", "7b-ppo"])
def test_a_timed_example_is_the_job_in_its_config(name, monkeypatch):
    from workloads import EXAMPLES

    monkeypatch.chdir(BENCHMARKS.parent)
    load, hardware = EXAMPLES[name], "1xH100-80GB"
    options = load.options(f"benchmarks/models/{load.model}")
    config = f"examples/configs/{name}.yaml"
    timed = snugfit.plan(load.method, hardware=hardware, **options)
    shipped = snugfit.plan(load.method, hardware=hardware, config=config, **load.lossy)
    assert timed.as_json() == shipped.as_json()


def test_the_long_tail_comes_from_stop_words_that_no_prompt_holds(tmp_path):
    from workloads import write

    load = write("decode-tail", tmp_path, tiny=True)
    config = json.loads((tmp_path / "model/config.json").read_text())
    stops = config["eos_token_id"]
    assert config["vocab_size"] / len(stops) == pytest.approx(load.mean_completion, rel=0.01)
    rows = map(json.loads, (tmp_path / "data.jsonl").read_text().splitlines())
    assert not {f"w{i}" for i in stops} & {word for row in rows for word in row["prompt"].split()}


def test_the_table_compares_with_the_fastest_peer_that_finished():
    from speed import COLUMNS, table_row

    own = {"step_seconds": 2, "planned_seconds": 2.5, "floor_seconds": 1}
    own |= {"peak_bytes": 1 << 30, "planned_bytes": 1 << 31, "recompiles_after_step_2": 0}
    peers = [{"trainer": "trl", "step_seconds": 9}, {"trainer": "trl", "failure": "exit status 1"}]
    peers.append({"trainer": "unsloth", "step_seconds": 7})
    row = dict(zip(COLUMNS, table_row("a", own, peers), strict=True))
    assert (row["Times as fast"], row["Share of the floor"]) == ("3.5", "50%")
    assert row["Fastest peer"] == "Unsloth 7.00"
    assert table_row("a", own, peers[1:2])[COLUMNS.index("Fastest peer")] == "exit status 1"


def test_the_manuals_speed_table_names_the_fastest_peer_of_each_workload():
    from results import TABLES, as_result

    timed = [("snugfit", "a", 2), ("trl", "a", 9), ("unsloth", "a", 7), ("snugfit", "b", 1)]
    lines = [{"trainer": t, "workload": w, "step_seconds": s, "card": "H100"} for t, w, s in timed]
    rows = TABLES["speed"]([as_result(line, "commit") for line in lines])
    shown = [(row["Fastest peer"], row["Times as fast"]) for row in rows]
    assert shown == [("Unsloth 7.00", "3.5"), ("–", "–")]


def test_seconds_to_step_1_say_when_the_cache_was_warm():
    from results import TABLES, as_result

    line = {"trainer": "snugfit", "workload": "a", "card": "H100", "first_step_seconds": 17.2}
    results = [as_result(line | {"step_seconds": 1, "warm": warm}, "c") for warm in (False, True)]
    assert [row["Seconds to step 1"] for row in TABLES["speed"](results)] == ["17", "17, warm"]


def test_the_manuals_tables_are_those_of_the_results_file():
    import results

    for page in results.PAGES:
        text = page.read_text(encoding="utf-8")
        assert "<!-- results: " in text
        assert results.with_tables(text, results.read()) == text, "run benchmarks/results.py"


def test_a_newer_rehearsal_replaces_the_older_and_keeps_measured_apart_from_planned():
    from results import as_result, merged, with_tables

    def rehearsal(measured, commit):
        gib = {"peak": 11, "host": 6, "capacity": 12, "measured_peak": measured, "measured_host": 2}
        kept = {f"{name}_bytes": size << 30 for name, size in gib.items()}
        return as_result(kept | {"job": "a", "card": "H100"}, commit)

    page = with_tables(
        "<!-- results: rehearsals -->\n| old |\n\nText\n",
        merged([rehearsal(9, "older")], [rehearsal(10, "newer")]),
    )
    assert page.splitlines()[3:] == [
        "| a | 12.0 | 11.0 | 10.0 | +10.0% | 6.0 | 2.0 | H100, newer |",
        "",
        "Text",
    ]


def test_with_same_experts_every_token_picks_the_same_ones(tiny, tmp_path):
    from jobs import Job, with_same_experts

    source = tiny_moe(tiny)
    model = with_same_experts(Job("grpo", {"model": source}), tmp_path).options["model"]
    trainer = build_trainer("grpo", str(model), tmp_path, random_weights=True, tokenizer=source)
    prompts, rng = trainer.data.training.of_step(1), np.random.default_rng(0)
    batch = trainer.sampler.sample(prompts, 2, SamplingParams(), rng)
    chosen = batch.trajectories.experts.tokens.flat()["chosen"].reshape(-1, 2)
    assert len(chosen) > 50 and (chosen == chosen[0]).all()
