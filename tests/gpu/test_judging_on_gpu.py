"""Evaluation, entropy and the best model on the tuned path, with its graphs."""

import pytest
from pytest import approx

import snugfit

from support.jobs import job_options
from support.tiny import random_rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("temperature", [0, 0.6])
def test_a_tuned_runs_evaluations_are_the_portable_paths(tiny, tmp_path, temperature):
    model, rows = tiny(hidden_size=256, head_dim=64), random_rows(32, seed=1)["prompts"]
    options = {"precision": "bf16", "eval_data": rows, "eval_temperature": temperature}
    options |= {"eval_every": 1, "keep_best": "entropy", "dynamic_sampling": True, "steps": 3}
    result = snugfit.train("grpo", **job_options("grpo", model, tmp_path, **options))
    first, *_, last = result.metrics
    assert all(line["peak_bytes"] <= line["planned_bytes"] for line in result.metrics)

    def entropy(model):
        config, pin = result.output / "config.yaml", "attention=portable"
        return snugfit.evaluate("grpo", config=config, model=model, data=rows, pin=pin)[
            "eval_entropy"
        ]

    logged = [first["initial_eval_entropy"], *(line["eval_entropy"] for line in result.metrics)]
    models = model, result.model, result.output / "model-best"
    assert [*map(entropy, models)] == approx([logged[0], last["eval_entropy"], max(logged)], 0.03)
